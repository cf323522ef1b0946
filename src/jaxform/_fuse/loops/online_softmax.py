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

A row that is not needed starts with a maximum of infinity. All its weights are then zero, so it
keeps no cell from being skipped.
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
from jaxform._common.meshes import device_count, full, vary

from ..terms import bounds, graphs
from ..terms.cuts import Cut
from ..terms.evaluation import Evaluator
from ..terms.named_axes import Axes, Axis, arrange, estimated_size, separate
from ..terms.softmax import Softmax, SoftmaxParts
from .blocks import Blocks, Dims, dims, put, resized, shifted, take
from .scores import NormalisedSums, ScoreTile, Ties, sum_axes
from .sweeps import Some, Sweep, blocks_of
from .tile_functions import TileFunction

# The longest block on a CPU, which wants one head's tile in its cache. A shorter block follows a
# mask more closely.
_SIDE, _MASKED_SIDE = 512, 256
# In a short sequence, most blocks of that length would lie on the mask's edge. So it gets shorter
# ones, if there are enough heads and examples to pay for the loop's extra steps.
_SHORT_SEQUENCE, _SHORT_SIDE, _FEWEST_SHORT_SQUARES = 512, 128, 8
# However many heads there are, a shorter block would make the matmuls too thin.
_SHORTEST_SIDE = 8
# The most scores in a tile. An accelerator wants few, large matmuls.
_SCORES_ON_CPU, _SCORES_ON_ACCELERATOR = 2**24, 2**26
# With fewer than this, XLA runs a tile's matmuls on one core.
_FEWEST_SCORES_ON_CPU = 2**18

# From the index of a block and a loop's state to its next state.
_Step = Callable[[Array, list[Array]], list[Array]]


def run(
    parts: SoftmaxParts, args: Sequence[Array], rounding: np.dtype | None = None
) -> list[Array]:
    """The results of the plan that was split into `parts`."""
    operation = TiledSoftmax.of(parts.softmax, args, rounding)
    totals = operation.totals(*args)
    row_max, total, means = operation.filled(totals, args)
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

    @classmethod
    def of(
        cls, softmax: Softmax, args: Sequence[Array], rounding: np.dtype | None, depth: int = 0
    ) -> TiledSoftmax:
        """If the examples have masks of their own, each skips its own cells."""
        first, terms = softmax.row_axes[0], graphs.in_order([softmax.scores, *softmax.sums])
        is_apart = first is not softmax.row and not any(x.mixes([first]) for x in terms)
        has_own_masks = any(first in x.axes for x in bounds.hiders(softmax))
        # One example of a batch that is split would lie on one device.
        if is_apart and has_own_masks and isinstance(first.size, int) and device_count(args) == 1:
            softmax = dataclasses.replace(softmax, example=first)
        return cls(softmax, rounding, depth)

    def totals(self, *args: Array) -> Totals:
        row_max, total, *means = self(*args)
        return Totals(row_max, total, means)

    def filled(self, totals: Totals, args: Sequence[Array]) -> Totals:
        """With numbers that make no NaN in the rows that are not needed."""
        is_needed = self._is_needed(args)
        if is_needed is None:
            return totals
        row_max = jnp.where(is_needed, totals.row_max, 0)
        return Totals(row_max, jnp.where(is_needed, totals.total, 1), totals.means)

    def formula(self, *args: Array) -> list[Array]:
        # JAX may have to differentiate this, which needs loops of a known length.
        return self._run(self._cutter(None), args, may_skip=False)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        return self._run(self._cutter(platform), args, may_skip=bool(bounds.hiders(self.softmax)))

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
        """The dimension along which an array has each axis that is cut."""
        return shifted(dims(axes, self.softmax.cut_axes), self.depth)

    def _is_needed(self, args: Sequence[Array]) -> Array | None:
        """A Boolean for each row, unless all are needed."""
        softmax, needed = self.softmax, self.softmax.needed
        if needed is None:
            return None
        arranged = lambda *xs: Evaluator(xs).arranged(needed, separate(softmax.row_axes))
        return mapped(arranged, self.depth)(*args)

    def _sweep(self, function: TileFunction, results: Sequence[Axes]) -> Sweep:
        """A sweep of the softmax's operands, each row's maximum, and one more number for each."""
        softmax = self.softmax
        operands = [*(x.axes for x in softmax.operands), softmax.row_axes, softmax.row_axes]
        return Sweep(
            function,
            self._cutter,
            operands=tuple(map(self._dims, operands)),
            results=tuple(map(self._dims, results)),
            live=_VisibleCells(self) if bounds.hiders(softmax) else None,
        )

    def _run(self, cuts: Sequence[Cut], args: Sequence[Array], *, may_skip: bool) -> list[Array]:
        """The outer loop, over the blocks of rows."""
        *rows, columns = cuts
        highest, is_needed = None, self._is_needed(args)
        if may_skip and (columns.blocks > 1 or is_needed is not None):
            highest = self.highest_scores(cuts, args).reshape(-1, columns.blocks)

        # If a transform rewrites the formula, JAX differentiates that, one block at a time.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_rows(index: Array, *arrays: Array) -> list[Array]:
            return self._of_rows(cuts, index, arrays, highest, is_needed)

        def write(index: Array, results: list[Array]) -> list[Array]:
            tiles = of_rows(index, *args)
            return [
                put(result, tile, self._dims(axes)[:-1], blocks_of(index, rows))
                for result, tile, axes in zip(results, tiles, self._result_axes, strict=True)
            ]

        empty = self._empty_rows([cut.length for cut in rows], args[0])
        return _repeat(math.prod(cut.blocks for cut in rows), write, empty)

    def _of_rows(
        self,
        cuts: Sequence[Cut],
        index: Array,
        args: Sequence[Array],
        highest: Array | None,
        is_needed: Array | None,
    ) -> list[Array]:
        """The inner loop: the results for the block of rows at `index`."""
        softmax = self.softmax
        *rows, columns = cuts
        row_blocks = blocks_of(index, rows)
        places = [self._dims(x.axes) for x in softmax.operands]
        # An operand that lacks the columns has the same tile in every step.
        steady = {
            i: take(x, at[:-1], row_blocks)
            for i, (x, at) in enumerate(zip(args, places, strict=True))
            if at[-1] is None
        }

        def visit(column_index: Array, running: list[Array]) -> list[Array]:
            blocks = *row_blocks, columns.block(column_index)
            tiles = [
                steady[i] if i in steady else take(x, at, blocks)
                for i, (x, at) in enumerate(zip(args, places, strict=True))
            ]
            update = functools.partial(self._update, blocks)
            return mapped(update, self.depth)(running, tiles)

        running = self._empty_rows([cut.size for cut in rows], args[0])
        if is_needed is not None:
            is_needed = take(is_needed, self._dims(softmax.row_axes)[:-1], row_blocks)
            running[0] = jnp.where(is_needed, running[0], jnp.inf)
        if highest is None:
            running = _repeat(columns.blocks, visit, running)
        else:
            running = while_visible(highest[index], visit, running)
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

    def _empty_rows(self, lengths: Sequence[int], like: Array) -> list[Array]:
        """The maximum and the sums of some rows that have seen no column yet."""

        def filled(axes: Axes, value: float) -> Array:
            whole = [*like.shape[: self.depth], *(axis.size for axis in axes)]
            shape = resized(whole, self._dims(axes)[:-1], lengths)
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
        softmax, depth = self.operation.softmax, self.operation.depth
        cut_dims = shifted(dims(softmax.row_axes, softmax.cut_axes[:-1]), depth)
        # A cell spans all the heads, so the lowest maximum of any of them decides.
        lowest = row_max.min([dim for dim in range(row_max.ndim) if dim not in cut_dims])
        for dim, cut in enumerate(cuts[:-1]):
            lowest = bounds.over_blocks(jnp.min, lowest, dim, cut)
        highest = self.operation.highest_scores(cuts, args)
        return ~bounds.is_negligible(highest, lowest[..., None])


