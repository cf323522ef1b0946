"""`LiveRows`: the static sizes that `unpad` compiles for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxform._common.tables import Printable, Table

from .groups import Reading

# Between two powers of two there are this many sizes, so at most an eighth of the rows is wasted.
_STEPS_PER_DOUBLING = 8
# Matmuls are quickest on a multiple of this many rows.
_MULTIPLE = 8
# With more than this share of the rows, gathering them costs more than it saves.
_MOST_COMPUTED = 0.85


class Size(NamedTuple):
    """How many of a group's rows are computed. With all of them, the group is left as it is."""

    computed: int
    length: int

    @classmethod
    def of(cls, most_in_a_run: int, runs: int, length: int) -> Size:
        """The first size on the ladder that has room for each run's live rows."""
        power_of_two = 2 ** most_in_a_run.bit_length() // 2
        step = max(power_of_two // _STEPS_PER_DOUBLING, 1)
        return cls.at_least(most_in_a_run + -most_in_a_run % step, runs, length)

    @classmethod
    def at_least(cls, in_a_run: int, runs: int, length: int) -> Size:
        """The least size that suits matmuls, and has so many rows in each run."""
        computed = runs * max(in_a_run + -in_a_run % _MULTIPLE, _MULTIPLE)
        return cls(computed if computed <= _MOST_COMPUTED * length else length, length)


class GroupReport(NamedTuple):
    """What a report says of one group."""

    source: str
    matmuls: int
    live: int
    kept_alive_by: str


@dataclasses.dataclass(frozen=True, repr=False)
class LiveRows(Printable):
    """What `live_rows` counted. It is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        sizes: For each group of layers that need the same rows, how many are `computed`, out of
            what `length`.
    """

    sizes: tuple[Size, ...]
    _reading: Reading
    _lines: tuple[GroupReport, ...] = dataclasses.field(compare=False)

    def _sections(self) -> Sequence[str | Table]:
        if not self.sizes:
            return ["The function has no layers whose rows could be skipped."]
        rows = []
        for line, (computed, length) in zip(self._lines, self.sizes, strict=True):
            cause = line.kept_alive_by if computed == length else ""
            rows.append((line.source, line.matmuls, line.live, computed, length, cause))
        headings = "Layers from", "matmuls>", "live>", "computed>", "of>", "kept alive by"
        return [Table(headings, rows)]
