"""For reports: the matmuls that decide when a `while` loop stops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxform import Body, Op
from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import names
from jaxform.graph import Graph, Value

from ..analysis import summary
from ..analysis.bits import Bits, Demands, read, union

# The demands of a test with no limit on the steps, and of one with a limit.
UNBOUNDED, BOUNDED = 1, 2
_CASTS = names("broadcast_in_dim convert_element_type copy pvary")
# For each comparison, the side of a counter that makes it false in the end, and true in the end.
_ENDS_FALSE, _ENDS_TRUE = {"lt": 0, "le": 0, "gt": 1, "ge": 1}, {"lt": 1, "le": 1, "gt": 0, "ge": 0}


class _Tests(Demands):
    def enter(self, op: Op, body: Body, results: Bits) -> Bits:
        if body.role != "test":
            return super().enter(op, body, results)
        is_bounded = op.kind == "loop" and _has_limit(*op.bodies)
        return (BOUNDED if is_bounded else UNBOUNDED,) * len(body.outputs)

    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        op, demand = body.ops[index], union(results)
        if self.bodies(op):
            return ()
        # A choice, such as a token, does not converge, so rounding does not delay it.
        if op.primitive.name in families.RANKINGS:
            demand &= ~BOUNDED
        return [demand] * len(op.inputs)


def tested(program: Body) -> Iterator[tuple[Op, bool]]:
    """The matmuls in a loop that its test depends on, each with whether the steps have a limit."""
    return _tested(_Tests(), program, (0,) * len(program.outputs))


def _tested(analysis: _Tests, body: Body, outputs: Bits) -> Iterator[tuple[Op, bool]]:
    table = analysis.solve(body, outputs)
    for op, inner_summary in zip(body.ops, summary.of_ops(body), strict=False):
        demands = read(table, op.outputs)
        if is_matmul(op) and any(demands) and "loop" in op.inside_kinds:
            yield op, not union(demands) & UNBOUNDED
        if inner_summary.matmuls:
            for inner in analysis.inside(op, demands):
                yield from _tested(analysis, inner.body, inner.outputs)


def _has_limit(test: Body, step: Body) -> bool:
    """Whether the test must fail once a counter passes a number that the loop does not change."""
    inner, outer = Graph(step), Graph(test)
    pairs = [(i, inner.outputs[k]) for k, i in enumerate(step.carries) if i is not None]
    counters = {step.operands[i] for i, output in pairs if _increments(output, inner.inputs[i])}
    changing = {step.operands[i] for i, output in pairs if output is not inner.inputs[i]}
    operands = dict(zip(outer.inputs, test.operands, strict=True))

    def is_fixed(value: Value) -> bool:
        node = value.producer
        return all(map(is_fixed, node.inputs)) if node else operands.get(value, -1) not in changing

    def ends(value: Value, outcome: bool) -> bool:
        if (node := _uncast(value).producer) is None:
            return False
        name, inputs = node.op.primitive.name, node.inputs
        if name == "not":
            return ends(inputs[0], not outcome)
        if name == ("or" if outcome else "and"):
            return any(ends(x, outcome) for x in inputs)
        if name == ("eq" if outcome else "ne"):
            sides: Sequence[int] = 0, 1
        else:
            sides = [x[name] for x in [_ENDS_TRUE if outcome else _ENDS_FALSE] if name in x]
        return any(
            operands.get(_uncast(inputs[i]), -1) in counters and is_fixed(inputs[1 - i])
            for i in sides
        )

    return ends(outer.outputs[0], False)


def _uncast(value: Value) -> Value:
    while value.producer and value.producer.op.primitive.name in _CASTS:
        value = value.producer.inputs[0]
    return value


def _increments(output: Value, carry: Value) -> bool:
    node = _uncast(output).producer
    if node is None or node.op.primitive.name != "add":
        return False
    steps = [x.constant for x in map(_uncast, node.inputs) if x is not carry]
    is_integer = jnp.issubdtype(carry.type.dtype, jnp.integer)
    return is_integer and len(steps) == 1 and steps[0] is not None and bool(np.all(steps[0] > 0))