@dataclasses.dataclass(frozen=True)
class _SquareCutter:
    """Gives the rows and the columns blocks of about the same length."""

    softmax: Softmax

    def __call__(self, platform: str | None) -> list[Cut]:
        softmax, example = self.softmax, self.softmax.example
        grid = softmax.row, softmax.column
        # A tile has a square of scores for each head of each example.
        squares = estimated_size(axis for axis in softmax.scores.axes if axis not in grid)
        longest, of_examples = self._longest_on_cpu(squares), []
        if example is not None:
            count = self._examples_on_cpu(example, squares) if platform == "cpu" else example.size
            of_examples, squares = [Cut(example.size, count)], squares // example.size * count
        if platform in ("cpu", None):
            side = min(_side_of(_SCORES_ON_CPU // squares), longest)
        else:
            side = _side_of(_SCORES_ON_ACCELERATOR // squares)
        return [*of_examples, *(Cut.of(axis.size, side) for axis in grid)]

    def _longest_on_cpu(self, squares: int) -> int:
        if not bounds.hiders(self.softmax):
            return _SIDE
        is_short = estimated_size([self.softmax.column]) <= _SHORT_SEQUENCE
        if is_short and squares >= _FEWEST_SHORT_SQUARES:
            return min(_SHORT_SIDE, _MASKED_SIDE)
        return _MASKED_SIDE

    def _examples_on_cpu(self, example: Axis, squares: int) -> int:
        """As few as keep the cores busy. The number divides the batch, so no block overlaps."""
        area = math.prod(min(x.size, _MASKED_SIDE) for x in (self.softmax.row, self.softmax.column))
        most = max(_FEWEST_SCORES_ON_CPU * example.size // (squares * area), 1)
        return next(count for count in range(most, 0, -1) if example.size % count == 0)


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
