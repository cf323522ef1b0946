"""Bounds on a value along some diagonals of a query's position i and a key's position j.

For `exp(where(j <= i, scores, -inf) - maximum)` on the band `j - i >= 1`, working from the inside:

    j, i                ramps, which differ by at least 1
    j <= i              [0, 0]
    where(...)          hidden, and so is what is left after the subtraction
    exp(...)            [0, 0]

No mask is made for this, so it takes the same time at any length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxform._analysis.primitives import IDENTITIES, VIEWS, names
from jaxform._zeros.known import is_numeric
from jaxform.axes import Location, Signature
from jaxform.graph import Node, Value

from . import intervals, shifts
from .folding import Constants
from .intervals import UNKNOWN, BandInterval, PairBand, PairRamp

# A value is followed back through at most this many operations, as Python's stack is short.
_LONGEST_CHAIN = 96
# Each element of a result of these lies between the least and the greatest of their operands'.
_CHOICES = VIEWS | names(
    "concatenate reduce_and reduce_max reduce_min reduce_or rev slice split stack tile unstack"
)


class Place(NamedTuple):
    """Where an array has the positions of the queries or the keys: from `offset` on."""

    location: Location
    offset: int = 0


class Placed(NamedTuple):
    """A value, with the places of the queries and the keys, or None if it lacks them."""

    value: Value
    query: Place | None
    key: Place | None


class Bounds:
    """Answers for the values of one program.

    Args:
        signature: That of a node.
        of_reductions: The bounds on the results of the reductions over keys so far.

    Attributes:
        masks: The values that had to be taken for masks, and so not to be negative.
    """

    def __init__(
        self,
        signature: Callable[[Node], Signature | None],
        constants: Constants,
        of_reductions: Mapping[Node, BandInterval],
    ) -> None:
        self._signature, self._constants, self._of_reductions = signature, constants, of_reductions
        self._answers: dict[tuple[Placed, PairBand], BandInterval] = {}
        self._operands: dict[Placed, list[Placed]] = {}
        self._diagonals: dict[Placed, np.ndarray] = {}
        self.masks: dict[Value, Node] = {}

    def on(self, x: Placed, band: PairBand, depth: int = 0) -> BandInterval:
        if (x, band) not in self._answers:
            if depth == _LONGEST_CHAIN or not is_numeric(x.value):
                return UNKNOWN
            found = self._of_placed(x, band, depth + 1)
            self._answers[x, band] = intervals.held_in(x.value.type.dtype, found)
        return self._answers[x, band]

    def operands(self, x: Placed) -> list[Placed]:
        """The values that its bounds have been worked out from."""
        return self._operands.get(x, [])

    def behind(self, x: Placed) -> Iterator[Placed]:
        """It, its `operands`, theirs, and so on."""
        seen, pending = {x}, [x]
        while pending:
            yield pending[-1]
            new = [y for y in dict.fromkeys(self.operands(pending.pop())) if y not in seen]
            seen.update(new)
            pending += new

    def _of_placed(self, x: Placed, band: PairBand, depth: int) -> BandInterval:
        node = x.value.producer
        if node is not None and node in self._of_reductions:
            return self._of_reductions[node]
        if node is not None and node.op.primitive.name == "iota":
            return _of_iota(x, node.op.params["dimension"], band)
        # A small constant, such as one layer's entry in a table of windows, is best known exactly.
        is_followed = node is not None and _has_rule(node) and x.value.type.size > 1
        array = None if is_followed else self._constants.get(x.value)
        if array is not None:
            return self._of_array(x, array, band)
        operands = self._placed_operands(x, node, band) if node and _has_rule(node) else None
        if node is None or operands is None:
            array = self._constants.get(x.value)
            return UNKNOWN if array is None else self._of_array(x, array, band)
        self._operands[x] = operands
        return self._of_node(node, [self.on(y, band, depth) for y in operands], band)

    def _of_node(self, node: Node, xs: list[BandInterval], band: PairBand) -> BandInterval:
        name, dtype = node.op.primitive.name, node.outputs[0].type.dtype
        if name in _CHOICES:
            return intervals.hull(xs)
        if name in ("dot_general", "reduce_sum"):
            return next((x for x in xs if x.is_zero), UNKNOWN)
        if name == "div" and jnp.issubdtype(dtype, jnp.integer):
            return UNKNOWN
        if name == "min" and any(x.is_zero for x in xs):
            xs = [*map(self._as_mask, [node] * 2, node.inputs, xs)]
        return intervals.of_result(name, node.op.params, dtype, xs, band)

    def _as_mask(self, minimum: Node, value: Value, x: BandInterval) -> BandInterval:
        """Keras joins a causal mask and a user's by their minimum. The decoder checks the sign."""
        if x.low >= 0 or x.high < 0 or not jnp.issubdtype(value.type.dtype, jnp.integer):
            return x
        while value.producer and value.producer.op.primitive.name in VIEWS:
            (value,) = value.producer.inputs
        self.masks[value] = minimum
        return x._replace(low=0)

    def _placed_operands(self, x: Placed, node: Node, band: PairBand) -> list[Placed] | None:
        """None if the operation mixes the queries or the keys."""
        signature = self._signature(node)
        if signature is None:
            return None
        result = len(node.inputs) + node.outputs.index(x.value)
        places = [_moved(node, signature, result, place, band.length) for place in (x.query, x.key)]
        if places[0] is None or places[1] is None:
            return None
        wanted = places[0].keys() & places[1].keys()
        if node.op.primitive.name in IDENTITIES:
            wanted = {node.outputs.index(x.value)}
        if node.op.primitive.name == "dot_general":  # Behind any other operand lie whole layers.
            wanted = {i for i in wanted if places[0][i] and places[1][i]}
        return [Placed(node.inputs[i], places[0][i], places[1][i]) for i in sorted(wanted)]

    def _of_array(self, x: Placed, array: np.ndarray, band: PairBand) -> BandInterval:
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            return UNKNOWN
        places = [place for place in (x.query, x.key) if place]
        if not places or not all(shifts.is_whole(place.location) for place in places):
            return intervals.between(float(array.min()), float(array.max()))
        if x not in self._diagonals:
            self._diagonals[x] = _along_diagonals(array, places, band.length)
        extremes = self._diagonals[x]
        if x.query and x.key:
            extremes = extremes[:, band.length - 1 + band.low : band.length + band.high]
        else:
            start, step = extremes[0, 0], extremes[0, 1] - extremes[0, 0]
            counts = np.array_equal(extremes, [start + step * np.arange(band.length)] * 2)
            if counts and start.is_integer() and step.is_integer():
                return band.of_ramp(PairRamp(step * bool(x.query), step * bool(x.key), start))
        return intervals.between(extremes[0].min(), extremes[1].max())


