"""The boxes that let FP8 matmuls share an operand, and keep only FP8 copies and raw results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jaxform import Box, Op, markers, materialize

from ..analysis.decisions import Decisions
from ..matmul import fp8
from ..matmul.einsum import Dims
from . import storage

Mark = Callable[[Array], Array | Box]


class WithFp8Copy(Box):
    """A value beside its FP8 copy, whose scales are maxima along `axes`."""

    value: Array | Box
    copy: fp8.Quantised
    axes: Dims = dataclasses.field(metadata={"static": True})

    def materialize(self) -> Array:
        return materialize(self.value)


class Scaled(Box):
    """The result of `fp8.matmul`, before its scale has been applied."""

    raw: Array
    scale: Array

    @property
    def type(self) -> jax.core.ShapedArray:
        return jax.typeof(self.raw).update(dtype=jnp.dtype(jnp.float32))

    def materialize(self) -> Array:
        return fp8.rescaled(self.raw, self.scale)


class Normed(Box):
    """`value` is `base * factor`, as in an RMS norm, where each row has one factor.

    The rows' maxima then come from `base`, in the kernel that finds the factors.
    """

    value: Array
    base: Array
    factor: Array

    def materialize(self) -> Array:
        return self.value


def kept(copy: fp8.Quantised) -> fp8.Quantised:
    """An FP8 copy, marked so that the backward pass keeps it.

    The forward pass reads the original, because JAX may flush subnormal values when it stores them.
    """
    values, scale = map(storage.stored, copy)
    return fp8.Quantised(markers.stand_in(copy.values, values), scale)


def marks(
    decisions: Decisions, others: Mapping[Var, Mark]
) -> dict[Var, Callable[[Array | Box], WithFp8Copy]]:
    """What makes the FP8 copy of each activation that is quantised where it is computed.

    Each function also applies the variable's mark in `others`, if it has one.
    """
    return {
        var: functools.partial(_with_copy, axes, others.get(var))
        for var, axes in _activations(decisions)
    }


def norms(decisions: Decisions) -> dict[Op, Callable[..., Array | Box]]:
    """Rules that record a norm's two multiplications, by a row's factor and then by weights."""
    rules: dict[Op, Callable[..., Array | Box]] = {}
    for var, axes in _activations(decisions):
        last = decisions.uses.maker(var)
        if last is None or last.primitive.name != "mul" or var.aval.dtype != jnp.float32:
            continue
        earlier = filter(None, map(decisions.uses.maker, last.inputs))
        for op in (last, *earlier):
            side = _row_factor(op, var, axes)
            if side is not None:
                rules[last] = _weighted
                # A norm with no weights has one multiplication, and then this rule holds.
                rules[op] = functools.partial(_normed, side)
                break
    return rules


def _row_factor(op: Op, activation: Var, axes: Dims) -> int | None:
    """If `op` multiplies each row of the activation by one number, the position of that operand."""
    if op.primitive.name != "mul" or op.outputs[0].aval != activation.aval:
        return None
    for side in (1, 0):
        type_ = op.in_types[side]
        if type_.ndim == activation.aval.ndim and all(type_.shape[d] == 1 for d in axes):
            return side
    return None


def _activations(decisions: Decisions) -> Iterator[tuple[Var, Dims]]:
    """The activations of FP8 matmuls that the body computes in float32, with their summed axes."""
    for i, decision in decisions.matmuls.items():
        if form := decision.fp8:
            var = decisions.body.ops[i].inputs[form.activation]
            if decisions.uses.maker(var) and var not in decisions.in_half:
                yield var, form.spec.summed(form.activation)


def _normed(side: int, op: Op, *args: Array | Box) -> Normed:
    arrays = op.unbox(*args)
    value = op(*arrays)
    base, factor = lax.stop_gradient((arrays[1 - side], arrays[side]))
    return Normed(value, base, factor)


def _weighted(op: Op, *args: Array | Box) -> Array | Box:
    for normed, other in (args, args[::-1]):
        if isinstance(normed, Normed):
            value = op(*args)
            weights = lax.stop_gradient(materialize(other))
            return Normed(value, normed.base * weights, normed.factor)
    return op(*args)


def _with_copy(axes: Dims, mark: Mark | None, x: Array | Box) -> WithFp8Copy:
    value = materialize(x)
    if isinstance(x, Normed) and all(x.factor.shape[d] == 1 for d in axes):
        peak = jnp.max(jnp.abs(x.base), axes, keepdims=True, initial=0) * jnp.abs(x.factor)
        copy = fp8.quantise_below(value, peak)
    else:
        copy = fp8.quantise(value, axes)
    return WithFp8Copy(mark(value) if mark else value, kept(copy), axes)
