"""Naming the pieces of values that one call needs, and the positions that those lie at."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform.axes import Block, Indices, Location, Selection
from jaxform.graph import Node, Value

from .attention import KeyReductions


class Span(NamedTuple):
    """The call's own positions, moved on by `offset`, and with `extra` more before them."""

    offset: int = 0
    extra: int = 0

    def moved(self, by: int) -> Span:
        return self._replace(offset=self.offset + by)


class Keys(NamedTuple):
    """The positions that an attention reads, with the margins of `Time` at each end."""

    attention: KeyReductions
    before: int = 0
    after: int = 0
    offset: int = 0

    def moved(self, by: int) -> Keys:
        return self._replace(offset=self.offset + by)


Cut = Span | Keys
NEW = Span()


class TimePiece(NamedTuple):
    """A value, cut along some of its axes.

    Attributes:
        store: If it is not None, this is instead what the store with that index gives its readers.
    """

    value: Value
    cuts: tuple[tuple[Location, Cut], ...] = ()
    store: int | None = None

    @classmethod
    def of(cls, value: Value, cuts: Iterable[tuple[Location | None, Cut]]) -> TimePiece:
        present = ((at, cut) for at, cut in cuts if at is not None)
        return cls(value, tuple(sorted(present, key=lambda pair: pair[0])))

    @property
    def attention(self) -> KeyReductions | None:
        return next((cut.attention for _, cut in self.cuts if isinstance(cut, Keys)), None)


class Task(NamedTuple):
    """`run(call, *inputs)` gives the outputs. It has the line and the scopes of `node`.

    Attributes:
        uses_cache: Whether it reads or writes `DecoderCall.arrays`.
    """

    inputs: Sequence[TimePiece]
    outputs: Sequence[TimePiece]
    run: Callable[..., Sequence[Array]]
    node: Node | None = None
    uses_cache: bool = False

    @property
    def attention(self) -> KeyReductions | None:
        return next(filter(None, (x.attention for x in (*self.inputs, *self.outputs))), None)


class Slots(NamedTuple):
    """The keys that an attention reads.

    Attributes:
        is_filled: Whether each slot holds a key yet, or None if all do.
        are_later: Whether the empty slots have positions after those of all the queries.
    """

    selection: Selection
    is_filled: Array | None = None
    are_later: bool = True


@dataclasses.dataclass(frozen=True)
class DecoderCall:
    """One call of a decoder.

    Attributes:
        position: The first of its positions. It is a Python 0 if the cache is known to be empty.
        count: How many positions it has.
        length: That of the whole sequence.
        arrays: Those of the cache. Tasks replace them.
        prefix: How many slots of a full cache are read, if not all.
    """

    position: Array | int
    count: int
    length: int
    arrays: list[Array]
    prefix: int | None = None

    @property
    def is_first(self) -> bool:
        return isinstance(self.position, int)

    def indices(self, span: Span) -> Array:
        """They may lie beyond an array's ends."""
        start = self.position + span.offset - span.extra
        return lax.iota(jnp.int32, self.count + span.extra) + start

    def slots(self, window: int) -> Slots:
        if self.is_first:
            return Slots(Block(0, self.count))
        if window == self.length:
            size = self.prefix or self.length
            return Slots(Block(0, size), lax.iota(jnp.int32, size) < self.position + self.count)
        # One key goes into the ring before that is read. More would overwrite some that are needed.
        slots, last = lax.iota(jnp.int32, window), self.position - int(self.count > 1)
        held = last - (last - slots) % window
        positions = jnp.where(held >= 0, held, slots)
        if self.count == 1:
            return Slots(Indices(positions), held >= 0)
        is_filled = jnp.pad(held >= 0, (0, self.count), constant_values=True)
        return Slots(Indices(jnp.concatenate([positions, self.indices(NEW)])), is_filled, False)

    def selection(self, at: Location, cut: Cut) -> Selection:
        if isinstance(cut, Span):
            start = cut.offset - cut.extra
            if start >= 0 and self.length + cut.offset <= at.length:
                return Block(self.position + start, self.count + cut.extra)
            return Indices(self.indices(cut).clip(0, at.length - 1))
        keys = self.slots(cut.attention.window).selection
        if isinstance(keys, Block) and not cut.before and not cut.after:
            return Block(cut.offset, keys.size)
        after = np.arange(at.length - cut.after, at.length, dtype=np.int32)
        before = np.arange(cut.before, dtype=np.int32)
        positions = keys.positions(self.length) + cut.before
        return Indices(jnp.concatenate([before, positions, after]) + cut.offset)

    def shape(self, piece: TimePiece) -> tuple[int, ...]:
        shape = piece.value.type.shape
        for at, cut in piece.cuts:
            shape = at.resize(shape, self._size(cut))
        return shape

    def _size(self, cut: Cut) -> int:
        if isinstance(cut, Span):
            return self.count + cut.extra
        window = cut.attention.window
        if self.is_first:
            size = self.count
        elif window == self.length:
            size = self.prefix or window
        else:
            size = window + self.count * (self.count > 1)
        return cut.before + size + cut.after


def along(x: Array, at: Location, rank: int) -> Array:
    """A vector with an element for each position, as it broadcasts against a piece."""
    if at.outer > 1 or at.inner > 1:
        x = jnp.broadcast_to(x[:, None], (at.outer, len(x), at.inner)).ravel()
    return lax.expand_dims(x, [dim for dim in range(rank) if dim != rank + at.dim])
