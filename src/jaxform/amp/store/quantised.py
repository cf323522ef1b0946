"""The boxes that let FP8 products share an operand, and keep only FP8 copies and raw results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jaxform import Box, Op, markers, materialize

from ..decide.decisions import Decisions
from ..kernels import eight
from ..kernels.spelling import Axes
from . import storage

Mark = Callable[[Array], Array | Box]


class Eight(Box):
    """A value beside its FP8 copy, whose scales are maxima along `axes`."""

    value: Array | Box
    copy: eight.Quantised
    axes: Axes = dataclasses.field(metadata={"static": True})

    def materialize(self) -> Array:
        return materialize(self.value)


class Scaled(Box):
    """What `eight.product` gives."""

    raw: Array
    scale: Array

    @property
    def type(self) -> jax.core.ShapedArray:
        return jax.typeof(self.raw).update(dtype=jnp.dtype(jnp.float32))

    def materialize(self) -> Array:
        return eight.rescaled(self.raw, self.scale)


class Normed(Box):
    """`value` is `base * factor`, as in an RMS norm, where each row has one factor.

    The rows' maxima then come from `base`, in the kernel that finds the factors.
    """

    value: Array
    base: Array
    factor: Array

    def materialize(self) -> Array:
        return self.value


def kept(copy: eight.Quantised) -> eight.Quantised:
    """Were the forward pass to read the stored values, JAX might flush the subnormal ones."""
    values, scale = map(storage.stored, copy)
    return eight.Quantised(markers.stand_in(copy.values, values), scale)


def marks(
    decided: Decisions, others: Mapping[Var, Mark]
) -> dict[Var, Callable[[Array | Box], Eight]]:
    """For the activations that are quantised where they are computed."""
    pairs = _activations(decided)
    return {var: functools.partial(_with_copy, axes, others.get(var)) for var, axes in pairs}


def norms(decided: Decisions) -> dict[Op, Callable[..., Array | Box]]:
    """Rules for the multiplications by a row's factor, and then by weights, that make one."""
    rules: dict[Op, Callable[..., Array | Box]] = {}
    for var, axes in _activations(decided):
        last = decided.uses.maker(var)
        if last is None or last.primitive.name != "mul" or var.aval.dtype != jnp.float32:
            continue
        for op in (last, *filter(None, map(decided.uses.maker, last.inputs))):
            is_row = [
                t.ndim == var.aval.ndim and all(t.shape[d] == 1 for d in axes)
                for t in op.in_types[:2]
            ]
            if op.primitive.name == "mul" and op.outputs[0].aval == var.aval and any(is_row):
                rules |= {last: _weighted, op: functools.partial(_normed, int(bool(is_row[1])))}
                break
    return rules


def _activations(decided: Decisions) -> Iterator[tuple[Var, Axes]]:
    for i, decision in decided.products.items():
        if form := decision.fp8:
            var = decided.body.ops[i].inputs[form.activation]
            if decided.uses.maker(var) and var not in decided.narrow:
                yield var, form.spelling.summed(form.activation)


def _normed(side: int, op: Op, *args: Array | Box) -> Normed:
    arrays = op.unbox(*args)
    return Normed(op(*arrays), *lax.stop_gradient((arrays[1 - side], arrays[side])))


def _weighted(op: Op, *args: Array | Box) -> Array | Box:
    for normed, other in (args, args[::-1]):
        if isinstance(normed, Normed):
            return Normed(
                op(*args), normed.base * lax.stop_gradient(materialize(other)), normed.factor
            )
    return op(*args)


def _with_copy(axes: Axes, mark: Mark | None, x: Array | Box) -> Eight:
    value = materialize(x)
    if isinstance(x, Normed) and all(x.factor.shape[d] == 1 for d in axes):
        peak = jnp.max(jnp.abs(x.base), axes, keepdims=True, initial=0) * jnp.abs(x.factor)
        copy = eight.quantise_below(value, peak)
    else:
        copy = eight.quantise(value, axes)
    return Eight(mark(value) if mark else value, kept(copy), axes)
