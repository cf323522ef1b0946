"""Turning any mask and float32 bias into a half-precision bias that a kernel gets right."""

from __future__ import annotations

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
    return HalfBias(bias, empty, (jnp.abs(top) >= SATURATING) & ~empty if may_saturate else None)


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
    (q, k, v, bias, *_), (out, lse, cotangent), length = x, results, x.q.shape[-4]
    rows = saturated if mask is None else saturated & mask.any(-1, keepdims=True)
    assert bias is not None
    size = min(length, _ROWS_AT_ONCE)

    def step(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * size, length - size)

        def block(x: Array, axis: int) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, size, axis)

        zero = kernel.scores(jnp.zeros((), jnp.float32))
        weights = jnp.exp(block(bias, -2).astype(jnp.float32) + zero - block(lse[..., None], -2))
        d_scores = dense.through_softmax(weights, v, block(out, -4), block(cotangent, -4))
        (d_scores,) = jax.vjp(kernel.scores, dense.pairs(block(q, -4), k))[1](d_scores)
        is_new = jnp.arange(size, dtype=jnp.int32) >= index * size - start
        counted = block(rows, -2) & is_new.reshape(*(1,) * (rows.ndim - 2), size, 1)
        d_scores = jnp.where(counted if mask is None else counted & block(mask, -2), d_scores, 0.0)
        dq = block(sums[0], -4) + dense.over_keys(d_scores, k).astype(q.dtype)
        return (
            lax.dynamic_update_slice_in_dim(sums[0], dq, start, -4),
            sums[1] + dense.over_queries(d_scores, block(q, -4)),
        )

    def add(grads: tuple[Array, Array]) -> tuple[Array, Array]:
        (dq, dk), steps = grads, jnp.int32(-(-length // size))
        dq, dk_total = lax.fori_loop(jnp.int32(0), steps, step, (dq, dk.astype(jnp.float32)))
        return dq, dk_total.astype(dk.dtype)

    is_needed = jnp.any(dense.by_query(rows) & (cotangent != 0))
    return mended(is_needed, add, grads)
