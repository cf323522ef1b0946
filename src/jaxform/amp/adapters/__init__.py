"""Computing `x @ (base + a @ b)` as `x @ base + x @ a @ b`.

Rounding the merged matrix would lose an update that is small beside the base. Its gradient would
also be as large as the base.
"""
