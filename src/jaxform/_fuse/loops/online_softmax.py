"""A softmax on blocks of rows and columns, with a running maximum, that skips hidden cells.

This is the loop of the online softmax, whose algebra is in `terms.softmax`. A block of rows visits
the blocks of columns in turn, and shrinks its sums whenever a maximum grows. For one row, with
blocks of two columns:

    scores    maximum    total                            sum
    [1, 3]    3          exp(-2) + 1                      exp(-2) * v0 + v1
    [4, 2]    4          total * exp(-1) + 1 + exp(-2)    sum * exp(-1) + v2 + exp(-2) * v3

The row's mean of the values is then `sum / total`.

A cell is skipped only if an upper bound on its scores lies so far below the maximum of each of its
rows that every weight in it is exactly zero. So a row that sees no key still averages all the
values, and a weak mask hides nothing from a large score.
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

from ..terms import bounds, graphs
from ..terms.cuts import Cut
from ..terms.evaluation import Evaluator
from ..terms.named_axes import Axes, arrange, estimated_size, separate
from ..terms.softmax import Softmax, SoftmaxParts
from .blocks import Blocks, Dims, dims, put, resized, shifted, take
from .scores import NormalisedSums, ScoreTile, Ties, sum_axes
from .sweeps import Some, Sweep
from .tile_functions import TileFunction

# The longest block on a CPU, which wants one head's tile in its cache. A shorter block follows a
# mask more closely.
_SIDE, _MASKED_SIDE = 512, 256
# However many heads there are, a shorter block would make the matmuls too thin.
_SHORTEST_SIDE = 8
# The most scores in a tile. An accelerator wants few, large matmuls.
_SCORES_ON_CPU, _SCORES_ON_ACCELERATOR = 2**24, 2**26

# From the index of a block and a loop's state to its next state.
_Step = Callable[[Array, list[Array]], list[Array]]


def run(
    parts: SoftmaxParts, args: Sequence[Array], rounding: np.dtype | None = None
) -> list[Array]:
    """The results of the plan that was split into `parts`."""
    operation = TiledSoftmax(parts.softmax, rounding)
    row_max, total, means = operation.totals(*args)
    evaluate = Evaluator(args)
    evaluate.values.update({parts.row_max: row_max, parts.total: total})
    if parts.smooth_max in graphs.in_order(parts.results):
        evaluate.values[parts.smooth_max] = operation.max_with_derivative(args, row_max)
    for stand_in, mean in zip(parts.means, means, strict=True):
        is_empty = operation.spread(total == 0, mean, stand_in.raw.axes)
        evaluate.values[stand_in.raw] = mean
        evaluate.values[stand_in.plain] = jnp.where(is_empty, stand_in.empty, mean)
    return [evaluate(x) for x in parts.results]


class Totals(NamedTuple):
    """For each row: its largest score, the sum of `exp(score - row_max)`, and each mean.

    A row is *empty* if all its scores are minus infinity. Its total and its means are then 0.
    """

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
        # JAX may have to differentiate this, which needs loops of a known length.
        return self._run(self._cutter(None), args, may_skip=False)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        return self._run(self._cutter(platform), args, may_skip=bounds.may_hide(self.softmax))

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        row_max, total, *means = results
        return results, [None, *self.tangents(primals, Totals(row_max, total, means), tangents)]

    def tangents(self, primals: Some, totals: Totals, tangents: Some) -> list[Array]:
        """Those of the total and of each mean. One sweep gives them, and one their transpose.

        With the maximum and the total held fixed, and `p = exp(scores - row_max) / total`,

            d_total = total * d(sum(p))
            d_mean = d(sum(p * v)) - mean * d(sum(p))

        So the sweep needs no running maximum, and may visit its cells in any order.
        """
        softmax = self.softmax
        is_empty = totals.total == 0
        row_max = lax.stop_gradient(totals.row_max)
        log_total = jnp.log(jnp.where(is_empty, 1, totals.total))
        sweep = self._sweep(NormalisedSums(softmax, self.depth), sum_axes(softmax))
        d_log_total, *d_sums = sweep.tangents(
            [*primals, row_max, log_total], [*tangents, None, None], range(len(sweep.results))
        )
        d_total = jnp.where(is_empty, 0, d_log_total) * totals.total
        d_means = []
        for x, mean, d_sum in zip(softmax.sums, totals.means, d_sums, strict=True):
            spread = functools.partial(self.spread, like=mean, axes=x.axes)
            d_mean = jnp.where(spread(is_empty), 0, d_sum - mean * spread(d_log_total))
            if self.rounding is not None:
                # The two terms nearly cancel for a dominant key, so both need the same cotangent.
                d_mean = lax.optimization_barrier(d_mean.astype(self.rounding)).astype(d_mean.dtype)
            d_means.append(d_mean)
        return [d_total, *d_means]

    def max_with_derivative(self, args: Sequence[Array], row_max: Array) -> Array:
        """Each row's largest score, whose derivative is shared among ties."""
        per_row = self.softmax.row_axes
        sweep = self._sweep(Ties(self.softmax, self.depth), [per_row, per_row])
        zero, count = sweep(*args, row_max, row_max)
        return row_max + zero / jnp.maximum(count, 1)

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return dataclasses.replace(self, depth=self.depth + 1)(*all_mapped(args, axes))

    def spread(self, per_row: Array, like: Array, axes: Axes) -> Array:
        """An array with a number for each row, broadcast to one that has `axes`."""
        lengths = dict(zip(axes, like.shape[self.depth :], strict=True))
        broadcast = lambda x: arrange(x, self.softmax.row_axes, separate(axes), lengths)
        return mapped(broadcast, self.depth)(per_row)

    def highest_scores(self, cuts: Sequence[Cut], args: Sequence[Array]) -> Array:
        """An upper bound on the scores in each cell."""
        of_one = lambda *xs: bounds.highest_scores(self.softmax, cuts, xs)
        return mapped(of_one, self.depth)(*args).max(tuple(range(self.depth)))

    @property
    def _cutter(self) -> _SquareCutter:
        return _SquareCutter(self.softmax)

    def _dims(self, axes: Axes) -> Dims:
        """The dimensions along which an array has the rows and the columns."""
        return shifted(dims(axes, (self.softmax.row, self.softmax.column)), self.depth)

    def _sweep(self, function: TileFunction, results: Sequence[Axes]) -> Sweep:
        """A sweep of the softmax's operands, each row's maximum, and one more number for each."""
        softmax = self.softmax
        operands = [*(x.axes for x in softmax.operands), softmax.row_axes, softmax.row_axes]
        return Sweep(
            function,
            self._cutter,
            operands=tuple(map(self._dims, operands)),
            results=tuple(map(self._dims, results)),
            live=_VisibleCells(self) if bounds.may_hide(softmax) else None,
        )

    def _run(self, cuts: Sequence[Cut], args: Sequence[Array], *, may_skip: bool) -> list[Array]:
        """The outer loop, over the blocks of rows."""
        rows, columns = cuts
        highest = None
        if may_skip and columns.blocks > 1:
            highest = self.highest_scores(cuts, args)

        # If a transform rewrites the formula, JAX differentiates that, one block at a time.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_rows(index: Array, *arrays: Array) -> list[Array]:
            return self._of_rows(cuts, index, arrays, highest)

        def write(index: Array, results: list[Array]) -> list[Array]:
            tiles = of_rows(index, *args)
            return [
                put(result, tile, self._dims(axes)[:1], [rows.block(index)])
                for result, tile, axes in zip(results, tiles, self._result_axes, strict=True)
            ]

        return _repeat(rows.blocks, write, self._empty_rows(rows.length, args[0]))

    def _of_rows(
        self, cuts: Sequence[Cut], index: Array, args: Sequence[Array], highest: Array | None
    ) -> list[Array]:
        """The inner loop: the results for the block of rows at `index`."""
        softmax = self.softmax
        rows, columns = cuts
        row_block = rows.block(index)
        places = [self._dims(x.axes) for x in softmax.operands]
        strips = [take(x, at[:1], [row_block]) for x, at in zip(args, places, strict=True)]

        def visit(column_index: Array, running: list[Array]) -> list[Array]:
            column_block = columns.block(column_index)
            tiles = [take(x, at[1:], [column_block]) for x, at in zip(strips, places, strict=True)]
            update = functools.partial(self._update, (row_block, column_block))
            return mapped(update, self.depth)(running, tiles)

        if highest is None:
            running = _repeat(columns.blocks, visit, self._empty_rows(rows.size, args[0]))
        else:
            running = while_visible(highest[index], visit, self._empty_rows(rows.size, args[0]))
        row_max, total, *sums = running
        divisor = jnp.where(total == 0, 1, total)
        pairs = zip(sums, softmax.sums, strict=True)
        means = [sum_ / self.spread(divisor, sum_, x.axes) for sum_, x in pairs]
        return [row_max, total, *means]

    def _update(self, blocks: Blocks, running: list[Array], tiles: list[Array]) -> list[Array]:
        return ScoreTile(self.softmax, blocks, tiles).updated(running)

    @property
    def _result_axes(self) -> list[Axes]:
        return [self.softmax.row_axes, *sum_axes(self.softmax)]

    def _empty_rows(self, count: int, like: Array) -> list[Array]:
        """The maximum and the sums of `count` rows that have seen no column yet."""

        def filled(axes: Axes, value: float) -> Array:
            whole = [*like.shape[: self.depth], *(axis.size for axis in axes)]
            shape = resized(whole, self._dims(axes)[:1], [count])
            return full(shape, value, self.softmax.weights.dtype, like)

        row_max = filled(self.softmax.row_axes, -jnp.inf)
        return [row_max, *(filled(axes, 0) for axes in sum_axes(self.softmax))]


