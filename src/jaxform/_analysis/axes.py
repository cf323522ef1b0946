"""Named axes, which keep their identity through transposes, reshapes and broadcasts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

from jax import Array, lax


@dataclasses.dataclass(eq=False, slots=True)
class Axis:
    """An axis of a computation, wherever it lies in an array.

    Attributes:
        size: Its length, which is never 1.
        parts: What it has turned out to be: another axis, or two if a reshape splits it.
    """

    size: int
    parts: tuple[Axis, ...] = ()


Axes = tuple[Axis, ...]
# The axes in each dimension of an array, the slowest first. A dimension of size 1 has none.
Layout = tuple[Axes, ...]


def fresh(shape: Sequence[int]) -> Layout:
    """A new axis for each dimension."""
    return tuple(() if length == 1 else (Axis(length),) for length in shape)


@functools.cache
def numbered(number: int, length: int) -> Axis:
    """The same axis for the same arguments, so that programs can be equal. Never split one."""
    return Axis(length)


def leaves(*groups: Iterable[Axis]) -> Axes:
    """The axes in order, with each one that has parts replaced by them."""
    pending, result = [axis for group in groups for axis in group][::-1], []
    while pending:
        axis = pending.pop()
        if axis.parts:
            pending.extend(reversed(axis.parts))
        else:
            result.append(axis)
    return tuple(result)


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def estimated_size(axes: Iterable[Axis]) -> int:
    """The number of elements, counting a symbolic length as 8."""
    return math.prod(axis.size if isinstance(axis.size, int) else 8 for axis in axes)


def split(axis: Axis, outer: int) -> None:
    """Divide an axis in two, of which the slower has length `outer`."""
    axis.parts = Axis(outer), Axis(axis.size // outer)


def unify(new: Iterable[Axis], old: Iterable[Axis]) -> bool:
    """Record that two runs of axes cover the same elements in the same order.

    Returns:
        False if they have no common factorisation, as (2, 3) and (3, 2) have none. Then no axis
        has been identified with another.
    """
    sides = [list(leaves(new)), list(leaves(old))]
    if size(sides[0]) != size(sides[1]):
        return False
    pairs = []
    while sides[0] and sides[1]:
        a, b = sides[0][0], sides[1][0]
        if a.size == b.size:
            pairs.append((sides[0].pop(0), sides[1].pop(0)))
            continue
        if b.size % a.size == 0:
            split(b, a.size)
        elif a.size % b.size == 0:
            split(a, b.size)
        else:
            return False
        sides = [list(leaves(side)) for side in sides]
    for a, b in pairs:
        if a.parts or b.parts:
            unify([a], [b])
        elif a is not b:
            a.parts = (b,)
    return True


def unify_layouts(new: Layout, old: Layout) -> bool:
    return all(unify(a, b) for a, b in zip(new, old, strict=True))


def arrange(x: Array, axes: Axes, layout: Sequence[Axes], shape: dict[Axis, int]) -> Array:
    """An array with one dimension for each of `axes`, in another layout.

    It is broadcast along the axes that it lacks. `shape` gives the length of each.
    """
    order = [axis for group in layout for axis in group]
    present = [axis for axis in order if axis in axes]
    x = lax.transpose(x, [axes.index(axis) for axis in present])
    if len(present) < len(order):
        x = lax.broadcast_in_dim(x, [shape[a] for a in order], [*map(order.index, present)])
    return lax.reshape(x, [math.prod(shape[axis] for axis in group) for group in layout])


def separate(axes: Axes) -> Layout:
    """The layout with one dimension for each axis."""
    return tuple((axis,) for axis in axes)
