"""Choosing the values to keep, so that all the residuals can be computed from them.

Give a byte a price in FLOPs. The cheapest choice at that price is a minimum cut of the forward
pass's dataflow graph, and other prices give the rest of the trade-off.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxform import Op

from . import costs

# Two choices that differ by less than this share of the residuals' size need none between them.
_RESOLUTION = 1 / 64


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
        first, last = self.keeping(self._makers), self.keeping(())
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
            elif (op := self._makers[var]) not in repeated:
                repeated.add(op)
                pending += self._made(op.inputs)
        needed = tuple(v for v in kept if self._makers[v] not in repeated)
        return MinCut(
            sum(map(costs.nbytes, needed)),
            sum(map(self._work.__getitem__, repeated)),
            needed,
            tuple(sorted(repeated, key=self._order.__getitem__)),
        )

    def _made(self, atoms: Iterable[Var]) -> list[Var]:
        return [v for v in costs.variables(atoms) if v in self._makers]

    def _between(self, larger: MinCut, smaller: MinCut, resolution: float) -> list[MinCut]:
        """At the price where two cuts cost the same, any cheaper one lies between them."""
        saving, work = larger.size - smaller.size, smaller.work - larger.work
        if saving <= resolution or work <= 0:
            return []
        middle = self._cheapest(per_byte=work, per_flop=saving)
        if (larger.size - middle.size) * work > (middle.work - larger.work) * saving:
            before = self._between(larger, middle, resolution)
            return [*before, middle, *self._between(middle, smaller, resolution)]
        # Values with one price, such as the results of matmuls that share an operand, go together.
        extra = sorted((v for v in larger.kept if v not in smaller.kept), key=costs.nbytes)
        large = [v for v in extra if costs.nbytes(v) > resolution]
        subsets = itertools.chain(*((large[:i], large[i:]) for i in range(1, len(large))))
        small = extra[: len(extra) - len(large)]
        return [self.keeping({*smaller.kept, *small, *subset}) for subset in subsets]

    def _cheapest(self, per_byte: int, per_flop: int) -> MinCut:
        """Flow enters at the residuals, passes backwards through each variable at up to its price,
        and leaves at each operation at up to its price. What it still reaches runs again.
        """
        spare: dict[Var | Op, dict[Var | Op, float]] = collections.defaultdict(dict)
        for var, op in self._makers.items():
            spare[var][op], spare[op][var] = per_byte * costs.nbytes(var), 0
        for op in self._work:
            for var in self._made(op.inputs):
                spare[op][var], spare[var][op] = math.inf, 0
        outlets = {op: per_flop * work for op, work in self._work.items()}
        while True:
            parents = _search(spare, self._residuals)
            open_outlets = [node for node in parents if isinstance(node, Op) and outlets[node]]
            if not open_outlets:
                return self.keeping({v for v, op in self._makers.items() if op not in parents})
            for op in open_outlets:
                outlets[op] -= _augment(spare, parents, op, outlets[op])


def _search(
    spare: dict[Var | Op, dict[Var | Op, float]], sources: Sequence[Var]
) -> dict[Var | Op, Var | Op | None]:
    """Breadth first: each node that spare capacity leads to, with the node before it."""
    parents: dict[Var | Op, Var | Op | None] = dict.fromkeys(sources)
    for node in (queue := list(parents)):
        for other, capacity in spare[node].items():
            if capacity and other not in parents:
                parents[other] = node
                queue.append(other)
    return parents


def _augment(
    spare: dict[Var | Op, dict[Var | Op, float]],
    parents: dict[Var | Op, Var | Op | None],
    node: Var | Op,
    flow: int,
) -> int:
    """Send up to `flow` along the path to a node, and say how much that was."""
    edges = []
    while flow and (parent := parents[node]) is not None:
        flow = int(min(flow, spare[parent][node]))
        edges.append((parent, node))
        node = parent
    for start, end in edges:
        spare[start][end] -= flow
        spare[end][start] += flow
    return flow
