"""The ways of writing one thing that a pattern does not tell apart."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxform._analysis.primitives import names
from jaxform.graph import Value

COMMUTATIVE = names("add add_any and eq max min mul ne or xor")
_VIEWS = names("broadcast_in_dim reshape squeeze transpose")
_HIGHEST_POWER = 8


class ProductFactor(NamedTuple):
    """A value, or its square root, that a product multiplies or divides by."""

    value: Value
    divides: bool = False
    is_root: bool = False


def factors(value: Value) -> list[ProductFactor] | None:
    """Those of a float that is a product, a quotient, a small power or a square root."""
    node = value.producer
    if node is None or not _is_float(value) or not node.inputs:
        return None
    name, (x, *others) = node.op.primitive.name, node.inputs
    if x.type.dtype != value.type.dtype:
        return None
    if name in ("mul", "div"):
        return [ProductFactor(x), ProductFactor(others[0], divides=name == "div")]
    power = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(name)
    if name in ("integer_pow", "pow"):
        power = node.op.params["y"] if name == "integer_pow" else scalar(others[0])
    if power in (0.5, -0.5):
        return [ProductFactor(x, power == -0.5, is_root=True)]
    if power is None or not 0 < abs(power) <= _HIGHEST_POWER or power % 1:
        return None
    return [ProductFactor(x, power < 0)] * int(abs(power))


def unchanged(value: Value) -> Value | None:
    """The value before a step that changes no number: adding 0, or changing only a weak type."""
    if (node := value.producer) is None:
        return None
    name, inputs = node.op.primitive.name, node.inputs
    if name in ("convert_element_type", "pvary"):
        return inputs[0] if inputs[0].type.dtype == value.type.dtype else None
    if name in ("add", "sub") and scalar(inputs[1]) == 0:
        return inputs[0]
    return inputs[1] if name == "add" and scalar(inputs[0]) == 0 else None


def viewed(value: Value) -> Value | None:
    """The value before it was broadcast, reshaped or transposed."""
    node = value.producer
    return node.inputs[0] if node and node.op.primitive.name in _VIEWS else None


def scalar(value: Value) -> float | None:
    """The number that every element is, if it is a real constant."""
    while inner := viewed(value) or unchanged(value):
        value = inner
    is_real = _is_float(value) or jnp.issubdtype(value.type.dtype, jnp.integer)
    is_single = value.constant is not None and is_real and math.prod(value.type.shape) == 1
    if not is_single or isinstance(value.constant, jax.core.Tracer):
        return None
    return np.asarray(value.constant, value.type.dtype).item()


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.type, "dtype", bool), jnp.floating)
