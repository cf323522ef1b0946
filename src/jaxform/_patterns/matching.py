"""Laying one graph over part of another.

A loose search proposes operands for the example's graph, whose sizes are not the program's. The
pattern is traced again at those operands' types, and must then give the same expressions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jaxform import Body
from jaxform.graph import Graph, Node, Value

from . import spellings
from .expressions import ExpressionTable, Reader, TooLarge
from .misses import Misses
from .spellings import ProductFactor

# For values of the pattern, those of the program.
Binding = dict[Value, Value]
# The program may spell the pattern with this many times its operations, and a few more.
_LONGEST_SPELLING = 4


def dependents(graph: Graph, values: Sequence[Value]) -> set[Value]:
    reached = set(values)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


class Template:
    """A pattern's graph, and which of its values depend on its arguments."""

    def __init__(self, body: Body) -> None:
        self.graph = Graph(body)
        self.varying = dependents(self.graph, self.graph.inputs)

    def fit(
        self, operands: Sequence[Value], results: Sequence[Value], misses: Misses
    ) -> list[Node] | None:
        """The nodes that compute `results` from `operands` just as the pattern does, if any do."""
        table, limit = ExpressionTable(), _LONGEST_SPELLING * (len(self.graph.nodes) + 4)
        leaves = dict(zip(self.graph.inputs, operands, strict=True))
        pattern = Reader(table, leaves, limit, reads_rules=True)
        program = Reader(table, {x: x for x in operands}, limit, reads_rules=True)
        try:
            for wanted, result in zip(self.graph.outputs, results, strict=True):
                if (first := pattern.whole(wanted)) != (second := program.whole(result)):
                    misses.add_difference(table, (pattern, first), (program, second), result)
                    return None
        except TooLarge:
            return None
        reached, nodes = set(operands), []
        for node in sorted(program.nodes, key=lambda node: node.index):
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
                nodes.append(node)
        return nodes


class Search:
    """The loose search, which ignores axes and constants.

    Args:
        template: The pattern's example.
        varying: The program's values that depend on its inputs.
        misses: Is told how far each attempt came.
    """

    def __init__(self, template: Template, varying: set[Value], misses: Misses) -> None:
        self._template, self._varying, self._misses = template, varying, misses

    def proposals(self, root: Value) -> Iterator[tuple[tuple[Value, ...], tuple[Value, ...]]]:
        """Operands and results that may be a match whose first result is `root`."""
        graph, seen = self._template.graph, set()
        for start in self._match(graph.outputs[0], root, {}):
            for binding, results in self._with_results(graph.outputs[1:], start, (root,)):
                if (proposal := (tuple(binding[v] for v in graph.inputs), results)) not in seen:
                    seen.add(proposal)
                    yield proposal

    def _with_results(
        self, wanted: Sequence[Value], binding: Binding, results: tuple[Value, ...]
    ) -> Iterator[tuple[Binding, tuple[Value, ...]]]:
        if not wanted:
            yield binding, results
            return
        for candidate in _descendants([*binding.values()], len(self._template.graph.nodes)):
            for wider in self._match(wanted[0], candidate, binding):
                yield from self._with_results(wanted[1:], wider, (*results, candidate))

    def _match(self, wanted: Value, value: Value, binding: Binding) -> Iterator[Binding]:
        if wanted not in self._template.varying or binding.get(wanted) is value:
            yield binding
        elif wanted.producer is None:
            yield from self._argument(wanted, value, binding)
        elif inner := _before(wanted):
            yield from self._match(inner, value, binding)
        elif spellings.factors(wanted):
            yield from self._factors(
                self._flat(wanted), [ProductFactor(value)], {wanted: value} | binding
            )
        elif inner := _before(value):
            yield from self._match(wanted, inner, binding)
        elif (node := value.producer) and _is_same_operation(wanted, value):
            is_commutative = node.op.primitive.name in spellings.COMMUTATIVE
            for operands in (node.inputs, node.inputs[::-1])[: 1 + is_commutative]:
                yield from self._all(wanted.producer.inputs, operands, {wanted: value} | binding)
        else:
            self._misses.add_operation(len(binding), wanted, value)

    def _argument(self, wanted: Value, value: Value, binding: Binding) -> Iterator[Binding]:
        """`jnp.add(x, b)` gives a vector the rank of a matrix. The vector is tried first."""
        candidates = [value]
        while inner := _before(candidates[-1]):
            candidates.append(inner)
        if wanted not in binding:
            yield from (binding | {wanted: x} for x in reversed(candidates))
        elif binding[wanted] in candidates or not {value, binding[wanted]} & self._varying:
            yield binding
        else:
            self._misses.add_operation(len(binding), wanted, value)

    def _all(
        self, wanted: Sequence[Value], values: Sequence[Value], binding: Binding
    ) -> Iterator[Binding]:
        if not wanted:
            yield binding
            return
        for wider in self._match(wanted[0], values[0], binding):
            yield from self._all(wanted[1:], values[1:], wider)

    def _flat(self, wanted: Value, divides: bool = False) -> list[ProductFactor]:
        """The factors of a product in the pattern, apart from its constants."""
        if wanted not in self._template.varying:
            return []
        if inner := _before(wanted):
            return self._flat(inner, divides)
        if not (factors := spellings.factors(wanted)):
            return [ProductFactor(wanted, divides)]
        each = (x._replace(divides=x.divides != divides) for x in factors)
        varying = (x for x in each if x.value in self._template.varying)
        return [y for x in varying for y in ([x] if x.is_root else self._flat(x.value, x.divides))]

    def _factors(
        self, wanted: list[ProductFactor], pool: list[ProductFactor], binding: Binding
    ) -> Iterator[Binding]:
        """Each of the program's factors is one of the pattern's, a product, or a constant."""
        if not pool and not wanted:
            yield binding
        if not pool or sum(x.value in self._varying for x in pool) > len(wanted):
            return
        first, *rest = pool
        for factor in dict.fromkeys(x for x in wanted if x[1:] == first[1:]):
            others = wanted[: wanted.index(factor)] + wanted[wanted.index(factor) + 1 :]
            for wider in self._match(factor.value, first.value, binding):
                yield from self._factors(others, rest, wider)
        value = first.value
        while inner := _before(value):
            value = inner
        if value not in self._varying:
            yield from self._factors(wanted, rest, binding)
        if not first.is_root and (factors := spellings.factors(value)):
            parts = (x._replace(divides=x.divides != first.divides) for x in factors)
            yield from self._factors(wanted, [*parts, *rest], binding)


def _before(value: Value) -> Value | None:
    """Whether `jax.numpy` writes a view or a cast depends on its operands' ranks and dtypes."""
    node = value.producer
    if node and node.op.primitive.name == "convert_element_type":
        return node.inputs[0]
    return spellings.viewed(value) or spellings.unchanged(value)


def _descendants(values: Sequence[Value], steps: int) -> list[Value]:
    reached, newest = dict.fromkeys(values), values
    for _ in range(steps):
        after = (out for v in newest for node in v.readers for out in node.outputs)
        newest = [v for v in dict.fromkeys(after) if v not in reached]
        reached.update(dict.fromkeys(newest))
    return [*reached]


def _is_same_operation(a: Value, b: Value) -> bool:
    left, right = a.producer, b.producer
    return (
        left is not None
        and right is not None
        and (left.op.primitive, left.op.name) == (right.op.primitive, right.op.name)
        and len(left.inputs) == len(right.inputs)
        and left.outputs.index(a) == right.outputs.index(b)
    )
