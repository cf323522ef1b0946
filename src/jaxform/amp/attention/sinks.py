"""Proving that a result is the softmax's mean times a function of each row's log-sum-exp.

That is what a sink does, however it is written. A kernel gives no row's maximum, so the maximum
may serve only as a shift that cancels.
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


def needs_only_lse(plan: Plan, parts: SoftmaxParts) -> bool:
    means = {x for mean in parts.means for x in (mean.raw, mean.plain)}
    is_rescaled = len(parts.means) == 1 and all(_is_multiple(x, means) for x in parts.results)
    return is_rescaled and _ignores_shift(plan)


def _is_multiple(x: Term, means: set[Term]) -> bool:
    """Then the log-sum-exp has a cotangent only where the mean has one."""
    multiples = set(means)
    for y in graphs.in_order([x]):
        name = _SCALINGS.get(y.fn, "") if isinstance(y, Function) else y.name
        factors = y.inputs if name == "mul" else y.inputs[:1]
        if name in ("convert_element_type", "div", "mul") and not multiples.isdisjoint(factors):
            multiples.add(y)
    return x in multiples


def _ignores_shift(plan: Plan) -> bool:
    reductions = [x for x in plan.terms if not set(x.over).isdisjoint(plan.columns)]
    after = lambda sources: graphs.dependents(plan.results, sources, smooth=False)
    maxima = after(x for x in reductions if not x.is_sum)
    early = maxima - after(x for x in reductions if x.is_sum)
    shifts = {
        _source(y)
        for x in early
        if plan.is_large(x)
        for y in x.inputs
        if y in early and not plan.is_large(y)
    }
    others = graphs.in_order(plan.results, stop=shifts.__contains__)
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
    if x.name in ("div", "mul") or isinstance(x, Matmul):
        return _Response(power=powers[0] + sign * powers[1])
    if x.name in ("abs", "add", "reduce_sum", "sub") and len(set(powers)) == 1:
        return inputs[0]
    return _Response(slope=powers[0]) if x.name == "log" else None
