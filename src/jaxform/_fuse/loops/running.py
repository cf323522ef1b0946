"""A softmax on blocks of rows and columns, with a running maximum, that skips hidden blocks.

A pair of blocks is skipped only if an upper bound on its scores lies so far below the maximum of
each of its rows that every weight in it is exactly zero. So a row that sees no key still averages
all the values, and a weak mask hides nothing from a large score.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Fused
from jaxform._common.mapping import all_mapped, mapped
from jaxform._common.meshes import full, vary
from jaxform.axes.selections import Block

from ..terms import bounds, graphs
from ..terms.cuts import Cut
from ..terms.evaluation import Evaluator
from ..terms.named_axes import Axes, Axis, arrange, estimated_size, separate
from ..terms.softmax import Softmax, SoftmaxParts
from .blocks import Dims, dims, put, resized, take
from .sweeps import Blocks, Some, Sweep, shifted

# A CPU wants one head's block in its cache, and a shorter one follows a mask more closely.
_SIDE, _MASKED_SIDE = 512, 256
# The most scores in a block. An accelerator wants few, large kernels.
_SCORES_ON_CPU, _SCORES_ELSEWHERE = 2**24, 2**26


class Totals(NamedTuple):
    """For each row: its largest score, the sum of `exp(score - row_max)`, and each mean."""

    row_max: Array
    total: Array
    means: list[Array]


class TiledSoftmax(Fused):
    """From the operands of a `Softmax` to its `Totals`. The maximum has no derivative.

    Attributes:
        rounding: If the matmuls round their operands, to what.
        depth: How many leading dimensions `vmap` has added to every array.
    """

    softmax: Softmax
    rounding: np.dtype | None = None
    depth: int = 0

    def totals(self, *args: Array) -> Totals:
        row_max, total, *means = self(*args)
        return Totals(row_max, total, means)

    def formula(self, *args: Array) -> list[Array]:
        return self._run(self._grid(None), args, skips=False)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        return self._run(self._grid(platform), args, skips=bounds.may_hide(self.softmax))

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        row_max, total, *means = results = self(*primals)
        return results, [None, *self.tangents(primals, Totals(row_max, total, means), tangents)]

    def tangents(self, primals: Some, totals: Totals, tangents: Some) -> list[Array]:
        """Those of the total and of each mean. One sweep gives them, and one their transpose."""
        softmax, is_empty = self.softmax, totals.total == 0
        row_max = lax.stop_gradient(totals.row_max)
        log_total = jnp.log(jnp.where(is_empty, 1, totals.total))
        sweep = self._sweep(_Normalised(softmax, self.depth), [x.axes for x in softmax.sums])
        wanted = range(1 + len(softmax.sums))
        d_log_total, *d_sums = sweep.tangents(
            [*primals, row_max, log_total], [*tangents, None, None], wanted
        )
        changes = [jnp.where(is_empty, 0, d_log_total) * totals.total]
        for x, mean, d_sum in zip(softmax.sums, totals.means, d_sums, strict=True):
            spread = functools.partial(self.spread, like=mean, axes=x.axes)
            d_mean = jnp.where(spread(is_empty), 0, d_sum - mean * spread(d_log_total))
            if self.rounding is not None:
                # The two terms nearly cancel for a dominant key, so both need the same cotangent.
                d_mean = lax.optimization_barrier(d_mean.astype(self.rounding)).astype(d_mean.dtype)
            changes.append(d_mean)
        return changes

    def max_with_derivative(self, args: Sequence[Array], row_max: Array) -> Array:
        """Each row's largest score, whose derivative is shared among ties."""
        axes = self.softmax.row_axes
        zero, count = self._sweep(_Ties(self.softmax, self.depth), [axes])(*args, row_max, row_max)
        return row_max + zero / jnp.maximum(count, 1)

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return dataclasses.replace(self, depth=self.depth + 1)(*all_mapped(args, axes))

    def spread(self, rows: Array, like: Array, axes: Axes) -> Array:
        """An array with a number for each row, broadcast to one that has `axes`."""
        lengths = dict(zip(axes, like.shape[self.depth :], strict=True))
        fn = lambda x: arrange(x, self.softmax.row_axes, separate(axes), lengths)
        return mapped(fn, self.depth)(rows)

    @property
    def _grid(self) -> _Grid:
        return _Grid(self.softmax)

    def _dims(self, axes: Axes) -> Dims:
        return shifted(dims(axes, (self.softmax.row, self.softmax.column)), self.depth)

    def _sweep(self, kernel: _Normalised | _Ties, results: Sequence[Axes]) -> Sweep:
        """A sweep of the operands and two arrays of rows, to an array of rows and some others."""
        softmax, rows = self.softmax, self.softmax.row_axes
        operands = tuple(map(self._dims, [*(x.axes for x in softmax.operands), rows, rows]))
        live = _Live(self) if bounds.may_hide(softmax) else None
        return Sweep(kernel, self._grid, operands, tuple(map(self._dims, [rows, *results])), live)

    def highest_scores(self, cuts: Sequence[Cut], args: Sequence[Array]) -> Array:
        each = mapped(lambda *xs: bounds.highest_scores(self.softmax, cuts, xs), self.depth)(*args)
        return each.max(tuple(range(self.depth)))

    def _run(self, cuts: Sequence[Cut], args: Sequence[Array], *, skips: bool) -> list[Array]:
        softmax, (rows, columns) = self.softmax, cuts
        every = [softmax.row_axes, softmax.row_axes, *(x.axes for x in softmax.sums)]
        skips = skips and columns.blocks > 1
        highest = self.highest_scores(cuts, args) if skips else None

        def start(length: int) -> list[Array]:
            shapes = ([*args[0].shape[: self.depth], *(a.size for a in axes)] for axes in every)
            return [
                full(
                    resized(shape, self._dims(axes), (length, 0)),
                    0 if i else -jnp.inf,
                    softmax.weights.dtype,
                    args[0],
                )
                for i, (shape, axes) in enumerate(zip(shapes, every, strict=True))
            ]

        def of_rows(index: Array, *arrays: Array) -> list[Array]:
            row = rows.block(index)
            places = [self._dims(x.axes) for x in softmax.operands]
            arrays = tuple(take(x, d[:1], [row]) for x, d in zip(arrays, places, strict=True))

            def visit(column: Array, running: list[Array]) -> list[Array]:
                blocks = row, columns.block(column)
                tiles = [take(x, d[1:], blocks[1:]) for x, d in zip(arrays, places, strict=True)]
                return mapped(functools.partial(self._update, blocks), self.depth)(running, tiles)

            if highest is None:
                row_max, total, *sums = _repeat(columns.blocks, visit, start(rows.size))
            else:
                row_max, total, *sums = while_visible(highest[index], visit, start(rows.size))
            divisor = jnp.where(total == 0, 1, total)
            pairs = zip(sums, softmax.sums, strict=True)
            return [row_max, total, *(x / self.spread(divisor, x, like.axes) for x, like in pairs)]

        def write(index: Array, results: list[Array]) -> list[Array]:
            # If a transform rewrites the formula, JAX differentiates that, one block at a time.
            parts = jax.checkpoint(of_rows, prevent_cse=False)(index, *args)
            triples = zip(results, parts, every, strict=True)
            return [put(x, y, self._dims(axes)[:1], [rows.block(index)]) for x, y, axes in triples]

        return _repeat(rows.blocks, write, start(rows.length))

    def _update(self, blocks: Blocks, running: list[Array], tiles: list[Array]) -> list[Array]:
        """The running maximum and sums, after one more block of columns."""
        tile, (old_max, *old_sums) = _Tile(self.softmax, blocks, tiles), running
        row_max = jnp.maximum(old_max, lax.stop_gradient(tile.scores).max(tile.columns))
        shrink = jnp.exp(old_max - _finite(row_max))
        pairs = zip(old_sums, tile.sums(jnp.exp(tile.gaps(row_max))), strict=True)
        axes = [self.softmax.row_axes, *(x.axes for x in self.softmax.sums)]
        return [
            row_max,
            *(
                old * tile.spread(shrink, to) + new
                for (old, new), to in zip(pairs, axes, strict=True)
            ),
        ]


