"""Random networks, masks and readers. `python -m tests.unpad.networks 0 300` checks many seeds."""

import random

import tests.conftest  # noqa: F401  # isort: skip  # It sets XLA's flags before JAX starts.

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxform as jf
from tests.fuse.programs import with_backward
from tests.helpers import check_seeds, normal

BATCH, LENGTH, WIDTH, HEADS, WORDS = 4, 24, 8, 2, 11
LOWEST = float(jnp.finfo(jnp.float32).min)
xent = optax.softmax_cross_entropy_with_integer_labels


def parameters():
    layer = lambda i: {name: normal(9 * i + k, WIDTH, WIDTH) / 3 for k, name in enumerate("qkvo")}
    return {
        "layers": [layer(0), layer(1)],
        "embed": normal(30, WORDS, WIDTH),
        "head": normal(31, WIDTH, WORDS) / 3,
        "scale": jnp.zeros(WIDTH).at[::2].set(1.0),
        "bias": normal(32, HEADS, LENGTH, LENGTH),
        "mixer": jnp.triu(normal(33, LENGTH, LENGTH)) / 5,
    }


def batch(seed, padding="end"):
    rng, i = np.random.default_rng(seed), np.arange(LENGTH)
    lengths = rng.integers(0, LENGTH * 2 // 3, (BATCH, 1))
    is_real = {
        "end": i < lengths,
        "start": i >= LENGTH - lengths,
        "anywhere": rng.random((BATCH, LENGTH)) < 0.3,
    }[padding]
    is_label = is_real & (rng.random((BATCH, LENGTH)) < 0.6)
    tokens = rng.integers(0, WORDS, (BATCH, LENGTH), np.int32)
    return {
        "tokens": tokens,
        "is_real": is_real,
        "is_label": is_label,
        "weight": np.float32(is_label),
    }


def norm(x):
    """With no epsilon, a row of zeros would make NaN."""
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def with_a_sink(scores):
    joined = jnp.concatenate([scores, jnp.full((*scores.shape[:-1], 1), 0.5)], -1)
    return jax.nn.softmax(joined - joined.max(-1, keepdims=True))[..., :-1]


def attend(p, layer, x, sees, hide=lambda s, m, p: jnp.where(m, s, LOWEST), weigh=jax.nn.softmax):
    q, k, v = ((x @ layer[name]).reshape(BATCH, LENGTH, HEADS, -1) for name in "qkv")
    q = q * jnp.cos(jnp.arange(LENGTH))[:, None, None]
    weights = weigh(hide(jnp.einsum("bqhd,bkhd->bhqk", q, k), sees, p))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ layer["o"]


DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
SEES = [
    lambda b: jnp.tri(LENGTH, dtype=bool),
    lambda b: b["is_real"][:, None, None],
    lambda b: (DISTANCE >= 0) & b["is_real"][:, None, None],
    lambda b: (DISTANCE >= 0) & (DISTANCE < 3),
    lambda b: b["is_real"][:, None, :, None] & b["is_real"][:, None, None],
    lambda b: (DISTANCE > 0) & b["is_label"][:, None, None],
]
HIDINGS = [
    lambda s, m, p: jnp.where(m, s, LOWEST),
    lambda s, m, p: s + (1.0 - m) * -1e9,
    lambda s, m, p: jnp.where(m, 3 * jnp.tanh(s) + p["bias"], -1e9),
    lambda s, m, p: jnp.where(m, s, -2.0),
    lambda s, m, p: 3 * jnp.tanh(jnp.where(m, s, -1e9)),
    lambda s, m, p: jnp.where(s > 0.3, -1e9, jnp.where(m, s, -1e9)),
    lambda s, m, p: jnp.where(m, s, -1e9) * 1e-9,
]


def dropout(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x / 0.8, 0)


def recur(x):
    step = lambda h, row: (jnp.tanh(h + row),) * 2
    return lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)


# Each takes the activations, one layer's weights, all the parameters and the batch.
ROW_WISE = [
    lambda x, w, p, b: jax.nn.relu(x @ w["q"]) @ w["k"],
    lambda x, w, p, b: dropout(jax.nn.gelu(x @ w["v"])),
    lambda x, w, p, b: (jax.nn.softplus(x.reshape(-1, WIDTH) @ w["o"]) @ w["q"]).reshape(x.shape),
    lambda x, w, p, b: jnp.einsum("de,btd->teb", w["k"], x * p["scale"]).transpose(2, 0, 1),
    lambda x, w, p, b: jax.vmap(jax.vmap(lambda row: w["q"] @ row))(x),
    lambda x, w, p, b: jnp.concatenate(jnp.split(x @ w["k"], 2, -1)[::-1], -1),
    lambda x, w, p, b: jnp.where(b["is_real"][..., None], x @ w["v"], 1.0),
    lambda x, w, p, b: (x @ w["v"]) * b["is_label"][..., None] + b["tokens"][:, :1, None] / 9,
]
MIXING = [
    lambda x, w, p, b: jnp.pad(x @ w["q"], ((0, 0), (1, 0), (0, 0)))[:, :-1],
    lambda x, w, p, b: jnp.roll(x @ w["q"], -2, 1),
    lambda x, w, p, b: jnp.cumsum(x @ w["k"], 1) / 9,
    lambda x, w, p, b: (x @ w["k"]).mean((0, 1)) + 0 * x,
    lambda x, w, p, b: jnp.einsum("bsd,st->btd", x @ w["k"], p["mixer"]),
    lambda x, w, p, b: recur(x @ w["o"]),
    lambda x, w, p, b: with_backward(lambda y, g: g + 0.01 * y)(x @ w["o"]),
    lambda x, w, p, b: lax.cond(b["tokens"][0, 0] > 4, jnp.sin, jnp.cos, x @ w["v"]),
    lambda x, w, p, b: jnp.take_along_axis(x @ w["v"], 2 * b["tokens"][..., None], 1),
]


