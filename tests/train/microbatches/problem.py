"""A small network, its batch, and the losses that several tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.helpers import normal

xent = optax.softmax_cross_entropy_with_integer_labels
PARAMS = {"w": normal(0, 3, 16) / 2, "v": normal(1, 16, 5) / 4, "t": np.float32(0.5)}


def batch_of(size):
    return {
        "x": normal(2, size, 6, 3) + np.linspace(-1, 1, size, dtype=np.float32)[:, None, None],
        "y": np.random.default_rng(3).integers(0, 5, (size, 6), np.int32),
        "mask": np.arange(6) < np.resize([6, 1, 2, 5, 0, 0, 3, 0], size)[:, None],
        "reward": np.sort(normal(4, size)),
    }


BATCH = batch_of(16)


def network(p, x):
    return jnp.tanh(x @ p["w"]) @ p["v"]


def of_tokens(reduce):
    return lambda p, b, key: (reduce(xent(network(p, b["x"]), b["y"]), b["mask"]), None)


def of_logits(reduce):
    return lambda p, b, key: (reduce(network(p, b["x"]), b), None)


def masked(each, mask):
    return jnp.sum(each * mask) / mask.sum()


def with_dropout(p, b, key):
    keys = jax.random.split(key, len(b["x"]))
    x = b["x"] + jax.vmap(lambda key: jax.random.normal(key, (6, 3)))(keys)
    return (network(p, x * jax.random.bernoulli(key, 0.5, x.shape)) ** 2).mean(), None


def with_metrics(p, b, key):
    z = network(p, b["x"])
    loss, right = masked(xent(z, b["y"]), b["mask"]), z.argmax(-1) == b["y"]
    aux = {"top": z.max(), "right": right.sum(), "any": right.any(), "perplexity": jnp.exp(loss)}
    aux |= {
        "logits": z.T,
        "classes": jnp.bincount(z.argmax(-1).ravel(), length=5),
        "rank": z[:, 0, 0].argsort(),
    }
    return loss + 0.1 * jnp.sum(p["w"] ** 2), aux


def contrastive(p, b, key):
    left, right = (network(p, x).mean(1) for x in (b["x"], b["x"] ** 2))
    scores, labels = left @ right.T / p["t"], jnp.arange(len(left))
    return (xent(scores, labels) + xent(scores.T, labels)).mean(), None


def batch_norm(p, b, key):
    h = b["x"] @ p["w"]
    h = h - h.mean(0)  # This mixes the examples.
    return xent(h * lax.rsqrt(h.var(0) + 1e-5) @ p["v"], b["y"]).mean(), None
