"""The logarithm of each inverse's slope. The slope itself would overflow or cancel in the tails."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from . import formulas
from .formulas import Formula

_LOG_2, _LOG_ERF = math.log(2), math.log(2 / math.sqrt(math.pi))


def _log(x: Array) -> Array:
    return jnp.log(jnp.abs(x))


def _log_cosh(y: Array) -> Array:
    return jnp.logaddexp(y, -y) - _LOG_2


def _log_one_less_square(y: Array) -> Array:
    return jnp.log1p(-y) + jnp.log1p(y)


def _log_one_plus_square(y: Array) -> Array:
    size = lax.stop_gradient(jnp.maximum(jnp.abs(y), 1))
    return 2 * jnp.log(size) + jnp.log1p((y / size) ** 2 + ((1 / size) ** 2 - 1))


def _of_root(y: Array, power: Array | int) -> Array:
    exponent = jnp.asarray(power, y.dtype)
    return special.xlogy(1 / exponent - 1, jnp.abs(y)) - _log(exponent)


# Each takes what its formula does. A formula that is not here is linear, piece by piece.
OF_FORMULA: dict[Formula, Formula] = {
    jnp.log: lambda y: -_log(y),
    jnp.exp: lambda y: y,
    jnp.log2: lambda y: -_log(y) - math.log(_LOG_2),
    jnp.exp2: lambda y: y * _LOG_2 + math.log(_LOG_2),
    jnp.log1p: lambda y: -jnp.log1p(y),
    jnp.expm1: lambda y: y,
    jnp.arcsin: lambda y: -_log_one_less_square(y) / 2,
    jnp.arccos: lambda y: -_log_one_less_square(y) / 2,
    jnp.sin: lambda y: _log(jnp.cos(y)),
    jnp.cos: lambda y: _log(jnp.sin(y)),
    jnp.arctan: lambda y: -_log_one_plus_square(y),
    jnp.tan: lambda y: -2 * _log(jnp.cos(y)),
    jnp.arcsinh: lambda y: -_log_one_plus_square(y) / 2,
    jnp.sinh: _log_cosh,
    jnp.arccosh: lambda y: -(jnp.log(y - 1) + jnp.log1p(y)) / 2,
    jnp.cosh: lambda y: jnp.abs(y) + _log(jnp.expm1(-2 * jnp.abs(y))) - _LOG_2,
    jnp.arctanh: lambda y: -_log_one_less_square(y),
    jnp.tanh: lambda y: -2 * _log_cosh(y),
    lax.erf_inv: lambda y: lax.erf_inv(y) ** 2 - _LOG_ERF,
    lax.erf: lambda y: _LOG_ERF - y**2,
    jnp.sqrt: lambda y: -jnp.log(y) / 2 - _LOG_2,
    jnp.square: lambda y: _log(y) + _LOG_2,
    jnp.divide: lambda y, factor: -_log(factor),
    jnp.multiply: lambda y, divisor: _log(divisor),
    special.logit: lambda y: -jnp.log(y) - jnp.log1p(-y),
    lax.logistic: lambda y: -jax.nn.softplus(y) - jax.nn.softplus(-y),
    formulas.divisor: lambda y, a: _log(a) - 2 * _log(y),
    formulas.exponent: lambda y, base: -jnp.log(y) - _log(jnp.log(base)),
    formulas.unpower: _of_root,
    formulas.root: _of_root,
    formulas.cube: lambda y: math.log(3) + 2 * _log(y),
    formulas.inverse_square: lambda y: _LOG_2 - 3 * _log(y),
    formulas.erfc_inv: lambda y: formulas.erfc_inv(y) ** 2 - _LOG_ERF,
    formulas.unlogaddexp: lambda y, other: -_log(jnp.expm1(other - y)),
    formulas.unelu: lambda y, alpha=1.0: -jnp.log(jnp.where(y > 0, 1, y + alpha)),
}
