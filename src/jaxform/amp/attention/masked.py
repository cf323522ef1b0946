"""Calling a kernel with any mask or bias as an array: whole if that is small, or else in blocks.

The blocks are pairs of a run of queries and a run of keys, so those that are provably hidden can be
skipped. Their results are joined by their log-sum-exps. The backward kernel is given the joint
result and log-sum-exp, and then gives each pair's exact share of the gradients.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxform._common.meshes import full
from jaxform._fuse.loops.blocks import Blocks, put, resized
from jaxform._fuse.loops.online_softmax import while_visible
from jaxform._fuse.loops.sweeps import Sweep
from jaxform._fuse.terms import bounds
from jaxform._fuse.terms.cuts import Cut
from jaxform.axes import Location

from . import dense, masking, sharding
from .kernel import WEIGHTLESS_LSE, Inputs, Kernel, Takes
from .operands import Attended, Operands

# The most elements of a bias that one call is given.
_LARGEST_BIAS = 2**26
# Joining the results of blocks with this side moves about a tenth of what the kernel costs.
_SIDE = 2048
# A shorter side is a multiple of this.
_SHORTEST_SIDE = 128

# From the cuts of the unpadded queries and keys to a bound on the scores in each pair of blocks.
Highest = Callable[[Sequence[Cut]], Array]


def side(
    operands: Operands, args: Sequence[Array], *, has_causal_flag: bool, is_learned: bool
) -> int | None:
    """The length of a block, or None if one call does best."""
    masks = operands.call.masks
    rows, columns = operands.lengths.values()
    # For a bias's gradient, cuDNN sets aside the scores of every example and head.
    copies = operands.copies(args, of_scores=is_learned)
    fits_one_call = copies * rows * columns <= _LARGEST_BIAS
    kernel_skips_hidden = masks.causal and has_causal_flag and not masks.window
    has_little_to_skip = min(rows, columns) <= 2 * _SIDE
    if fits_one_call and (kernel_skips_hidden or has_little_to_skip):
        return None
    longest = math.isqrt(_LARGEST_BIAS // copies)
    longest -= longest % _SHORTEST_SIDE
    length = min(_SIDE, max(longest, _SHORTEST_SIDE))
    return length if length < max(axis.size for axis in operands.grid) else None


@dataclasses.dataclass(frozen=True)
class Masked:
    """One call, on one pair of blocks or on everything."""

    operands: Operands
    kernel: Kernel

    def forward(self, tiles: Sequence[Array], blocks: Blocks | None = None) -> Attended:
        q, k, v, offsets, _ = self._read(tiles, blocks or self.operands.whole)
        top = jnp.max(offsets, -1, keepdims=True)
        prepared = self._prepared(offsets, top)
        x = Inputs(masking.without(prepared.saturated, q), k, v, prepared.bias)
        out, lse = sharding.forward(self.kernel, x)
        out = masking.without(prepared.empty, out)
        return Attended(out, jnp.broadcast_to(top[..., 0], lse.shape), lse)

    def backward(
        self,
        tiles: Sequence[Array],
        varied: Sequence[int],
        saved: Attended,
        cotangent: Array,
        blocks: Blocks | None = None,
    ) -> list[Array]:
        def read(replaced: dict[int, Array]) -> tuple[list[Array], tuple[Array, Array | None]]:
            """The arrays that the kernel gives cotangents for, and then the offsets and mask."""
            arrays = [replaced.get(i, x) for i, x in enumerate(tiles)]
            q, k, v, offsets, mask = self._read(arrays, blocks or self.operands.whole)
            differentiated = [q, k, v]
            if self.kernel.takes is Takes.LEARNED_BIAS:
                differentiated.append(offsets)
            return differentiated, (offsets, mask)

        varied_tiles = {i: tiles[i] for i in varied}
        (q, k, v, *_), vjp, (offsets, mask) = jax.vjp(read, varied_tiles, has_aux=True)
        # `saved.top` was broadcast to every example and head. The offsets may be shared by them.
        top = lax.slice(saved.top, [0] * saved.top.ndim, offsets.shape[:-1])[..., None]
        prepared = self._prepared(offsets, top)
        lse = jnp.where(saved.top == -jnp.inf, WEIGHTLESS_LSE, saved.lse)

        x = Inputs(q, k, v, prepared.bias)
        unsaturated = x._replace(q=masking.without(prepared.saturated, q))
        dq, dk, dv, *d_bias = sharding.backward(self.kernel, unsaturated, saved.out, lse, cotangent)
        if prepared.saturated is not None:
            dq = masking.without(prepared.saturated, dq)
            dq, dk = masking.add_saturated_gradients(
                (dq, dk), self.kernel, x, mask, prepared.saturated, (saved.out, lse, cotangent)
            )
        d_offsets = [grad.astype(jnp.float32) for grad in d_bias]
        (grads,) = vjp([dq, dk, dv, *d_offsets])
        return list(grads.values())

    def _read(
        self, tiles: Sequence[Array], blocks: Blocks
    ) -> tuple[Array, Array, Array, Array, Array | None]:
        """The queries, keys, values, offsets and mask."""
        q, k, v = self.operands.qkv(tiles, blocks)
        mask, offsets = self.operands.offsets(tiles, blocks)
        if mask is not None:  # A kernel adds its mask, which would not hide junk in a cache.
            is_seen_by_any_query = jnp.swapaxes(mask.any((-3, -2)), -1, -2)
            k = jnp.where(is_seen_by_any_query[..., None], k, 0)
        return q, k, v, offsets, mask

    def _prepared(self, offsets: Array, top: Array) -> masking.HalfBias:
        may_saturate = self.operands.call.masks.bias is not None
        return masking.prepare(offsets, top, self.kernel.dtype, may_saturate=may_saturate)


@dataclasses.dataclass(frozen=True, eq=False)
class InBlocks:
    """Many calls, on blocks of `side` queries and keys."""

    pair: Masked
    side: int
    highest: Highest

    def forward(self, args: Sequence[Array]) -> Attended:
        """Each block of queries visits the blocks of keys that it may see, in an online softmax."""
        operands = self.pair.operands
        rows, columns = self._cuts
        highest = self._highest()
        q, _, v = jax.eval_shape(lambda: operands.qkv(args, operands.whole))
        out_shape, row_shape = (*q.shape[:-1], v.shape[-1]), dense.row_shape(q)
        # Where the queries are in an array of each shape.
        out_dims, row_dims = (len(out_shape) - 4,), (len(row_shape) - 1,)

        def over_no_keys(queries: int, dtype: DTypeLike) -> Attended:
            per_row = resized(row_shape, row_dims, [queries])
            return Attended(
                out=full(resized(out_shape, out_dims, [queries]), 0, dtype, args[0]),
                top=full(per_row, -jnp.inf, jnp.float32, args[0]),
                lse=full(per_row, 0, jnp.float32, args[0]),
            )

        def write_block(row: Array, results: Attended) -> Attended:
            # The running state leads with the true log-sum-exp, which says what is negligible.
            def visit(column: Array, running: list[Array]) -> list[Array]:
                _, *so_far = running
                blocks = rows.block(row), columns.block(column)
                new = self.pair.forward(operands.tiles(args, blocks), blocks)
                joint = _joined(Attended(*so_far), new)
                return [joint.top + joint.lse, *joint]

            def written(whole: Array, part: Array, dims: tuple[int]) -> Array:
                return put(whole, part.astype(whole.dtype), dims, [rows.block(row)])

            start = over_no_keys(rows.size, jnp.float32)
            _, out, top, lse = while_visible(highest[row], visit, [start.top, *start])
            return Attended(
                out=written(results.out, out, out_dims),
                top=written(results.top, top, row_dims),
                lse=written(results.lse, lse, row_dims),
            )

        unwritten = over_no_keys(q.shape[-4], q.dtype)
        return lax.fori_loop(np.int32(0), np.int32(rows.blocks), write_block, unwritten)

    def backward(
        self, args: Sequence[Array], varied: Sequence[int], saved: Attended, cotangent: Array
    ) -> list[Array]:
        """The sum of the gradients of each pair of blocks that is not negligible."""

        def shares(blocks: Blocks, *tiles: Array) -> list[Array]:
            *operands, out, top, lse, cotangent = tiles
            # The last block of queries may overlap the one before it.
            counted_once = blocks[0].masked(cotangent, Location.along(cotangent.shape, -4), 0)
            attended = Attended(out, top, lse)
            return self.pair.backward(operands, varied, attended, counted_once, blocks)

        cuts, operand_dims = self._cuts, self.pair.operands.dims
        # The saved arrays and the cotangent have a dimension of queries, and none of keys.
        out_dims, row_dims = (saved.out.ndim - 4, None), (saved.lse.ndim - 1, None)
        input_dims = *operand_dims, out_dims, row_dims, row_dims, out_dims
        grad_dims = tuple(operand_dims[i] for i in varied)
        sweep = Sweep(shares, lambda _: cuts, input_dims, grad_dims, self._live_cells(saved))
        grads = sweep.lower("", *args, *saved, cotangent)
        return [dense.resized(x, args[i].shape) for i, x in zip(varied, grads, strict=True)]

    @functools.cached_property
    def _cuts(self) -> list[Cut]:
        """An axis that is cut has no need of its padding."""
        return [
            Cut(axis.size, self.side) if self.side < axis.size else Cut(padded, padded)
            for axis, padded in self.pair.operands.lengths.items()
        ]

    def _highest(self) -> Array:
        """A bound on the scores in each pair of blocks."""
        operands = self.pair.operands
        masks = operands.call.masks
        cuts = [Cut(axis.size, min(self.side, axis.size)) for axis in operands.grid]
        highest = self.highest(cuts)
        if masks.bias:
            return highest
        # The bound is for the user's code, which has the fill where a kernel has minus infinity.
        return jnp.where(highest < masks.fill / 2, -jnp.inf, highest)

    def _live_cells(self, saved: Attended) -> _LiveCells:
        """The pairs of blocks in which some score may matter beside its row's log-sum-exp."""
        rows, _ = self._cuts
        lse = jnp.where(saved.top == -jnp.inf, jnp.inf, saved.top + saved.lse)
        lowest_per_query = lse.min(range(lse.ndim - 1))[: rows.length]
        lowest_per_block = bounds.over_blocks(jnp.min, lowest_per_query, 0, rows)
        return _LiveCells(~bounds.is_negligible(self._highest(), lowest_per_block[:, None]))


@dataclasses.dataclass(frozen=True, eq=False)
class _LiveCells:
    """The live cells of a sweep, already worked out."""

    cells: Array
    reads: int = 0

    def __call__(self, cuts: Sequence[Cut], *operands: Array) -> Array:
        return self.cells


def _joined(first: Attended, second: Attended) -> Attended:
    """Attention over two sets of keys together, in float32."""
    top = jnp.maximum(first.top, second.top)
    is_empty = top == -jnp.inf
    first_lse, second_lse = (jnp.where(is_empty, 0, x.top - top + x.lse) for x in (first, second))
    lse = jnp.logaddexp(first_lse, second_lse)

    def weighted(out: Array, own_lse: Array) -> Array:
        share = dense.by_query(jnp.exp(own_lse - lse)[..., None])
        return share * out.astype(jnp.float32)

    return Attended(weighted(first.out, first_lse) + weighted(second.out, second_lse), top, lse)
