"""Turning any mask and float32 bias into a half-precision bias that a kernel gets right."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxform._common.functions import mended

from . import dense
from .kernel import Inputs, Kernel

# In float32, adding an offset of this size to a score of ordinary size leaves only the offset.
SATURATING = 2.0**25
# How many queries have their scores in memory at a time, for the gradients of saturated rows.
_ROWS_AT_ONCE = 64


class HalfBias(NamedTuple):
    """A bias, and two kinds of rows that need more than the kernel does, as `[..., T, 1]`.

    Attributes:
        bias: Each row's largest entry is 0. So no row is wholly masked, which would make cuDNN's
            gradients wrong, and rounding spares the entries that have most of the weight.
        empty: The rows that see no key. Their result is 0.
        saturated: Rows whose bias is so large that adding a score does not change it in float32,
            as in `scores - 1e9`.
    """

    bias: Array
    empty: Array
    saturated: Array | None


def floor(dtype: DTypeLike) -> float:
    """The bias of a hidden key, as in JAX's own masks for cuDNN."""
    return -(2.0**15) if dtype == jnp.float16 else -(2.0**41)


def prepare(offsets: Array, top: Array, dtype: DTypeLike, *, may_saturate: bool) -> HalfBias:
    """`top` is each row's largest offset."""
    empty = top == -jnp.inf
    bias = jnp.where(empty, 0.0, jnp.maximum(offsets - top, floor(dtype))).astype(dtype)
    saturated = (jnp.abs(top) >= SATURATING) & ~empty if may_saturate else None
    return HalfBias(bias, empty, saturated)


def without(rows: Array | None, q: Array) -> Array:
    """Queries, or an array shaped like them, with zeros in some rows."""
    return q if rows is None else jnp.where(dense.by_query(rows), 0, q)


def add_saturated_gradients(
    grads: tuple[Array, Array],
    kernel: Kernel,
    x: Inputs,
    mask: Array | None,
    saturated: Array,
    results: tuple[Array, Array, Array],
) -> tuple[Array, Array]:
    """Add what the saturated rows give to the cotangents of the queries and the keys.

    Their scores do not change the result, so the kernel had zeros for their queries. But JAX
    differentiates a sum however it rounds. Such rows are padding, and their cotangent is nearly
    always zero, so this seldom runs. `results` are the result, its log-sum-exp and its cotangent.
    """
    q, k, v, bias = x.q, x.k, x.v, x.bias
    assert bias is not None
    out, lse, cotangent = results
    rows = saturated if mask is None else saturated & mask.any(-1, keepdims=True)
    length = q.shape[-4]
    size = min(length, _ROWS_AT_ONCE)

    def step(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        dq, dk = sums
        start = jnp.minimum(index * size, length - size)

        def block(x: Array, axis: int) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, size, axis)

        zero = kernel.scores(jnp.zeros((), jnp.float32))
        weights = jnp.exp(block(bias, -2).astype(jnp.float32) + zero - block(lse[..., None], -2))
        d_scores = dense.through_softmax(weights, v, block(out, -4), block(cotangent, -4))
        _, through_scores = jax.vjp(kernel.scores, dense.pairs(block(q, -4), k))
        (d_pairs,) = through_scores(d_scores)

        # The last block may overlap the one before it.
        is_new = jnp.arange(size, dtype=jnp.int32) >= index * size - start
        counted = block(rows, -2) & is_new.reshape(*(1,) * (rows.ndim - 2), size, 1)
        if mask is not None:
            counted &= block(mask, -2)
        d_pairs = jnp.where(counted, d_pairs, 0.0)

        dq_block = block(dq, -4) + dense.over_keys(d_pairs, k).astype(q.dtype)
        dq = lax.dynamic_update_slice_in_dim(dq, dq_block, start, -4)
        return dq, dk + dense.over_queries(d_pairs, block(q, -4))

    def add(grads: tuple[Array, Array]) -> tuple[Array, Array]:
        dq, dk = grads
        steps = jnp.int32(math.ceil(length / size))
        dq, dk_total = lax.fori_loop(jnp.int32(0), steps, step, (dq, dk.astype(jnp.float32)))
        return dq, dk_total.astype(dk.dtype)

    is_needed = jnp.any(dense.by_query(rows) & (cotangent != 0))
    return mended(is_needed, add, grads)
