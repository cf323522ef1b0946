"""Following a linear layer's logits to the few numbers that a loss takes from each row."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from jaxform.graph import Node, Value

from . import axes, edits, labels, rows
from .axes import Placed
from .constants import Constants
from .edits import Offset, Scale
from .following import Follower, Objection, is_idle
from .labels import Choice

_INCREASING = "exp", "log", "stop_gradient"


class Kind(enum.Enum):
    LOGITS = enum.auto()
    SHIFTED = enum.auto()  # Each row has had one number added to it.
    TERMS = enum.auto()  # The exponentials of those.
    INCREASING = enum.auto()  # Some other increasing function of the logits.
    OTHER = enum.auto()
    CHOSEN = enum.auto()  # It is zero apart from the label's entry.


class State(NamedTuple):
    """The logits are the product after `edits`, and this value is the logits after `steps`."""

    kind: Kind
    axis: int
    edits: tuple[Scale | Offset, ...] = ()
    steps: tuple[rows.Step, ...] = ()


class Reading(NamedTuple):
    """An operation that ends the wide work, and the state of its operand."""

    node: Node
    state: State


class Logits(Follower[State]):
    """After `follow`, `choice` has the labels and the steps that lead to them."""

    def __init__(self, product: Node, constants: Constants, objection: Objection) -> None:
        super().__init__(product, constants, objection)
        self.readings: list[Reading] = []
        self.choice: tuple[Choice, State] | None = None
        self._sums: set[Value] = set()

    def noun(self, state: State) -> str:
        return "logits" if state.kind in (Kind.LOGITS, Kind.SHIFTED) else "probabilities"

    def step(self, node: Node, given: Sequence[State | None]) -> State | None:
        (position, state), *others = ((i, s) for i, s in enumerate(given) if s is not None)
        if not others and not position and self._ends(node, state):
            self.readings.append(Reading(node, state))
            return None
        if others or (found := self._continue(node, position, state)) is None:
            raise self.refusal(node)
        return found

    def _ends(self, node: Node, state: State) -> bool:
        name, dims = node.op.primitive.name, tuple(node.op.params.get("axes", ()))
        if state.kind is Kind.CHOSEN:
            return name == "reduce_sum" and state.axis in dims
        if name == "gather":
            return self._choose(labels.gathered(node, state.axis, self.constants), state)
        if name == "reduce_sum" and dims == (state.axis,) and state.kind is Kind.TERMS:
            self._sums.update(node.outputs)
            return True
        return (
            name in ("argmax", "reduce_max") and dims == (state.axis,) and state.kind != Kind.OTHER
        )

    def _choose(self, choice: Choice | None, state: State) -> bool:
        if choice is None or self.choice is not None:
            return False
        self.choice = choice, state
        return True

    def _continue(self, node: Node, position: int, state: State) -> State | None:
        name, kind = node.op.primitive.name, state.kind
        if name == "pvary":  # Its results would all vary, and the program's may not.
            return None
        if is_idle(node):
            return state
        if name in axes.MOVES or name == "slice":
            moved = rows.move(node, state.axis)
            return moved and state._replace(axis=moved[1], steps=(*state.steps, moved[0]))
        if len(node.outputs) != 1 or node.outputs[0].type.shape != node.inputs[position].type.shape:
            return None
        layout = axes.fresh(node.outputs[0].type.shape)
        edit = edits.read(node, position, layout, self.constants)
        if kind is Kind.LOGITS and isinstance(edit, Scale | Offset):
            own = axes.leaves(layout[state.axis]) if isinstance(edit, Offset) else ()
            if edit.by.axes in ((), own) and not depends_on(edit.by.value, self.product):
                return state._replace(edits=(*state.edits, edit))
        if step := rows.elementwise(node, position, layout, layout, state.axis):
            after = self._kind_after(name, edit, kind)
            return after and state._replace(kind=after, steps=(*state.steps, step))
        return self._times_one_hot(node, position, state, layout)

    def _kind_after(self, name: str, edit: edits.Edit | None, kind: Kind) -> Kind | None:
        if kind is Kind.CHOSEN:
            keeps_zeros = isinstance(edit, Scale) or (
                isinstance(edit, edits.Mask) and not edit.fill
            )
            return kind if keeps_zeros or name == "neg" else None
        if kind in (Kind.LOGITS, Kind.SHIFTED) and (name == "exp" or isinstance(edit, Offset)):
            return Kind.TERMS if name == "exp" else Kind.SHIFTED
        is_positive = isinstance(edit, Scale) and (edit.factor or edit.by.value in self._sums)
        is_increasing = is_positive or isinstance(edit, Offset) or name in _INCREASING
        return Kind.INCREASING if is_increasing and kind is not Kind.OTHER else Kind.OTHER

    def _times_one_hot(
        self, node: Node, position: int, state: State, layout: axes.Layout
    ) -> State | None:
        name = node.op.primitive.name
        if name == "mul":
            marks = node.inputs[1 - position]
        elif name == "select_n" and position == 2 and self.constants.scalar(node.inputs[1]) == 0:
            marks = node.inputs[0]
        else:
            return None
        found = labels.one_hot(Placed.operand(marks, layout), layout, state.axis, self.constants)
        if found is None or state.kind is Kind.CHOSEN or not self._choose(found[0], state):
            return None
        return state._replace(kind=Kind.CHOSEN, steps=(*state.steps, *found[1]))


def depends_on(value: Value, node: Node) -> bool:
    pending, seen = [value], set()
    while pending:
        producer = pending.pop().producer
        if producer is node:
            return True
        if producer is not None and producer.index > node.index and producer not in seen:
            seen.add(producer)
            pending += producer.inputs
    return False
