"""Reading a plan as a softmax along the columns, so that the columns can be cut into blocks too.

That is possible if every sum over the columns is linear in `exp(scores - shift)`, for one array of
scores and any shift of each row. Each such sum is then a weighted mean under the softmax, times a
factor for each row. The means come from blocks, and the user's equations for what remains run on
whole arrays, which are small.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._analysis.axes import Axes, Axis

from . import affine, terms
from .plans import Plan
from .terms import Equation, Kind, Term


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The part of a plan that runs on blocks of rows and columns.

    Attributes:
        weights: An extra operand, which stands for the softmax's numerators. They are at least
            float32, or the backward pass could not cancel the two terms of a dominant key.
        sums: Sums over the columns, each linear in `weights`.
        column: The one of `columns` to cut into blocks.
    """

    operands: tuple[Term, ...]
    scores: Term
    weights: Term
    sums: tuple[Term, ...]
    row: Axis
    column: Axis
    columns: Axes

    @property
    def row_axes(self) -> Axes:
        """Those of a row's maximum."""
        return tuple(axis for axis in self.scores.axes if axis not in self.columns)


class Mean(NamedTuple):
    """Stand-ins for the mean that one of `Softmax.sums` gives.

    Attributes:
        raw: It is 0 in a row that sees no key.
        plain: In such a row it is what the user's code gives, which is `empty`.
    """

    raw: Term
    plain: Term
    empty: float


class SoftmaxParts(NamedTuple):
    """A softmax, and a plan's results in terms of what it gives.

    Attributes:
        row_max: Stands for each row's largest score, which has no derivative.
        smooth_max: The same, with the derivative that `jnp.max` has.
        total: Stands for the sum of `exp(scores - row_max)`.
    """

    softmax: Softmax
    results: tuple[Term, ...]
    row_max: Term
    smooth_max: Term
    total: Term
    means: tuple[Mean, ...]

    @property
    def only_mean(self) -> Mean | None:
        """The mean, if this is ordinary attention: the results need it, and nothing else."""
        used = set(terms.in_order(self.results)) - set(self.softmax.operands)
        operands = [x for x in used if x.kind is Kind.OPERAND]
        return self.means[0] if [m.plain for m in self.means] == operands else None


class _Linear(NamedTuple):
    """`weights * exp * factors`, where `exp` is an exponential of `scores` less a shift."""

    scores: Term
    exp: Term
    weights: Term
    factors: tuple[tuple[Term, int], ...] = ()
    is_zeroed: bool = False


# A product of powers. A key is a term, or a name for something that is not one.
_Monomial = collections.Counter[Hashable]


@functools.lru_cache(256)
def split(plan: Plan) -> SoftmaxParts | None:
    """None if the plan needs whole rows."""
    return _Splitter(plan).split()


