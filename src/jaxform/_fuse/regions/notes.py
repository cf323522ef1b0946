"""Recording why a large array stays whole, where `explain` will find it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import VIEWS
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Replacement, Value

from . import seeds
from .finding import Region
from .lifting import POINTWISE
from .seeds import LARGE

# A value with a name that starts so, and that nothing reads, tells `explain` what was left whole.
LEFT_WHOLE = "not fused: "


class Note(NamedTuple):
    """The result of `node` stays whole. `kind` is that of the region that it is for."""

    node: Node
    kind: str
    reason: str

    def write(self) -> None:
        """Put it in the program that is being traced, with the node's line and scope."""
        path = *self.node.calls, self.node
        scope = "/".join(filter(None, (node.op.local_scope for node in path)))
        at_line = next(node.op for node in path if node.op.source == self.node.op.source)
        with at_line.at_source(), jax.named_scope(scope) if scope else contextlib.nullcontext():
            checkpoint_name(jnp.zeros((), jnp.float32), f"{LEFT_WHOLE}{self.kind}: {self.reason}")


def of_operands(
    graph: Graph, regions: Sequence[Region], replacements: Sequence[Replacement]
) -> Iterator[Note]:
    """A note for each large operand of a region that is made whole, for it or for other code."""
    remaining = remaining_nodes(graph, replacements)
    noted: set[Node] = set()
    for region in regions:
        kind = region.seed.kind
        yield from (Note(node, kind, reason) for node, reason in region.left_whole.items())
        for node in sorted((region.makers & remaining) - noted, key=lambda node: node.index):
            use = _other_use(node, region, remaining)
            if use and element_count(node.outputs[0].type) >= LARGE:
                noted.add(node)
                yield Note(node, kind, f"a mask or a bias is made for each block, but {use}")


def of_other_sources(
    graph: Graph, replacements: Sequence[Replacement], explained: set[Node]
) -> Iterator[Note]:
    """A note for each other array of pairs that is far larger than all that the code is given."""
    given = max((element_count(value.type) for value in graph.inputs), default=0)
    least = max(seeds.LARGE, seeds.SHRINKAGE * given)
    is_large = lambda value: element_count(value.type) >= least and seeds.is_square(value.type)
    sources = [node for node in graph.nodes if any(map(is_large, node.outputs))]
    remaining = remaining_nodes(graph, replacements) if sources else set()
    accounted: set[Value] = set()
    for node in sources:
        op = node.op
        if node in explained or not accounted.isdisjoint(node.inputs):
            accounted.update(node.outputs)
        elif node in remaining and _fills_memory(node):
            accounted.update(node.outputs)
            yield Note(node, seeds.PAIRS, f"{op.name or op.primitive.name} makes them all at once")


def _fills_memory(node: Node) -> bool:
    """XLA writes out no view, and no formula of positions, unless another operation needs it."""
    is_light = node.op.primitive.name in VIEWS | POINTWISE | {"iota"}
    return not is_light or any(value.is_output for value in node.outputs)


def remaining_nodes(graph: Graph, replacements: Sequence[Replacement]) -> set[Node]:
    """The nodes that still run once the replacements have been made."""
    replaced = {value: each for each in replacements for value in each.results}
    pending = [*graph.outputs, *(v for node in graph.nodes if node.op.effects for v in node.inputs)]
    seen, nodes = set(pending), set[Node]()
    while pending:
        value = pending.pop()
        if value in replaced:
            needed = replaced[value].operands
        elif value.producer is not None:
            nodes.add(value.producer)
            needed = value.producer.inputs
        else:
            continue
        pending += [v for v in needed if v not in seen]
        seen.update(needed)
    return nodes


def _other_use(node: Node, region: Region, remaining: set[Node]) -> str | None:
    """What reads a node's result whole, other than the next step in making the same mask."""
    for value in node.outputs:
        if value.is_output:
            return "is also returned whole"
        for reader in value.readers:
            if reader in region.makers or not (reader in remaining or reader.op.effects):
                continue
            op = reader.op
            if op.primitive.name not in VIEWS:
                return f"{op.name or op.primitive.name} at {place(op.source)} also reads it whole"
            if use := _other_use(reader, region, remaining):
                return use
    return None
