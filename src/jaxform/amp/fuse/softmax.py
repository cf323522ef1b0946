"""Following attention's scores through a softmax, however it is written, to the values."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxform._common.primitives import ELEMENTWISE
from jaxform.graph import Node, Value

from . import axes, edits
from .axes import Axes, Layout, Placed
from .edits import Condition, Edit, Mask, Scale
from .following import Follower, Miss, is_idle


class Kind(enum.Enum):
    SCORES = "scores"
    PEAK = "scores' maxima"  # Or any function of them: subtracting it changes no softmax.
    TERMS = "exponentials"
    SUM = "sums of exponentials"
    INVERSE = "reciprocals of the sums"
    LOG_SUM = "logarithms of the sums"
    LOG_WEIGHTS = "logarithms of the weights"
    WEIGHTS = "weights"
    MIXED = "sums of values"  # They have yet to be divided by the sum.


_ROWS = (Kind.PEAK, Kind.SUM, Kind.INVERSE, Kind.LOG_SUM)


class State(NamedTuple):
    """What a value is, and what has been done to it.

    Attributes:
        edits: Those of the scores.
        peak: What has been subtracted from them.
        zeroed: The conditions of their masks that have been applied to the weights again.
        kept: Other conditions, as of dropout, without which a weight has been made zero.
        gain: What the weights have been multiplied by.
    """

    kind: Kind
    layout: Layout
    edits: tuple[Edit, ...] = ()
    peak: Placed | None = None
    zeroed: tuple[Condition, ...] = ()
    kept: tuple[Condition, ...] = ()
    gain: float = 1.0

    def to(self, kind: Kind) -> State:
        return self._replace(kind=kind)

    def is_from(self, other: State) -> bool:
        """Whether the two come from the same exponentials."""
        return self.edits == other.edits and _same(self.peak, other.peak)


def _same(a: Placed | None, b: Placed | None) -> bool:
    return a is b or (a is not None and b is not None and (a.value, a.axes) == (b.value, b.axes))


def multiplied(node: Node, side: int, layout: Layout) -> tuple[Layout, Axes, Layout]:
    """Given one operand's layout: the other's, the contracted axes, and the result's layout."""
    contracted, batch = node.op.params["dimension_numbers"]
    other = list(axes.fresh(node.inputs[1 - side].type.shape))
    for dims in (contracted, batch):
        for own, theirs in zip(dims[side], dims[1 - side], strict=True):
            other[theirs] = layout[own]
    both = [layout, tuple(other)][:: 1 - 2 * side]
    free = (
        a for i in (0, 1) for d, a in enumerate(both[i]) if d not in (*contracted[i], *batch[i])
    )
    result = (*(layout[d] for d in batch[side]), *free)
    return tuple(other), tuple(a for d in contracted[side] for a in layout[d]), result


