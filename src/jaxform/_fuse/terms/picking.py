"""Taking one element from each row, as a loss takes the label's logit.

A pick of an elementwise function is that function of picks. So `hoisted` turns the first of these
into the second, which does not read the logits again once their row has been reduced:

    (logits - logsumexp(logits))[label]
    logits[label] - logsumexp(logits)
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused
from jaxform._common.mapping import all_mapped

from . import graphs
from .model import Elementwise, Function, Lookup, Pick, Slice, Term
from .named_axes import size

_Some = Sequence[Array | None]
_CLIP = Lookup(lax.GatherScatterMode.CLIP, None)


def pick(lookup: Lookup, rows: Array, index: Array) -> Array:
    """Along the last axis, with the value and the derivative that a gather in this mode has."""
    length = rows.shape[-1]
    clipped = jnp.clip(_widened(index), 0, length - 1).astype(jnp.int32)
    (chosen,) = PickOne()(rows, clipped)
    return _mend_out_of_range(lookup, length, chosen, index)


class PickOne(Fused):
    """One element of each row, at an index that is in range."""

    def formula(self, *args: Array) -> list[Array]:
        rows, index = args
        chosen = jnp.take_along_axis(rows, index[..., None], -1, mode="promise_in_bounds")
        return [chosen[..., 0]]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        if platform == "cpu":
            return self.formula(*args)
        # As a sum, it shares a kernel with the row's other sums, and suits a split vocabulary.
        return [_as_masked_sum(*args)]

    def jvp(self, primals: _Some, tangents: _Some) -> tuple[list[Array], _Some]:
        # The transpose of a gather is a scatter, which XLA would not fuse with its neighbours.
        d_rows, index = cast(Array, tangents[0]), cast(Array, primals[1])
        return self(*primals), [_as_masked_sum(d_rows, index)]

    def batch(self, args: _Some, axes: Sequence[int | None]) -> list[Array]:
        return self(*all_mapped(args, axes))


def _as_masked_sum(rows: Array, index: Array) -> Array:
    is_chosen = lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1) == index[..., None]
    return jnp.sum(rows, -1, rows.dtype, where=is_chosen)


def _widened(index: Array) -> Array:
    """An integer of 8 or 16 bits may not hold the length of a row, to be compared with it."""
    if index.dtype.itemsize < jnp.dtype(jnp.int32).itemsize:
        return index.astype(jnp.int32)
    return index


def _mend_out_of_range(lookup: Lookup, length: int, chosen: Array, index: Array) -> Array:
    """What the user's gather gives, from the elements that were chosen at the clipped index."""
    if lookup.mode is lax.GatherScatterMode.CLIP:
        return chosen
    if lookup.mode is lax.GatherScatterMode.FILL_OR_DROP:
        outside = jnp.full_like(chosen, lookup.fill)  # type: ignore[arg-type]
    else:  # The index was promised to be in range. A gather clips it, and its gradient drops it.
        outside = lax.stop_gradient(chosen)
    is_in_range = (index >= 0) & (_widened(index) < length)
    return jnp.where(is_in_range, chosen, outside)


@functools.cache
def _mender(lookup: Lookup, length: int) -> functools.partial[Array]:
    """The same object for the same arguments, so that terms can be equal."""
    return functools.partial(_mend_out_of_range, lookup, length)


def hoisted(x: Pick) -> Term:
    """The pick, moved before the elementwise steps that follow a reduction of its rows."""
    rows, index = x.inputs
    columns = x.over
    reductions = [
        y
        for y in graphs.in_order([rows])
        if y.mixes(columns) and not y.has(columns) and not isinstance(y, Slice)
    ]
    # Earlier steps must run on whole rows anyway, for the reduction.
    after_reduction = graphs.dependents([rows], reductions, smooth=False)

    def runs_on_picks(y: Term) -> bool:
        return y in after_reduction and isinstance(y, Elementwise | Function) and y.has(columns)

    if not runs_on_picks(rows):
        return x
    picked: dict[Term, Term] = {}
    for y in graphs.in_order([rows], stop=lambda y: not runs_on_picks(y)):
        if runs_on_picks(y):
            picked[y] = y.but(inputs=[picked[z] for z in y.inputs], axes=x.axes)
        elif y.has(columns):
            picked[y] = x.but(inputs=[y, index], dtype=y.dtype, lookup=_CLIP)
        else:
            picked[y] = y
    # The inner picks clip their index, as a fill must not go through the elementwise steps.
    return Function((picked[rows], index), x.axes, x.dtype, _mender(x.lookup, size(columns)))
