"""An upper bound on the scores in each pair of blocks, by interval arithmetic.

The bound is computed in the program, from the smallest and largest value of each operand in each
block. So it covers masks that depend on data, and takes time in proportion to the number of blocks.
A pair in which a score may be NaN has no bound.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import graphs, intervals
from .cuts import Cut
from .evaluation import Evaluator
from .intervals import Interval
from .model import Elementwise, Matmul, Operand, Positional, Term
from .named_axes import Axes, Axis, arrange, separate, size
from .softmax import Softmax

# It covers the rounding of a matmul's operands to half precision.
_MATMUL_SLACK = 1.02
# These cover the rounding of a score's difference from the maximum, and of its exponential.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-5, 2


def hiders(softmax: Softmax) -> list[Term]:
    """What may make a cell negligible: `needed`, and each mask or bias along the keys."""
    every = graphs.in_order([softmax.scores])
    matmuls = [x for x in every if isinstance(x, Matmul)]
    scores = graphs.dependents(every, matmuls, smooth=False)
    edits = (x for x in scores if x not in matmuls)
    masks = [y for x in edits for y in x.inputs if y not in scores and softmax.column in y.axes]
    return masks if softmax.needed is None else [*masks, softmax.needed]


def highest_scores(softmax: Softmax, cuts: Sequence[Cut], operands: Sequence[Array]) -> Array:
    """An array with a dimension for each axis that is cut, and an element for each cell."""
    cut_axes, axes = softmax.cut_axes, softmax.scores.axes
    cut_of = dict(zip(cut_axes, cuts, strict=True))
    high = _BlockBounds(softmax, cut_of, operands).compute().high
    high = jnp.where(jnp.isnan(high), jnp.inf, high).astype(softmax.weights.dtype)
    high = high.max([dim for dim, axis in enumerate(axes) if axis not in cut_axes])
    remaining = [axis for axis in axes if axis in cut_axes]
    return high.transpose([*map(remaining.index, cut_axes)])


def is_negligible(highest: Array, row_max: Array) -> Array:
    """Whether `exp(score - row_max)` is exactly zero for every score up to `highest`."""
    underflow = -np.log(np.float64(jnp.finfo(highest.dtype).smallest_subnormal))
    margin = _RELATIVE_MARGIN * jnp.abs(highest) + highest.dtype.type(underflow + _ABSOLUTE_MARGIN)
    return (highest == -jnp.inf) | (highest + margin < row_max)


def over_blocks(reduce: Callable[..., Array], x: Array, dim: int, cut: Cut) -> Array:
    """A reduction of each block along one dimension."""
    whole_blocks = cut.length // cut.size
    parts = [lax.slice_in_dim(x, 0, whole_blocks * cut.size, axis=dim)]
    if whole_blocks < cut.blocks:
        parts.append(lax.slice_in_dim(x, cut.length - cut.size, cut.length, axis=dim))

    def reduced(part: Array) -> Array:
        shape = *x.shape[:dim], part.shape[dim] // cut.size, cut.size, *x.shape[dim + 1 :]
        return reduce(part.reshape(shape), dim + 1)

    return jnp.concatenate([*map(reduced, parts)], dim)


class _BlockBounds:
    """The interval of each term, with one element for each block of the axes that are cut."""

    def __init__(self, softmax: Softmax, cuts: dict[Axis, Cut], operands: Sequence[Array]) -> None:
        self._result, self._cuts = softmax.scores, cuts
        self._grid = softmax.row, softmax.column
        self._evaluate = Evaluator([lax.stop_gradient(x) for x in operands])
        every = graphs.in_order([self._result], stop=lambda x: not self._is_large(x))
        floats = (x.dtype for x in every if x.is_float and x.dtype.itemsize >= 4)
        self._dtype = max(floats, key=lambda dtype: dtype.itemsize, default=jnp.dtype(jnp.float32))

    def compute(self) -> Interval:
        # Only the terms that the bound depends on are worked out.
        @functools.cache
        def of(x: Term) -> Interval:
            shape = [*self._lengths(x.axes).values()]
            return Interval(*(jnp.broadcast_to(end, shape) for end in self._interval(x, of)))

        # In this order, the recursion stays shallow.
        for x in graphs.in_order([self._result], stop=lambda x: not self._has_rule(x)):
            of(x)
        return of(self._result)

    def _is_large(self, x: Term) -> bool:
        return all(axis in x.axes for axis in self._grid)

    def _has_rule(self, x: Term) -> bool:
        return self._is_large(x) and isinstance(x, Elementwise) and intervals.has_rule(x.name)

    def _lengths(self, axes: Axes) -> dict[Axis, int]:
        return {a: self._cuts[a].blocks if a in self._cuts else a.size for a in axes}

    def _aligned(self, interval: Interval, axes: Axes, wanted: Axes) -> Interval:
        lengths = self._lengths(wanted)
        return Interval(*(arrange(end, axes, separate(wanted), lengths) for end in interval))

    def _interval(self, x: Term, of: Callable[[Term], Interval]) -> Interval:
        if isinstance(x, Elementwise) and self._has_rule(x):
            inputs = [self._aligned(of(y), y.axes, x.axes) for y in x.inputs]
            return intervals.of_result(x.equation, x.dtype, inputs)
        is_real = any(
            jnp.issubdtype(x.dtype, kind) for kind in (jnp.bool, jnp.integer, jnp.floating)
        )
        interval = intervals.unknown(self._dtype)
        if not is_real:
            return interval
        if not self._is_large(x) or isinstance(x, Operand):
            interval = self._summary(self._evaluate(x), x.axes)
        elif isinstance(x, Matmul) and x.is_float and not any(map(self._is_large, x.inputs)):
            interval = self._of_matmul(x)
        elif isinstance(x, Positional) and x.name == "gather" and not self._is_large(x.inputs[0]):
            interval = self._of_lookup(x, of)
        return intervals.held_in(x.dtype, interval)

    def _summary(self, array: Array, axes: Axes) -> Interval:
        """The least and the greatest element in each block."""
        low = high = array.astype(self._dtype)
        for axis, cut in self._cuts.items():
            if axis in axes:
                low = over_blocks(jnp.min, low, axes.index(axis), cut)
                high = over_blocks(jnp.max, high, axes.index(axis), cut)
        return Interval(low, high)

    def _of_matmul(self, x: Matmul) -> Interval:
        """By the Cauchy-Schwarz inequality. An infinite operand may make NaN."""
        first, second = (self._largest_norm(y, x) for y in x.inputs)
        bound = _MATMUL_SLACK * first * second
        return Interval(-bound, bound).unless(~jnp.isfinite(bound))

    def _largest_norm(self, x: Term, matmul: Matmul) -> Array:
        axes = tuple(axis for axis in x.axes if axis not in matmul.over)
        array = self._evaluate.arranged(x, (*separate(axes), matmul.over)).astype(self._dtype)
        # The square of each element may underflow.
        underflow = array.shape[-1] * jnp.finfo(self._dtype).tiny
        norms = jnp.sqrt(jnp.sum(array * array, -1) + underflow)
        return self._aligned(self._summary(norms, axes), axes, matmul.axes).high

    def _of_lookup(self, x: Positional, of: Callable[[Term], Interval]) -> Interval:
        """Each element is one of the table's, unless its index is out of range and it is filled."""
        table, index = x.inputs
        entries = self._evaluate(table).astype(self._dtype)
        interval = Interval(entries.min(), entries.max())
        params = x.params
        if params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
            return interval
        # With several components, the indices are a concatenation, of which nothing is known.
        dim, *others = params["dimension_numbers"].start_index_map
        if others:
            return intervals.unknown(self._dtype)
        last = size(x.layouts[0][dim]) - params["slice_sizes"][dim]
        indices = self._aligned(of(index), index.axes, x.axes)
        return interval.unless((indices.low < 0) | (indices.high > last))
