"""The bits of a float, by exact arithmetic, since the opset has no operator that reads them."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxform import Op

from .tools import is_float


def _powers(info: Any) -> Any:
    """The least magnitude with each exponent field. Subnormals, at 0, have the scale of 1."""
    exponents = np.maximum(np.arange(2**info.nexp - 1), 1) + info.minexp - 1
    wide = jnp.promote_types(info.dtype, jnp.float32)
    return jnp.asarray(np.append(np.ldexp(1.0, exponents), np.inf), wide)


def _to_bits(x: Array) -> Array:
    """Every NaN gives the same bits."""
    info = jnp.finfo(x.dtype)
    powers, work = _powers(info), f"int{max(info.bits, 32)}"
    x = x.astype(powers.dtype)
    size, field = jnp.abs(x), jnp.zeros(x.shape, work)
    for bit in reversed(range(info.nexp)):
        field += 2**bit * (size >= powers[field + 2**bit])
    fraction = jnp.where(size < jnp.inf, size / powers[field] - (field > 0), 0.5 * (x != x))
    field = jnp.where(x != x, 2**info.nexp - 1, field)
    magnitude = field * 2**info.nmant + (fraction * 2**info.nmant).astype(work)
    return jnp.where((x < 0) | (1 / x < 0), magnitude + -(2 ** (info.bits - 1)), magnitude)


def _from_bits(bits: Any, dtype: DTypeLike) -> Any:
    info = jnp.finfo(dtype)
    powers, bits = _powers(info), bits.astype(f"int{max(info.bits, 32)}")
    field, mantissa = (bits >> info.nmant) & (2**info.nexp - 1), bits & (2**info.nmant - 1)
    size = (mantissa.astype(powers.dtype) / 2**info.nmant + (field > 0)) * powers[field]
    size = jnp.where((size == jnp.inf) & (mantissa != 0), jnp.nan, size)
    return size * jnp.where(bits < 0, -1, 1).astype(size.dtype)


def bitcast(op: Op, x: Array) -> Array:
    (result,) = op.out_types
    if x.dtype.itemsize != result.dtype.itemsize:
        raise NotImplementedError("the two dtypes differ in width")
    bits = (_to_bits(x) if is_float(x) else x).astype(f"int{8 * x.dtype.itemsize}")
    return (_from_bits(bits, result.dtype) if is_float(result) else bits).astype(result.dtype)


def next_after(op: Op, x: Array, y: Array) -> Array:
    info = jnp.finfo(x.dtype)
    moved = _from_bits(_to_bits(x) + jnp.where((y > x) == (x > 0), 1, -1), x.dtype).astype(x.dtype)
    moved = jnp.where(x == 0, jnp.sign(y) * info.smallest_subnormal, moved)
    return jnp.where((x != x) | (y != y), jnp.nan, jnp.where(x == y, y, moved))


def _each(x: Array) -> Array:
    """Whether each bit is set, from the highest down."""
    masks = 2 ** np.arange(8 * x.dtype.itemsize, dtype=np.uint64)[::-1]
    return (x[..., None] & masks.astype(x.dtype)) != 0


def ones(op: Op, x: Array) -> Array:
    return _each(x).sum(-1, jnp.int32).astype(x.dtype)


def leading_zeros(op: Op, x: Array) -> Array:
    return (jnp.cumsum(_each(x), -1, jnp.int32) == 0).sum(-1, jnp.int32).astype(x.dtype)