def _has_rule(node: Node) -> bool:
    name = node.op.primitive.name
    return intervals.has_rule(name) or name in _CHOICES | {"dot_general", "reduce_sum"}


def _of_iota(x: Placed, dim: int, band: PairBand) -> BandInterval:
    along = Location.along(x.value.type.shape, dim)
    for place, ramp in ((x.query, (1, 0)), (x.key, (0, 1))):
        if place and place.location == along:
            return band.of_ramp(PairRamp(*ramp, place.offset))
    return intervals.between(0, along.length - 1)


def _moved(
    node: Node, signature: Signature, result: int, place: Place | None, length: int
) -> dict[int, Place | None] | None:
    """A place in each operand that a result has positions from. None if they are mixed."""
    if place is None:
        return dict.fromkeys(range(len(node.inputs)))
    stretches = shifts.stretches(node, place.location)
    if stretches is None:
        alignment = signature.align(result, place.location)
        if alignment is None:
            return None
        operands = enumerate(alignment[: len(node.inputs)])
        return {i: at and Place(at, place.offset) for i, at in operands}
    for operand, location, start in stretches:
        if start <= place.offset and place.offset + length <= start + location.length:
            return {operand: Place(location, place.offset - start)}
    return None


def _along_diagonals(array: np.ndarray, places: list[Place], length: int) -> np.ndarray:
    """The least and the greatest element on each diagonal, or with one place, at each position."""
    array = np.moveaxis(array, [place.location.dim for place in places], range(-len(places), 0))
    *queries, keys = (slice(place.offset, place.offset + length) for place in places)
    array = array[..., queries[0], keys] if queries else array[..., keys]
    if not queries:
        rows = array.reshape(-1, length)
        return np.array([rows.min(0), rows.max(0)], float)
    diagonals = [array.diagonal(d, -2, -1) for d in range(1 - length, length)]
    return np.array([[x.min() for x in diagonals], [x.max() for x in diagonals]], float)
