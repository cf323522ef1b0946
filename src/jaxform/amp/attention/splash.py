"""JAX's splash attention, on one TPU."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxform._compat import kernels

from . import dense
from .kernel import Inputs, Kernel, Takes

# Lengths and heads are padded to a multiple of a TPU's lanes.
_LANES, _BLOCK = 128, 512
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
        return (
            "it takes no mask array or bias"
            if self.takes in (Takes.BIAS, Takes.LEARNED_BIAS)
            else None
        )

    @kernels.for_mosaic()
    def forward(self, x: Inputs) -> tuple[Array, Array]:
        q, k, v, ids = self._operands(x)
        out, (lse,) = jax.vmap(self._kernel(q, k, save_residuals=True))(q, k, v, ids)
        rows = *x.q.shape[:-4], *x.q.shape[-3:-1], x.q.shape[-4]
        return _as_given(out, (*x.q.shape[:-1], self.channels), 4), lse[..., : rows[-1]].reshape(
            rows
        )

    @kernels.for_mosaic()
    def backward(self, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
        operands = q, k, *_ = self._operands(x)
        kernel = self._kernel(q, k, save_residuals=False)
        lse = dense.resized(lse.reshape(*q.shape[:2], -1), q.shape[:3], fill=2.0**100)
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
        shapes = [(len(y), y.shape[2]) for y in (q, k)]
        if x.starts is not None:
            ids = jnp.cumsum(x.starts, -1, jnp.int32).reshape(len(q), -1)
            return q, k, v, splash.SegmentIds(*(dense.resized(ids, shape) for shape in shapes))
        if x.lengths is None and (self.causal or k.shape[2] == x.k.shape[-3]):
            return q, k, v, None
        keys = x.k.shape[-3] if x.lengths is None else x.lengths[..., 1].reshape(-1, 1)
        is_padding = jax.lax.broadcasted_iota(jnp.int32, shapes[1], 1) >= keys
        return (
            q,
            k,
            v,
            splash.SegmentIds(jnp.zeros(shapes[0], jnp.int32), is_padding.astype(jnp.int32)),
        )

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
    x = x.reshape(-1, x.shape[-rank], math.prod(x.shape[1 - rank : -1]), x.shape[-1]).swapaxes(1, 2)
    return dense.resized(x, (*x.shape[:2], *(n + -n % _LANES for n in x.shape[2:])))


def _as_given(x: Array, shape: tuple[int, ...], rank: int) -> Array:
    return x[:, :, : shape[-rank], : shape[-1]].swapaxes(1, 2).reshape(shape)
