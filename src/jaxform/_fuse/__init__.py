"""`jaxform.fuse`: running the large intermediates of a function on blocks.

`regions` finds them in a program, and writes their equations as `terms`, which `loops` runs.
"""
