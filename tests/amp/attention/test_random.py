"""Seeded random variants of attention and of the loss, against float32."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.amp.attention import spellings
from tests.amp.attention.checks import assert_like_float32, fusions
from tests.helpers import normal

SEEDS = range(12)


def random_attention(seed):
    pick = random.Random(seed)
    sizes = {"b": pick.choice([1, 2]), "n": pick.choice([1, 2]), "g": pick.choice([1, 1, 2])}
    sizes |= {"t": pick.choice([64, 65, 70]), "h": pick.choice([8, 12])}
    sizes["s"] = pick.choice([sizes["t"], sizes["t"], 67])
    q, k, v, s, out = (
        "".join(pick.sample(axes, len(axes)))
        for axes in ("btngh", "bsnh", "bsnh", "bngts", "btngh")
    )

    def laid_out(array):
        """From the axes `bngts`."""
        return array.transpose(["bngts".index(axis) for axis in s])

    def shape(axes):
        return [sizes[axis] if axis in axes else 1 for axis in "bngts"]

    rng = np.random.default_rng(seed)
    flags = rng.random(shape(pick.choice(["bs", "bts", "ns"]))) < 0.7
    fill = pick.choice([-jnp.inf, -1e9, jnp.finfo(jnp.float32).min])
    if fill == -jnp.inf:
        flags[..., 0] = True
    else:
        flags[0] &= pick.random() < 0.5
    triangle = np.tri(sizes["t"], sizes["s"], dtype=bool).reshape(shape("ts"))
    edits = [
        lambda x, bias, flags: jnp.where(laid_out(triangle), x, fill),
        lambda x, bias, flags: jnp.where(~laid_out(flags), fill, x),
        lambda x, bias, flags: x + jnp.where(laid_out(flags), 0.0, -1e9),
        lambda x, bias, flags: laid_out(bias) + x,
    ]
    edits = pick.sample(edits, pick.randrange(4))
    edits.insert(pick.randrange(len(edits) + 1), lambda x, bias, flags: x * 0.4)

    kept = rng.random(shape(pick.choice(["bngts", "ts"]))) < 0.8

    def fn(queries, keys, values, bias, flags):
        scores = jnp.einsum(f"{q},{k}->{s}", queries, keys)
        for edit in edits:
            scores = edit(scores, bias, flags)
        weights = jax.nn.softmax(scores, s.index("s"))
        weights = jnp.where(laid_out(kept), weights / 0.8, 0) if seed % 3 == 2 else weights
        return jnp.einsum(f"{s},{v}->{out}", weights, values)

    arrays = [normal(i, *map(sizes.get, axes)) for i, axes in enumerate((q, k, v))]
    bias = normal(3, *shape(pick.choice(["nts", "bs", "gts"])))
    return pick.choice([fn, jax.jit(fn), jax.checkpoint(fn)]), (*arrays, bias, flags)


def random_loss(seed):
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    words, width, tokens = pick.choice([256, 257, 384]), pick.choice([10, 8, 16]), (2, 7)
    is_tied, has_bias, is_shifted, is_flat = (pick.random() < 0.5 for _ in range(4))
    temperature, z_weight = pick.choice([1, 0.5, 2]), pick.choice([0, 0.01])
    one_hot = lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, words)).sum(-1)
    loss = pick.choice([spellings.each_token, one_hot, lambda *a: spellings.gathered(*a)[..., 0]])

    def fn(x, w, bias, y):
        z = jnp.einsum("btd,vd->btv", x + w[y], w) if is_tied else x @ w
        z = (z + bias if has_bias else z) / temperature
        z, y = (z[:, :-1], y[:, 1:]) if is_shifted else (z, y)
        z, y = (z.reshape(-1, words), y.ravel()) if is_flat else (z, y)
        each = loss(z, y) + z_weight * jax.nn.logsumexp(z, -1) ** 2
        return jnp.sum(each * (y % 3)) / jnp.sum(y % 3)

    w = normal(1, *(words, width)[:: 1 if is_tied else -1]) / 3
    labels = rng.integers(0, words, tokens, np.int32)
    return fn, (normal(0, *tokens, width), w, normal(2, words), labels)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", [random_attention, random_loss])
def test_a_random_variant_is_fused_and_right(build, seed, small_blocks):
    fn, args = build(seed)
    dtype, tolerance = [(jnp.bfloat16, 0.02), (jnp.float16, 0.003)][seed % 2]
    assert [f.fused for f in fusions(fn, args)] == [True]
    assert_like_float32(fn, args, tolerance, dtype=dtype)
