"""Finding the low-rank matmuls that are added to a weight, which a matmul then reads."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxform import Body, Op
from jaxform._analysis import primitives
from jaxform._analysis.dimensions import free_lengths
from jaxform._analysis.matmuls import contracted_size, is_matmul

from ..analysis import summary
from ..analysis.dataflow import Bits, Dataflow, union

ACTIVATION = 1  # A matmul's result has gone into it.
LOW_RANK = 2  # It is a low-rank matmul, moved and scaled at most.
UPDATED = 4  # It is a weight plus some of those, moved and scaled at most.
ZERO = 8  # With no other fact, it is the constant 0.
MULTIPLIED = 1  # The only demand: a matmul reads it as part of an updated weight.

MOVES = primitives.names(
    "all_gather broadcast_in_dim convert_element_type copy dynamic_slice name neg pvary reduce_sum "
    "reshape reshard rev sharding_constraint slice split squeeze stop_gradient transpose unstack"
)
# These are linear in all their float operands together.
JOINS = primitives.names("concatenate dynamic_update_slice pad scatter scatter-add select_n stack")
SCALINGS, SUMS = primitives.names("div mul"), primitives.names("add sub")
# A factor may be an activation only at a rank this much below the sides. A layer's width is not.
_VERY_LOW = 8


class _Updates(Dataflow):
    def literal_fact(self, atom: Literal) -> int:
        return ZERO * (not atom.aval.shape and bool(atom.val == 0))

    def unknown_fact(self, body: Body, operands: Bits) -> int:
        return 0

    def unknown_demand(self, body: Body) -> int:
        return 0

    def forward(self, op: Op, operands: Bits) -> Sequence[int]:
        if is_matmul(op):
            return [ACTIVATION | LOW_RANK * _is_low_rank(op, operands)]
        facts, name = union(operands), op.primitive.name
        kind = ZERO * (name in MOVES and operands[0] == ZERO)
        if facts & (LOW_RANK | UPDATED):
            rule = _of_sum if name in SUMS else _of_join if name in JOINS else _of_linear
            kind = rule(op, operands)
        return [facts & ACTIVATION | kind] * len(op.outputs)

    def backward(self, body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
        op = body.ops[index]
        if is_matmul(op):
            return [MULTIPLIED * bool(bits & UPDATED) for bits in facts]
        is_passed = demand and not summary.code_of(op)
        return [demand * bool(bits & (LOW_RANK | UPDATED)) for bits in facts] if is_passed else ()


ANALYSIS = _Updates()


def _is_low_rank(op: Op, operands: Bits) -> bool:
    if op.primitive.name != "dot_general" or not jnp.issubdtype(
        op.out_types[0].dtype, jnp.floating
    ):
        return False
    rank, sides = contracted_size(op), [math.prod(free_lengths(op, side)) for side in (0, 1)]
    if not all(isinstance(n, int) for n in (rank, *sides)):
        return False
    return rank * _VERY_LOW <= min(sides) if union(operands) & ACTIVATION else rank < min(sides)


def _of_sum(op: Op, operands: Bits) -> int:
    # A weight, unlike a bias, has two axes. A batch of updates may share one, or the reverse.
    terms = [pair for pair in zip(op.in_types, operands, strict=True) if pair[1] != ZERO]
    are_matrices = all(
        sum(n != 1 for n in type_.shape) > 1 or (bits and type_.shape == op.out_types[0].shape)
        for type_, bits in terms
    )
    if not are_matrices or op.out_types[0].dtype != jnp.float32 or ACTIVATION in operands:
        return 0
    return LOW_RANK if all(bits & LOW_RANK for _, bits in terms) else UPDATED


def _of_join(op: Op, operands: Bits) -> int:
    """Writing a bare low-rank matmul over part of an array fills a cache, and updates no weight."""
    pairs = zip(op.in_types, operands, strict=True)
    floats = [bits for type_, bits in pairs if type_.dtype == jnp.float32 and bits != ZERO]
    if ACTIVATION in floats or op.out_types[0].dtype != jnp.float32:
        return 0
    if union(floats) & UPDATED or (op.primitive.name == "scatter-add" and 0 in floats):
        return UPDATED
    return LOW_RANK if floats and all(bits & LOW_RANK for bits in floats) else 0


def _of_linear(op: Op, operands: Bits) -> int:
    name, kinds = op.primitive.name, [bits & (LOW_RANK | UPDATED) for bits in operands]
    if name in SCALINGS:
        side = int(name == "mul" and not kinds[0])
        is_whole = op.in_types[side].shape == op.out_types[0].shape
        return kinds[side] if is_whole and not kinds[1 - side] else 0
    # A weight that its author rounds is theirs to round.
    is_float32 = op.out_types[0].dtype == jnp.float32
    return kinds[0] if name in MOVES and (is_float32 or kinds[0] == LOW_RANK) else 0


def has_update(body: Body, inputs: Bits, seen: set[Hashable]) -> bool:
    """Whether a matmul here or further in reads an updated weight. `seen` is what was searched."""
    if (key := (body.jaxpr, inputs)) in seen:
        return False
    seen.add(key)
    facts = ANALYSIS.facts(body, inputs)
    if not union(facts.values()) & UPDATED and not any(map(_has_matmuls, body.ops)):
        return False
    for op in body.ops:
        operands = ANALYSIS.facts_of(facts, op.inputs)
        if (is_matmul(op) or hides_matmuls(op)) and union(operands) & UPDATED:
            return True
        if _has_matmuls(op):
            settled = ANALYSIS.through(op, operands)[0]
            if any(has_update(x, ANALYSIS.input_facts(x, settled), seen) for x in op.bodies):
                return True
    return False


def hides_matmuls(op: Op) -> bool:
    """Whether it has matmuls and a custom derivative, whose rule needs the merged weight."""
    return op.kind in primitives.CUSTOM_DERIVATIVES and summary.of_body(op.bodies[0]).matmuls > 0


def _has_matmuls(op: Op) -> bool:
    return op.kind in primitives.OPEN and any(summary.of_body(x).matmuls for x in op.bodies)