def last_token(x, b):
    return x[jnp.arange(BATCH), jnp.maximum(b["is_real"].sum(1) - 1, 0)]


def accuracy(logits, b):
    return ((logits.argmax(-1) == b["tokens"]) & b["is_label"]).sum() * 1.0


# Each takes the last activations, the head and the batch.
READERS = [
    lambda x, w, b: (xent(x @ w, b["tokens"]) * b["is_label"]).sum(),
    lambda x, w, b: (xent(x @ w, b["tokens"]) * b["weight"]).sum() / (1 + b["weight"].sum()),
    lambda x, w, b: xent((x @ w)[:, :-1], b["tokens"][:, 1:]).sum(where=b["is_label"][:, 1:]),
    lambda x, w, b: jnp.where(b["is_real"], xent(x @ w, b["tokens"]), 2.0),
    lambda x, w, b: jnp.where(
        ~b["is_label"].ravel(), 0, xent((x @ w).reshape(-1, WORDS), b["tokens"].ravel())
    ),
    lambda x, w, b: (
        -(jax.nn.log_softmax(x @ w) * jax.nn.one_hot(b["tokens"], WORDS)).sum(-1) * b["is_real"]
    ),
    lambda x, w, b: last_token(x, b) @ w,
    lambda x, w, b: (x @ w)[:, 2],
    lambda x, w, b: jnp.einsum("btd,bt->bd", x @ w, b["weight"]),
    lambda x, w, b: accuracy(x @ w, b),
    lambda x, w, b: jnp.square(x @ w).mean(),
]
WRAPPERS = [lambda f: f, jax.jit, jax.checkpoint]


def random_network(seed):
    """A function of the parameters and a batch, and the kind of padding to give it."""
    pick = random.Random(seed)
    sees, hide, wrap = (
        pick.choice(SEES),
        pick.choice(HIDINGS[:3] * 2 + HIDINGS),
        pick.choice(WRAPPERS),
    )
    steps = [pick.choice(ROW_WISE), pick.choice(ROW_WISE * 3 + MIXING)]
    readers = pick.sample(READERS, pick.choice([1, 1, 2]))
    has_attention, is_scanned = pick.random() < 0.7, pick.random() < 0.4
    padding = pick.choice(["end", "end", "start", "anywhere"])
    weigh = pick.choice([jax.nn.softmax] * 3 + [with_a_sink])

    def fn(p, b):
        mask = sees(b)

        @wrap
        def block(x, layer):
            if has_attention:
                x = x + attend(p, layer, norm(x), mask, hide, weigh)
            for step in steps:
                x = x + step(norm(x), layer, p, b)
            return x, None

        x = p["embed"][b["tokens"]]
        if is_scanned:
            x, _ = lax.scan(block, x, jax.tree.map(lambda *xs: jnp.stack(xs), *p["layers"]))
        for layer in () if is_scanned else p["layers"]:
            x, _ = block(x, layer)
        return [read(norm(x), p["head"], b) for read in readers]

    return fn, padding


def results_and_gradients(fn, params, data):
    results, backward = jax.vjp(lambda params: fn(params, data), params)
    return results, backward(
        jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape), results)
    )


def assert_same(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * np.abs(theirs).max() + 1e-5)


def check(seed):
    """Compare the unpadded network with the plain one, and say whether any row was skipped."""
    (fn, padding), params = random_network(seed), parameters()
    data = batch(seed, padding)
    unpadded = jf.unpad(fn, jf.live_rows(fn, params, data))
    if unpadded is fn:
        return False
    run = jax.jit(results_and_gradients, static_argnums=0)
    assert_same(run(unpadded, params, data), run(fn, params, data))
    # Another batch either fits, or gives NaN.
    other = batch(seed + 1, padding)
    got = run(unpadded, params, other)
    if not all(np.isnan(x).all() for x in got[0]):
        assert_same(got, run(fn, params, other))
    return True


if __name__ == "__main__":
    check_seeds(check, "unpadded")
