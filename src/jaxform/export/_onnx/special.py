"""Special functions. Series would lose digits in float32, so most are summed in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op

from .graph import Graph, Rule
from .tools import in_jax

# Giles's polynomials for the inverse error function, which XLA uses too. Highest power first.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)
# The Bernoulli numbers from the second to the twelfth, for Stirling's series.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730
_SHIFT, _ANGLES, _LARGE = 10, 32, 40.0


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    return functools.reduce(lambda total, c: total * x + c, coefficients, jnp.zeros_like(x))


def _erf_inv(op: Op, x: Array) -> Array:
    if x.dtype == jnp.float64:
        raise NotImplementedError("its formula has only the precision of float32")
    y = x.astype(jnp.float32)
    w = -jnp.log1p(-y * y)
    factor = jnp.where(w < 5, _horner(_CENTRE, w - 2.5), _horner(_TAILS, jnp.sqrt(w) - 3))
    return (jnp.where(jnp.abs(y) == 1, jnp.inf, factor) * y).astype(x.dtype)


def _in_float64(fn: Callable[..., Array]) -> Rule:
    def wide(op: Op, *xs: Array) -> Array:
        operands = jnp.broadcast_arrays(*(x.astype(jnp.float64) for x in xs))
        return fn(*operands).astype(op.out_types[0].dtype)

    def rule(g: Graph, op: Op, *inputs: str) -> str | Sequence[str]:
        with jax.enable_x64():
            return in_jax(wide)(g, op, *inputs)

    return rule


def _turn(x: Array) -> Array:
    """`pi * x`, less the nearest multiple of pi."""
    return math.pi * (x - jnp.floor(x + 0.5))


def _lgamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    far = z + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = _horner(terms[::-1], far**-2) / far + math.log(2 * math.pi) / 2
    value = (far - 0.5) * jnp.log(far) - far + series - sum(jnp.log(z + k) for k in range(_SHIFT))
    mirrored = math.log(math.pi) - jnp.log(jnp.abs(jnp.sin(_turn(x)))) - value
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(x < 0.5, mirrored, value))


def _digamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    far = z + _SHIFT
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = _horner(terms[::-1], far**-2) / far**2
    value = jnp.log(far) - 0.5 / far - series - sum(1 / (z + k) for k in range(_SHIFT))
    mirrored = value - math.pi * jnp.sin(_turn(x) + math.pi / 2) / jnp.sin(_turn(x))
    return jnp.where(x < 0.5, jnp.where(_turn(x) == 0, jnp.nan, mirrored), value)


def _bessel(order: int, x: Array) -> Array:
    """By the midpoint rule on its integral, or far out by its asymptotic series."""
    size, angles = jnp.abs(x), (np.arange(_ANGLES) + 0.5) * math.pi / _ANGLES
    waves = jnp.exp(size[..., None] * (np.cos(angles) - 1))
    # For the first order, integration by parts leaves no terms that cancel.
    near = size**order * jnp.mean(waves * np.sin(angles) ** (2 * order), -1)
    terms = np.cumprod([1, *(((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 12))])
    far = _horner(terms[::-1].tolist(), 1 / size) / jnp.sqrt(2 * math.pi * size)
    return jnp.where(size < _LARGE, near, far) * jnp.sign(x) ** order


def _incomplete_gamma(is_upper: bool, a: Array, x: Array) -> Array:
    """By its power series below `a + 1`, and above by Legendre's continued fraction."""
    is_low = x < a + 1

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        k, _, term, total, c, d, fraction = carry
        term, (top, base) = term * x / (a + k), (k * (a - k), x - a + 2 * k + 1)
        c, d = base + top / c, 1 / (base + top * d)
        change = jnp.where(is_low, term / total, c * d - 1)
        return k + 1, jnp.any(jnp.abs(change) > 1e-15), term, total + term, c, d, fraction * c * d

    first = 1 / (x - a + 1)
    start = jnp.float64(1), jnp.array(True), 1 / a, 1 / a, jnp.full_like(x, 1e300), first, first
    *_, total, _, _, fraction = lax.while_loop(lambda c: c[1] & (c[0] < 1e5), step, start)
    front = jnp.exp(a * jnp.log(x) - x - _lgamma(a))
    part = jnp.where(jnp.isinf(x) | jnp.isinf(a), 0, front * jnp.where(is_low, total, fraction))
    part = jnp.where(a == 0, 0, part)
    value = jnp.where((is_low & (a != 0)) == is_upper, 1 - part, part)
    return jnp.where((a < 0) | (x < 0) | ((a == 0) & (x == 0)) | (x != x), jnp.nan, value)


RULES: dict[str, Rule] = {
    "bessel_i0e": _in_float64(functools.partial(_bessel, 0)),
    "bessel_i1e": _in_float64(functools.partial(_bessel, 1)),
    "digamma": _in_float64(_digamma),
    "erf_inv": in_jax(_erf_inv),
    "igamma": _in_float64(functools.partial(_incomplete_gamma, False)),
    "igammac": _in_float64(functools.partial(_incomplete_gamma, True)),
    "lgamma": _in_float64(_lgamma),
}
