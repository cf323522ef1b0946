"""Following an array's axes through transposes, reshapes and broadcasts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxform._common.primitives import names
from jaxform.graph import Node, Value

# These give their operand back. What they say about a value ends with it, if it is fused away.
HINTS = names("copy layout_constraint name pvary reshard sharding_constraint")
MOVES = names("broadcast_in_dim reshape squeeze transpose")


@dataclasses.dataclass(eq=False)
class Axis:
    """An axis of the computation, wherever it lies in an array. A reshape may split it."""

    size: int
    parts: tuple[Axis, ...] = ()


Axes = tuple[Axis, ...]
# The axes in each dimension of an array. A dimension with none has size 1, or is a broadcast.
Layout = tuple[Axes, ...]


def fresh(shape: Sequence[int]) -> Layout:
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def leaves(*groups: Iterable[Axis]) -> Axes:
    """The axes in order, with each one that has been split replaced by its parts."""
    each = (axis for group in groups for axis in group)
    return tuple(leaf for axis in each for leaf in (leaves(axis.parts) or (axis,)))


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def is_aligned(part: Layout, whole: Layout) -> bool:
    """Whether broadcasting `part` puts each of its axes where `whole` has it."""
    return all(not a or leaves(a) == leaves(b) for a, b in zip(part, whole, strict=False))


def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """The layout after a reshape, or None if that cuts across an axis."""
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        kept = (axes for axes, n in zip(layout, old, strict=True) if n != 1)
        return tuple(() if n == 1 else next(kept) for n in new)
    if any(size(axes) != n for axes, n in zip(layout, old, strict=True)):
        return None
    pending, result = list(leaves(*layout)), []
    for wanted in new:
        group: list[Axis] = []
        while wanted != 1:
            axis = pending.pop(0)
            if not _divides(axis.size, wanted):
                if not _divides(wanted, axis.size):
                    return None
                axis.parts = Axis(wanted), Axis(axis.size // wanted)
                axis, pending = axis.parts[0], [axis.parts[1], *pending]
            group.append(axis)
            wanted //= axis.size
        result.append(tuple(group))
    return tuple(result)


def _divides(a: int, b: int) -> bool:
    return a != 0 and b % a == 0


def after(node: Node, layout: Layout) -> Layout | None:
    """The layout of the result of one of `MOVES`, given its operand's."""
    name, params = node.op.primitive.name, node.op.params
    old, new = node.inputs[0].type.shape, node.outputs[0].type.shape
    if name == "transpose":
        return tuple(layout[i] for i in params["permutation"])
    if name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], layout, strict=True))
        return tuple(placed.get(i, ()) for i in range(len(new)))
    return None if params.get("dimensions") and name == "reshape" else reshaped(layout, old, new)


def before(node: Node, layout: Layout) -> Layout | None:
    """The layout of the operand of one of `MOVES`, given its result's."""
    name, params = node.op.primitive.name, node.op.params
    old, new = node.inputs[0].type.shape, node.outputs[0].type.shape
    if name == "transpose":
        return tuple(layout[params["permutation"].index(i)] for i in range(len(old)))
    if name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], old, strict=True)
        return tuple(() if n == 1 else layout[i] for i, n in pairs)
    return None if params.get("dimensions") and name == "reshape" else reshaped(layout, new, old)


class Placed(NamedTuple):
    """A value whose dimensions have been named."""

    value: Value
    layout: Layout

    @classmethod
    def operand(cls, value: Value, layout: Layout) -> Placed:
        """An operand of an elementwise operation whose result has `layout`."""
        pairs = zip(layout, value.type.shape, strict=False)
        return cls(value, tuple(() if n == 1 else axes for axes, n in pairs))

    @property
    def axes(self) -> Axes:
        return leaves(*self.layout)

    def source(self) -> Placed:
        """The smallest array that this one is a rearrangement or a broadcast of."""
        current = self
        while (node := current.value.producer) is not None:
            name = node.op.primitive.name
            if name in MOVES:
                layout = before(node, current.layout)
            else:
                is_idle = name == "convert_element_type" and _keeps_dtype(node)
                layout = current.layout if is_idle or name in ("copy", "pvary") else None
            if layout is None:
                break
            current = Placed(node.inputs[0], layout)
        return current

    def arrange(self, x: Array, target: Sequence[Iterable[Axis]], *, full: bool = False) -> Array:
        """`x`, which is this value, with the axes in `target`.

        A dimension along which it does not vary has size 1, unless `full`.
        """
        own, groups = self.axes, [leaves(group) for group in target]
        order = leaves(*groups)
        x = x.reshape([axis.size for axis in own])
        x = x.transpose([own.index(axis) for axis in order if axis in own])
        kept = [group if full or any(a in own for a in group) else () for group in groups]
        x = x.reshape([axis.size if axis in own else 1 for axis in leaves(*kept)])
        x = jnp.broadcast_to(x, [axis.size for axis in leaves(*kept)])
        return x.reshape([size(group) for group in kept])


def _keeps_dtype(node: Node) -> bool:
    return node.inputs[0].type.dtype == node.outputs[0].type.dtype
