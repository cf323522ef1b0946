"""One kind of call to an attention kernel, and what it must compute, in plain JAX."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import dense
from .call import Modifier

# A backward kernel's weights are `exp(score - lse)`, so a row with this log-sum-exp has none.
WEIGHTLESS_LSE = 2.0**100


class Takes(enum.Enum):
    """What a kernel is given beside the queries, keys and values."""

    NOTHING = "no mask array"
    LENGTHS = "lengths"
    DOCUMENTS = "packed documents"
    BIAS = "a mask array"
    LEARNED_BIAS = "a bias with its gradient"


class Inputs(NamedTuple):
    """Shapes are as in `dense`. Each query within the lengths sees some key.

    Attributes:
        bias: It is half, and is added to the modified scores.
        lengths: `[*batch, 2]`: how many queries and keys each example has. What a kernel gives for
            the others is arbitrary.
        starts: `[*batch, T]`: whether each token begins a document, as the first one does.
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    lengths: Array | None = None
    starts: Array | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A subclass runs a vendor's kernel. This class is what that is checked against.

    Attributes:
        features: The size of a head of the queries and keys.
        channels: That of the values.
        is_grouped: Whether several heads of queries share a head of keys.
        scale: The factor on each product of a query and a key.
        modifier: A function that is then applied to each.
        causal: Whether query i sees only keys 0 to i.
        window: If it does, how many of the last of those it sees.
        documents: The most that a sequence may hold, if it takes them.
    """

    dtype: np.dtype
    features: int
    channels: int
    is_grouped: bool
    scale: float
    modifier: Modifier | None
    causal: bool
    window: int | None
    takes: Takes
    documents: int = 0

    name = "the kernel"
    # Whether it does no work for the queries and keys beyond the lengths.
    skips_padding = True
    # Whether the device's compiler can ask how to split a call. libtpu cannot.
    has_custom_partitioning = True

    @classmethod
    def most_documents(cls, size: int) -> int:
        """How many a sequence may hold, if a device's queries have this many elements."""
        return 64

    def objection(self) -> str | None:
        """Why this call cannot run on this machine's device, if it cannot."""
        return None

    def forward(self, x: Inputs) -> tuple[Array, Array]:
        """The result, and the logarithm of each softmax's denominator."""
        scores = self._masked(x, self.scores(dense.pairs(x.q, x.k)))
        lse = jax.nn.logsumexp(scores, -1)
        return dense.over_keys(jnp.exp(scores - lse[..., None]), x.v).astype(x.q.dtype), lse

    def backward(self, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
        """The cotangents of the queries, keys and values, and of a learned bias.

        `out` and `lse` may be those of a softmax over more keys than these.
        """
        # Without the barrier, XLA would keep the forward pass's scores.
        x, cotangent = lax.optimization_barrier((x, cotangent))
        scores, vjp = jax.vjp(self.scores, dense.pairs(x.q, x.k))
        weights = jnp.exp(self._masked(x, scores) - lse[..., None])
        d_scores = dense.through_softmax(weights, x.v, out, cotangent)
        (d_pairs,) = vjp(d_scores)
        grads = [
            dense.over_keys(d_pairs, x.k).astype(x.q.dtype),
            dense.over_queries(d_pairs, x.q).astype(x.k.dtype),
            dense.over_queries(weights, cotangent).astype(x.v.dtype),
        ]
        if self.takes is Takes.LEARNED_BIAS and x.bias is not None:
            grads.append(dense.sum_to(d_scores, x.bias))
        return grads

    def scores(self, pairs: Array) -> Array:
        """From the products of queries and keys, before any mask or bias."""
        scaled = pairs * self.scale
        return self.modifier(scaled) if self.modifier else scaled

    def _masked(self, x: Inputs, scores: Array) -> Array:
        rows, columns = dense.positions(scores.shape)
        is_seen = dense.band(rows, columns, self.causal, self.window)
        if x.lengths is not None:
            is_seen &= columns < x.lengths[..., 1, None, None, None, None]
        if x.starts is not None:
            documents = jnp.cumsum(x.starts, -1)[..., None, None, :]
            is_seen &= documents[..., None] == documents[..., None, :]
        if x.bias is not None:
            scores = scores + x.bias.astype(jnp.float32)
        return jnp.where(is_seen, scores, jnp.finfo(jnp.float32).min)
