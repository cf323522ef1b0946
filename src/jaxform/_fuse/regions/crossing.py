"""Bringing a large array and its readers into one body, where a region can hold both.

A region cannot reach into a checkpoint, or into a call that is too long for a graph to see through.
If logits or scores cross the edge of one, it is *opened*: its body runs in line. The equations that
do not touch the large array go into a new checkpoint, so they save no more than they did.

    def model(x):                               hidden = checkpoint(layers)(x)
        return layers(x) @ w          ->        logits = hidden @ w
    loss(checkpoint(model)(x))                  loss(logits)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jax import Array

from jaxform import Body, Op, Transform
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import CALLS
from jaxform._analysis.softmax import downstream, meets_softmax
from jaxform._common.functions import values_of
from jaxform.graph import Graph, Node, Replacement, Value

from .seeds import FEWEST_CLASSES, SHORTEST_SEQUENCE

# Puts a function in a checkpoint like the one that is being opened.
_Wrapper = Callable[[Callable[..., Sequence[Array]]], Callable[..., Sequence[Array]]]

# An array with fewer elements than the shortest scores, or than a few rows of logits, is not tiled.
_FEWEST_ELEMENTS = min(SHORTEST_SEQUENCE**2, 4 * FEWEST_CLASSES)
# An array is much smaller than another if it is more than this many times smaller. That leaves room
# for a slice or some padding between the logits and their softmax.
_SLACK = 2
# The search for the matmul behind an array gives up after this many operations.
_FARTHEST = 64


def steady_operands(op: Op) -> Iterator[int]:
    """The operands that the bodies of a construct get as they are, each time that they run."""
    for body in op.bodies:
        for position, (var, operand) in enumerate(zip(body.inputs, body.operands, strict=True)):
            if operand is None or position in body.carries:
                continue
            if var.aval == op.in_types[operand]:  # It is not one that a scan steps along.
                yield operand


def openings(graph: Graph) -> list[Replacement]:
    """For each checkpoint or long call that logits or scores cross: the code without that edge."""
    replacements = []
    for node in graph.nodes:
        if not _may_open(node.op):
            continue
        arriving, leaving = _arriving(node), _leaving(node)
        if arriving or leaving:
            run = functools.partial(_opened, node.op, arriving, leaving)
            replacements.append(Replacement(node.outputs, node.inputs, run, node))
    return replacements


def _may_open(op: Op) -> bool:
    if op.effects or not op.outputs or op.kind not in CALLS:
        return False
    # Such a checkpoint is a backward pass's recomputation, which XLA must not merge with the first.
    return not op.params.get("differentiated")


def _arriving(call: Node) -> list[int]:
    """The operands that a matmul outside has made, and that go on to a softmax inside."""
    large = [i for i, value in enumerate(call.inputs) if _maker(value) is not None]
    if not large:
        return []
    inside = values_of(call.op.bodies[0])
    return [i for i in large if meets_softmax(inside.inputs[i])]


def _leaving(call: Node) -> list[int]:
    """The results that a matmul inside has made, and that meet a softmax on either side."""
    large = [i for i, value in enumerate(call.outputs) if _may_be_large(value)]
    if not large:
        return []
    inside = values_of(call.op.bodies[0])
    leaving = []
    for i in large:
        maker = _maker(inside.outputs[i])
        if maker is not None and any(map(meets_softmax, (call.outputs[i], *maker.outputs))):
            leaving.append(i)
    return leaving


def _may_be_large(value: Value) -> bool:
    return element_count(value.type) >= _FEWEST_ELEMENTS


def _is_much_smaller(value: Value, other: Value) -> bool:
    return _SLACK * element_count(value.type) < element_count(other.type)


def _maker(large: Value) -> Node | None:
    """The matmul that expands its operands to a large value, or the call that holds that matmul."""
    pending, seen = [large], set[Node]()
    while pending and len(seen) < _FARTHEST:
        value = pending.pop()
        node = value.producer
        if node is None or node in seen or _is_much_smaller(value, large):
            continue
        seen.add(node)
        if is_matmul(node.op):
            smaller_operand = min(map(element_count, node.op.in_types))
            if _may_be_large(large) and element_count(value.type) >= _SLACK * smaller_operand:
                return node
        elif _may_open(node.op):
            inside = values_of(node.op.bodies[0])
            if _maker(inside.outputs[node.outputs.index(value)]) is not None:
                return node
        elif not node.op.bodies:
            pending += node.inputs
    return None


def _opened(
    op: Op, arriving: Sequence[int], leaving: Sequence[int], *args: Array
) -> Sequence[Array]:
    wrap: _Wrapper | None = None
    if op.kind == "checkpoint":
        prevent_cse = op.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):  # It has one for each operand, and those will change.
            prevent_cse = any(prevent_cse)
        wrap = functools.partial(
            jax.checkpoint, policy=op.params["policy"], prevent_cse=prevent_cse
        )
    (body,) = op.using(Transform()).bodies
    return _run_in_line(body, arriving, leaving, wrap, args)


def _run_in_line(
    body: Body,
    arriving: Iterable[int],
    leaving: Iterable[int],
    wrap: _Wrapper | None,
    args: Sequence[Array],
) -> Sequence[Array]:
    """Run a body, with `wrap` around the equations that lie between the large arrays.

    Those come after the last reader of an array that arrives, and before the first maker of one
    that leaves.
    """
    if wrap is None:
        return body.run(*args)
    graph = values_of(body)
    readers = [node for i in arriving for node in _large_readers(graph.inputs[i])]
    makers = list(filter(None, (_maker(graph.outputs[i]) for i in leaving)))
    start = max((_equation_index(body, node) + 1 for node in readers), default=0)
    stop = min((_equation_index(body, node) for node in makers), default=len(body.ops))

    def run_call(call: Op, *operands: Array) -> Sequence[Array]:
        return _run_in_line(call.bodies[0], (), range(len(call.outputs)), wrap, operands)

    # If the matmul is in a `jit`, the layers before it in that call need their checkpoint too.
    rules = {}
    if makers and body.ops[stop].kind == "call":
        rules[body.ops[stop]] = run_call
    wrapped = {range(start, stop): wrap} if start < stop else {}
    return body.run(*args, rules=rules, regions=wrapped)


def _large_readers(large: Value) -> list[Node]:
    """The nodes after a large value that still read an array of about its size."""
    return [
        node
        for node in downstream([large])
        if not all(_is_much_smaller(value, large) for value in node.inputs)
    ]


def _equation_index(body: Body, node: Node) -> int:
    """Which of a body's own equations is a node, or is the call around it."""
    outermost = node.calls[0] if node.calls else node
    return next(i for i, op in enumerate(body.ops) if op.outputs is outermost.op.outputs)
