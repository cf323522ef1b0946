"""Results that take the best of all the rows, and so are finished after the loop.

A loop gives only what lies along its rows, and sums over them. For `argmin(x.ravel())` it gives
each row's least element with its column, and a step on those small arrays chooses among the rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform.axes.signatures import Shape

from ..terms import build
from ..terms.model import Positional, Reduce, Slice, Term
from ..terms.named_axes import Axes, fresh, leaves, separate, size

RANKINGS = "argmax", "argmin", "top_k"


def can_finish(x: Term, rows: Axes) -> bool:
    """Whether `in_two_steps` takes a term that mixes the rows, and is no sum."""
    if isinstance(x, Reduce) or (isinstance(x, Slice) and x.inputs[0].is_sum):
        return True
    over = leaves(x.over)
    if not isinstance(x, Positional) or x.name not in RANKINGS or not _is_along_last(x):
        return False
    # Ties go to the lowest index, so the rows must be the slower part of it.
    ranked = leaves(x.layouts[0][-1])
    columns = ranked[len(leaves(rows)) :]
    is_by_rows = ranked[: len(leaves(rows))] == leaves(rows) and {*ranked} <= {*over}
    return is_by_rows and bool(columns) and x.params.get("k", 1) <= size(columns)


def _is_along_last(ranking: Positional) -> bool:
    last = len(ranking.layouts[0]) - 1
    (dim,) = ranking.params.get("axes", [ranking.params.get("axis", last)])
    return dim == last


def in_two_steps(x: Term, rows: Axes) -> tuple[Term, Sequence[Term]]:
    """The same term, made of parts that a loop over the rows can give, and those parts."""
    if isinstance(x, Slice) and x.inputs[0].is_sum:  # It is a short diagonal.
        return x, x.inputs
    if x.is_sum or not x.mixes(rows):
        return x, [x]
    if isinstance(x, Positional):
        return _ranked(x, leaves(rows))
    assert isinstance(x, Reduce)
    others = tuple(axis for axis in leaves(x.over) if axis not in leaves(rows))
    part = build.reduce(x.equation, x.inputs[0], others)
    remaining = tuple(axis for axis in leaves(x.over) if axis not in others)
    return x.but(inputs=[part], over=remaining), [part]


def _ranked(x: Positional, rows: Axes) -> tuple[Term, Sequence[Term]]:
    (scores,), (*leading, ranked) = x.inputs, x.layouts[0]
    columns = leaves(ranked)[len(rows) :]
    count = x.params.get("k", 1)
    (best,) = fresh([count])
    of_rows = *leading, *separate(rows)
    before, after = (*of_rows, columns), (*of_rows, best)
    parts = [
        Positional(
            (scores,),
            leaves(*after),
            dtype,
            _BestOfEachRow(x.name, count),
            (before, after, after),
            result,
            over=columns + best,
        )
        for result, dtype in enumerate((scores.dtype, jnp.dtype(jnp.int32)))
    ]
    merged = *leading, rows + best
    operation = _BestOfAllRows(x.name, count, size(columns), x.dtype)
    layouts = merged, merged, *x.layouts[1:]
    return x.but(inputs=parts, operation=operation, layouts=layouts, over=x.over + best), parts


def _best(name: str, count: int, x: Array) -> Sequence[Array]:
    """The best elements along the last axis, and their indices."""
    if name == "top_k":
        return lax.top_k(x, count)
    extreme, position = (jnp.max, jnp.argmax) if name == "argmax" else (jnp.min, jnp.argmin)
    return extreme(x, -1, keepdims=True), position(x, -1, keepdims=True).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class _BestOfEachRow:
    name: str
    count: int

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        return [*_best(self.name, self.count, *operands)]


@dataclasses.dataclass(frozen=True)
class _BestOfAllRows:
    """From each row's best elements and their columns to the results of the user's operation."""

    name: str
    count: int
    width: int
    dtype: jnp.dtype

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        candidates, columns = operands
        values, chosen = _best(self.name, self.count, candidates)
        dtype = jnp.int32 if self.name == "top_k" else self.dtype
        row = (chosen // self.count).astype(dtype)
        index = row * self.width + jnp.take_along_axis(columns, chosen, -1).astype(dtype)
        return [values, index] if self.name == "top_k" else [index[..., 0]]
