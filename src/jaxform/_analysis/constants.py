"""Evaluating operations on small constants while tracing.

`fold` gives the bits that the program would, so its result may replace the operation. A proof about
a mask needs only the value, and must work with no device, so `fold_scalars` uses NumPy.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxform import Op

_SMALL = 64

# These give the same bits whether XLA folds them while compiling or runs them. XLA leaves an
# `iota` alone, and would rearrange the arithmetic around a constant in its place.
_EXACT = frozenset(
    "and broadcast_in_dim concatenate eq ge gt le lt ne not or pad reshape rev select_n slice "
    "split squeeze stack stop_gradient transpose xor".split()
)
_ARITHMETIC = frozenset(
    "abs add ceil convert_element_type cos div exp expm1 floor integer_pow log log1p logistic max "
    "min mul neg pow reduce_sum rem round rsqrt sign sin sqrt square sub tanh".split()
)
COMPARE = {name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")}
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **COMPARE,
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "abs": np.abs, "pow": np.power, "sqrt": np.sqrt},
    **{"exp": np.exp, "log": np.log, "rsqrt": lambda x: 1 / np.sqrt(x)},
    "div": lambda x, y: np.trunc(x / y) if x.dtype.kind in "iu" else x / y,
    **dict.fromkeys(["convert_element_type", "stop_gradient"], np.asarray),
}


def is_small(type_: ShapedArray) -> bool:
    """Whether a value of this type can be held in the program as a constant."""
    return (
        isinstance(type_, jax.core.ShapedArray)
        and all(isinstance(size, int) for size in type_.shape)
        and math.prod(type_.shape) <= _SMALL
        and (jnp.issubdtype(type_.dtype, jnp.number) or type_.dtype == jnp.bool_)
        and type_.sharding.mesh.empty
    )


def key_of(value: Any, type_: ShapedArray) -> Hashable:
    """Equal keys mean equal bits: `0.0` is not `-0.0`."""
    return type_, np.asarray(value, type_.dtype).tobytes()


def fold(op: Op, operands: Sequence[Array]) -> list[Any] | None:
    """The results of `op`, unless computing them now could change a bit."""
    name = op.primitive.name
    if not (name in _EXACT or name in _ARITHMETIC) or not all(map(is_small, op.out_types)):
        return None
    with jax.core.eval_context():
        apply = functools.partial(op.primitive.bind, *operands, **op.params)
        results = jax.tree.leaves(apply())
        if name in _ARITHMETIC and _rounds(op) and _bits(jax.jit(apply)()) != _bits(results):
            return None
    return results


def fold_scalars(
    name: str, params: Mapping[str, object], operands: Sequence[np.ndarray], dtype: np.dtype
) -> np.ndarray | None:
    """The result of an elementwise primitive, or None if NumPy has no counterpart here."""
    if name == "integer_pow":
        return np.asarray(np.float64(operands[0]) ** cast(int, params["y"])).astype(dtype)
    return np.asarray(_IN_NUMPY[name](*operands)).astype(dtype) if name in _IN_NUMPY else None


def _rounds(op: Op) -> bool:
    return any(jnp.issubdtype(t.dtype, jnp.inexact) for t in (*op.in_types, *op.out_types))


def _bits(results: Sequence[Array]) -> list[bytes]:
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(results)]
