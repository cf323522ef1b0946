"""Attention and cross-entropy as people write them, and code that only looks like them.

Each case gives a function and its arguments, floats first.
"""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training import common_utils
from jax import lax

from tests.helpers import normal

B, T, N, H = 2, 66, 2, 8
WIDTH, WORDS = 12, 300
TRIANGLE = np.tri(T, dtype=bool)


def qkv(length=T, keys=None, heads=N, groups=None, size=H):
    shape = B, keys or length, groups or heads, size
    return normal(0, B, length, heads, size), normal(1, *shape), normal(2, *shape)


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attend(edit=lambda s: s, softmax=jax.nn.softmax):
    return lambda q, k, v, *rest: mix(softmax(edit(scores_of(q, k), *rest)), v)


def causal(scores, fill=-jnp.inf):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, fill)


def valid(*lengths, left=False):
    flags = np.arange(T) < np.array(lengths)[:, None]
    return (flags[:, ::-1] if left else flags)[:, None, None]


def by_hand(scores):
    terms = jnp.exp(scores - scores.max(-1)[..., None])
    return terms * (1 / terms.sum(-1, keepdims=True))


def heads_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = (q * 0.3) @ k.swapaxes(-1, -2) + (1 - jnp.tril(jnp.ones((T, T)))) * -1e9
    return jax.nn.softmax(scores) @ v


def keys_first(q, k, v):
    scores = jnp.where(TRIANGLE.T[:, None, :, None], jnp.einsum("bkhd,bqhd->kbqh", k, q), -1e30)
    return jnp.einsum("bkhd,kbqh->dqbh", v, jax.nn.softmax(scores / jnp.sqrt(H), 0))


def merged_heads(q, k, v, mask):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * N, T, H) for x in (q, k, v))
    scores = (q @ k.mT).reshape(B, N, T, T) / 3 + jnp.where(mask, 0.0, -1e4)
    return jax.nn.softmax(scores.reshape(B * N, T, T)) @ v


def regrouped(q, k, v):
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, T, 2, 2, H), k).reshape(B, T, 4, T)
    weights = jax.nn.softmax(jnp.where(TRIANGLE[:, None], scores / 3, -2e38))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(B, T, 2, 2, T), v)


def repeated(repeat):
    return lambda q, k, v: attend(causal)(q, repeat(k), repeat(v)), qkv(heads=4, groups=2)


def normalised_last(q, k, v):
    terms = jnp.exp(causal(scores_of(q, k)))
    return mix(terms, v) / terms.sum(-1).transpose(0, 2, 1)[..., None]


def one_head(q, k, v):
    return jax.nn.softmax(causal(q @ k.T / 3)) @ v


def passed_down(q, k, v):
    @jax.checkpoint
    def layer(x, mask):
        return x + attend(lambda s: jnp.where(mask, s, -1e9))(x, k, v)

    mask = jnp.arange(T)[:, None] >= jnp.arange(T)
    return lax.scan(lambda x, _: (jax.jit(layer)(x, mask), None), q, length=2)[0]


def weights_unused(q, k, v):
    @jax.jit
    def layer(q, k, v):
        weights = jax.nn.softmax(scores_of(q, k))
        return mix(weights, v), weights

    return layer(q, k, v)[0]


def linen_module():
    module, x = linen.MultiHeadDotProductAttention(N), normal(0, B, T, N * H)

    def fn(params, x, flags):
        masks = linen.make_attention_mask(flags, flags), linen.make_causal_mask(flags)
        return module.apply(params, x, mask=linen.combine_masks(*masks))

    return fn, (module.init(jax.random.key(0), x), x, valid(T, 40)[:, 0, 0])


def nnx_module():
    graph, state = nnx.split(nnx.MultiHeadAttention(N, N * H, decode=False, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), (state, normal(0, B, T, N * H))


def equinox_module():
    module = eqx.nn.MultiheadAttention(N, N * H, key=jax.random.key(0))
    arrays, rest = eqx.partition(module, eqx.is_array)
    fn = lambda p, x: jax.vmap(lambda x: eqx.combine(p, rest)(x, x, x, TRIANGLE))(x)
    return fn, (arrays, normal(0, B, T, N * H))


def haiku_module():
    layer = lambda x: hk.MultiHeadAttention(N, H, w_init=hk.initializers.VarianceScaling())(x, x, x)
    model, x = hk.without_apply_rng(hk.transform(layer)), normal(0, B, T, N * H)
    return model.apply, (model.init(jax.random.key(0), x), x)


def library_call(**options):
    return lambda *x: jax.nn.dot_product_attention(*x, **options), qkv(heads=4, groups=2)


def masked(edit, flags, softmax=jax.nn.softmax):
    return attend(edit, softmax), (*qkv(), flags)


def where_softmax(q, k, v, mask):
    return mix(jax.nn.softmax(scores_of(q, k), where=mask), v)


def linen_dropout(q, k, v, mask):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.3}
    return linen.dot_product_attention(q, k, v, mask=mask, **options)


