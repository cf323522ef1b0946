"""Elementwise primitives. Where ONNX defines an edge otherwise, JAX's meaning is written out."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op

from . import bits
from .graph import Graph, Rule, tensor_type
from .tools import cast, emit, in_jax, is_float, operator, wider


def _binary(op_type: str, x: Any, y: Any, **attributes: Any) -> Any:
    x, y = jnp.broadcast_arrays(x, y)
    return emit(op_type, x, y.astype(x.dtype), like=x, **attributes)


def _integer_div(op: Op, x: Array, y: Array) -> Array:
    """Dividing by 0, or the least integer by -1, would stop the runtime."""
    flips = (y == -1) & (x.dtype.kind == "i")
    safe = jnp.where((y == 0) | flips, jnp.ones_like(y), y)
    quotient = _binary(
        "Div", x.astype(wider(x.dtype) if x.dtype.itemsize < 4 else x.dtype), safe
    ).astype(x.dtype)
    return jnp.where(y == 0, ~jnp.zeros_like(x), jnp.where(flips, jnp.zeros_like(x) - x, quotient))


def _div(g: Graph, op: Op, x: str, y: str) -> Any:
    return g.node("Div", x, y) if is_float(op.out_types[0]) else in_jax(_integer_div)(g, op, x, y)


def _rem(op: Op, x: Array, y: Array) -> Array:
    return _binary("Mod", x, y, fmod=1) if is_float(x) else x - lax.div(x, y) * y


def _round(op: Op, x: Array) -> Array:
    even = emit("Round", x, like=x)
    if op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(jnp.abs(x - even) == 0.5, x + 0.5 * jnp.sign(x), even)


def _integer_pow(op: Op, x: Array) -> Array:
    result, square = None, x
    for bit in reversed(f"{abs(op.params['y']):b}"):
        if bit == "1":
            result = square if result is None else result * square
        square = square * square
    result = jnp.ones_like(x) if result is None else result
    return 1 / result if op.params["y"] < 0 else result


def _log1p(op: Op, x: Array) -> Array:
    u = 1 + x  # The quotient corrects for how this was rounded.
    return jnp.where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


def _expm1(op: Op, x: Array) -> Array:
    u = jnp.exp(x)
    return jnp.where(jnp.abs(x) < 0.5, jnp.tanh(x / 2) * (u + 1), u - 1)


def _erfc(op: Op, x: Array) -> Array:
    """`1 - erf(x)` would lose the tail, so that comes from Laplace's continued fraction."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    fraction = functools.reduce(lambda rest, k: wide + k / 2 / rest, range(12, 0, -1), wide)
    tail = jnp.exp(-wide * wide) / (math.sqrt(math.pi) * fraction)
    return jnp.where(wide > 2, tail, 1 - lax.erf(wide)).astype(x.dtype)


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    return jnp.sin(math.pi * (x - whole)) * (1 - 2 * jnp.abs(lax.rem(whole, 2 * jnp.ones_like(x))))


def _cospi(x: Array) -> Array:
    return _sinpi(0.5 - jnp.abs(lax.rem(x, 2 * jnp.ones_like(x))))


def _before(x: Array, y: Array) -> Array:
    """In the order of a sort, where -0 comes before 0, and NaN last."""
    return (x < y) | ((x == y) & (1 / x < 1 / y)) | ((x == x) & (y != y)) if is_float(x) else x < y


def _atan2(op: Op, y: Array, x: Array) -> Array:
    both_infinite = jnp.isinf(x) & jnp.isinf(y)
    ratio = jnp.where(y == 0, y, jnp.where(both_infinite, jnp.sign(x * y), y / x))
    is_left, is_below = ((a < 0) | (1 / a < 0) for a in (x, y))
    angle = jnp.arctan(ratio) + jnp.where(is_left, jnp.where(is_below, -math.pi, math.pi), 0.0)
    return jnp.where(x != x, x, angle).astype(x.dtype)