class Softmax(Follower[State]):
    """After `follow`, its attributes describe the attention.

    Attributes:
        keys: The axes that the softmax sums over.
        weights: The state of what multiplies the values.
        mixer: That product.
        values: Its other operand.
        result: The normalised product.
    """

    keys: Axes | None = None
    weights: State
    mixer: Node | None = None
    values: Placed
    result: Placed | None = None

    def noun(self, state: State) -> str:
        return state.kind.value

    def step(self, node: Node, given: Sequence[State | None]) -> State | None:
        name = node.op.primitive.name
        (position, state), *others = ((i, s) for i, s in enumerate(given) if s is not None)
        if name == "dot_general" and not others:
            found = self._mix(node, position, state)
        elif name in axes.MOVES:
            found = self._move(node, state)
        elif is_idle(node):
            found = state
        elif name in ("reduce_max", "reduce_sum"):
            found = self._reduce(node, state)
        elif state.kind is Kind.PEAK and all(s.kind is Kind.PEAK for _, s in others):
            found = self._of_peaks(node, given)
        elif others:
            found = self._combine(node, state, others[0][1]) if len(given) == 2 else None
        else:
            found = self._change(node, position, state)
        if found is None:
            raise self.refusal(node)
        if found.kind is Kind.WEIGHTS and self.mixer and self._is_after_mixer(node, given):
            if self.result is not None:
                raise self.refusal(node)
            self.result = Placed(node.outputs[0], found.layout)
            return None
        return found

    def _is_after_mixer(self, node: Node, given: Sequence[State | None]) -> bool:
        return node is self.mixer or any(s and s.kind is Kind.MIXED for s in given)

    def _move(self, node: Node, state: State) -> State | None:
        layout = axes.after(node, state.layout)
        is_whole = node.outputs[0].type.size == node.inputs[0].type.size
        if layout is None or not (is_whole or state.kind in _ROWS):
            return None
        return state._replace(layout=layout)

    def _reduce(self, node: Node, state: State) -> State | None:
        dims = node.op.params["axes"]
        layout = tuple(a for d, a in enumerate(state.layout) if d not in dims)
        if node.op.primitive.name == "reduce_max":
            return State(Kind.PEAK, layout) if state.kind is Kind.SCORES else None
        summed = axes.leaves(*(state.layout[d] for d in dims))
        if state.kind is not Kind.TERMS or not self._are_keys(summed):
            return None
        if state.peak and set(state.peak.axes) & set(summed):
            raise Miss("the maximum that is subtracted is taken over another axis")
        return state._replace(kind=Kind.SUM, layout=layout)

    def _are_keys(self, summed: Axes) -> bool:
        self.keys = summed if self.keys is None else self.keys
        return set(axes.leaves(summed)) == set(axes.leaves(self.keys))

    def _of_peaks(self, node: Node, given: Sequence[State | None]) -> State | None:
        if node.op.primitive.name not in (*ELEMENTWISE, "stop_gradient"):
            return None
        pairs = list(zip(node.inputs, given, strict=True))
        widest = max((s for s in given if s), key=lambda s: len(axes.leaves(*s.layout)))
        is_plain = all(
            axes.is_aligned(s.layout, widest.layout) if s else self.constants.scalar(v) is not None
            for v, s in pairs
        )
        rank = node.outputs[0].type.ndim
        return widest._replace(layout=widest.layout or ((),) * rank) if is_plain else None

    def _change(self, node: Node, position: int, state: State) -> State | None:
        """An operation that reads only one followed value."""
        name, kind = node.op.primitive.name, state.kind
        if name == "exp" and kind in (Kind.SCORES, Kind.LOG_WEIGHTS):
            return state.to(Kind.TERMS if kind is Kind.SCORES else Kind.WEIGHTS)
        if kind is Kind.SUM:
            is_inverse = (name == "integer_pow" and node.op.params["y"] == -1) or (
                name == "div" and position == 1 and self.constants.scalar(node.inputs[0]) == 1
            )
            to = Kind.INVERSE if is_inverse else {"log": Kind.LOG_SUM, "abs": kind}.get(name)
            return to and state.to(to)
        if node.outputs[0].type.shape != node.inputs[position].type.shape:
            return None
        edit = edits.read(node, position, state.layout, self.constants)
        if edit is not None and kind is Kind.SCORES:
            if state.peak and isinstance(edit, Scale):  # Adding the peak back no longer undoes it.
                state = state._replace(peak=state.peak._replace(value=node.outputs[0]))
            return state._replace(edits=(*state.edits, edit))
        if isinstance(edit, Scale) and kind is Kind.WEIGHTS:
            if edit.factor is not None:
                return state._replace(gain=state.gain * edit.factor)
            by, factor = (edit.by, 1.0) if edit.divides else edits.unscaled(edit.by, self.constants)
            edit, state = edit._replace(by=by), state._replace(gain=state.gain * factor)
        if isinstance(edit, Scale) and not edit.divides and _is_boolean(edit.by.value):
            edit = Mask(tuple(edits.conditions(Condition(edit.by, False), self.constants)), 0.0)
        if isinstance(edit, Mask) and edit.fill == 0:
            return self._zero(state, edit.conditions)
        return None

    def _zero(self, state: State, conditions: tuple[Condition, ...]) -> State | None:
        """Zeros in the exponentials are a mask. In the weights, they repeat one or are dropout."""
        masks = [edit for edit in state.edits if isinstance(edit, Mask)]
        if state.kind is Kind.TERMS:
            last = masks[-1].conditions if masks and masks[-1].fill == -math.inf else ()
            if all(condition.is_among(last) for condition in conditions):
                return state
            return state._replace(edits=(*state.edits, Mask(conditions, -math.inf)))
        if state.kind is not Kind.WEIGHTS:
            return None
        known = tuple(condition for mask in masks for condition in mask.conditions)
        if all(c.is_among(known) for c in conditions):
            return state._replace(zeroed=(*state.zeroed, *conditions))
        return state._replace(kept=(*state.kept, *conditions))

    def _combine(self, node: Node, a: State, b: State) -> State | None:
        """An operation on two followed values."""
        name, other = node.op.primitive.name, node.inputs[1]
        if name in ("add", "mul") and a.kind in (Kind.PEAK, Kind.INVERSE):
            a, b, other = b, a, node.inputs[0]
        if not axes.is_aligned(b.layout, a.layout):
            return None
        peak = Placed(other, b.layout).source() if b.kind is Kind.PEAK else None
        match name, a.kind, b.kind:
            case "sub", Kind.SCORES, Kind.PEAK if a.peak is None:
                return a._replace(peak=peak)
            case "add", Kind.LOG_SUM, Kind.PEAK if _same(a.peak, peak):
                return a._replace(peak=None)
            case "sub", Kind.SCORES, Kind.LOG_SUM if a.is_from(b):
                return a.to(Kind.LOG_WEIGHTS)
            case ("div", Kind.TERMS | Kind.MIXED, Kind.SUM) if a.is_from(b):
                return a.to(Kind.WEIGHTS)
            case ("mul", Kind.TERMS | Kind.MIXED, Kind.INVERSE) if a.is_from(b):
                return a.to(Kind.WEIGHTS)
        return None

    def _mix(self, node: Node, side: int, state: State) -> State | None:
        if state.kind not in (Kind.TERMS, Kind.WEIGHTS) or self.mixer is not None:
            return None
        self.check_product(node)
        values, summed, layout = multiplied(node, side, state.layout)
        if not self._are_keys(summed):
            raise Miss("the softmax is not over the axis that the values are summed over")
        self.mixer, self.weights, self.values = node, state, Placed(node.inputs[1 - side], values)
        kind = Kind.MIXED if state.kind is Kind.TERMS else Kind.WEIGHTS
        return state._replace(kind=kind, layout=layout)


def _is_boolean(value: Value) -> bool:
    """Whether it holds only zeros and ones."""
    node = value.producer
    is_cast = node is not None and node.op.primitive.name == "convert_element_type"
    return is_cast and node is not None and node.inputs[0].type.dtype == bool
