"""For reports: where each product's operands come from, and whether a loop's test reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from jaxform import Body, Op
from jaxform._common.products import is_product

from . import contents
from .decide.analysis import ANALYSIS
from .decide.dataflow import Bits, Dataflow, read
from .decide.facts import DERIVED, PATTERNS_SHIFT, VARIES


def suppliers(
    body: Body,
    is_wanted: Callable[[Op], bool] = is_product,
    bodies: Callable[[Op], Sequence[Body]] = lambda op: op.bodies,
    facts: Bits | None = None,
) -> Iterator[list[int]]:
    """For each wanted operation at any depth, the arguments that supply its operands.

    The likeliest weight is first: it is no activation, and few arguments have gone into it.
    """
    if facts is None:
        facts = tuple(VARIES | 1 << (PATTERNS_SHIFT + i) for i in range(len(body.inputs)))
    table = ANALYSIS.facts(body, facts)
    for op in body.ops:
        given = ANALYSIS.facts_of(table, op.inputs)
        if is_wanted(op):
            ranked = sorted(given, key=lambda b: (b & DERIVED, (b >> PATTERNS_SHIFT).bit_count()))
            each = (bits >> PATTERNS_SHIFT for bits in ranked)
            yield [i for bits in each for i in range(bits.bit_length()) if bits >> i & 1]
        for inner in bodies(op):
            inputs = ANALYSIS.input_facts(inner, ANALYSIS.through(op, given)[0])
            yield from suppliers(inner, is_wanted, bodies, inputs)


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