def _to_integer(op: Op, x: Array) -> Array:
    """JAX saturates, and takes a NaN to 0. ONNX leaves both undefined."""
    dtype = op.out_types[0].dtype
    low, high = (np.array(limit, dtype) for limit in (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max))
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    inside = emit("Cast", jnp.where(x == x, x, 0), like=op.out_types[0], to=tensor_type(dtype))
    return jnp.where(x >= float(high), high, jnp.where(x <= float(low), low, inside))


def _convert(g: Graph, op: Op, x: str) -> Any:
    before, after = op.in_types[0], op.out_types[0]
    if is_float(before) and jnp.issubdtype(after.dtype, jnp.integer):
        return in_jax(_to_integer)(g, op, x)
    return cast(g, x, before.dtype, after.dtype)


def _select(g: Graph, op: Op, which: str, *cases: str) -> str:
    dtype, index = op.out_types[0].dtype, op.in_types[0].dtype
    result, *others = (cast(g, x, dtype, wider(dtype)) for x in cases)
    for i, case in enumerate(others, 1):
        chosen = (
            which
            if index == jnp.bool_
            else g.node("GreaterOrEqual", g.cast(which, "int64"), g.constant(i))
        )
        exact = jnp.issubdtype(dtype, jnp.floating)
        result = (
            _either(g, chosen, case, result, dtype)
            if exact
            else g.node("Where", chosen, case, result)
        )
    return cast(g, result, wider(dtype), dtype)


def _either(g: Graph, which: str, x: str, y: str, dtype: np.dtype) -> str:
    """ONNX Runtime's `Where` drops the sign of a zero in its first case. `Not` would swap them."""
    tests = (g.node("Xor", which, g.constant(flips, np.bool_)) for flips in (True, False))
    factors = (
        g.node("Where", t, g.constant(1, dtype), a) for t, a in zip(tests, (x, y), strict=True)
    )
    return g.node("Mul", *factors)


def _log2(op: Op, x: Array) -> Array:
    near = jnp.log(x) / math.log(2)
    return jnp.where(jnp.exp2(jnp.round(near)) == x, jnp.round(near), near)


def _logic(op_type: str) -> Rule:
    return lambda g, op, *xs: g.node("Bitwise" * (op.in_types[0].dtype != jnp.bool_) + op_type, *xs)


def _not(g: Graph, op: Op, x: str) -> str | Sequence[str]:
    """By subtraction, since TensorRT has no bitwise operator."""
    if (dtype := op.in_types[0].dtype) == jnp.bool_:
        return g.node("Not", x)
    return in_jax(lambda op, x: ~np.zeros((), dtype) - x)(g, op, x)


def _shift(direction: str) -> Rule:
    def shift(op: Op, x: Array, by: Any) -> Any:
        unsigned, bits = jnp.dtype(f"u{x.dtype.name.lstrip('u')}"), 8 * x.dtype.itemsize
        work = jnp.promote_types(unsigned, jnp.uint32)
        value, count = (a.astype(unsigned).astype(work) for a in (x, by))
        moved = _binary("BitShift", value, count & (bits - 1), direction=direction)
        return moved.astype(x.dtype) * (count < bits).astype(x.dtype)

    return in_jax(shift)


def _shift_arithmetic(op: Op, x: Array, by: Any) -> Any:
    is_negative = x.astype(x.dtype.name.lstrip("u")) < 0
    return jnp.where(is_negative, ~lax.shift_right_logical(~x, by), lax.shift_right_logical(x, by))


def _reduce_precision(op: Op, x: Array) -> Array:
    for info in map(jnp.finfo, ("float16", "bfloat16", "float32", "float64")):
        if (op.params["exponent_bits"], op.params["mantissa_bits"]) == (info.nexp, info.nmant):
            if info.bits >= 32 and info.bits >= jnp.finfo(x.dtype).bits:
                return x
            rounded = x.astype(info.dtype).astype(x.dtype)
            has_less_range = info.nexp < jnp.finfo(x.dtype).nexp  # Then it has no subnormals.
            return rounded * (jnp.abs(rounded) >= float(info.tiny)) if has_less_range else rounded
    raise NotImplementedError("ONNX has no such format")


