"""Calling a kernel with no mask array: with a band, and with lengths or packed documents.

A mask that depends on data is tested when the program runs. Each row is reduced to the first and
last key that it sees, and those must be the ones that the kernel would give it. So no spelling of a
mask has to be recognised, and no guess about one can change a result.

    mask        first   last    seen
    1 0 0 0     0       0       1
    1 1 0 0     0       1       2
    0 0 1 0     2       2       1
    0 0 1 1     2       3       2

Here a document starts at queries 0 and 2, whose first key is their own. A causal kernel that is
given those documents has the same three numbers in every row, so it fits.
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
from .kernel import WEIGHTLESS_LSE, Inputs, Kernel, Takes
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
        rows, (_, keys) = _positions(is_needed), operands.grid
        last = rows if operands.call.masks.causal else jnp.full_like(rows, keys.size - 1)
        return cls(jnp.zeros_like(rows), last, last + 1, ~is_needed).of_only(is_needed)

    @classmethod
    def of(cls, operands: Operands, args: Sequence[Array], largest_score: Array) -> Spans:
        """Those of the mask and the bias, which are read a block of queries at a time."""
        queries, keys = operands.lengths.values()
        _, all_keys = operands.whole
        rows_at_once = max(_LARGEST_TESTED // (keys * operands.copies(args)), 1)
        cut = Cut.of(queries, rows_at_once)

        def of_block(index: Array) -> list[Array]:
            blocks = cut.block(index), all_keys
            mask, offsets = operands.offsets(operands.tiles(args, blocks), blocks)
            return _first_last_and_count(mask, offsets, largest_score)

        def write_block(index: Array, spans: list[Array]) -> list[Array]:
            pairs = zip(spans, of_block(index), strict=True)
            return [put(x, part, (x.ndim - 1,), [cut.block(index)]) for x, part in pairs]

        spans = [dense.resized(x, (*x.shape[:-1], queries)) for x in of_block(jnp.int32(0))]
        if cut.blocks > 1:
            spans = lax.fori_loop(np.int32(1), np.int32(cut.blocks), write_block, spans)
        first, last, seen = spans
        is_padding = _positions(seen) >= operands.grid[0].size
        return cls(first, last, seen, is_ignored=is_padding)

    def of_only(self, is_needed: Array) -> Spans:
        """With the other queries ignored."""
        return Spans(
            first=jnp.where(is_needed, self.first, jnp.iinfo(jnp.int32).max),
            last=jnp.where(is_needed, self.last, -1),
            seen=jnp.where(is_needed, self.seen, 0),
            is_ignored=jnp.where(is_needed, self.is_ignored, True),
        )

    def lengths(self) -> Array:
        """`[*batch, 2]`: how many queries and keys of each example a kernel must be given."""
        live_rows = jnp.where(self.seen > 0, _positions(self.seen), 0)
        last_keys = jnp.maximum(self.last, 0)
        return jnp.stack([live_rows.max(-1) + 1, last_keys.max(-1) + 1], -1)

    def document_starts(self) -> Array:
        """Whether each query begins a document. A run of empty rows counts as one."""
        rows, is_empty = _positions(self.seen), self.seen == 0
        sees_nothing_earlier = (rows == 0) | (self.first == rows)
        begins_empty_run = is_empty & ~jnp.roll(is_empty, 1, -1)
        return sees_nothing_earlier | begins_empty_run


def _first_last_and_count(mask: Array | None, offsets: Array, largest_score: Array) -> list[Array]:
    """Of the keys that each query sees.

    A bias must be zero, or else hide the key whatever its score. At any other, `last` is put beyond
    the keys, so that no kernel fits.
    """
    axis, keys = offsets.ndim - 1, offsets.shape[-1]
    column = _positions(offsets)
    is_seen = offsets == 0
    if mask is not None:
        is_seen &= mask
    is_hidden = (offsets == -jnp.inf) | (offsets < _UNDERFLOW - 2 * largest_score)
    last = jnp.where(is_seen, column, jnp.where(is_hidden, -1, keys))
    first = jnp.where(is_seen, column, keys)
    count = is_seen.astype(jnp.int32)

    def combine(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array, Array]:
        (first_a, last_a, count_a), (first_b, last_b, count_b) = a, b
        return lax.min(first_a, first_b), lax.max(last_a, last_b), count_a + count_b

    of_no_keys = tuple(vary(np.int32(n), offsets) for n in (keys, -1, 0))
    reduced = lax.reduce((first, last, count), of_no_keys, combine, [axis])
    return [x[..., 0, 0, :] for x in reduced]  # All heads have the same mask.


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
        kernel, spans = self.kernel, self.spans
        rows = _positions(spans.seen)
        # The kernel lets each query see the keys from `low` to `high`.
        if kernel.takes is Takes.DOCUMENTS:
            starts, axis = spans.document_starts(), rows.ndim - 1
            low = lax.cummax(jnp.where(starts, rows, 0), axis)
            is_end = jnp.roll(starts, -1, axis)
            high = lax.cummin(jnp.where(is_end, rows, rows.shape[-1]), axis, reverse=True)
            has_capacity = starts.sum(-1).max() <= kernel.documents
        else:
            low = jnp.zeros_like(rows)
            high = spans.lengths()[..., 1:] - 1
            has_capacity = jnp.bool(True)
        if kernel.window:
            low = jnp.maximum(low, rows - kernel.window + 1)
        if kernel.causal:
            high = jnp.minimum(high, rows)

        is_same = (spans.first == low) & (spans.last == high) & (spans.seen == high - low + 1)
        # A row in which a bias hides every key is not empty: its scores still count.
        may_be_empty = self.operands.call.masks.bias is None or spans.is_ignored
        row_fits = jnp.where(spans.seen == 0, may_be_empty & (spans.last < 0), is_same)
        return has_capacity & row_fits.all()

    def forward(self, args: Sequence[Array]) -> Attended:
        q, k, v = self._for_kernel(self.operands.qkv(args, self.operands.whole))
        out, lse = sharding.forward(self.kernel, self._inputs(q, k, v))
        if self.spans is None:
            return Attended(out, jnp.zeros_like(lse), lse)
        is_empty = jnp.broadcast_to(self.spans.seen[..., None, None, :] == 0, lse.shape)
        out = jnp.where(dense.by_query(is_empty[..., None]), 0, out)
        top = jnp.where(is_empty, -jnp.inf, jnp.zeros_like(lse))
        (out,) = self._from_kernel([out])
        top, lse = self._from_kernel([top, jnp.where(is_empty, 0, lse)], axis=-1)
        return Attended(out, top, lse)

    def backward(
        self, args: Sequence[Array], varied: Sequence[int], saved: Attended, cotangent: Array
    ) -> list[Array]:
        def read(replaced: dict[int, Array]) -> list[Array]:
            arrays = [replaced.get(i, x) for i, x in enumerate(args)]
            return self.operands.qkv(arrays, self.operands.whole)

        qkv, vjp = jax.vjp(read, {i: args[i] for i in varied})
        x = self._inputs(*self._for_kernel(qkv))
        lse = saved.lse
        if self.spans is not None:  # The kernel lets an empty row see some keys, with no weight.
            lse = jnp.where(saved.top == -jnp.inf, WEIGHTLESS_LSE, lse)
        out, cotangent = self._for_kernel([saved.out, cotangent])
        (lse,) = self._for_kernel([lse], axis=-1)
        dq, dk, dv = sharding.backward(self.kernel, x, out, lse, cotangent)
        if self.spans is not None and x.lengths is not None:
            dq = _within(dq, x.lengths[..., 0], axis=-4)
            dk = _within(dk, x.lengths[..., 1], axis=-3)
            dv = _within(dv, x.lengths[..., 1], axis=-3)
        (grads,) = vjp(self._from_kernel([dq, dk, dv]))
        return list(grads.values())

    def _for_kernel(self, arrays: Sequence[Array], axis: int | None = None) -> list[Array]:
        return [x if self.shift is None else _rolled(x, self.shift, axis) for x in arrays]

    def _from_kernel(self, arrays: Sequence[Array], axis: int | None = None) -> list[Array]:
        return [x if self.shift is None else _rolled(x, -self.shift, axis) for x in arrays]

    def _inputs(self, q: Array, k: Array, v: Array) -> Inputs:
        if self.kernel.takes is Takes.NOTHING:
            return Inputs(q, k, v)
        if self.kernel.takes is Takes.DOCUMENTS:
            assert self.spans is not None
            starts = jnp.broadcast_to(self.spans.document_starts(), q.shape[:-3])
            return Inputs(q, k, v, starts=starts)
        if self.spans is None:  # The lengths only hide the keys' padding.
            lengths = jnp.array([q.shape[-4], self.operands.grid[1].size], jnp.int32)
        else:
            lengths = self.spans.lengths()
        return Inputs(q, k, v, lengths=jnp.broadcast_to(lengths, (*q.shape[:-4], 2)))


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
