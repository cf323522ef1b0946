"""The transform that splits each matmul of an updated weight, or else keeps it in float32."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
from jax import Array

from jaxform import Body, Box, Op, Transform, materialize, stage
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import unchanged

from ..analysis import summary
from ..analysis.bits import Bits, read, union
from ..analysis.decisions import Decisions
from ..analysis.unused_patterns import matched_matmuls
from ..policy import CastPolicy, Reason, marked_reason, requested
from . import analysis, updated
from .analysis import IS_FOLLOWED, READERS, UPDATES
from .factors import marked
from .updated import Updated

Operand = Array | Box
Results = Operand | Sequence[Operand]


def protect_updates(
    body: Body, args: Sequence[Operand], policy: CastPolicy, paths: Sequence[str]
) -> Body:
    """The same function, with no matmul that would round an updated weight.

    `body` is a whole program, and `paths` names its inputs.
    """
    facts = analysis.of_arguments(body)
    if not analysis.has_update(body, facts, set()):
        return body
    # A predicate or a path may not match the new matmuls, so the written ones are asked.
    matmuls = matched_matmuls(Decisions(body, policy, None, paths)) if policy.patterns else ()
    matched = {op.key: policy.overrule(None, bits) for op, bits in matmuls if bits}
    kept = frozenset(key for key, reason in matched.items() if reason is Reason.KEEP)
    no_demands = (0,) * len(body.outputs)
    transform = _ProtectUpdates(facts, no_demands, frozenset(matched), kept)

    def run(*xs: Operand) -> list[Array]:
        return [materialize(y) for y in transform.evaluate(body, *xs)]

    return stage(run, *args).pruned()


class _ProtectUpdates(Transform):
    """`facts` and `demands` are those at the edges of the operation that holds a body.

    Attributes:
        matched: The keys of the matmuls that `keep` or `force` matches.
        kept: Those that `keep` does.
    """

    traces_floats: ClassVar[bool] = False

    facts: Bits
    demands: Bits
    matched: frozenset[str]
    kept: frozenset[str]
    is_nested: bool = False

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        inputs, outputs = self.facts, self.demands
        if self.is_nested:
            inputs = UPDATES.of_inputs(body, inputs)
            outputs = READERS.of_outputs(body, outputs)
        facts = UPDATES.solve(body, inputs)
        demands = READERS.solve(body, outputs, inputs)
        rules = {}
        for op in body.ops:
            operands, of_results = UPDATES.read(facts, op.inputs), read(demands, op.outputs)
            is_wanted = any(of_results) and bool(union(read(facts, op.outputs)) & IS_FOLLOWED)
            if rule := self._rule(op, operands, of_results, is_wanted):
                rules[op] = rule
        return body.run(*args, rules=rules)

    def _rule(
        self, op: Op, operands: Bits, demands: Bits, is_wanted: bool
    ) -> Callable[..., Results] | None:
        """`is_wanted` says whether its result is part of an updated weight that a matmul reads."""
        reads_update = analysis.reads_update(op, operands, set())
        if is_matmul(op) and reads_update:
            return functools.partial(self._matmul, analysis.updated_sides(op, operands))
        if is_matmul(op) and is_wanted:
            return functools.partial(updated.low_rank, self._request(op))
        if op.kind in primitives.OPEN and (is_wanted or reads_update):
            settled = UPDATES.at_any_step(op, operands)
            wanted = READERS.at_any_step(op, demands, settled)
            inside = dataclasses.replace(self, facts=settled, demands=wanted, is_nested=True)
            return functools.partial(_enter, inside)
        if reads_update:  # The rule of its custom derivative needs the merged weight.
            return self._in_float32
        if op.bodies or op.has_lazy_rules:
            return unchanged
        if is_wanted:
            return updated.add if op.primitive.name in analysis.ADD_OR_SUB else updated.linear
        return None

    def _request(self, op: Op) -> Reason | None:
        """Why the parts of a matmul stay in float32, if that is settled already."""
        if self.kept and op.key in self.kept:
            return Reason.KEEP
        return requested(op.scope) or marked_reason(op.scope)

    def _matmul(self, sides: Sequence[int], op: Op, *args: Operand) -> Results:
        if not summary.is_undecided(op):  # Autocast leaves it alone, as it does a complex one.
            return op(*args)
        # Splitting one of two updated operands would leave the other to be rounded.
        with marked(self._request(op)):
            split = updated.multiply(op, sides[0], args) if len(sides) == 1 else None
        return self._in_float32(op, *args) if split is None else split

    def _in_float32(self, op: Op, *args: Operand) -> Results:
        """Leave it as it is written, and in float32 unless the user has chosen otherwise."""
        is_matched = bool(self.matched) and op.key in self.matched
        if is_matched or self._request(op):
            return unchanged(op, *args)
        with jax.named_scope(Reason.ADAPTER.mark):
            return unchanged(op, *args)


def _enter(transform: Transform, op: Op, *args: Operand) -> Results:
    """Run a transform inside `op`, whose body may take only a slice or a shard of a weight."""
    operands, body = list(args), op.bodies[-1]
    for var, i in zip(body.inputs, body.operands, strict=True):
        if i is None:
            continue
        weight = args[i]
        if isinstance(weight, Updated) and var.aval != op.in_types[i]:
            operands[i] = weight.stackable() if op.kind == "loop" else weight.value
    return op.using(transform)(*operands)
