"""Where the examples lie in an array, and how they are dealt into tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike


class Position(NamedTuple):
    """A dimension that holds `outer` runs of `length` examples, each of `inner` elements.

    `dim` is negative, so it stays the same when a loop slices or stacks the array.
    """

    dim: int
    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, shape: Sequence[int], dim: int) -> Position:
        return cls(dim - len(shape), 1, shape[dim], 1)

    def resize(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        """The shape, with this many examples."""
        resized = list(shape)
        resized[self.dim] = self.outer * length * self.inner
        return tuple(resized)


@dataclasses.dataclass(frozen=True)
class Grid:
    """`count` tiles of equal size. If they are ragged, the last example is repeated to fill them.

    Repeating real data means that the user's code meets no value that it would not have met.

    Attributes:
        spread: How many devices share each tile. A tile takes some of every device's examples.
    """

    count: int
    spread: int = 1

    def size(self, length: int) -> int:
        """How many examples a tile has, out of `length`."""
        return -(-length // (self.count * self.spread)) * self.spread

    def shape(self, shape: Sequence[int], position: Position | None) -> tuple[int, ...]:
        return position.resize(shape, self.size(position.length)) if position else tuple(shape)

    def split(self, x: Array, position: Position) -> Array:
        """All the tiles, stacked."""
        dim, (_, outer, length, inner) = x.ndim + position.dim, position
        before, after = (*x.shape[:dim], outer), (inner, *x.shape[dim + 1 :])
        rows, padded = (
            replicated(x).reshape(*before, length, *after),
            self.size(length) * self.count,
        )
        if padded > length:
            rows = rows[(slice(None),) * len(before) + (np.minimum(np.arange(padded), length - 1),)]
        dealt = rows.reshape(
            *before, self.spread, self.count, padded // self.spread // self.count, *after
        )
        tiles = jnp.moveaxis(dealt, dim + 2, 0).reshape(self.count, *self.shape(x.shape, position))
        return sharded_as(tiles, jax.typeof(x))

    def join(self, tiles: Array, position: Position) -> Array:
        """The inverse of `split`."""
        shape, (_, outer, length, inner) = tiles.shape[1:], position
        dim, size = len(shape) + position.dim, self.size(length)
        before, after = (*shape[:dim], outer), (inner, *shape[dim + 1 :])
        dealt = replicated(tiles).reshape(
            self.count, *before, self.spread, size // self.spread, *after
        )
        rows = jnp.moveaxis(dealt, 0, dim + 2).reshape(*before, self.count * size, *after)
        return lax.slice_in_dim(rows, 0, length, axis=dim + 1).reshape(
            position.resize(shape, length)
        )


@dataclasses.dataclass(frozen=True)
class Tile:
    """One tile of a grid."""

    grid: Grid
    number: Array

    def take(self, x: Array, position: Position) -> Array:
        return lax.dynamic_index_in_dim(self.grid.split(x, position), self.number, keepdims=False)

    def elements(self, position: Position) -> Array:
        """Where each of its elements is, along the whole array's dimension."""
        _, outer, length, inner = position
        runs, within = (lax.iota(jnp.int32, n) for n in (outer, inner))
        examples = runs[:, None] * length + jnp.minimum(self._examples(length), length - 1)[None]
        return (examples[..., None] * inner + within[None, None]).ravel()

    def masked(self, x: Array, position: Position | None, fill: ArrayLike) -> Array:
        """This tile of an array, with `fill` in place of the repeated examples."""
        if position is None or position.length % (self.grid.count * self.grid.spread) == 0:
            return x
        is_real = self._examples(position.length) < position.length
        is_real = jnp.tile(jnp.repeat(is_real, position.inner), position.outer)
        others = [d for d in range(x.ndim) if d != x.ndim + position.dim]
        return jnp.where(lax.expand_dims(is_real, others), x, jnp.asarray(fill, x.dtype))

    def _examples(self, length: int) -> Array:
        run = self.grid.size(length) // self.grid.spread
        device, within = jnp.divmod(lax.iota(jnp.int32, run * self.grid.spread), run)
        return (device * self.grid.count + self.number) * run + within


def replicated(x: Array) -> Array:
    """On an Explicit mesh, JAX refuses to reshape or slice a dimension that is split."""
    sharding = jax.typeof(x).sharding
    return (
        jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
    )


def sharded_as(x: Array, type_: jax.core.ShapedArray) -> Array:
    """On an Explicit mesh, `x` with its last dimensions split as those of the type are."""
    if not any(spec := type_.sharding.spec):
        return x
    spec = PartitionSpec(*[None] * (x.ndim - type_.ndim), *spec)
    return jax.sharding.reshard(x, type_.sharding.update(spec=spec))
