"""Finding the logits that the backward pass can rebuild from each row's maximum and half offsets.

A rebuilt logit is close to the real one only near its row's maximum. That is enough for a softmax,
and for smooth functions of it. If anything else reads the logits, they are kept in float32.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxform import Op
from jaxform._analysis import families, linearity, primitives
from jaxform._analysis.matmuls import is_matmul

from ..analysis.decisions import Decisions
from ..analysis.origins import LINEAR_SINCE_MATMUL
from . import storage

_SMOOTH = primitives.TRANSCENDENTAL | families.SCALINGS | primitives.names("integer_pow square")


class _Stage(enum.IntEnum):
    """What a value is, on the way through a softmax. The later ones are rebuilt less well."""

    EXPONENTIAL = enum.auto()
    PROBABILITY = enum.auto()  # Its error is tiny beside 1.
    SHIFTED = enum.auto()
    LOGARITHM = enum.auto()  # Its error is small beside its distance from the peak.
    LOGITS = enum.auto()
    RAW = enum.auto()  # Its error may be larger than it is.


class _LogitReaders:
    """Follows rebuilt logits to the matmuls and stored sums that end their influence."""

    def __init__(self) -> None:
        self.axes: set[tuple[int, ...]] = set()
        self.is_softmax, self.is_smooth = False, True

    def follow(self, ops: Sequence[Op], steps: dict[Var, _Stage]) -> dict[Var, _Stage]:
        for op in ops:
            operands = [None if type(v) is Literal else steps.get(v) for v in op.inputs]
            if any(operands) and self.is_smooth:
                results = zip(op.outputs, self._through(op, operands), strict=False)
                steps.update((v, step) for v, step in results if step)
        return steps

    def _through(self, op: Op, operands: list[_Stage | None]) -> Sequence[_Stage | None]:
        name, first = op.primitive.name, operands[0]
        if op.kind in ("call", "custom_jvp"):
            (body,) = op.bodies
            inputs = {v: s for v, s in zip(body.inputs, operands, strict=True) if s}
            steps = self.follow(body.ops, inputs)
            return [None if type(v) is Literal else steps.get(v) for v in body.outputs]
        if first is _Stage.LOGITS and name in ("reduce_max", "argmax"):  # The peak is exact.
            self.axes.add(tuple(op.params["axes"]))
            return ()
        if first is _Stage.EXPONENTIAL and name == "reduce_sum":
            self.axes.add(tuple(op.params["axes"]))
            self.is_softmax = True
            return ()
        if first is _Stage.LOGITS and name == "sub" and self.axes and not operands[1]:
            return [_Stage.SHIFTED]
        if first is _Stage.SHIFTED and name in families.EXPONENTIALS:
            return [_Stage.EXPONENTIAL]
        if name == "reduce_sum" and storage.is_long_sum(op.in_types[0], op.params["axes"]):
            return ()
        step = _after(op, max(filter(None, operands)))
        self.is_smooth &= step is not None
        return () if is_matmul(op) else [step] * len(op.outputs)


def _after(op: Op, worst: _Stage) -> _Stage | None:
    """What an operation's results are, or None if rebuilt operands would spoil its derivative."""
    name = op.primitive.name
    if not all(jnp.issubdtype(type_.dtype, jnp.floating) for type_ in op.out_types):
        return None
    is_scaled = name in families.SCALINGS and type(op.inputs[1]) is Literal
    is_additive = name in linearity.ADDITIVE  # Then its derivative needs no float operand.
    if worst >= _Stage.LOGITS:
        return _Stage.RAW if is_additive or is_scaled else None
    is_linear = is_additive or name == "mul" or is_scaled or is_matmul(op)
    if worst >= _Stage.SHIFTED:
        return _Stage.LOGARITHM if is_linear else None
    if name in ("log", "log2"):
        return _Stage.LOGARITHM
    return _Stage.PROBABILITY if is_linear or name in _SMOOTH else None


def find(decisions: Decisions, span: range) -> dict[Var, tuple[int, ...]]:
    """The logits in a checkpoint that may be stored so, each with the axes of its softmax."""
    logits: dict[Var, tuple[int, ...]] = {}
    ops, pending = decisions.body.ops, set()  # What has come of half logits so far.
    for i in span:
        op, decision = ops[i], decisions.matmuls.get(i)
        mine = [v for v in op.inputs if type(v) is not Literal and v in pending]
        if op.primitive.name == "reduce_max" or decisions.summaries[i].has_exponential:
            for v in mine:
                pending.discard(v)
                uses = _LogitReaders()
                uses.follow(ops[span.start : span.stop], {v: _Stage.LOGITS})
                if uses.is_softmax and uses.is_smooth and len(uses.axes) == 1:
                    (logits[v],) = uses.axes
        elif (decision.reason is None and not decision.is_tangent) if decision else mine:
            pending.update(
                v
                for v in op.outputs
                if decisions.is_logit(v)
                and decisions.facts[v] & LINEAR_SINCE_MATMUL
                and v.aval.dtype == jnp.float32
            )
    return logits
