"""`Policy`: what a pass decides when a program runs on a selection of an axis.

Every choice here gives the same results. It only changes which arrays are made whole, and so what
the program costs. By default an operation runs on the selection whenever it can.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.typing import ArrayLike

from jaxform import Op

from .counters import Counter
from .locations import Alignment, Location
from .signatures import Signature

Notes = TypeVar("Notes", bound=Hashable)
# How an operation runs on pieces, given where the axis is in its array of some index.
Align = Callable[[int, Location], Alignment | None]


class Fact(NamedTuple, Generic[Notes]):
    """What is known of a value.

    Attributes:
        notes: What the policy keeps about it.
        location: Where it has the axis, if it is known to.
        is_selected: Whether only its piece is computed. Any other value can be computed whole.
        is_differentiated: Whether a derivative may pass through it.
        is_mixed: Whether it comes of an operation that needed more of the axis than the selection.
        is_gathered: Whether it is a carry, or a branch's result, that has had to be made whole.
        counter: What it counts along, if it is an `arange`.
    """

    notes: Notes
    location: Location | None = None
    is_selected: bool = False
    is_differentiated: bool = False
    is_mixed: bool = False
    is_gathered: bool = False
    counter: Counter | None = None


class Mode(enum.Enum):
    """How an operation runs."""

    WHOLE = enum.auto()  # On whole arrays, unless only pieces of its results are read.
    SELECTED = enum.auto()  # On pieces, which gives pieces.
    REDUCED = enum.auto()  # On pieces, whose results are then combined.
    NESTED = enum.auto()  # As the operations in its bodies do.
    CUSTOM = enum.auto()  # On pieces, with its custom derivative.
    PASSED = enum.auto()  # It returns several operands as they are.
    EMPTY = enum.auto()  # Its results have no elements, so it need not run.


class Step(NamedTuple):
    """How an operation runs, and where the axis is in its arrays if that is known."""

    mode: Mode
    alignment: Alignment = ()
    signature: Signature | None = None


class Policy(Generic[Notes]):
    """A subclass keeps notes of its own on each value, and may raise to refuse a program.

    Args:
        blank: The notes of a value about which there is nothing to say.
    """

    def __init__(self, blank: Notes) -> None:
        self._blank = blank

    def of_constant(self, value: ArrayLike) -> Notes:
        return self._blank

    def merge(
        self, op: Op, values: Sequence[Fact[Notes]], gathered: Sequence[Fact[Notes]]
    ) -> Notes:
        """The notes of what an operation makes of some values, with the `gathered` ones whole."""
        return self._blank

    def annotate(
        self, op: Op, step: Step, operands: Sequence[Fact[Notes]], results: Sequence[Fact[Notes]]
    ) -> Sequence[Fact[Notes]]:
        """The last word on the facts of the results of an operation that is not entered."""
        return results

    def is_costly(self, value: Fact[Notes]) -> bool:
        """Whether an operation that needs this selected value whole had better be whole itself."""
        return False

    def choose(self, op: Op, operands: Sequence[Fact[Notes]], align: Align) -> Alignment | None:
        """Follow the operand that would cost the most to have whole."""

        def cost(i: int) -> tuple[bool, bool, int]:
            return operands[i].is_selected, self.is_costly(operands[i]), op.in_types[i].size

        located = {i: fact.location for i, fact in enumerate(operands) if fact.location}
        options = (align(i, located[i]) for i in sorted(located, key=cost, reverse=True))
        return next(filter(None, options), None)

    def selects(self, op: Op, aligned: Sequence[Fact[Notes] | None], notes: Notes) -> bool:
        """Whether an operation that can run on pieces does.

        `aligned` has None for each operand that has the axis somewhere else than the operation
        needs it. `notes` are those that the results would get.
        """
        return any(fact and fact.is_selected for fact in aligned)

    def may_select_join(self, paths: Sequence[Fact[Notes]]) -> bool:
        """Whether a carry, or a branch's result, stays selected if only some of its paths are."""
        return True

    def is_made_on_demand(self, value: Fact[Notes]) -> bool:
        """Whether a value that could be whole is made in pieces, if only those are read."""
        return True
