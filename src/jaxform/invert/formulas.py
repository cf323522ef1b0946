"""The inverses of elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

Formula = Callable[..., Array]


def root(y: Array, power: int) -> Array:
    if power in (1, -1, 2, 3):
        return {1: lambda y: y, -1: jnp.reciprocal, 2: jnp.sqrt, 3: jnp.cbrt}[power](y)
    return y ** (1 / power) if power % 2 == 0 else jnp.sign(y) * jnp.abs(y) ** (1 / power)


def unpower(y: Array, power: Array | float) -> Array:
    sign = jnp.where((power % 2 == 1) & (y < 0), -1, 1).astype(y.dtype)
    return sign * (sign * y) ** (1 / jnp.asarray(power, y.dtype))


def unlogaddexp(y: Array, other: Array | float) -> Array:
    return y + jnp.log(-jnp.expm1(other - y))


def unelu(y: Array, alpha: Array | float = 1.0) -> Array:
    return jnp.where(y > 0, y, jnp.log1p(jnp.where(y > 0, 0, y) / alpha))


def _unleak(y: Array, slope: Array | float = 0.01) -> Array:
    return jnp.where(y >= 0, y, y / slope)


def divisor(y: Array, dividend: Array) -> Array:
    return dividend / y


def exponent(y: Array, base: Array) -> Array:
    return jnp.log(y) / jnp.log(base)


def cube(y: Array) -> Array:
    return y**3


def inverse_square(y: Array) -> Array:
    return y**-2


def erfc_inv(y: Array) -> Array:
    return -special.ndtri(y / 2) / math.sqrt(2)


_PAIRS = [
    ("exp", jnp.exp, "log", jnp.log),
    ("exp2", jnp.exp2, "log2", jnp.log2),
    ("expm1", jnp.expm1, "log1p", jnp.log1p),
    ("sin", jnp.sin, "asin", jnp.arcsin),
    ("cos", jnp.cos, "acos", jnp.arccos),
    ("tan", jnp.tan, "atan", jnp.arctan),
    ("sinh", jnp.sinh, "asinh", jnp.arcsinh),
    ("cosh", jnp.cosh, "acosh", jnp.arccosh),
    ("tanh", jnp.tanh, "atanh", jnp.arctanh),
    ("erf", lax.erf, "erf_inv", lax.erf_inv),
    ("square", jnp.square, "sqrt", jnp.sqrt),
]

# For each operand of each primitive: that operand, from the result and the others.
BY_PRIMITIVE: dict[str, tuple[Formula, ...]] = {
    **{first: (undo,) for first, _, _, undo in _PAIRS},
    **{second: (undo,) for _, undo, second, _ in _PAIRS},
    "add": (jnp.subtract, jnp.subtract),
    "add_any": (jnp.subtract, jnp.subtract),
    "sub": (jnp.add, lambda y, a: a - y),
    "mul": (jnp.divide, jnp.divide),
    "div": (jnp.multiply, divisor),
    "pow": (unpower, exponent),
    "integer_pow": (root,),
    "neg": (jnp.negative,),
    "cbrt": (cube,),
    "rsqrt": (inverse_square,),
    "logistic": (special.logit,),
    "erfc": (erfc_inv,),
    "convert_element_type": (lambda y: y,),
}

# Where both operands are one array.
OF_ITSELF: dict[str, Formula] = {"add": lambda y: y / 2, "mul": jnp.sqrt}

# JAX's own functions whose primitives use their operand twice, by the name of their call.
BY_CALL: dict[str, tuple[Formula, ...]] = {
    "logaddexp": (unlogaddexp, unlogaddexp),
    "logit": (lax.logistic,),
    "elu": (unelu,),
    "leaky_relu": (_unleak,),
}
