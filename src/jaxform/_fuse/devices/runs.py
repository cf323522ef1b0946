"""Cutting each device's rows into blocks, and not the whole sequence.

The rows are reshaped to (runs, rows of a run), and only the second axis is cut. If the devices
split the sequence, they then split the runs, and each block has a part on every device.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..terms import build
from ..terms.model import Indexed, Term
from ..terms.named_axes import Axes, Axis
from ..terms.plans import Plan, Runner
from . import local

# A run has at least this many rows.
_SHORTEST = 16


def in_runs(plan: Plan, runner: Callable[[Plan], Runner]) -> Runner:
    """A function that runs the plan, by the one that `runner` gives for a plan in runs."""
    row, count = plan.row, _count(plan)
    length = row.size + -row.size % count
    # A repeated row has no position of its own, and must not reach a rule that is not linear.
    has_positions = any(isinstance(x, Indexed) and row in x.axes for x in plan.terms)
    cannot_pad = length > row.size and (has_positions or plan.has_nonlinear_derivative)
    if count == 1 or length < _SHORTEST * count or cannot_pad:
        return runner(plan)
    masked = _without_padding(plan) if length > row.size else plan
    inner = local.renamed(masked, {row: [count, length // count]})
    run = runner(inner)

    def on_runs(*args: Array) -> list[Array]:
        arrays = [padded(x, y.axes, row, length) for x, y in zip(args, plan.operands, strict=True)]
        arrays += [lax.iota(jnp.int32, length) < row.size] * (masked is not plan)
        pairs = zip(arrays, inner.operands, strict=True)
        results = run(*(x.reshape([axis.size for axis in y.axes]) for x, y in pairs))
        return [*map(_from_runs, results, plan.results, [row] * len(results))]

    return on_runs


def _count(plan: Plan) -> int:
    if plan.devices is None:  # `jit` may yet be told to split the points, with `in_shardings`.
        return math.gcd(plan.row.size, jax.device_count()) if plan.is_of_pairs else 1
    sizes, roles = dict(plan.devices.sizes), plan.devices.roles
    names = sizes if roles is None or plan.is_of_pairs else roles.sequence
    return math.prod(sizes.get(name, 1) for name in names)


def _without_padding(plan: Plan) -> Plan:
    """With a last operand that says which rows count in the sums."""
    is_real = build.operand(len(plan.operands), [plan.row], jnp.bool)

    def masked(_: Term, x: Term) -> Term:
        if not x.mixes([plan.row]):
            return x
        first, *others = x.inputs
        return x.but(inputs=[build.select(is_real, first, build.scalar(0, first.dtype)), *others])

    return dataclasses.replace(plan.rewritten(masked), operands=(*plan.operands, is_real))


def _from_runs(x: Array, like: Term, row: Axis) -> Array:
    if row not in like.axes:
        return x
    dim = like.axes.index(row)
    return unpadded(lax.collapse(x, dim, dim + 2), like.axes, row)


def padded(x: Array, axes: Sequence[Axis], row: Axis, length: int) -> Array:
    """With its last row repeated, so that the user's equations meet only real data."""
    if row not in axes or length == row.size:
        return x
    return jnp.pad(x, [(0, length - row.size if axis is row else 0) for axis in axes], "edge")


def unpadded(x: Array, axes: Axes, row: Axis) -> Array:
    return lax.slice_in_dim(x, 0, row.size, axis=axes.index(row))
