"""Preparing a head's operands, once for all blocks, so that its matmuls run fast on a GPU.

The vocabulary is padded. With bfloat16, two more features make the matmul subtract each token's
mean logit, so what it writes keeps its precision in float16, however large the logits are.

With `shift = high + low` as the mean logit in two bfloat16 parts, and the weights padded with ones:

    offsets = ([x, -high, -low] / unit) @ [w, 1, 1]     This is what is written, in float16.
    logits = offsets * unit + shift
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxform import Fused
from jaxform._analysis import families
from jaxform._fuse.terms import build, graphs
from jaxform._fuse.terms.model import Function, Matmul, Operand, Slice, Term
from jaxform._fuse.terms.named_axes import Axes, Axis
from jaxform._fuse.terms.plans import Plan

from .in_tiles import HalfMultiply, Some

# Matmuls are fastest with a multiple of this many classes, and a multiple of 8 features.
_CLASSES, _FEATURES = 128, 8
# The features that hold the shift: its high part and its low part.
_SHIFT_FEATURES = 2
# The unit of a stored logit. With it, float16 holds differences from 2e-5 to 2e7.
_UNIT = 256.0
# The mean logit is taken over this many classes, evenly spaced. Any shift gives the same function.
_SAMPLE = 256
_FLOAT16, _FLOAT32 = jnp.dtype(jnp.float16), jnp.dtype(jnp.float32)


def prepared(
    plan: Plan, args: Sequence[Array], *, is_shared: bool
) -> tuple[Plan, tuple[Array, ...]]:
    """A plan with the same results, and its operands.

    If devices share the work, the derivatives do without the extra features. Cutting those from the
    weights' gradient would keep XLA from sending each device only its own part.
    """
    arrays = dict(zip(plan.operands, args, strict=True))
    may_round = not _ranks_logits(plan)

    def stand_in(array: Array, axes: Axes, dtype: jnp.dtype) -> Term:
        x = build.operand(len(arrays), axes, dtype)
        arrays[x] = array
        return x

    def replace(_: Term, matmul: Term) -> Term:
        if not isinstance(matmul, Matmul) or not _is_head(plan, matmul):
            return matmul
        # The features have the axis of the tokens, so they sort before the weights.
        x, w = sorted(matmul.inputs, key=lambda y: plan.row not in y.axes)
        multiply = cast(HalfMultiply, matmul.dot.multiply)
        (feature,) = matmul.over
        (column,) = (axis for axis in w.axes if axis is not feature)
        is_shifted = may_round and multiply.dtype == jnp.bfloat16
        extra = _extra_features(feature.size) if is_shifted else 0
        longer = {feature: _longer(feature, extra), column: _padded_classes(column)}

        def lengthened(axes: Axes) -> Axes:
            return tuple(longer.get(axis, axis) for axis in axes)

        features = arrays[x].astype(multiply.dtype)
        weights = arrays[w].astype(multiply.dtype)
        if not is_shared:
            (features,) = _RowMajor()(features)
        if is_shifted and is_shared:
            features, weights = lax.stop_gradient((features, weights))
        widths = [(0, longer[axis].size - axis.size, 0) for axis in w.axes]
        weights = lax.pad(weights, jnp.ones((), weights.dtype), widths)
        if is_shifted:
            mean = _mean_class(weights, w.axes.index(column), column.size)[: feature.size]
            features, shift = _with_shift(features, x.axes.index(feature), mean, extra)

        multiply = dataclasses.replace(multiply, stored_as=_FLOAT16 if is_shifted else _FLOAT32)
        padded = matmul.but(
            inputs=[
                stand_in(features, lengthened(x.axes), x.dtype),
                stand_in(weights, lengthened(w.axes), w.dtype),
            ],
            axes=lengthened(matmul.axes),
            over=lengthened(matmul.over),
            dtype=jnp.float32,
            dot=matmul.dot._replace(multiply=multiply),
        )
        logits = _unpadded(padded, longer[column], column)
        if is_shifted:
            tokens = tuple(axis for axis in x.axes if axis is not feature)
            parts = logits, stand_in(shift, tokens, _FLOAT32)
            logits = Function(parts, matmul.axes, _FLOAT32, _unshifted)
        if is_shifted and is_shared:
            parts = logits, build.cast(matmul, jnp.float32)
            logits = Function(parts, matmul.axes, _FLOAT32, _with_tangent_of)
        return build.cast(logits, matmul.dtype)

    results = graphs.rewrite(plan.results, replace)
    used = [x for x in graphs.in_order(results) if isinstance(x, Operand)]
    columns = (*plan.columns, *map(_padded_classes, plan.columns))
    plan = dataclasses.replace(plan, results=tuple(results), columns=tuple(dict.fromkeys(columns)))
    return plan.with_operands(used), tuple(arrays[x] for x in used)


class _RowMajor(Fused):
    """The identity. On a GPU, the array and its cotangent keep their last axis fastest in memory.

    The gradient of a position embedding is a sum over the batch, so XLA would otherwise make the
    batch the fastest axis of the whole residual stream, and transpose it around every matmul.
    """

    def formula(self, *args: Array) -> Sequence[Array]:
        return args

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if platform != "cuda":
            return args
        (x,) = args
        return [with_layout_constraint(x, Layout(tuple(range(x.ndim))))]

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        return self(*primals), self(*tangents)

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        return self(*cotangents)


def _is_head(plan: Plan, x: Matmul) -> bool:
    """Whether it is a half matmul of tokens by a weight matrix, both operands of the plan."""
    if x.dot.multiply is None or not plan.is_large(x):
        return False
    are_operands = all(isinstance(y, Operand) and set(x.over) <= set(y.axes) for y in x.inputs)
    weights = [y for y in x.inputs if plan.row not in y.axes and len(y.axes) == 2]
    is_static = all(isinstance(axis.size, int) for axis in x.over)
    return (
        are_operands
        and is_static
        and len(x.over) == len(weights) == 1
        and sum(y.has(plan.columns) for y in x.inputs) == 1
    )


def _ranks_logits(plan: Plan) -> bool:
    """Whether rounding could make a tie that changes a result, as that of an `argmax`."""
    logits = graphs.dependents(plan.results, plan.matmuls, smooth=False)
    smooth = graphs.in_order(plan.results, stop=lambda x: x.name == "stop_gradient")
    rankings = [x for x in plan.terms if x.name in families.RANKINGS | families.COMPARISONS]
    # A tie changes the derivative of a maximum, but not of one behind a `stop_gradient`.
    rankings += [x for x in smooth if x.name in ("reduce_max", "reduce_min")]
    return any(plan.is_large(y) and y in logits for x in rankings for y in x.inputs)


def _extra_features(count: int) -> int:
    """How many features to add: those of the shift, and then zeros up to a multiple."""
    zeros = -(count + _SHIFT_FEATURES) % _FEATURES
    return _SHIFT_FEATURES + zeros


def _padded_classes(axis: Axis) -> Axis:
    return _longer(axis, -axis.size % _CLASSES)


def _longer(axis: Axis, by: int) -> Axis:
    return _padded_axis(axis, by) if by else axis


@functools.cache
def _padded_axis(axis: Axis, by: int) -> Axis:
    return Axis(axis.size + by)


def _unpadded(x: Term, padded: Axis, axis: Axis) -> Term:
    if padded is axis:
        return x
    axes = tuple(axis if each is padded else each for each in x.axes)
    return Slice((x,), axes, x.dtype, 0, (axis,), over=(padded,))


def _mean_class(weights: Array, dim: int, classes: int) -> Array:
    # Without the barrier, XLA would read the float32 weights again.
    weights = lax.optimization_barrier(lax.stop_gradient(weights))
    sample = lax.slice_in_dim(weights, 0, classes, max(classes // _SAMPLE, 1), dim)
    return jnp.mean(sample, dim, jnp.float32)


def _with_shift(x: Array, dim: int, mean: Array, extra: int) -> tuple[Array, Array]:
    """The features with the negated mean logit appended, in units, and that mean logit."""
    info = jnp.finfo(x.dtype)
    shape = [n if i == dim else 1 for i, n in enumerate(x.shape)]
    products = x.astype(jnp.float32) * mean.reshape(shape)
    exact = lax.stop_gradient(jnp.sum(products, dim, keepdims=True))
    exact = jnp.where(jnp.isfinite(exact), exact, 0)
    high = lax.reduce_precision(exact, info.nexp, info.nmant)  # XLA may skip a pair of casts.
    low = lax.reduce_precision(exact - high, info.nexp, info.nmant)
    zeros = jnp.zeros_like(x, shape=(*x.shape[:dim], extra - _SHIFT_FEATURES, *x.shape[dim + 1 :]))
    features = jnp.concatenate([x, -high.astype(x.dtype), -low.astype(x.dtype), zeros], dim)
    return features / _UNIT, jnp.squeeze(high + low, dim)


def _unshifted(offsets: Array, shift: Array) -> Array:
    return offsets * _UNIT + shift


@jax.custom_jvp
def _with_tangent_of(x: Array, equal: Array) -> Array:
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))
