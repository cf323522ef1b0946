"""Bounds on the result of an elementwise primitive, from its operands', in Python's own numbers.

They are for a proof about a model's masks, which takes its activations to be finite and moderate.
So zero times anything is zero, and a score plus a mask's fill is *hidden*, whatever the score is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxform._analysis.primitives import IDENTITIES

# Users fill with -10,000 or less. This leaves room for rounding, and for a bias that is added.
HIDDEN = -5000.0


class PairRamp(NamedTuple):
    """The whole number `query * i + key * j + constant`, for a query at i and a key at j."""

    query: float
    key: float
    constant: float

    def scaled(self, factor: float) -> PairRamp:
        return PairRamp(*(factor * x for x in self))

    def plus(self, other: PairRamp) -> PairRamp:
        return PairRamp(*(a + b for a, b in zip(self, other, strict=True)))


class PairBand(NamedTuple):
    """The pairs of positions under `length` that have `low <= j - i <= high`."""

    low: int
    high: int
    length: int

    def of_ramp(self, ramp: PairRamp) -> BandInterval:
        """A linear function is least and greatest at the corners."""
        diagonals = self.low, self.high, min(max(0, self.low), self.high)
        ends = ((d, i) for d in diagonals for i in (max(-d, 0), self.length - 1 - max(d, 0)))
        values = [ramp.query * i + ramp.key * (i + d) + ramp.constant for d, i in ends]
        return BandInterval(min(values), max(values), ramp=ramp)


class BandInterval(NamedTuple):
    """What is known of a value on a band.

    Attributes:
        fill: The value is at most this plus a moderate number. It is 0 if no mask has gone into it.
        floor: Likewise, it is at least this plus a moderate number.
        ramp: The value itself, if that is one.
    """

    low: float = -math.inf
    high: float = math.inf
    fill: float = 0
    floor: float = 0
    ramp: PairRamp | None = None

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    @property
    def is_hidden(self) -> bool:
        return self.fill <= HIDDEN

    @property
    def stand_in(self) -> float | None:
        """A number that could take the place of every element, if there is one."""
        return self.low if self.low == self.high else self.fill if self.is_hidden else None


UNKNOWN = BandInterval()


def between(low: float, high: float) -> BandInterval:
    if math.isnan(low) or math.isnan(high):
        return UNKNOWN
    is_whole_number = low == high and float(low).is_integer()
    return BandInterval(low, high, ramp=PairRamp(0, 0, low) if is_whole_number else None)


def hull(parts: Sequence[BandInterval]) -> BandInterval:
    ramp = parts[0].ramp if len({x.ramp for x in parts}) == 1 else None
    lows, highs, fills, floors, _ = zip(*parts, strict=True)
    return BandInterval(min(lows), max(highs), max(fills), min(floors), ramp)


def has_rule(name: str) -> bool:
    return name in _RULES or name in _COMPARISONS or name in _COPIES


def of_result(
    name: str,
    params: Mapping[str, object],
    dtype: np.dtype,
    xs: Sequence[BandInterval],
    band: PairBand,
) -> BandInterval:
    if name in _COMPARISONS:
        return _compared(name, *xs, band=band)
    if name in ("and", "not", "or") and dtype != jnp.bool:  # On integers these work bit by bit.
        return _multiply(*xs) if name == "and" and any(x.is_zero for x in xs) else UNKNOWN
    if name == "convert_element_type" and dtype == jnp.bool:
        return _compared("ne", xs[0], between(0, 0), band=band)
    if name == "integer_pow":
        exponent = params["y"]
        return _even(xs[0]) if isinstance(exponent, int) and exponent > 0 else UNKNOWN
    result = xs[0] if name in _COPIES else _RULES[name](*xs)
    # Two ramps may each span much, and yet differ by little.
    return band.of_ramp(result.ramp) if result.ramp else result


def held_in(dtype: np.dtype, x: BandInterval) -> BandInterval:
    """An interval that also holds what a dtype makes of the values, by rounding or overflow."""
    if dtype == jnp.bool:
        return between(max(x.low, 0), min(x.high, 1))
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        if info.min <= x.low and x.high <= info.max:
            return BandInterval(math.trunc(x.low), math.trunc(x.high), ramp=x.ramp)
        return UNKNOWN if info.min else BandInterval(0)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        return x if x.is_zero else UNKNOWN
    with np.errstate(over="ignore"):
        low, high = (float(np.float64(end).astype(dtype)) for end in (x.low, x.high))
    is_exact = max(-x.low, x.high) <= 2 ** (jnp.finfo(dtype).nmant + 1)
    return _with_fills(x._replace(low=low, high=high, ramp=x.ramp if is_exact else None))


def _with_fills(x: BandInterval) -> BandInterval:
    """A value that is known to lie between two numbers is not taken to be moderate."""
    if x.high <= HIDDEN:
        return x._replace(fill=x.high, floor=x.low)
    if math.isfinite(x.low) and math.isfinite(x.high):
        return x._replace(fill=max(x.high, 0), floor=min(x.low, 0))
    return x


def _add(x: BandInterval, y: BandInterval) -> BandInterval:
    # Infinities of opposite signs say nothing.
    fill = math.inf if math.inf in (x.fill, y.fill) else x.fill + y.fill
    floor = -math.inf if -math.inf in (x.floor, y.floor) else x.floor + y.floor
    ramp = x.ramp and y.ramp and x.ramp.plus(y.ramp)
    return between(x.low + y.low, x.high + y.high)._replace(fill=fill, floor=floor, ramp=ramp)


def _negate(x: BandInterval) -> BandInterval:
    return _with_fills(
        BandInterval(-x.high, -x.low, -x.floor, -x.fill, x.ramp and x.ramp.scaled(-1))
    )


def _products(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a * b if a and b else 0 for a in first for b in second]


def _multiply(x: BandInterval, y: BandInterval) -> BandInterval:
    offsets, ramp = list[float](), None
    for a, b in ((x, y), (y, x)):
        if a.high == -math.inf and b.high > 0:  # Any other sign would make the softmax NaN.
            return a
        if _is_masked(a):
            offsets += _products((a.floor, a.fill), b[:2])
        if a.ramp and b.ramp and b.low == b.high:
            ramp = a.ramp.scaled(b.low)
    ends = _products(x[:2], y[:2])
    return BandInterval(min(ends), max(ends), max(offsets or [0]), min(offsets or [0]), ramp)


def _is_masked(x: BandInterval) -> bool:
    """Whether it may hold a fill. A known factor, such as 1e9 for a mask of floats, is none."""
    return x.ramp is None and x.low != x.high and max(x.fill, -x.floor) >= -HIDDEN


def _divide(x: BandInterval, y: BandInterval) -> BandInterval:
    if x.is_zero:  # A softmax's denominator is zero only if its query sees no key.
        return x
    if y.low <= 0 <= y.high:
        return _multiply(x, UNKNOWN)
    if x.low == x.high and y.low == y.high:
        return between(x.low / y.low, x.low / y.low)
    return _multiply(x, BandInterval(1 / y.high, 1 / y.low))._replace(ramp=None)


def _magnitude(x: BandInterval) -> BandInterval:
    if x.low >= 0:
        return x
    return (
        _negate(x) if x.high <= 0 else BandInterval(0, max(-x.low, x.high), max(x.fill, -x.floor))
    )


def _even(x: BandInterval) -> BandInterval:
    """For any function that gives zero for zero."""
    if x.is_zero:
        return x
    return BandInterval(fill=math.inf, floor=-math.inf) if x.is_hidden or _is_masked(x) else UNKNOWN


def _highest(x: BandInterval) -> float:
    return x.fill if x.is_hidden and x.high > x.fill else x.high


def _maximum(x: BandInterval, y: BandInterval) -> BandInterval:
    ends = max(x.low, y.low), max(_highest(x), _highest(y))
    return BandInterval(*ends, max(x.fill, y.fill), max(x.floor, y.floor))


def _minimum(x: BandInterval, y: BandInterval) -> BandInterval:
    return BandInterval(
        min(x.low, y.low), min(x.high, y.high), min(x.fill, y.fill), min(x.floor, y.floor)
    )


def _exponential(x: BandInterval) -> BandInterval:
    return between(0, 0) if x.is_hidden else BandInterval(0)


def _increasing(fn: Callable[[float], float]) -> Callable[[BandInterval], BandInterval]:
    def rule(x: BandInterval) -> BandInterval:
        with np.errstate(all="ignore"):
            return between(float(fn(x.low)), float(fn(x.high)))

    return rule


def _select(which: BandInterval, *cases: BandInterval) -> BandInterval:
    # XLA gives one of the cases even for an index that is out of range.
    is_wild = which.low < 0 or which.high >= len(cases)
    return hull([x for i, x in enumerate(cases) if is_wild or which.low <= i <= which.high])


def _compared(name: str, x: BandInterval, y: BandInterval, *, band: PairBand) -> BandInterval:
    if x.ramp and y.ramp:
        x, y = band.of_ramp(x.ramp.plus(y.ramp.scaled(-1))), between(0, 0)
    # The signs that `x - y` may have.
    possible = {-1: x.low < y.high, 0: x.low <= y.high and y.low <= x.high, 1: x.high > y.low}
    outcomes = [sign in _COMPARISONS[name] for sign, may_be in possible.items() if may_be]
    return between(min(outcomes), max(outcomes))


# The signs of the difference for which each holds.
_COMPARISONS = {"eq": {0}, "ge": {0, 1}, "gt": {1}, "le": {-1, 0}, "lt": {-1}, "ne": {-1, 1}}
_COPIES = IDENTITIES | {"convert_element_type", "integer_pow"}
_RULES: dict[str, Callable[..., BandInterval]] = {
    **{name: _increasing(getattr(np, name)) for name in ("log", "sign", "sqrt", "tanh")},
    **dict.fromkeys(("exp", "exp2", "logistic"), _exponential),
    **dict.fromkeys(("erf", "expm1", "log1p", "sin", "square"), _even),
    "abs": _magnitude,
    "add": _add,
    "and": _minimum,
    "clamp": lambda least, x, most: _minimum(_maximum(x, least), most),
    "div": _divide,
    "max": _maximum,
    "min": _minimum,
    "mul": _multiply,
    "neg": _negate,
    "not": lambda x: between(1 - x.high, 1 - x.low),
    "or": _maximum,
    "select_n": _select,
    "sub": lambda x, y: _add(x, _negate(y)),
}
