"""Cutting several axes into blocks of equal length, and an array into the tiles that they make."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform.axes.selections import Block

from ..terms.named_axes import Axes

# For each axis that is cut, the dimension of an array that runs along it, or None.
Dims = tuple[int | None, ...]
# A cell: the block of each axis that is cut.
Blocks = Sequence[Block]


def dims(axes: Axes, cut: Axes) -> Dims:
    """The dimension along each axis in `cut`, of an array that has one for each of `axes`."""
    return tuple(axes.index(axis) if axis in axes else None for axis in cut)


def shifted(dims: Dims, by: int = 1) -> Dims:
    """The same dimensions, once `vmap` has put `by` more in front of them."""
    return tuple(None if dim is None else dim + by for dim in dims)


def take(x: Array, dims: Dims, blocks: Blocks) -> Array:
    """The tile of an array that lies in one block of each axis."""
    for dim, block in zip(dims, blocks, strict=True):
        if dim is not None:
            x = block.take(x, dim)
    return x


def put(x: Array, tile: Array, dims: Dims, blocks: Blocks) -> Array:
    """`x`, with all that `take` would give replaced by `tile`, also where blocks overlap."""
    if tile.shape == x.shape:
        return tile
    starts = {dim: block.start for dim, block in zip(dims, blocks, strict=True)}
    indices = [jnp.asarray(starts.get(dim, 0), jnp.int32) for dim in range(x.ndim)]
    return lax.dynamic_update_slice(x, tile, indices, allow_negative_indices=False)


def resized(shape: Sequence[int], dims: Dims, sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape, with other lengths along the axes that are cut."""
    along = dict(zip(dims, sizes, strict=True))
    return tuple(along.get(dim, length) for dim, length in enumerate(shape))
