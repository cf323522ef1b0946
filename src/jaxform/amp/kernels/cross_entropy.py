"""All that a cross-entropy needs of a linear layer's logits, as one operation, and its derivatives.

The operands are features `x[*tokens, D]`, weights `w[V, D]`, a float32 `bias[V]` or None, and
`labels[*tokens]` between 0 and V. The logits are written once, as float16 offsets from the label's:
they keep their precision however large the logits are. As in `attention`, the derivatives' formulas
start again from the operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxform import Fused

from .batching import stacked

Some = Sequence[Array | None]
# Matmuls are fastest with a multiple of this many classes, and a multiple of 8 features.
_CLASSES, _FEATURES = 128, 8
# The unit of a stored offset. With it, float16 holds differences from 2e-5 to 2e7.
_UNIT = 256.0


class Summary(NamedTuple):
    """The results, each with an entry for each token.

    Attributes:
        top: The largest logit.
        total: The sum of `exp(logit - stop_gradient(top))`.
        picked: The label's logit.
        best: The class of the largest logit.
        shift: What was taken from the products before they were rounded.
        offsets: The rounded products, with a last axis of padded classes.
    """

    top: Array
    total: Array
    picked: Array
    best: Array
    shift: Array
    offsets: Array


class CrossEntropy(Fused):
    """From the operands to a `Summary`."""

    is_decided: bool = False

    def formula(self, *args: Array) -> Summary:
        x, w, bias, labels = args
        products = _product(x, w)
        logits = _biased(products, bias)
        top, shift = jnp.max(logits, -1), _pick(products, labels)
        total = jnp.sum(jnp.exp(logits - lax.stop_gradient(top)[..., None]), -1)
        offsets = _padded((products - shift[..., None]) / _unit(x), -1, 0).astype(jnp.float16)
        best = lax.argmax(logits, logits.ndim - 1, jnp.int32)
        return Summary(
            top, total, _pick(logits, labels), best, *lax.stop_gradient((shift, offsets))
        )

    def lower(self, platform: str, *args: Array) -> Summary:
        x, w, bias, labels = args
        shift, offsets = _shifted_products(x, w, labels)
        logits = _rebuilt(offsets, x, w, bias)
        if platform == "cuda":
            top, total, best = _in_one_pass(logits)
        else:
            top, best = jnp.max(logits, -1), lax.argmax(logits, logits.ndim - 1, jnp.int32)
            total = jnp.sum(jnp.exp(logits - top[..., None]), -1)
        picked = _pick(offsets, labels).astype(jnp.float32) * _unit(x)
        picked = picked if bias is None else picked + bias[labels]
        return Summary(top + shift, total, picked + shift, best, shift, offsets)

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        known = Summary(*map(lax.stop_gradient, results))
        needed = known.top, known.best, known.shift, known.offsets
        return results, [*CrossEntropyTangent()(*primals, *needed, *tangents[:3]), *[None] * 3]

    def batch(self, args: Some, axes: Sequence[int | None]) -> Sequence[Array]:
        return _over_tokens(self, args, axes, shared=(1, 2))


class CrossEntropyTangent(Fused):
    """The tangents of `top`, `total` and `picked`.

    It takes the operands, `top, best, shift, offsets`, and the tangents of `x, w, bias`.
    """

    def formula(self, *args: Array) -> list[Array]:
        x, w, bias, labels, _, best, _, _, dx, dw, d_bias = args
        terms = _exponentials(x, w, bias)
        pairs = [(a, b) for a, b in ((dx, w), (x, dw)) if a is not None and b is not None]
        change = sum((_product(*pair) for pair in pairs), jnp.zeros_like(terms))
        change = _biased(change, d_bias)
        return [_pick(change, best), jnp.sum(terms * change, -1), _pick(change, labels)]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        wanted = tuple(isinstance(x, jax.ShapeDtypeStruct) for x in args[8:])
        found = iter(CrossEntropyBackward(wanted)(*args[:8], *cotangents))
        return [*[None] * 8, *(next(found) if is_wanted else None for is_wanted in wanted)]

    def batch(self, args: Some, axes: Sequence[int | None]) -> Sequence[Array]:
        return _over_tokens(self, args, axes, shared=(1, 2, 9, 10))


class CrossEntropyBackward(Fused):
    """The `wanted` ones of the cotangents of `x, w, bias`.

    It takes the operands, `top, best, shift, offsets`, and the cotangents of `top, total, picked`.
    """

    wanted: tuple[bool, ...]

    def formula(self, *args: Array) -> list[Array]:
        x, w, bias, labels, _, best, _, _, *cotangents = args
        change = _logits_cotangent(_exponentials(x, w, bias), best, labels, cotangents)
        return self._pulled(change.astype(x.dtype), x, w, len(w))

    def lower(self, platform: str, *args: Array) -> list[Array]:
        x, w, bias, labels, top, best, shift, offsets, *cotangents = args
        # `top` has been rounded since `shift` was added, and must not seem less than a logit.
        gaps = jnp.minimum(_rebuilt(offsets, x, w, bias) - (top - shift)[..., None], 0.0)
        change = _logits_cotangent(jnp.exp(gaps), best, labels, cotangents)
        # Without the barrier, XLA would compute this for each reader, or write it in float32.
        change = lax.optimization_barrier(change.astype(x.dtype))
        return self._pulled(change, x, _extended(w), len(w))

    def _pulled(self, change: Array, x: Array, w: Array, classes: int) -> list[Array]:
        of_x, of_w, of_bias = self.wanted
        found, width = [], x.shape[-1]
        if of_x:
            found.append(_product(change, w, 0).astype(x.dtype)[..., :width])
        if of_w and of_bias:  # The bias is the weight of a feature that is always 1.
            widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, _FEATURES, 0)]
            ones = lax.pad(x, jnp.ones((), x.dtype), widths)
            sums = _over_all_tokens(change, ones, jnp.float32)[:classes]
            found += [sums[:, :width].astype(w.dtype), sums[:, width]]
        elif of_w:  # If devices share the tokens, they exchange this in the dtype that it has here.
            found.append(_over_all_tokens(change, x, w.dtype)[:classes])
        elif of_bias:
            found.append(jnp.sum(change, range(change.ndim - 1), jnp.float32)[:classes])
        return found


def _product(x: Array, w: Array, axis: int = 1) -> Array:
    """The sum over the last axis of `x`, and over one of the weights'."""
    numbers = ((x.ndim - 1,), (axis,)), ((), ())
    return lax.dot_general(x, w, numbers, preferred_element_type=jnp.float32)