class _Tile:
    """The scores of one pair of blocks. Those of a repeated column are minus infinity."""

    def __init__(self, softmax: Softmax, blocks: Blocks, tiles: Sequence[Array]) -> None:
        self._softmax = softmax
        self._blocks: dict[Axis, Block] = dict(
            zip((softmax.row, softmax.column), blocks, strict=True)
        )
        self._evaluate, axes = Evaluator(tiles, self._blocks), softmax.scores.axes
        scores = vary(self._evaluate(softmax.scores).astype(softmax.weights.dtype), *tiles)
        self.scores = self._evaluate.counted_once(scores, axes, (softmax.column,), -jnp.inf)
        self.columns = tuple(map(axes.index, softmax.columns))

    def spread(self, rows: Array, axes: Axes) -> Array:
        lengths = {a: self._blocks[a].size if a in self._blocks else a.size for a in axes}
        return arrange(rows, self._softmax.row_axes, separate(axes), lengths)

    def gaps(self, row_max: Array) -> Array:
        return self.scores - self.spread(_finite(row_max), self._softmax.scores.axes)

    def sums(self, weights: Array) -> list[Array]:
        self._evaluate.values[self._softmax.weights] = weights
        return [
            weights.sum(self.columns),
            *(self._evaluate(x).astype(weights.dtype) for x in self._softmax.sums),
        ]

    def counted_once(self, x: Array, axes: Axes) -> Array:
        return self._evaluate.counted_once(x, axes, (self._softmax.row,))


