"""Cutting an axis into blocks of equal length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

R = TypeVar("R")
# For each axis of a grid, the dimension of an array that runs along it, or None.
Dims = tuple[int | None, ...]


class Block(NamedTuple):
    """One block of an axis.

    The last block of a ragged axis overlaps the one before it. It holds real data, never padding,
    so the user's equations meet no value that they would not have met anyway.

    Attributes:
        overlap: How many of its first elements belong to the previous block, or None if no block
            of this axis overlaps.
    """

    start: Array | int
    size: int
    overlap: Array | None = None

    def is_new(self) -> Array:
        """Whether each element is covered by this block for the first time."""
        return lax.iota(jnp.int32, self.size) >= (0 if self.overlap is None else self.overlap)


class Cut(NamedTuple):
    """An axis of `length` elements, in blocks of `size`."""

    length: int
    size: int

    @classmethod
    def of(cls, length: int, most: int) -> Cut:
        """Blocks of about `most` elements or fewer, which divide the length if any near do."""
        count = -(-length // max(most, 1))
        count = next((n for n in range(count, count * 3 // 2 + 1) if length % n == 0), count)
        if length % count == 0:
            return cls(length, length // count)
        size = -(-length // count)
        multiple = 8 if size >= 64 else 1
        return cls(length, min(length, size + -size % multiple))

    @property
    def blocks(self) -> int:
        return -(-self.length // self.size)

    def block(self, index: Array | int) -> Block:
        if self.size == self.length:
            return Block(0, self.size)
        start = jnp.asarray(index, jnp.int32) * self.size
        if self.length % self.size == 0:
            return Block(start, self.size)
        last = jnp.minimum(start, self.length - self.size)
        return Block(last, self.size, start - last)


def take(x: Array, dims: Dims, blocks: Sequence[Block]) -> Array:
    """The part of an array that lies in one block of each axis."""
    for dim, block in zip(dims, blocks, strict=True):
        if dim is not None and block.size != x.shape[dim]:
            x = lax.dynamic_slice_in_dim(
                x, block.start, block.size, dim, allow_negative_indices=False
            )
    return x


def put(x: Array, tile: Array, dims: Dims, blocks: Sequence[Block]) -> Array:
    """`x`, with the part that `take` would give replaced by `tile`."""
    if tile.shape == x.shape:
        return tile
    starts = {dim: block.start for dim, block in zip(dims, blocks, strict=True)}
    indices = [jnp.asarray(starts.get(dim, 0), jnp.int32) for dim in range(x.ndim)]
    return lax.dynamic_update_slice(x, tile, indices, allow_negative_indices=False)


def resized(shape: Sequence[int], dims: Dims, sizes: Sequence[int]) -> tuple[int, ...]:
    along = dict(zip(dims, sizes, strict=True))
    return tuple(along.get(dim, length) for dim, length in enumerate(shape))


def vary(x: ArrayLike, *others: ArrayLike | None) -> Array:
    """Inside a `shard_map`, let `x` vary along the mesh axes that any of the others does."""
    axes = {axis for y in others if y is not None for axis in jax.typeof(y).mat.varying}
    missing = axes - jax.typeof(x).mat.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x  # type: ignore[return-value]


def device_count(args: Sequence[Array]) -> int:
    """How many devices the compiler may split the arrays among."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in args)]
    return max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)


def full(shape: Sequence[int], value: float, dtype: DTypeLike, like: ArrayLike) -> Array:
    return vary(lax.full(shape, value, dtype), like)


def mapped(fn: Callable[..., R], depth: int) -> Callable[..., R]:
    """`fn` under `depth` applications of `vmap`."""
    return mapped(jax.vmap(fn), depth - 1) if depth else fn


def all_mapped(args: Sequence[Array | None], axes: Sequence[int | None]) -> list[Array | None]:
    """Each operand with the axis of a `vmap` first, broadcast if it had none."""
    pairs = list(zip(args, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if x is not None and axis is not None)
    return [
        x if x is None else lax.broadcast(x, [size]) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
