"""Finding the matmuls whose results may be worth tiling. A region grows from each such *seed*.

This only guesses, from shapes and from the operations that come soon after. `finding` decides.

    softmax(q @ k.T) @ v        a seed: an exponential and a sum follow, and then a matmul
    logsumexp(hidden @ w)       a seed: they follow too, but no matmul does, so it is for a loss
    (x @ y.T).min(1)            a seed if its result is large, and far larger than x or y
    relu(x @ w1) @ w2           not a seed: the result is only a few times larger than x
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.core import ShapedArray

from jaxform import Op
from jaxform._analysis.matmuls import free_lengths, is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.softmax import after_exponentials, downstream, summed_lengths
from jaxform.graph import Graph, Node, Value

ATTENTION, CROSS_ENTROPY, EXPERTS, PAIRS = "attention", "cross-entropy", "experts", "pairs"
# Below these lengths XLA's own code is faster, and the arrays are no larger than their operands.
SHORTEST_SEQUENCE, FEWEST_CLASSES = 64, 256
# Without a softmax, an array is tiled if it has this many elements, and all that comes of it is
# this many times smaller. A feed-forward layer does not qualify.
LARGE, SHRINKAGE = 2**22, 16
# An array with two dimensions this long is worth a note, wherever it comes from.
LONG = 1024
# The keys, or a head's weights, are usually the second operand.
_LIKELIER_FIRST = 1, 0


class Seed(NamedTuple):
    """A matmul that a softmax follows or whose result is large, or a broadcast from `pairs`.

    Attributes:
        kind: What it seems to be for: `ATTENTION`, `CROSS_ENTROPY` or, for a broadcast, `PAIRS`.
        sides: The indices of the operands that may bring the columns, the likelier first.
        is_notable: Whether `explain` should say why its result stays whole, if it does.
        repeated: For a broadcast, the large values before it that only repeat a small one.
    """

    node: Node
    kind: str
    sides: tuple[int, ...]
    is_notable: bool
    repeated: frozenset[Value] = frozenset()


def find(graph: Graph) -> Iterator[Seed]:
    for node in graph.nodes:
        op = node.op
        if op.primitive.name != "dot_general":
            continue
        if any(element_count(type_) == 0 for type_ in op.in_types):
            continue
        after_matmul = downstream(node.outputs)
        after_exp = after_exponentials(after_matmul)
        softmax_lengths = summed_lengths(after_exp)
        if not softmax_lengths and not expands(op):
            continue
        # A layer's result may be far larger than its weights, but not than its input.
        outgrows_input = element_count(op.out_types[0]) >= SHRINKAGE * element_count(op.in_types[0])
        is_notable = bool(softmax_lengths) or outgrows_input
        yield Seed(
            node,
            kind=_kind(op, after_exp or after_matmul),
            sides=_sides(op, softmax_lengths),
            is_notable=is_notable and not _is_router(op, after_matmul),
        )


def expands(matmul: Op) -> bool:
    """Whether its result is large, far larger than one operand, and no smaller than the other."""
    result = element_count(matmul.out_types[0])
    smaller, larger = sorted(map(element_count, matmul.in_types))
    return result >= max(LARGE, SHRINKAGE * smaller, larger)


def outgrows(op: Op) -> bool:
    """Whether its result is large, far larger than each operand, and not just a layer's zeros."""
    result = max(map(element_count, op.out_types), default=0)
    if result < LARGE:
        return False
    largest = max(map(element_count, op.in_types), default=0)
    return result >= SHRINKAGE * largest and (largest != 1 or any(map(is_square, op.out_types)))


def is_square(type_: ShapedArray) -> bool:
    """Whether two of its dimensions are long."""
    return sum(isinstance(n, int) and n >= LONG for n in getattr(type_, "shape", ())) >= 2


def _kind(matmul: Op, readers: Sequence[Node]) -> str:
    """Attention's weights go on to a second matmul, and its heads are a batch dimension."""
    if _has_batch(matmul):
        return ATTENTION
    # A matmul with a batch dimension has something else for each row, such as its labels.
    mixers = (node.op for node in readers if is_matmul(node.op) and not _has_batch(node.op))
    scores = element_count(matmul.out_types[0])
    reads_scores = any(2 * element_count(x) >= scores for op in mixers for x in op.in_types)
    return ATTENTION if reads_scores else CROSS_ENTROPY


def _is_router(matmul: Op, readers: Sequence[Node]) -> bool:
    """Whether its few scores are ranked, or weigh larger arrays of which each row has its own."""
    (scores,) = matmul.out_types
    if _has_batch(matmul):
        return False
    for op in (node.op for node in readers):
        is_wider = any(element_count(x) > element_count(scores) for x in op.in_types)
        is_ranking = op.primitive.name in ("approx_top_k", "sort", "top_k")
        if is_wider and (_has_batch(op) or not is_matmul(op)):
            return True
        if is_ranking and element_count(scores) < LARGE:
            return True
    return False


def _has_batch(op: Op) -> bool:
    return op.primitive.name == "dot_general" and bool(op.params["dimension_numbers"][1][0])


def _sides(matmul: Op, softmax_lengths: Collection[int]) -> tuple[int, ...]:
    """The operands to try: first those that give the result a dimension as long as a softmax.

    The likelier one is tried in any case, as a slice may have changed the softmax's length.
    """
    matching = tuple(
        side
        for side in _LIKELIER_FIRST
        if any(length in softmax_lengths for length in free_lengths(matmul, side))
    )
    return tuple(dict.fromkeys([*matching, _LIKELIER_FIRST[0]])) if matching else _LIKELIER_FIRST
