"""Choosing the values to keep, so that all the residuals can be computed from them.

Give a byte a price in FLOPs. The cheapest choice at that price is a minimum cut of the forward
pass's dataflow graph, and other prices give the rest of the trade-off. For example, if the backward
pass needs both `h = x @ w` and `y = tanh(h)`:

    price of a byte     kept        repeated
    low                 h and y     nothing
    middling            h           the tanh
    high                nothing     the matmul and the tanh
"""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jax.extend.core import Var

from jaxform import Op

from . import costs

# Two choices that differ by less than this share of the residuals' size need none between them.
_RESOLUTION = 1 / 64

Node: TypeAlias = Var | Op
# The spare capacity of each edge of a flow network, by its start and then its end.
Capacities = dict[Node, dict[Node, float]]
# The node before each one on a path from a source. A source has None.
Parents = dict[Node, Node | None]


class MinCut(NamedTuple):
    """The variables to keep, and the operations that then run again, in order."""

    size: int
    work: int
    kept: tuple[Var, ...]
    repeated: tuple[Op, ...]


class ForwardGraph:
    """The operations of a forward pass, and its residuals. Its inputs cost nothing to keep."""

    def __init__(self, ops: Sequence[Op], residuals: Iterable[Var]) -> None:
        self._makers = {v: op for op in ops for v in op.outputs}
        self._residuals = self._made(residuals)
        self._order = {op: i for i, op in enumerate(ops)}
        self._work = {op: costs.work(op) for op in ops}

    def cuts(self) -> list[MinCut]:
        """From the one that keeps every residual to the one that keeps nothing."""
        first = self.keeping(self._makers)
        last = self.keeping(())
        return [first, *self._between(first, last, _RESOLUTION * first.size), last]

    def keeping(self, allowed: Container[Var]) -> MinCut:
        """The cut that stops at the first allowed variable on each path back from a residual."""
        kept: dict[Var, None] = {}
        repeated: set[Op] = set()
        pending = list(self._residuals)
        while pending:
            var = pending.pop()
            if var in allowed:
                kept[var] = None
                continue
            op = self._makers[var]
            if op not in repeated:
                repeated.add(op)
                pending += self._made(op.inputs)
        needed = tuple(v for v in kept if self._makers[v] not in repeated)
        return MinCut(
            size=sum(map(costs.nbytes, needed)),
            work=sum(self._work[op] for op in repeated),
            kept=needed,
            repeated=tuple(sorted(repeated, key=self._order.__getitem__)),
        )

    def _made(self, atoms: Iterable[Var]) -> list[Var]:
        return [v for v in costs.variables(atoms) if v in self._makers]

    def _between(self, larger: MinCut, smaller: MinCut, resolution: float) -> list[MinCut]:
        """At the price where two cuts cost the same, any cheaper one lies between them."""
        saving = larger.size - smaller.size
        extra_work = smaller.work - larger.work
        if saving <= resolution or extra_work <= 0:
            return []

        # A byte is worth `extra_work / saving` FLOPs. Two whole prices keep the arithmetic exact.
        def cost(cut: MinCut) -> int:
            return extra_work * cut.size + saving * cut.work

        middle = self._cheapest(per_byte=extra_work, per_flop=saving)
        if cost(middle) < cost(larger):
            before = self._between(larger, middle, resolution)
            after = self._between(middle, smaller, resolution)
            return [*before, middle, *after]
        return self._ties(larger, smaller, resolution)

    def _ties(self, larger: MinCut, smaller: MinCut, resolution: float) -> list[MinCut]:
        """Cuts that keep only some of the values which `larger` keeps and `smaller` does not.

        No price separates values that cost the same, such as the results of matmuls that share an
        operand.
        """
        extra = sorted((v for v in larger.kept if v not in smaller.kept), key=costs.nbytes)
        large = [v for v in extra if costs.nbytes(v) > resolution]
        small = extra[: len(extra) - len(large)]
        cuts = []
        for i in range(1, len(large)):
            for subset in (large[:i], large[i:]):
                cuts.append(self.keeping({*smaller.kept, *small, *subset}))
        return cuts

    def _cheapest(self, per_byte: int, per_flop: int) -> MinCut:
        """The minimum cut at these prices, from a maximum flow along shortest augmenting paths.

        Flow enters at the residuals, passes backwards through each variable at up to its price,
        and leaves at each operation at up to its price. What it still reaches runs again.
        """
        spare: Capacities = collections.defaultdict(dict)

        def connect(start: Node, end: Node, capacity: float) -> None:
            spare[start][end] = capacity
            spare[end][start] = 0

        for var, op in self._makers.items():
            connect(var, op, per_byte * costs.nbytes(var))
        for op in self._work:
            for var in self._made(op.inputs):
                connect(op, var, math.inf)
        outlets = {op: per_flop * work for op, work in self._work.items()}

        while True:
            parents = _search(spare, self._residuals)
            open_outlets = [node for node in parents if isinstance(node, Op) and outlets[node]]
            if not open_outlets:
                return self.keeping({v for v, op in self._makers.items() if op not in parents})
            for op in open_outlets:
                outlets[op] -= _augment(spare, parents, op, outlets[op])


def _search(spare: Capacities, sources: Sequence[Var]) -> Parents:
    """Breadth first: each node that spare capacity leads to, with the node before it."""
    parents: Parents = dict.fromkeys(sources)
    queue = collections.deque(parents)
    while queue:
        node = queue.popleft()
        for other, capacity in spare[node].items():
            if capacity and other not in parents:
                parents[other] = node
                queue.append(other)
    return parents


def _augment(spare: Capacities, parents: Parents, node: Node, flow: int) -> int:
    """Send up to `flow` along the path to a node, and say how much that was."""
    edges = []
    while flow:
        parent = parents[node]
        if parent is None:
            break
        flow = int(min(flow, spare[parent][node]))
        edges.append((parent, node))
        node = parent
    for start, end in edges:
        spare[start][end] -= flow
        spare[end][start] += flow
    return flow
