"""Bringing a large array and its readers into one body, where a region can hold both."""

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

_Wrapper = Callable[[Callable[..., Sequence[Array]]], Callable[..., Sequence[Array]]]


def steady_operands(op: Op) -> Iterator[int]:
    """The operands that the bodies of a construct get as they are, each time that they run."""
    for body in op.bodies:
        for i, (var, index) in enumerate(zip(body.inputs, body.operands, strict=True)):
            if index is not None and i not in body.carries and var.aval == op.in_types[index]:
                yield index


def openings(graph: Graph) -> list[Replacement]:
    """For each checkpoint or long call that logits or scores cross: the code without that edge."""
    return [
        Replacement(node.outputs, node.inputs, functools.partial(_opened, node.op, *crossing), node)
        for node in graph.nodes
        if _may_open(node.op) and any(crossing := _crossing(node))
    ]


def _may_open(op: Op) -> bool:
    if op.effects or not op.outputs or op.kind not in CALLS:
        return False
    return not op.params.get("differentiated")


def _crossing(node: Node) -> tuple[list[int], list[int]]:
    """The operands and the results that are the scores, logits or weights of a softmax."""
    arriving = [i for i, v in enumerate(node.inputs) if _maker(v) is not None]
    leaving = [i for i, v in enumerate(node.outputs) if _may_be_large(v)]
    if not (arriving or leaving):
        return [], []
    inner = values_of(node.op.bodies[0])
    makers = {i: maker for i in leaving if (maker := _maker(inner.outputs[i]))}
    return (
        [i for i in arriving if meets_softmax(inner.inputs[i])],
        [i for i, x in makers.items() if any(map(meets_softmax, (node.outputs[i], *x.outputs)))],
    )


def _may_be_large(value: Value) -> bool:
    return element_count(value.type) >= min(SHORTEST_SEQUENCE**2, 4 * FEWEST_CLASSES)


def _maker(value: Value) -> Node | None:
    """The matmul that expands its operands to a value, or the call that holds it."""
    pending, seen = [value], set[Node]()
    while pending and len(seen) < 64:
        current = pending.pop()
        node = current.producer
        if (
            node is None
            or node in seen
            or 2 * element_count(current.type) < element_count(value.type)
        ):
            continue
        seen.add(node)
        if is_matmul(node.op):
            if _may_be_large(value) and element_count(current.type) >= 2 * min(
                map(element_count, node.op.in_types)
            ):
                return node
        elif _may_open(node.op):
            if (
                _maker(values_of(node.op.bodies[0]).outputs[node.outputs.index(current)])
                is not None
            ):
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
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        wrap = functools.partial(
            jax.checkpoint, policy=op.params["policy"], prevent_cse=prevent_cse
        )
    return _run_open(op.using(Transform()).bodies[0], arriving, leaving, wrap, args)


def _run_open(
    body: Body,
    arriving: Iterable[int],
    leaving: Iterable[int],
    wrap: _Wrapper | None,
    args: Sequence[Array],
) -> Sequence[Array]:
    """Run a body in line. What lies between the large arrays stays in its checkpoint."""
    graph = values_of(body)
    place_of = lambda node: next(
        i for i, op in enumerate(body.ops) if op.outputs is (*node.calls, node)[0].op.outputs
    )
    readers = [
        n
        for i in arriving
        for n in downstream([graph.inputs[i]])
        if any(2 * element_count(v.type) >= element_count(graph.inputs[i].type) for v in n.inputs)
    ]
    makers = [node for i in leaving if (node := _maker(graph.outputs[i])) is not None]
    start = max((place_of(node) + 1 for node in readers), default=0)
    stop = min(map(place_of, makers), default=len(body.ops))
    rules = {}
    if wrap and makers and (call := body.ops[stop]).kind == "call":
        inner = range(len(call.outputs))
        rules[call] = lambda op, *xs: _run_open(op.bodies[0], (), inner, wrap, xs)
    regions = {range(start, stop): wrap} if wrap and start < stop else {}
    return body.run(*args, rules=rules, regions=regions)