def _over_all_tokens(change: Array, x: Array, dtype: DTypeLike) -> Array:
    tokens = tuple(range(x.ndim - 1))
    numbers = (tokens, tokens), ((), ())
    return lax.dot_general(change, x, numbers, preferred_element_type=dtype)


def _unit(x: Array) -> float:
    """Dividing float16 features by more would cost them precision."""
    return 1.0 if x.dtype == jnp.float16 else _UNIT


def _biased(products: Array, bias: Array | None) -> Array:
    return products if bias is None else products + lax.broadcast_to_rank(bias, products.ndim)


def _pick(logits: Array, labels: Array) -> Array:
    return jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]


def _padded(x: Array, axis: int, value: float) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % _CLASSES, 0
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)


def _exponentials(x: Array, w: Array, bias: Array | None) -> Array:
    logits = _biased(_product(x, w), bias)
    return jnp.exp(logits - jnp.max(lax.stop_gradient(logits), -1, keepdims=True))


def _extended(w: Array) -> Array:
    """With at least two more features, which are 1. Both passes use this one copy."""
    widths = (0, -len(w) % _CLASSES, 0), (0, 2 + -(w.shape[1] + 2) % _FEATURES, 0)
    return lax.pad(w, jnp.ones((), w.dtype), widths)


def _shifted_products(x: Array, w: Array, labels: Array) -> tuple[Array, Array]:
    """The label's product, and each product less that one.

    More features hold the shift, so that the matmul itself subtracts it before it rounds.
    """
    info, unit = jnp.finfo(x.dtype), _unit(x)
    weights = lax.optimization_barrier(_extended(w))  # Or XLA would gather from float32 ones.
    rows = weights[labels, : x.shape[-1]]
    exact = jnp.sum(x.astype(jnp.float32) * rows.astype(jnp.float32), -1, keepdims=True)
    high = lax.reduce_precision(exact, info.nexp, info.nmant)  # XLA may skip a pair of casts.
    low = lax.reduce_precision(exact - high, info.nexp, info.nmant)
    zeros = jnp.zeros((*labels.shape, weights.shape[1] - x.shape[-1] - 2), x.dtype)
    features = jnp.concatenate([x, -high.astype(x.dtype), -low.astype(x.dtype), zeros], -1)
    offsets = _product(features / unit, weights).astype(jnp.float16)
    return (high + low)[..., 0], offsets


def _rebuilt(offsets: Array, x: Array, w: Array, bias: Array | None) -> Array:
    """The logits less the shift. Those of the padding are minus infinity."""
    logits = offsets.astype(jnp.float32) * _unit(x)
    logits = _biased(logits, None if bias is None else _padded(bias, 0, 0))
    return jnp.where(_classes(logits) < len(w), logits, -jnp.inf)


def _classes(logits: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _in_one_pass(logits: Array) -> tuple[Array, Array, Array]:
    """`top`, `total` and `best`, from one reading of the logits."""

    def merge(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array, Array]:
        is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[2] < b[2]))
        ratio = jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(is_first, a[1] + b[1] * ratio, b[1] + a[1] * ratio)
        return jnp.maximum(a[0], b[0]), total, jnp.where(is_first, a[2], b[2])

    lowest = jnp.finfo(jnp.float32).min  # Two infinities have no difference.
    terms = jnp.maximum(logits, lowest), jnp.ones_like(logits), _classes(logits)
    start = lowest, jnp.float32(0), jnp.int32(logits.shape[-1])
    return lax.reduce(terms, start, merge, [logits.ndim - 1])


def _logits_cotangent(terms: Array, best: Array, labels: Array, cotangents: Some) -> Array:
    d_top, d_total, d_picked = cotangents
    change = jnp.zeros_like(terms) if d_total is None else terms * d_total[..., None]
    for index, cotangent in ((best, d_top), (labels, d_picked)):
        if cotangent is not None:
            change += jnp.where(_classes(terms) == index[..., None], cotangent[..., None], 0.0)
    return change


def _over_tokens(
    operation: Fused, args: Some, axes: Sequence[int | None], shared: Sequence[int]
) -> Sequence[Array]:
    """`vmap` gives more tokens, unless it maps the weights or the bias."""
    if any(axes[i] is not None for i in shared):
        return Fused.batch(operation, args, axes)
    mapped = stacked([None if i in shared else x for i, x in enumerate(args)], axes)
    return operation(*(args[i] if i in shared else x for i, x in enumerate(mapped)))
