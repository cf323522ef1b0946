"""Matmuls of FP8 operands, in both passes.

An activation and a cotangent have a scale for each row, and a weight has one scale. XLA multiplies
the FP8 numbers, and whatever reads the result applies the scales.

An FP8 array cannot carry a useful tangent, so a half array goes beside it for that alone. This
*carrier* has the operand's value, but no matmul of the first gradient reads it. Rules take
the operands as six arrays: both carriers, then the left values and scale, then the right ones.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Final, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxform import Fused
from jaxform._analysis.matmuls import size
from jaxform._common.mapping import all_mapped

from ..policy import FP8
from .einsum import Dims, EinsumSpec

HALF = jnp.dtype(jnp.bfloat16)
# The name of the call, which tells a report what the matmul is.
NAME: Final = "fp8_matmul"
# An array's largest magnitude becomes at least this, and at most twice this. The dtype goes up to
# 448, but a checkpoint rounds what it stores, and before JAX 0.12 that makes NaN of all above 240.
_RANGE = 120.0
_SMALLEST_SCALE = 2.0**-126  # The smallest normal float32 number.
# The bits of a float32 that hold its exponent. Keeping only those rounds down to a power of two.
_EXPONENT = np.float32("inf").view(np.uint32)

Some = Sequence[Array | None]


class Quantised(NamedTuple):
    """`values * scale`. The scale is a float32 power of two, and has the same rank."""

    values: Array
    scale: Array

    def restored(self) -> Array:
        return self.values.astype(jnp.float32) * self.scale


class Fp8Matmul(NamedTuple):
    """How a matmul runs.

    Attributes:
        activation: Which operand is not the weight.
        dtype: That of the raw result.
        is_gathered: Whether the weight comes from other devices, where its gradient must go.
        is_unsure: Whether the other may hold the examples. Then both have a scale for each row.
    """

    spec: EinsumSpec
    activation: int
    dtype: DTypeLike
    is_gathered: bool = False
    is_unsure: bool = False

    def rows(self, side: int) -> Dims | None:
        """The axes along which an operand shares a scale, or None for all."""
        if side == self.activation or self.is_unsure:
            return self.spec.summed(side)
        return self.spec.within_lanes(side)


def quantise(x: Array, axes: Dims | None) -> Quantised:
    """With a scale from the largest magnitude along `axes`, or in the whole array.

    An infinity or a NaN makes the scale infinite, so it reaches every result that it should.
    """
    x = lax.stop_gradient(x if axes is None else x.astype(HALF))
    scale = jnp.max(_power(x), axes, keepdims=True, initial=_SMALLEST_SCALE)
    if axes is not None:  # The kernel that makes `x` writes it in half, and finds the maxima.
        x, scale = lax.optimization_barrier((x, scale))
    return _divided(x, scale)


def quantise_below(x: Array, peak: Array) -> Quantised:
    """The same, where the largest magnitudes are known."""
    x, peak = lax.stop_gradient((x, peak))
    return _divided(x, jnp.maximum(_power(peak), _SMALLEST_SCALE))


def _power(x: Array) -> Array:
    """The scale that each element would need. Their maximum then takes no more arithmetic."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32) / _RANGE, jnp.uint32)
    return lax.bitcast_convert_type(bits & _EXPONENT, jnp.float32)


def _divided(x: Array, scale: Array) -> Quantised:
    return Quantised((x.astype(jnp.float32) / scale).astype(FP8), scale)


def matmul(
    form: Fp8Matmul, xs: Sequence[Array], copies: Sequence[Quantised]
) -> tuple[Array, Array]:
    """The matmul of the FP8 values, and its scale. `rescaled` joins the two."""
    left, right = copies
    left_scale, right_scale = form.spec.spread(0, left.scale), form.spec.spread(1, right.scale)
    carriers = [_carrier(x.astype(HALF), *copy) for x, copy in zip(xs, copies, strict=True)]
    return fp8_matmul(form, *carriers, *left, *right), left_scale * right_scale


@jax.custom_jvp
def rescaled(raw: Array, scale: Array) -> Array:
    """The tangent that goes with `raw` is that of this result, so no scale can underflow it."""
    return raw.astype(jnp.float32) * scale


rescaled.defjvp(lambda primals, tangents: (rescaled(*primals), tangents[0].astype(jnp.float32)))


@jax.custom_jvp
def _carrier(half: Array, values: Array, scale: Array) -> Array:
    """It has the value of the FP8 copy, and the tangent of `half`."""
    return Quantised(values, scale).restored().astype(HALF)


