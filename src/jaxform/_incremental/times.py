"""Following the sequence's axis forwards, and how far ahead of the input each value is known.

    x                           lead  0     position t is known at step t
    pad(x, (3, 0))              lead  3     position t + 3 is known at step t
    x[1:]                       lead -1     position t - 1 is known at step t

A result needs a lead of 0 or more. A value with no `Time` does not depend on the sequence, and one
with two, as attention's scores have, is a value of *pairs*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxform import UnsupportedError
from jaxform._analysis import dataflow
from jaxform._analysis.primitives import CUMULATIVE
from jaxform.axes import Location, Signature
from jaxform.graph import Node

from . import shifts


class Time(NamedTuple):
    """Where a value has the axis.

    Attributes:
        lead: At step t, its positions up to `t + lead` can be computed.
        margins: How many positions were joined to it at each end, as a sink is to the keys.
        cause: If the lead is negative, the operation that made it so.
    """

    location: Location
    lead: int = 0
    margins: tuple[int, int] = (0, 0)
    cause: Node | None = None

    def shifted(self, node: Node, location: Location, by: int) -> Time:
        lead = self.lead + by
        return Time(location, lead, cause=(self.cause or node) if lead < 0 else None)


Times = tuple[Time, ...]


class NotCausal(UnsupportedError):
    """It is raised only if a result depends on the operation."""

    def __init__(self, node: Node, reason: str) -> None:
        # An operation inside one of JAX's functions is named for that function.
        ops = [each.op for each in (node, *reversed(node.calls))]
        source = next((op.source for op in ops if op.source.line), node.op.source)
        here = [op for op in ops if op.source == source or not op.source.line]
        name = next((op.name for op in here if op.name), node.op.primitive.name)
        layer = f", in {node.op.layer_source}," if node.op.layer_source else ""
        super().__init__(f"{name.lstrip('_')} at {source}{layer} {reason}")


def check_not_behind(time: Time) -> None:
    if time.cause is not None:
        raise NotCausal(
            time.cause,
            f"may look {-time.lead} position(s) ahead, so no cache can be derived. Pad a "
            "convolution only at its start, and shift with jnp.pad, as jnp.roll wraps round.",
        )


def is_along_scan(node: Node, operands: Sequence[Times]) -> bool:
    """Whether it is a scan whose steps are the positions."""
    if node.op.primitive.name != "scan":
        return False
    pairs = zip(node.inputs, operands, strict=True)
    sliced = [pair for i, pair in enumerate(pairs) if i in sliced_operands(node)]
    return any(time.location.dim == -x.type.ndim for x, times in sliced for time in times)


def sliced_operands(scan: Node) -> list[int]:
    pairs = enumerate(zip(scan.inputs, scan.op.bodies[0].inputs, strict=True))
    return [i for i, (outer, inner) in pairs if outer.type.ndim > inner.aval.ndim]


def is_cumulative(node: Node, location: Location) -> bool:
    op = node.op
    return (
        op.primitive.name in CUMULATIVE and op.params["axis"] - op.in_types[0].ndim == location.dim
    )


def of_scan(node: Node, operands: Sequence[Times]) -> list[Times | NotCausal]:
    """The results of a scan along the axis."""
    if node.op.params["reverse"]:
        raise NotCausal(node, "runs backwards along the sequence, so it looks ahead.")
    for i, (value, times) in enumerate(zip(node.inputs, operands, strict=True)):
        is_by_step = [x.location for x in times] == [Location.along(value.type.shape or (0,), 0)]
        if times and not (is_by_step and i in sliced_operands(node)):
            raise NotCausal(
                node,
                "may read any position in any step. Give it the sequence only as its xs, with "
                "the positions along their first axis.",
            )
        for time in times:
            check_not_behind(time)
    final = NotCausal(node, "gives a last carry that depends on the whole sequence.")
    carries = {carry.result for carry in dataflow.carries(node.op.bodies[0])}
    results = enumerate(node.outputs)
    return [final if i in carries else (Time(Location.along(x.type.shape, 0)),) for i, x in results]


def moved(
    node: Node, signature: Signature | None, operand: int, time: Time, length: int
) -> list[Time | None]:
    """Where a time of an operand goes in each result. All are None if it is reduced."""
    location, result = time.location, node.outputs[0].type
    stretches = shifts.stretches(node, location)
    if stretches is not None:
        start, new = stretches[operand].start, Location.along(result.shape, location.dim)
        before, after = time.margins
        margins = before + start, after + new.length - start - location.length
        # What a shift joins at one end takes the place of what it drops at the other.
        has_margins = min(margins) >= 0 and new.length - sum(margins) >= length
        return [time.shifted(node, new, start)._replace(margins=margins if has_margins else (0, 0))]
    window = shifts.window(node, location) if operand == 0 else None
    if window is not None and window.span:
        return [time.shifted(node, Location.along(result.shape, window.result), -window.span)]
    if is_cumulative(node, location) and shifts.is_whole(location):
        if node.op.params["reverse"]:
            raise NotCausal(node, "runs backwards along the sequence, so it looks ahead.")
        check_not_behind(time)
        return [Time(location)]
    alignment = signature and signature.align(operand, location)
    if not alignment:
        raise NotCausal(
            node,
            "mixes positions of the sequence in a way that cannot be proved causal. Those that can "
            "are masked attention, shifts, convolutions with a stride of 1, cumulative sums and "
            "lax.scan.",
        )
    return [at and time._replace(location=at) for at in alignment[len(node.inputs) :]]


def joined(node: Node, times: Iterable[Time]) -> Times:
    """Those of a result, from all that reach it."""
    by_dim: dict[int, Time] = {}
    for time in times:
        other = by_dim.setdefault(time.location.dim, time)
        if other.location != time.location:
            raise NotCausal(node, "has the sequence twice in one dimension.")
        margins = min(other.margins[0], time.margins[0]), min(other.margins[1], time.margins[1])
        by_dim[time.location.dim] = min(other, time, key=lambda x: x.lead)._replace(margins=margins)
    if len(by_dim) > 2:
        raise NotCausal(node, "has the sequence along more than two axes.")
    return tuple(by_dim[dim] for dim in sorted(by_dim))
