"""Attention as one operation, with two more for its tangent and its backward pass.

Shapes are as in `dense`. The derivatives take the forward pass's results, but only a kernel reads
them: each formula starts again from the operands, so that its own derivatives are right.

`kept` is dropout's mask on the weights. No kernel takes one, so then they run in plain JAX.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused

from . import cudnn, dense, flash, masking
from .batching import stacked
from .sharding import KEYS, OUT, QUERIES, ROWS, SCORES, VALUES, on_shards

Some = Sequence[Array | None]
# The logarithm of the denominator of a row that sees no key: from it, every weight comes out as 0.
_EMPTY = float("inf")
_OPERANDS = QUERIES, KEYS, VALUES, SCORES, SCORES, SCORES


@dataclasses.dataclass(frozen=True)
class Scores:
    """How the scores come from the queries and keys, a Boolean mask and float32 offsets.

    Where the mask is false, a score is its offset alone, or minus infinity if there are no offsets.
    The fields are those of `flash.Kernel`.
    """

    scale: float
    causal: bool
    keys: int | None

    def of(self, q: Array, k: Array, mask: Array | None, offsets: Array | None) -> Array:
        """The scores as a kernel would have them: less each row's largest offset."""
        scores = dense.pairs(q, k) * self.scale
        if mask is not None:
            scores = jnp.where(mask, scores, -jnp.inf if offsets is None else 0.0)
        if offsets is not None:
            top = jnp.max(self._hide(lax.stop_gradient(offsets), q, k), -1, keepdims=True)
            scores = scores + offsets - jnp.where(top == -jnp.inf, 0.0, top)
        return self._hide(scores, q, k)

    def terms(
        self, q: Array, k: Array, mask: Array | None, offsets: Array | None
    ) -> tuple[Array, Array, Array]:
        """The softmax's numerators and denominator, and the logarithm that a kernel would give."""
        scores = self.of(q, k, mask, offsets)
        peak = jnp.max(lax.stop_gradient(scores), -1, keepdims=True)
        empty = peak == -jnp.inf
        terms = jnp.exp(scores - jnp.where(empty, 0.0, peak))
        total = jnp.where(empty, 1.0, jnp.sum(terms, -1, keepdims=True))
        lse = jnp.where(empty, _EMPTY, peak + jnp.log(total))
        return terms, total, lax.stop_gradient(lse[..., 0])

    def weights(self, q: Array, k: Array, mask: Array | None, offsets: Array | None) -> Array:
        terms, total, _ = self.terms(q, k, mask, offsets)
        return terms / total

    def prepare(
        self, q: Array, k: Array, mask: Array | None, offsets: Array | None
    ) -> masking.Prepared | None:
        if offsets is not None:
            return masking.prepare(self._hide(offsets, q, k), q.dtype, may_absorb=True)
        if mask is not None:
            offsets = jnp.where(mask, jnp.float32(0), -jnp.inf)
            return masking.prepare(self._hide(offsets, q, k), q.dtype, may_absorb=False)
        return None

    def kernel(self, kind: type[flash.Kernel], has_bias: bool) -> flash.Kernel:
        return kind(self.scale, self.causal, None if has_bias else self.keys)

    def _hide(self, scores: Array, q: Array, k: Array) -> Array:
        return dense.hide(scores, (q.shape[-4], k.shape[-3]), self.causal, self.keys)


class Attention(Fused):
    """From `q, k, v, mask, offsets, kept` to the result and the logarithms of the denominators."""

    scores: Scores
    is_decided: bool = False

    def formula(self, *args: Array) -> list[Array]:
        q, k, v, mask, offsets, kept = args
        terms, total, lse = self.scores.terms(q, k, mask, offsets)
        out = dense.over_keys(_only(kept, terms), v) / dense.by_query(total)
        return [out.astype(q.dtype), lse]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if args[5] is not None:
            return self.formula(*args)
        return _lowered(self._run, platform, args, _OPERANDS, (OUT, ROWS))

    def _run(self, kind: type[flash.Kernel], *args: Array) -> list[Array]:
        q, k, v, mask, offsets, _ = args
        prepared = self.scores.prepare(q, k, mask, offsets)
        kernel = self.scores.kernel(kind, prepared is not None)
        if prepared is None:
            return list(kernel.forward(q, k, v, None))
        out, lse = kernel.forward(masking.without(prepared.absorbed, q), k, v, prepared.bias)
        return [masking.without(prepared.empty, out), lse]

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        dq, dk, dv, _, offsets, _ = tangents
        known = map(lax.stop_gradient, results)
        return results, [
            *AttentionTangent(self.scores)(*primals, *known, dq, dk, dv, offsets),
            None,
        ]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return self(*stacked(args, axes, may_share=(3, 4, 5)))


class AttentionTangent(Fused):
    """From the operands, the results and the tangents of `q, k, v, offsets` to the result's."""

    scores: Scores

    def formula(self, *args: Array) -> list[Array]:
        q, k, v, mask, offsets, kept, _, _, dq, dk, dv, d_offsets = args
        weights = self.scores.weights(q, k, mask, offsets)
        changes = [
            dense.pairs(a, b) * self.scores.scale
            for a, b in ((dq, k), (q, dk))
            if a is not None and b is not None
        ]
        changes = [_only(mask, change) for change in changes]
        changes += [] if d_offsets is None else [d_offsets]
        terms = [] if dv is None else [dense.over_keys(_only(kept, weights), dv)]
        if changes:
            change = dense.through_softmax(weights, sum(changes[1:], changes[0]))
            terms.append(dense.over_keys(_only(kept, change), v))
        return [sum(terms[1:], terms[0]).astype(q.dtype)]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        of_offsets = isinstance(args[-1], jax.ShapeDtypeStruct)
        found = AttentionBackward(self.scores, of_offsets)(*args[:8], *cotangents)
        return [*[None] * 8, *found, *[None] * (not of_offsets)]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        are_shared = axes[4] is None and axes[11] is None
        return self(*stacked(args, axes, may_share=(3, 4, 5, 11) if are_shared else (3, 5)))


