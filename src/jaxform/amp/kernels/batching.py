"""`vmap` of an operation that takes any number of leading axes."""

from __future__ import annotations

from collections.abc import Container, Sequence

import jax.numpy as jnp
from jax import Array


def stacked(
    args: Sequence[Array | None], axes: Sequence[int | None], *, may_share: Container[int] = ()
) -> list[Array | None]:
    """Each operand with the mapped axis first. In those that `may_share`, its size can be 1."""
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if x is not None and axis is not None)

    def stack(index: int, x: Array, axis: int | None) -> Array:
        if axis is not None:
            return jnp.moveaxis(x, axis, 0)
        return jnp.broadcast_to(x, (1 if index in may_share else size, *x.shape))

    return [None if x is None else stack(i, x, axis) for i, (x, axis) in enumerate(pairs)]
