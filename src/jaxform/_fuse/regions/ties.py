"""Keeping an array whole where its elements must equal one that was selected from it.

    nearest = distances.min(0)              a *selection*: each result is one of the elements
    is_nearest = distances == nearest       a *test*, which needs that element's very bits

Two loops that both make the distances may round them differently, as XLA compiles each in its own
way. So a selection and its test must read one block, or else one whole array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import names
from jaxform._common.tables import place
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Graph, Node, Value

from .finding import Region
from .seeds import SHORTEST_SEQUENCE

_FEWEST_ELEMENTS = SHORTEST_SEQUENCE**2
_SELECTIONS = names("approx_top_k dynamic_slice gather reduce_max reduce_min slice sort top_k")
# For a difference that should be zero, these give quite another result if it is nearly zero.
_STEEP = families.ROUNDINGS | families.LOGARITHMS | names("pow rsqrt sign sqrt")
# After one of these, a value is no longer the selected element or a difference from it.
_BLURS = families.EXPONENTIALS | families.SATURATIONS | families.SUMS
# A test is at most this many operations after its selection.
_FARTHEST = 32


class Tie(NamedTuple):
    """A selection and a test of it. `between` has the values that come of the selection."""

    selection: Node
    test: Node
    between: set[Value]

    def is_broken_by(self, region: Region) -> bool:
        inside = [node in region.nodes for node in (self.selection, self.test)]
        if not all(inside):
            return any(inside)
        # If it is an operand of one of the region's loops, another one has made it.
        return any(not self.between.isdisjoint(each.operands) for each in region.replacements)

    @property
    def reason(self) -> str:
        op = self.test.op
        return (
            f"{op.primitive.name} at {place(op.source)} needs the exact bits of an element that "
            "was selected from them, which a second loop over blocks might not give"
        )


def find(graph: Graph) -> list[Tie]:
    return [tie for node in graph.nodes if _selects(node) for tie in _tests_of(node)]


def is_test(node: Node) -> bool:
    """Whether it compares a large array of floats so that the last bit of a tie may count."""
    if node.op.primitive.name not in families.COMPARISONS or not _is_large_float(node.inputs):
        return False
    first, second = node.inputs
    # A threshold or a tolerance is no tie. A difference is compared with 0, and a ratio with 1.
    numbers = (x.constant for x in node.inputs if not x.type.shape and x.constant is not None)
    is_threshold = any(isinstance(x, np.ndarray | float) and abs(x) not in (0, 1) for x in numbers)
    return first is not second and not is_threshold


def _selects(node: Node) -> bool:
    """Whether some of its small results may be elements of a large operand that was computed."""
    op, name = node.op, node.op.primitive.name
    if name == "reduce_sum":  # With a mask, it may pick one element, as of a diagonal.
        source = node.inputs[0].producer
        may_select = source is not None and source.op.primitive.name == "select_n"
    else:
        may_select = name in _SELECTIONS or op.kind in ("branch", "checkpoint", "loop")
    if not may_select or not _is_large_float([x for x in node.inputs if x.producer]):
        return False
    largest = max(element_count(x.type) for x in node.inputs)
    return any(2 * element_count(x.type) < largest for x in node.outputs)


def _tests_of(selection: Node) -> Iterator[Tie]:
    largest = max(element_count(x.type) for x in selection.inputs)
    between: set[Value] = set()
    frontier = selection.outputs
    for _ in range(_FARTHEST):
        floats = [x for x in frontier if has_inexact_dtype(x.type) and x not in between]
        between.update(floats)
        frontier = []
        for node in dict.fromkeys(reader for x in floats for reader in x.readers):
            name = node.op.primitive.name
            reads_whole = any(2 * element_count(x.type) >= largest for x in node.inputs)
            if reads_whole and (is_test(node) or (name in _STEEP and _is_difference(node))):
                yield Tie(selection, node, between)
            elif name not in _BLURS and not is_matmul(node.op):
                frontier += node.outputs


def _is_difference(node: Node) -> bool:
    """Whether its operand comes straight of a subtraction or a division, with no margin added."""
    source = node.inputs[0].producer
    return source is not None and source.op.primitive.name in ("div", "sub")


def _is_large_float(values: Sequence[Value]) -> bool:
    return any(
        has_inexact_dtype(x.type) and element_count(x.type) >= _FEWEST_ELEMENTS for x in values
    )
