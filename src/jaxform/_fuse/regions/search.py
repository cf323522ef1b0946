"""Finding all the regions of one graph, no two of which share a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jaxform import Op
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Graph, Node, Replacement

from ..terms.model import Dot
from ..terms.plans import Plan, Runner
from . import finding, notes, pairs, seeds, ties
from .choices import Surroundings
from .finding import Miss, Region
from .repeats import Repeats
from .seeds import Seed


class RegionSearch:
    """Tries the matmuls first, as their regions take in the broadcasts that make masks and biases.

    Args:
        entries: The constructs that take recipes in place of large operands.
        untouched: The nodes that must stay as they are.

    Attributes:
        regions: Those that were found.
        misses: The other seeds that are worth a note.
    """

    def __init__(
        self,
        graph: Graph,
        entries: Sequence[Replacement],
        untouched: set[Node],
        dot: Callable[[Op, Op], Dot],
        runner: Callable[[str, Plan], Runner],
    ) -> None:
        self._graph, self._untouched, self._dot, self._runner = graph, untouched, dot, runner
        self._replacements = [*entries]
        self._around = Surroundings(set(), set(), set())
        self.regions: list[Region] = []
        self.misses: list[Miss] = []
        self._reached: set[Node] = set()
        self._repeats = Repeats(self._around, dot)
        self._look_around()
        for seed in seeds.find(graph):
            self._try(seed)
        self._try_broadcasts()
        taken = self._around.taken.union(*(region.matmuls for region in self.regions))
        self.misses = [miss for miss in self.misses if miss.seed.node not in taken]

    def _try_broadcasts(self) -> None:
        known = 0
        for seed in pairs.find(self._graph):
            if known < len(self.regions):
                known = len(self.regions)
                self._look_around()
            # What else reads a region's mask has a note or a loop of its own.
            is_made = any(seed.node in region.makers for region in self.regions)
            if not is_made or has_inexact_dtype(seed.node.outputs[0].type):
                self._try(seed._replace(is_notable=seed.is_notable and not is_made))

    def _look_around(self) -> None:
        """Learn which nodes the replacements so far have made needless."""
        if self._replacements:
            remaining = notes.remaining_nodes(self._graph, self._replacements)
            self._around.gone.update({*self._graph.nodes} - remaining)
            self._around.kept.update(v for each in self._replacements for v in each.operands)

    def _try(self, seed: Seed) -> None:
        taken = self._around.taken
        if seed.node in taken or seed.node in self._around.gone:
            return
        found = self._repeats.recall(seed)
        if found is None:
            dot = functools.partial(self._dot, seed.node.op)
            found = finding.find(self._graph, seed, self._around, dot, self._runner)
            self._repeats.remember(seed, found)
        if isinstance(found, Miss):
            self._miss(found)
        elif not taken.isdisjoint(found.members):
            self._miss(Miss(seed, "they meet the large arrays of another fusion", set()))
        elif not self._untouched.isdisjoint(found.nodes):
            self._miss(Miss(seed, "a custom derivative rule reads them", found.members))
        elif broken := self._broken_tie(found):
            self._miss(Miss(seed._replace(kind=found.seed.kind), broken.reason, found.members))
        else:
            self.regions.append(found)
            self._replacements += found.replacements
            taken.update(found.members)

    @functools.cached_property
    def _ties(self) -> list[ties.Tie]:
        return ties.find(self._graph)

    def _broken_tie(self, region: Region) -> ties.Tie | None:
        return next((tie for tie in self._ties if tie.is_broken_by(region)), None)

    def _miss(self, miss: Miss) -> None:
        """One note serves for all the seeds of one large array."""
        seed = miss.seed
        own = {seed.node, *miss.members} if seed.kind == seeds.PAIRS else {seed.node}
        if miss.reason and self._reached.isdisjoint(own):
            self.misses.append(miss)
        if miss.reason or seed.kind == seeds.PAIRS:
            self._reached |= miss.members
