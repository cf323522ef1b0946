"""`jaxform.fuse`: running the large intermediates of a function on blocks.

A *region* is a matmul or a broadcast, its *seed*, with all that reads its result until only small
values are left. Its *large* arrays lie along both its *rows* and its *columns*: the queries and the
keys, the tokens and the classes, or two sets of points. For `softmax(q @ k.T) @ v`:

1. `regions` grows a region from `q @ k.T` to the second matmul.
2. It writes those equations as `terms`, over named axes, so that they run at any size. The results'
   terms, with the axis to cut, are a *plan*.
3. `transform` puts one operation, which holds the plan, in the place of the equations.
4. That operation, and its derivatives, run the plan in one of the `loops`.
"""
