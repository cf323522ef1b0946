"""Losses that mix their examples in random ways are exact in microbatches, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import mesh, normal
from tests.train.oracle import check

# Each maps an array `h` of shape (examples, 4) to another, given the batch and a key.
APART = {
    "softmax": lambda h, b, key: jax.nn.softmax(h),
    "relu": lambda h, b, key: jax.nn.relu(h) + 0.1 * h,
    "dropout": lambda h, b, key: h * jax.random.bernoulli(key, 0.8, h.shape),
    "position": lambda h, b, key: h + jnp.arange(len(h))[:, None] / len(h),
    "constant": lambda h, b, key: h * np.linspace(1, 2, h.size, dtype=np.float32).reshape(h.shape),
    "flattened": lambda h, b, key: jnp.sin(h.T.ravel() + jnp.arange(h.size)).reshape(4, -1).T,
    "doubled": lambda h, b, key: jnp.subtract(*jnp.split(jnp.cos(jnp.concatenate([h, 2 * h])), 2)),
    "sorted": lambda h, b, key: jnp.sort(h).cumsum(1),
    "labelled": lambda h, b, key: h.at[jnp.arange(len(h)), b["y"]].set(0.5),
    "recurrent": lambda h, b, key: (
        lax.scan(lambda c, x: (jnp.tanh(c + x),) * 2, jnp.zeros(len(h)), h.T)[1].T
    ),
    "counted": lambda h, b, key: h * b["mask"][:, None] * len(h) / (b["mask"].sum() + 2),
    "branch": lambda h, b, key: lax.cond(b["x"].sum() > 0, jnp.sin, jnp.ones_like, h) + h,
    "iterated": lambda h, b, key: (
        h
        * lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.cos(c[1])), (0, lax.stop_gradient(h))
        )[1]
    ),
    "factorised": lambda h, b, key: jnp.linalg.cholesky(jnp.eye(4) + h[:, None] * h[..., None])[
        :, -1
    ],
}
TOGETHER = {
    "centred": lambda h, b, key: h - h.mean(0),
    "by_the_largest": lambda h, b, key: h / (1 + jnp.abs(h).max()),
    "by_the_smallest": lambda h, b, key: h - h.min(0),
    "product": lambda h, b, key: h * jnp.prod(1 + jnp.tanh(h) / 8, 0),
    "softmax_across": lambda h, b, key: jax.nn.softmax(h, 0),
    "rolled": lambda h, b, key: h + jnp.roll(h, 1, 0),
    "reversed": lambda h, b, key: h[::-1] * h,
    "running": lambda h, b, key: h.cumsum(0) / 4,
    "ranked": lambda h, b, key: jnp.sort(h, 0),
    "shuffled": lambda h, b, key: h - jax.random.permutation(key, h) / 2,
    "first": lambda h, b, key: h * h[0],
    "scrambled": lambda h, b, key: h.reshape(4, -1).T,
    "similar": lambda h, b, key: jax.nn.softmax(h @ h.T) @ h,
    "gram": lambda h, b, key: h @ (h.T @ h) / h.size,
    "by_class": lambda h, b, key: h - jax.ops.segment_sum(h, b["y"], 4)[b["y"]] / 4,
    "best_of_class": lambda h, b, key: jax.ops.segment_max(h, b["y"], 4)[b["y"]] + h,
    "carried": lambda h, b, key: lax.scan(lambda c, x: (jnp.tanh(c + x),) * 2, jnp.zeros(4), h)[1],
    "decided": lambda h, b, key: lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h),
    "smoothed": lambda h, b, key: lax.reduce_window(h, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
}
AROUND = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda h, *rest: lax.scan(lambda h, _: (jnp.tanh(f(h, *rest)), None), h, length=2)[0],
    lambda f: lambda h, b, key: lax.cond(b["y"][0] < 3, f, lambda h, *_: -h, h, b, key),
]
ENDS = [
    jnp.mean,
    jnp.std,
    lambda h: jnp.log1p((h**2).sum()),
    lambda h: h[1:].mean(0) @ h[:-1].mean(0),
    lambda h: jax.nn.logsumexp(h[:, 0]) + h[2, 1],
]


@pytest.mark.parametrize("seed", [*range(14), 77])
def test_a_random_loss(seed):
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    kinds = APART | TOGETHER
    inputs, middle, last = (
        [pick([*names]) for _ in range(2)] for names in (kinds, pick([APART, APART, kinds]), kinds)
    )
    layers = [pick(AROUND)(kinds[name]) for name in (*inputs, *middle, *last)]
    end, size = pick(ENDS), pick([4, 7, 12])

    def loss(p, b, key):
        h = b["x"]
        for i, layer in enumerate(layers):
            h = layer(
                jnp.tanh(h @ p[i // 2 - 1]) if i in (2, 4) else h, b, jax.random.fold_in(key, i)
            )
        return end(h), (h, h.max(0))

    batch = {
        "x": normal(seed, size, 4),
        "y": rng.integers(0, 4, size),
        "mask": rng.random(size) < 0.7,
    }
    options = pick([{}, {"mesh": mesh(2)}, {"mesh": mesh(2), "sharding": "fsdp"}])
    try:
        check(
            loss,
            [normal(1, 4, 4), normal(2, 4, 4)],
            batch,
            2e-4,
            microbatches=pick([2, 3]),
            **options,
        )
    except jf.UnsupportedError as refusal:
        assert "independent=True" in str(refusal)
        assert TOGETHER.keys() & middle, (inputs, middle, last)
