"""Proving that a result is the softmax's mean times a function of each row's log-sum-exp.

That is what a sink does, however it is written. A kernel gives no row's maximum, so the maximum
may serve only as a shift that cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from jaxform._tiling import terms
from jaxform._tiling.plans import Plan
from jaxform._tiling.softmax import SoftmaxParts
from jaxform._tiling.terms import Kind, Term

_COPIES = "convert_element_type", "stop_gradient"


class _Response(NamedTuple):
    """When the shift grows by c, a value is multiplied by exp(power * c), or gains slope * c."""

    power: int = 0
    slope: int = 0


def needs_only_lse(plan: Plan, parts: SoftmaxParts) -> bool:
    means = {x for mean in parts.means for x in (mean.raw, mean.plain)}
    is_rescaled = len(parts.means) == 1 and all(_is_multiple(x, means) for x in parts.results)
    return is_rescaled and _ignores_shift(plan)


def _is_multiple(x: Term, means: set[Term]) -> bool:
    """Then the log-sum-exp has a cotangent only where the mean has one."""
    is_matmul = x.name in ("mul", "div") or x.detail in (lax.mul, lax.div)
    factors = x.inputs if x.name == "mul" or x.detail is lax.mul else x.inputs[:1]
    is_linear = is_matmul or x.name == "convert_element_type"
    return x in means or (is_linear and any(_is_multiple(y, means) for y in factors))


def _ignores_shift(plan: Plan) -> bool:
    reductions = [x for x in plan.terms if not set(x.over).isdisjoint(plan.columns)]
    after = lambda sources: terms.dependents(plan.results, sources, smooth=False)
    maxima = after(x for x in reductions if not x.is_sum)
    early = maxima - after(x for x in reductions if x.is_sum)
    shifts = {
        _source(y)
        for x in early
        if plan.is_large(x)
        for y in x.inputs
        if y in early and not plan.is_large(y)
    }
    others = terms.in_order(plan.results, stop=shifts.__contains__)
    if any(x in reductions and not x.is_sum and x not in shifts for x in others):
        return False

    def cancels(shift: Term) -> bool:
        responses: dict[Term, _Response | None] = {x: _Response(slope=x is shift) for x in shifts}
        for x in others:
            responses.setdefault(x, _response(x, [responses.get(y) for y in x.inputs]))
        return all(responses[x] == _Response() for x in plan.results)

    return all(map(cancels, shifts))


def _source(x: Term) -> Term:
    return _source(x.inputs[0]) if x.name in _COPIES else x


def _response(x: Term, inputs: Sequence[_Response | None]) -> _Response | None:
    """None if it changes in some other way."""
    if any(response is None for response in inputs):
        return None
    powers, slopes = ([response[i] for response in inputs if response] for i in (0, 1))
    sign = -1 if x.name in ("div", "sub") else 1
    if not any(powers + slopes) or x.name in _COPIES:
        return inputs[0] if x.name in _COPIES else _Response()
    if not any(powers):
        if x.name in ("add", "sub"):
            return _Response(slope=slopes[0] + sign * slopes[1])
        return _Response(power=slopes[0]) if x.name == "exp" else None
    if any(slopes):
        return None
    if x.name in ("div", "mul") or x.kind is Kind.MATMUL:
        return _Response(power=powers[0] + sign * powers[1])
    if x.name in ("abs", "add", "reduce_sum", "sub") and len(set(powers)) == 1:
        return inputs[0]
    return _Response(slope=powers[0]) if x.name == "log" else None
