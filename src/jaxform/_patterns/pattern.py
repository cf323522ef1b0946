"""`Pattern`, and the places where it matches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxform import Body, Op, Source, stage
from jaxform._common import trees
from jaxform.graph import Graph, Node, Replacement, Value

from .matching import Search, Template, dependents
from .misses import OTHER_SHAPES, REJECTED, Misses
from .shapes import relate_alike


@dataclasses.dataclass(frozen=True)
class Match:
    """One place where a pattern matches.

    Attributes:
        ops: The operations that it covers, in order.
        in_types: The type of each array among the pattern's arguments.
    """

    ops: tuple[Op, ...]
    in_types: tuple[jax.core.ShapedArray, ...]

    @property
    def source(self) -> Source:
        """The user's line of its last operation."""
        return self.ops[-1].source

    @property
    def scope(self) -> str:
        """The named scopes of its last operation."""
        return self.ops[-1].scope


class PlacedMatch(NamedTuple):
    """A match in a graph."""

    pattern: Pattern
    match: Match
    nodes: Sequence[Node]
    operands: Sequence[Value]
    results: Sequence[Value]

    @property
    def replacement(self) -> Replacement:
        return Replacement(self.results, self.operands, self.pattern._replaced, self.nodes[-1])


class Pattern:
    """A group of operations, written as a function, and what to put in its place.

    It matches by dataflow: other work may lie between its operations, and neither `jit` boundaries
    nor the usual spellings of sums, products, powers and broadcasts count. A custom derivative
    matches only the same one. Sizes may differ from the examples', but the operands' shapes must
    relate as theirs do. Axes and constants may not differ, unless they follow from the sizes.

    Args:
        fn: The code to look for.
        *args: Examples of its arguments, or their `jax.ShapeDtypeStruct`s. An array stands for
            any value, and every other leaf for itself.
        replace: Takes the same arguments as `fn`, and gives results of the same types.
        where: A predicate on a match, which has `source`, `scope`, `ops` and `in_types`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import jaxform as jf
        >>> swish = jf.Pattern(lambda x: x * jax.nn.sigmoid(x), jnp.ones(3), replace=jax.nn.relu)
        >>> float(jf.rewrite(lambda x: jax.nn.sigmoid(x) * x + 1, swish)(jnp.float32(2)))
        3.0
    """

    def __init__(
        self,
        fn: Callable[..., trees.PyTree],
        *args: trees.PyTree,
        replace: Callable[..., trees.PyTree] | None = None,
        where: Callable[[Match], bool] | None = None,
    ) -> None:
        for name, argument in (("fn", fn), ("replace", replace), ("where", where)):
            if not callable(argument) and (argument is not None or name == "fn"):
                raise TypeError(f"A Pattern's {name} must be a function, not {argument!r}.")
        self._fn, self._replace, self._where = fn, replace, where
        arrays, self._arguments = trees.partition(args, trees.is_array_or_type)
        program = stage(self._flat, *arrays)
        self._example, self._templates = Template(program), dict[object, Template | Exception]()
        graph = self._example.graph
        if not graph.outputs or not all(
            v.producer and v in self._example.varying for v in graph.outputs
        ):
            raise ValueError(f"Each result of {self} must be computed from its array arguments.")
        if not all(v.readers for v in graph.inputs):
            raise ValueError(f"{self} must use each of its array arguments, or none can be found.")
        if any(node.op.effects for node in graph.nodes if not node.outputs):
            raise ValueError(f"{self} has a side effect, which no dataflow leads to.")

    def __repr__(self) -> str:
        code = getattr(self._fn, "__code__", None)
        place = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
        return f"Pattern({getattr(self._fn, '__name__', type(self._fn).__name__)}{place})"

    def find(self, fn: Callable[..., trees.PyTree], *args: trees.PyTree) -> list[Match]:
        """The matches in `fn(*args)`, inside every construct. No two overlap, and nothing runs."""
        return [placed.match for placed in everywhere(stage(fn, *args), [self])]

    def _flat(self, *arrays: jax.Array) -> trees.PyTree:
        return self._fn(*self._arguments(arrays))

    def _replaced(self, *arrays: jax.Array) -> list[jax.Array]:
        replace = self._replace or self._fn
        return jax.tree.leaves(replace(*self._arguments(arrays)))

    def _at(self, operands: Sequence[Value]) -> Template | Exception:
        """The pattern traced at the types of these values, or the reason why it cannot be."""
        types = tuple(
            jax.ShapeDtypeStruct(v.type.shape, v.type.dtype, weak_type=v.type.weak_type)
            for v in operands
        )
        if types not in self._templates:
            try:
                self._templates[types] = Template(stage(self._flat, *types))
            except Exception as error:  # The search, and not the user, chose these types.
                self._templates[types] = error.with_traceback(None)
        return self._templates[types]

    def _placed(
        self, operands: Sequence[Value], results: Sequence[Value], misses: Misses
    ) -> PlacedMatch | None:
        if not all(hasattr(v.type, "dtype") for v in operands):
            return None
        shapes = [[v.type.shape for v in xs] for xs in (self._example.graph.inputs, operands)]
        if not relate_alike(*shapes):
            text = "its operands have shapes {1}, which do not relate as the examples' {0} do"
            misses.add(OTHER_SHAPES, lambda: text.format(*shapes))
            return None
        if isinstance(template := self._at(operands), Exception):
            misses.add(OTHER_SHAPES, lambda: f"on shapes {shapes[1]}, it raises {template!r}")
            return None
        if not (nodes := template.fit(operands, results, misses)):
            return None
        match = Match(tuple(node.op for node in nodes), tuple(v.type for v in operands))
        if not _is_separable(nodes, operands) or not all(v.producer in nodes for v in results):
            return None
        if self._where and not self._where(match):
            misses.add(REJECTED, lambda: "where= rejects it")
            return None
        return PlacedMatch(self, match, nodes, operands, results)


