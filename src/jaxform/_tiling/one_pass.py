"""Getting a row's maximum and its sum of exponentials from one reading of the row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused
from jaxform._analysis.axes import Axis, separate

from . import picking, terms
from .blocks import full
from .plans import Plan
from .terms import Kind, Term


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


_PAIR = (Axis(2),)


def _rescaled(total: Array, top: Array, shift: Array) -> Array:
    return total * jnp.exp(top - shift)


@functools.lru_cache(64)
def rewritten(plan: Plan) -> Plan:
    """With each `sum(exp(x - shift))`, and each pick from a row, taken beside `max(x)`."""
    hoist = lambda _, x: picking.hoisted(x) if x.kind is Kind.PICK else x
    plan = plan.with_results(terms.rewrite(plan.results, hoist))
    maxima = {(x.inputs[0], x.over): x for x in plan.terms if x.name == "reduce_max"}
    differentiated = set(terms.in_order(plan.results, stop=lambda x: x.name == "stop_gradient"))
    logits_of = {}
    for x in plan.terms:
        exp = x.inputs[0] if x.name == "reduce_sum" and x.dtype == jnp.float32 else x
        if exp is not x and exp.name == "exp" and (gap := exp.inputs[0]).name == "sub":
            logits, shift = gap.inputs
            is_whole = set(x.over) <= set(logits.axes) and plan.row not in x.over
            if (logits, x.over) in maxima and is_whole and not shift.has(x.over):
                logits_of[x] = logits

    def both(fn: Callable[[Array], Array], logits: Term, x: Term) -> Term:
        kept = separate(tuple(axis for axis in logits.axes if axis not in x.over))
        layouts = (*kept, x.over), (*kept, _PAIR)
        pair = terms.positional(_both, [logits], layouts, x.dtype, x.over + _PAIR)
        return terms.positional(fn, [pair], [layouts[1], kept], x.dtype, _PAIR)

    def replace(old: Term, x: Term) -> Term:
        if old in logits_of:
            logits, shift = x.inputs[0].inputs[0].inputs
            parts = both(_sum, logits, x), both(_maximum, logits, x), shift
            return terms.term(Kind.CUSTOM, parts, x.axes, x.dtype, _rescaled)
        is_shared = any(old.inputs == (y,) and old.over == k.over for k, y in logits_of.items())
        if old.name == "reduce_max" and is_shared and old not in differentiated:
            return both(_maximum, x.inputs[0], x)
        return x

    return plan.with_results(terms.rewrite(plan.results, replace))
