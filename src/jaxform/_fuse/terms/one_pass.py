"""Getting a row's maximum and its sum of exponentials from one reading of the row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused
from jaxform._common.meshes import full

from . import build, graphs, picking
from .model import Function, Pick, Term
from .named_axes import Axes, Axis, separate
from .plans import Plan


class MaxAndSum(Fused):
    """Along the last axis: the maximum, with no derivative, and `sum(exp(x - maximum))`."""

    def formula(self, *args: Array) -> list[Array]:
        (x,) = args
        top = jnp.max(lax.stop_gradient(x), -1)
        return [top, jnp.sum(_exponentials(x, top), -1)]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if platform == "cpu":  # There, a reduction of two arrays at once is not vectorised.
            return self.formula(*args)

        def merge(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
            ratio = jnp.where(a[0] == b[0], 1, jnp.exp(-jnp.abs(a[0] - b[0])))
            total = jnp.where(a[0] > b[0], a[1] + b[1] * ratio, b[1] + a[1] * ratio)
            return jnp.maximum(a[0], b[0]), total

        (x,) = args
        start = full((), -jnp.inf, x.dtype, x), full((), 0, x.dtype, x)
        return lax.reduce((x, jnp.ones_like(x)), start, merge, [x.ndim - 1])

    def jvp(
        self, primals: Sequence[Array | None], tangents: Sequence[Array | None]
    ) -> tuple[list[Array], list[Array | None]]:
        top, total = self(*primals)
        weights = _exponentials(jnp.asarray(primals[0]), top)
        return [top, total], [None, jnp.sum(weights * jnp.asarray(tangents[0]), -1)]

    def batch(self, args: Sequence[Array | None], axes: Sequence[int | None]) -> list[Array]:
        return self(jnp.moveaxis(jnp.asarray(args[0]), axes[0] or 0, 0))


def _exponentials(x: Array, top: Array) -> Array:
    return jnp.exp(x - jnp.where(jnp.isfinite(top), top, 0)[..., None])


def _both(x: Array) -> Array:
    return jnp.stack(MaxAndSum()(x), -1)


def _maximum(both: Array) -> Array:
    return lax.stop_gradient(both[..., 0])


def _sum(both: Array) -> Array:
    return both[..., 1]


def _rescaled(total: Array, top: Array, shift: Array) -> Array:
    return total * jnp.exp(top - shift)


# The axis along which a maximum and a sum are stacked, so that one term can hold both.
_PAIR = (Axis(2),)


@functools.lru_cache(64)
def rewritten(plan: Plan) -> Plan:
    """With each `sum(exp(x - shift))`, and each pick from a row, taken beside `max(x)`."""
    plan = plan.rewritten(lambda _, x: picking.hoisted(x) if isinstance(x, Pick) else x)
    maxima = {_rows(x) for x in plan.terms if x.name == "reduce_max"}
    totals = {x for x in plan.terms if _is_total(x, plan.row) and _exponent_rows(x) in maxima}
    shared = {*map(_exponent_rows, totals)}
    differentiated = set(graphs.in_order(plan.results, stop=lambda x: x.name == "stop_gradient"))

    def replace(old: Term, x: Term) -> Term:
        if old in totals:
            logits, shift = x.inputs[0].inputs[0].inputs
            parts = _statistic(_sum, logits, x.over), _statistic(_maximum, logits, x.over), shift
            return Function(parts, x.axes, x.dtype, _rescaled)
        if old.name == "reduce_max" and _rows(old) in shared and old not in differentiated:
            return _statistic(_maximum, x.inputs[0], x.over)
        return x

    return plan.rewritten(replace)


def _rows(reduction: Term) -> tuple[Term, Axes]:
    """What a reduction reads, and along which axes."""
    return reduction.inputs[0], reduction.over


def _exponent_rows(total: Term) -> tuple[Term, Axes]:
    """The same for the `x` in `sum(exp(x - shift))`."""
    (exp,) = total.inputs
    return exp.inputs[0].inputs[0], total.over


def _is_total(x: Term, row: Axis) -> bool:
    """Whether it is `sum(exp(logits - shift))` along each row, in float32."""
    if x.name != "reduce_sum" or x.dtype != jnp.float32 or row in x.over:
        return False
    (exp,) = x.inputs
    if exp.name != "exp" or exp.inputs[0].name != "sub":
        return False
    logits, shift = exp.inputs[0].inputs
    return set(x.over) <= set(logits.axes) and not shift.has(x.over)


def _statistic(choose: Callable[[Array], Array], logits: Term, over: Axes) -> Term:
    """The maximum or the sum. The two share a term, and so share their reading of the logits."""
    kept = separate(tuple(axis for axis in logits.axes if axis not in over))
    both = build.positional(_both, logits, (*kept, over), (*kept, _PAIR), over + _PAIR)
    return build.positional(choose, both, (*kept, _PAIR), kept, _PAIR)