def _is_separable(nodes: Sequence[Node], operands: Sequence[Value]) -> bool:
    """False if an operand is computed from the match itself, as one of several results may be."""
    pending, seen = [v.producer for v in operands], set[Node]()
    while pending:
        node = pending.pop()
        if node is not None and node.index >= nodes[0].index and node not in seen:
            seen.add(node)
            pending += [v.producer for v in node.inputs]
    return seen.isdisjoint(nodes)


def select(
    graph: Graph, patterns: Sequence[Pattern], misses: Mapping[Pattern, Misses] | None = None
) -> tuple[list[PlacedMatch], list[Node]]:
    """The matches to replace in this graph, and the constructs and calls that stay whole.

    A match that lies within one call is left for that call's own graph.
    """
    taken, varying = set[Node](), dependents(graph, graph.inputs)
    here, inside = [], []
    for pattern in patterns:
        nearest = misses[pattern] if misses else Misses()
        search = Search(pattern._example, varying, nearest)
        for nearest.root in (v for node in graph.nodes for v in node.outputs):
            each = (pattern._placed(*x, nearest) for x in search.proposals(nearest.root))
            for placed in filter(None, each):
                if taken.isdisjoint(placed.nodes):
                    taken.update(placed.nodes)
                    calls = set(placed.nodes[0].calls)
                    inside.append((placed, calls.intersection(*(x.calls for x in placed.nodes))))
                    break
                nearest.add(REJECTED, lambda: "an earlier pattern has taken it")
    opened: set[Node] = set()
    while ready := [pair for pair in inside if pair[1] <= opened]:
        inside = [pair for pair in inside if not pair[1] <= opened]
        here += [placed for placed, _ in ready]
        opened.update(call for placed, _ in ready for node in placed.nodes for call in node.calls)
    closed = [
        node
        for node in sorted((*graph.calls, *graph.nodes), key=lambda node: node.index)
        if node.op.bodies and node not in opened and opened.issuperset(node.calls)
    ]
    return here, [node for node in closed if not any(node in placed.nodes for placed in here)]


def everywhere(
    body: Body, patterns: Sequence[Pattern], misses: Mapping[Pattern, Misses] | None = None
) -> Iterator[PlacedMatch]:
    here, whole = select(Graph(body), patterns, misses)
    places = [*((placed.nodes[-1], placed) for placed in here), *((node, None) for node in whole)]
    for node, placed in sorted(places, key=lambda place: place[0].index):
        if placed is not None:
            yield placed
        for inner in () if placed else node.op.bodies:
            yield from everywhere(inner, patterns, misses)
