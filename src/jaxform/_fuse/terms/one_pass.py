"""Getting a row's maximum, its place and its sum of exponentials from one reading of the row.

As it is written, a log-softmax reads its logits three times: for the maximum, for the sum and for
the label. `rewritten` gives the plan on the right, whose two readings do not wait for each other:

    shift = max(logits)                         top, total = MaxAndSum(logits)
    sum_ = sum(exp(logits - shift))             shift = top
    (logits - shift - log(sum_))[label]         sum_ = total * exp(top - shift)
                                                logits[label] - shift - log(sum_)

The factor `exp(top - shift)` makes that right for any shift, and gives the shift its derivative. An
`argmax` of the same logits, as an accuracy needs, is a third result of that reading.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused
from jaxform._common.meshes import full

from . import build, graphs, picking
from .model import Function, Pick, Term
from .named_axes import Axes, Axis, leaves, separate, size
from .plans import Plan

# The axis along which a row's statistics are stacked, so that one term can hold them all.
_PAIR, _TRIPLE = (Axis(2),), (Axis(3),)
# The index is stacked with floats, and float32 holds every whole number up to this.
_LONGEST_ROW = 2**24


class MaxAndSum(Fused):
    """Along the last axis: the maximum, with no derivative, and `sum(exp(x - maximum))`.

    Attributes:
        with_index: Whether the `argmax` is a third result.
    """

    with_index: bool = False

    def formula(self, *args: Array) -> list[Array]:
        (x,) = args
        top = jnp.max(lax.stop_gradient(x), -1)
        index = [lax.argmax(x, x.ndim - 1, jnp.int32)] if self.with_index else []
        return [top, jnp.sum(_exponentials(x, top), -1), *index]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if platform == "cpu":  # There, a reduction of two arrays at once is not vectorised.
            return self.formula(*args)
        (x,) = args
        of_nothing = full((), -jnp.inf, x.dtype, x), full((), 0, x.dtype, x)
        # By itself, each element is the maximum, and its sum is exp(0).
        of_each = x, jnp.ones_like(x)
        if not self.with_index:
            return lax.reduce(of_each, of_nothing, _merge, [x.ndim - 1])
        index = jnp.zeros_like(x, jnp.int32) + jnp.arange(x.shape[-1], dtype=jnp.int32)
        no_index = full((), _LONGEST_ROW, index.dtype, x)
        return lax.reduce((*of_each, index), (*of_nothing, no_index), _merge_indexed, [x.ndim - 1])

    def jvp(
        self, primals: Sequence[Array | None], tangents: Sequence[Array | None]
    ) -> tuple[list[Array], list[Array | None]]:
        top, total, *index = self(*primals)
        weights = _exponentials(jnp.asarray(primals[0]), top)
        d_total = jnp.sum(weights * jnp.asarray(tangents[0]), -1)
        return [top, total, *index], [None, d_total, *(None for _ in index)]

    def batch(self, args: Sequence[Array | None], axes: Sequence[int | None]) -> list[Array]:
        return self(jnp.moveaxis(jnp.asarray(args[0]), axes[0] or 0, 0))


def _merge(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array]:
    """The maximum and the sum of two parts of a row. The sum with the lower maximum shrinks."""
    (max_a, sum_a), (max_b, sum_b) = first, second
    # The difference of two equal infinities would be NaN.
    shrink = jnp.where(max_a == max_b, 1, jnp.exp(-jnp.abs(max_a - max_b)))
    total = jnp.where(max_a > max_b, sum_a + sum_b * shrink, sum_b + sum_a * shrink)
    return jnp.maximum(max_a, max_b), total


def _merge_indexed(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array, Array]:
    """The same with the maximum's index. As in `argmax`, a NaN wins, and so does an earlier tie."""
    (max_a, _, index_a), (max_b, _, index_b) = first, second
    is_nan_a, is_nan_b = max_a != max_a, max_b != max_b
    is_tie = (max_a == max_b) | (is_nan_a & is_nan_b)
    takes_first = jnp.where(is_tie, index_a < index_b, (max_a > max_b) | is_nan_a)
    return *_merge(first[:2], second[:2]), jnp.where(takes_first, index_a, index_b)


def _exponentials(x: Array, top: Array) -> Array:
    shift = jnp.where(jnp.isfinite(top), top, 0)
    return jnp.exp(x - shift[..., None])


class _ReducedRows(NamedTuple):
    """What a reduction reads, and along which axes."""

    logits: Term
    over: Axes


