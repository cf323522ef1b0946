"""Reading a plan as a softmax along the columns, so that the columns can be cut into blocks too.

This is the algebra behind the online softmax (Milakov and Gimelshein, "Online normalizer
calculation for softmax", 2018), which FlashAttention builds on. It applies if every sum over the
columns is linear in `exp(scores - shift)`, for one array of scores and any shift of each row. With

    m = max(scores),   total = sum(exp(scores - m)),   mean(v) = sum(exp(scores - m) * v) / total

each such sum is `exp(m - shift) * total * mean(v)`. A loop over blocks gives m, the total and the
means. The user's equations for what remains run on whole arrays, which are small. For example,

    e = exp(s - max(s))
    (e / sum(e)) @ v      =   exp(m - m) * total * mean(v) / (exp(m - m) * total)   =   mean(v)

In the last step each term is read as a `Monomial`, whose factors cancel. A vendor's kernel gives
only the mean, so it is this form that lets one be used.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import affine, build, graphs
from .model import Elementwise, Function, Matmul, Operand, Reduce, Term
from .named_axes import Axes, Axis
from .plans import Plan


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The part of a plan that runs on blocks of rows and columns.

    Attributes:
        weights: An extra operand, which stands for the softmax's numerators. They are at least
            float32, or the backward pass could not cancel the two terms of a dominant key.
        sums: Sums over the columns, each linear in `weights`.
        column: The one of `columns` to cut into blocks.
        needed: The operand that says which rows matter, if not all do.
        example: Another axis of the rows to cut into blocks.
    """

    operands: tuple[Term, ...]
    scores: Term
    weights: Term
    sums: tuple[Term, ...]
    row: Axis
    column: Axis
    columns: Axes
    needed: Term | None = None
    example: Axis | None = None

    @property
    def cut_axes(self) -> Axes:
        """The last is the column, and the others choose a block of rows."""
        others = () if self.example is None else (self.example,)
        return *others, self.row, self.column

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
        used = set(graphs.in_order(self.results)) - set(self.softmax.operands)
        stand_ins = [x for x in used if isinstance(x, Operand)]
        return self.means[0] if [mean.plain for mean in self.means] == stand_ins else None


class _Weighted(NamedTuple):
    """A term that is linear in `exp(scores + shift)`.

    Attributes:
        shift: The parts of the shift, each with its sign.
        in_weights: The term with `Softmax.weights` for that exponential, and without `factors`.
        factors: Those that are the same for all columns, each with its power of 1 or -1.
        is_zeroed: Whether a mask after the division makes a row that sees no key zero, not NaN.
    """

    scores: Term
    shift: tuple[tuple[Term, int], ...]
    in_weights: Term
    factors: tuple[tuple[Term, int], ...] = ()
    is_zeroed: bool = False


# A product of powers. A key is a term, a `Mean`, or a name for something that is neither.
Monomial = Mapping[Hashable, int]
# The operands in which each of these is linear.
_LINEAR_OPERANDS = {"mul": (0, 1), "div": (0,), "select_n": (1, 2)}
_SUM_OF_EXPONENTIALS = "sum of exp(scores)"


@functools.lru_cache(256)
def split(plan: Plan) -> SoftmaxParts | None:
    """None if the plan needs whole rows, or is quicker in them."""
    if plan.has_nonlinear_derivative or plan.is_of_pairs:
        return None
    reading = _LinearSums(plan)
    softmax = reading.softmax()
    return _Rewriting(plan, reading, softmax).parts() if softmax else None


