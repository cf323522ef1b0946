"""Choosing the large operands that a loop, a branch or a call is to make for itself, on blocks.

costs = distances(x, y)                     def step(f, _):
def step(f, _):                     ->          return update(f, distances(x, y)), None
    return update(f, costs), None
"""

from __future__ import annotations

from jaxform import Body, Op
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import CALLS
from jaxform._common.functions import values_of
from jaxform.graph import Node, Value

from ..terms import graphs
from ..terms.named_axes import estimated_size, leaves
from . import crossing, diagonals, lifting, masks, pairs, seeds, ties
from .masks import Deferral


def deferrals(node: Node, *, has_regions: bool) -> dict[int, Deferral]:
    """The operands that are to enter as recipes, by index.

    Args:
        has_regions: Whether the construct may hold a region as it is. It then takes every mask.
    """
    if not _takes_recipes(node.op):
        return {}
    found = {}
    for index in dict.fromkeys(crossing.steady_operands(node.op)):
        deferral = masks.deferral(node.inputs[index], node) if has_regions else None
        deferral = deferral or _of_pairs(node, index)
        if deferral:
            found[index] = deferral
    return found


def _takes_recipes(op: Op) -> bool:
    return not op.effects and op.kind in CALLS | {"branch", "loop"}


def _of_pairs(node: Node, index: int) -> Deferral | None:
    value = node.inputs[index]
    elements = element_count(value.type)
    if elements < seeds.LARGE or value.producer is None or diagonals.lift(node):
        return None
    deferral = masks.deferral(value, node, with_matmuls=True)
    if deferral is None or not _is_only_reduced(node.op, index) or _is_tested(value):
        return None
    result, operands, layout = deferral.recipe
    if any(seeds.SHRINKAGE * estimated_size(x.axes) > elements for x in operands):
        return None
    main, is_loop = leaves(*layout), node.op.kind == "loop"
    large = (x for x in graphs.in_order([result]) if estimated_size(x.axes) >= elements)
    pays = elements >= pairs.HUGE or pairs.is_cheap(large, main, is_repeated_often=is_loop)
    return deferral if pays else None


def _is_tested(start: Value) -> bool:
    """Whether pairs go into a test for ties, inside a construct or beside it. See `ties`."""
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if any(map(ties.is_test, value.readers)):
            return True
        results = {x for node in value.readers for x in (*node.outputs, *_inside(node, value))}
        limit = element_count(start.type) // seeds.SHRINKAGE
        pending += [x for x in results - seen if element_count(x.type) > limit]
        seen |= results
    return False


def _inside(node: Node, value: Value) -> list[Value]:
    """What an operand is called in the bodies of a construct."""
    indices = {i for i, x in enumerate(node.inputs) if x is value}
    bodies = node.op.bodies if _takes_recipes(node.op) else ()
    wired = (zip(values_of(body).inputs, body.operands, strict=True) for body in bodies)
    return [x for pairs_of_body in wired for x, operand in pairs_of_body if operand in indices]


def _is_only_reduced(op: Op, index: int) -> bool:
    """Whether the bodies can run on blocks of an operand. Otherwise they would make it whole."""
    return all(
        _stays_inside(body, position)
        for body in op.bodies
        for position, operand in enumerate(body.operands)
        if operand == index
    )


def _stays_inside(body: Body, position: int) -> bool:
    start = values_of(body).inputs[position]
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if value.is_output or not all(_can_take_blocks(node, value) for node in value.readers):
            return False
        results = {x for node in value.readers for x in node.outputs} - seen
        seen |= results
        limit = element_count(start.type) // seeds.SHRINKAGE
        pending += [x for x in results if element_count(x.type) > limit]
    return True


def _can_take_blocks(node: Node, value: Value) -> bool:
    if diagonals.lift(node) or lifting.lift(node):
        return True
    indices = [i for i, x in enumerate(node.inputs) if x is value]
    if not _takes_recipes(node.op) or not {*indices} <= {*crossing.steady_operands(node.op)}:
        return False
    return all(_is_only_reduced(node.op, index) for index in indices)
