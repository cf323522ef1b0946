"""Keeping a small update to a weight from being rounded away.

Half precision has 8 or 11 bits, so rounding `base + update` loses an update that is small beside
the base. `x @ (base + a @ b)` is computed as `x @ base + x @ a @ b`, which also spares a gradient
as large as the base. Where that would not be the same function, or the update has another form, the
matmul stays in float32.

`analysis` guesses which values are updated weights, and a wrong guess costs only time. `splitting`
and `factors` change the program, and only by identities of algebra.
"""
