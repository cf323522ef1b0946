"""An upper bound on the scores in each pair of blocks, by interval arithmetic.

The bound is computed in the program, from the smallest and largest value of each operand in each
block. So it covers masks that depend on data, and takes time in proportion to the number of blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._analysis.axes import Axes, Axis, arrange, separate
from jaxform._analysis.primitives import names

from . import lifting, terms
from .blocks import Cut
from .evaluation import Evaluator
from .softmax import Softmax
from .terms import Equation, Kind, Term

# It covers the rounding of a matmul's operands to half precision.
_MATMUL_SLACK = 1.02


class Interval(NamedTuple):
    """Every value that is not NaN lies between these. A Boolean is 0 or 1."""

    low: Array
    high: Array


def may_hide(softmax: Softmax) -> bool:
    """Whether the scores have a mask or a bias that differs between keys."""
    every = terms.in_order([softmax.scores])
    products = terms.dependents(every, (x for x in every if x.kind is Kind.MATMUL), smooth=False)
    edits = (x for x in products if x.kind is not Kind.MATMUL)
    return any(y not in products and softmax.column in y.axes for x in edits for y in x.inputs)


def highest_scores(softmax: Softmax, cuts: Sequence[Cut], operands: Sequence[Array]) -> Array:
    """An array with a row for each block of queries and a column for each block of keys."""
    grid = softmax.row, softmax.column
    analysis = _Analysis(dict(zip(grid, cuts, strict=True)), operands, softmax.weights.dtype)
    high = analysis.interval(softmax.scores).high
    axes = softmax.scores.axes
    high = high.max([dim for dim, axis in enumerate(axes) if axis not in grid])
    return high if axes.index(softmax.row) < axes.index(softmax.column) else high.T


def is_negligible(highest: Array, row_max: Array) -> Array:
    """Whether `exp(score - row_max)` is exactly zero for every score up to `highest`."""
    underflow = 2 - np.log(np.float64(jnp.finfo(highest.dtype).smallest_subnormal))
    margin = 1e-5 * jnp.abs(highest) + highest.dtype.type(underflow)
    return (highest == -jnp.inf) | (highest + margin < row_max)


def over_blocks(reduce: Callable[..., Array], x: Array, dim: int, cut: Cut) -> Array:
    """A reduction of each block along one dimension."""
    whole = cut.length // cut.size
    parts = [lax.slice_in_dim(x, 0, whole * cut.size, axis=dim)]
    if whole < cut.blocks:
        parts.append(lax.slice_in_dim(x, cut.length - cut.size, cut.length, axis=dim))
    shapes = [
        (*x.shape[:dim], y.shape[dim] // cut.size, cut.size, *x.shape[dim + 1 :]) for y in parts
    ]
    return jnp.concatenate(
        [reduce(y.reshape(s), dim + 1) for y, s in zip(parts, shapes, strict=True)], dim
    )


class _Analysis:
    def __init__(self, cuts: dict[Axis, Cut], operands: Sequence[Array], dtype: np.dtype) -> None:
        self._cuts, self._dtype = cuts, dtype
        self._evaluate = Evaluator([lax.stop_gradient(x) for x in operands])

    def lengths(self, axes: Axes) -> dict[Axis, int]:
        return {a: self._cuts[a].blocks if a in self._cuts else a.size for a in axes}

    def interval(self, result: Term) -> Interval:
        intervals: dict[Term, Interval] = {}
        is_leaf = lambda x: not self._is_large(x) or x.name not in _RULES
        for x in terms.in_order([result], stop=is_leaf):
            if is_leaf(x):
                low, high = self._leaf(x)
            else:
                inputs = [self._aligned(intervals[y], y.axes, x.axes) for y in x.inputs]
                low, high = _RULES[x.name](x, *inputs)
            shape = [*self.lengths(x.axes).values()]
            low, high = (jnp.broadcast_to(jnp.asarray(y, self._dtype), shape) for y in (low, high))
            intervals[x] = _rounded_outwards(low, high, x.dtype)
        return intervals[result]

    def _is_large(self, x: Term) -> bool:
        return all(axis in x.axes for axis in self._cuts)

    def _aligned(self, interval: Interval, axes: Axes, wanted: Axes) -> Interval:
        return Interval(
            *(arrange(x, axes, separate(wanted), self.lengths(wanted)) for x in interval)
        )

    def _summary(self, array: Array, axes: Axes) -> Interval:
        low = high = array.astype(self._dtype)
        for axis, cut in self._cuts.items():
            if axis in axes:
                low = over_blocks(jnp.min, low, axes.index(axis), cut)
                high = over_blocks(jnp.max, high, axes.index(axis), cut)
        return Interval(low, high)

    def _leaf(self, x: Term) -> tuple[Array | float, Array | float]:
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            return _ANYTHING
        if not self._is_large(x) or x.kind is Kind.OPERAND:
            return self._summary(self._evaluate(x), x.axes)
        if x.kind is Kind.MATMUL and not any(map(self._is_large, x.inputs)):
            first, second = (self._largest_norm(y, x) for y in x.inputs)
            return -_MATMUL_SLACK * first * second, _MATMUL_SLACK * first * second
        if lifting.is_lookup(x) and x.is_float and not self._is_large(x.inputs[0]):
            table = self._evaluate(x.inputs[0])
            return table.min(), table.max()
        return _ANYTHING

    def _largest_norm(self, x: Term, matmul: Term) -> Array:
        axes = tuple(axis for axis in x.axes if axis not in matmul.over)
        array = self._evaluate.arranged(x, (*separate(axes), matmul.over)).astype(self._dtype)
        norms = jnp.sqrt(jnp.sum(array * array, -1) + jnp.finfo(self._dtype).tiny)
        return self._aligned(self._summary(norms, axes), axes, matmul.axes).high


_ANYTHING = -np.inf, np.inf


def _rounded_outwards(low: Array, high: Array, dtype: np.dtype) -> Interval:
    """An interval that also holds what a dtype makes of its values, by rounding or overflow."""
    is_lost = jnp.isnan(low) | jnp.isnan(high)
    low, high = jnp.where(is_lost, -jnp.inf, low), jnp.where(is_lost, jnp.inf, high)
    if dtype == jnp.bool:
        return Interval(jnp.clip(low, 0, 1), jnp.clip(high, 0, 1))
    if dtype == low.dtype or jnp.issubdtype(dtype, jnp.complexfloating):
        return Interval(low, high)
    if jnp.issubdtype(dtype, jnp.floating):
        eps, largest = (
            low.dtype.type(x)
            for x in (
                max(jnp.finfo(dtype).eps, 1e-6),
                min(jnp.finfo(dtype).max, jnp.finfo(low.dtype).max),
            )
        )
        return Interval(
            jnp.where(low < -largest, -jnp.inf, low * (1 - eps * jnp.sign(low))),
            jnp.where(high > largest, jnp.inf, high * (1 + eps * jnp.sign(high))),
        )
    low, high = (
        jnp.where(jnp.abs(x) < 2**23, jnp.trunc(x), x + side * 1e-6 * jnp.abs(x))
        for x, side in ((low, -1), (high, 1))
    )
    wraps = ~((low >= float(jnp.iinfo(dtype).min)) & (high <= float(jnp.iinfo(dtype).max)))
    return Interval(jnp.where(wraps, -jnp.inf, low), jnp.where(wraps, jnp.inf, high))


_Ends = tuple[Array | float, Array | float]


def _hull(*values: Array) -> _Ends:
    return functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)


def _increasing(fn: Callable[..., Array]) -> Callable[..., _Ends]:
    return lambda _, *xs: (fn(*(x.low for x in xs)), fn(*(x.high for x in xs)))


def _less(x: Interval, y: Interval, *, or_equal: bool) -> _Ends:
    compare = jnp.less_equal if or_equal else jnp.less
    return compare(x.high, y.low), compare(x.low, y.high)


def _equal(x: Interval, y: Interval) -> tuple[Array, Array]:
    return (x.high <= y.low) & (y.high <= x.low), (x.low <= y.high) & (y.low <= x.high)


def _not_equal(x: Interval, y: Interval) -> _Ends:
    always, possibly = _equal(x, y)
    return ~possibly, ~always


def _divide(_: Term, x: Interval, y: Interval) -> _Ends:
    low, high = _hull(*(a / b for a in x for b in y))
    has_zero = (y.low <= 0) & (y.high >= 0)
    return jnp.where(has_zero, -jnp.inf, low), jnp.where(has_zero, jnp.inf, high)


def _remainder(_: Term, x: Interval, y: Interval) -> _Ends:
    limit = _magnitude(y).high
    return jnp.clip(x.low, -limit, 0), jnp.clip(x.high, 0, limit)


def _magnitude(x: Interval) -> Interval:
    return Interval(jnp.maximum(jnp.maximum(x.low, -x.high), 0), jnp.maximum(-x.low, x.high))


def _power(x: Term, base: Interval) -> _Ends:
    power = cast(int, dict(cast(Equation, x.detail).params).get("y", 2))
    low, high = base if power % 2 else _magnitude(base)
    return (low**power, high**power) if power > 0 else _ANYTHING


def _select(_: Term, which: Interval, *cases: Interval) -> _Ends:
    are_possible = [(which.low <= i) & (i <= which.high) for i in range(len(cases))]
    lows = (jnp.where(ok, case.low, jnp.inf) for ok, case in zip(are_possible, cases, strict=True))
    highs = (
        jnp.where(ok, case.high, -jnp.inf) for ok, case in zip(are_possible, cases, strict=True)
    )
    return _hull(*lows)[0], _hull(*highs)[1]


def _convert(x: Term, operand: Interval) -> _Ends:
    zero = jnp.zeros_like(operand.low)
    return _not_equal(operand, Interval(zero, zero)) if x.dtype == bool else operand


def _logical(rule: Callable[..., _Ends]) -> Callable[..., _Ends]:
    return lambda x, *inputs: rule(x, *inputs) if x.dtype == bool else _ANYTHING


_RULES: dict[str, Callable[..., _Ends]] = {
    **{
        name: _increasing(getattr(lax, name))
        for name in names("add ceil erf exp floor log log1p logistic max min sign sqrt tanh")
    },
    "abs": lambda _, x: _magnitude(x),
    "and": _logical(_increasing(lax.min)),
    "convert_element_type": _convert,
    "div": _divide,
    "eq": lambda _, x, y: _equal(x, y),
    "ge": lambda _, x, y: _less(y, x, or_equal=True),
    "gt": lambda _, x, y: _less(y, x, or_equal=False),
    "integer_pow": _power,
    "le": lambda _, x, y: _less(x, y, or_equal=True),
    "lt": lambda _, x, y: _less(x, y, or_equal=False),
    "mul": lambda _, x, y: _hull(*(a * b for a in x for b in y)),
    "ne": lambda _, x, y: _not_equal(x, y),
    "neg": lambda _, x: (-x.high, -x.low),
    "not": _logical(lambda _, x: (1 - x.high, 1 - x.low)),
    "or": _logical(_increasing(lax.max)),
    "rem": _remainder,
    "select_n": _select,
    "square": _power,
    "stop_gradient": lambda _, x: x,
    "sub": lambda _, x, y: (x.low - y.high, x.high - y.low),
}
