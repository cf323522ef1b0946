"""What may happen to a product's result before a softmax: scales, offsets and masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxform.graph import Node

from . import axes
from .axes import Layout, Placed
from .constants import Constants


class Scale(NamedTuple):
    """A multiplication or a division. `factor` is what it multiplies by, if positive and known."""

    by: Placed
    divides: bool
    factor: float | None

    def apply(self, x: Array, arranged: Callable[[Placed], Array]) -> Array:
        if self.factor is not None:
            return x * self.factor
        by = arranged(self.by).astype(x.dtype)
        return x / by if self.divides else x * by


class Offset(NamedTuple):
    by: Placed
    sign: int

    def apply(self, x: Array, arranged: Callable[[Placed], Array]) -> Array:
        by = arranged(self.by).astype(x.dtype)
        return x + by if self.sign > 0 else x - by


class Condition(NamedTuple):
    """It holds where `of` is not zero, or with `is_negated` where it is."""

    of: Placed
    is_negated: bool

    def holds(self, arranged: Callable[[Placed], Array]) -> Array:
        x = arranged(self.of).astype(bool)
        return ~x if self.is_negated else x

    def is_among(self, others: tuple[Condition, ...]) -> bool:
        return any(
            (self.of.value, self.of.axes, self.is_negated) == (c.of.value, c.of.axes, c.is_negated)
            for c in others
        )


class Mask(NamedTuple):
    """Puts `fill` wherever one of the conditions fails."""

    conditions: tuple[Condition, ...]
    fill: float

    def apply(self, x: Array, arranged: Callable[[Placed], Array]) -> Array:
        for condition in self.conditions:
            x = jnp.where(condition.holds(arranged), x, self.fill)
        return x


Edit = Scale | Offset | Mask


def read(node: Node, position: int, layout: Layout, constants: Constants) -> Edit | None:
    """What `node` does to its operand at `position`, if it is an edit."""
    name = node.op.primitive.name
    if name == "select_n" and len(node.inputs) == 3 and position:
        fill = constants.scalar(node.inputs[3 - position])
        which = Condition(Placed.operand(node.inputs[0], layout), position == 1)
        return None if fill is None else Mask(tuple(conditions(which, constants)), fill)
    if name not in ("add", "mul") and (position or name not in ("sub", "div")):
        return None
    other = Placed.operand(node.inputs[1 - position], layout).source()
    if name in ("add", "sub"):
        return Offset(other, 1 if name == "add" else -1)
    known = constants.scalar(other.value)
    if known is None or not 0 < known < math.inf:
        return Scale(other, name == "div", None)
    return Scale(other, name == "div", 1 / known if name == "div" else known)


def unscaled(x: Placed, constants: Constants) -> tuple[Placed, float]:
    """The array that `x` is a positive constant times, and that constant."""
    node = x.value.producer
    if node is None or node.op.primitive.name not in ("mul", "div"):
        return x, 1.0
    for position, value in enumerate(node.inputs):
        edit = read(node, position, x.layout, constants)
        if isinstance(edit, Scale) and edit.factor is not None:
            inner, factor = unscaled(Placed.operand(value, x.layout).source(), constants)
            return inner, factor * edit.factor
    return x, 1.0


def conditions(whole: Condition, constants: Constants) -> Iterator[Condition]:
    """Split a condition into the simplest ones that all must hold."""
    placed, is_negated = whole.of.source(), whole.is_negated
    node = placed.value.producer
    name = node.op.primitive.name if node else None
    operands = [Placed.operand(v, placed.layout) for v in node.inputs] if node else []
    is_boolean = placed.value.type.dtype == bool
    parts: list[Condition] = []
    if is_boolean and name == ("or" if is_negated else "and"):
        parts = [Condition(x, is_negated) for x in operands]
    elif is_boolean and name == "not":
        parts = [Condition(operands[0], not is_negated)]
    elif name == "convert_element_type" and (is_boolean or operands[0].value.type.dtype == bool):
        parts = [Condition(operands[0], is_negated)]
    elif name in ("eq", "ne") and constants.scalar(operands[1].value) == 0:
        parts = [Condition(operands[0], is_negated != (name == "eq"))]
    elif name in axes.HINTS:
        parts = [Condition(operands[0], is_negated)]
    for part in parts:
        yield from conditions(part, constants)
    known = None if parts else constants.scalar(placed.value)
    if not parts and (known is None or bool(known) == is_negated):
        yield Condition(placed, is_negated)


def operands(edit: Edit) -> list[Placed]:
    """The values that `edit.apply` reads."""
    if isinstance(edit, Mask):
        return [condition.of for condition in edit.conditions]
    return [] if isinstance(edit, Scale) and edit.factor is not None else [edit.by]
