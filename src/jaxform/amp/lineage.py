"""For `explain`: where each product's operands come from, and whether a loop's test reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jaxform import Body, Op
from jaxform._common.products import is_product

from . import contents
from .decide.analysis import ANALYSIS
from .decide.dataflow import Bits, Dataflow, read, union
from .decide.facts import PATTERNS_SHIFT, VARIES


def suppliers(body: Body, facts: Bits | None = None) -> Iterator[int]:
    """For each product at any depth, a bit for each argument that supplies an operand."""
    if facts is None:
        facts = tuple(VARIES | 1 << (PATTERNS_SHIFT + i) for i in range(len(body.inputs)))
    table = ANALYSIS.facts(body, facts)
    for op in body.ops:
        given = ANALYSIS.facts_of(table, op.inputs)
        if is_product(op):
            yield union(given[:2]) >> PATTERNS_SHIFT
        for inner in op.bodies:
            yield from suppliers(inner, ANALYSIS.input_facts(inner, ANALYSIS.through(op, given)[0]))


class _Tests(Dataflow):
    """Its one demand is that of a `while` loop's test."""

    def forward(self, op: Op, operands: Bits) -> Sequence[int]:
        return [0] * len(op.outputs)

    def backward(self, body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
        return () if contents.code_of(body.ops[index]) else [demand] * len(facts)

    def unknown_fact(self, body: Body, operands: Bits) -> int:
        return 0

    def unknown_demand(self, body: Body) -> int:
        return int(body.role == "test")


_TESTS = _Tests()


def tested(body: Body, outputs: Bits | None = None) -> Iterator[Op]:
    """The products in a `while` loop that a stopping test depends on."""
    table = _TESTS.demands(body, (0,) * len(body.inputs), outputs or (0,) * len(body.outputs))
    for op, held in zip(body.ops, contents.of_ops(body), strict=False):
        demands = read(table, op.outputs)
        if is_product(op) and any(demands) and "loop" in op.inside_kinds:
            yield op
        for inner in contents.code_of(op) if held.products else ():
            settled = _TESTS.back_through(op, (0,) * len(op.inputs), demands)[1]
            yield from tested(inner, _TESTS.output_demands(inner, settled))
