"""Recognising that the code around a seed repeats that around an earlier one, as equal layers do.

A search reads only some nodes, its *footprint*. If the nodes around another seed have the same
equations and the same wiring, a search there would give the same terms. So its outcome is the
earlier one, with each node and value changed for its twin.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import jax
import numpy as np

from jaxform import Op
from jaxform.graph import Node, Replacement, Value

from ..terms.model import Dot
from .choices import CannotTile, Surroundings
from .finding import Miss, Region
from .seeds import Seed

# Comparing two constants that are larger than this could take longer than the search.
_LARGEST_COMPARED = 2**16
# A seed is compared with at most this many earlier ones, the latest first.
_MOST_TRIED = 16


class Repeats:
    """The outcomes of the searches so far, for later seeds that are like theirs."""

    def __init__(self, around: Surroundings, dot: Callable[[Op, Op], Dot]) -> None:
        self._around, self._dot = around, dot
        self._earlier: dict[tuple[object, ...], list[Region | Miss]] = {}

    def remember(self, seed: Seed, found: Region | Miss) -> None:
        # A reason names a line of the user's code, which may differ between equal layers.
        has_reasons = found.reason if isinstance(found, Miss) else found.left_whole
        if not has_reasons:
            self._earlier.setdefault(_key(seed), []).append(found)

    def recall(self, seed: Seed) -> Region | Miss | None:
        for found in self._earlier.get(_key(seed), [])[: -_MOST_TRIED - 1 : -1]:
            twins = _Twins(found.footprint, _members(found), self._around)
            if twins.match(found.seed.node, seed.node) and self._has_same_matmuls(found, twins):
                return twins.of_outcome(found, seed)
        return None

    def _has_same_matmuls(self, found: Region | Miss, twins: _Twins) -> bool:
        """A matmul's scopes can change how it runs, and they are no part of its equation."""
        old, new = found.seed.node.op, twins.nodes[found.seed.node].op
        matmuls = (node for node in found.footprint if node.op.primitive.name == "dot_general")
        try:
            return all(self._dot(old, x.op) == self._dot(new, twins.nodes[x].op) for x in matmuls)
        except CannotTile:
            return False


def _key(seed: Seed) -> tuple[object, ...]:
    op = seed.node.op
    return seed.kind, seed.sides, seed.is_notable, op.primitive, op.in_types


def _members(found: Region | Miss) -> set[Node]:
    return found.members | {found.seed.node}


class _Twins:
    """A correspondence between a footprint, with its neighbours, and the nodes around a new seed.

    Args:
        members: The nodes of the footprint from which the search went forwards, to their readers.
    """

    def __init__(
        self, footprint: Collection[Node], members: Collection[Node], around: Surroundings
    ) -> None:
        self._footprint, self._members, self._around = footprint, members, around
        self.nodes: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}
        self._pending: list[tuple[Node, Node]] = []

    def match(self, old_seed: Node, new_seed: Node) -> bool:
        self._pair_nodes(old_seed, new_seed)
        while self._pending:
            if not self._match_node(*self._pending.pop()):
                return False
        is_complete = all(node in self.nodes for node in self._footprint)
        return is_complete and len({*self.values.values()}) == len(self.values)

    def of_outcome(self, found: Region | Miss, seed: Seed) -> Region | Miss:
        members, footprint = self._of_nodes(found.members), self._of_nodes(found.footprint)
        if isinstance(found, Miss):
            return Miss(seed, found.reason, members, footprint)
        return found._replace(
            seed=seed._replace(kind=found.seed.kind),
            members=members,
            matmuls=self._of_nodes(found.matmuls),
            makers=self._of_nodes(found.makers),
            replacements=[*map(self._of_replacement, found.replacements)],
            footprint=footprint,
        )

    def _of_nodes(self, nodes: Iterable[Node]) -> set[Node]:
        return {self.nodes[node] for node in nodes}

    def _of_replacement(self, old: Replacement) -> Replacement:
        results = [self.values[value] for value in old.results]
        operands = [self.values[value] for value in old.operands]
        return Replacement(results, operands, old.fn, old.at and self.nodes[old.at])

    def _pair_nodes(self, old: Node, new: Node) -> bool:
        """False if the old node has another twin. One in the footprint is compared later."""
        if old in self.nodes:
            return self.nodes[old] is new
        self.nodes[old] = new
        if old in self._footprint:
            self._pending.append((old, new))
        is_gone_alike = (old in self._around.gone) == (new in self._around.gone)
        return old.op.primitive is new.op.primitive and is_gone_alike

    def _match_node(self, old: Node, new: Node) -> bool:
        if old is not new and not _have_same_equation(old, new):
            return False
        values = zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True)
        if not all(self._match_value(*pair) for pair in values):
            return False
        outputs = zip(old.outputs, new.outputs, strict=True)
        return old not in self._members or all(self._match_readers(*pair) for pair in outputs)

    def _match_value(self, old: Value, new: Value) -> bool:
        if old in self.values:
            return self.values[old] is new
        self.values[old] = new
        if old.type != new.type or not _have_same_constant(old, new):
            return False
        if old.producer is None or new.producer is None:
            return old.producer is new.producer
        is_same_result = old.producer.outputs.index(old) == new.producer.outputs.index(new)
        return is_same_result and self._pair_nodes(old.producer, new.producer)

    def _match_readers(self, old: Value, new: Value) -> bool:
        if old.is_output != new.is_output or len(old.readers) != len(new.readers):
            return False
        if (old in self._around.kept) != (new in self._around.kept):
            return False
        return all(map(self._pair_nodes, old.readers, new.readers))


def _have_same_equation(old: Node, new: Node) -> bool:
    first, second = old.op, new.op
    # What these do along an axis depends on their bodies, or on where their indices come from.
    if first.kind or first.primitive.name.startswith(("gather", "scatter")):
        return False
    if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
        return False
    try:
        same_params = {*first.params.items()} == {*second.params.items()}
    except TypeError:  # A parameter is an array, or cannot be hashed for another reason.
        return False
    return same_params and first.settings == second.settings


def _have_same_constant(old: Value, new: Value) -> bool:
    """A constant may have become a number or a formula, and so be no operand."""
    first, second = (
        None if isinstance(value.constant, jax.core.Tracer) else value.constant
        for value in (old, new)
    )
    if first is second or first is None or second is None:
        return first is second
    if not isinstance(old.type.dtype, np.dtype) or old.type.size > _LARGEST_COMPARED:
        return False
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
