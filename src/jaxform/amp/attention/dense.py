"""The matmuls of attention in plain JAX, with every score in memory.

Queries are `[*batch, T, K, G, H]`, and keys and values `[*batch, S, K, H]`: each of K heads of keys
serves a group of G heads of queries. Scores, and all that broadcasts to them, are
`[*batch, K, G, T, S]`. Operands keep the dtype of the queries, and sums are float32.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..matmul import fences


def _matmul(
    x: Array,
    y: Array,
    summed: tuple[list[int], list[int]],
    heads: tuple[int, int],
    dtype: DTypeLike = jnp.float32,
) -> Array:
    """The result's axes are the batch, the heads, the others of `x`, and the others of `y`.

    `summed` and `heads` give dimensions of `x` and of `y`, counted from the end.
    """
    (x_summed, y_summed), (x_heads, y_heads) = summed, heads
    batch = range(x.ndim - 4)
    numbers = (
        ([x.ndim + d for d in x_summed], [y.ndim + d for d in y_summed]),
        ([*batch, x.ndim + x_heads], [*batch, y.ndim + y_heads]),
    )
    matmul = functools.partial(lax.dot_general, preferred_element_type=dtype)
    return fences.dot(matmul, x.astype(y.dtype), y, numbers)


def pairs(q: Array, k: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """The product of each query with each key."""
    return _matmul(jnp.swapaxes(q, -4, -2), k, summed=([-1], [-1]), heads=(-3, -2), dtype=dtype)


def over_keys(weights: Array, v: Array) -> Array:
    """The weighted sum of the values, for each query."""
    return jnp.moveaxis(_matmul(weights, v, summed=([-1], [-3]), heads=(-4, -2)), -2, -4)


def over_queries(weights: Array, q: Array) -> Array:
    """The weighted sum of the queries, for each key."""
    return jnp.swapaxes(_matmul(weights, q, summed=([-3, -2], [-2, -4]), heads=(-4, -3)), -3, -2)


def through_softmax(weights: Array, v: Array, out: Array, cotangent: Array) -> Array:
    """The cotangent of the scores, from that of the weighted mean `out`."""
    mean = jnp.sum(out.astype(jnp.float32) * cotangent.astype(jnp.float32), -1, keepdims=True)
    return weights * (pairs(cotangent, v) - jnp.moveaxis(mean, -4, -2))


def positions(shape: Sequence[int]) -> tuple[Array, Array]:
    """Those of the queries and of the keys, as they broadcast to scores of this shape."""
    rank, ones = len(shape), (1,) * (len(shape) - 2)
    return (
        lax.broadcasted_iota(jnp.int32, (*ones, shape[-2], 1), rank - 2),
        lax.broadcasted_iota(jnp.int32, (*ones, 1, shape[-1]), rank - 1),
    )


def band(rows: Array, columns: Array, causal: bool, window: int | None) -> Array:
    """Whether a key is at most the query, if `causal`, and within the window."""
    is_seen = columns <= rows if causal else jnp.ones_like(columns, bool)
    return is_seen & (rows - columns < window) if window else is_seen


def resized(x: Array, shape: Sequence[int], fill: float = 0) -> Array:
    """Cut short or padded, at the end of each dimension."""
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return x if x.shape == tuple(shape) else lax.pad(x, jnp.full((), fill, x.dtype), widths)


def row_shape(q: Array | jax.ShapeDtypeStruct) -> tuple[int, ...]:
    """`[*batch, K, G, T]`, which has one element for each row of the scores."""
    *batch, length, heads, groups, _ = q.shape
    return *batch, heads, groups, length


def by_query(rows: Array) -> Array:
    """Turn `[*batch, K, G, T, 1]` into an array that broadcasts to the queries."""
    return jnp.moveaxis(rows, -2, -4)


def sum_to(x: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
    """The transpose of broadcasting `like`."""
    axes = [i for i, (a, b) in enumerate(zip(x.shape, like.shape, strict=True)) if a != b]
    return jnp.sum(x, axes, jnp.float32, keepdims=True).astype(like.dtype)