def equinox_dropout(q, k, v):
    drop = functools.partial(eqx.nn.Dropout(0.3), key=jax.random.key(0))
    return jax.vmap(jax.vmap(lambda q, k, v: drop(jax.nn.softmax(q @ k.T / 4)) @ v, 1))(q, k, v)


DROPOUT = "the weights are changed after the softmax, as by dropout"
OR_MASK, OR_BIAS = (f"lengths if the mask allows, or else {x}" for x in ("a mask array", "a bias"))
# Each has how `explain` must end its description.
ATTENTIONS = {
    "dropout": (lambda: (attend(causal, dropped), qkv()), DROPOUT),
    "linen_dropout": (
        lambda: (linen_dropout, (*qkv(), valid(30, 0))),
        DROPOUT,
    ),
    "equinox_dropout": (lambda: (equinox_dropout, qkv()), DROPOUT),
    "dropout_with_a_bias": (
        lambda: (attend(lambda s, b: causal(s, -1e4) + b, dropped), (*qkv(), normal(3, N, T, T))),
        DROPOUT,
    ),
    "gain": (lambda: (attend(softmax=lambda s: jax.nn.softmax(s) / 3), qkv()), "no mask"),
    "plain": (lambda: (attend(), qkv()), "no mask"),
    "odd_lengths": (lambda: (attend(), qkv(65, 67)), "no mask"),
    "length_64": (lambda: (attend(causal), qkv(64)), "causal"),
    "fewer_queries": (lambda: (attend(causal), qkv(64, 70)), "causal"),
    "more_queries": (lambda: (attend(causal), qkv(71, 65)), "a mask array"),
    "heads_first": (lambda: (heads_first, qkv()), "causal"),
    "keys_first": (lambda: (keys_first, qkv()), "causal"),
    "by_hand": (lambda: (attend(causal, by_hand), qkv()), "causal"),
    "logarithms": (
        lambda: (attend(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))), qkv()),
        "no mask",
    ),
    "logsumexp": (
        lambda: (
            attend(softmax=lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))),
            qkv(),
        ),
        "no mask",
    ),
    "normalised_last": (lambda: (normalised_last, qkv()), "causal"),
    "buffer": (
        lambda: (
            attend(
                lambda s: jnp.where(jnp.tril(jnp.ones((1, 1, 99, 99)))[..., :T, :T] == 0, -1e4, s)
            ),
            qkv(),
        ),
        "causal",
    ),
    "one_step_ahead": (
        lambda: (attend(lambda s: jnp.where(jnp.tri(T, k=1, dtype=bool), s, -jnp.inf)), qkv()),
        "a mask array",
    ),
    "merged_heads": (lambda: (merged_heads, (*qkv(), valid(30, 0))), OR_BIAS),
    "regrouped": (lambda: (regrouped, qkv(heads=4, groups=2)), "causal, grouped keys"),
    "repeated": (lambda: repeated(lambda x: jnp.repeat(x, 2, 2)), "causal, grouped keys"),
    "library_causal": (lambda: library_call(is_causal=True), "causal, grouped keys"),
    "library_window": (
        lambda: library_call(local_window_size=(5, 0)),
        "causal, a window of 6, grouped keys",
    ),
    "vmapped": (lambda: (jax.vmap(jax.vmap(one_head, 1)), qkv()), "causal"),
    "shared_keys": (
        lambda: (
            jax.vmap(one_head, (0, None, None)),
            (normal(0, 3, T, H), normal(1, T, H), normal(2, T, H)),
        ),
        "causal",
    ),
    "passed_down": (lambda: (passed_down, qkv()), "causal"),
    "weights_unused": (lambda: (weights_unused, qkv()), "no mask"),
    "learned_temperature": (
        lambda: (attend(lambda s, t: causal(s * t)), (*qkv(), normal(3, N, 1, 1))),
        "causal",
    ),
    "learned_bias": (
        lambda: (attend(lambda s, b: s + b), (*qkv(65), normal(3, N, 65, 65))),
        "a bias",
    ),
    "large_bias": (
        lambda: (attend(lambda s: causal(s + 3.7 * jnp.arange(T))), qkv()),
        f"causal, {OR_BIAS}",
    ),
    "empty_rows": (
        lambda: masked(lambda s, m: jnp.where(m, s, -1e9), valid(30, 0)),
        OR_MASK,
    ),
    "empty_rows_zeroed": (lambda: (where_softmax, (*qkv(), valid(30, 0))), OR_MASK),
    "left_padding": (
        lambda: masked(lambda s, m: jnp.where(m & TRIANGLE, s, -1e9), valid(T, 30, left=True)),
        f"causal, {OR_MASK}",
    ),
    "absorbed_rows": (lambda: masked(lambda s, m: s + (1.0 - m) * -1e9, valid(30, 0)), OR_BIAS),
    "absorbed_and_filled": (
        lambda: masked(lambda s, m: causal(s, -1e9) + (1.0 - m) * -1e9, valid(T, 9, left=True)),
        f"the causal flag and {OR_BIAS}",
    ),
    "two_fills": (
        lambda: masked(lambda s, m: causal(jnp.where(m, s, -1e9)), valid(T, 9, left=True)),
        f"causal, {OR_BIAS}",
    ),
    "odd_heads": (
        lambda: (attend(), qkv(size=9)),
        "no mask",
    ),
    "linen": (linen_module, f"causal, {OR_MASK}"),
    "nnx": (nnx_module, "no mask"),
    "equinox": (equinox_module, "causal"),
    "haiku": (haiku_module, "no mask"),
}


