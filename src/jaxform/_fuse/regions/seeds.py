"""Finding the matmuls whose results may be worth tiling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jaxform import Op
from jaxform._analysis.matmuls import free_lengths, is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.softmax import after_exponentials, downstream, summed_lengths
from jaxform.graph import Graph, Node

ATTENTION, CROSS_ENTROPY = "attention", "cross-entropy"
# Below these lengths XLA's own code is faster, and the arrays are no larger than their operands.
SHORTEST_SEQUENCE, FEWEST_CLASSES = 64, 256
# Without a softmax, an array is tiled if it has this many elements, and all that comes of it is
# this many times smaller. A feed-forward layer does not qualify.
LARGE, SHRINKAGE = 2**22, 16


class Seed(NamedTuple):
    """A matmul that a softmax follows, or whose result is large.

    Attributes:
        kind: What it seems to be for.
        sides: The operands that may bring the columns, the likelier first.
        is_notable: Whether `explain` should say why its result stays whole, if it does.
    """

    node: Node
    kind: str
    sides: tuple[int, ...]
    is_notable: bool


def find(graph: Graph) -> Iterator[Seed]:
    for node in graph.nodes:
        op = node.op
        if op.primitive.name != "dot_general" or not all(map(element_count, op.in_types)):
            continue
        after = downstream(node.outputs)
        later = after_exponentials(after)
        widths = summed_lengths(later)
        if not (widths or expands(op)):
            continue
        is_mixed = any(is_matmul(n.op) for n in later or after)
        kind = ATTENTION if is_mixed or op.params["dimension_numbers"][1][0] else CROSS_ENTROPY
        sides = tuple(side for side in (1, 0) if widths & {*free_lengths(op, side)}) or (1, 0)
        is_wide = element_count(op.out_types[0]) >= SHRINKAGE * element_count(op.in_types[0])
        yield Seed(node, kind, sides, bool(widths) or is_wide)


def expands(op: Op) -> bool:
    """Whether a matmul's result is large, and much larger than an operand."""
    result, operands = element_count(op.out_types[0]), [*map(element_count, op.in_types)]
    return result >= max(LARGE, SHRINKAGE * min(operands), *operands)
