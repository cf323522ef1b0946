"""Finding the mixtures of a graph, and saying why any that looks like one stays dense."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxform import Op, stage
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform._common import promotion
from jaxform._common.tables import place
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Graph, Node, Replacement, Value

from ..regions.choices import CannotTile
from ..regions.notes import Note
from ..regions.seeds import EXPERTS
from ..terms.model import Dot
from ..terms.named_axes import size
from ..terms.plans import Plan, Runner
from . import replacing, spellings, stacks
from .spellings import SpelledMixture

_Spelling = Callable[[Node, spellings.DotOf], SpelledMixture | None]
_NO_ZEROS = (
    "nothing proves that a gate is zero, with its derivative, for the experts that were not chosen"
)


class FoundMixture(NamedTuple):
    """A mixture that runs on its chosen tokens, with the nodes that it takes the place of."""

    replacement: Replacement
    nodes: set[Node]
    expert_count: int


class MixtureSearch:
    """Goes through a graph from its end, so that each mixture is taken from its last operation.

    Attributes:
        found: The mixtures.
        notes: Why each other layer of experts stays dense.
    """

    def __init__(
        self, graph: Graph, dot: Callable[[Op, Op], Dot], runner: Callable[[str, Plan], Runner]
    ) -> None:
        self._graph, self._dot, self._runner = graph, dot, functools.partial(runner, EXPERTS)
        self.found: list[FoundMixture] = []
        self._taken: set[Node] = set()
        self._reasons: dict[Node, str] = {}
        self._starts = [node for node in graph.nodes if stacks.has_stacked_weights(node)]
        self._after_choice = stacks.after_a_choice(graph)
        candidates = [*self._candidates()]
        shapes = (getattr(value.type, "shape", ()) for value in graph.inputs)
        if candidates and all(isinstance(length, int) for shape in shapes for length in shape):
            with promotion.standard():  # The masks that are traced here are thrown away.
                stage(functools.partial(self._try_each, candidates))
        self.notes = [*self._notes()]

    def _candidates(self) -> Iterator[tuple[Node, _Spelling]]:
        """Each operation that may end a mixture, the last first, with how to read it."""
        after_experts = {node for start in self._starts for node in stacks.following(start)}
        for node in reversed(self._graph.nodes):
            name, gather = node.op.primitive.name, stacks.gathered_weights(node)
            if name == "ragged_dot_general":
                yield node, spellings.ragged
            elif gather is not None:
                yield node, functools.partial(spellings.gathered, gather)
            elif node in after_experts and name == "gather":
                yield node, spellings.picked
            elif node in after_experts and name in ("dot_general", "reduce_sum"):
                yield node, spellings.gated
            if node in self._after_choice and _may_end_an_expert(node):
                yield node, spellings.single

    def _try_each(self, candidates: Sequence[tuple[Node, _Spelling]]) -> None:
        sums = [root for root, read in reversed(candidates) if read is spellings.gated]
        gated = set(spellings.with_zeros(sums))
        for root, read in candidates:
            if read is not spellings.gated or root in gated:
                self._try(root, read)

    def _try(self, root: Node, read: _Spelling) -> None:
        if root in self._taken or not has_inexact_dtype(root.outputs[0].type):
            return
        mixture = None
        try:
            mixture = read(root, functools.partial(self._dot, root.op))
            replacement = mixture and replacing.replacement(mixture, root, self._runner)
        except CannotTile as error:
            self._reasons.update(
                dict.fromkeys(mixture.region.absorbed if mixture else [root], str(error))
            )
            return
        if mixture and replacement:
            nodes = {node for node in mixture.region.absorbed if not _only_renames(node)}
            self.found.append(FoundMixture(replacement, nodes, size(mixture.region.expert)))
            self._taken |= nodes

    def _ends_a_mixture(self, matmul: Node) -> bool:
        """Whether it is an expert's last, and a router's choice meets its result."""
        is_gated = not self._after_choice.isdisjoint(stacks.following(matmul))
        return is_gated and stacks.is_last_of_a_mixture(matmul)

    def _notes(self) -> Iterator[Note]:
        """One for each dense layer, at its last matmul."""
        dense = [node for node in self._starts if node not in self._taken]
        ends = [x for x in dense if x in self._reasons or self._ends_a_mixture(x)]
        ends = [node for node in ends if not stacks.gives_scores(node)]
        for node in ends:
            if set(ends).isdisjoint(x for x in stacks.following(node) if x is not node):
                reason = self._reasons.get(node) or _other_reader(node) or _NO_ZEROS
                yield Note(node, EXPERTS, reason)


def _may_end_an_expert(node: Node) -> bool:
    """Whether it is a product or a matmul that is then added to the other experts' results."""
    if node.op.primitive.name not in ("dot_general", "mul", "select_n"):
        return False
    (value,) = node.outputs
    is_added = value.is_output or any(x.op.primitive.name == "add" for x in _readers(value))
    return is_added and value.type.ndim > 1


def _readers(value: Value) -> Iterator[Node]:
    """Those that do more than rename or cast it."""
    for reader in value.readers:
        if _only_renames(reader) or reader.op.primitive.name == "convert_element_type":
            yield from _readers(reader.outputs[0])
        else:
            yield reader


def _only_renames(node: Node) -> bool:
    return node.op.primitive.name in VIEWS | HINTS


def _other_reader(matmul: Node) -> str | None:
    """Why the results of all the experts are needed, if they are read in two ways."""
    value = matmul.outputs[0]
    while len(value.readers) == 1 and not value.is_output and not is_matmul(value.readers[0].op):
        if value.readers[0].outputs[0].type.size < value.type.size:
            return None
        value = value.readers[0].outputs[0]
    if value.is_output:
        return "the results of all the experts are returned, or leave a loop or a call"
    if len(value.readers) < 2:
        return None
    lines = " and ".join(dict.fromkeys(place(node.op.source) for node in value.readers))
    return f"the results of all the experts are read more than once, at {lines}"
