"""Evaluating operations on small constants while tracing."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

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


def _rounds(op: Op) -> bool:
    return any(jnp.issubdtype(t.dtype, jnp.inexact) for t in (*op.in_types, *op.out_types))


def _bits(results: Sequence[Array]) -> list[bytes]:
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(results)]