def head(loss, logits=lambda x, w: x @ w, lowest=0):
    labels = np.random.default_rng(2).integers(lowest, WORDS, (2, 9), np.int32)
    args = normal(0, 2, 9, WIDTH), normal(1, WIDTH, WORDS) / 2, labels
    return lambda x, w, y: loss(logits(x, w), y), args


each_token = optax.softmax_cross_entropy_with_integer_labels


def gathered(z, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(z), y[..., None], -1)


def flattened(z, y):
    z, y = z.reshape(-1, WORDS), y.ravel()
    peak = z.max(-1)
    return peak + jnp.log(jnp.exp(z - peak[:, None]).sum(-1)) - z[jnp.arange(len(y)), y]


def per_token(x, w, y):
    one = lambda x, y: -jax.nn.log_softmax(w.T @ x + w[0])[y]
    return jax.vmap(jax.vmap(one))(x, y)


def with_accuracy(z, y):
    best = jnp.argmax(z[:, :-1], -1)
    return each_token(z[:, :-1] / 0.7, y[:, 1:]) + 10.0 * (best % 2)


LOSSES = {
    "gathered": lambda: head(gathered),
    "negative_labels": lambda: head(gathered, lowest=-WORDS),
    "one_hot": lambda: head(lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, WORDS))),
    "one_hot_ignoring": lambda: head(
        lambda z, y: jnp.sum(
            -jax.nn.one_hot(y, WORDS) * (y % 3)[..., None] * jax.nn.log_softmax(z)
        ),
        lowest=-100,
    ),
    "chosen_by_where": lambda: head(
        lambda z, y: (
            jax.nn.logsumexp(z, -1) - jnp.where(y[..., None] == jnp.arange(WORDS), z, 0).sum(-1)
        )
    ),
    "flax_one_hot": lambda: head(
        lambda z, y: (
            -jnp.sum(lax.stop_gradient(common_utils.onehot(y, WORDS)) * jax.nn.log_softmax(z))
        )
    ),
    "whole_iota": lambda: head(
        lambda z, y: jnp.sum(
            jax.nn.log_softmax(z) * (lax.broadcasted_iota(int, z.shape, 2) == y[..., None])
        )
    ),
    "detached_peak": lambda: head(lambda z, y: each_token(z, y) * lax.stop_gradient(z).max(-1)),
    "flattened": lambda: head(flattened),
    "per_token": lambda: (per_token, head(gathered)[1]),
    "probabilities": lambda: head(
        lambda z, y: jnp.log(jnp.take_along_axis(jax.nn.softmax(z), y[..., None], -1))
    ),
    "classes_first": lambda: head(lambda z, y: each_token(z.transpose(2, 0, 1), y, axis=0)),
    "z_loss": lambda: head(lambda z, y: each_token(z, y) + 0.1 * jax.nn.logsumexp(z, -1) ** 2),
    "largest_logit": lambda: head(
        lambda z, y: each_token(z, y) + z.max(-1),
        lambda x, w: x @ w + 20.0 * (jnp.arange(WORDS) == 7),
    ),
    "shifted_with_accuracy": lambda: head(with_accuracy),
    "large_bias": lambda: head(each_token, lambda x, w: (x @ w + w[0] - 100) / 0.7),
    "learned_temperature": lambda: head(each_token, lambda x, w: (x @ w + w[0]) * x[0, 0, 2]),
}


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.5, scores.shape) * 2


