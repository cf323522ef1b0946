"""Applying the policy to each product of a body, given the body's place in the program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._common.products import contracted_size, is_inner, is_product, size

from .. import contents
from ..kernels import eight
from ..kernels.spelling import Spelling
from ..policy import REQUESTS, Half, Policy, Reason, has_precision, is_router, requested
from . import activations, eights
from .analysis import ANALYSIS
from .dataflow import Bits, read, union
from .demands import DIFFERENCED, EXACT, EXPONENT, LOGIT, PHASE, WHOLE
from .facts import FACTORED, PATTERNS_SHIFT, TANGENT, TRIANGULAR, VARIES
from .uses import Uses

_TOTAL = 1024


@dataclasses.dataclass(frozen=True)
class Place:
    """All that the rest of the program means to the bodies of one operation."""

    facts: Bits
    demands: Bits
    # Why the products here stay in float32, if they all do.
    reason: Reason | None = None
    # Whether checkpoints may be put here, and whether one of autocast's is already around it.
    may_checkpoint: bool = True
    checkpointed: bool = False
    # Whether it is a `jit`, whose results may stay wider than their types say.
    is_call: bool = False
    # Whether it has products and a custom derivative, whose rules may be changed in other ways.
    has_rules: bool = False


class Decision(NamedTuple):
    """How one product runs. Without a `reason` to stay in float32, its operands have `dtype`."""

    dtype: np.dtype
    reason: Reason | None
    is_logit: bool
    is_tangent: bool
    # Whether its result is stored in `dtype`.
    is_narrow: bool
    # Whether its author wrote it in `dtype`. Then only a request changes it.
    is_written: bool
    # If it runs in FP8, how. Or else why not, though that was asked for.
    fp8: eight.Form | None = None
    stays_half: Half | None = None


class Decisions:
    """The analysis of one body.

    For the function that autocast was given, `place` is None and `paths` names the inputs.
    """

    def __init__(
        self, body: Body, policy: Policy, place: Place | None, paths: Sequence[str] = ()
    ) -> None:
        if place is None:
            inputs = tuple(VARIES | m << PATTERNS_SHIFT for m in map(policy.matching_path, paths))
            outputs = (LOGIT,) * len(body.outputs)
        else:
            inputs = ANALYSIS.input_facts(body, place.facts)
            outputs = ANALYSIS.output_demands(body, place.demands)
        self.body, self.policy, self.place = body, policy, place or Place((), ())
        self.contents = contents.of_ops(body)
        self.facts = ANALYSIS.facts(body, inputs)
        self.demands = ANALYSIS.demands(body, inputs, outputs)

    @functools.cached_property
    def products(self) -> dict[int, Decision]:
        """The decision for each of the body's own products, by its index."""
        ops = enumerate(self.body.ops)
        return {
            i: self._narrowed(op, self._decide(op)) for i, op in ops if contents.is_undecided(op)
        }

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.body)

    @functools.cached_property
    def activations(self) -> set[int]:
        """The indices of the other operations whose results are stored in half."""
        rounding = [i for i, d in self.products.items() if d.reason is None and not d.is_written]
        return activations.find(self.body, rounding, self.facts, self.demands)

    @functools.cached_property
    def narrow(self) -> set[Var]:
        """The variables that are stored in half."""
        products = (i for i, decision in self.products.items() if decision.is_narrow)
        return {self.body.ops[i].outputs[0] for i in (*products, *self.activations)}

    def facts_of(self, atoms: Sequence[Var | Literal]) -> Bits:
        return ANALYSIS.facts_of(self.facts, atoms)

    def rounds(self, index: int, var: Var) -> bool:
        """Whether an operation reads a variable only as a factor that autocast rounds."""
        decision = self.products.get(index)
        if decision is None or decision.reason is not None or decision.is_written:
            return False
        op = self.body.ops[index]
        return all(v is not var for v in op.inputs[contents.factors(op) :])

    def is_logit(self, var: Var) -> bool:
        return bool(self.demands.get(var, 0) & LOGIT)

    def matches(self, op: Op) -> int:
        """The patterns that match a product. A fused operation has passed the test of its `Op`."""
        by_path = union(self.facts_of(op.inputs[: contents.factors(op)])) >> PATTERNS_SHIFT
        return by_path | self.policy.matching_op(op) if is_product(op) else by_path

    def place_of(self, op: Op, *, checkpointed: bool = False) -> Place:
        facts = ANALYSIS.through(op, self.facts_of(op.inputs))[0]
        demands = ANALYSIS.back_through(op, facts, read(self.demands, op.outputs))[1]
        # JAX differentiates these bodies itself, and they have no checkpoint policy of their own.
        is_plain = op.kind in ("branch", "call", "loop", "shard") and op.bodies[0].trips is not None
        may_checkpoint = self.place.may_checkpoint and not checkpointed and is_plain
        reason, is_call = self._inherited(op), op.kind == "call"
        is_custom = op.kind in ("custom_jvp", "custom_vjp")
        has_rules = is_custom and contents.of_body(op.bodies[0]).products > 0
        return Place(facts, demands, reason, may_checkpoint, checkpointed, is_call, has_rules)

    def inside(self, op: Op) -> Iterator[Decisions]:
        """Those for each body of an operation."""
        place = self.place_of(op)
        return (Decisions(body, self.policy, place) for body in contents.code_of(op))

    def _inherited(self, op: Op) -> Reason | None:
        if reason := requested(op.local_scope):
            return reason
        if op.kind == "solver":
            return Reason.SOLVER
        return Reason.KERNEL if op.kind == "kernel" else self.place.reason

    def _narrowed(self, op: Op, half: Decision) -> Decision:
        if not (self.policy.fp8 and is_product(op)) or half.reason or half.is_tangent:
            return half
        facts, is_forced = self.facts_of(op.inputs), bool(self.matches(op))
        if why := eights.objection(
            op, facts, self.uses, is_logit=half.is_logit, is_forced=is_forced
        ):
            return half._replace(stays_half=why)
        side, is_unsure = eights.activation(op, facts, self.uses)
        dtype = eight.HALF if half.is_narrow else np.float32
        return half._replace(fp8=eight.Form(Spelling.of(op), side, dtype, is_unsure=is_unsure))

    def _decide(self, op: Op) -> Decision:
        facts, demand = union(self.facts_of(op.inputs)), union(read(self.demands, op.outputs))
        reason, is_written = self._inherited(op), contents.is_half(op)
        if is_written:
            reason = reason if reason in REQUESTS else None
        else:
            reason = reason or _reason(op, self.facts_of(op.inputs), demand)
        reason = self.policy.overrule(reason, self.matches(op))
        # A solver may transpose its operator, as JAX does the tangents of a derivative rule.
        is_tangent = self.place.reason is Reason.SOLVER or bool(facts & TANGENT)
        is_logit, dtype = bool(demand & LOGIT), op.in_types[0].dtype
        if is_written:
            is_narrow = reason is None and op.out_types[0].dtype == dtype
            return Decision(dtype, reason, is_logit, is_tangent, is_narrow, is_written)
        # Rounding a result that is so small beside its operands would save nothing.
        is_total = _TOTAL * size(op.out_types[0]) <= min(map(size, op.in_types[:2]))
        is_narrow = reason is None and not (is_logit or is_tangent or is_total)
        return Decision(self.policy.dtype, reason, is_logit, is_tangent, is_narrow, is_written)


def _reason(op: Op, operands: Bits, demand: int) -> Reason | None:
    """Why a product of float32 numbers should stay so, judging by itself and by its dataflow."""
    if is_product(op):
        terms = contracted_size(op)
        if has_precision(op):
            return Reason.PRECISION
        if isinstance(terms, int) and terms <= 1:
            return Reason.OUTER
        if is_inner(op):
            return Reason.INNER
        if is_router(op):
            return Reason.ROUTER
        if demand & EXPONENT and (demand & DIFFERENCED or _sums_by_matrix(op, operands)):
            return Reason.RUNNING_SUM
    if demand & (EXACT | WHOLE):
        return Reason.EXACT
    if demand & PHASE:
        return Reason.PHASE
    return Reason.FACTOR if union(operands) & FACTORED else None


def _sums_by_matrix(op: Op, operands: Bits) -> bool:
    """Whether an operand is square, and is a constant or is triangular."""
    terms = contracted_size(op)
    return any(
        type_.shape.count(terms) > 1 and (bits & TRIANGULAR or not bits & VARIES)
        for type_, bits in zip(op.in_types, operands, strict=True)
    )
