"""Choosing which arrays of a batch hold the examples, and in what units to cut them.

A *unit* is a group of examples that must go into the same microbatch. At first each is one example.
Every choice gives the same results, so it is made by what is left to compute whole. A loss that
reshapes 32 answers into 8 groups of 4, and compares them within each group, mixes single answers.
It keeps the groups apart, though, so those are the units to deal out.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxform import Body, Op, UnsupportedError
from jaxform._analysis.matmuls import is_matmul
from jaxform.axes import Location, signature
from jaxform.axes.policies import Mode

from . import exchanging
from .dealing import Deal
from .policy import Fact, Notes

# For each length that the batch may have, how many sizes of unit are tried.
_MOST_TRIES = 4


class _Trial(NamedTuple):
    """What came of one choice.

    Attributes:
        whole_work: The elements of the activations and matmul results that are needed whole.
        coarser: Where the first operation that mixes activations has the examples, and the larger
            units that it would keep apart.
    """

    inputs: list[Fact]
    whole_work: float
    coarser: tuple[Location, Location] | None


def seeded(body: Body, inputs: Sequence[Fact], batch: Collection[int], deal: Deal) -> list[Fact]:
    """The facts of the inputs, with some of those at the indices `batch` selected."""
    shapes = {i: body.inputs[i].aval.shape for i in batch}
    lengths = [shape[0] for shape in shapes.values() if shape and shape[0] > 1]

    def cut_into(unit: Location) -> list[Fact]:
        facts = list(inputs)
        for i, shape in shapes.items():
            if shape[:1] == (math.prod(unit[1:]),):
                location = unit._replace(dim=-len(shape))
                facts[i] = Fact(Notes(is_data=True), location, is_selected=True)
        return facts

    def trials(unit: Location) -> Iterator[_Trial]:
        for _ in range(_MOST_TRIES):
            trial = _tried(body, cut_into(unit), deal)
            yield trial
            if trial.coarser is None:
                return
            old, new = trial.coarser
            if old.length != unit.length or not deal.shares <= new.length < old.length:
                return
            outer, inner = unit.outer * new.outer // old.outer, unit.inner * new.inner // old.inner
            unit = Location(unit.dim, outer, new.length, inner)

    commonest_first = sorted(dict.fromkeys(lengths), key=lengths.count, reverse=True)
    every = [trial for length in commonest_first for trial in trials(Location(-1, 1, length, 1))]
    return min(every, key=lambda trial: trial.whole_work).inputs if every else list(inputs)


def _tried(body: Body, inputs: list[Fact], deal: Deal) -> _Trial:
    planner = exchanging.planner(inputs, deal)
    try:
        planner.solve(body, inputs)
        is_refused = False
    except UnsupportedError:  # It is raised again if no other choice does better.
        is_refused = True
    work, coarser = 0, None
    # The steps up to a refusal are known, and may show which units would avoid it.
    for op, operands, step in planner.decided:
        if step.mode is not Mode.WHOLE:
            continue
        gathered = [i for i, x in enumerate(operands) if x.is_selected and x.notes.is_activation]
        work += sum(op.in_types[i].size for i in gathered)
        work += op.out_types[0].size if is_matmul(op) else 0
        location = operands[0].location if 0 in gathered else None
        if coarser is None and location:
            larger = _larger_units(op, location)
            coarser = (location, larger) if larger else None
    return _Trial(inputs, math.inf if is_refused else work, coarser)


def _larger_units(op: Op, location: Location) -> Location | None:
    """The most units of examples that a reshape or a slice of the batch would keep apart.

    They are groups of neighbours for `reshape(-1, 4, ...)`, and pairs for the two halves.
    """
    known = signature(op) if op.primitive.name in ("reshape", "slice", "split") else None
    if known is None:
        return None
    parts = (location.run.overlap(factor.run) for factor in known.factors(0, location.dim))
    longest = max(filter(None, parts), key=lambda run: run.length, default=None)
    return longest and Location.within(op.in_types[0].shape, location.dim, longest)
