"""Finding the items that pass a test together, with few runs of the test."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def largest_subset(
    items: Sequence[T], accepts: Callable[[list[T]], bool], chosen: Sequence[T] = ()
) -> list[T]:
    """`chosen`, and as many of the items as can be added. A group that fails is tried in halves."""
    if not items or accepts([*chosen, *items]):
        return [*chosen, *items]
    if (middle := len(items) // 2) == 0:
        return [*chosen]
    return largest_subset(items[middle:], accepts, largest_subset(items[:middle], accepts, chosen))