@dataclasses.dataclass(frozen=True)
class _Normalised:
    """A tile's share of the sums, given each row's maximum and the logarithm of its total.

    The two are subtracted in turn: in a row that sees no key, their sum would lose the second.
    """

    softmax: Softmax
    depth: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        softmax = self.softmax

        def shares(*arrays: Array) -> list[Array]:
            tile, (row_max, log_total) = _Tile(softmax, blocks, arrays), arrays[-2:]
            weights = jnp.exp(tile.gaps(row_max) - tile.spread(log_total, softmax.scores.axes))
            axes = [softmax.row_axes, *(x.axes for x in softmax.sums)]
            return list(map(tile.counted_once, tile.sums(weights), axes))

        return mapped(shares, self.depth)(*tiles)


@dataclasses.dataclass(frozen=True)
class _Ties:
    """A zero that has the summed derivative of the largest scores, and how many they are."""

    softmax: Softmax
    depth: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        def shares(*arrays: Array) -> list[Array]:
            tile = _Tile(self.softmax, blocks, arrays)
            scores, row_max = tile.scores, tile.spread(arrays[-1], self.softmax.scores.axes)
            is_largest = (scores == row_max) & jnp.isfinite(scores)
            zeros = jnp.where(is_largest, scores - lax.stop_gradient(scores), 0)
            sums = (x.sum(tile.columns) for x in (zeros, is_largest.astype(scores.dtype)))
            return [tile.counted_once(x, self.softmax.row_axes) for x in sums]

        return mapped(shares, self.depth)(*tiles)


@dataclasses.dataclass(frozen=True)
class _Live:
    """The pairs of blocks in which some weight may not be zero."""

    operation: TiledSoftmax

    @property
    def reads(self) -> int:
        return len(self.operation.softmax.operands) + 1

    def __call__(self, cuts: Sequence[Cut], *operands: Array) -> Array:
        softmax, (*args, row_max) = self.operation.softmax, operands
        dim = self.operation.depth + softmax.row_axes.index(softmax.row)
        lowest = row_max.min([d for d in range(row_max.ndim) if d != dim])
        lowest = bounds.over_blocks(jnp.min, lowest, 0, cuts[0])
        return ~bounds.is_negligible(self.operation.highest_scores(cuts, args), lowest[:, None])


@dataclasses.dataclass(frozen=True)
class _Grid:
    softmax: Softmax

    def __call__(self, platform: str | None) -> list[Cut]:
        grid = self.softmax.row, self.softmax.column
        copies = estimated_size(axis for axis in self.softmax.scores.axes if axis not in grid)
        is_cpu = platform in ("cpu", None)
        most = math.isqrt((_SCORES_ON_CPU if is_cpu else _SCORES_ELSEWHERE) // copies)
        side = 2 ** (max(most, 8).bit_length() - 1)
        if is_cpu:
            side = min(side, _MASKED_SIDE if bounds.may_hide(self.softmax) else _SIDE)
        return [Cut.of(axis.size, side) for axis in grid]


def run(
    parts: SoftmaxParts, args: Sequence[Array], rounding: np.dtype | None = None
) -> list[Array]:
    """The results of the plan that was split."""
    operation, evaluate = TiledSoftmax(parts.softmax, rounding), Evaluator(args)
    row_max, total, means = operation.totals(*args)
    evaluate.values.update({parts.row_max: row_max, parts.total: total})
    if parts.smooth_max in graphs.in_order(parts.results):
        evaluate.values[parts.smooth_max] = operation.max_with_derivative(args, row_max)
    for stand_in, mean in zip(parts.means, means, strict=True):
        is_empty = operation.spread(total == 0, mean, stand_in.raw.axes)
        evaluate.values[stand_in.raw] = mean
        evaluate.values[stand_in.plain] = jnp.where(is_empty, stand_in.empty, mean)
    return [*map(evaluate, parts.results)]


def _finite(row_max: Array) -> Array:
    return jnp.where(row_max == -jnp.inf, 0, row_max)


_Step = Callable[[Array, list[Array]], list[Array]]


def _repeat(count: int, step: _Step, state: list[Array]) -> list[Array]:
    if count == 1:
        return step(jnp.int32(0), state)
    return lax.fori_loop(np.int32(0), np.int32(count), step, state)


def while_visible(highest: Array, visit: _Step, running: list[Array]) -> list[Array]:
    """Visit a row's blocks from the highest bound down, until the rest are negligible."""
    order = jnp.argsort(-highest).astype(jnp.int32)
    ranked = jnp.append(highest[order], -jnp.inf)

    def is_visible(state: tuple[Array, list[Array]]) -> Array:
        return ~bounds.is_negligible(ranked[state[0]], state[1][0].min())

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        return state[0] + 1, visit(order[state[0]], state[1])

    return lax.while_loop(is_visible, step, (vary(jnp.int32(0), highest), running))[1]
