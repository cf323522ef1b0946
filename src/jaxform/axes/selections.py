"""`Selection`: some of the positions along an axis, and the pieces of arrays that lie at them."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxform._common.meshes import replicated, sharded_as

from .locations import Location
from .signatures import Shape


class Selection(abc.ABC):
    """A fixed number of positions along an axis. Which ones they are may be traced.

    The positions are all in range, so the user's equations meet no value that they would not have
    met anyway. To fill the fixed number, some may be repeats, which are not *real*: a sum over the
    axis leaves them out. The real ones are distinct.

    A subclass is a pytree. Each method gets the axis's `length`.
    """

    @abc.abstractmethod
    def count(self, length: int) -> int:
        """How many positions it has."""

    @abc.abstractmethod
    def positions(self, length: int) -> Array:
        """Each position, as an integer."""

    @abc.abstractmethod
    def is_real(self, length: int) -> Array | None:
        """A Boolean for each position, or None if all are real."""

    def take(self, x: Array, axis: int | Location = 0) -> Array:
        """The piece of a whole array."""
        location = _located(x, axis)
        elements = self.elements(location)
        piece = jnp.take(replicated(x), elements, location.dim, mode="clip")
        return sharded_as(piece, jax.typeof(x))

    def put(self, whole: Array, piece: Array, axis: int | Location = 0) -> Array:
        """A whole array, with a piece's real positions in place of its own."""
        location = _located(whole, axis)
        elements = self.elements(location)
        # The repeats are dropped. Each gets an index of its own, as the derivative is then cheaper.
        beyond = whole.shape[location.dim] + lax.iota(jnp.int32, len(elements))
        elements = self.masked(elements, location._replace(dim=-1), beyond)
        target = replicated(whole).at[*[slice(None)] * (whole.ndim + location.dim), elements]
        result = target.set(replicated(piece), mode="drop", unique_indices=True)
        return sharded_as(result, jax.typeof(whole))

    def shape(self, whole: Sequence[int], location: Location | None) -> Shape:
        """The shape of the piece of an array."""
        if location is None:
            return tuple(whole)
        return location.resize(whole, self.count(location.length))

    def elements(self, location: Location) -> Array:
        """Where each element of a piece is, along the whole array's dimension."""
        _, outer, length, inner = location
        starts = lax.iota(jnp.int32, outer)[:, None] * length
        positions = starts + self.positions(length).astype(jnp.int32)[None]
        return (positions[..., None] * inner + lax.iota(jnp.int32, inner)[None, None]).ravel()

    def masked(self, piece: Array, location: Location | None, fill: ArrayLike) -> Array:
        """A piece with `fill` at the positions that are not real."""
        is_real = None if location is None else self.is_real(location.length)
        if location is None or is_real is None:
            return piece
        is_real = jnp.tile(jnp.repeat(is_real, location.inner), location.outer)
        others = [dim for dim in range(piece.ndim) if dim != piece.ndim + location.dim]
        return jnp.where(lax.expand_dims(is_real, others), piece, jnp.asarray(fill, piece.dtype))


def _located(x: Array, axis: int | Location) -> Location:
    return axis if isinstance(axis, Location) else Location.along(x.shape, axis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block(Selection):
    """`size` positions in a row, from `start`.

    Attributes:
        overlap: How many of its first positions belong to the previous block, and so are not real.
            None stands for a static 0.
    """

    start: Array | int
    size: int = dataclasses.field(metadata={"static": True})
    overlap: Array | None = None

    @classmethod
    def numbered(cls, index: Array | int, size: int, length: int) -> Block:
        """One of the blocks that cover an axis. A ragged last one overlaps the one before it."""
        if size >= length:
            return cls(0, length)
        start = jnp.asarray(index, jnp.int32) * size
        if length % size == 0:
            return cls(start, size)
        last_start = jnp.minimum(start, length - size)
        return cls(last_start, size, start - last_start)

    def count(self, length: int) -> int:
        return self.size

    def positions(self, length: int) -> Array:
        return lax.iota(jnp.int32, self.size) + self.start

    def is_real(self, length: int) -> Array | None:
        return None if self.overlap is None else lax.iota(jnp.int32, self.size) >= self.overlap

    def take(self, x: Array, axis: int | Location = 0) -> Array:
        dim, outer, length, inner = _located(x, axis)
        if outer > 1:
            return super().take(x, axis)
        if self.size == length:
            return x
        # A slice is quicker than a gather, and so is its transpose.
        start, size = self.start * inner if inner > 1 else self.start, self.size * inner
        piece = lax.dynamic_slice_in_dim(
            replicated(x), start, size, x.ndim + dim, allow_negative_indices=False
        )
        return sharded_as(piece, jax.typeof(x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indices(Selection):
    """The positions in a vector of integers, in any order.

    Attributes:
        real: A Boolean for each index, or None if all are real.
    """

    indices: Array
    real: Array | None = None

    @classmethod
    def ranked(cls, ranks: Array, size: int, after: Array | int = 0) -> Indices:
        """The first `size` true positions of a mask, or those that follow the first `after`.

        `ranks` is the mask's cumulative sum. If it has too few, the first of them is repeated.
        """
        wanted = lax.iota(jnp.int32, size) + after + 1
        # Unlike `nonzero`, a search needs no scatter. Unrolled, it is one kernel.
        found = jnp.searchsorted(ranks, wanted, method="scan_unrolled").astype(jnp.int32)
        is_real = found < len(ranks)
        return cls(jnp.where(is_real, found, jnp.where(is_real[0], found[0], 0)), is_real)

    @property
    def size(self) -> int:
        return len(self.indices)

    def count(self, length: int) -> int:
        return len(self.indices)

    def positions(self, length: int) -> Array:
        return self.indices

    def is_real(self, length: int) -> Array | None:
        return self.real
