"""Choosing the precision of each matmul in a body, from the analysis and the user's policy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis.matmuls import is_matmul, size

from ..matmul import fp8
from ..matmul.einsum import EinsumSpec
from ..policy import (
    REQUESTS,
    CastPolicy,
    Half,
    Reason,
    marked_reason,
    requested,
)
from . import activations, fp8_choice, reasons, summary
from .bits import Bits, read, union
from .needs import LOGIT
from .origins import PATTERNS_SHIFT, TANGENT, VARIES
from .precision import NEEDS, ORIGINS
from .uses import Uses

# A result this many times smaller than both operands is a total. Rounding it would save nothing.
_TOTAL_RATIO = 1024


@dataclasses.dataclass(frozen=True)
class Context:
    """What the surrounding program tells the analysis of the bodies of one operation."""

    facts: Bits
    demands: Bits
    # Why the matmuls here stay in float32, if they all do.
    reason: Reason | None = None
    # Whether checkpoints may be put here, and whether one of autocast's is already around it.
    may_checkpoint: bool = True
    checkpointed: bool = False
    # Whether it is a `jit`, whose results may be held in float32 though their types are half.
    is_call: bool = False
    # Whether it has matmuls and a custom derivative, whose rules may be changed in other ways.
    is_custom_rule: bool = False


class Decision(NamedTuple):
    """How one matmul runs. Without a `reason` to stay in float32, its operands have `dtype`."""

    dtype: np.dtype
    reason: Reason | None
    is_logit: bool
    is_tangent: bool
    # Whether its result is stored in `dtype`.
    is_stored_in_half: bool
    # Whether its author wrote it in `dtype`. Then only a request changes it.
    is_written_in_half: bool
    # If it runs in FP8, how. Or else why not, though that was asked for.
    fp8: fp8.Fp8Matmul | None = None
    why_not_fp8: Half | None = None


class Decisions:
    """The results of the analysis for one body.

    For the function that autocast was given, `context` is None and `paths` names the inputs.
    """

    def __init__(
        self, body: Body, policy: CastPolicy, context: Context | None, paths: Sequence[str] = ()
    ) -> None:
        if context is None:
            matches = map(policy.matching_path, paths)
            inputs = tuple(VARIES | (patterns << PATTERNS_SHIFT) for patterns in matches)
            outputs = (LOGIT,) * len(body.outputs)
        else:
            inputs = ORIGINS.of_inputs(body, context.facts)
            outputs = NEEDS.of_outputs(body, context.demands)
        self.body = body
        self.policy = policy
        self.context = context or Context((), ())
        self.summaries = summary.of_ops(body)
        self.facts = ORIGINS.solve(body, inputs)
        self.demands = NEEDS.solve(body, outputs, inputs)

    @functools.cached_property
    def matmuls(self) -> dict[int, Decision]:
        """The decision for each of the body's own matmuls, by its index."""
        return {
            i: self._with_fp8(op, self._decide(op))
            for i, op in enumerate(self.body.ops)
            if summary.is_undecided(op)
        }

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.body)

    @functools.cached_property
    def activations(self) -> set[int]:
        """The indices of the other operations whose results are stored in half."""
        rounding = [
            i for i, d in self.matmuls.items() if d.reason is None and not d.is_written_in_half
        ]
        return activations.find(self.body, rounding, self.facts, self.demands)

    @functools.cached_property
    def in_half(self) -> set[Var]:
        """The variables that are stored in half."""
        matmuls = (i for i, decision in self.matmuls.items() if decision.is_stored_in_half)
        return {self.body.ops[i].outputs[0] for i in (*matmuls, *self.activations)}

    def facts_of(self, atoms: Sequence[Var | Literal]) -> Bits:
        return ORIGINS.read(self.facts, atoms)

    def rounds(self, index: int, var: Var) -> bool:
        """Whether an operation reads a variable only as a factor that autocast rounds."""
        decision = self.matmuls.get(index)
        if decision is None or decision.reason is not None or decision.is_written_in_half:
            return False
        op = self.body.ops[index]
        return all(v is not var for v in op.inputs[summary.factors(op) :])

    def is_logit(self, var: Var) -> bool:
        return bool(self.demands.get(var, 0) & LOGIT)

    def matches(self, op: Op) -> int:
        """The bit mask of the `keep` and `force` patterns that match a matmul.

        A fused operation is matched only by its operands' paths. Its scope was tested when it was
        fused.
        """
        # Experts' weights may be rounded inside their operation, and then are no factors.
        operands = op.inputs if summary.is_mixture(op) else op.inputs[: summary.factors(op)]
        by_path = union(self.facts_of(operands)) >> PATTERNS_SHIFT
        by_op = self.policy.matching_op(op) if is_matmul(op) else 0
        return by_path | by_op

    def context_of(self, op: Op, *, checkpointed: bool = False) -> Context:
        facts = ORIGINS.at_any_step(op, self.facts_of(op.inputs))
        demands = NEEDS.at_any_step(op, read(self.demands, op.outputs), facts)
        # JAX differentiates these bodies itself, and they have no checkpoint policy of their own.
        is_plain = op.kind in ("branch", "call", "loop", "shard") and op.bodies[0].trips is not None
        is_custom = op.kind in ("custom_jvp", "custom_vjp")
        return Context(
            facts,
            demands,
            reason=self._inherited(op),
            may_checkpoint=self.context.may_checkpoint and not checkpointed and is_plain,
            checkpointed=checkpointed,
            is_call=op.kind == "call",
            is_custom_rule=is_custom and summary.of_body(op.bodies[0]).matmuls > 0,
        )

    def inside(self, op: Op) -> Iterator[Decisions]:
        """The decisions for each body of an operation."""
        context = self.context_of(op)
        return (Decisions(body, self.policy, context) for body in summary.code_of(op))

    def _inherited(self, op: Op) -> Reason | None:
        """The reason for float32 that comes from a scope or a construct around the matmuls."""
        if reason := requested(op.local_scope) or marked_reason(op.local_scope):
            return reason
        if op.kind == "solver":
            return Reason.SOLVER
        if op.kind == "kernel":
            return Reason.KERNEL
        return self.context.reason

    def _with_fp8(self, op: Op, half: Decision) -> Decision:
        """A decision for bfloat16, changed to FP8 if that was asked for and would pay."""
        if not (self.policy.fp8 and is_matmul(op)) or half.reason or half.is_tangent:
            return half
        facts = self.facts_of(op.inputs)
        objection = fp8_choice.objection(
            op, facts, self.uses, is_logit=half.is_logit, is_forced=bool(self.matches(op))
        )
        if objection:
            return half._replace(why_not_fp8=objection)
        side, is_unsure = fp8_choice.activation(op, facts, self.uses)
        dtype = fp8.HALF if half.is_stored_in_half else np.float32
        return half._replace(fp8=fp8.Fp8Matmul(EinsumSpec.of(op), side, dtype, is_unsure=is_unsure))

    def _decide(self, op: Op) -> Decision:
        facts = self.facts_of(op.inputs)
        demand = union(read(self.demands, op.outputs))
        is_written_in_half = summary.is_half(op)
        reason = self._inherited(op)
        if not is_written_in_half:
            reason = reason or reasons.of(op, facts, demand)
        elif reason not in REQUESTS:
            reason = None
        reason = self.policy.overrule(reason, self.matches(op))

        # A solver may transpose its operator, as JAX does the tangents of a derivative rule.
        is_tangent = self.context.reason is Reason.SOLVER or bool(union(facts) & TANGENT)
        is_logit = bool(demand & LOGIT)
        if is_written_in_half:
            dtype = op.in_types[0].dtype
            may_round_result = op.out_types[0].dtype == dtype
        else:
            dtype = self.policy.dtype
            is_total = _TOTAL_RATIO * size(op.out_types[0]) <= min(map(size, op.in_types[:2]))
            may_round_result = not (is_logit or is_tangent or is_total)
        is_stored_in_half = reason is None and may_round_result
        return Decision(dtype, reason, is_logit, is_tangent, is_stored_in_half, is_written_in_half)
