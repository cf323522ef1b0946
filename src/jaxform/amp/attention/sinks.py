"""Proving that a result is the softmax's mean times a function of each row's log-sum-exp.

That is what a sink does, however it is written. A kernel gives no row's maximum, so the maximum
may serve only as a shift that cancels. The proof follows what each term does when that shift grows
by c:

    m = max(scores)                         It gains c.
    e = exp(scores - m)                     It is multiplied by exp(-c).
    total = sum(e) + exp(sink - m)          So are both terms, and their sum.
    out = (e @ v) / total                   The factors cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array, lax

from jaxform._fuse.terms import graphs
from jaxform._fuse.terms.model import Function, Matmul, Term
from jaxform._fuse.terms.plans import Plan
from jaxform._fuse.terms.softmax import SoftmaxParts

_COPIES = "convert_element_type", "stop_gradient"
_SCALINGS: dict[Callable[..., Array], str] = {lax.mul: "mul", lax.div: "div"}


class _Response(NamedTuple):
    """When the shift grows by c, a value is multiplied by exp(power * c), or gains slope * c."""

    power: int = 0
    slope: int = 0


_UNCHANGED = _Response()


def needs_only_lse(plan: Plan, parts: SoftmaxParts) -> bool:
    means = {x for mean in parts.means for x in (mean.raw, mean.plain)}
    is_rescaled = len(parts.means) == 1 and all(_is_multiple(x, means) for x in parts.results)
    return is_rescaled and _ignores_shift(plan)


def _is_multiple(x: Term, means: set[Term]) -> bool:
    """Whether it is a mean times some factor.

    Then the log-sum-exp has a cotangent only where the mean has one.
    """
    multiples = set(means)
    for y in graphs.in_order([x]):
        name = _SCALINGS.get(y.fn, "") if isinstance(y, Function) else y.name
        factors = y.inputs if name == "mul" else y.inputs[:1]
        if name in ("convert_element_type", "div", "mul") and not multiples.isdisjoint(factors):
            multiples.add(y)
    return x in multiples


def _ignores_shift(plan: Plan) -> bool:
    """Whether the results stay the same, whatever is subtracted in place of a row's maximum."""
    reductions = [x for x in plan.terms if not set(x.over).isdisjoint(plan.columns)]
    maxima = [x for x in reductions if not x.is_sum]
    sums = [x for x in reductions if x.is_sum]
    after_maxima = graphs.dependents(plan.results, maxima, smooth=False)
    before_sums = after_maxima - graphs.dependents(plan.results, sums, smooth=False)
    # A shift is a value for each row that comes from a maximum, and goes back into the scores.
    shifts = {
        _source(y)
        for x in before_sums
        if plan.is_large(x)
        for y in x.inputs
        if y in before_sums and not plan.is_large(y)
    }
    terms = graphs.in_order(plan.results, stop=lambda x: x in shifts)
    if any(x in maxima and x not in shifts for x in terms):
        return False

    def cancels(shift: Term, *, in_derivative: bool) -> bool:
        responses: dict[Term, _Response | None] = dict.fromkeys(shifts, _UNCHANGED)
        responses[shift] = _Response(slope=1)
        for x in terms:
            if in_derivative and x.name == "stop_gradient" and x not in shifts:
                responses[x] = _UNCHANGED
            elif x not in shifts:
                responses[x] = _response(x, [responses.get(y) for y in x.inputs])
        return all(responses[x] == _UNCHANGED for x in plan.results)

    # A kernel's shift has no derivative. So that of the user's must cancel too, which it does not
    # in `e / stop_gradient(sum(e))`.
    return all(cancels(x, in_derivative=flag) for x in shifts for flag in (False, True))


def _source(x: Term) -> Term:
    return _source(x.inputs[0]) if x.name in _COPIES else x


def _response(x: Term, inputs: Sequence[_Response | None]) -> _Response | None:
    """That of a term, from those of its inputs. None if it changes in some other way."""
    known = [response for response in inputs if response is not None]
    if len(known) < len(inputs):
        return None
    if x.name in _COPIES:
        return known[0]
    powers = [response.power for response in known]
    slopes = [response.slope for response in known]
    if any(powers) and any(slopes):
        return None
    if any(slopes):
        return _of_shifted_inputs(x, slopes)
    if any(powers):
        return _of_scaled_inputs(x, powers)
    return _UNCHANGED


def _of_shifted_inputs(x: Term, slopes: Sequence[int]) -> _Response | None:
    if x.name == "add":
        return _Response(slope=slopes[0] + slopes[1])
    if x.name == "sub":
        return _Response(slope=slopes[0] - slopes[1])
    if x.name == "exp":
        return _Response(power=slopes[0])
    return None


def _of_scaled_inputs(x: Term, powers: Sequence[int]) -> _Response | None:
    if x.name == "mul" or isinstance(x, Matmul):
        return _Response(power=powers[0] + powers[1])
    if x.name == "div":
        return _Response(power=powers[0] - powers[1])
    if x.name in ("abs", "add", "reduce_sum", "sub") and len(set(powers)) == 1:
        return _Response(power=powers[0])
    if x.name == "log":
        return _Response(slope=powers[0])
    return None
