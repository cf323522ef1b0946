"""Taking one element from each row, as a loss takes the label's logit."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused

from . import terms
from .blocks import all_mapped
from .terms import Kind, Lookup, Term

Some = Sequence[Array | None]


def pick(lookup: Lookup, x: Array, index: Array) -> Array:
    """Along the last axis, with the value and the derivative that a gather in this mode has."""
    (chosen,) = Pick()(x, _clipped(x.shape[-1], index))
    return _out_of_range(lookup, x.shape[-1], chosen, index)


class Pick(Fused):
    """From rows and indices in range. Its derivative selects, because a scatter would not fuse."""

    def formula(self, *args: Array) -> list[Array]:
        x, index = args
        return [jnp.take_along_axis(x, index[..., None], -1, mode="promise_in_bounds")[..., 0]]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        """As a sum, it shares a kernel with the row's other sums, and suits a split vocabulary."""
        return self.formula(*args) if platform == "cpu" else [_selected(*args)]

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        return self(*primals), [_selected(cast(Array, tangents[0]), cast(Array, primals[1]))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return self(*all_mapped(args, axes))


def _selected(x: Array, index: Array) -> Array:
    is_chosen = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == index[..., None]
    return jnp.sum(x, -1, x.dtype, where=is_chosen)


def _widened(index: Array) -> Array:
    return index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)


def _clipped(length: int, index: Array) -> Array:
    return jnp.clip(_widened(index), 0, length - 1).astype(jnp.int32)


def _out_of_range(lookup: Lookup, length: int, chosen: Array, index: Array) -> Array:
    if lookup.mode is lax.GatherScatterMode.CLIP:
        return chosen
    is_filled = lookup.mode is lax.GatherScatterMode.FILL_OR_DROP
    other = jnp.full_like(chosen, lookup.fill) if is_filled else lax.stop_gradient(chosen)  # type: ignore[arg-type]
    in_range = (index >= 0) & (_widened(index) < length)
    return jnp.where(in_range, chosen, other)


@functools.cache
def _finisher(lookup: Lookup, length: int) -> functools.partial[Array]:
    return functools.partial(_out_of_range, lookup, length)


def hoisted(x: Term) -> Term:
    """A pick of an elementwise function, as that function of picks.

    So `log_softmax(logits)[label]` needs no second pass over the logits.
    """
    rows, index = x.inputs
    is_elementwise = lambda y: y.kind in (Kind.ELEMENTWISE, Kind.CUSTOM) and y.has(x.over)
    # Only what comes after a reduction of the row is worth moving.
    reductions = [y for y in terms.in_order([rows]) if set(y.over) & set(x.over)]
    late = terms.dependents(
        [rows],
        (y for y in reductions if y.kind is not Kind.SLICE and not y.has(x.over)),
        smooth=False,
    )
    is_end = lambda y: not (y in late and is_elementwise(y))
    if is_end(rows):
        return x
    clip, picked = Lookup(lax.GatherScatterMode.CLIP, None), dict[Term, Term]()
    for y in terms.in_order([rows], stop=is_end):
        if not is_end(y):
            picked[y] = y.but(inputs=[picked[z] for z in y.inputs], axes=x.axes)
        else:
            picked[y] = x.but(inputs=[y, index], dtype=y.dtype, detail=clip) if y.has(x.over) else y
    finish = _finisher(cast(Lookup, x.detail), math.prod(axis.size for axis in x.over))
    return terms.term(Kind.CUSTOM, [picked[rows], index], x.axes, x.dtype, finish)
