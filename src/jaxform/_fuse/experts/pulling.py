"""Following a mixture's summand backwards, to write its experts' equations as terms."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Sequence

import jax

from jaxform import Op
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import ELEMENTWISE, VIEWS
from jaxform.graph import Node, Value

from ..regions.lifting import Lifted
from ..regions.upstream import Upstream
from ..terms.model import Dot, Matmul, Outside, Term
from ..terms.named_axes import Axes, Layout, leaves

# An expert has at most this many operations.
_LARGEST_EXPERT = 512


def only_for(root: Node, kept: Collection[Value]) -> set[Node]:
    """A node, and those whose results nothing else needs. The values in `kept` are needed."""
    nodes, latest_first = {root}, list[tuple[int, Node]]()
    queued: set[Node | None] = {None}

    def queue_producers(node: Node) -> None:
        for producer in {value.producer for value in node.inputs} - queued:
            assert producer is not None
            queued.add(producer)
            heapq.heappush(latest_first, (-producer.index, producer))

    queue_producers(root)
    while latest_first and len(nodes) < _LARGEST_EXPERT:
        _, node = heapq.heappop(latest_first)
        is_needed = any(value.is_output or value in kept for value in node.outputs)
        readers = (reader for value in node.outputs for reader in value.readers)
        if not is_needed and not node.op.effects and nodes.issuperset(readers):
            nodes.add(node)
            queue_producers(node)
    return nodes


class Experts(Upstream):
    """Makes the terms of the operations that only one sum reads.

    Args:
        root: The operation that ends the experts.
        kept: The values that say which are chosen.
        dot: Says how a matmul runs. It may raise `CannotTile`.

    Attributes:
        tokens: The axes along which the choice varies.
        expert: The axis of the experts, unless there is only one.
    """

    def __init__(self, root: Node, kept: Collection[Value], dot: Callable[[Op], Dot]) -> None:
        super().__init__(root.op.settings)
        self._dot, self._own = dot, only_for(root, kept)
        self.tokens: Axes = ()
        self.expert: Axes = ()
        self._summed: dict[Hashable, Axes] = {}
        self._after_start: set[Node] = set()
        for node in sorted(self._own, key=lambda node: node.index):
            producers = (value.producer for value in node.inputs)
            if self.is_start(node) or not self._after_start.isdisjoint(producers):
                self._after_start.add(node)

    def is_start(self, node: Node) -> bool:
        """Whether an expert's equations may begin here. What comes before is an operand."""
        return is_matmul(node.op) or node.op.primitive.name == "random_bits"

    def is_of_pairs(self, axes: Axes) -> bool:
        """Whether an array along these axes has something for each pair of token and expert."""
        own = set(leaves(axes))
        return own >= set(leaves(self.expert)) and not own.isdisjoint(leaves(self.tokens))

    def member(self, value: Value, layout: Layout) -> Term | None:
        """A value that is read twice, as by two slices, is still computed only once."""
        earlier = self.pulled_as(value) if value.producer in self._after_start else None
        is_same = earlier is not None and self.unifier.unify_layouts(layout, earlier[0])
        return earlier[1] if earlier and is_same else None

    def build(self, node: Node, lifted: Lifted, inputs: Sequence[Term]) -> Sequence[Term]:
        results = lifted.build(*inputs)
        return [self.layer(x, node) if self._is_own_matmul(x, node) else x for x in results]

    def layer(self, matmul: Term, node: Node) -> Term:
        """Two layers that read the same tokens sum along one axis, so those are gathered once."""
        summed = leaves(matmul.over)
        for x in matmul.inputs:
            if isinstance(x, Outside) and x.has(self.tokens):
                kept = tuple(None if axis in summed else axis for axis in leaves(x.axes))
                self.unifier.unify(self._summed.setdefault((x.value, kept), x.axes), x.axes)
        return matmul.but(dot=self._dot(node.op))

    def is_worth_following(self, value: Value, layout: Layout, depth: int) -> bool:
        node = value.producer
        if node in self._after_start and self.is_of_pairs(leaves(*layout)):
            return depth < _LARGEST_EXPERT // 8
        if node in self._own and self._prepares_weights(value, layout):
            return True
        return super().is_worth_following(value, layout, depth)

    def narrows(self, node: Node) -> bool:
        """A slice of an expert's features runs as it is, or it would copy the weights."""
        return node not in self._after_start

    def _is_own_matmul(self, x: Term, node: Node) -> bool:
        return isinstance(x, Matmul) and node.op.primitive.name == "dot_general"

    def _prepares_weights(self, value: Value, layout: Layout) -> bool:
        """Such as a cast or a scale, which need be applied only to the experts that are chosen."""
        node, axes = value.producer, set(leaves(*layout))
        is_weight = bool(self.expert) and axes > set(leaves(self.expert))
        is_cheap = node is not None and node.op.primitive.name in ELEMENTWISE | VIEWS
        return is_weight and is_cheap and axes.isdisjoint(leaves(self.tokens))


def are_same(first: Value, second: Value, depth: int = 8) -> bool:
    """Whether two values are computed alike from the same ones, as `w[ids]` redoes its indices."""
    if first is second:
        return True
    a, b = first.producer, second.producer
    if a is None or b is None:
        constants = first.constant, second.constant
        are_numbers = not any(x is None or isinstance(x, jax.core.Tracer) for x in constants)
        return are_numbers and not first.type.shape and bool(constants[0] == constants[1])
    is_alike = a.op.primitive is b.op.primitive and first.type == second.type
    if not depth or not is_alike or a.op.bodies or a.op.effects or a.op.params != b.op.params:
        return False
    pairs = zip(a.inputs, b.inputs, strict=True)
    is_same_result = a.outputs.index(first) == b.outputs.index(second)
    return is_same_result and all(are_same(x, y, depth - 1) for x, y in pairs)
