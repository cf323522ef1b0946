"""Deciding at which level of nested calls each region is replaced.

A graph sees through `jit`. Replacing a region from outside opens the calls that hold it, and then a
layer that is used many times would be traced as often. So a call that holds whole regions stays a
call, and they are found again inside it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jaxform._analysis.softmax import downstream
from jaxform.graph import Node, Replacement

from .finding import Region
from .seeds import Seed


def share_out(
    regions: Sequence[Region], others: Sequence[Replacement], missed: Sequence[Seed]
) -> tuple[list[Region], set[Node]]:
    """The regions to replace here, and the calls in which the rest will be found again.

    Args:
        regions: All that were found.
        others: Replacements that are made here in any case.
        missed: The seeds that gave no region.
    """
    opened = opened_by(others)
    for seed in missed:  # Inside the call, the reason would be that the array is returned.
        after = downstream(seed.node.outputs)
        opened.update(call for call in seed.node.calls if any(call not in n.calls for n in after))
    here: list[Region] = []
    inside = list(regions)
    # Opening one region's calls may leave another without a call around it.
    while exposed := [region for region in inside if _calls_around(region) <= opened]:
        here += exposed
        inside = [region for region in inside if not _calls_around(region) <= opened]
        for region in exposed:
            opened |= opened_by(region.replacements)
            opened.update(call for node in region.nodes for call in node.calls)
    return here, {call for region in inside for call in region.seed.node.calls}


def _calls_around(region: Region) -> set[Node]:
    return set.intersection(*({*node.calls} for node in region.nodes))


def opened_by(replacements: Iterable[Replacement]) -> set[Node]:
    """The calls that some replacements reach into."""
    opened: set[Node] = set()
    for replacement in replacements:
        for value in replacement.results:
            opened.update(value.producer.calls if value.producer else ())
        for value in replacement.operands:
            calls = value.producer.calls if value.producer else ()
            opened.update(call for call in calls if value not in call.outputs)
    return opened
