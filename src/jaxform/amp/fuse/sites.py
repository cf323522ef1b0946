"""Finding the softmaxes of a product's result, and what each one seems to be for."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxform._common.primitives import ELEMENTWISE
from jaxform.graph import Graph, Node

from . import axes

_PASSED = ELEMENTWISE | axes.HINTS | axes.MOVES | {"slice"}
_FARTHEST = 48


class Site(NamedTuple):
    """A softmax.

    Attributes:
        products: Those whose results go into it, nearest first.
        total: The sum of the exponentials.
        mixer: A product that reads the weights, if there is one.
    """

    products: list[Node]
    total: Node
    mixer: Node | None


def find(graph: Graph) -> Iterator[Site]:
    for node in graph.nodes:
        if node.op.primitive.name == "exp":
            total = next(_nearby(node, _readers, "reduce_sum"), None)
            products = list(_nearby(node, _producers, "dot_general")) if total else []
            if total and products:
                yield Site(products, total, next(_nearby(node, _readers, "dot_general"), None))


def _readers(node: Node) -> Iterable[Node]:
    return node.outputs[0].readers


def _producers(node: Node) -> Iterable[Node]:
    return (v.producer for v in node.inputs if v.producer)


def _nearby(start: Node, neighbours: Callable[[Node], Iterable[Node]], name: str) -> Iterator[Node]:
    """The nodes of one primitive that only elementwise work and moves separate from `start`."""
    pending, seen = collections.deque([start]), {start}
    while pending and len(seen) < _FARTHEST:
        for node in neighbours(pending.popleft()):
            if node not in seen:
                seen.add(node)
                if node.op.primitive.name == name:
                    yield node
                elif node.op.primitive.name in _PASSED:
                    pending.append(node)
