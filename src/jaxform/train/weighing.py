"""Making the mean of the parts' losses the whole batch's loss.

Each part divides by its share of the whole batch's count, and not by its own. That is right
whatever terms the loss has, and no part gives 0 / 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxform import Body, Transform
from jaxform._common.functions import unchanged
from jaxform.graph import Node, Replacement, Value

from .counts import Counts

Known = dict[Value, Array]


def own_counts(counts: Counts, args: Sequence[Array]) -> list[Array]:
    """This part's. Nothing else is computed."""
    known = dict(zip(counts.graph.inputs, args, strict=True))
    return _evaluated(counts.counts, known, lambda node, xs: node.op.bind(*xs))


class Weigh(Transform):
    """Each output of the function must be a copy.

    Attributes:
        analyse: Gives a body's analysis, and the mean of each of its counts over the parts.
    """

    traces_floats: ClassVar[bool] = False

    analyse: Callable[[Body, Sequence[Array]], tuple[Counts, Sequence[Array]]]
    parts: int

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        counts, means = self.analyse(body, args)
        nodes = (*counts.graph.nodes, *counts.graph.calls)
        rules = {node: unchanged for node in nodes if node.op.bodies or node.op.has_lazy_rules}
        replace = [*map(_Whole(counts, means, self.parts).replacement, counts.means)]
        return counts.graph.run(*args, replace=replace, rules=rules)


class _Whole:
    """Computes a mean again, with the divisors that the whole batch would have."""

    def __init__(self, counts: Counts, means: Sequence[Array], parts: int) -> None:
        self._counts, self._parts = counts, parts
        self._whole = {v: _like(x * parts, v) for v, x in zip(counts.counts, means, strict=True)}

    def replacement(self, output: Value) -> Replacement:
        counts = self._counts
        nodes = _ancestors([output], counts.quotients.__contains__)
        nodes += self._arithmetic([node.inputs[i] for node in nodes for i in counts.counted(node)])
        operands = [*{v: 0 for node in nodes for v in node.inputs if v not in counts.quotients}]

        def replaced(*xs: Array) -> Array:
            own = dict(zip(operands, xs, strict=True))
            whole = {v: x for v, x in own.items() if v not in counts.made_of} | self._whole
            return _evaluated([output], own, functools.partial(self._divided, whole))[0]

        return Replacement([output], operands, replaced)

    def _arithmetic(self, divisors: Sequence[Value]) -> list[Node]:
        """What lies between them and their counts, such as `maximum(count, 1)`."""
        return _ancestors(divisors, lambda v: v in self._counts.made_of and v not in self._whole)

    def _divided(self, whole: Known, node: Node, xs: list[Array]) -> Sequence[Array]:
        positions = self._counts.counted(node)
        for i in positions:
            (xs[i],) = _evaluated([node.inputs[i]], whole, self._at_full_size)
        (result,) = node.op.bind(*xs)
        if not positions or node.op.primitive.name == "select_n":
            return [result]
        steps = self._arithmetic([node.inputs[i] for i in positions])
        is_average = any(n.op.primitive.name == "div" and self._sizes(n) for n in steps)
        others = (v for i, v in enumerate(node.inputs) if i not in positions)
        is_share = not is_average and not self._counts.varies.isdisjoint(others)
        return [result * self._parts if is_share else result]

    def _at_full_size(self, node: Node, xs: list[Array]) -> Sequence[Array]:
        sizes = self._sizes(node)
        return node.op.bind(*(x * self._parts if i in sizes else x for i, x in enumerate(xs)))

    def _sizes(self, node: Node) -> list[int]:
        """Its constants that grow with the batch, as in `mask.mean()` or `mask.size - pads`."""
        name, size = node.op.primitive.name, self._counts.size
        positions = {"div": [1], "sub": [0, 1], "add": [0, 1] if size > 1 else []}.get(name, [])
        numbers = ((i, _number(node.inputs[i])) for i in positions)
        return [i for i, x in numbers if x and x % size == 0]


def _number(value: Value) -> float | None:
    while value.producer and value.producer.op.primitive.name in (
        "broadcast_in_dim",
        "convert_element_type",
    ):
        value = value.producer.inputs[0]
    if value.constant is None or value.type.shape or isinstance(value.constant, Tracer):
        return None
    return np.asarray(value.constant).item()


def _like(x: Array, count: Value) -> Array:
    dtype = count.type.dtype
    return (jnp.round(x) if jnp.issubdtype(dtype, jnp.integer) else x).astype(dtype)


def _ancestors(values: Sequence[Value], is_followed: Callable[[Value], bool]) -> list[Node]:
    pending, found = list(values), set()
    while pending:
        value = pending.pop()
        if value.producer and value.producer not in found and is_followed(value):
            found.add(value.producer)
            pending += value.producer.inputs
    return sorted(found, key=lambda node: node.index)


def _evaluated(
    values: Sequence[Value], known: Known, apply: Callable[[Node, list[Array]], Sequence[Array]]
) -> list[Array]:
    def read(v: Value) -> Array:
        return known[v] if v in known else jnp.asarray(v.constant, v.type.dtype)

    for node in _ancestors(values, lambda v: v not in known):
        known.update(zip(node.outputs, apply(node, [*map(read, node.inputs)]), strict=True))
    return [*map(read, values)]
