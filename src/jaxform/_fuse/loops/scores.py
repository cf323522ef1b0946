"""What a softmax computes from one tile of its scores."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.mapping import mapped
from jaxform._common.meshes import vary

from ..terms.evaluation import Evaluator
from ..terms.named_axes import Axes, arrange, separate
from ..terms.softmax import Softmax
from .blocks import Blocks


def sum_axes(softmax: Softmax) -> list[Axes]:
    """The axes of the total, and then of each of the softmax's other sums."""
    return [softmax.row_axes, *(x.axes for x in softmax.sums)]


class ScoreTile:
    """The scores of a block of rows and a block of columns.

    Attributes:
        scores: They are minus infinity in a column that the previous block has counted.
        column_dims: The dimensions of `scores` that the softmax runs along.
    """

    def __init__(self, softmax: Softmax, blocks: Blocks, tiles: Sequence[Array]) -> None:
        self._softmax = softmax
        self._blocks = dict(zip(softmax.cut_axes, blocks, strict=True))
        self._evaluate = Evaluator(tiles, self._blocks)
        axes = softmax.scores.axes
        scores = vary(self._evaluate(softmax.scores).astype(softmax.weights.dtype), *tiles)
        self.scores = self._evaluate.counted_once(scores, axes, (softmax.column,), -jnp.inf)
        self.column_dims = tuple(map(axes.index, softmax.columns))

    def updated(self, running: Sequence[Array]) -> list[Array]:
        """The running maximum and sums, once these scores have been taken into them."""
        old_max, *old_sums = running
        row_max = jnp.maximum(old_max, lax.stop_gradient(self.scores).max(self.column_dims))
        shrink = jnp.exp(old_max - _finite(row_max))
        if self._softmax.needed is not None:  # Such a row's maximum starts as infinity.
            shrink = jnp.where(old_max == jnp.inf, 0, shrink)
        new_sums = self.sums(jnp.exp(self.shifted(row_max)))
        triples = zip(old_sums, new_sums, sum_axes(self._softmax), strict=True)
        return [row_max, *(old * self.spread(shrink, axes) + new for old, new, axes in triples)]

    def spread(self, per_row: Array, axes: Axes) -> Array:
        """An array with a number for each row, broadcast to the tile of one that has `axes`."""
        lengths = {axis: axis.size for axis in axes}
        lengths.update((axis, block.size) for axis, block in self._blocks.items())
        return arrange(per_row, self._softmax.row_axes, separate(axes), lengths)

    def shifted(self, row_max: Array) -> Array:
        return self.scores - self.spread(_finite(row_max), self._softmax.scores.axes)

    def sums(self, weights: Array) -> list[Array]:
        """The total of these weights, and then the user's sums with them. Call it only once."""
        self._evaluate.values[self._softmax.weights] = weights
        total = weights.sum(self.column_dims)
        return [total, *(self._evaluate(x).astype(weights.dtype) for x in self._softmax.sums)]

    def without_repeated_rows(self, x: Array, axes: Axes) -> Array:
        return self._evaluate.counted_once(x, axes, (self._softmax.row,))


@dataclasses.dataclass(frozen=True)
class NormalisedSums:
    """From the operands, each row's maximum and the log of its total to a cell's share of the sums.

    The maximum and the log are subtracted in turn. In a row that is all masked with a number such
    as -1e9, their sum would round the log away.

    Attributes:
        depth: How many leading dimensions `vmap` has added to every array.
    """

    softmax: Softmax
    depth: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        softmax = self.softmax

        def shares(*arrays: Array) -> list[Array]:
            *_, row_max, log_total = arrays
            tile = ScoreTile(softmax, blocks, arrays)
            weights = jnp.exp(tile.shifted(row_max) - tile.spread(log_total, softmax.scores.axes))
            return list(map(tile.without_repeated_rows, tile.sums(weights), sum_axes(softmax)))

        return mapped(shares, self.depth)(*tiles)


@dataclasses.dataclass(frozen=True)
class Ties:
    """For each row: a zero with the summed derivative of its largest scores, and their number.

    Its last operand is each row's maximum.
    """

    softmax: Softmax
    depth: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        softmax = self.softmax

        def shares(*arrays: Array) -> list[Array]:
            tile = ScoreTile(softmax, blocks, arrays)
            scores = tile.scores
            row_max = tile.spread(arrays[-1], softmax.scores.axes)
            is_largest = (scores == row_max) & jnp.isfinite(scores)
            zeros = jnp.where(is_largest, scores - lax.stop_gradient(scores), 0)
            return [
                tile.without_repeated_rows(x.sum(tile.column_dims), softmax.row_axes)
                for x in (zeros, is_largest.astype(scores.dtype))
            ]

        return mapped(shares, self.depth)(*tiles)


def _finite(row_max: Array) -> Array:
    """A row that has seen no key is shifted by 0, as minus infinity less itself would be NaN."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)
