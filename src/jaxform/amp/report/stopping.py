"""Finding the matmuls that decide when a `while` loop stops, so that `explain` can warn of them.

An iteration that converges in float32 may never reach its tolerance in half precision:

    while norm(a @ x - b) > 1e-6:                   The loop may never end.
    while (norm(a @ x - b) > 1e-6) & (i < 100):     It ends, but may take all 100 steps.

A backward analysis starts at each loop's test, and marks all that the test depends on. The mark
says whether the loop has a limit on its steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxform import Body, Op
from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import names
from jaxform.graph import Graph, Value

from ..analysis import summary
from ..analysis.bits import Bits, Demands, read, union

UNBOUNDED = 1  # The test of a loop with no limit on its steps depends on the value.
BOUNDED = 2  # The test of a loop with such a limit does.

_CASTS = names("broadcast_in_dim convert_element_type copy pvary")
# The sides of a comparison on which a rising counter sooner or later makes it true, or false.
# For example, `i < n` becomes false, and there the counter is on side 0.
_BECOMES_TRUE = {"lt": [1], "le": [1], "gt": [0], "ge": [0], "eq": [0, 1]}
_BECOMES_FALSE = {"lt": [0], "le": [0], "gt": [1], "ge": [1], "ne": [0, 1]}


class DecidingMatmul(NamedTuple):
    """A matmul in a loop, which a loop's test depends on."""

    op: Op
    has_step_limit: bool


def deciding_matmuls(program: Body) -> Iterator[DecidingMatmul]:
    """Those of a whole program, at any depth."""
    no_demands = (0,) * len(program.outputs)
    return _deciding_matmuls(_ReadByTests(), program, no_demands)


def _deciding_matmuls(
    analysis: _ReadByTests, body: Body, outputs: Bits
) -> Iterator[DecidingMatmul]:
    table = analysis.solve(body, outputs)
    for op, contents in zip(body.ops, summary.of_ops(body), strict=False):
        demands = read(table, op.outputs)
        if is_matmul(op) and any(demands) and "loop" in op.inside_kinds:
            yield DecidingMatmul(op, has_step_limit=not union(demands) & UNBOUNDED)
        if contents.matmuls:
            for inner in analysis.inside(op, demands):
                yield from _deciding_matmuls(analysis, inner.body, inner.outputs)


class _ReadByTests(Demands):
    """Marks each value that a loop's test depends on as `BOUNDED` or `UNBOUNDED`."""

    def enter(self, op: Op, body: Body, results: Bits) -> Bits:
        if body.role != "test":
            return super().enter(op, body, results)
        is_bounded = op.kind == "loop" and _WhileLoop(*op.bodies).has_step_limit()
        demand = BOUNDED if is_bounded else UNBOUNDED
        return (demand,) * len(body.outputs)

    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        op, demand = body.ops[index], union(results)
        if self.bodies(op):
            return ()
        # A choice, such as a token, does not converge, so rounding does not delay it.
        if op.primitive.name in families.RANKINGS:
            demand &= ~BOUNDED
        return [demand] * len(op.inputs)


class _WhileLoop:
    """Reads a loop's test, knowing which of the loop's operands change and which count upwards."""

    def __init__(self, test: Body, step: Body) -> None:
        self._test = Graph(test)
        # The test and the step have different inputs, so both go by the loop's operand indices.
        self._operand_index = dict(zip(self._test.inputs, test.operands, strict=True))
        self._changing: set[int | None] = set()
        self._counters: set[int | None] = set()

        graph = Graph(step)
        for after, carry in zip(graph.outputs, step.carries, strict=True):
            if carry is None:
                continue
            before = graph.inputs[carry]
            if after is not before:
                self._changing.add(step.operands[carry])
            if _is_incremented(before, after):
                self._counters.add(step.operands[carry])

    def has_step_limit(self) -> bool:
        """Whether the test must fail once a counter passes a number that does not change."""
        return self._must_become(self._test.outputs[0], outcome=False)

    def _must_become(self, condition: Value, outcome: bool) -> bool:
        """Whether a rising counter gives a condition this outcome, whatever else happens."""
        node = _uncast(condition).producer
        if node is None:
            return False
        name, inputs = node.op.primitive.name, node.inputs
        if name == "not":
            return self._must_become(inputs[0], not outcome)
        # One true operand settles an `or`, and one false operand settles an `and`.
        if (name == "or" and outcome) or (name == "and" and not outcome):
            return any(self._must_become(x, outcome) for x in inputs)
        counter_sides = _BECOMES_TRUE if outcome else _BECOMES_FALSE
        return any(
            self._is_counter(inputs[side]) and self._is_fixed(inputs[1 - side])
            for side in counter_sides.get(name, ())
        )

    def _is_counter(self, value: Value) -> bool:
        value = _uncast(value)
        return value in self._operand_index and self._operand_index[value] in self._counters

    def _is_fixed(self, value: Value) -> bool:
        """Whether it is the same at every step."""
        if value.producer:
            return all(map(self._is_fixed, value.producer.inputs))
        is_constant = value not in self._operand_index
        return is_constant or self._operand_index[value] not in self._changing


def _uncast(value: Value) -> Value:
    while value.producer and value.producer.op.primitive.name in _CASTS:
        value = value.producer.inputs[0]
    return value


def _is_incremented(before: Value, after: Value) -> bool:
    """Whether `after` is the integer `before` plus a positive constant."""
    node = _uncast(after).producer
    if node is None or node.op.primitive.name != "add":
        return False
    others = [x for x in map(_uncast, node.inputs) if x is not before]
    if len(others) != 1 or not jnp.issubdtype(before.type.dtype, jnp.integer):
        return False
    increment = others[0].constant
    return increment is not None and bool(np.all(increment > 0))
