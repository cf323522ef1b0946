"""Putting several layers under one checkpoint, when even their inputs do not fit.

While the backward pass is in a group, it holds that group's inner inputs and the inputs of the
groups before it. So the peak is lowest if earlier groups are longer.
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
    return sum(links[x.start].entry + links[x.start].least * (len(x) == 1) for x in groups)


def arrange(links: Sequence[Link], budget: int) -> list[range]:
    """Groups that keep at most `budget` bytes, if any do, with a low peak and little repeated work.

    One group is never the whole chain, since that would not lower the peak at all.
    """
    peaks = range(max(sum(x.entry + x.least for x in links), 1))
    peak = bisect.bisect(peaks, False, key=lambda p: kept(links, _below(links, p)) <= budget)
    groups = _below(links, min(peak, peaks[-1]))
    starts, spare = {x.start for x in groups} | {len(links)}, budget - kept(links, groups)
    # Keeping one more input spares the layer before it from running again.
    gain = lambda i: (links[i - 1].work / max(links[i].entry, 1), i)
    for i in sorted(set(range(len(links))) - starts, key=gain, reverse=True):
        alone = (links[j].least for j, other in ((i - 1, i - 1), (i, i + 1)) if other in starts)
        if (cost := links[i].entry + sum(alone)) <= spare:
            starts.add(i)
            spare -= cost
    edges = sorted(starts)
    return [range(a, b) for a, b in itertools.pairwise(edges)]


def lowest_peak(links: Sequence[Link]) -> int:
    """The fewest bytes that one level of groups needs at any time."""
    peaks = range(sum(x.entry + x.least for x in links) + 1)
    return bisect.bisect(peaks, False, key=lambda p: kept(links, _below(links, p)) <= p)


def _below(links: Sequence[Link], peak: int) -> list[range]:
    """From the first on, each group is as long as the peak allows."""
    groups: list[range] = []
    before = live = 0
    for i, link in enumerate(links):
        live += link.entry + link.least
        if i and live <= peak and link.is_repeatable and links[i - 1].is_repeatable:
            groups[-1] = range(groups[-1].start, i + 1)
        else:
            before += kept(links, groups[-1:])
            live = before + link.entry + link.least
            groups.append(range(i, i + 1))
    return groups
