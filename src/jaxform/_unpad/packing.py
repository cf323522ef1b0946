"""Gathering the live rows of an array into a piece, and putting them back.

With 2 examples of 4 tokens, of which 3 and 1 are live, an array of shape (2, 4, d) has a piece of
shape (1, 4, d), at the flat positions [0, 1, 2, 4]. The piece keeps the array's rank, so the
equations that were written for the array run on it as they are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform.axes import Indices

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A selection of the rows of some arrays, whose row dimensions count as one.

    The rows are in equal runs, one for each device that the batch is split among. Each run has a
    selection of its own, so that no row moves to another device.

    Attributes:
        selections: The positions within each run, stacked.
        name: Two selections with one name are the same.
    """

    selections: Indices
    name: Hashable = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, is_live: Array, size: int, name: Hashable) -> Rows:
        """The first `size` live rows of each run. The first of them is repeated to fill it."""
        ranks = jnp.cumsum(is_live, 1, dtype=jnp.int32)
        return cls(jax.vmap(Indices.ranked, (0, None))(ranks, size), name)

    @property
    def runs(self) -> int:
        return self.selections.indices.shape[0]

    @property
    def size(self) -> int:
        return self.selections.indices.size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """Some rows of an array.

    Attributes:
        dims: The array's row dimensions, the slowest first. In a piece, the last of them has all
            the rows, and the others have a length of 1.
        lengths: Their lengths in the whole array.
    """

    rows: Rows
    dims: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    lengths: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    @property
    def key(self) -> Hashable:
        return self.rows.name, self.dims

    def at(self, dims: tuple[int, ...]) -> Packing:
        """The same rows of an array that has them along other dimensions."""
        return dataclasses.replace(self, dims=dims)

    def piece_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        shape = [1 if dim in self.dims else length for dim, length in enumerate(whole)]
        shape[self.dims[-1]] = self.rows.size
        return tuple(shape)

    def coordinates(self) -> list[Array]:
        """For each row dimension, the index along it of each row."""
        starts = lax.iota(jnp.int32, self.rows.runs)[:, None] * self._run_length
        flat, coordinates = (starts + self.rows.selections.indices).ravel(), []
        for length in reversed(self.lengths):
            coordinates.append(flat % length)
            flat = flat // length
        return coordinates[::-1]

    def positions(self, rank: int) -> dict[int, Array]:
        """The coordinates by dimension, as they broadcast against a piece of this rank."""
        shape = self.piece_shape([1] * rank)
        pairs = zip(self.dims, self.coordinates(), strict=True)
        return {dim: indices.reshape(shape) for dim, indices in pairs}

    def take(self, x: Array) -> Array:
        """The piece of an array, which may have a length of 1 along some row dimensions."""
        count, rows = len(self.dims), self.rows
        x = jnp.moveaxis(x, self.dims, range(count))
        own, others = x.shape[:count], x.shape[count:]
        if own == self.lengths:
            runs = x.reshape(rows.runs, self._run_length, *others)
            taken = jax.vmap(Indices.take)(rows.selections, runs)
        else:
            pairs = zip(self.coordinates(), own, strict=True)
            indices = tuple(index if length > 1 else 0 for index, length in pairs)
            taken = x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        piece = taken.reshape(*[1] * (count - 1), rows.size, *others)
        return jnp.moveaxis(piece, range(count), self.dims)

    def put(self, piece: Array) -> Array:
        """The whole array. Zeros in the other rows could make NaN, so they repeat a live one."""
        count, rows = len(self.dims), self.rows
        piece = jnp.moveaxis(piece, self.dims, range(count))
        others = piece.shape[count:]
        runs = piece.reshape(rows.runs, rows.size // rows.runs, *others)
        shape = rows.runs, self._run_length, *others
        filler = jnp.broadcast_to(lax.stop_gradient(runs[:, :1]), shape)
        whole = jax.vmap(Indices.put)(rows.selections, filler, runs)
        return jnp.moveaxis(whole.reshape(*self.lengths, *others), range(count), self.dims)

    def sliced(self, starts: Sequence[int], lengths: tuple[int, ...]) -> Packing:
        """The same rows, as they lie in a slice that leaves each run its own."""
        rows, old = self.rows, self.rows.selections
        flat, is_inside = jnp.zeros(rows.size, jnp.int32), jnp.ones(rows.size, jnp.bool)
        for index, start, length in zip(self.coordinates(), starts, lengths, strict=True):
            is_inside &= (start <= index) & (index < start + length)
            flat = flat * length + jnp.clip(index - start, 0, length - 1)
        indices = flat.reshape(old.indices.shape) % (math.prod(lengths) // rows.runs)
        is_real = is_inside.reshape(old.indices.shape) & jnp.asarray(old.real)
        name = rows.name, self.lengths, tuple(starts), lengths
        return Packing(Rows(Indices(indices, is_real), name), self.dims, lengths)

    @property
    def _run_length(self) -> int:
        return math.prod(self.lengths) // self.rows.runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An array of which only some rows are at hand."""

    piece: Array
    packing: Packing

    def unpacked(self) -> Array:
        return self.packing.put(self.piece)

    def without_repeats(self) -> Array:
        """The piece, with zeros in the rows that only fill it."""
        shape = self.packing.piece_shape([1] * self.piece.ndim)
        is_real = jnp.reshape(jnp.asarray(self.packing.rows.selections.real), shape)
        return jnp.where(is_real, self.piece, jnp.zeros((), self.piece.dtype))

    def reshaped(self, shape: tuple[int, ...]) -> Packed | None:
        """After a reshape that merges or splits the row dimensions, and mixes in no others."""
        old, piece = self.packing, self.piece
        first, last = old.dims[0], old.dims[-1]
        between = [dim for dim in range(first, last) if dim not in old.dims]
        if old.dims != tuple(sorted(old.dims)) or any(piece.shape[dim] != 1 for dim in between):
            return None
        before = math.prod(piece.shape[:first])
        through = before * math.prod(old.lengths)
        ends = [math.prod(shape[: dim + 1]) for dim in range(len(shape))]
        dims = tuple(d for d, end in enumerate(ends) if before < end <= through and shape[d] != 1)
        lengths = tuple(shape[dim] for dim in dims)
        if math.prod(lengths) != math.prod(old.lengths) or ends[dims[-1]] != through:
            return None
        packing = Packing(old.rows, dims, lengths)
        return Packed(piece.reshape(packing.piece_shape(shape)), packing)

    def sliced(self, starts: Sequence[int], shape: tuple[int, ...]) -> Packed | None:
        """After a slice such as `logits[:, :-1]`. One that leaves a single row gives None."""
        old, runs = self.packing, self.packing.rows.runs
        lengths = tuple(shape[dim] for dim in old.dims)
        keeps_runs = runs == 1 or (lengths[0] == old.lengths[0] and lengths[0] % runs == 0)
        if not keeps_runs or 1 in lengths or 0 in shape:
            return None
        packing = old.sliced([starts[dim] for dim in old.dims], lengths)
        within = [0 if dim in old.dims else start for dim, start in enumerate(starts)]
        limits = [start + n for start, n in zip(within, packing.piece_shape(shape), strict=True)]
        return Packed(lax.slice(self.piece, within, limits), packing)
