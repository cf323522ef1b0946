"""Attention as today's models have it, each with what a kernel must be given to run it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxform.amp.attention.kernel import Takes
from tests.amp.attention.spellings import (
    TRIANGLE,
    B,
    N,
    T,
    attend,
    causal,
    mix,
    qkv,
    scores_of,
    valid,
)
from tests.helpers import normal

LOWEST = jnp.finfo(jnp.float32).min
DOCUMENTS = np.stack([np.digitize(np.arange(T), edges) for edges in ([20, 21, 50], [33])])
# Padding has the number 0.
PADDED_DOCUMENTS = (DOCUMENTS + 1) * valid(60, T)[:, 0, 0]


def behind():
    return jnp.arange(T)[:, None] - jnp.arange(T)


def where(mask_of, *extras, fill=LOWEST, edit=lambda s: s, **shapes):
    fn = attend(lambda s, *rest: jnp.where(mask_of(*rest), edit(s), fill))
    return lambda q, k, v, *rest: fn(
        q, *(x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v)), *rest
    ), (*qkv(**shapes), *extras)


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def keras_mask(flags):
    return jnp.minimum(flags.astype(int), jnp.tri(T, dtype=int)).astype(bool)


def added_mask(flags):
    return attend(lambda s, m: s + jnp.where(m * jnp.tri(T) > 0, 0, LOWEST)), (*qkv(), flags)


def sink_column(scores, sinks):
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]


def sink_shifted_twice(scores, sinks):
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    joined = jnp.concatenate([scores, column], -1)
    return jax.nn.softmax(joined - jax.lax.stop_gradient(joined.max(-1, keepdims=True)))[..., :-1]


def sink_by_hand(scores, sinks):
    peak = jnp.maximum(scores.max(-1, keepdims=True), sinks[:, None, None])
    terms = jnp.exp(scores - peak)
    return terms / (terms.sum(-1, keepdims=True) + jnp.exp(sinks[:, None, None] - peak))


def sink_by_sigmoid(scores, sinks):
    gate = jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sinks[:, None])
    return jax.nn.softmax(scores) * gate[..., None]


def with_sinks(softmax, edit=causal, *extras):
    fn = lambda q, k, v, sinks, *rest: mix(softmax(edit(scores_of(q, k), *rest), sinks), v)
    return fn, (*qkv(), 2 + normal(3, N), *extras)


def bucketed(scores, table):
    return scores + table[jnp.minimum(jnp.abs(behind()) // 4, 7)].transpose(2, 0, 1)


def cap(scores):
    return 2 * jnp.tanh(scores / 2)


def narrow_values():
    q, k, v = qkv(size=16)
    return attend(causal), (q, k, v[..., :8])


def each_example():
    fn, args = where(lambda ids: same(ids) & (behind() >= 0), DOCUMENTS)
    return jax.vmap(lambda *xs: fn(*(x[None] for x in xs))), args


CASES = {
    "window": (lambda: where(lambda: (behind() >= 0) & (behind() < 9)), Takes.NOTHING),
    "sliced_window": (
        lambda: where(
            lambda: jax.lax.dynamic_slice((behind() >= 0) & (behind() < 9), (0, 0), (T, T))
        ),
        Takes.NOTHING,
    ),
    "by_product": (
        lambda: (attend(lambda s: s * (behind() >= 0) - 1e10 * (1.0 - (behind() >= 0))), qkv()),
        Takes.NOTHING,
    ),
    "narrow_values": (narrow_values, Takes.NOTHING),
    "sink_column": (lambda: with_sinks(sink_column), Takes.NOTHING),
    "sink_shifted_twice": (
        lambda: with_sinks(
            sink_shifted_twice,
            lambda s, m: jnp.where(m & (behind() >= 0), jnp.where(behind() <= 9, s, -1e9), -1e9),
            valid(T, 66),
        ),
        Takes.LENGTHS,
    ),
    "shifted_twice": (
        lambda: (attend(lambda s: (x := causal(s)) - x.max(-1, keepdims=True)), qkv()),
        Takes.NOTHING,
    ),
    "sink_by_hand": (lambda: with_sinks(sink_by_hand), Takes.NOTHING),
    "sink_by_sigmoid": (lambda: with_sinks(sink_by_sigmoid), Takes.NOTHING),
    "sink_and_empty_rows": (
        lambda: with_sinks(sink_column, lambda s, m: jnp.where(m, s, -jnp.inf), valid(30, 0)),
        Takes.LENGTHS,
    ),
    "sink_and_bias": (
        lambda: with_sinks(sink_column, lambda s: causal(s + 3 - behind() / 8)),
        Takes.BIAS,
    ),
    "padded": (lambda: where(lambda m: m & (behind() >= 0), valid(T, 30)), Takes.LENGTHS),
    "padded_window": (
        lambda: where(lambda m: m & (behind() >= 0) & (behind() < 9), valid(0, 30)),
        Takes.LENGTHS,
    ),
    "padded_by_minimum": (lambda: where(keras_mask, np.int32(valid(T, 30))), Takes.LENGTHS),
    "padded_by_addition": (lambda: added_mask(np.int32(valid(T, 30))), Takes.LENGTHS),
    "causal_array": (lambda: where(lambda m: m, valid(T, 30) & TRIANGLE), Takes.LENGTHS),
    "bidirectional_array": (
        lambda: where(lambda m: m, valid(9, 30) & valid(9, 30).swapaxes(2, 3)),
        Takes.LENGTHS,
    ),
    "cross_attention": (lambda: where(lambda m: m, valid(9, T), length=71, keys=T), Takes.LENGTHS),
    "packed": (
        lambda: where(lambda ids: same(ids) & (behind() >= 0), DOCUMENTS, heads=4, groups=2),
        Takes.DOCUMENTS,
    ),
    "packed_window_padded": (
        lambda: where(
            lambda ids: same(ids) & (ids[:, None, None] > 0) & (behind() >= 0) & (behind() < 25),
            PADDED_DOCUMENTS,
        ),
        Takes.DOCUMENTS,
    ),
    "packed_bidirectional": (lambda: where(same, DOCUMENTS[:, :65], length=65), Takes.DOCUMENTS),
    "packed_under_vmap": (each_example, Takes.DOCUMENTS),
    "interleaved_documents": (
        lambda: where(lambda ids: same(ids) & (behind() >= 0), DOCUMENTS % 2),
        Takes.BIAS,
    ),
    "too_many_documents": (lambda: where(same, np.tile(np.arange(T).clip(1), (B, 1))), Takes.BIAS),
    "hole": (
        lambda: where(lambda m: m & (behind() >= 0), valid(T, 30) & (np.arange(T) != 7)),
        Takes.BIAS,
    ),
    "left_padded_by_addition": (lambda: added_mask(np.int32(valid(T, 30, left=True))), Takes.BIAS),
    "prefix": (
        lambda: where(lambda n: (behind() >= 0) | (jnp.arange(T) < n), np.int32(40)),
        Takes.BIAS,
    ),
    "alibi": (
        lambda: (attend(lambda s: causal(s - jnp.array([[[0.5]], [[0.1]]]) * behind())), qkv()),
        Takes.BIAS,
    ),
    "bucketed": (lambda: (attend(bucketed), (*qkv(), normal(3, 8, N))), Takes.LEARNED_BIAS),
    "capped": (lambda: (attend(cap), qkv()), Takes.NOTHING),
    "capped_window": (
        lambda: where(lambda: (behind() >= 0) & (behind() < 9), edit=cap),
        Takes.NOTHING,
    ),
    "capped_and_absorbed": (
        lambda: (attend(lambda s, m: cap(s) - 1e9 * ~m), (*qkv(), valid(30, 0))),
        Takes.BIAS,
    ),
    "smooth_function": (
        lambda: (attend(lambda s: causal(s + jnp.tanh(s + 0.3))), qkv()),
        Takes.NOTHING,
    ),
}
