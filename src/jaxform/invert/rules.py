"""Inversion, as a rule for `propagate`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxform import Body, Op
from jaxform._analysis import primitives
from jaxform._common import promotion

from . import cells, control, elementwise, linear, marked, rearranging
from .cells import Cell, is_whole
from .propagation import Propagation, propagate


@promotion.standard()
def solve(
    body: Body, inputs: Sequence[Cell | None], outputs: Sequence[Cell | None], *, ildj: bool
) -> Propagation:
    rule = functools.partial(_rule, ildj)
    return propagate(body, inputs, outputs, rule=rule, join=cells.join, constant=cells.constant)


def _solve_cells(
    ildj: bool, body: Body, inputs: Sequence[Cell | None], outputs: Sequence[Cell | None]
) -> Any:
    return [[node.cell for node in nodes] for nodes in solve(body, inputs, outputs, ildj=ildj)]


def _identity(op: Op, operands: list[Cell | None], results: list[Cell | None], ildj: bool) -> Any:
    return [*results, *operands[len(results) :]], operands[: len(results)]


def _elementwise(
    op: Op, operands: list[Cell | None], results: list[Cell | None], ildj: bool
) -> Any:
    (result,) = results
    learnt = elementwise.backward(op, operands, result, ildj) if result else [None] * len(operands)
    made = None if op.bodies else elementwise.forward(op, operands, result)
    return (learnt, [made]) if made or any(learnt) else None


def _solving(rule: Any) -> Any:
    return lambda op, *rest: rule(functools.partial(_solve_cells, rest[-1]), op, *rest)


RULES = {
    **dict.fromkeys(primitives.ELEMENTWISE, _elementwise),
    **dict.fromkeys(primitives.IDENTITIES - {"pvary"}, _identity),
    **dict.fromkeys(primitives.REARRANGEMENTS | {"select_n"}, rearranging.rule),
    **dict.fromkeys(("scatter-add", "scatter-mul", "scatter-sub"), linear.accumulate),
    lax.cond_p.name: _solving(control.cond),
    "cumsum": linear.cumsum,
    "custom_inverse": marked.rule,
    "custom_linear_solve": _solving(control.linear_solve),
    "dot_general": linear.dot_general,
    lax.scan_p.name: _solving(control.scan),
    "triangular_solve": linear.triangular_solve,
}


def _rule(ildj: bool, op: Op, operands: list[Any], results: list[Cell | None]) -> Any:
    if all(map(is_whole, operands)):
        if all(map(is_whole, results)):
            return operands, results
        is_constant = all(cell.is_constant for cell in operands) and _can_run_now(op)
        with jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext():
            values = op.run(*(cell.value for cell in operands))
        return operands, [cells.constant(x) if is_constant else Cell(x) for x in values]
    if op.name and elementwise.formulas_for(op):
        return _elementwise(op, operands, results, ildj)
    rule = RULES.get(op.primitive.name)
    return None if rule is None else rule(op, operands, results, ildj)


def _can_run_now(op: Op) -> bool:
    """Masks and permutations are made with these. Heavier work stays in the program."""
    if op.kind in ("call", "custom_jvp"):
        return all(map(_can_run_now, op.bodies[0].ops))
    light = primitives.ELEMENTWISE | primitives.REARRANGEMENTS | primitives.IDENTITIES
    return not op.effects and (op.primitive.name in light or op.primitive.name in ("iota", "sort"))
