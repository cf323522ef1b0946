"""Moving a slice from a large array up to the small ones that it is made from.

So `logits[:, :-1]` is computed from `hidden[:, :-1]`, and a softmax over scores with a column added
for a sink is computed from the scores and the column.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import cast

from jax import lax

from jaxform._analysis.axes import Axes, Axis, leaves, size, unify

from . import lifting, terms
from .terms import Equation, Kind, Ramp, Term

_COMBINERS = {"reduce_sum": lax.add_p, "reduce_max": lax.max_p}


class _Mixed(Exception):
    """An operation mixes the axis, so a part of its result needs all of its operand."""


def narrow(x: Term, axis: Axis, start: int, new: Axes) -> Term | None:
    """The part of `x` that begins at `start` along `axis`, and has the axes `new` in its place."""
    done: dict[Term, Term] = {}

    def swap(axes: Axes) -> Axes:
        return tuple(b for a in leaves(axes) for b in (new if a is axis else (a,)))

    def step(y: Term) -> Term:
        if not y.has([axis]):
            return y
        if axis in leaves(y.over):
            return _piece(y, start, new)
        if y.kind in (Kind.OPERAND, Kind.SLICE):
            return terms.term(Kind.SLICE, [y], swap(y.axes), y.dtype, start, [axis], [(axis,), new])
        if y.kind in (Kind.POSITION, Kind.RANDOM_BITS):
            strides = dict(_strides(y))
            ramp = Ramp(
                tuple(strides.values()), cast(Ramp, y.detail).offset + start * strides.get(axis, 0)
            )
            y = y.but(detail=ramp, dims=[(a,) for a in strides])
        return y.but(inputs=[done[z] for z in y.inputs], axes=swap(y.axes), dims=map(swap, y.dims))

    is_end = lambda y: not y.has([axis]) or axis in leaves(y.over) or y.kind is Kind.SLICE
    try:
        for y in terms.in_order([x], stop=is_end):
            done[y] = step(y)
    except _Mixed:
        return None
    return done[x]


def reduce_pieces(reduction: Term) -> Term | None:
    """A sum or maximum over a concatenation, as one over each piece."""
    if reduction.name not in _COMBINERS or len(over := leaves(reduction.over)) != 1:
        return None
    (x,), (axis,) = reduction.inputs, over
    joined = next((y for y in terms.in_order([x]) if is_joined_along(y, axis)), None)
    if joined is None:
        return None
    total = None
    for start, axes, _ in _pieces(joined):
        if (piece := narrow(x, axis, start, axes)) is None:
            return None
        piece = lifting.reduce(cast(Equation, reduction.detail), piece, axes)
        total = terms.elementwise(_COMBINERS[reduction.name], total, piece) if total else piece
    return total


def is_joined_along(x: Term, axis: Axis) -> bool:
    return x.name == "concatenate" and leaves(terms.layouts(x)[-1][_dimension(x)]) == (axis,)


def _dimension(joined: Term) -> int:
    return cast(int, dict(cast(Equation, joined.detail).params)["dimension"])


def _pieces(joined: Term) -> Iterator[tuple[int, Axes, Term]]:
    axes = [layout[_dimension(joined)] for layout in terms.layouts(joined)[:-1]]
    starts = itertools.accumulate(map(size, axes), initial=0)
    return zip(starts, axes, joined.inputs, strict=False)


def _piece(x: Term, start: int, new: Axes) -> Term:
    for first, axes, piece in _pieces(x) if x.name == "concatenate" else ():
        if first == start and unify(new, axes):
            return piece
    raise _Mixed


def _strides(x: Term) -> Iterator[tuple[Axis, int]]:
    for axes, stride in zip(x.dims, cast(Ramp, x.detail).strides, strict=True):
        for axis in reversed(leaves(axes)):
            yield axis, stride
            stride *= axis.size
