"""The whole batch's loss and gradient, computed on one microbatch of its examples at a time.

`jaxform.axes` runs the loss on a selection of the examples. `policy` decides what is worth keeping
in microbatches, and what to refuse. Where an operation mixes the examples, the microbatches must
exchange totals, so `passes` goes over them as often as that needs.
"""
