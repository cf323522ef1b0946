"""What a vendor's kernel computes, in plain JAX. Tests put it in the kernel's place."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from . import dense


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Attention with a half bias, in which each query sees some key. Shapes are as in `dense`.

    Attributes:
        scale: The factor on each product of a query and a key.
        causal: Whether query i sees only keys 0 to i.
        keys: How many keys there are, if the rest are padding.
    """

    scale: float
    causal: bool
    keys: int | None

    def forward(self, q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Array]:
        """The result, and the logarithm of each softmax's denominator."""
        scores = self._scores(q, k, bias)
        peak = jnp.max(scores, -1, keepdims=True)
        terms = jnp.exp(scores - peak)
        total = jnp.sum(terms, -1, keepdims=True)
        return dense.over_keys(terms / total, v).astype(q.dtype), (peak + jnp.log(total))[..., 0]

    def backward(
        self,
        operands: tuple[Array, Array, Array, Array | None],
        results: tuple[Array, Array],
        cotangent: Array,
        *,
        of_bias: bool,
    ) -> list[Array]:
        """The cotangents of the queries, keys and values, and if asked of the bias."""
        # Without the barrier, XLA would keep the forward pass's scores.
        (q, k, v, bias), cotangent = lax.optimization_barrier((operands, cotangent))
        weights = jnp.exp(self._scores(q, k, bias) - results[1][..., None])
        change = dense.through_softmax(weights, dense.pairs(cotangent, v))
        found = [
            (dense.over_keys(change, k) * self.scale).astype(q.dtype),
            (dense.over_queries(change, q) * self.scale).astype(k.dtype),
            dense.over_queries(weights, cotangent).astype(v.dtype),
        ]
        return [*found, dense.sum_to(change, bias)] if of_bias else found

    def _scores(self, q: Array, k: Array, bias: Array | None) -> Array:
        scores = dense.pairs(q, k) * self.scale
        scores = scores if bias is None else scores + bias.astype(jnp.float32)
        return dense.hide(scores, (q.shape[-4], k.shape[-3]), self.causal, self.keys)
