"""Matmuls of FP8 operands, in both passes.

An activation and a cotangent have a scale for each row, and a weight has one scale. XLA multiplies
the FP8 numbers, and whatever reads the result applies the scales.

An FP8 array cannot carry a useful tangent, so a half array goes beside it for that alone. This
*carrier* has the operand's value, but no matmul of the first gradient reads it.
"""

from __future__ import annotations

import functools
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
_RANGE, _SMALLEST_SCALE = 120.0, 2.0**-126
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
    carriers = (_carrier(x.astype(HALF), *copy) for x, copy in zip(xs, copies, strict=True))
    left, right = (form.spec.spread(side, copy.scale) for side, copy in enumerate(copies))
    return fp8_matmul(form, *carriers, *copies[0], *copies[1]), left * right


@jax.custom_jvp
def rescaled(raw: Array, scale: Array) -> Array:
    """The tangent that goes with `raw` is that of this result, so no scale can underflow it."""
    return raw.astype(jnp.float32) * scale


rescaled.defjvp(lambda primals, tangents: (rescaled(*primals), tangents[0].astype(jnp.float32)))


@jax.custom_jvp
def _carrier(half: Array, values: Array, scale: Array) -> Array:
    return Quantised(values, scale).restored().astype(HALF)


_carrier.defjvp(lambda primals, tangents: (_carrier(*primals), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def fp8_matmul(form: Fp8Matmul, *args: Array) -> Array:
    return form.spec.dot(args[2], args[4], form.dtype)


@functools.partial(fp8_matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(
    form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    # The bare primitive, unlike a call, is seen by checkpoint policies.
    raw = form.spec.dot(primals[2], primals[4], form.dtype)
    return _computed(form, raw, *primals), _tangent(form, primals, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _computed(form: Fp8Matmul, raw: Array, *args: Array) -> Array:
    return raw


@functools.partial(_computed.defjvp, symbolic_zeros=True)
def _computed_jvp(
    form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    return _computed(form, *primals), _tangent(form, primals[1:], tangents[1:])


def _tangent(form: Fp8Matmul, primals: Sequence[Array], tangents: Sequence[Array]) -> Array:
    dx, dy = (None if isinstance(t, SymbolicZero) else t for t in tangents[:2])
    # The backward pass need not keep an operand unless the other one has a tangent.
    x = (None,) * 3 if dy is None else (primals[0], *primals[2:4])
    y = (None,) * 3 if dx is None else (primals[1], *primals[4:6])
    return Fp8Tangent(form)(dx, dy, *x, *y)[0].astype(form.dtype)


class Fp8Tangent(Fused):
    """It takes both tangents, and then each operand's carrier, values and scale.

    Forward mode runs in half. The transpose runs in FP8.
    """

    form: Fp8Matmul

    def formula(self, *args: Array) -> list[Array]:
        pairs = (args[0], args[5]), (args[2], args[1])
        first, *second = (self.form.spec.dot(a, b, HALF) for a, b in pairs if a is not None)
        return [sum(second, first)]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        form, cotangent, grads = self.form, jnp.asarray(cotangents[0]), dict[int, Array]()
        d_out = quantise(cotangent, form.spec.transposed(form.activation).summed(0))
        for side, like in enumerate(args[:2]):
            if isinstance(like, jax.ShapeDtypeStruct):
                carrier, *copy = map(jnp.asarray, args[5:] if side == 0 else args[2:5])
                spec = form.spec.transposed(side, like.sharding)
                other = Quantised(*lax.stop_gradient(copy))
                if form.is_unsure:
                    result = _requantised(spec, cotangent, other)
                elif side == form.activation:
                    result = _along_rows(spec, d_out, other)
                else:  # XLA scales a float32 result in the matmul's own kernel.
                    result = _across_rows(
                        spec, d_out, other, HALF if form.is_gathered else jnp.float32
                    )
                grads[side] = _bilinear(spec, result.astype(HALF), cotangent, carrier)
        return [*map(grads.get, range(len(args)))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> Sequence[Array]:
        """Each lane is a matmul of its own, with its own scales."""
        spec = self.form.spec.batched()
        return Fp8Tangent(self.form._replace(spec=spec))(*all_mapped(args, axes))


def _along_rows(spec: EinsumSpec, x: Quantised, y: Quantised) -> Array:
    scale = spec.spread(0, x.scale) * spec.spread(1, y.scale)
    return spec.dot(x.values, y.values, HALF) * scale


def _requantised(spec: EinsumSpec, cotangent: Array, y: Quantised) -> Array:
    """The scales of `y` go into the cotangent, which is then quantised for this matmul alone."""
    x = quantise(cotangent.astype(jnp.float32) * spec.moved(1, y.scale), spec.summed(0))
    return spec.dot(x.values, y.values, jnp.float32) * spec.spread(0, x.scale)


def _across_rows(spec: EinsumSpec, x: Quantised, y: Quantised, dtype: DTypeLike) -> Array:
    """The rows are summed over, so their scales go into the smaller operand, which is exact."""
    pair, side = [x.values, y.values], int(size(y.values) <= size(x.values))
    both = (x, y)[side].scale * spec.moved(1 - side, (x, y)[1 - side].scale)
    largest = jnp.max(both, spec.summed(side), keepdims=True, initial=_SMALLEST_SCALE)
    pair[side] = Quantised(pair[side], both / largest).restored().astype(FP8)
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
