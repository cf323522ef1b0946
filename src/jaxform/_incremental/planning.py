"""Working back from the pieces that are wanted to the tasks that make them, and to the stores.

A value is computed at its new positions only. Where earlier ones are wanted too, it gets a store.
A value with no time is computed at just the positions that are wanted, so no mask is made whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from jaxform._analysis import dataflow
from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform.axes import Location
from jaxform.graph import Node, Value

from . import operations, shifts, stores, times
from .inlining import Timeline
from .operations import Cuts
from .pieces import NEW, Cut, Keys, Span, Task, TimePiece
from .stores import CacheArray

S = TypeVar("S", bound=CacheArray)


class TaskList:
    """The tasks that give some pieces.

    Args:
        keeps_costly: Whether the costly values that have no time come from the cache.

    Attributes:
        tasks: In the order of the user's program.
        stores: One for each array of the cache.
    """

    def __init__(
        self, timeline: Timeline, wanted: Sequence[TimePiece], *, keeps_costly: bool
    ) -> None:
        self._timeline, self._keeps_costly = timeline, keeps_costly
        self._stores: dict[Hashable, CacheArray] = {}
        self._writes: dict[TimePiece, Task] = {}
        self._readers: dict[Value, Node] = {}
        self.given = [self._given(value) for value in timeline.inputs]
        made, tasks = set(self.given), []
        pending: list[TimePiece | Task] = [*reversed(wanted)]
        while pending:
            x = pending.pop()
            if isinstance(x, Task):
                tasks.append(x)
            elif x not in made and not is_constant(x):
                task = self._writes[x] if x.store is not None else self._task(x)
                made.update(task.outputs)
                if task.node is not None:
                    self._readers.update(dict.fromkeys(task.node.inputs, task.node))
                pending += [task, *reversed(task.inputs)]
        self.tasks = sorted(tasks, key=_index)
        self.stores = [*self._stores.values()]

    def _given(self, value: Value) -> TimePiece:
        return TimePiece.of(value, ((time.location, NEW) for time in self._timeline.times(value)))

    def _task(self, piece: TimePiece) -> Task:
        value, node = piece.value, piece.value.producer
        cuts, own = dict(piece.cuts), self._timeline.times(value)
        if node and not cuts.keys() >= {time.location for time in own}:
            raise operations.refusal(node)
        if not own:
            return self._without_time(piece)
        if len(own) > 1 or self._is_passed_on(piece, own[0], cuts[own[0].location]):
            return self._computed(piece)
        # It may also be cut along an axis that only a mask or a table has given it.
        by_time = TimePiece.of(value, [(own[0].location, cuts[own[0].location])])
        cached = self._cached(by_time, own[0])
        if cached is None and node is not None and not self._has_state(node, own[0].location):
            return self._computed(piece)
        if piece != by_time:
            return operations.taken(piece, by_time)
        return cached or self._with_state(piece)

    def _without_time(self, piece: TimePiece) -> Task:
        value, node = piece.value, piece.value.producer
        is_kept = self._keeps_costly and value in self._timeline.costly and not _expands(value)
        if node and len(piece.cuts) > is_kept:
            return self._computed(piece)
        if piece.cuts:
            return operations.taken(piece, TimePiece(value))
        assert node is not None
        if not is_kept:
            return operations.whole(node)
        order = _batch_first(value, self._readers.get(value))
        store = self._store(value, lambda index: stores.Fixed(index, value, order))
        return Task([], [piece], store.read, node, uses_cache=True)

    def _computed(self, piece: TimePiece) -> Task:
        node = piece.value.producer
        assert node is not None
        signature = self._timeline.signature(node)
        own = {time.location for time in self._timeline.times(piece.value)}
        found: dict[tuple[Location, Cut], Cuts] = {}
        for at, cut in piece.cuts:
            cuts = operations.cuts_of(node, signature, piece, at, cut, at in own)
            if cuts is None and at in own and isinstance(cut, Keys):
                cuts = operations.with_margins(node, piece, at, cut)
            if cuts is not None and not any(_overlap(cuts, other) for other in found.values()):
                found[at, cut] = cuts
            elif at in own:
                raise operations.refusal(node)
        if len(found) < len(piece.cuts) or signature is None:
            return operations.taken(piece, TimePiece.of(piece.value, found))
        return operations.on_pieces(node, signature, [*found.values()])

    def _is_passed_on(self, piece: TimePiece, time: times.Time, cut: Cut) -> bool:
        """Whether it is better, or is only possible, to read an operand from the cache instead."""
        node = piece.value.producer
        if node is None or self._has_state(node, time.location):
            return False
        if isinstance(cut, Span):
            is_ahead = cut.offset > min(time.lead, 0)
            return is_ahead or shifts.stretches(node, time.location) is not None
        has_margins = bool(cut.before or cut.after)
        is_transpose = node.op.primitive.name == "transpose"
        return has_margins or is_transpose or len(piece.cuts) > 1 or _expands(piece.value)

    def _cached(self, piece: TimePiece, time: times.Time) -> Task | None:
        """None if the piece has only new positions."""
        value, ((at, cut),) = piece.value, piece.cuts
        newest = Span(min(time.lead, 0))
        if cut == newest:
            return None
        if isinstance(cut, Keys):
            size = cut.attention.window
            if cut != Keys(cut.attention) or newest != NEW:
                raise operations.refusal(self._readers[value])
            keys = self._store((value, size), lambda i: stores.KeysAndValues(i, value, at, size))
            return Task([self._written(keys, NEW)], [piece], keys.read, value.producer)
        history = self._store(value, lambda index: stores.History(index, value, at, 0))
        behind = cut.moved(-newest.offset)
        history.size = max(history.size, behind.extra - behind.offset)
        read = functools.partial(history.read, behind)
        return Task([self._written(history, newest)], [piece], read, value.producer)

    def _written(self, store: stores.KeysAndValues | stores.History, newest: Span) -> TimePiece:
        piece, new = (
            TimePiece(store.value, (), store.index),
            TimePiece(store.value, ((store.at, newest),)),
        )
        self._writes[piece] = Task([new], [piece], store.write, store.value.producer, True)
        return piece

    def _has_state(self, node: Node, at: Location) -> bool:
        is_reduction = node in self._timeline.attentions.of
        return is_reduction or node.op.primitive.name == "scan" or times.is_cumulative(node, at)

    def _with_state(self, piece: TimePiece) -> Task:
        """The new positions of a result of an operation that mixes them."""
        value, node, attentions = piece.value, piece.value.producer, self._timeline.attentions
        assert node is not None
        if node in attentions.of:
            signature = self._timeline.signature(node)
            assert signature is not None
            return operations.reduced(
                node, signature, attentions.reductions[node], attentions.of[node]
            )
        if node.op.primitive.name != "scan":
            total = self._store(node, lambda index: stores.Total(index, value, node))
            return Task([piece._replace(value=node.inputs[0])], [piece], total.run, node, True)
        carries, sliced = dataflow.carries(node.op.bodies[0]), times.sliced_operands(node)
        firsts = {carry.operand: node.inputs[carry.operand] for carry in carries}
        kept = [
            self._store((node, i), functools.partial(CacheArray, value=x))
            for i, x in firsts.items()
        ]
        inputs = [
            _by_step(x) if i in sliced else TimePiece(x)
            for i, x in enumerate(node.inputs)
            if i not in firsts
        ]
        outputs = [*map(_by_step, node.outputs[len(carries) :])]
        return Task(inputs, outputs, functools.partial(stores.run_scan, node, kept), node, True)

    def _store(self, key: Hashable, make: Callable[[int], S]) -> S:
        if key not in self._stores:
            self._stores[key] = make(len(self._stores))
        return self._stores[key]  # type: ignore[return-value]


def is_constant(piece: TimePiece) -> bool:
    return piece.value.constant is not None and not piece.cuts


def _index(task: Task) -> int:
    producer = task.outputs[0].value.producer
    return -1 if producer is None else producer.index


def _by_step(value: Value) -> TimePiece:
    return TimePiece(value, ((Location.along(value.type.shape, 0), NEW),))


def _overlap(first: Cuts, second: Cuts) -> bool:
    """Whether two cuts fall on one dimension of some array."""
    return any(a and b and a.dim == b.dim for (a, _), (b, _) in zip(first, second, strict=True))


def _expands(value: Value) -> bool:
    """Whether it is a view of a smaller value."""
    source = value
    while source.producer and source.producer.op.primitive.name in VIEWS | HINTS:
        source = source.producer.inputs[0]
    return source.type.size < value.type.size


def _batch_first(value: Value, reader: Node | None) -> list[int]:
    """The order of dimensions in which a batched matmul reads a value without transposing it."""
    batch: Sequence[int] = ()
    if reader is not None and reader.op.primitive.name == "dot_general":
        batch = reader.op.params["dimension_numbers"][1][reader.inputs.index(value)]
    return [*batch, *(dim for dim in range(value.type.ndim) if dim not in batch)]
