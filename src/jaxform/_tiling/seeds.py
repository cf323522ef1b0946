"""Finding the matmuls whose results may be worth tiling."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from jaxform import Op
from jaxform._common.primitives import CUSTOM_DERIVATIVES, names
from jaxform._common.products import is_product
from jaxform._common.products import size as element_count
from jaxform.graph import Graph, Node, Value

ATTENTION, CROSS_ENTROPY = "attention", "cross-entropy"
# Below these lengths XLA's own code is faster, and the arrays are no larger than their operands.
SHORTEST_SEQUENCE, FEWEST_CLASSES = 64, 256
# Without a softmax, an array is tiled if it has this many elements, and all that comes of it is
# this many times smaller. A feed-forward layer does not qualify.
LARGE, SHRINKAGE = 2**22, 16
EXPONENTIALS = names("exp exp2")
_FARTHEST = 128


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
        later = [
            n
            for exp in after
            if _holds(exp.op, EXPONENTIALS)
            for n in (exp, *downstream(exp.outputs))
        ]
        widths = {width for n in later for width in _summed_widths(n.op)}
        if not (widths or expands(op)):
            continue
        is_mixed = any(is_product(n.op) for n in later or after)
        kind = ATTENTION if is_mixed or op.params["dimension_numbers"][1][0] else CROSS_ENTROPY
        sides = tuple(side for side in (1, 0) if widths & {*_free_lengths(op, side)}) or (1, 0)
        is_wide = element_count(op.out_types[0]) >= SHRINKAGE * element_count(op.in_types[0])
        yield Seed(node, kind, sides, bool(widths) or is_wide)


def expands(op: Op) -> bool:
    """Whether a matmul's result is large, and much larger than an operand."""
    result, operands = element_count(op.out_types[0]), [*map(element_count, op.in_types)]
    return result >= max(LARGE, SHRINKAGE * min(operands), *operands)


def downstream(values: Sequence[Value]) -> list[Node]:
    """The nodes that read some values, directly or not, up to the next layer's matmul."""
    pending, seen = collections.deque([values]), dict[Node, None]()
    while pending and len(seen) < _FARTHEST:
        for node in (r for v in pending.popleft() for r in v.readers if r not in seen):
            seen[node] = None
            op = node.op
            is_end = op.kind not in (None, *CUSTOM_DERIVATIVES) or (
                is_product(op) and not _mixes_heads(op)
            )
            if not is_end and any(element_count(type_) > 1 for type_ in op.out_types):
                pending.append(node.outputs)
    return list(seen)


def meets_softmax(value: Value) -> bool:
    exponentials = (node for node in downstream([value]) if _holds(node.op, EXPONENTIALS))
    later = (node for exp in exponentials for node in (exp, *downstream(exp.outputs)))
    return any(_holds(node.op, {"reduce_sum"}) for node in later)


def _within(op: Op) -> Iterator[Op]:
    """An operation, and if it has a custom derivative, the equations of its function."""
    yield op
    for body in op.bodies if op.kind in CUSTOM_DERIVATIVES | {"call"} else ():
        for inner in body.ops:
            yield from _within(inner)


def _holds(op: Op, wanted: Container[str]) -> bool:
    return op.kind != "call" and any(x.primitive.name in wanted for x in _within(op))


def _summed_widths(op: Op) -> Iterator[int]:
    for x in _within(op) if op.kind != "call" else ():
        if x.primitive.name == "reduce_sum":
            yield math.prod(x.in_types[0].shape[axis] for axis in x.params["axes"])


def _free_lengths(op: Op, side: int) -> list[int]:
    summed, batch = op.params["dimension_numbers"]
    shape = op.in_types[side].shape
    return [n for dim, n in enumerate(shape) if dim not in (*summed[side], *batch[side])]


def _mixes_heads(op: Op) -> bool:
    """Whether a matmul applies a small matrix to an array with two long axes, as of scores."""
    if op.primitive.name != "dot_general":
        return False
    small, large = sorted((0, 1), key=lambda side: element_count(op.in_types[side]))
    long = [n for n in _free_lengths(op, large) if isinstance(n, int) and n >= SHORTEST_SEQUENCE]
    is_kept = op.out_types[0].size == op.in_types[large].size
    return is_kept and len(long) >= 2 and element_count(op.in_types[small]) <= SHORTEST_SEQUENCE**2