class AttentionBackward(Fused):
    """From the operands, the results and a cotangent to those of `q, k, v` and maybe `offsets`."""

    scores: Scores
    of_offsets: bool

    def formula(self, *args: Array) -> list[Array]:
        q, k, v, mask, offsets, kept, _, _, cotangent = args
        weights = self.scores.weights(q, k, mask, offsets)
        change = dense.through_softmax(weights, _only(kept, dense.pairs(cotangent, v)))
        return self._cotangents(weights, change, args)

    def _with_dropout(self, *args: Array) -> list[Array]:
        """With the forward pass's results, one pass over the scores is enough."""
        q, k, v, mask, offsets, kept, out, lse, cotangent = args
        # Without the barrier, XLA would keep the forward pass's scores.
        q, cotangent = lax.optimization_barrier((q, cotangent))
        weights = jnp.exp(self.scores.of(q, k, mask, offsets) - lse[..., None])
        mean = jnp.sum(out.astype(jnp.float32) * cotangent.astype(jnp.float32), -1, keepdims=True)
        each = _only(kept, dense.pairs(cotangent, v, v.dtype)).astype(jnp.float32)
        return self._cotangents(weights, weights * (each - jnp.moveaxis(mean, -4, -2)), args)

    def _cotangents(self, weights: Array, change: Array, args: Sequence[Array]) -> list[Array]:
        """Those of the operands, given that of the scores."""
        q, k, v, mask, offsets, kept, _, _, cotangent = args
        seen = _only(mask, change)
        found = [
            (dense.over_keys(seen, k) * self.scores.scale).astype(q.dtype),
            (dense.over_queries(seen, q) * self.scores.scale).astype(k.dtype),
            dense.over_queries(_only(kept, weights), cotangent).astype(v.dtype),
        ]
        return [*found, dense.sum_to(change, offsets)] if self.of_offsets else found

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if args[5] is not None:
            return self._with_dropout(*args)
        results = _OPERANDS[: 3 + self.of_offsets]
        return _lowered(self._run, platform, args, (*_OPERANDS, OUT, ROWS, OUT), results)

    def _run(self, kind: type[flash.Kernel], *args: Array) -> list[Array]:
        q, k, v, mask, offsets, _, out, lse, cotangent = args
        prepared = self.scores.prepare(q, k, mask, offsets)
        kernel = self.scores.kernel(kind, prepared is not None)
        if prepared is None:
            return kernel.backward((q, k, v, None), (out, lse), cotangent, of_bias=False)
        cotangent = masking.without(prepared.empty, cotangent)
        operands = masking.without(prepared.absorbed, q), k, v, prepared.bias
        dq, dk, dv, *bias = kernel.backward(
            operands, (out, lse), cotangent, of_bias=self.of_offsets
        )
        if prepared.absorbed is not None:
            found = masking.without(prepared.absorbed, dq), dk
            dq, dk = masking.add_absorbed_gradients(
                found,
                (q, k, v),
                mask,
                prepared.bias,
                prepared.absorbed,
                cotangent,
                self.scores.scale,
            )
        return [dq, dk, dv, *(dense.sum_to(x, offsets) for x in bias)]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return self(*stacked(args, axes, may_share=(3, 5) if self.of_offsets else (3, 4, 5)))


def _only(where: Array | None, x: Array) -> Array:
    return x if where is None else jnp.where(where, x, 0.0)


def _lowered(
    run: Callable[..., list[Array]],
    platform: str,
    args: Sequence[Array],
    operands: Sequence[str],
    results: Sequence[str],
) -> Sequence[Array]:
    """Only the kernel depends on the platform, so a CPU tests all that goes around it."""
    q, _, v, *_ = args
    is_half = q.dtype in (jnp.bfloat16, jnp.float16)
    if platform == "cuda" and is_half and cudnn.takes_heads(q.shape[-1], v.shape[-1]):
        return on_shards(functools.partial(run, cudnn.Cudnn), args, operands, results)
    return run(flash.Kernel, *args)


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    offsets: Array | None,
    kept: Array | None,
    *,
    scale: float,
    causal: bool,
) -> Array:
    """`Attention`, at lengths that cuDNN gets right. A row that sees no key gives zeros.

    With `causal`, there must be no more queries than keys.
    """
    given = padded = q.shape[-4], k.shape[-3]
    if kept is None and all(isinstance(length, int) for length in given):
        rows, columns = map(cudnn.padded_length, given)
        padded = rows, max(rows, columns) if causal else columns

    def pad(x: Array | None, *axes: int | None) -> Array | None:
        if x is None or padded == given:
            return x
        widths = [(0, 0, 0)] * x.ndim
        for axis, old, new in zip(axes, given, padded, strict=True):
            if axis is not None and x.shape[axis] == old:
                widths[axis] = 0, new - old, 0
        return lax.pad(x, jnp.zeros((), x.dtype), widths)

    keys = None if causal or padded[1] == given[1] else given[1]
    out, _ = Attention(Scores(scale, causal, keys))(
        pad(q, -4, None),
        pad(k, None, -3),
        pad(v, None, -3),
        pad(mask, -2, -1),
        pad(offsets, -2, -1),
        kept,
    )
    return out if padded[0] == given[0] else lax.slice_in_dim(out, 0, given[0], axis=-4)
