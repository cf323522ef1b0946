"""Finding the logits that the backward pass can rebuild from half offsets.

A rebuilt logit is close, but not equal. That is enough for a softmax and the smooth functions of
it, and not for anything that compares, ranks or rounds them.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxform import Op
from jaxform._common import primitives
from jaxform._common.products import is_product

from .. import kinds
from ..decide import analysis
from ..decide.decisions import Decisions

_SMOOTH = (
    primitives.TRANSCENDENTAL
    | kinds.MOVES
    | kinds.ADDITIONS
    | kinds.SCALINGS
    | kinds.SUMS
    | primitives.names("abs clamp integer_pow max min select_n square")
)


class _Step(enum.Enum):
    """What a value is, on the way through a softmax."""

    LOGITS = enum.auto()
    SHIFTED = enum.auto()
    EXPONENTIAL = enum.auto()
    LATER = enum.auto()


class _Uses:
    """Follows rebuilt logits to the products that end their influence."""

    def __init__(self) -> None:
        self.axes: set[tuple[int, ...]] = set()
        self.is_softmax, self.is_smooth = False, True

    def follow(self, ops: Sequence[Op], steps: dict[Any, _Step]) -> dict[Any, _Step]:
        for op in ops:
            given = [None if type(v) is Literal else steps.get(v) for v in op.inputs]
            if any(given) and self.is_smooth:
                results = zip(op.outputs, self._through(op, given), strict=False)
                steps.update((v, step) for v, step in results if step)
        return steps

    def _through(self, op: Op, given: list[_Step | None]) -> Sequence[_Step | None]:
        name, first = op.primitive.name, given[0]
        if name in ("jit", "custom_jvp_call"):
            (body,) = op.bodies
            steps = self.follow(
                body.ops, {v: s for v, s in zip(body.inputs, given, strict=True) if s}
            )
            return [None if type(v) is Literal else steps.get(v) for v in body.outputs]
        if first is _Step.LOGITS and name in ("reduce_max", "argmax"):  # The peak is exact.
            self.axes.add(tuple(op.params["axes"]))
            return ()
        if first is _Step.EXPONENTIAL and name == "reduce_sum":
            self.axes.add(tuple(op.params["axes"]))
            self.is_softmax = True
            return ()
        if is_product(op):
            return ()
        is_float = all(jnp.issubdtype(type_.dtype, jnp.floating) for type_ in op.out_types)
        self.is_smooth &= name in _SMOOTH and is_float
        if first is _Step.LOGITS and name == "sub" and self.axes:
            return [_Step.SHIFTED]
        if first is _Step.SHIFTED and name in kinds.EXPONENTIALS:
            return [_Step.EXPONENTIAL]
        return [_Step.LATER] * len(op.outputs)


def find(decided: Decisions, span: range) -> dict[Any, tuple[int, ...]]:
    """The variables in a checkpoint that hold a softmax's half-made logits, each with its axes."""
    found: dict[Any, tuple[int, ...]] = {}
    ops, pending = decided.body.ops, set()  # What has come of half logits so far.
    for i in span:
        op, decision = ops[i], decided.products.get(i)
        mine = [v for v in op.inputs if type(v) is not Literal and v in pending]
        if op.primitive.name == "reduce_max" or decided.contents[i].exponential:
            for v in mine:
                pending.discard(v)
                uses = _Uses()
                uses.follow(ops[span.start : span.stop], {v: _Step.LOGITS})
                if uses.is_softmax and uses.is_smooth and len(uses.axes) == 1:
                    (found[v],) = uses.axes
        elif (decision.reason is None and not decision.is_tangent) if decision else mine:
            pending.update(
                v
                for v in op.outputs
                if decided.is_logit(v)
                and decided.facts[v] & analysis.FRESH
                and v.aval.dtype == jnp.float32
            )
    return found
