"""What the growth of a region is told, and how it refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jaxform import Op
from jaxform.graph import Node, Value

from ..terms.model import Dot
from ..terms.named_axes import Axes, Axis


class CannotTile(Exception):
    """The large arrays must be held whole. The message says why, if they are worth a mention."""


class Surroundings(NamedTuple):
    """What the replacements so far have done to a graph.

    Attributes:
        taken: The nodes that other regions compute.
        gone: The nodes that no longer run as they were written.
        kept: The values that the replacements read.
    """

    taken: set[Node]
    gone: set[Node]
    kept: set[Value]


class Choices(NamedTuple):
    """What the caller decides about a region.

    Attributes:
        side: Which operand of a matmul that is the seed brings the columns.
        choose_row: Picks the axis to cut, from the other operand's axes, given the columns.
        dot: Says how a matmul runs. It may raise `CannotTile`.
        unflattens: As for `Upstream`.
        noun: What to call the large arrays in a message.
        may_transpose: Whether some members may run on blocks of columns.
    """

    side: int
    choose_row: Callable[[Axes, Axes], Axis]
    dot: Callable[[Op], Dot]
    unflattens: bool
    noun: str
    may_transpose: bool = False


class NeedsColumns(CannotTile):
    """An operation mixes the rows, so the region might do with transposed members."""
