"""Where the mapped axis of a `vmap` goes."""

from __future__ import annotations

from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax


def axis_first(x: Array) -> Array:
    """The identity. Under `vmap`, its result has the mapped axis first, as a fused operation's has.

    Once JAX has staged a mapped function with a custom derivative, it assumes that the rule's
    results have that axis where the function's have it. If not, it silently transposes them.
    """
    type_ = jax.typeof(x)
    if not getattr(type_, "ndim", 0) or type_.dtype == jax.dtypes.float0:
        return x
    return lax.transpose_p.bind(x, permutation=tuple(range(type_.ndim)))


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