def _mul(g: Graph, op: Op, *inputs: str) -> str:
    dtype = op.out_types[0].dtype
    factors = (cast(g, x, t.dtype, wider(dtype)) for x, t in zip(inputs, op.in_types, strict=True))
    return cast(g, g.node("Mul", *factors), wider(dtype), dtype)


def _sign(op: Op, x: Array) -> Array:
    return jnp.where(x > 0, jnp.ones_like(x), jnp.where(x < 0, jnp.zeros_like(x) - 1, x))


def _polynomial(op: Op, x: Array, *coefficients: Any) -> Any:
    total = functools.reduce(lambda total, c: total * x + c, reversed(coefficients))
    return jnp.broadcast_to(total, op.out_types[0].shape)


_SAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min neg sin sinh "
    "sqrt sub tan tanh"
)
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}

RULES: dict[str, Rule] = {
    **{name: operator(name.capitalize()) for name in _SAME.split()},
    **{name: operator(op_type, result=jnp.dtype(bool)) for name, op_type in _COMPARISONS.items()},
    **{name: _logic(name.capitalize()) for name in ("and", "or", "xor")},
    "not": _not,
    "acospi": in_jax(lambda op, x: jnp.arccos(x) / math.pi),
    "add_any": operator("Add"),
    "asinpi": in_jax(lambda op, x: jnp.arcsin(x) / math.pi),
    "atan2pi": in_jax(lambda op, y, x: _atan2(op, y, x) / math.pi),
    "atanpi": in_jax(lambda op, x: jnp.arctan(x) / math.pi),
    "clz": in_jax(bits.leading_zeros),
    "exp2m1": in_jax(
        lambda op, x: jnp.where(jnp.abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.exp2(x) - 1)
    ),
    "log2p1": in_jax(
        lambda op, x: jnp.where(jnp.abs(x) < 0.5, jnp.log1p(x) / math.log(2), _log2(op, 1 + x))
    ),
    "nextafter": in_jax(bits.next_after),
    "population_count": in_jax(bits.ones),
    "tanpi": in_jax(lambda op, x: _sinpi(x) / _cospi(x)),
    "atan2": in_jax(_atan2),
    "bitcast_convert_type": in_jax(bits.bitcast),
    "cbrt": in_jax(lambda op, x: jnp.sign(x) * jnp.abs(x) ** (1 / 3)),
    "clamp": in_jax(lambda op, low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "convert_element_type": _convert,
    "cospi": in_jax(lambda op, x: _cospi(x)),
    "div": _div,
    "erfc": in_jax(_erfc),
    "exp2": in_jax(lambda op, x: _binary("Pow", jnp.full((), 2, x.dtype), x)),
    "expm1": in_jax(_expm1),
    "fma": in_jax(lambda op, x, y, z: x * y + z),
    "fmuladd": in_jax(lambda op, x, y, z: x * y + z),
    "integer_pow": in_jax(_integer_pow),
    "is_finite": in_jax(lambda op, x: jnp.abs(x) < jnp.inf),
    "le_to": in_jax(lambda op, x, y: ~_before(y, x)),
    "lt_to": in_jax(lambda op, x, y: _before(x, y)),
    "log1p": in_jax(_log1p),
    "log2": in_jax(_log2),
    "logistic": in_jax(lambda op, x: 1 / (1 + jnp.exp(-x))),
    "mul": _mul,
    "ne": in_jax(lambda op, x, y: ~lax.eq(x, y)),
    "one_minus_square": in_jax(lambda op, x: (1 - x) * (1 + x)),
    "polynomial": in_jax(_polynomial),
    "pow": in_jax(lambda op, x, y: _binary("Pow", x, y)),
    "reduce_precision": in_jax(_reduce_precision),
    "rem": in_jax(_rem),
    "round": in_jax(_round),
    "rsqrt": lambda g, op, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "select_n": _select,
    "shift_left": _shift("LEFT"),
    "shift_right_arithmetic": in_jax(_shift_arithmetic),
    "shift_right_logical": _shift("RIGHT"),
    "sign": in_jax(_sign),
    "sinpi": in_jax(lambda op, x: _sinpi(x)),
    "square": in_jax(lambda op, x: x * x),
}
