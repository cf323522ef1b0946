"""JAX's splash attention, on one TPU."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxform._compat import kernels

from . import dense
from .kernel import WEIGHTLESS_LSE, Inputs, Kernel, Takes

# Lengths and heads are padded to a multiple of a TPU's lanes.
_LANES = 128
# The most queries, and keys, that the kernel works on at once.
_BLOCK = 512
_LARGEST_HEAD = 256


class Splash(Kernel):
    name = "splash attention"
    skips_padding = False
    has_custom_partitioning = False
    interpret = False

    @classmethod
    def most_documents(cls, size: int) -> int:
        return size

    def objection(self) -> str | None:
        if self.dtype != jnp.bfloat16:
            return "it needs bfloat16"
        if max(self.features, self.channels) > _LARGEST_HEAD:
            return f"it takes no heads of {max(self.features, self.channels)}"
        if self.modifier and self.modifier.cap is None:
            return "the only function of the scores that it takes is a cap by tanh"
        if self.takes in (Takes.BIAS, Takes.LEARNED_BIAS):
            return "it takes no mask array or bias"
        return None

    @kernels.for_mosaic()
    def forward(self, x: Inputs) -> tuple[Array, Array]:
        q, k, v, ids = self._operands(x)
        out, (lse,) = jax.vmap(self._kernel(q, k, save_residuals=True))(q, k, v, ids)
        out = _as_given(out, (*x.q.shape[:-1], self.channels), 4)
        length = x.q.shape[-4]
        return out, lse[..., :length].reshape(dense.row_shape(x.q))

    @kernels.for_mosaic()
    def backward(self, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
        operands = self._operands(x)
        q, k, _, _ = operands
        kernel = self._kernel(q, k, save_residuals=False)
        lse = dense.resized(lse.reshape(*q.shape[:2], -1), q.shape[:3], fill=WEIGHTLESS_LSE)
        backward = jax.vmap(lambda *args: kernels.splash_backward(kernel, *args))
        dq, dk, dv = backward(operands, _heads_first(out, 4), lse, _heads_first(cotangent, 4))
        dq = (dq.astype(jnp.float32) * self.scale).astype(dq.dtype)
        return [
            _as_given(dq, x.q.shape, 4),
            _as_given(dk, x.k.shape, 3),
            _as_given(dv, x.v.shape, 3),
        ]

    def _operands(self, x: Inputs) -> tuple[Array, Array, Array, object]:
        """A query sees the keys that have its id. The kernel has no scale of its own."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        q = _heads_first((x.q.astype(jnp.float32) * self.scale).astype(x.q.dtype), 4)
        k, v = _heads_first(x.k, 3), _heads_first(x.v, 3)
        per_query, per_key = (len(q), q.shape[2]), (len(k), k.shape[2])
        if x.starts is not None:
            ids = jnp.cumsum(x.starts, -1, jnp.int32).reshape(len(q), -1)
            query_ids, key_ids = dense.resized(ids, per_query), dense.resized(ids, per_key)
            return q, k, v, splash.SegmentIds(query_ids, key_ids)
        could_see_padding = not self.causal and k.shape[2] != x.k.shape[-3]
        if x.lengths is None and not could_see_padding:
            return q, k, v, None
        keys = x.k.shape[-3] if x.lengths is None else x.lengths[..., 1].reshape(-1, 1)
        is_padding = jax.lax.broadcasted_iota(jnp.int32, per_key, 1) >= keys
        query_ids, key_ids = jnp.zeros(per_query, jnp.int32), is_padding.astype(jnp.int32)
        return q, k, v, splash.SegmentIds(query_ids, key_ids)

    def _kernel(
        self, q: Array, k: Array, *, save_residuals: bool
    ) -> Callable[..., tuple[Array, tuple[Array]]]:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        shape = q.shape[2], k.shape[2]
        behind = self.window - 1 if self.window else None
        mask = splash.LocalMask(shape, (behind, 0), 0) if self.causal else splash.FullMask(shape)
        rows, columns = (math.gcd(length, _BLOCK) for length in shape)
        return splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=splash.BlockSizes(rows, columns, None, rows, columns, None, rows, columns),
            save_residuals=save_residuals,
            attn_logits_soft_cap=self.modifier and self.modifier.cap,
            interpret=self.interpret,
        )


def _heads_first(x: Array, rank: int) -> Array:
    """`[examples, heads, length, features]`, padded. The last `rank` dimensions are an example."""
    length, *heads, features = x.shape[-rank:]
    x = x.reshape(-1, length, math.prod(heads), features).swapaxes(1, 2)
    padded = [n + -n % _LANES for n in (length, features)]
    return dense.resized(x, (*x.shape[:2], *padded))


def _as_given(x: Array, shape: tuple[int, ...], rank: int) -> Array:
    """The reverse of `_heads_first`."""
    return x[:, :, : shape[-rank], : shape[-1]].swapaxes(1, 2).reshape(shape)
