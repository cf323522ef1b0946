"""Giving each of a point's coordinates an array of its own.

XLA writes an array out before it sums a short axis, and vectorises neither step well. Unrolled, the
whole formula for a pair is one elementwise kernel:

    square(x[i, :] - y[j, :]).sum()     ->    square(x0[i] - y0[j]) + square(x1[i] - y1[j]) + ...
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.families import COMPARISONS

from . import build, graphs
from .model import Elementwise, Function, Matmul, Operand, Reduce, Term
from .named_axes import Axes, Axis
from .plans import Plan, Runner

_LONGEST = 32
# Unrolling several axes multiplies the terms, and with them the time to compile.
_MOST_TERMS = 512


def unrolled(plan: Plan, runner: Callable[[Plan], Runner]) -> Runner:
    """A function that runs the plan, by the one that `runner` gives for the unrolled plan."""
    axis = next((axis for axis in _short_sums(plan) if _can_unroll(plan, axis)), None)
    if axis is None:
        return runner(plan)
    copies: dict[Term, list[Term]] = {}
    operands: list[Term] = []
    for x in plan.operands:
        count = axis.size if axis in x.axes else 1
        axes = _without(x.axes, axis)
        copies[x] = [build.operand(len(operands) + i, axes, x.dtype) for i in range(count)]
        operands += copies[x]
    guards = _guards(plan)
    for x in plan.terms:
        if x not in copies:
            copies[x] = _copies(x, [copies[y] for y in x.inputs], axis)
        if axis in x.over and x in guards:
            copies[x] = [Function((y,), y.axes, y.dtype, guards[x]) for y in copies[x]]
    results = tuple(dict.fromkeys(y for x in plan.results for y in copies[x]))
    if any(isinstance(x, Operand) for x in results):
        return runner(plan)
    needed = plan.needed and copies[plan.needed][0]
    inner = dataclasses.replace(plan, results=results, operands=tuple(operands), needed=needed)
    run = unrolled(inner, runner)

    def on_coordinates(*args: Array) -> list[Array]:
        arrays: list[Array] = []
        for x, array in zip(plan.operands, args, strict=True):
            arrays += jnp.unstack(array, axis=x.axes.index(axis)) if axis in x.axes else [array]
        values = dict(zip(results, run(*arrays), strict=True))
        return [_stacked(x, [values[y] for y in copies[x]], axis) for x in plan.results]

    return on_coordinates


def _guards(plan: Plan) -> dict[Term, Callable[[Array], Array]]:
    """For each term that must be computed only once, the function that sees to it.

    XLA may copy an elementwise formula into each of its readers, and round the copies differently.
    Then no element need equal the row's maximum, which is how a derivative or a mask finds it.
    """
    chosen = [x for x in plan.terms if x.mixes(plan.columns) and not x.is_sum]
    after_choice = graphs.dependents(plan.results, chosen, smooth=False)
    comparisons = (x for x in after_choice if x.name in COMPARISONS and plan.is_large(x))
    smooth = graphs.in_order(plan.results, stop=lambda x: x.name == "stop_gradient")
    extremes = (x for x in smooth if x.name in ("reduce_max", "reduce_min"))
    guards: dict[Term, Callable[[Array], Array]] = {}
    guards.update(dict.fromkeys(graphs.in_order(extremes), _once_in_derivatives))
    guards.update(dict.fromkeys(graphs.in_order(comparisons), lax.optimization_barrier))
    return guards


@jax.custom_jvp
def _once_in_derivatives(x: Array) -> Array:
    return x


_once_in_derivatives.defjvp(lambda xs, tangents: (lax.optimization_barrier(*xs), *tangents))


def _short_sums(plan: Plan) -> list[Axis]:
    summed = (axis for x in plan.terms if plan.is_large(x) for axis in x.over)
    static = (axis for axis in summed if isinstance(axis.size, int) and axis not in plan.columns)
    return [axis for axis in dict.fromkeys(static) if axis.size <= _LONGEST]


def _can_unroll(plan: Plan, axis: Axis) -> bool:
    along = [x for x in plan.terms if axis in x.axes or axis in x.over]
    if len(along) * axis.size > _MOST_TERMS:
        return False
    return all(_is_simple(x, plan, axis) for x in along)


def _is_simple(x: Term, plan: Plan, axis: Axis) -> bool:
    if isinstance(x, Matmul):  # One of two small arrays is quick as it is.
        return x.is_float and any(axis in y.axes and plan.is_large(y) for y in x.inputs)
    if isinstance(x, Reduce):
        return axis not in x.over or x.name in _COMBINERS
    return isinstance(x, Operand | Elementwise | Function)


def _copies(x: Term, inputs: Sequence[Sequence[Term]], axis: Axis) -> list[Term]:
    """The term for each position along the axis, or just one if it does not vary along it."""
    if axis not in x.axes and axis not in x.over:
        return [x.but(inputs=[each[0] for each in inputs])]
    axes, over = _without(x.axes, axis), _without(x.over, axis)
    parts = []
    for i in range(axis.size):
        operands = [each[i % len(each)] for each in inputs]
        if isinstance(x, Matmul):
            product = build.multiply(*(build.cast(y, _wide(x)) for y in operands))
            parts.append(build.total(product, over).but(axes=axes))
        elif isinstance(x, Reduce) and not over:
            parts.append(build.cast(operands[0], _wide(x)))
        else:
            parts.append(x.but(inputs=operands, axes=axes, over=over))
    if axis in x.over:
        combine = _COMBINERS["reduce_sum" if x.is_sum else x.name]
        join = lambda a, b: build.function(combine, a, b).but(axes=axes)
        parts = [functools.reduce(join, parts)]
    return [build.cast(part, x.dtype) for part in parts]


def _wide(x: Term) -> jnp.dtype:
    """Half-precision numbers are added up in float32."""
    return jnp.dtype(jnp.float32) if x.is_float and x.dtype.itemsize < 4 else x.dtype


def _without(axes: Axes, axis: Axis) -> Axes:
    return tuple(other for other in axes if other is not axis)


def _stacked(x: Term, arrays: Sequence[Array], axis: Axis) -> Array:
    return jnp.stack(arrays, x.axes.index(axis)) if axis in x.axes else arrays[0]


# A chain of maxima would share a derivative unevenly among three elements that tie.
_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
