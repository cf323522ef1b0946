"""Guessing, from shapes alone, where a mixture may be. A wrong guess costs only a search."""

from __future__ import annotations

import collections
import math

import jax

from jaxform._analysis import softmax
from jaxform._analysis.families import MOVES
from jaxform._analysis.matmuls import free_lengths, is_matmul, size
from jaxform._analysis.primitives import HINTS, VIEWS, names
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Graph, Node, Value

from ..regions.seeds import SHORTEST_SEQUENCE

# A search goes through at most this many operations.
_FARTHEST = 128
# A weight is still one after this many casts, views, scales and updates.
_MOST_PREPARED = 8
_RENAMES = VIEWS | HINTS | {"convert_element_type"}
_RANKINGS = names("approx_top_k argmax argmin sort top_k")
_THRESHOLDS = names("ge gt le lt")
_SLICES = names("dynamic_slice slice split unstack")


def has_stacked_weights(node: Node) -> bool:
    return node.op.primitive.name == "dot_general" and any(map(_is_stack, node.inputs))


def following(matmul: Node) -> list[Node]:
    """What reads its result, as far as the sum over the experts."""
    seen: dict[Node, None] = {}
    pending = collections.deque([matmul])
    while pending and len(seen) < _FARTHEST:
        for node in (x for value in pending.popleft().outputs for x in value.readers):
            if node not in seen and not pairs_activations(node):
                seen[node] = None
                pending += [] if _ends_experts(node) else [node]
    return [*seen, matmul] if _sums_experts(matmul) else [*seen]


def is_last_of_a_mixture(matmul: Node) -> bool:
    """Whether each of a stack of matrices multiplies hidden features of its own."""
    _, (batch, _) = matmul.op.params["dimension_numbers"]
    stacks = [*map(_is_stack, matmul.inputs)]
    has_rows = any(free_lengths(matmul.op, side) for side in (0, 1) if not stacks[side])
    return bool(batch) and has_rows


def pairs_activations(node: Node) -> bool:
    """Whether it is a matmul of all the rows of one activation with all those of another.

    Both of attention's are. An expert's has a weight, and a sum by the gates keeps their tokens.
    """
    if node.op.primitive.name != "dot_general":
        return False
    has_rows = all(math.prod(free_lengths(node.op, side)) != 1 for side in (0, 1))
    return has_rows and not any(_is_weight(value, _MOST_PREPARED) for value in node.inputs)


def is_zero(value: Value) -> bool:
    is_concrete = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_concrete and not value.type.shape and value.constant == 0


def gives_scores(matmul: Node) -> bool:
    """Whether a softmax runs along its result, as along attention's scores."""
    lengths = softmax.summed_lengths(softmax.after_exponentials(softmax.downstream(matmul.outputs)))
    return any(length >= SHORTEST_SEQUENCE for length in lengths if isinstance(length, int))


def gathered_weights(node: Node) -> Node | None:
    """The gather that gives a matmul a matrix for each token, if it is worth doing without."""
    for value in node.inputs if node.op.primitive.name == "dot_general" else ():
        while value.producer and value.producer.op.primitive.name in _RENAMES:
            value = value.producer.inputs[0]
        gather = value.producer
        if gather is None or gather.op.primitive.name != "gather":
            continue
        table, matrix = gather.inputs[0], math.prod(gather.op.params["slice_sizes"])
        # With few tokens, the gather already reads only the chosen weights.
        is_repeated = size(value.type) >= 2 * size(table.type)
        # The mask of the pairs must be no larger than what was gathered.
        if _is_stack(table) and is_repeated and matrix**2 >= size(table.type):
            return gather
    return None


def after_a_choice(graph: Graph) -> set[Node]:
    """What a ranking, or a column of what a threshold gives, reaches before the next matmul."""
    thresholded, chosen, nodes = set[Value](), set[Value](), set[Node]()
    for node in graph.nodes:
        name = node.op.primitive.name
        is_of_floats = bool(node.inputs) and has_inexact_dtype(node.inputs[0].type)
        is_thresholded = not thresholded.isdisjoint(node.inputs)
        is_choice = (name in _RANKINGS and is_of_floats) or (name in _SLICES and is_thresholded)
        if is_choice or not chosen.isdisjoint(node.inputs):
            nodes.add(node)
            chosen.update(() if is_matmul(node.op) else node.outputs)
        elif is_thresholded or (is_of_floats and _is_threshold(node)):
            thresholded.update(() if is_matmul(node.op) else node.outputs)
    return nodes


def _is_threshold(node: Node) -> bool:
    name = node.op.primitive.name
    is_relu = node.op.name == "relu" or (name == "max" and any(map(is_zero, node.inputs)))
    return is_relu or name in _THRESHOLDS


def _is_stack(value: Value) -> bool:
    return (_rank(value) >= 3 and _is_weight(value, _MOST_PREPARED)) or _is_flattened_stack(value)


def _is_flattened_stack(value: Value) -> bool:
    node = value.producer
    is_reshape = node is not None and node.op.primitive.name == "reshape"
    return is_reshape and node is not None and _rank(value) == 2 and _is_stack(node.inputs[0])


def _is_weight(value: Value, steps_left: int) -> bool:
    node = value.producer
    if node is None:
        return True
    name = node.op.primitive.name
    if not steps_left or name not in MOVES | {"add", "mul"}:
        return False
    if name == "gather" and _rank(node.inputs[0]) < 3:  # It is an embedding.
        return False
    # An activation does not become a weight by meeting a bias or a scale.
    is_own = lambda x: size(x.type) >= size(value.type) or name in MOVES - {"broadcast_in_dim"}
    operands = filter(is_own, node.inputs)
    return any(_is_weight(x, steps_left - 1) for x in operands if x.type.dtype.kind != "b")


def _rank(value: Value) -> int:
    return sum(length != 1 for length in getattr(value.type, "shape", ()))


def _sums_experts(matmul: Node) -> bool:
    """Whether it may sum over the experts and their features at once."""
    return size(matmul.op.out_types[0]) < max(map(size, matmul.op.in_types))


def _ends_experts(node: Node) -> bool:
    op = node.op
    if is_matmul(op) and not has_stacked_weights(node):
        return size(op.out_types[0]) != max(map(size, op.in_types)) and _rank(node.outputs[0]) < 4
    return any(body.role != "combiner" for body in op.bodies) and op.kind != "custom_jvp"