class _LinearSums:
    """Finds the sums that are linear in an exponential.

    Attributes:
        reductions: The terms that reduce or mix the columns.
        late: The terms that depend on those, and so are known only after the loop.
        sums: The reductions that are such sums.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.reductions = [x for x in plan.terms if x.mixes(plan.columns)]
        self.late = graphs.dependents(plan.results, self.reductions, smooth=False)
        self._weighted: dict[Term, _Weighted | None] = {}
        for x in plan.terms:
            self._weighted[x] = self._read(x) if x.is_float and plan.is_large(x) else None
        sums = {x: self._read_sum(x) for x in self.reductions if x.is_sum and x.is_float}
        self.sums = {x: weighted for x, weighted in sums.items() if weighted}

    def softmax(self) -> Softmax | None:
        plan, every = self._plan, {weighted.scores for weighted in self.sums.values()}
        if len(every) != 1:
            return None
        (scores,) = every
        if scores in self.late or not plan.is_large(scores):
            return None
        columns = tuple(axis for axis in scores.axes if axis in plan.columns)
        maxima = [x for x in self.reductions if x not in self.sums]
        if any(x.name != "reduce_max" or x.inputs != (scores,) for x in maxima):
            return None
        if any({*x.over} != {*columns} for x in self.reductions):
            return None
        if any(plan.row in x.over and any(map(plan.is_large, x.inputs)) for x in plan.terms):
            return None
        if not any(isinstance(x, Matmul) for x in self.sums):  # A loss is quicker in whole rows.
            return None
        weights = self._weights(scores)
        in_weights = dict.fromkeys(weighted.in_weights for weighted in self.sums.values())
        sums = tuple(x for x in in_weights if not _is_total(x, weights))
        # The loop subtracts each row's largest score. If the user's code does not, and then masks
        # that score, all that it leaves might underflow here.
        if any(not x.shift and x.in_weights.inputs[0] is not weights for x in self.sums.values()):
            return None
        column = max(columns, key=lambda axis: axis.size)
        softmax = Softmax(plan.operands, scores, weights, sums, plan.row, column, columns)
        # A slice of the rows gives them another axis than the mask has.
        if plan.needed is None or not {*plan.needed.axes} <= {*softmax.row_axes}:
            return softmax
        return dataclasses.replace(softmax, needed=plan.needed)

    def _weights(self, scores: Term) -> Term:
        dtype = jnp.promote_types(scores.dtype, jnp.float32)
        return build.operand(len(self._plan.operands), scores.axes, dtype)

    def _read_sum(self, x: Term) -> _Weighted | None:
        """A sum of a weighted term, or its matmul with something that is known before the loop."""
        for i, summed in enumerate(x.inputs):
            weighted, others = self._weighted[summed], x.inputs[:i] + x.inputs[i + 1 :]
            if weighted and self.late.isdisjoint(others):
                dtype = weighted.in_weights.dtype
                inputs = [weighted.in_weights, *(build.cast(y, dtype) for y in others)]
                return weighted._replace(in_weights=_on_inputs(x, inputs, dtype))
        return None

    def _read(self, x: Term) -> _Weighted | None:
        """A large term as a weighted one, given how its inputs were read."""
        if x.name == "exp":
            scores, shift = self._shifted(x.inputs[0])
            return _Weighted(scores, shift, self._weights(scores))
        if _is_plain_cast(x):
            return self._weighted[x.inputs[0]]
        if len(x.inputs) > 3:  # It chooses among more than two cases.
            return None
        for i in _LINEAR_OPERANDS.get(x.name, ()):
            weighted = self._weighted[x.inputs[i]]
            if weighted:
                return self._modified(x, i, weighted)
        return None

    def _modified(self, x: Term, index: int, weighted: _Weighted) -> _Weighted | None:
        """What a multiplication, a division or a mask makes of its weighted operand."""
        if x.name == "select_n":
            condition, other = x.inputs[0], x.inputs[3 - index]
            if condition in self.late or affine.constant(other) != 0:
                return None
            is_normalised = any(factor in self.late for factor, _ in weighted.factors)
            weighted = weighted._replace(is_zeroed=is_normalised)
            if _hides(weighted.scores, condition, index):  # Those weights are zero already.
                return weighted
        else:
            other = x.inputs[1 - index]
            if not other.has(self._plan.columns):
                power = 1 if x.name == "mul" else -1
                return weighted._replace(factors=(*weighted.factors, (other, power)))
            if other in self.late:
                return None
        dtype = weighted.in_weights.dtype
        inputs = [build.cast(y, dtype) if y.is_float else y for y in x.inputs]
        inputs[index] = weighted.in_weights
        return weighted._replace(in_weights=_on_inputs(x, inputs, dtype))

    def _shifted(self, x: Term) -> tuple[Term, tuple[tuple[Term, int], ...]]:
        """The scores that a term is a shift of, and the signed parts of that shift."""
        parts = []
        while x.name in ("add", "sub"):
            before, part = x.inputs
            if part not in self.late or part.has(self._plan.columns):
                break
            parts.append((part, 1 if x.name == "add" else -1))
            x = before
        return x, tuple(reversed(parts))


class _Rewriting:
    """Writes each small term of a plan in terms of what the loop gives."""

    def __init__(self, plan: Plan, reading: _LinearSums, softmax: Softmax) -> None:
        self._plan, self._softmax = plan, softmax
        self._late, self._sums, self._reductions = reading.late, reading.sums, reading.reductions
        self._operand_count = len(plan.operands) + 1
        self._max = self._stand_in(softmax.row_axes)
        self._smooth_max = self._stand_in(softmax.row_axes)
        self._total = self._stand_in(softmax.row_axes)
        self._means: dict[Term, Mean] = {}
        for x in softmax.sums:
            is_zeroed = any(each.is_zeroed for each in self._sums.values() if each.in_weights is x)
            raw, plain = self._stand_in(x.axes), self._stand_in(x.axes)
            self._means[x] = Mean(raw, plain, 0.0 if is_zeroed else math.nan)
        self._new: dict[Term, Term] = {}
        # Each small term as a monomial, and its exponential as one.
        self._monomials: dict[Term, Monomial] = {}
        self._exponentials: dict[Term, Monomial] = {}

    def parts(self) -> SoftmaxParts:
        for x in self._plan.terms:
            if not self._plan.is_large(x):
                self._monomials[x] = self._monomial(x)
                self._exponentials[x] = self._exponential(x)
                self._new[x] = self._rewritten(x) if x in self._late else x
        results = tuple(self._new[x] for x in self._plan.results)
        statistics = self._max, self._smooth_max, self._total
        return SoftmaxParts(self._softmax, results, *statistics, tuple(self._means.values()))

    def _stand_in(self, axes: Axes) -> Term:
        self._operand_count += 1
        return build.operand(self._operand_count - 1, axes, self._softmax.weights.dtype)

    def _rewritten(self, x: Term) -> Term:
        as_mean = self._as_mean(x)
        if as_mean is not None:
            return as_mean
        if x in self._sums:
            return self._sum(x)
        if x in self._reductions:
            return build.cast(self._smooth_max, x.dtype)
        new = x.but(inputs=[self._new[y] for y in x.inputs])
        if x.name == "stop_gradient":  # The maximum's derivative would take a loop of its own.
            (new,) = graphs.substitute([new], {self._smooth_max: self._max})
        return new

    def _as_mean(self, x: Term) -> Term | None:
        """A term as one mean times factors that are known before the loop, if the rest cancels."""
        powers = self._monomials[x]
        early = {y: n for y, n in powers.items() if isinstance(y, Term) and y not in self._late}
        late = [(factor, power) for factor, power in powers.items() if factor not in early]
        # A higher power might overflow where the user's order of steps does not.
        if len(late) != 1 or any(abs(power) > 1 for power in early.values()):
            return None
        ((mean, power),) = late
        return (
            _product(mean.plain, early.items(), x)
            if isinstance(mean, Mean) and power == 1
            else None
        )

    def _sum(self, x: Term) -> Term:
        """A sum over the columns, as `total * exp(max + shift) * factors * mean`."""
        weighted, gap = self._sums[x], self._max
        for part, sign in weighted.shift:
            step = lax.add if sign > 0 else lax.sub
            gap = build.function(step, gap, build.cast(self._new[part], gap.dtype))
        factors: list[tuple[Term, int]] = [(build.function(lax.exp, gap), 1)]
        factors += [(self._new[factor], power) for factor, power in weighted.factors]
        if weighted.in_weights in self._means:
            factors.append((self._means[weighted.in_weights].raw, 1))
        result = _product(self._total, factors, x)
        return build.function(_zero_if_empty, result, self._total) if weighted.is_zeroed else result

    def _monomial(self, x: Term) -> Monomial:
        """A small term as a product of powers, given those of the terms before it."""
        known = self._monomials
        if x in self._sums:
            weighted = self._sums[x]
            mean = self._means.get(weighted.in_weights)
            own: Monomial = (
                {_SUM_OF_EXPONENTIALS: 1, mean: 1} if mean else {_SUM_OF_EXPONENTIALS: 1}
            )
            factors = [(known[factor], power) for factor, power in weighted.factors]
            shift = [(self._exponentials[part], sign) for part, sign in weighted.shift]
            return _multiplied([(own, 1), *factors, *shift])
        if x not in self._late or not x.is_float or not isinstance(x, Elementwise):
            return {x: 1}
        if _is_plain_cast(x) or (x.name == "abs" and self._is_positive(x.inputs[0])):
            return known[x.inputs[0]]
        if x.name in ("mul", "div"):
            first, second = x.inputs
            return _multiplied([(known[first], 1), (known[second], 1 if x.name == "mul" else -1)])
        if x.name == "integer_pow":
            return _multiplied([(known[x.inputs[0]], x.equation.params["y"])])
        return {x: 1}

    def _exponential(self, x: Term) -> Monomial:
        if x.name in ("add", "sub"):
            first, second = (self._exponentials[y] for y in x.inputs)
            return _multiplied([(first, 1), (second, 1 if x.name == "add" else -1)])
        return self._monomials[x.inputs[0]] if x.name == "log" else {("exp", x): 1}

    def _is_positive(self, x: Term) -> bool:
        """Whether it is a bare sum of exponentials."""
        weighted = self._sums.get(x)
        return (
            weighted is not None and not weighted.factors and weighted.in_weights not in self._means
        )


def _multiplied(parts: Iterable[tuple[Monomial, int]]) -> Monomial:
    """The product of some monomials, each raised to a power, without the factors that cancel."""
    total: collections.Counter[Hashable] = collections.Counter()
    for monomial, exponent in parts:
        total.update({factor: power * exponent for factor, power in monomial.items()})
    return {factor: power for factor, power in total.items() if power}


def _is_plain_cast(x: Term) -> bool:
    """Whether it only changes a float's precision. Rounding to a byte is a function of its own."""
    is_cast = x.name == "convert_element_type"
    return is_cast and x.is_float and x.inputs[0].is_float and x.dtype.itemsize >= 2