_carrier.defjvp(lambda primals, tangents: (_carrier(*primals), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def fp8_matmul(form: Fp8Matmul, *args: Array) -> Array:
    return _raw_matmul(form, args)


def _raw_matmul(form: Fp8Matmul, args: Sequence[Array]) -> Array:
    _, _, x_values, _, y_values, _ = args
    return form.spec.dot(x_values, y_values, form.dtype)


@functools.partial(fp8_matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(
    form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    # The bare primitive, unlike a call, is seen by checkpoint policies.
    raw = _raw_matmul(form, primals)
    return _computed(form, raw, *primals), _tangent(form, primals, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _computed(form: Fp8Matmul, raw: Array, *args: Array) -> Array:
    """`raw`, with the derivative of `fp8_matmul`, so that higher derivatives have it too."""
    return raw


@functools.partial(_computed.defjvp, symbolic_zeros=True)
def _computed_jvp(
    form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    return _computed(form, *primals), _tangent(form, primals[1:], tangents[1:])


def _tangent(form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]) -> Array:
    x_carrier, y_carrier, x_values, x_scale, y_values, y_scale = primals
    dx, dy = (None if isinstance(t, SymbolicZero) else t for t in tangents[:2])
    # The backward pass need not keep an operand unless the other one has a tangent.
    x = (None,) * 3 if dy is None else (x_carrier, x_values, x_scale)
    y = (None,) * 3 if dx is None else (y_carrier, y_values, y_scale)
    (tangent,) = Fp8Tangent(form)(dx, dy, *x, *y)
    return tangent.astype(form.dtype)


class Fp8Tangent(Fused):
    """It takes both tangents, and then each operand's carrier, values and scale.

    Forward mode runs in half. The transpose runs in FP8.
    """

    form: Fp8Matmul

    def formula(self, *args: Array) -> list[Array]:
        dx, dy, x, _, _, y, _, _ = args
        # An operand is None whenever the other one's tangent is.
        terms = [self.form.spec.dot(a, b, HALF) for a, b in ((dx, y), (x, dy)) if a is not None]
        return [functools.reduce(operator.add, terms)]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        form, cotangent = self.form, jnp.asarray(cotangents[0])
        tangents, operands = args[:2], (args[2:5], args[5:])
        row_dims = form.spec.transposed(form.activation).summed(0)
        d_out = quantise(cotangent, row_dims)

        grads: list[Array | None] = [None] * len(args)
        for side, tangent in enumerate(tangents):
            if not isinstance(tangent, jax.ShapeDtypeStruct):
                continue
            carrier, values, scale = map(jnp.asarray, operands[1 - side])
            other = Quantised(*lax.stop_gradient((values, scale)))
            spec = form.spec.transposed(side, tangent.sharding)
            if form.is_unsure:
                result = _requantised(spec, cotangent, other)
            elif side == form.activation:
                result = _along_rows(spec, d_out, other)
            else:  # XLA scales a float32 result in the matmul's own kernel.
                dtype = HALF if form.is_gathered else jnp.float32
                result = _across_rows(spec, d_out, other, dtype)
            grads[side] = _bilinear(spec, result.astype(HALF), cotangent, carrier)
        return grads

    def batch(self, args: Some, axes: Sequence[int | None]) -> Sequence[Array]:
        """Each lane is a matmul of its own, with its own scales."""
        spec = self.form.spec.batched()
        return Fp8Tangent(self.form._replace(spec=spec))(*all_mapped(args, axes))


def _along_rows(spec: EinsumSpec, x: Quantised, y: Quantised) -> Array:
    """Neither scale varies along the summed axes, so both can be applied to the result."""
    scale = spec.spread(0, x.scale) * spec.spread(1, y.scale)
    return spec.dot(x.values, y.values, HALF) * scale


def _requantised(spec: EinsumSpec, cotangent: Array, y: Quantised) -> Array:
    """The scales of `y` go into the cotangent, which is then quantised for this matmul alone."""
    x = quantise(cotangent.astype(jnp.float32) * spec.moved(1, y.scale), spec.summed(0))
    return spec.dot(x.values, y.values, jnp.float32) * spec.spread(0, x.scale)


def _across_rows(spec: EinsumSpec, x: Quantised, y: Quantised, dtype: DTypeLike) -> Array:
    """The rows are summed over, so their scales go into the smaller operand, which is exact."""
    operands = x, y
    side = 1 if size(y.values) <= size(x.values) else 0
    smaller, larger = operands[side], operands[1 - side]
    scales = smaller.scale * spec.moved(1 - side, larger.scale)
    # The largest scale is left for the result, so that the others shrink the values.
    largest = jnp.max(scales, spec.summed(side), keepdims=True, initial=_SMALLEST_SCALE)
    pair = [x.values, y.values]
    pair[side] = Quantised(smaller.values, scales / largest).restored().astype(FP8)
    # XLA would join matmuls that share an operand, and then scale them in kernels of their own.
    pair = lax.optimization_barrier(pair)
    return spec.dot(pair[0], pair[1], dtype) * spec.spread(side, largest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bilinear(spec: EinsumSpec, result: Array, x: Array, y: Array) -> Array:
    """A matmul that has been computed already. Its derivatives run in half."""
    return result


@_bilinear.defjvp
def _bilinear_jvp(
    spec: EinsumSpec, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    (_, x, y), (_, dx, dy) = primals, tangents
    return _bilinear(spec, *primals), spec.dot(dx, y, HALF) + spec.dot(x, dy, HALF)
