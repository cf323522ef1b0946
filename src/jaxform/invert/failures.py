"""Saying why an argument could not be recovered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxform import Op
from jaxform._analysis import primitives
from jaxform._common.trees import PyTree

from . import rules
from .cells import Cell, is_whole, mask
from .propagation import Constraint, Variable


def explain(f: Callable[..., PyTree], node: Variable, path: str, type_: ShapedArray) -> str:
    missing = int((~mask(node.cell, type_.shape)).sum())
    what = path if missing == type_.size else f"{missing} of the {type_.size} elements of {path}"
    start = f"Cannot invert {getattr(f, '__name__', type(f).__name__)}: {what} stayed unknown."
    if (culprit := _culprit(node)) is None:
        return f"{start} No result depends on it."
    op, unknown = culprit
    why = f"{unknown} of its operands are unknown" if unknown > 1 else "it cannot be undone"
    types = ", ".join(type_.str_short(short_dtypes=True) for type_ in op.in_types)
    hint = " A mask must be a constant, and not a traced value." * (
        unknown == 1 and op.primitive.name in ("select_n", "mul")
    )
    return (
        f"{start} It is blocked by {op.primitive.name}({types}), as {why}\n  at {op.source}\n"
        f"If that part has an inverse, give it with jaxform.invert.custom_inverse.{hint}"
    )


def _culprit(node: Variable) -> tuple[Op, int] | None:
    """The operation that blocks `node`, inside a loop or a branch too, and its unknown operands."""
    step = _blocker(node)
    if step is None or step.op is None:
        return None
    op, known = step.op, [is_whole(n.cell) for n in step.operands]
    culprit: list[Any] = []

    def look_inside() -> None:
        blank = lambda v: Cell(jnp.zeros(v.aval.shape, v.aval.dtype))
        for body in op.bodies:
            pairs = zip(body.inputs, body.operands, strict=True)
            inputs = [blank(v) if i is not None and known[i] else None for v, i in pairs]
            nodes = rules.solve(body, inputs, [*map(blank, body.outputs)], ildj=False).inputs
            culprit.extend(_culprit(n) for n in nodes if not is_whole(n.cell))

    if op.kind in ("loop", "branch") and op.bodies[0].trips is not None:
        jax.eval_shape(look_inside)
    return next(filter(None, culprit), (op, known.count(False)))


def _blocker(start: Variable) -> Constraint | None:
    """The first operation after `start` whose results are all known, or else the last with any."""
    frontier, seen, partial = [start], {start}, None
    for node in frontier:
        for step in node.steps:
            if node not in step.operands or (step.is_entered and not step.is_taken):
                continue
            is_done = step.results and all(is_whole(n.cell) for n in step.results)
            # A slice that is known has given all that it holds.
            if step.op and is_done and step.op.primitive.name not in primitives.REARRANGEMENTS:
                return step
            if step.op and any(n.cell for n in step.results):
                partial = step
            frontier += [n for n in step.results if n not in seen and not is_whole(n.cell)]
            seen.update(step.results)
    return partial
