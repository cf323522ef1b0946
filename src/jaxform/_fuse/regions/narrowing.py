"""Moving a slice from a large array up to the small ones that it is made from.

So `logits[:, :-1]` is computed from `hidden[:, :-1]`, and a softmax over scores with a column added
for a sink is computed from the scores and the column.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax import lax

from ..terms import build, graphs
from ..terms.model import Indexed, Outside, Positional, Ramp, Reduce, Slice, Term
from ..terms.named_axes import Axes, Axis, Unifier, leaves, size

_COMBINERS = {"reduce_sum": lax.add_p, "reduce_max": lax.max_p}


class _Segment(NamedTuple):
    """One operand of a concatenation, and where it lies along the joined dimension."""

    start: int
    axes: Axes
    term: Term


def narrow(x: Term, axis: Axis, start: int, kept: Axes, unifier: Unifier) -> Term | None:
    """The part of `x` that begins at `start` along `axis`, and has the axes `kept` in its place.

    It is None if that part needs all of some array along the axis. The caller must then undo what
    has been unified.
    """

    def rename(axes: Axes) -> Axes:
        return tuple(new for old in leaves(axes) for new in (kept if old is axis else [old]))

    def is_end(y: Term) -> bool:
        return not y.has([axis]) or y.mixes([axis]) or isinstance(y, Slice)

    parts: dict[Term, Term] = {}
    for y in graphs.in_order([x], stop=is_end):
        part: Term | None
        if not y.has([axis]):
            part = y
        elif y.has_nonlinear_derivative:  # Its rule also gives a gradient for the rest.
            part = None
        elif y.mixes([axis]):
            part = _matching_segment(y, axis, start, kept, unifier)
        elif isinstance(y, Outside | Slice):
            part = Slice((y,), rename(y.axes), y.dtype, start, kept, over=(axis,))
        else:
            shifted = _shifted(y, axis, start) if isinstance(y, Indexed) else y
            part = shifted.renamed(rename).but(inputs=[parts[z] for z in y.inputs])
        if part is None:
            return None
        parts[y] = part
    return parts[x]


def reduce_segments(reduction: Reduce, unifier: Unifier) -> Term | None:
    """A sum or maximum over a concatenation, as one over each segment. None as for `narrow`."""
    over = leaves(reduction.over)
    if reduction.name not in _COMBINERS or len(over) != 1:
        return None
    (x,), (axis,) = reduction.inputs, over
    joined = next((y for y in graphs.in_order([x]) if is_joined_along(y, axis)), None)
    if not isinstance(joined, Positional):
        return None
    total = None
    for segment in _segments(joined):
        part = narrow(x, axis, segment.start, segment.axes, unifier)
        if part is None:
            return None
        part = build.reduce(reduction.equation, part, segment.axes)
        total = build.elementwise(_COMBINERS[reduction.name], total, part) if total else part
    return total


def is_joined_along(x: Term, axis: Axis) -> bool:
    if not isinstance(x, Positional) or x.name != "concatenate":
        return False
    return leaves(x.layout[x.params["dimension"]]) == (axis,)


def _segments(joined: Positional) -> Iterator[_Segment]:
    axes = [layout[joined.params["dimension"]] for layout in joined.layouts[:-1]]
    starts = itertools.accumulate(map(size, axes), initial=0)
    return map(_Segment, starts, axes, joined.inputs)


def _matching_segment(x: Term, axis: Axis, start: int, kept: Axes, unifier: Unifier) -> Term | None:
    """The operand of a concatenation that the slice takes, if it takes exactly one."""
    if not isinstance(x, Positional) or not is_joined_along(x, axis):
        return None
    for segment in _segments(x):
        if segment.start == start and unifier.unify(kept, segment.axes):
            return segment.term
    return None


def _shifted(x: Indexed, axis: Axis, start: int) -> Indexed:
    """The same function of the index, where the axis is counted from `start`."""
    strides = dict(x.ramp.of_each_axis())
    offset = x.ramp.offset + start * strides.get(axis, 0)
    return x.but(ramp=Ramp(tuple((each,) for each in strides), tuple(strides.values()), offset))
