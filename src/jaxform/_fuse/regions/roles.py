"""The parts that values play in a region, and which small ones are best made on each block."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxform._analysis.linearity import FACTORS
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import VIEWS
from jaxform.graph import Node, Value

from ..terms.model import Term
from ..terms.named_axes import Layout


class Role(enum.Enum):
    LARGE = enum.auto()
    ROW = enum.auto()  # A few numbers for each row, such as its maximum.
    CONTRACTED = enum.auto()  # The result of a matmul over the columns, such as attention's.
    SUMMED = enum.auto()  # A sum over the rows, of which a block holds only its share.
    FINAL = enum.auto()  # Any other. The region does not follow it.


# A large operation reads these from the block at hand, and any others in a later stage.
IN_BLOCK = Role.LARGE, Role.ROW


class Member(NamedTuple):
    """A value that the region computes."""

    term: Term
    layout: Layout
    role: Role
    is_transposed: bool = False


def suits_blocks(node: Node, inside: Sequence[Value], roles: set[Role]) -> bool:
    """Whether an operation is best run on each block, given the small members that it reads."""
    name = node.op.primitive.name
    outside = [v for v in node.inputs if v not in inside]
    # A frozen model's result is left for the region that is trained. That one can then make
    # its gradient in the forward pass.
    if all(map(_has_no_gradient, inside)) and any(v.producer for v in outside):
        return False
    largest = max(element_count(v.type) for v in inside)
    if any(element_count(v.type) > largest for v in (*node.inputs, *node.outputs)):
        return False
    if roles == {Role.ROW}:
        return name != "dot_general"
    if roles == {Role.SUMMED}:
        return _adds_up(node, inside)
    if roles == {Role.CONTRACTED}:
        return name in VIEWS
    return roles == {Role.CONTRACTED, Role.ROW} and name in ("div", "mul")


def before_views(value: Value) -> Value:
    """Another region may read a result from before it is rearranged, so that is replaced."""
    while value.producer and value.producer.op.primitive.name in VIEWS:
        (value,) = value.producer.inputs
    return value


def _has_no_gradient(value: Value) -> bool:
    node = before_views(value).producer
    return node is not None and node.op.primitive.name == "stop_gradient"


def _adds_up(node: Node, summed: Sequence[Value]) -> bool:
    """Whether the shares of some sums give the shares of a node's result."""
    name, type_ = node.op.primitive.name, node.outputs[0].type
    if not jnp.issubdtype(type_.dtype, jnp.floating):
        return False
    if name in ("add", "sub"):
        return len(summed) == 2 and not type_.shape
    if name in ("mul", "div"):
        return len(summed) == 1 and any(summed[0] is node.inputs[i] for i in FACTORS[name])
    return name in VIEWS or name in ("neg", "reduce_sum", "stop_gradient")
