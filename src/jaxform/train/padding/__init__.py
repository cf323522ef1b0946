"""`unpad` for a training step, which counts each batch's live rows itself.

A step runs its loss in many ways: whole, on each device, or in passes over microbatches. So the
rows are counted by tracing that same step, with `layers.Count` in the place of the loss. `sizing`
rounds the counts up, and the step that is compiled for those sizes has `layers.Pack` around it.
"""