def misaligned(scores):
    terms = jnp.exp(scores)
    return terms / terms.sum(-1)[..., None, :]


def scaled_after_the_peak(scores):
    peak = scores.max(-1, keepdims=True)
    total = jnp.exp((scores - peak) / 2).sum(-1, keepdims=True)
    return jnp.exp(scores / 2 - (jnp.log(total) + peak))


def weights_returned(q, k, v):
    weights = jax.nn.softmax(scores_of(q, k))
    return mix(weights, v), weights


@jax.custom_jvp
def sharp_softmax(scores):
    return jax.nn.softmax(scores)


sharp_softmax.defjvp(lambda primals, tangents: (sharp_softmax(*primals), tangents[0]))


def smoothed(z, y):
    return optax.softmax_cross_entropy(z, optax.smooth_labels(jax.nn.one_hot(y, WORDS), 0.3))


# No kernel computes these, so they run in tiles. Each has a part of what `explain` must say.
UNUSUAL = {
    "over_queries": (
        lambda: (attend(softmax=lambda s: jax.nn.softmax(s, -2)), qkv()),
        "in whole rows",
    ),
    "scaled_after_the_peak": (
        lambda: (attend(softmax=scaled_after_the_peak), qkv()),
        "in whole rows",
    ),
    "weak_mask": (lambda: (attend(lambda s: causal(s, -2.0)), qkv()), "large negative number"),
    "undone_mask": (
        lambda: masked(lambda s, m: causal(s, -1e4) + (1.0 - m) * -1e4, valid(T, 9, left=True)),
        "the bias might undo",
    ),
    "negated": (
        lambda: (attend(lambda s: -0.01 * causal(s, -1e3)), qkv()),
        "large negative number",
    ),
    "wavy": (lambda: (attend(jnp.sin), qkv()), "not in cuDNN"),
    "detached": (lambda: (attend(lambda s: s + lax.stop_gradient(s)), qkv()), "not in cuDNN"),
    "reweighted": (
        lambda: (attend(softmax=lambda s: jax.nn.softmax(s) * normal(3, T)), qkv()),
        "changed after the softmax",
    ),
    "own_derivative": (lambda: (attend(softmax=sharp_softmax), qkv()), "in whole rows"),
    "smoothed": (lambda: head(smoothed), "300 classes"),
    "capped_logits": (lambda: head(lambda z, y: each_token(3 * jnp.tanh(z / 3), y)), "300 classes"),
    "two_temperatures": (
        lambda: head(lambda z, y: each_token(z, y) + jax.nn.logsumexp(z / 2, -1)),
        "300 classes",
    ),
    "own_labels": (lambda: head(lambda z, y: each_token(z, (z.max(-1) > -1) * y)), "300 classes"),
}

# Each has a part of the reason that `explain` must give.
LEFT_WHOLE = {
    "weights_returned": (lambda: (weights_returned, qkv()), "scores are returned"),
    "short": (lambda: (attend(), qkv(20)), "fewer than 64 queries"),
    "other_rows": (
        lambda: head(lambda z, y: jax.nn.log_softmax(z[0])[8 - jnp.arange(9), y[0]]),
        "mixed along their rows by gather",
    ),
    "few_classes": (
        lambda: head(lambda z, y: each_token(z, y % 9), lambda x, w: x @ w[:, :9]),
        "fewer than 256 classes",
    ),
}
