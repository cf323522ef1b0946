"""Which rule claims an operation, and whether any rule can apply inside it."""

from __future__ import annotations

from collections.abc import Iterable

from ..model.program import Body, Op


def _is_first_order(op: Op) -> bool:
    construct = op._construct
    return construct is None or construct.is_first_order(op)


def rule_for(op: Op) -> str | None:
    """The name of the method that is the most specific rule for `op`."""
    rules = op._frame.transform._rules
    if op._construct is not None and (rules.by_name or op._frame.claimed):
        name = op.name
        if name is not None and name == op._frame.claimed:
            return None
        if name in rules.by_name:
            return rules.by_name[name]
    method = rules.by_primitive.get(op._eqn.primitive)
    if method is None and rules.fallback is not None and _is_first_order(op):
        return rules.fallback
    return method


def enters(op: Op) -> bool:
    """Whether the transform may change what is inside `op`. If not, it is left as it is."""
    rules = op._frame.transform._rules
    if op._construct is None or rules.is_empty:
        return "subfuns" in op._eqn.params  # Only its construct can bind untraced code.
    if _is_first_order(op):
        return any(inner.primitive in rules.by_primitive for inner in op.bodies[0].ops)
    return rules.evaluates or op._construct.lazy or any(map(reaches, op.bodies))


def reaches(body: Body) -> bool:
    """Whether the transform may change a body."""
    rules = body._frame.transform._rules
    if rules.evaluates or body._frame.claimed:
        return True
    cached = rules.reached.get(body.jaxpr)
    if cached is None:
        cached = any(rule_for(op) is not None or enters(op) for op in body.ops)
        rules.reached[body.jaxpr] = cached
    return cached


def matched_names(ops: Iterable[Op]) -> frozenset[str]:
    """The names of `named` rules that match any of `ops`, or anything inside them."""
    matched: set[str] = set()
    for op in ops:
        if op._construct is None:
            continue
        rules = op._frame.transform._rules
        if op.name is not None and op.name in rules.by_name:
            matched.add(op.name)
        for body in op.bodies:
            if body.jaxpr not in rules.matched:
                rules.matched[body.jaxpr] = matched_names(body.ops)
            matched |= rules.matched[body.jaxpr]
    return frozenset(matched)
