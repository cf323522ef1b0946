"""Helpers for the batching rules of `Fused` operations."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

R = TypeVar("R")


def mapped(fn: Callable[..., R], depth: int) -> Callable[..., R]:
    """`fn` under `depth` applications of `vmap`."""
    for _ in range(depth):
        fn = jax.vmap(fn)
    return fn


def all_mapped(args: Sequence[Array | None], axes: Sequence[int | None]) -> list[Array | None]:
    """Each operand with the axis of a `vmap` first, broadcast if it had none."""
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if x is not None and axis is not None)

    def with_axis_first(x: Array, axis: int | None) -> Array:
        return lax.broadcast(x, [size]) if axis is None else jnp.moveaxis(x, axis, 0)

    return [None if x is None else with_axis_first(x, axis) for x, axis in pairs]
