"""Recording why matmuls stay in float32, before fusion hides them from the analysis.

A region's matmuls, and the steps between them, become one operation. So the program is analysed as
it was written, and each reason is left in a named scope, where fusion and the later passes find it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
from jax import Array

from jaxform import Body, Box, Op, Transform, stage
from jaxform._common.functions import unchanged
from jaxform._fuse.transform import is_tiled

from ..policy import FOUND_BY_ANALYSIS, CastPolicy, Reason
from .decisions import Context, Decisions


def with_reasons(
    program: Body, policy: CastPolicy, paths: Sequence[str], args: Sequence[Array | Box]
) -> Body:
    """The program with a tag on each matmul that the analysis keeps in float32."""
    if _first_reason(Decisions(program, policy, None, paths), set()) is None:
        return program
    return stage(functools.partial(_Tag(policy, tuple(paths)).evaluate, program), *args)


def _own_reason(decisions: Decisions, index: int) -> Reason | None:
    decision = decisions.matmuls.get(index)
    return decision.reason if decision and decision.reason in FOUND_BY_ANALYSIS else None


def _first_reason(decisions: Decisions, seen: set[tuple[object, Context]]) -> Reason | None:
    """The first reason in a body, at any depth. `seen` has the bodies known to have none."""
    key = decisions.body.jaxpr, decisions.context
    if key in seen:
        return None
    seen.add(key)
    for index in range(len(decisions.body.ops)):
        reason = _own_reason(decisions, index) or _reason_inside(decisions, index, seen)
        if reason:
            return reason
    return None


def _reason_inside(
    decisions: Decisions, index: int, seen: set[tuple[object, Context]]
) -> Reason | None:
    if not decisions.summaries[index].has_undecided_matmul or index in decisions.matmuls:
        return None
    for inner in decisions.inside(decisions.body.ops[index]):
        reason = _first_reason(inner, seen)
        if reason:
            return reason
    return None


class _Tag(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: CastPolicy
    paths: tuple[str, ...]
    context: Context | None = None

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        decisions = Decisions(body, self.policy, self.context, self.paths)
        rules: dict[Op, Callable[..., Array | Sequence[Array]]] = {}
        for index, op in enumerate(body.ops):
            inside = _reason_inside(decisions, index, set())
            reason = _own_reason(decisions, index)
            # What `jaxform.fuse` has tiled already is decided about as a whole.
            if reason is None and is_tiled(op):
                reason = inside
            if reason:
                rules[op] = functools.partial(_tagged, reason)
            elif inside:
                nested = dataclasses.replace(self, paths=(), context=decisions.context_of(op))
                rules[op] = functools.partial(_enter, nested)
            elif op.bodies or op.has_lazy_rules:
                rules[op] = unchanged
        return body.run(*args, rules=rules)


def _tagged(reason: Reason, op: Op, *args: Array) -> Array | Sequence[Array]:
    with jax.named_scope(reason.tag):
        return unchanged(op, *args)


def _enter(transform: Transform, op: Op, *args: Array) -> Array | Sequence[Array]:
    return op.using(transform)(*args)
