"""Choosing, for each operation of a region, whether it runs on blocks of rows or of columns.

A maximum down the columns needs all the rows, so it runs *transposed*: in a loop over blocks of
columns, which makes the large arrays again. So does all that reads it while the block is at hand.

    d = distances(x, y)
    d.min(1).mean()                 one loop, over the rows
    d.min(0).mean()                 another, over the columns
    (d - d.min(0)).max(1)           a later one over the rows, with d.min(0) as an operand
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxform.graph import Value

from ..terms import graphs
from ..terms.model import Outside, Slice, Term
from ..terms.named_axes import Axis, Layout, leaves, share_any


class _Statistic(NamedTuple):
    """A few numbers for each row, or if `is_transposed` for each column."""

    value: Value
    layout: Layout
    is_transposed: bool


class Directions:
    """Knows the statistics of one region, and in which direction each is computed.

    Args:
        rows: The region's own list, which grows with it. So does `columns`.
        stage: Gives the stage in which a term can be computed.
    """

    def __init__(
        self, rows: Sequence[Axis], columns: Sequence[Axis], stage: Callable[[Term], int]
    ) -> None:
        self._rows, self._columns, self._stage = rows, columns, stage
        self._statistics: dict[Term, _Statistic] = {}

    def add(self, x: Term, value: Value, layout: Layout, *, is_transposed: bool) -> None:
        """Record a statistic that a loop in the other direction could take as an operand."""
        if {*leaves(*layout)} == {*leaves(x.axes)}:
            self._statistics.setdefault(x, _Statistic(value, layout, is_transposed))

    def is_transposed(self, inputs: Sequence[Term], mixed: Sequence[Axis]) -> bool:
        """For an operation that needs the axes in `mixed` whole."""
        if share_any(mixed, self._rows) != share_any(mixed, self._columns):
            return share_any(mixed, self._rows)
        every = self._large(inputs)
        for x in every:
            if not self._is_small(x) and x.mixes((*self._rows, *self._columns)):
                return x.mixes(self._rows)
        # The latest statistics stay in the block. Earlier ones are known by then in any case.
        statistics = [x for x in every if x in self._statistics]
        latest = max(map(self._stage, statistics), default=0)
        choices = [
            self._statistics[x].is_transposed for x in statistics if self._stage(x) == latest
        ]
        return bool(choices) and all(choices)

    def detached(self, inputs: Sequence[Term], *, is_transposed: bool) -> list[Term] | None:
        """The terms, with an operand for each statistic of the other direction.

        Returns:
            None if a large array among them needs the axis that is to be cut.
        """
        operands: dict[Term, Term] = {}
        for x in self._large(inputs):
            statistic = self._statistics.get(x)
            if statistic and statistic.is_transposed != is_transposed:
                operands[x] = Outside((), leaves(*statistic.layout), x.dtype, statistic.value)
        cut = self._columns if is_transposed else self._rows
        if any(x.mixes(cut) and not self._is_small(x) for x in self._large(inputs)):
            return None
        return graphs.substitute(inputs, operands) if operands else [*inputs]

    def _large(self, inputs: Sequence[Term]) -> list[Term]:
        """Some terms and all that they need, as far back as the statistics."""
        return graphs.in_order(inputs, stop=self._is_small)

    def _is_small(self, x: Term) -> bool:
        return x in self._statistics or isinstance(x, Slice)
