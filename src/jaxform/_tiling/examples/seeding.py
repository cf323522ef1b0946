"""Choosing which arrays of a batch hold the examples, and in what units to cut them.

Every choice gives the same results, so it is made by what is left to compute whole.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence

from jaxform import Body, UnsupportedError

from .analysis import Facts
from .grid import Grid, Position
from .programs import analysis_for

_MOST_TRIES = 4


def seeded(body: Body, inputs: Sequence[Facts], batch: Collection[int], grid: Grid) -> list[Facts]:
    """The facts of the inputs, with some of those at the indices `batch` in tiles."""
    shapes = {i: body.inputs[i].aval.shape for i in batch}
    lengths = [shape[0] for shape in shapes.values() if shape and shape[0] > 1]

    def cut(unit: Position) -> list[Facts]:
        tiled = {
            i: unit._replace(dim=-len(x))
            for i, x in shapes.items()
            if x[:1] == (math.prod(unit[1:]),)
        }
        return [
            Facts(tiled[i], is_tiled=True, is_data=True) if i in tiled else x
            for i, x in enumerate(inputs)
        ]

    def tries(unit: Position) -> Iterator[tuple[float, list[Facts]]]:
        for _ in range(_MOST_TRIES):
            analysis, work = analysis_for(facts := cut(unit), grid), math.inf
            with contextlib.suppress(UnsupportedError):
                analysis.plan(body, facts)
                work = analysis.whole_work
            yield work, facts
            old, new = analysis.coarser or (unit, unit)
            if old.length != unit.length or not grid.count * grid.spread <= new.length < old.length:
                return
            outer, inner = unit.outer * new.outer // old.outer, unit.inner * new.inner // old.inner
            unit = Position(unit.dim, outer, new.length, inner)

    commonest_first = sorted(dict.fromkeys(lengths), key=lengths.count, reverse=True)
    every = (each for length in commonest_first for each in tries(Position(-1, 1, length, 1)))
    return min(every, key=lambda each: each[0], default=(0, list(inputs)))[1]
