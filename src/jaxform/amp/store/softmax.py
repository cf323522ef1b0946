"""Finding the logits that the backward pass can rebuild from half offsets.

A rebuilt logit is close to the real one only near its row's peak. That is enough for the softmax,
and for smooth functions of it. Anything else that needs the logits gets them in float32.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxform import Op
from jaxform._common import primitives
from jaxform._common.products import is_product

from .. import kinds
from ..decide.decisions import Decisions
from ..decide.facts import FRESH
from . import storage

# The derivatives of these need no value of a float operand.
_LINEAR = kinds.MOVES | kinds.ADDITIONS | kinds.SUMS | {"select_n"}
_SMOOTH = primitives.TRANSCENDENTAL | kinds.SCALINGS | primitives.names("integer_pow square")


class _Step(enum.IntEnum):
    """What a value is, on the way through a softmax. The later ones are rebuilt less well."""

    EXPONENTIAL = enum.auto()
    PROBABILITY = enum.auto()  # Its error is tiny beside 1.
    SHIFTED = enum.auto()
    LOGARITHM = enum.auto()  # Its error is small beside its distance from the peak.
    LOGITS = enum.auto()
    RAW = enum.auto()  # Its error may be larger than it is.


class _Uses:
    """Follows rebuilt logits to the products and stored sums that end their influence."""

    def __init__(self) -> None:
        self.axes: set[tuple[int, ...]] = set()
        self.is_softmax, self.is_smooth = False, True

    def follow(self, ops: Sequence[Op], steps: dict[Var, _Step]) -> dict[Var, _Step]:
        for op in ops:
            given = [None if type(v) is Literal else steps.get(v) for v in op.inputs]
            if any(given) and self.is_smooth:
                results = zip(op.outputs, self._through(op, given), strict=False)
                steps.update((v, step) for v, step in results if step)
        return steps

    def _through(self, op: Op, given: list[_Step | None]) -> Sequence[_Step | None]:
        name, first = op.primitive.name, given[0]
        if op.kind in ("call", "custom_jvp"):
            (body,) = op.bodies
            inputs = {v: s for v, s in zip(body.inputs, given, strict=True) if s}
            steps = self.follow(body.ops, inputs)
            return [None if type(v) is Literal else steps.get(v) for v in body.outputs]
        if first is _Step.LOGITS and name in ("reduce_max", "argmax"):  # The peak is exact.
            self.axes.add(tuple(op.params["axes"]))
            return ()
        if first is _Step.EXPONENTIAL and name == "reduce_sum":
            self.axes.add(tuple(op.params["axes"]))
            self.is_softmax = True
            return ()
        if first is _Step.LOGITS and name == "sub" and self.axes and not given[1]:
            return [_Step.SHIFTED]
        if first is _Step.SHIFTED and name in kinds.EXPONENTIALS:
            return [_Step.EXPONENTIAL]
        if name == "reduce_sum" and storage.is_long_sum(op.in_types[0], op.params["axes"]):
            return ()
        step = _after(op, max(filter(None, given)))
        self.is_smooth &= step is not None
        return () if is_product(op) else [step] * len(op.outputs)


def _after(op: Op, worst: _Step) -> _Step | None:
    """What an operation's results are, or None if rebuilt operands would spoil its derivative."""
    name = op.primitive.name
    if not all(jnp.issubdtype(type_.dtype, jnp.floating) for type_ in op.out_types):
        return None
    is_scaled = name in kinds.SCALINGS and type(op.inputs[1]) is Literal
    if worst >= _Step.LOGITS:
        return _Step.RAW if name in _LINEAR or is_scaled else None
    is_linear = name in _LINEAR or name == "mul" or is_scaled or is_product(op)
    if worst >= _Step.SHIFTED:
        return _Step.LOGARITHM if is_linear else None
    if name in ("log", "log2"):
        return _Step.LOGARITHM
    return _Step.PROBABILITY if is_linear or name in _SMOOTH else None


def find(decided: Decisions, span: range) -> dict[Var, tuple[int, ...]]:
    """The variables in a checkpoint that hold a softmax's half-made logits, each with its axes."""
    found: dict[Var, tuple[int, ...]] = {}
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
                if decided.is_logit(v) and decided.facts[v] & FRESH and v.aval.dtype == jnp.float32
            )
    return found
