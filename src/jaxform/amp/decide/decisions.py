"""Applying the policy to each product of a body, given the body's place in the program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxform import Body, Op
from jaxform._common.functions import warn
from jaxform._common.products import contracted_size, is_product

from .. import contents, kinds
from ..contents import code_of
from ..policy import Policy, Reason, has_precision, is_full_precision, unmarked
from . import analysis
from .analysis import ANALYSIS
from .dataflow import Bits, read, union
from .uses import Uses

_LISTED = 30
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


class Decision(NamedTuple):
    """How one product runs. Without a `reason` to stay in float32, its operands have `dtype`."""

    dtype: np.dtype
    reason: Reason | None
    is_logit: bool
    is_tangent: bool
    # Its result is so small beside its operands that rounding it would save nothing.
    is_total: bool

    @property
    def is_narrow(self) -> bool:
        """Whether its result is stored in half."""
        return self.reason is None and not (self.is_logit or self.is_tangent or self.is_total)


class Decisions:
    """The analysis of one body.

    For the function that autocast was given, `place` is None and `paths` names the inputs.
    """

    def __init__(
        self, body: Body, policy: Policy, place: Place | None, paths: Sequence[str] = ()
    ) -> None:
        if place is None:
            matches = map(policy.matching_path, paths)
            inputs = tuple(analysis.VARIES | m << analysis.PATTERNS_SHIFT for m in matches)
            outputs = (analysis.LOGIT,) * len(body.outputs)
        else:
            inputs = ANALYSIS.input_facts(body, place.facts)
            outputs = ANALYSIS.output_demands(body, place.demands)
        self.body, self.policy, self.place = body, policy, place or Place((), ())
        self.contents = contents.of_ops(body)
        self.facts = ANALYSIS.facts(body, inputs)
        self._demands = ANALYSIS.demands(body, inputs, outputs)

    @functools.cached_property
    def products(self) -> dict[int, Decision]:
        """The decision for each of the body's own products, by its index."""
        ops = enumerate(self.body.ops)
        return {i: self._decide(op) for i, op in ops if contents.is_undecided(op)}

    @functools.cached_property
    def narrow(self) -> set[object]:
        """The variables that are stored in half."""
        products = (i for i, decision in self.products.items() if decision.is_narrow)
        return {self.body.ops[i].outputs[0] for i in (*products, *self.activations)}

    @functools.cached_property
    def uses(self) -> Uses:
        return Uses(self.body)

    @functools.cached_property
    def activations(self) -> set[int]:
        """The pools and ReLUs that make a convolutional net's residual stream, by their indices.

        A half convolution reads each one, and the skip connection gets the same half copy.
        """
        ops = self.body.ops
        convolutions = (i for i in self.products if ops[i].primitive.name == "conv_general_dilated")
        read_in_half = {ops[i].inputs[0] for i in convolutions if self.products[i].reason is None}
        return {
            i
            for i, op in enumerate(ops if read_in_half else ())
            if len(op.outputs) == 1
            and op.outputs[0] in read_in_half
            and op.out_types[0].dtype == "float32"
            and not self._demands.get(op.outputs[0], 0) & (analysis.LOGIT | analysis.EXACT)
            and self.facts[op.outputs[0]] & (analysis.DERIVED | analysis.TANGENT)
            == analysis.DERIVED
            and (op.primitive.name in kinds.POOLS or self._ends_a_block(op))
        }

    def _ends_a_block(self, op: Op) -> bool:
        """Whether it is `relu(x + f(x))`. Rounding would lose the small steps of `x + h * f(x)`."""
        total = self.uses.maker(op.inputs[0]) if contents.is_relu(op) else None
        if total is None or total.primitive.name != "add":
            return False
        terms = [self.uses.maker(v) for v in total.inputs]
        is_step = any(
            term
            and term.primitive.name in kinds.SCALINGS
            and any(t.size == 1 for t in term.in_types)
            for term in terms
        )
        facts, (left, right) = read(self.facts, total.inputs), total.in_types
        return (
            not is_step and left.shape == right.shape and all(f & analysis.DERIVED for f in facts)
        )

    def rounds(self, index: int, var: object) -> bool:
        """Whether an operation reads a variable only as a half factor."""
        decision = self.products.get(index)
        if decision is None or decision.reason is not None:
            return False
        op = self.body.ops[index]
        return all(v is not var for v in op.inputs[contents.factors(op) :])

    def is_logit(self, var: object) -> bool:
        return bool(self._demands.get(var, 0) & analysis.LOGIT)

    def matches(self, op: Op) -> int:
        """The patterns that match a product. A fused operation has passed the test of its `Op`."""
        facts = union(read(self.facts, op.inputs[: contents.factors(op)]))
        by_path = facts >> analysis.PATTERNS_SHIFT
        return by_path | self.policy.matching_op(op) if is_product(op) else by_path

    def _inherited(self, op: Op) -> Reason | None:
        if is_full_precision(op.local_scope):
            return Reason.FULL_PRECISION
        if op.primitive.name in kinds.SOLVERS:
            return Reason.SOLVER
        return Reason.KERNEL if op.primitive.name in kinds.KERNELS else self.place.reason

    def _decide(self, op: Op) -> Decision:
        demand, is_fused = union(read(self._demands, op.outputs)), not is_product(op)
        reason, terms = self._inherited(op), None if is_fused else contracted_size(op)
        if reason is None and not is_fused and has_precision(op):
            reason = Reason.PRECISION
        elif reason is None and isinstance(terms, int) and terms <= 1:
            reason = Reason.OUTER
        elif reason is None and demand & analysis.EXACT:
            reason = Reason.EXACT
        # A solver may transpose its operator, as JAX does the tangents of a derivative rule.
        is_tangent = self.place.reason is Reason.SOLVER or bool(
            union(read(self.facts, op.inputs)) & analysis.TANGENT
        )
        reason = self.policy.overrule(reason, self.matches(op))
        is_total = _TOTAL * analysis.size(op.out_types[0]) <= min(
            map(analysis.size, op.in_types[:2])
        )
        is_logit = bool(demand & analysis.LOGIT)
        return Decision(self.policy.dtype, reason, is_logit, is_tangent, is_total)

    def place_of(self, op: Op, *, checkpointed: bool = False) -> Place:
        facts = ANALYSIS.through(op, read(self.facts, op.inputs))[0]
        demands = ANALYSIS.back_through(op, facts, read(self._demands, op.outputs))[1]
        may_checkpoint = (
            self.place.may_checkpoint
            and not checkpointed
            and op.primitive.name in kinds.DIFFERENTIATED_THROUGH
        )
        return Place(facts, demands, self._inherited(op), may_checkpoint, checkpointed)

    def all_products(self) -> Iterator[tuple[Op, int]]:
        """Each product here or further in, with the patterns that match it."""
        for op, held in zip(self.body.ops, self.contents, strict=False):
            if is_product(op):
                yield op, self.matches(op)
            elif held.products:
                place = self.place_of(op)
                for body in code_of(op):
                    yield from Decisions(body, self.policy, place).all_products()

    def warn_of_idle_patterns(self) -> None:
        patterns = self.policy.patterns
        idle = (1 << len(patterns)) - 1
        scopes: dict[str, None] = {}
        for op, matched in self.all_products() if idle else ():
            idle &= ~matched
            if not idle:
                return
            scopes[unmarked(op.scope)] = None
        pairs = zip(self.body.paths, self.body.inputs, strict=True)
        paths = sorted(pairs, key=lambda pair: len(getattr(pair[1].aval, "shape", ())) < 2)
        for i, pattern in enumerate(patterns):
            if idle >> i & 1:
                warn(
                    f"autocast's {'keep' if i < len(self.policy.keep) else 'force'} pattern "
                    f"{pattern!r} matches no matmul or convolution.\n"
                    f"Their scopes: {_listing([*filter(None, scopes)])}\n"
                    f"The paths of the arguments: {_listing([path for path, _ in paths])}"
                )


def _listing(names: list[str]) -> str:
    more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return (", ".join(names[:_LISTED]) or "none") + more
