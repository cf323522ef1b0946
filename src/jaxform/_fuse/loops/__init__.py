"""The loops that run a region on blocks, with their derivatives.

`online_softmax` cuts both the rows and the columns of a softmax. `rows` cuts only the rows, which
suits any region. Both make their derivatives of `sweeps`.

A *block* is a stretch of one axis. A *cell* is a choice of one block on each axis that is cut, and
an array's *tile* is its part in one cell.
"""