class _Splitter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._count = plan, len(plan.operands)
        self._reductions = [x for x in plan.terms if not set(x.over).isdisjoint(plan.columns)]
        self._late = terms.dependents(plan.results, self._reductions, smooth=False)
        self._linear: dict[Term, _Linear] = {}
        self._means: dict[Term, Mean] = {}

    def split(self) -> SoftmaxParts | None:
        plan = self._plan
        for x in self._reductions:
            if x.is_sum and (linear := self._read_sum(x)):
                self._linear[x] = linear
        every = {linear.scores for linear in self._linear.values()}
        maxima = [x for x in self._reductions if x not in self._linear]
        if len(every) != 1 or any(x.name != "reduce_max" or {*x.inputs} != every for x in maxima):
            return None
        (scores,) = every
        columns = tuple(axis for axis in scores.axes if axis in plan.columns)
        mixes_rows = any(
            plan.row in x.over and any(map(plan.is_large, x.inputs)) for x in plan.terms
        )
        if (
            mixes_rows
            or scores in self._late
            or any({*x.over} != {*columns} for x in self._reductions)
        ):
            return None
        if not plan.is_large(scores) or not any(x.kind is Kind.MATMUL for x in self._linear):
            return None
        weights = self._weights(scores)
        sums = [x.weights for x in self._linear.values() if not _is_total(x.weights, weights)]
        # Without the user's own maximum, a mask on the exponentials may hide the largest score.
        if not maxima and all(x.weights in sums for x in self._linear.values()):
            return None
        column = max(columns, key=lambda axis: axis.size)
        softmax = Softmax(
            plan.operands, scores, weights, tuple(dict.fromkeys(sums)), plan.row, column, columns
        )
        self._softmax = softmax
        self._max, self._smooth_max, self._total = (
            self._stand_in(softmax.row_axes, weights.dtype) for _ in range(3)
        )
        for x in softmax.sums:
            is_zeroed = any(y.is_zeroed for y in self._linear.values() if y.weights is x)
            raw, plain = (self._stand_in(x.axes, weights.dtype) for _ in range(2))
            self._means[x] = Mean(raw, plain, 0.0 if is_zeroed else math.nan)
        self._new: dict[Term, Term] = {}
        for x in plan.terms:
            if not plan.is_large(x):
                self._new[x] = self._rewritten(x)
        results = tuple(self._new[x] for x in plan.results)
        return SoftmaxParts(
            softmax, results, self._max, self._smooth_max, self._total, tuple(self._means.values())
        )

    def _stand_in(self, axes: Axes, dtype: np.dtype) -> Term:
        self._count += 1
        return terms.operand(self._count, axes, dtype)

    def _weights(self, scores: Term) -> Term:
        dtype = jnp.promote_types(scores.dtype, jnp.float32)
        return terms.operand(len(self._plan.operands), scores.axes, dtype)

    def _read_sum(self, x: Term) -> _Linear | None:
        for i, summed in enumerate(x.inputs):
            others = x.inputs[:i] + x.inputs[i + 1 :]
            if x.is_float and self._late.isdisjoint(others) and (linear := self._read(summed)):
                weights = linear.weights
                inputs = [weights, *(terms.cast(y, weights.dtype) for y in others)]
                axes = [axis for axis in x.axes if any(axis in y.axes for y in inputs)]
                total = x.but(inputs=inputs, axes=axes, dtype=weights.dtype)
                return linear._replace(weights=total)
        return None

    def _read(self, x: Term) -> _Linear | None:
        if not (x.is_float and self._plan.is_large(x)):
            return None
        if x.name == "exp":
            scores = self._shifted(x.inputs[0])[0]
            return _Linear(scores, x, self._weights(scores))
        if x.name == "convert_element_type":
            return self._read(x.inputs[0])
        positions = {"mul": (0, 1), "div": (0,), "select_n": (1, 2)}.get(x.name, ())
        for i in positions if len(x.inputs) <= 3 else ():
            if linear := self._read(x.inputs[i]):
                return self._modified(x, i, linear)
        return None

    def _modified(self, x: Term, index: int, linear: _Linear) -> _Linear | None:
        """What a multiplication, a division or a mask makes of a linear term."""
        dtype = linear.weights.dtype
        inputs = [terms.cast(y, dtype) if y.is_float else y for y in x.inputs]
        inputs[index] = linear.weights
        other = x.inputs[3 - index if x.name == "select_n" else 1 - index]
        if x.name == "select_n":
            if x.inputs[0] in self._late or affine.constant(other) != 0:
                return None
            linear = linear._replace(is_zeroed=any(y in self._late for y, _ in linear.factors))
            if _hides(linear.scores, x.inputs[0], index):
                return linear
        elif not other.has(self._plan.columns):
            return linear._replace(factors=(*linear.factors, (other, 1 if x.name == "mul" else -1)))
        elif other in self._late:
            return None
        axes = [axis for axis in x.axes if any(axis in y.axes for y in inputs)]
        return linear._replace(weights=x.but(inputs=inputs, axes=axes, dtype=dtype))

    def _shifted(self, x: Term) -> tuple[Term, list[tuple[Term, int]]]:
        """The scores that a term is a shift of, and the signed parts of that shift."""
        is_shift = lambda y: y in self._late and not y.has(self._plan.columns)
        if x.name in ("add", "sub") and is_shift(x.inputs[1]):
            scores, parts = self._shifted(x.inputs[0])
            return scores, [*parts, (x.inputs[1], 1 if x.name == "add" else -1)]
        return x, []

    def _rewritten(self, x: Term) -> Term:
        """A small term, without the large ones behind it."""
        if x not in self._late:
            return x
        powers = {key: power for key, power in self._monomial(x).items() if power}
        late = [key for key in powers if not isinstance(key, Term) or key in self._late]
        if len(late) == 1 and isinstance(late[0], Mean) and powers.pop(late[0]) == 1:
            return _product(late[0].plain, cast(dict[Term, int], powers).items(), x)
        if x in self._linear:
            return self._sum(x)
        if x in self._reductions:
            return terms.cast(self._smooth_max, x.dtype)
        new = x.but(inputs=[self._new[y] for y in x.inputs])
        if x.name == "stop_gradient":
            (new,) = terms.substitute([new], {self._smooth_max: self._max})
        return new

    def _sum(self, x: Term) -> Term:
        """A sum over the columns, from the softmax's own sum and mean."""
        linear, dtype = self._linear[x], self._total.dtype
        gap = self._max
        for part, sign in self._shifted(linear.exp.inputs[0])[1]:
            gap = terms.function(
                lax.add if sign > 0 else lax.sub, gap, terms.cast(self._new[part], dtype)
            )
        factors = [
            (terms.function(lax.exp, gap), 1),
            *((self._new[y], n) for y, n in linear.factors),
        ]
        if linear.weights in self._means:
            factors.append((self._means[linear.weights].raw, 1))
        result = _product(self._total, factors, x)
        return terms.function(_zero_if_empty, result, self._total) if linear.is_zeroed else result

    def _monomial(self, x: Term) -> _Monomial:
        if x in self._linear:
            linear = self._linear[x]
            mean = self._means.get(linear.weights)
            powers: _Monomial = collections.Counter(
                ["sum of exp(scores)", *([mean] if mean else [])]
            )
            parts = [(self._monomial(y), n) for y, n in linear.factors]
            shift = self._shifted(linear.exp.inputs[0])[1]
            return _combined([(powers, 1), *parts, *((self._exp(y), n) for y, n in shift)])
        is_cast = x.name == "convert_element_type" and x.is_float and x.inputs[0].is_float
        if x in self._late and (is_cast or (x.name == "abs" and self._is_denominator(x.inputs[0]))):
            return self._monomial(x.inputs[0])
        if x in self._late and x.name in ("mul", "div") and x.is_float:
            signs = 1, 1 if x.name == "mul" else -1
            return _combined(list(zip(map(self._monomial, x.inputs), signs, strict=True)))
        if x in self._late and x.name == "integer_pow":
            power = cast(int, dict(cast(Equation, x.detail).params)["y"])
            return _combined([(self._monomial(x.inputs[0]), power)])
        return collections.Counter([x])

    def _is_denominator(self, x: Term) -> bool:
        linear = self._linear.get(x)
        return linear is not None and not linear.factors and linear.weights not in self._means

    def _exp(self, x: Term) -> _Monomial:
        if x.name in ("add", "sub"):
            signs = 1, 1 if x.name == "add" else -1
            return _combined(list(zip(map(self._exp, x.inputs), signs, strict=True)))
        return self._monomial(x.inputs[0]) if x.name == "log" else collections.Counter([("exp", x)])


