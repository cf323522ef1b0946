"""The inverses of elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

Formula = Callable[..., Array]


def _root(y: Array, power: int) -> Any:
    if power in (1, -1, 2, 3):
        return {1: lambda y: y, -1: jnp.reciprocal, 2: jnp.sqrt, 3: jnp.cbrt}[power](y)
    return y ** (1 / power) if power % 2 == 0 else jnp.sign(y) * jnp.abs(y) ** (1 / power)


def _unpower(y: Array, power: Any) -> Any:
    sign = jnp.where((power % 2 == 1) & (y < 0), -1, 1).astype(y.dtype)
    return sign * (sign * y) ** (1 / jnp.asarray(power, y.dtype))


def _unlogaddexp(y: Array, other: Any) -> Any:
    return y + jnp.log(-jnp.expm1(other - y))


def _unelu(y: Array, alpha: Any = 1.0) -> Any:
    return jnp.where(y > 0, y, jnp.log1p(jnp.where(y > 0, 0, y) / alpha))


def _unleak(y: Array, slope: Any = 0.01) -> Any:
    return jnp.where(y >= 0, y, y / slope)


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
    "div": (jnp.multiply, lambda y, a: a / y),
    "pow": (_unpower, lambda y, base: jnp.log(y) / jnp.log(base)),
    "integer_pow": (_root,),
    "neg": (jnp.negative,),
    "cbrt": (lambda y: y**3,),
    "rsqrt": (lambda y: y**-2,),
    "logistic": (special.logit,),
    "erfc": (lambda y: -special.ndtri(y / 2) / math.sqrt(2),),
    "convert_element_type": (lambda y: y,),
}

# Where both operands are one array.
OF_ITSELF: dict[str, Formula] = {"add": lambda y: y / 2, "mul": jnp.sqrt}

# JAX's own functions whose primitives use their operand twice, by the name of their call.
BY_CALL: dict[str, tuple[Formula, ...]] = {
    "logaddexp": (_unlogaddexp, _unlogaddexp),
    "logit": (lax.logistic,),
    "elu": (_unelu,),
    "leaky_relu": (_unleak,),
}
