"""Where an axis lies in an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Location(NamedTuple):
    """A dimension that flattens `(outer, length, inner)`, with the axis in the middle.

    An axis need not have a dimension to itself. After an array of shape (batch, time, features)
    has been reshaped to (batch * time, features), time is at `Location(-2, batch, time, 1)`, and
    the batch is at `Location(-2, 1, batch, time)`.

    `dim` is negative, so it stays the same when a loop slices or stacks the array.
    """

    dim: int
    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, shape: Sequence[int], dim: int) -> Location:
        """That of an axis which is the whole of one dimension."""
        dim = dim - len(shape) if dim >= 0 else dim
        return cls(dim, 1, shape[dim], 1)

    @classmethod
    def within(cls, shape: Sequence[int], dim: int, run: Run) -> Location:
        """That of an axis which is a factor of one dimension."""
        outer = shape[dim] // run.stop
        return cls.along(shape, dim)._replace(outer=outer, length=run.length, inner=run.stride)

    @property
    def run(self) -> Run:
        return Run(self.inner, self.length)

    def resize(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        """The shape that the array would have if the axis had another length."""
        resized = list(shape)
        resized[self.dim] = self.outer * length * self.inner
        return tuple(resized)


# Where an axis is in each operand of an operation, and then in each result. None for an array that
# does not have it.
Alignment = tuple[Location | None, ...]


class Run(NamedTuple):
    """One digit of a flat index: `index // stride % length`."""

    stride: int
    length: int

    @property
    def stop(self) -> int:
        """The stride of the next digit."""
        return self.stride * self.length

    def overlap(self, other: Run) -> Run | None:
        """The longest digit that is a part of both, or None if they have none in common."""
        stride = _lcm(self.stride, other.stride)
        stop = _gcd(self.stop, other.stop)
        if stride is None or stop is None or stride == stop or not _divides(stride, stop):
            return None
        return Run(stride, stop // stride)

    def contains(self, other: Run) -> bool:
        return _divides(self.stride, other.stride) and _divides(other.stop, self.stop)


def _divides(a: int, b: int) -> bool:
    """With symbolic lengths, this is false unless it is certain."""
    return a != 0 and b % a == 0


def _lcm(a: int, b: int) -> int | None:
    if isinstance(a, int) and isinstance(b, int):
        return math.lcm(a, b)
    if _divides(a, b):
        return b
    return a if _divides(b, a) else None


def _gcd(a: int, b: int) -> int | None:
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    if _divides(a, b):
        return a
    return b if _divides(b, a) else None
