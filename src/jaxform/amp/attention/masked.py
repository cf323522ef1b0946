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
from .kernel import Inputs, Kernel, Takes
from .operands import Attended, Operands

# The most elements of a bias that one call is given.
_LARGEST_BIAS = 2**26
# Joining the results of blocks with this side moves about a tenth of what the kernel costs.
_SIDE, _SHORTEST_SIDE = 2048, 128
# From the cuts of the unpadded queries and keys to a bound on the scores in each pair of blocks.
Highest = Callable[[Sequence[Cut]], Array]


def side(
    operands: Operands, args: Sequence[Array], *, has_causal_flag: bool, is_learned: bool
) -> int | None:
    """The length of a block, or None if one call does best."""
    masks, (rows, columns) = operands.call.masks, operands.lengths.values()
    # For a bias's gradient, cuDNN sets aside the scores of every example and head.
    copies = operands.copies(args, of_scores=is_learned)
    skips_itself = masks.causal and has_causal_flag and not masks.window
    if copies * rows * columns <= _LARGEST_BIAS and (
        skips_itself or min(rows, columns) <= 2 * _SIDE
    ):
        return None
    most = math.isqrt(_LARGEST_BIAS // copies)
    length = min(_SIDE, max(most - most % _SHORTEST_SIDE, _SHORTEST_SIDE))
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
        return Attended(
            masking.without(prepared.empty, out), jnp.broadcast_to(top[..., 0], lse.shape), lse
        )

    def backward(
        self,
        tiles: Sequence[Array],
        varied: Sequence[int],
        saved: Attended,
        cotangent: Array,
        blocks: Blocks | None = None,
    ) -> list[Array]:
        def read(some: dict[int, Array]) -> tuple[list[Array], tuple[Array, Array | None]]:
            arrays = [some.get(i, x) for i, x in enumerate(tiles)]
            *operands, offsets, mask = self._read(arrays, blocks or self.operands.whole)
            is_learned = self.kernel.takes is Takes.LEARNED_BIAS
            return [*operands, *[offsets] * is_learned], (offsets, mask)

        (q, k, v, *_), vjp, (offsets, mask) = jax.vjp(
            read, {i: tiles[i] for i in varied}, has_aux=True
        )
        top = lax.slice(saved.top, [0] * saved.top.ndim, offsets.shape[:-1])[..., None]
        prepared = self._prepared(offsets, top)
        x = Inputs(q, k, v, prepared.bias)
        results = saved.out, jnp.where(saved.top == -jnp.inf, 2.0**100, saved.lse), cotangent
        dq, dk, dv, *d_bias = sharding.backward(
            self.kernel, x._replace(q=masking.without(prepared.saturated, q)), *results
        )
        if prepared.saturated is not None:
            grads = masking.without(prepared.saturated, dq), dk
            dq, dk = masking.add_saturated_gradients(
                grads, self.kernel, x, mask, prepared.saturated, results
            )
        return [*vjp([dq, dk, dv, *(x.astype(jnp.float32) for x in d_bias)])[0].values()]

    def _read(
        self, tiles: Sequence[Array], blocks: Blocks
    ) -> tuple[Array, Array, Array, Array, Array | None]:
        (q, k, v), (mask, offsets) = (
            self.operands.qkv(tiles, blocks),
            self.operands.offsets(tiles, blocks),
        )
        if mask is not None:  # A kernel adds its mask, which would not hide junk in a cache.
            k = jnp.where(jnp.swapaxes(mask.any((-3, -2)), -1, -2)[..., None], k, 0)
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
        operands, (rows, columns), highest = self.pair.operands, self._cuts, self._highest()
        q, _, v = jax.eval_shape(lambda: operands.qkv(args, operands.whole))
        shapes = (*q.shape[:-1], v.shape[-1]), *[(*q.shape[:-4], *q.shape[-3:-1], q.shape[-4])] * 2
        dims = [(len(shape) + d,) for shape, d in zip(shapes, (-4, -1, -1), strict=True)]

        def start(length: int, dtype: DTypeLike) -> Attended:
            each = zip(
                shapes, dims, (0, -jnp.inf, 0), (dtype, jnp.float32, jnp.float32), strict=True
            )
            return Attended(
                *(full(resized(shape, d, [length]), fill, t, args[0]) for shape, d, fill, t in each)
            )

        def write(index: Array, results: Attended) -> Attended:
            def visit(column: Array, running: list[Array]) -> list[Array]:
                blocks = rows.block(index), columns.block(column)
                joint = _joined(
                    Attended(*running[1:]), self.pair.forward(operands.tiles(args, blocks), blocks)
                )
                return [joint.top + joint.lse, *joint]

            first = start(rows.size, jnp.float32)
            _, *parts = while_visible(highest[index], visit, [first.top, *first])
            return Attended(
                *(
                    put(x, part.astype(x.dtype), d, [rows.block(index)])
                    for x, part, d in zip(results, parts, dims, strict=True)
                )
            )

        return lax.fori_loop(np.int32(0), np.int32(rows.blocks), write, start(q.shape[-4], q.dtype))

    def backward(
        self, args: Sequence[Array], varied: Sequence[int], saved: Attended, cotangent: Array
    ) -> list[Array]:
        def shares(blocks: Blocks, *tiles: Array) -> list[Array]:
            *operands, out, top, lse, cotangent = tiles
            counted_once = blocks[0].masked(cotangent, Location.along(cotangent.shape, -4), 0)
            return self.pair.backward(
                operands, varied, Attended(out, top, lse), counted_once, blocks
            )

        cuts, dims = self._cuts, self.pair.operands.dims
        lowest = jnp.where(saved.top == -jnp.inf, jnp.inf, saved.top + saved.lse)
        lowest = bounds.over_blocks(
            jnp.min, lowest.min(range(lowest.ndim - 1))[: cuts[0].length], 0, cuts[0]
        )
        live = _LiveCells(~bounds.is_negligible(self._highest(), lowest[:, None]))
        rows = [
            (x.ndim + d, None) for x, d in zip((*saved, cotangent), (-4, -1, -1, -4), strict=True)
        ]
        sweep = Sweep(shares, lambda _: cuts, (*dims, *rows), tuple(dims[i] for i in varied), live)
        grads = sweep.lower("", *args, *saved, cotangent)
        return [dense.resized(x, args[i].shape) for i, x in zip(varied, grads, strict=True)]

    @functools.cached_property
    def _cuts(self) -> list[Cut]:
        """An axis that is cut has no need of its padding."""
        lengths = self.pair.operands.lengths.items()
        return [
            Cut(axis.size, self.side) if self.side < axis.size else Cut(n, n) for axis, n in lengths
        ]

    def _highest(self) -> Array:
        operands, masks = self.pair.operands, self.pair.operands.call.masks
        highest = self.highest(
            [Cut(axis.size, min(self.side, axis.size)) for axis in operands.grid]
        )
        return highest if masks.bias else jnp.where(highest < masks.fill / 2, -jnp.inf, highest)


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
    logs = [jnp.where(is_empty, 0, x.top - top + x.lse) for x in (first, second)]
    lse = jnp.logaddexp(*logs)
    weights = (dense.by_query(jnp.exp(log - lse)[..., None]) for log in logs)
    out = (w * x.out.astype(jnp.float32) for w, x in zip(weights, (first, second), strict=True))
    return Attended(jnp.add(*out), top, lse)