def _combined(parts: Sequence[tuple[_Monomial, int]]) -> _Monomial:
    total: _Monomial = collections.Counter()
    for powers, exponent in parts:
        total.update({key: power * exponent for key, power in powers.items()})
    return total


def _product(x: Term, factors: Iterable[tuple[Term, int]], like: Term) -> Term:
    """`x` times some powers, with the axes and the dtype of `like`."""
    for factor, power in factors:
        for _ in range(abs(power) * (affine.constant(factor) != 1)):
            x = terms.function(lax.mul if power > 0 else lax.div, x, terms.cast(factor, x.dtype))
    x = terms.cast(x, like.dtype)
    return (
        x if x.axes == like.axes else terms.term(Kind.CUSTOM, [x], like.axes, x.dtype, jnp.asarray)
    )


def _zero_if_empty(x: Array, total: Array) -> Array:
    return jnp.where(total == 0, 0, x)


def _is_total(x: Term, weights: Term) -> bool:
    return x.kind is Kind.REDUCE and x.inputs[0] is weights


def _hides(scores: Term, condition: Term, index: int) -> bool:
    """Whether the scores are minus infinity unless the condition chooses operand `index`."""
    if scores.name != "select_n" or scores.inputs[0] is not condition:
        return False
    return affine.constant(scores.inputs[3 - index]) == -math.inf
