"""Where a program's own masks make a value zero, with its derivative.

`unpad` asks that of a loss's weights, to find the padding. `fuse` asks it of a mixture's gates, to
find the experts that a token did not choose.
"""
