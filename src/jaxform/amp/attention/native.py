"""Calling a kernel with no mask array: with a band, and with lengths or packed documents.

A mask that depends on data is tested when the program runs. Each row is reduced to the first and
last key that it sees, and those must be the ones that the kernel would give it. So no spelling of a
mask has to be recognised, and no guess about one can change a result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._common.meshes import vary
from jaxform._fuse.loops.blocks import put
from jaxform._fuse.terms.cuts import Cut

from . import dense, sharding
from .kernel import Inputs, Kernel, Takes
from .operands import Attended, Operands

# The most elements of a mask that are tested at once.
_LARGEST_TESTED = 2**26
# Below this, an exponential is zero in float32.
_UNDERFLOW = -104.0


class Spans(NamedTuple):
    """For each query, `[*batch, T]`: the first and last key that it sees, and how many it sees.

    Attributes:
        is_ignored: Whether its result does not matter, so that it counts as seeing no key.
    """

    first: Array
    last: Array
    seen: Array
    is_ignored: Array

    @classmethod
    def in_band(cls, operands: Operands, is_needed: Array) -> Spans:
        """Without a mask array. They are just enough to give the kernel its lengths."""
        rows = _positions(is_needed)
        last = (
            rows if operands.call.masks.causal else jnp.full_like(rows, operands.grid[1].size - 1)
        )
        return cls(jnp.zeros_like(rows), last, last + 1, ~is_needed).of_only(is_needed)

    @classmethod
    def of(cls, operands: Operands, args: Sequence[Array], largest_score: Array) -> Spans:
        """A bias must be zero, or else hide the key whatever its score. If not, `last` is wrong."""
        (length, keys), columns = operands.lengths.values(), operands.whole[1]
        cut = Cut.of(length, max(_LARGEST_TESTED // (keys * operands.copies(args)), 1))

        def of_rows(index: Array) -> list[Array]:
            blocks = cut.block(index), columns
            mask, offsets = operands.offsets(operands.tiles(args, blocks), blocks)
            column = lax.broadcasted_iota(jnp.int32, offsets.shape, offsets.ndim - 1)
            is_seen = offsets == 0 if mask is None else (offsets == 0) & mask
            is_hidden = (offsets == -jnp.inf) | (offsets < _UNDERFLOW - 2 * largest_score)
            last = jnp.where(is_seen, column, jnp.where(is_hidden, -1, keys))
            each = jnp.where(is_seen, column, keys), last, is_seen.astype(jnp.int32)
            combine = lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2])
            start = tuple(vary(np.int32(n), offsets) for n in (keys, -1, 0))
            return [x[..., 0, 0, :] for x in lax.reduce(each, start, combine, [offsets.ndim - 1])]

        def write(index: Array, spans: list[Array]) -> list[Array]:
            pairs = zip(spans, of_rows(index), strict=True)
            return [put(x, part, (x.ndim - 1,), [cut.block(index)]) for x, part in pairs]

        spans = [dense.resized(x, (*x.shape[:-1], length)) for x in of_rows(jnp.int32(0))]
        if cut.blocks > 1:
            spans = lax.fori_loop(np.int32(1), np.int32(cut.blocks), write, spans)
        first, last, seen = spans
        return cls(first, last, seen, _positions(seen) >= operands.grid[0].size)

    def of_only(self, is_needed: Array) -> Spans:
        """With the other queries ignored."""
        fills = jnp.iinfo(jnp.int32).max, -1, 0, True
        return Spans._make(jnp.where(is_needed, *pair) for pair in zip(self, fills, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Native:
    """One call on whole sequences. Without `spans`, the mask is just the kernel's band.

    Attributes:
        shift: `[*batch]`: how far each sequence is rolled towards its start for the kernel.
    """

    operands: Operands
    kernel: Kernel
    spans: Spans | None = None
    shift: Array | None = None

    def shifted(self) -> Native:
        """The call on sequences that begin at the first key which a query sees."""
        assert self.spans is not None
        first, last, seen, is_ignored = self.spans
        shift = jnp.where(seen.any(-1), first.min(-1), 0)
        # A row that sees no key keeps the `last` that says whether its bias is of use.
        first, last = (jnp.where(seen > 0, x - shift[..., None], x) for x in (first, last))
        spans = Spans._make(_rolled(x, shift) for x in (first, last, seen, is_ignored))
        return dataclasses.replace(self, spans=spans, shift=shift)

    def fits(self) -> Array:
        """Whether the kernel hides just what the mask does."""
        assert self.spans is not None
        kernel, (first, last, count, is_ignored), rows = self.kernel, self.spans, self._rows
        if kernel.takes is Takes.DOCUMENTS:
            starts, axis = self._starts(), rows.ndim - 1
            low = lax.cummax(jnp.where(starts, rows, 0), axis)
            is_end = jnp.roll(starts, -1, axis)
            high = lax.cummin(jnp.where(is_end, rows, rows.shape[-1]), axis, reverse=True)
            has_capacity = starts.sum(-1).max() <= kernel.documents
        else:
            low, high, has_capacity = (
                jnp.zeros_like(rows),
                self._lengths()[..., 1:] - 1,
                jnp.bool(True),
            )
        low = jnp.maximum(low, rows - kernel.window + 1) if kernel.window else low
        high = jnp.minimum(high, rows) if kernel.causal else high
        fits = (first == low) & (last == high) & (count == high - low + 1)
        # A row in which a bias hides every key is not empty: its scores still count.
        may_be_empty = self.operands.call.masks.bias is None or is_ignored
        return has_capacity & jnp.where(count == 0, may_be_empty & (last < 0), fits).all()

    def forward(self, args: Sequence[Array]) -> Attended:
        x = self._inputs(*self._for_kernel(self.operands.qkv(args, self.operands.whole)))
        out, lse = sharding.forward(self.kernel, x)
        if self.spans is None:
            return Attended(out, jnp.zeros_like(lse), lse)
        is_empty = jnp.broadcast_to(self.spans.seen[..., None, None, :] == 0, lse.shape)
        out = jnp.where(dense.by_query(is_empty[..., None]), 0, out)
        top = jnp.where(is_empty, -jnp.inf, jnp.zeros_like(lse))
        (out,) = self._from_kernel([out])
        return Attended(out, *self._from_kernel([top, jnp.where(is_empty, 0, lse)], axis=-1))

    def backward(
        self, args: Sequence[Array], varied: Sequence[int], saved: Attended, cotangent: Array
    ) -> list[Array]:
        def qkv(some: dict[int, Array]) -> list[Array]:
            return self.operands.qkv(
                [some.get(i, x) for i, x in enumerate(args)], self.operands.whole
            )

        arrays, vjp = jax.vjp(qkv, {i: args[i] for i in varied})
        x, lse = self._inputs(*self._for_kernel(arrays)), saved.lse
        if self.spans is not None:  # The kernel lets an empty row see some keys, with no weight.
            lse = jnp.where(saved.top == -jnp.inf, 2.0**100, lse)
        out, cotangent = self._for_kernel([saved.out, cotangent])
        (lse,) = self._for_kernel([lse], axis=-1)
        grads = sharding.backward(self.kernel, x, out, lse, cotangent)
        if self.spans is not None and x.lengths is not None:
            grads = [
                _within(grad, x.lengths[..., min(i, 1)], axis)
                for i, (grad, axis) in enumerate(zip(grads, (-4, -3, -3), strict=True))
            ]
        return [*vjp(self._from_kernel(grads))[0].values()]

    def _for_kernel(self, arrays: Sequence[Array], axis: int | None = None) -> list[Array]:
        return [x if self.shift is None else _rolled(x, self.shift, axis) for x in arrays]

    def _from_kernel(self, arrays: Sequence[Array], axis: int | None = None) -> list[Array]:
        return [x if self.shift is None else _rolled(x, -self.shift, axis) for x in arrays]

    @property
    def _rows(self) -> Array:
        assert self.spans is not None
        return _positions(self.spans.seen)

    def _lengths(self) -> Array:
        assert self.spans is not None
        ends = jnp.where(self.spans.seen > 0, self._rows, 0), jnp.maximum(self.spans.last, 0)
        return jnp.stack([x.max(-1) + 1 for x in ends], -1)

    def _starts(self) -> Array:
        """A run of empty rows counts as a document."""
        assert self.spans is not None
        rows, is_empty = self._rows, self.spans.seen == 0
        return (rows == 0) | (self.spans.first == rows) | (is_empty & ~jnp.roll(is_empty, 1, -1))

    def _inputs(self, q: Array, k: Array, v: Array) -> Inputs:
        batch = q.shape[:-4]
        if self.kernel.takes is Takes.DOCUMENTS:
            return Inputs(q, k, v, starts=jnp.broadcast_to(self._starts(), q.shape[:-3]))
        if self.kernel.takes is Takes.NOTHING:
            return Inputs(q, k, v)
        if self.spans is None:
            lengths = jnp.array([q.shape[-4], self.operands.grid[1].size], jnp.int32)
            return Inputs(q, k, v, lengths=jnp.broadcast_to(lengths, (*batch, 2)))
        return Inputs(q, k, v, lengths=jnp.broadcast_to(self._lengths(), (*batch, 2)))


def _positions(like: Array) -> Array:
    """Each element's index along the last dimension."""
    return lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)


def _rolled(x: Array, shift: Array, axis: int | None = None) -> Array:
    """Each example rolled towards its start, by default along the axis after the batch's."""
    axis = shift.ndim if axis is None else axis % x.ndim
    shift = lax.expand_dims(shift, range(shift.ndim, x.ndim))
    shape = [length if dim == axis else 1 for dim, length in enumerate(x.shape)]
    indices = (lax.broadcasted_iota(jnp.int32, shape, axis) + shift) % x.shape[axis]
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds")


def _within(x: Array, lengths: Array, axis: int) -> Array:
    """With zeros beyond each example's length."""
    position = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + axis)
    return jnp.where(position < lax.expand_dims(lengths, range(lengths.ndim, x.ndim)), x, 0)