@dataclasses.dataclass(frozen=True)
class _VisibleCells:
    """The cells in which some weight may not be zero, from the operands and each row's maximum."""

    operation: TiledSoftmax

    @property
    def reads(self) -> int:
        return len(self.operation.softmax.operands) + 1

    def __call__(self, cuts: Sequence[Cut], *operands: Array) -> Array:
        *args, row_max = operands
        softmax = self.operation.softmax
        row_dim = self.operation.depth + softmax.row_axes.index(softmax.row)
        # A cell spans all the heads, so the lowest maximum of any of them decides.
        lowest_in_row = row_max.min([dim for dim in range(row_max.ndim) if dim != row_dim])
        lowest_in_block = bounds.over_blocks(jnp.min, lowest_in_row, 0, cuts[0])
        highest = self.operation.highest_scores(cuts, args)
        return ~bounds.is_negligible(highest, lowest_in_block[:, None])


@dataclasses.dataclass(frozen=True)
class _SquareCutter:
    """Gives the rows and the columns blocks of about the same length."""

    softmax: Softmax

    def __call__(self, platform: str | None) -> list[Cut]:
        cut_axes = self.softmax.row, self.softmax.column
        # A tile has a square of scores for each head of each example.
        squares = estimated_size(axis for axis in self.softmax.scores.axes if axis not in cut_axes)
        if platform in ("cpu", None):
            longest = _MASKED_SIDE if bounds.may_hide(self.softmax) else _SIDE
            side = min(_side_of(_SCORES_ON_CPU // squares), longest)
        else:
            side = _side_of(_SCORES_ON_ACCELERATOR // squares)
        return [Cut.of(axis.size, side) for axis in cut_axes]


def _side_of(area: int) -> int:
    """The side of a square of at most this area, as a power of two."""
    side = max(math.isqrt(area), _SHORTEST_SIDE)
    return 2 ** (side.bit_length() - 1)


def _repeat(count: int, step: _Step, state: list[Array]) -> list[Array]:
    if count == 1:
        return step(jnp.int32(0), state)
    return lax.fori_loop(np.int32(0), np.int32(count), step, state)


def while_visible(highest: Array, visit: _Step, running: list[Array]) -> list[Array]:
    """Visit the blocks of columns from the highest bound down, until the rest are negligible.

    Args:
        highest: An upper bound on the scores in each block of columns.
        visit: Takes one block into the running state.
        running: The state to start from. Its first array is each row's maximum so far.
    """
    order = jnp.argsort(-highest).astype(jnp.int32)
    ranked = jnp.append(highest[order], -jnp.inf)  # The extra bound ends the loop.

    def is_visible(state: tuple[Array, list[Array]]) -> Array:
        rank, (row_max, *_) = state
        return ~bounds.is_negligible(ranked[rank], row_max.min())

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        rank, running = state
        return rank + 1, visit(order[rank], running)

    _, running = lax.while_loop(is_visible, step, (vary(jnp.int32(0), highest), running))
    return running