def _on_inputs(x: Term, inputs: list[Term], dtype: np.dtype) -> Term:
    """The same operation on other inputs, which may lack some of its axes."""
    axes = [axis for axis in x.axes if any(axis in y.axes for y in inputs)]
    return x.but(inputs=inputs, axes=axes, dtype=dtype)


def _product(x: Term, factors: Iterable[tuple[Term, int]], like: Term) -> Term:
    """`x` times some factors to the power of 1 or -1, with the axes and the dtype of `like`."""
    for factor, power in factors:
        if affine.constant(factor) != 1:
            x = build.function(lax.mul if power > 0 else lax.div, x, build.cast(factor, x.dtype))
    x = build.cast(x, like.dtype)
    return x if x.axes == like.axes else Function((x,), like.axes, x.dtype, jnp.asarray)


def _zero_if_empty(x: Array, total: Array) -> Array:
    return jnp.where(total == 0, 0, x)


def _is_total(x: Term, weights: Term) -> bool:
    return isinstance(x, Reduce) and x.inputs[0] is weights


def _hides(scores: Term, condition: Term, index: int) -> bool:
    """Whether the scores are minus infinity unless the condition chooses operand `index`."""
    if scores.name != "select_n" or len(scores.inputs) != 3 or scores.inputs[0] is not condition:
        return False
    return affine.constant(scores.inputs[3 - index]) == -math.inf
