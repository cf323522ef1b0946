"""Named axes, which keep their identity through transposes, reshapes and broadcasts.

Each operation of a region starts with new axes, one for each label of its signature. Where two
operations share a value, their axes are unified, as a type checker unifies type variables. If one
has a dimension of 24 where the other has factors of 4 and 6, the first axis is split in two.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from jax import Array, lax

# What a symbolic length counts as, where only a rough size matters.
_SYMBOLIC_LENGTH = 8


@dataclasses.dataclass(eq=False, slots=True)
class Axis:
    """An axis of a computation, wherever it lies in an array.

    Attributes:
        size: Its length, which is never 1.
        parts: What it has turned out to be: another axis, or two if a reshape splits it.
        may_be_split: Whether devices may split it. A dimension can then only begin with it.
    """

    size: int
    parts: tuple[Axis, ...] = ()
    may_be_split: bool = False


Axes = tuple[Axis, ...]
# The axes in each dimension of an array, the slowest first. A dimension of size 1 has none.
Layout = tuple[Axes, ...]


def fresh(shape: Sequence[int]) -> Layout:
    """A new axis for each dimension."""
    return tuple(() if length == 1 else (Axis(length),) for length in shape)


@functools.cache
def numbered(number: int, length: int, may_be_split: bool = False) -> Axis:
    """The same axis for the same arguments, so that programs can be equal. Never split one."""
    return Axis(length, may_be_split=may_be_split)


def leaves(*groups: Iterable[Axis]) -> Axes:
    """The axes in order, with each one that has parts replaced by them."""
    pending = [axis for group in groups for axis in group][::-1]
    result = []
    while pending:
        axis = pending.pop()
        if axis.parts:
            pending.extend(reversed(axis.parts))
        else:
            result.append(axis)
    return tuple(result)


def share_any(first: Iterable[Axis], second: Iterable[Axis]) -> bool:
    """Whether two groups have an axis, or a part of one, in common."""
    return not set(leaves(first)).isdisjoint(leaves(second))


def has_repeats(axes: Iterable[Axis]) -> bool:
    """Whether an axis occurs twice, as it does in `x + x.T`."""
    every = leaves(axes)
    return len(set(every)) < len(every)


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def estimated_size(axes: Iterable[Axis]) -> int:
    """The number of elements, with a guess for each symbolic length."""
    return math.prod(axis.size if isinstance(axis.size, int) else _SYMBOLIC_LENGTH for axis in axes)


class Unifier:
    """The only thing that changes an axis. It keeps a journal, so each change can be undone."""

    def __init__(self) -> None:
        self.journal: list[Axis] = []

    def undo(self, length: int) -> None:
        """Go back to when the journal had this length."""
        while len(self.journal) > length:
            self.journal.pop().parts = ()

    def split(self, axis: Axis, outer: int) -> None:
        """Divide an axis in two, of which the slower has length `outer`."""
        self._resolve(axis, (Axis(outer), Axis(axis.size // outer)))

    def unify(self, new: Iterable[Axis], old: Iterable[Axis]) -> bool:
        """Record that two runs of axes cover the same elements in the same order.

        Returns:
            False if they have no common factorisation, as (2, 3) and (3, 2) have none. Then
            nothing has changed.
        """
        return self.unify_layouts([tuple(new)], [tuple(old)])

    def unify_layouts(self, new: Sequence[Axes], old: Sequence[Axes]) -> bool:
        """Unify each dimension, or else none."""
        start = len(self.journal)
        if all(map(self._unify, new, old)):
            return True
        self.undo(start)
        return False

    def _unify(self, new: Axes, old: Axes) -> bool:
        if size(new) != size(old):
            return False
        while new and old:
            new, old = leaves(new), leaves(old)
            a, b = new[0], old[0]
            if a.size == b.size:
                if a is not b:
                    self._resolve(a, (b,))
                new, old = new[1:], old[1:]
            elif b.size % a.size == 0:
                self.split(b, a.size)
            elif a.size % b.size == 0:
                self.split(a, b.size)
            else:
                return False
        return True

    def _resolve(self, axis: Axis, parts: Axes) -> None:
        axis.parts = parts
        self.journal.append(axis)


def arrange(x: Array, axes: Axes, layout: Sequence[Axes], lengths: Mapping[Axis, int]) -> Array:
    """An array with one dimension for each of `axes`, in another layout.

    It is broadcast along the axes that it lacks.
    """
    order = [axis for group in layout for axis in group]
    present = [axis for axis in order if axis in axes]
    x = lax.transpose(x, [axes.index(axis) for axis in present])
    if len(present) < len(order):
        x = lax.broadcast_in_dim(x, [lengths[a] for a in order], [*map(order.index, present)])
    return lax.reshape(x, [math.prod(lengths[axis] for axis in group) for group in layout])


def separate(axes: Axes) -> Layout:
    """The layout with one dimension for each axis."""
    return tuple((axis,) for axis in axes)
