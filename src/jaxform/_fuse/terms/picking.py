"""Taking one element from each row, as a loss takes the label's logit."""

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

Some = Sequence[Array | None]


def pick(lookup: Lookup, x: Array, index: Array) -> Array:
    """Along the last axis, with the value and the derivative that a gather in this mode has."""
    (chosen,) = PickOne()(x, _clipped(x.shape[-1], index))
    return _out_of_range(lookup, x.shape[-1], chosen, index)


class PickOne(Fused):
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
    if lookup.mode is lax.GatherScatterMode.FILL_OR_DROP:
        other = jnp.full_like(chosen, lookup.fill)  # type: ignore[arg-type]
    else:  # The gather clips a broken promise, and the scatter of its gradient drops it.
        other = lax.stop_gradient(chosen)
    in_range = (index >= 0) & (_widened(index) < length)
    return jnp.where(in_range, chosen, other)


@functools.cache
def _finisher(lookup: Lookup, length: int) -> functools.partial[Array]:
    """The same object for the same arguments, so that terms can be equal."""
    return functools.partial(_out_of_range, lookup, length)


def hoisted(x: Pick) -> Term:
    """A pick of an elementwise function, as that function of picks.

    So `log_softmax(logits)[label]` needs no second pass over the logits.
    """
    rows, index = x.inputs
    # Only what comes after a reduction of the row is worth moving.
    mixing = [y for y in graphs.in_order([rows]) if y.mixes(x.over) and not isinstance(y, Slice)]
    late = graphs.dependents([rows], (y for y in mixing if not y.has(x.over)), smooth=False)

    def moves(y: Term) -> bool:
        return y in late and isinstance(y, Elementwise | Function) and y.has(x.over)

    if not moves(rows):
        return x
    clip = Lookup(lax.GatherScatterMode.CLIP, None)
    picked: dict[Term, Term] = {}
    for y in graphs.in_order([rows], stop=lambda y: not moves(y)):
        if moves(y):
            picked[y] = y.but(inputs=[picked[z] for z in y.inputs], axes=x.axes)
        elif y.has(x.over):
            picked[y] = x.but(inputs=[y, index], dtype=y.dtype, lookup=clip)
        else:
            picked[y] = y
    return Function((picked[rows], index), x.axes, x.dtype, _finisher(x.lookup, size(x.over)))
