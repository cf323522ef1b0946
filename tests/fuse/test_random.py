"""Seeded random score functions and losses, against plain JAX, row by row."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.fuse.checks import assert_same_function
from tests.helpers import normal

HEADS, WORDS = 2, 260
# Each takes the scores, the positions of the queries and keys, and the other arrays.
MODIFIERS = [
    lambda s, i, j, a: 3 * jnp.tanh(s / 3),
    lambda s, i, j, a: s + 0.3 * jnp.arange(1, HEADS + 1)[:, None, None] * -jnp.abs(i - j),
    lambda s, i, j, a: s + a["table"][jnp.clip(j - i, -4, 4) + 4].transpose(2, 0, 1),
    lambda s, i, j, a: s * (1 + 0.1 * a["heads"][:, None, None]),
    lambda s, i, j, a: s + a["keys"],
    lambda s, i, j, a: jax.nn.softplus(s) + 0.5 * jax.nn.relu(s),
    lambda s, i, j, a: s * jnp.log(2.0 + i) / 3,
    lambda s, i, j, a: s + 0.1 * jnp.einsum("bhqk,hg->bgqk", s, jnp.outer(a["heads"], a["heads"])),
]
MASKS = [
    lambda i, j, document: j <= i,
    lambda i, j, document: (i - j < 20) & (j - i < 3),
    lambda i, j, document: document[:, None, i] == document[:, None, None, j],
    lambda i, j, document: (j <= i) | (j < document.max(-1)[:, None, None, None]),
    lambda i, j, document: (i // 16 == j // 16) | (j % 30 == 0),
]
HIDINGS = [
    lambda s, mask: jnp.where(mask, s, -jnp.inf),
    lambda s, mask: jnp.where(~mask, jnp.finfo(s.dtype).min, s),
    lambda s, mask: s + (1.0 - mask) * -1e9,
    lambda s, mask: s * mask - 1e4 * (1 - mask),
    lambda s, mask: jnp.where(mask, s, -3.0),
]


def with_a_sink(s, a):
    sink = jnp.broadcast_to(a["heads"][:, None, None], (*s.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([sink, s], -1))[..., 1:]


def plus_one(s, a):
    top = jnp.maximum(s.max(-1, keepdims=True), 0)
    terms = jnp.exp(s - top)
    return terms / (terms.sum(-1, keepdims=True) + jnp.exp(-top))


def dropped(s, a):
    is_kept = jax.random.bernoulli(jax.random.key(1), 0.8, s.shape)
    return jnp.where(is_kept, jax.nn.softmax(s) / 0.8, 0)


WEIGHTINGS = [
    lambda s, a: jax.nn.softmax(s),
    lambda s, a: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    lambda s, a: jnp.einsum("bhqk,h->bhqk", jax.nn.softmax(s), a["heads"]),
    lambda s, a: jax.nn.softmax(s) - 0.5 * jax.nn.softmax(2 * jnp.maximum(s, -1e9)),
    lambda s, a: jax.nn.softmax(s) ** 2,
    with_a_sink,
    plus_one,
    dropped,
]


def random_attention(seed):
    pick = random.Random(seed)
    length, width = pick.choice([64, 67, 75]), pick.choice([3, 8])
    modifiers = pick.sample(MODIFIERS, pick.randrange(3))
    masks, hide = pick.sample(MASKS, pick.randrange(3)), pick.choice(HIDINGS)
    weigh = WEIGHTINGS[seed % len(WEIGHTINGS)]

    def fn(q, k, v, arrays, document):
        j = jnp.arange(length)
        k, v = (jnp.repeat(x, HEADS // x.shape[2], 2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
        for modify in modifiers:
            scores = modify(scores, j[:, None], j, arrays)
        for mask in masks:
            scores = hide(scores, mask(j[:, None], j, document))
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(scores, arrays), v)

    groups = pick.choice([1, HEADS])
    q, k = normal(0, 2, length, HEADS, 4), normal(1, 2, length, groups, 4)
    arrays = {"table": normal(3, 9, HEADS), "heads": normal(4, HEADS), "keys": normal(5, length)}
    document = np.cumsum(np.random.default_rng(seed).random((2, length)) < 0.04, -1)
    wrap = pick.choice([lambda f: f, jax.jit, jax.checkpoint])
    return wrap(fn), (q, k, normal(2, 2, length, groups, width), arrays, document)


def label_of(z, y):
    return jnp.take_along_axis(z, y[..., None], -1)[..., 0]


HEAD_MODIFIERS = [
    lambda z, x, p: z + p["bias"],
    lambda z, x, p: z + x @ p["down"] @ p["up"],
    lambda z, x, p: 4 * jnp.tanh(z / 4),
    lambda z, x, p: jnp.where(jnp.arange(WORDS) < WORDS - 3, z, -1e9),
    lambda z, x, p: z / jnp.exp(0.1 * p["bias"][0]),
    lambda z, x, p: z - 0.5 * jnp.maximum(z, -9).mean(-1, keepdims=True),
]
# Each takes the logits, another head's logits and the labels.
TOKEN_LOSSES = [
    lambda z, other, y: optax.softmax_cross_entropy_with_integer_labels(z, y),
    lambda z, other, y: optax.softmax_cross_entropy(z, 0.9 * jax.nn.one_hot(y, WORDS) + 1e-15),
    lambda z, other, y: optax.softmax_cross_entropy(jnp.maximum(z, -9), jax.nn.softmax(other)),
    lambda z, other, y: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1),
    lambda z, other, y: (1 - label_of(jax.nn.softmax(z), y)) ** 2 * label_of(other, y),
    lambda z, other, y: jax.nn.logsumexp(z, -1) ** 2 + lax.top_k(z, 3)[0].sum(-1),
    lambda z, other, y: jax.nn.logsumexp(z, -1) * (1.0 + (z.argmax(-1) == other.argmax(-1))),
    lambda z, other, y: z.max(-1) - label_of(jax.nn.log_softmax(z), y),
]
TOTALS = [
    lambda each, y: each,
    lambda each, y: each.mean(),
    lambda each, y: jnp.sum(each * (y % 3)) / jnp.sum(y % 3),
    lambda each, y: (
        jax.nn.log_sigmoid(each.mean(-1) @ jnp.ones(each.shape[:-1]).ravel() / 9)
        if each.ndim > 1
        else each.max()
    ),
]


def random_loss(seed):
    pick = random.Random(seed)
    modifiers, total = pick.sample(HEAD_MODIFIERS, pick.randrange(3)), pick.choice(TOTALS)
    losses = [TOKEN_LOSSES[seed % len(TOKEN_LOSSES)], pick.choice(TOKEN_LOSSES)]
    is_shifted, is_flat = (pick.random() < 0.4 for _ in range(2))

    def fn(x, p, y):
        z, other = x @ p["w"], jnp.einsum("btd,vd->btv", x, p["tied"])
        for modify in modifiers:
            z = modify(z, x, p)
        if is_shifted:
            z, other, y = z[:, :-1], other[:, :-1], y[:, 1:]
        if is_flat:
            z, other, y = z.reshape(-1, WORDS), other.reshape(-1, WORDS), y.ravel()
        return total(sum(loss(z, other, y) for loss in losses), y)

    shapes = {
        "w": (6, WORDS),
        "tied": (WORDS, 6),
        "bias": (WORDS,),
        "down": (6, 2),
        "up": (2, WORDS),
    }
    params = {name: normal(i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}
    length = pick.choice([17, 20])
    labels = np.random.default_rng(seed).integers(0, WORDS - 3, (2, length), np.int32)
    return fn, (normal(9, 2, length, 6), params, labels)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("build", [random_attention, random_loss])
def test_a_random_function_is_the_same_when_fused(build, seed):
    assert_same_function(*build(seed))
