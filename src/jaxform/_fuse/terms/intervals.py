"""Interval arithmetic: bounds on the result of an elementwise primitive, from its operands'.

With `i` in [0, 255] and `j` in [512, 767], `j <= i` is in [0, 0], so `where(j <= i, s, -inf)` is in
[-inf, -inf] whatever `s` is.

The ends are held in a float at least as wide as any in the program, and a Boolean is 0 or 1. No
interval holds NaN, and a comparison with one is false, so a value that may be NaN must not look
bounded. Its interval has NaN at both ends, which says that nothing is known.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._analysis.primitives import names
from jaxform.axes.resizing import Equation

# XLA may approximate these, or multiply by a reciprocal, and not in the same way in every kernel.
_APPROXIMATE = names("div erf exp integer_pow log log1p logistic sqrt tanh")
# These give back one of their operands, so they neither round nor wrap.
_CHOICES = names("max min select_n stop_gradient")
# A few units in the last place of a float32.
_SLACK = 1e-6
# A float32 holds each whole number below this exactly, with a bit to spare.
_EXACT_INTEGERS = 2**23


class Interval(NamedTuple):
    """Every value lies between these, and none is NaN. If they are NaN, nothing is known."""

    low: Array
    high: Array

    def unless(self, may_be_nan: Array) -> Interval:
        return Interval(*(jnp.where(may_be_nan, jnp.nan, end) for end in self))

    @property
    def is_unknown(self) -> Array:
        return jnp.isnan(self.low) | jnp.isnan(self.high)

    @property
    def has_zero(self) -> Array:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def has_infinity(self) -> Array:
        return (self.low == -jnp.inf) | (self.high == jnp.inf)


def unknown(dtype: np.dtype) -> Interval:
    nan = jnp.full((), jnp.nan, dtype)
    return Interval(nan, nan)


def has_rule(name: str) -> bool:
    return name in _RULES


def of_result(equation: Equation, dtype: np.dtype, operands: Sequence[Interval]) -> Interval:
    """The interval of a result that has `dtype`."""
    name, working = equation.primitive.name, operands[0].low.dtype
    if name in _LOGICAL and dtype != jnp.bool:  # On integers these work bit by bit.
        return held_in(dtype, unknown(working))
    if name == "convert_element_type" and dtype == jnp.bool:
        zero = jnp.zeros((), working)
        ends = _not_equal(operands[0], Interval(zero, zero))
    elif name == "integer_pow":
        ends = _power(operands[0], equation.params["y"])
    else:
        ends = _RULES[name](*operands)
    result = Interval(*(end.astype(working) for end in ends))
    if name in _CHOICES:
        return result.unless(result.is_unknown)
    if name in _APPROXIMATE:
        result = _widened(result, _SLACK)
    return held_in(dtype, result)


def held_in(dtype: np.dtype, x: Interval) -> Interval:
    """An interval that also holds what a dtype makes of the values, by rounding or overflow."""
    if dtype == jnp.bool:
        return Interval(jnp.where(x.is_unknown, 0, x.low), jnp.where(x.is_unknown, 1, x.high))
    if jnp.issubdtype(dtype, jnp.integer):
        return _as_integers(x, jnp.iinfo(dtype))
    # The narrowest floats have no infinity, and overflow to NaN.
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        return x.unless(jnp.ones((), bool))
    if dtype != x.low.dtype:
        x = _as_narrower_floats(x, jnp.finfo(dtype))
    return x.unless(x.is_unknown)


def _widened(x: Interval, share: float) -> Interval:
    return Interval(x.low * (1 - share * jnp.sign(x.low)), x.high * (1 + share * jnp.sign(x.high)))


def _as_integers(x: Interval, info: jnp.iinfo) -> Interval:
    pairs = zip(x, _widened(x, _SLACK), strict=True)
    low, high = (
        jnp.trunc(jnp.where(jnp.abs(end) < _EXACT_INTEGERS, end, wide)) for end, wide in pairs
    )
    least, most = float(info.min), float(info.max)
    fits = (low >= least) & (high <= most)
    return Interval(jnp.where(fits, low, least), jnp.where(fits, high, most))


def _as_narrower_floats(x: Interval, info: jnp.finfo) -> Interval:
    largest, tiny = float(info.max), float(info.tiny)

    def upper(high: Array) -> Array:
        # Below the smallest normal number, a value may be rounded coarsely, or flushed to zero.
        high = jnp.where(jnp.abs(high) < tiny, jnp.where(high > 0, tiny, 0), high)
        # XLA may skip a rounding, so a value that is too large need not overflow.
        return jnp.where(high > largest, jnp.inf, high)

    low, high = _widened(x, max(float(info.eps), _SLACK))
    return Interval(-upper(-low), upper(high))


def _hull(*values: Array) -> Interval:
    return Interval(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _increasing(fn: Callable[..., Array]) -> Callable[..., Interval]:
    """The rule for a function that never falls. It gives NaN at an end outside its domain."""
    return lambda *xs: Interval(fn(*(x.low for x in xs)), fn(*(x.high for x in xs)))


def _negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _add(x: Interval, y: Interval) -> Interval:
    # Only infinities of opposite signs make NaN, and they lie at opposite ends.
    may_be_nan = jnp.isnan(x.low + y.high) | jnp.isnan(x.high + y.low)
    return Interval(x.low + y.low, x.high + y.high).unless(may_be_nan)


def _multiply(x: Interval, y: Interval) -> Interval:
    may_be_nan = (x.has_zero & y.has_infinity) | (y.has_zero & x.has_infinity)
    return _hull(*(a * b for a in x for b in y)).unless(may_be_nan)


def _divide(x: Interval, y: Interval) -> Interval:
    return _hull(*(a / b for a in x for b in y)).unless(y.has_zero)


def _remainder(x: Interval, y: Interval) -> Interval:
    """It has the sign of `x`, and is no larger than either operand."""
    limit = _magnitude(y).high
    bounded = Interval(jnp.clip(x.low, -limit, 0), jnp.clip(x.high, 0, limit))
    return bounded.unless(y.has_zero | x.has_infinity)


def _magnitude(x: Interval) -> Interval:
    return Interval(jnp.maximum(jnp.maximum(x.low, -x.high), 0), jnp.maximum(-x.low, x.high))


def _power(x: Interval, exponent: int = 2) -> Interval:
    if exponent <= 0:
        return unknown(x.low.dtype)
    low, high = x if exponent % 2 else _magnitude(x)
    return Interval(low**exponent, high**exponent)


def _clamp(least: Interval, x: Interval, most: Interval) -> Interval:
    return _increasing(lax.min)(_increasing(lax.max)(x, least), most)


# Each comparison gives whether it always holds, and whether it may. An end that is NaN fails every
# test, so "may" is written as "not never".
def _less(x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, ~(x.low >= y.high))


def _less_or_equal(x: Interval, y: Interval) -> Interval:
    return Interval(x.high <= y.low, ~(x.low > y.high))


def _equal(x: Interval, y: Interval) -> Interval:
    always = (x.high <= y.low) & (y.high <= x.low)
    never = (x.low > y.high) | (y.low > x.high)
    return Interval(always, ~never)


def _not_equal(x: Interval, y: Interval) -> Interval:
    always, possibly = _equal(x, y)
    return Interval(~possibly, ~always)


def _select(which: Interval, *cases: Interval) -> Interval:
    # XLA gives one of the cases even for an index that is out of range.
    is_wild = (which.low < 0) | (which.high >= len(cases))
    lows, highs = [], []
    for i, case in enumerate(cases):
        is_possible = is_wild | ((which.low <= i) & (i <= which.high))
        lows.append(jnp.where(is_possible, case.low, jnp.inf))
        highs.append(jnp.where(is_possible, case.high, -jnp.inf))
    return Interval(_hull(*lows).low, _hull(*highs).high)


_LOGICAL: dict[str, Callable[..., Interval]] = {
    "and": _increasing(lax.min),
    "not": lambda x: Interval(1 - x.high, 1 - x.low),
    "or": _increasing(lax.max),
}
_RULES: dict[str, Callable[..., Interval]] = {
    **_LOGICAL,
    **{
        name: _increasing(getattr(lax, name))
        for name in names("ceil erf exp floor log log1p logistic max min sign sqrt tanh")
    },
    "abs": _magnitude,
    "add": _add,
    "clamp": _clamp,
    "convert_element_type": lambda x: x,
    "div": _divide,
    "eq": _equal,
    "ge": lambda x, y: _less_or_equal(y, x),
    "gt": lambda x, y: _less(y, x),
    "integer_pow": _power,
    "le": _less_or_equal,
    "lt": _less,
    "mul": _multiply,
    "ne": _not_equal,
    "neg": _negate,
    "rem": _remainder,
    "select_n": _select,
    "square": _power,
    "stop_gradient": lambda x: x,
    "sub": lambda x, y: _add(x, _negate(y)),
}