@functools.lru_cache(64)
def rewritten(plan: Plan) -> Plan:
    """With each `sum(exp(x - shift))`, each `argmax(x)` and each pick taken beside `max(x)`."""
    plan = plan.rewritten(_hoist_pick)
    with_maximum = {_rows_of_maximum(x) for x in plan.terms if x.name == "reduce_max"}
    totals = {x for x in plan.terms if _is_total(x, plan.row) and _rows_of_total(x) in with_maximum}
    with_both = {_rows_of_total(x) for x in totals}
    differentiated = set(graphs.in_order(plan.results, stop=lambda x: x.name == "stop_gradient"))
    indices = {x for x in plan.terms if _is_index(x) and _rows_of_maximum(x) in with_both}
    with_index = {_rows_of_maximum(x) for x in indices}

    def replace(old: Term, new: Term) -> Term:
        if old in indices:
            index = _statistic(_index, _rows_of_maximum(new), with_index=True)
            return build.cast(index, new.dtype)
        if old in totals:
            statistic = functools.partial(
                _statistic, rows=_rows_of_total(new), with_index=_rows_of_total(old) in with_index
            )
            _, shift = _exponent(new).inputs
            inputs = statistic(_sum), statistic(_maximum), shift
            return Function(inputs, new.axes, new.dtype, _rescaled)
        is_shared_maximum = old.name == "reduce_max" and _rows_of_maximum(old) in with_both
        # The maximum of `MaxAndSum` has no derivative, so it cannot stand for one that needs it.
        if is_shared_maximum and old not in differentiated:
            has_index = _rows_of_maximum(old) in with_index
            return _statistic(_maximum, _rows_of_maximum(new), with_index=has_index)
        return new

    return plan.rewritten(replace)


def _hoist_pick(_: Term, x: Term) -> Term:
    return picking.hoisted(x) if isinstance(x, Pick) else x


def _is_total(x: Term, row: Axis) -> bool:
    """Whether it is `sum(exp(logits - shift))` along each row, in float32."""
    if x.name != "reduce_sum" or x.dtype != jnp.float32 or row in x.over:
        return False
    if x.inputs[0].name != "exp" or _exponent(x).name != "sub":
        return False
    logits, shift = _exponent(x).inputs
    return set(x.over) <= set(logits.axes) and not shift.has(x.over)


def _is_index(x: Term) -> bool:
    """Whether it is an `argmax` along one axis, which float32 can count."""
    if x.name != "argmax" or len(leaves(x.over)) != 1:
        return False
    length = size(x.over)
    return isinstance(length, int) and length <= _LONGEST_ROW


def _exponent(total: Term) -> Term:
    """The `y` in `sum(exp(y))`."""
    (exp,) = total.inputs
    return exp.inputs[0]


def _rows_of_maximum(maximum: Term) -> _ReducedRows:
    return _ReducedRows(maximum.inputs[0], maximum.over)


def _rows_of_total(total: Term) -> _ReducedRows:
    logits, _ = _exponent(total).inputs
    return _ReducedRows(logits, total.over)


def _statistic(choose: Callable[[Array], Array], rows: _ReducedRows, *, with_index: bool) -> Term:
    """One of a row's statistics. They share a term, and so share their reading of the logits."""
    logits, over = rows
    kept = separate(tuple(axis for axis in logits.axes if axis not in over))
    read, stack = (_max_sum_and_index, _TRIPLE) if with_index else (_max_and_sum, _PAIR)
    stacked = build.positional(read, logits, (*kept, over), (*kept, stack), over + stack)
    return build.positional(choose, stacked, (*kept, stack), kept, stack)


# Terms hold the functions below, and are equal only if they hold the same function object.


def _max_and_sum(x: Array) -> Array:
    return jnp.stack(MaxAndSum()(x), -1)


def _max_sum_and_index(x: Array) -> Array:
    top, total, index = MaxAndSum(with_index=True)(x)
    return jnp.stack([top, total, index.astype(x.dtype)], -1)


def _maximum(statistics: Array) -> Array:
    return lax.stop_gradient(statistics[..., 0])


def _sum(statistics: Array) -> Array:
    return statistics[..., 1]


def _index(statistics: Array) -> Array:
    return lax.stop_gradient(statistics[..., 2])


def _rescaled(total: Array, top: Array, shift: Array) -> Array:
    return total * jnp.exp(top - shift)
