"""Laying one graph over part of another.

A loose search proposes operands for the example's graph, whose sizes are not the program's. The
pattern is traced again at those operands' types, and that graph must then fit exactly.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxform import Body, Op
from jaxform._common.primitives import names
from jaxform.graph import Graph, Node, Value

_COMMUTATIVE = names("add add_any and eq max min mul ne or xor")
# Whether `jax.numpy` writes these depends on the ranks and dtypes of the operands.
_INCIDENTAL = names("broadcast_in_dim convert_element_type pvary reshape squeeze transpose")
# On an explicit mesh, these follow from the operands.
_PLACEMENTS = names("out_sharding sharding")
_PLAIN = bool | int | float | str | enum.Enum | np.dtype | None

# For values of the pattern, those of the program.
Binding = dict[Value, Value]


class Template:
    """A pattern's graph, and which of its values depend on its arguments."""

    def __init__(self, body: Body) -> None:
        self.graph = Graph(body)
        self.varying = set(self.graph.inputs)
        for node in self.graph.nodes:
            if not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)

    def proposals(self, root: Value) -> Iterator[tuple[tuple[Value, ...], tuple[Value, ...]]]:
        """Operands and results that may be a match whose first result is `root`."""
        seen = set()
        first, *others = self.graph.outputs
        for start in self._loosely(first, root, {}, is_result=True):
            for binding in self._with_results(others, start):
                found = tuple(
                    tuple(binding[v] for v in group)
                    for group in (self.graph.inputs, self.graph.outputs)
                )
                if found not in seen:
                    seen.add(found)
                    yield found[0], found[1]

    def fit(self, operands: Sequence[Value], results: Sequence[Value]) -> list[Node] | None:
        """The nodes that compute `results` from `operands` just as the pattern does, if any do."""
        start = dict(zip(self.graph.inputs, operands, strict=True))
        for binding in _exactly(self.graph.outputs, results, start):
            inner = (binding[v] for v in binding.keys() & self.varying if v.producer)
            return sorted({v.producer for v in inner if v.producer}, key=lambda node: node.index)
        return None

    def _with_results(self, results: Sequence[Value], binding: Binding) -> Iterator[Binding]:
        if not results:
            yield binding
            return
        for candidate in _descendants([*binding.values()], len(self.graph.nodes)):
            for wider in self._loosely(results[0], candidate, binding, is_result=True):
                yield from self._with_results(results[1:], wider)

    def _loosely(
        self, mine: Value, theirs: Value, binding: Binding, *, is_result: bool = False
    ) -> Iterator[Binding]:
        if mine not in self.varying:
            yield binding
            return
        own, other = mine.producer, theirs.producer
        if mine in binding and _same(binding[mine], theirs):
            yield binding
            return
        if mine not in binding and own is None:
            # `jnp.add(x, b)` gives a vector the rank of a matrix. The vector is the operand.
            if other is not None and other.op.primitive.name == "broadcast_in_dim":
                yield binding | {mine: other.inputs[0]}
            yield binding | {mine: theirs}
            return
        if mine not in binding and own is not None:
            wider = binding | {mine: theirs}
            if other is not None and _same_primitive(mine, theirs):
                for operands in _orders(other):
                    yield from self._all_loosely(own.inputs, operands, wider)
            if own.op.primitive.name in _INCIDENTAL:
                yield from self._loosely(own.inputs[0], theirs, wider, is_result=is_result)
        if other is not None and other.op.primitive.name in _INCIDENTAL:
            for inner in self._loosely(mine, other.inputs[0], binding):
                yield inner | {mine: theirs} if is_result else inner

    def _all_loosely(
        self, mine: Sequence[Value], theirs: Sequence[Value], binding: Binding
    ) -> Iterator[Binding]:
        if not mine:
            yield binding
            return
        for wider in self._loosely(mine[0], theirs[0], binding):
            yield from self._all_loosely(mine[1:], theirs[1:], wider)


def _exactly(mine: Sequence[Value], theirs: Sequence[Value], start: Binding) -> Iterator[Binding]:
    """Each way to extend a binding so that the two lists are computed alike."""
    pending = [([*zip(mine, theirs, strict=True)], start)]
    while pending:
        pairs, binding = pending.pop()
        if not pairs:
            yield binding
            continue
        (a, b), rest = pairs[0], pairs[1:]
        if a in binding and _same(binding[a], b):
            pending.append((rest, binding))
        elif (bare := (_bare(a), _bare(b))) != (a, b):
            pending.append(([bare, *rest], binding))
        elif a.producer is None or b.producer is None:
            if a not in binding and _same(a, b):
                pending.append((rest, binding))
        elif _same_primitive(a, b) and _same_parameters(a.producer.op, b.producer.op):
            # The program may compute twice what the pattern computes once.
            for operands in reversed(_orders(b.producer)):
                inner = zip(a.producer.inputs, operands, strict=True)
                pending.append(([*inner, *rest], {a: b} | binding))


def _bare(value: Value) -> Value:
    """A value before a change of only its weak type or its varying axes."""
    node = value.producer
    if node is None or node.op.primitive.name not in ("convert_element_type", "pvary"):
        return value
    return node.inputs[0] if node.inputs[0].type.dtype == value.type.dtype else value


def _orders(node: Node) -> list[Sequence[Value]]:
    is_commutative = node.op.primitive.name in _COMMUTATIVE and node.inputs[0] is not node.inputs[1]
    return [node.inputs, node.inputs[::-1]] if is_commutative else [node.inputs]


def _descendants(values: Sequence[Value], steps: int) -> list[Value]:
    found, newest = dict.fromkeys(values), values
    for _ in range(steps):
        after = (out for v in newest for node in v.readers for out in node.outputs)
        newest = [v for v in dict.fromkeys(after) if v not in found]
        found.update(dict.fromkeys(newest))
    return [*found]


def _same(a: Value, b: Value) -> bool:
    """Whether two values are one, or are equal constants."""
    if a is b or a.constant is None or b.constant is None:
        return a is b
    if any(isinstance(v.constant, jax.core.Tracer) for v in (a, b)):
        return a.constant is b.constant
    if (a.type.shape, a.type.dtype) != (b.type.shape, b.type.dtype):
        return False
    if jax.dtypes.issubdtype(a.type.dtype, jax.dtypes.extended):
        return a.constant is b.constant
    left, right = (np.asarray(v.constant, v.type.dtype) for v in (a, b))
    return left.tobytes() == right.tobytes()


def _same_primitive(a: Value, b: Value) -> bool:
    """Whether two values are the same result of the same primitive."""
    left, right = a.producer, b.producer
    return (
        left is not None
        and right is not None
        and left.op.primitive is right.op.primitive
        and len(left.inputs) == len(right.inputs)
        and left.outputs.index(a) == right.outputs.index(b)
    )


def _same_parameters(a: Op, b: Op) -> bool:
    if not a.bodies:
        return all(x == b.params[name] for name, x in a.params.items() if name not in _PLACEMENTS)
    pairs = ((x, b.params[name]) for name, x in a.params.items())
    return (
        a.name == b.name
        and all(x == y for x, y in pairs if all(isinstance(z, _PLAIN) for z in jax.tree.leaves(x)))
        and len(a.bodies) == len(b.bodies)
        and all(itertools.starmap(_same_code, zip(a.bodies, b.bodies, strict=True)))
    )


def _same_code(a: Body, b: Body) -> bool:
    if (a.operands, a.results, a.carries) != (b.operands, b.results, b.carries):
        return False
    theirs = Graph(b)
    return a.jaxpr is b.jaxpr or Template(a).fit(theirs.inputs, theirs.outputs) is not None
