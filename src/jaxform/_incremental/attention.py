"""Proving that a reduction over the keys does not depend on those after its query.

Any sum, matmul or maximum along the sequence counts, so attention is not matched by its spelling.
A softmax has three such reductions, which read one another, and so make one `KeyReductions`.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxform._common.trees import has_inexact_dtype
from jaxform.axes import Location, Signature
from jaxform.graph import Node

from . import intervals, times
from .bounds import Bounds, Place, Placed
from .folding import Constants
from .intervals import BandInterval, PairBand
from .times import NotCausal, Time, Times


@dataclasses.dataclass(eq=False)
class KeyReductions:
    """Some reductions over the same keys.

    Attributes:
        window: The most keys that a query sees, its own included.
    """

    window: int


class Reduction(NamedTuple):
    """Where each array of the operation has the queries and the keys, and the keys' margins."""

    queries: Sequence[Location | None]
    keys: Sequence[Location | None]
    margins: tuple[int, int]


class ProvenValue(NamedTuple):
    """A value that the proof knows for all later keys, though not from known operands alone.

    A slot of the cache that holds no key yet is given `fill` here, as if it were a later key.

    Attributes:
        spreads_nan: Whether it hides a score by arithmetic, which a NaN would get through.
    """

    fill: float
    spreads_nan: bool


class Attentions:
    """The reductions of one program that have been proved causal.

    Args:
        length: That of the sequence.
    """

    def __init__(
        self, length: int, signature: Callable[[Node], Signature | None], constants: Constants
    ) -> None:
        self._length, self._signature = length, signature
        self._results: dict[Node, BandInterval] = {}
        self.bounds = Bounds(signature, constants, self._results)
        self.reductions: dict[Node, Reduction] = {}
        self.of: dict[Node, KeyReductions] = {}
        self.masks: dict[Placed, ProvenValue] = {}

    def add(self, node: Node, keys: dict[int, Time], others: Times) -> Time:
        """The time of the result of an operation that reduces `keys`, which are by operand."""
        signature, (operand, key) = self._signature(node), next(iter(keys.items()))
        of_keys = signature and signature.align(operand, key.location)
        key_times = times.joined(node, (x._replace(location=key.location) for x in keys.values()))
        if signature and of_keys and all(of_keys[i] == x.location for i, x in keys.items()):
            for query, margins in self._candidates(node, key_times[0], others):
                of_queries = signature.align(len(node.inputs), query.location)
                if of_queries and self._prove(node, Reduction(of_queries, of_keys, margins)):
                    for time in (query, *keys.values()):
                        times.check_not_behind(time)
                    return Time(query.location)
        raise NotCausal(
            node,
            "reduces over the sequence, and nothing proves that it leaves out later positions, so "
            "it may look ahead. A causal mask must come from positions or constants in the "
            "function, and must multiply by zero or fill with -10,000 or less.",
        )

    def _candidates(
        self, node: Node, key: Time, others: Times
    ) -> list[tuple[Time, tuple[int, int]]]:
        """The times that may be the queries'. Only a mask has them in `jnp.tri(n) @ x`."""
        shape = node.outputs[0].type.shape
        every = [Time(Location.along(shape, dim)) for dim in range(len(shape))]
        found = []
        for query in others or every if len(others) < 2 else ():
            length = query.location.length
            margins = (0, 0) if key.location.length == length else key.margins
            is_square = key.location.length - sum(margins) == length >= self._length
            if is_square and min(margins) >= 0 and (key.cause or key.lead >= margins[0]):
                found.append((query, margins))
        return found

    def _prove(self, node: Node, reduction: Reduction) -> bool:
        query = reduction.queries[-1]
        assert query is not None
        length = query.length
        later = PairBand(1, length - 1, length)
        pairs = zip(node.inputs, reduction.queries, reduction.keys, strict=False)
        operands = [
            Placed(x, Place(i), Place(j, reduction.margins[0])) for x, i, j in pairs if i and j
        ]
        weights = next((x for x in operands if self._leaves_out(node, x, later)), None)
        if weights is None:
            return False

        def is_enough(window: int) -> bool:
            return self._leaves_out(node, weights, PairBand(1 - length, -window, length))

        window = length
        if is_enough(length - 1):
            window = 1 + bisect.bisect_left(range(1, length), True, key=is_enough)
        self.reductions[node], self._results[node] = (
            reduction,
            self._of_result(node, weights, length),
        )
        self._join(node, weights, min(window, self._length))
        self._note_masks(weights, later)
        for other in (x for x in operands if x != weights):  # Its NaN would survive a weight of 0.
            self.masks.setdefault(other, ProvenValue(0, spreads_nan=True))
        return True

    def _leaves_out(self, node: Node, x: Placed, band: PairBand) -> bool:
        """Whether the elements on a band cannot change the result of a reduction."""
        name, there = node.op.primitive.name, self.bounds.on(x, band)
        if name in ("dot_general", "reduce_sum"):
            return there.is_zero
        if name == "reduce_prod":
            return there.low == there.high == 1
        own = self.bounds.on(x, PairBand(0, 0, band.length))
        if name in ("reduce_and", "reduce_min"):
            return there.low >= own.high
        is_far_below = there.fill - self._of_result(node, x, band.length).fill <= intervals.HIDDEN
        return name in ("reduce_max", "reduce_or") and (there.high <= own.low or is_far_below)

    def _of_result(self, node: Node, x: Placed, length: int) -> BandInterval:
        """A softmax is the same if all its scores have a fill, so a maximum's must cancel that."""
        if node.op.primitive.name != "reduce_max":
            return intervals.UNKNOWN
        fill = min(self.bounds.on(x, PairBand(1 - length, 0, length)).fill, 0)
        return BandInterval(fill=fill, floor=fill)

    def _join(self, node: Node, weights: Placed, window: int) -> None:
        """Make one attention of a reduction, and of those whose results its weights come from."""
        producers = (x.value.producer for x in self.bounds.behind(weights))
        earlier = {self.of[x] for x in producers if x in self.of}
        attention = KeyReductions(max([window, *(each.window for each in earlier)]))
        self.of.update({x: attention for x, each in self.of.items() if each in earlier})
        self.of[node] = attention

    def _note_masks(self, weights: Placed, later: PairBand) -> None:
        for x in self.bounds.behind(weights):
            fill = self.bounds.on(x, later).stand_in
            if fill is None or not x.key:
                continue
            along_keys = [y for y in self.bounds.operands(x) if y.key]
            name = x.value.producer.op.primitive.name if x.value.producer else ""
            is_derived = all(self.bounds.on(y, later).stand_in is not None for y in along_keys)
            # A concatenation may be computed whole, and then its operands have no fill.
            if x.query and not (along_keys and is_derived and name != "concatenate"):
                is_arithmetic = name in ("add", "div", "mul", "sub")
                self.masks[x] = ProvenValue(fill, is_arithmetic and has_inexact_dtype(x.value.type))
