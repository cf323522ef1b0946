"""Finding the logits that the backward pass can rebuild from each row's maximum and half offsets.

A rebuilt logit is close to the real one only near its row's maximum. That is enough for a softmax,
and for smooth functions of it. If anything else reads the logits, they are kept in float32.

To tell, each value that depends on the logits is given a stage:

    z = x @ w               LOGITS
    s = z - z.max(-1)       SHIFTED
    e = exp(s)              EXPONENTIAL
    p = e / e.sum(-1)       PROBABILITY
    log(p)                  LOGARITHM
    z * 2                   RAW
    tanh(z)                 Its derivative would be wrong, so z is kept in float32.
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
        self.is_softmax = False
        self.is_smooth = True

    def follow(self, ops: Sequence[Op], stages: dict[Var, _Stage]) -> None:
        """Add to `stages` the results of these operations that depend on the logits."""
        for op in ops:
            operands = _read(stages, op.inputs)
            if any(operands) and self.is_smooth:
                results = zip(op.outputs, self._through(op, operands), strict=False)
                stages.update((v, stage) for v, stage in results if stage)

    def _through(self, op: Op, operands: list[_Stage | None]) -> Sequence[_Stage | None]:
        name, first = op.primitive.name, operands[0]
        if op.kind in ("call", "custom_jvp"):
            (body,) = op.bodies
            stages = {v: stage for v, stage in zip(body.inputs, operands, strict=True) if stage}
            self.follow(body.ops, stages)
            return _read(stages, body.outputs)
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
        stage = _after(op, worst=max(filter(None, operands)))
        if stage is None:
            self.is_smooth = False
        return () if is_matmul(op) else [stage] * len(op.outputs)


def _read(stages: dict[Var, _Stage], atoms: Sequence[Var | Literal]) -> list[_Stage | None]:
    return [None if type(v) is Literal else stages.get(v) for v in atoms]


def _after(op: Op, worst: _Stage) -> _Stage | None:
    """What an operation's results are, or None if rebuilt operands would spoil its derivative."""
    name = op.primitive.name
    if not all(jnp.issubdtype(type_.dtype, jnp.floating) for type_ in op.out_types):
        return None
    scales = op.inputs if name == "mul" else op.inputs[1:]
    is_scaled = name in families.SCALINGS and any(type(v) is Literal for v in scales)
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
    ops = decisions.body.ops
    logits: dict[Var, tuple[int, ...]] = {}
    # The logits from half matmuls that have not reached a softmax yet.
    candidates: set[Var] = set()
    for i in span:
        op = ops[i]
        read_candidates = [v for v in op.inputs if type(v) is not Literal and v in candidates]
        if op.primitive.name == "reduce_max" or decisions.summaries[i].has_exponential:
            for var in read_candidates:
                candidates.discard(var)
                axes = _softmax_axes(ops[span.start : span.stop], var)
                if axes is not None:
                    logits[var] = axes
            continue
        decision = decisions.matmuls.get(i)
        if decision:
            is_from_half = decision.reason is None and not decision.is_tangent
        else:
            is_from_half = bool(read_candidates)
        if is_from_half:
            candidates.update(v for v in op.outputs if _is_candidate(decisions, v))
    return logits


def _is_candidate(decisions: Decisions, var: Var) -> bool:
    return (
        decisions.is_logit(var)
        and bool(decisions.facts[var] & LINEAR_SINCE_MATMUL)
        and var.aval.dtype == jnp.float32
    )


def _softmax_axes(ops: Sequence[Op], logits: Var) -> tuple[int, ...] | None:
    """The axes of the softmax that reads the logits, or None if rebuilding them is not safe."""
    readers = _LogitReaders()
    readers.follow(ops, {logits: _Stage.LOGITS})
    if not (readers.is_softmax and readers.is_smooth and len(readers.axes) == 1):
        return None
    (axes,) = readers.axes
    return axes
