"""Putting several layers under one checkpoint, when even their inputs do not fit.

While the backward pass is in a group, it holds that group's inner inputs and the inputs of the
groups before it. So the peak is lowest if earlier groups are longer. With six layers whose inputs
take one unit each:

    groups              kept    held in each group's backward pass
    [0 1] [2 3] [4 5]   3       0 + 2, 1 + 2, 2 + 2, so the peak is 4
    [0 1 2] [3 4] [5]   3       0 + 3, 1 + 2, 2 + 1, so the peak is 3
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Link(NamedTuple):
    """A layer in a chain.

    Attributes:
        entry: The bytes of the inputs that no earlier layer reads.
        least: The fewest bytes that it can keep beside those.
        work: That of its forward pass.
    """

    entry: int
    least: int
    work: int
    is_repeatable: bool


def kept(links: Sequence[Link], groups: Sequence[range]) -> int:
    """The bytes that these groups keep from the forward pass."""
    total = 0
    for group in groups:
        first = links[group.start]
        total += first.entry
        if len(group) == 1:  # A layer on its own gets no checkpoint around it.
            total += first.least
    return total


def ungrouped_bytes(links: Sequence[Link]) -> int:
    """The fewest bytes that the layers can keep without any groups."""
    return sum(link.entry + link.least for link in links)


def arrange(links: Sequence[Link], budget: int) -> list[range]:
    """Groups that keep at most `budget` bytes, if any do, with a low peak and little repeated work.

    One group is never the whole chain, since that would not lower the peak at all.
    """

    def fits(peak: int) -> bool:
        return kept(links, _longest_groups(links, peak)) <= budget

    peaks = range(max(ungrouped_bytes(links), 1))
    first_that_fits = bisect.bisect(peaks, False, key=fits)
    groups = _longest_groups(links, min(first_that_fits, peaks[-1]))
    return _split_further(links, groups, spare=budget - kept(links, groups))


def _split_further(links: Sequence[Link], groups: Sequence[range], spare: int) -> list[range]:
    """Spend spare bytes on more inputs. Each spares the layer before it from running again."""

    def work_saved_per_byte(i: int) -> float:
        return links[i - 1].work / max(links[i].entry, 1)

    edges = {group.start for group in groups} | {len(links)}
    candidates = [i for i in range(len(links)) if i not in edges]
    candidates.sort(key=lambda i: (work_saved_per_byte(i), i), reverse=True)
    for i in candidates:
        cost = links[i].entry
        # The split may leave a layer on its own, on either side.
        if i - 1 in edges:
            cost += links[i - 1].least
        if i + 1 in edges:
            cost += links[i].least
        if cost <= spare:
            edges.add(i)
            spare -= cost
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(edges))]


def lowest_peak(links: Sequence[Link]) -> int:
    """The fewest bytes that one level of groups needs at any time."""

    def is_enough(peak: int) -> bool:
        return kept(links, _longest_groups(links, peak)) <= peak

    return bisect.bisect(range(ungrouped_bytes(links) + 1), False, key=is_enough)


def _longest_groups(links: Sequence[Link], peak: int) -> list[range]:
    """From the first on, each group is as long as the peak allows."""
    groups: list[range] = []
    kept_before = 0
    live = 0
    for i, link in enumerate(links):
        live += link.entry + link.least
        may_join = i > 0 and link.is_repeatable and links[i - 1].is_repeatable
        if may_join and live <= peak:
            groups[-1] = range(groups[-1].start, i + 1)
        else:
            kept_before += kept(links, groups[-1:])
            live = kept_before + link.entry + link.least
            groups.append(range(i, i + 1))
    return groups
