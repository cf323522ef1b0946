"""Real networks run in microbatches, in one pass, with the whole batch's dropout."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxform as jf
from tests.helpers import assert_close, mesh, normal
from tests.train.oracle import KEY, check, expected, step_of, work

xent = optax.softmax_cross_entropy_with_integer_labels
TOKENS = {"x": np.random.default_rng(0).integers(0, 11, (10, 7), np.int32), "y": np.arange(10) % 3}
IMAGES = {"x": normal(1, 10, 6, 6, 2), "y": np.arange(10) % 3}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(
            2, dropout_rate=0.2, broadcast_dropout=False, deterministic=False
        )
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dropout(0.2, deterministic=False)(nn.Dense(8)(nn.gelu(x))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        rngs = {"params": True, "dropout": True}
        layers = nn.scan(
            nn.remat(Block), {"params": 0}, split_rngs=rngs, in_axes=nn.broadcast, length=2
        )
        x, _ = layers()(nn.Embed(11, 8)(tokens), nn.make_causal_mask(tokens))
        return nn.Dense(3)(x[:, -1])


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x))), (2, 2), (2, 2))
        x = nn.ConvTranspose(4, (2, 2), (2, 2))(nn.Conv(4, (3, 3), feature_group_count=4)(x))
        return nn.Dense(3)(nn.softplus(nn.avg_pool(x, (3, 3), (3, 3))).reshape(len(x), -1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        layer = nn.Bidirectional(nn.RNN(nn.LSTMCell(4)), nn.RNN(nn.GRUCell(4)))
        return nn.Dense(3)(layer(nn.Embed(11, 4)(tokens), seq_lengths=tokens[:, 0] % 7 + 1).mean(1))


def of_linen(model, batch):
    loss = lambda p, b, key: (
        xent(model.apply(p, b["x"], rngs={"dropout": key}), b["y"]).mean(),
        None,
    )
    return loss, jax.jit(model.init)(KEY, batch["x"]), batch


def of_equinox():
    keys = jax.random.split(KEY, 3)
    layers = (
        eqx.nn.Conv2d(6, 4, 2, key=keys[0]),
        eqx.nn.MultiheadAttention(1, 5, key=keys[1], dropout_p=0.3),
        eqx.nn.Linear(5, 3, key=keys[2]),
    )
    params, static = eqx.partition(layers, eqx.is_array)

    def loss(params, batch, key):
        convolution, attention, head = eqx.combine(params, static)

        def one(x, key):
            x = jax.nn.silu(convolution(x))[..., 0]
            return head(attention(x, x, x, key=key).mean(0))

        return xent(
            jax.vmap(one)(batch["x"], jax.random.split(key, len(batch["x"]))), batch["y"]
        ).mean(), None

    return loss, params, IMAGES


def of_haiku():
    model = hk.transform(lambda x: hk.nets.MLP([8, 3])(hk.Flatten()(x), 0.2, hk.next_rng_key()))
    loss = lambda p, b, key: (xent(model.apply(p, key, b["x"]), b["y"]).mean(), None)
    return loss, model.init(KEY, IMAGES["x"]), IMAGES


def adversarial():
    def loss(p, b, key):
        fake = jnp.tanh(jax.random.normal(key, (len(b["x"]), 4)) @ p["generator"])
        real, fake = (
            jax.nn.leaky_relu(x @ p["critic"]).sum(1) for x in (b["x"].reshape(10, -1), fake)
        )
        return jax.nn.softplus(-real).mean() + jax.nn.softplus(fake).mean(), None

    return loss, {"generator": normal(2, 4, 72), "critic": normal(3, 72, 4) / 8}, IMAGES


NETWORKS = {
    "transformer": lambda: of_linen(Transformer(), TOKENS),
    "convolutional": lambda: of_linen(Convolutional(), IMAGES),
    "recurrent": lambda: of_linen(Recurrent(), TOKENS),
    "equinox": of_equinox,
    "haiku": of_haiku,
    "adversarial": adversarial,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name):
    problem = NETWORKS[name]()
    check(*problem, mesh=mesh(2), microbatches=2, tolerance=1e-4)
    (whole, _), (flops, _) = (work(*problem, microbatches=n) for n in (1, 5))
    assert flops == pytest.approx(whole, rel=0.01)


def long_attention(p, b, key):
    x = p["table"][b]
    scores = jnp.where(jnp.tri(b.shape[1], dtype=bool), x @ p["w"] @ x.mT, -jnp.inf)
    weights = jax.nn.softmax(scores) * jax.random.bernoulli(key, 0.9, scores.shape)
    return xent(jax.nn.relu(weights @ x) @ p["table"].T, jnp.roll(b, 1, 1)).mean(), None


LANGUAGE = {"table": normal(0, 300, 16) / 2, "w": normal(1, 16, 16) / 8}


def test_attention_with_dropout_and_a_head_are_still_fused():
    step, tokens = (
        step_of(long_attention, dtype=jnp.bfloat16, microbatches=2),
        jax.ShapeDtypeStruct((4, 2**14), jnp.int32),
    )
    compiled = step.lower(step.init(LANGUAGE, key=KEY), tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28 / 2


@pytest.mark.parametrize("inner", [lambda fn: fn, jf.fuse, jf.autocast])
def test_in_half_precision_with_a_loss_that_is_already_transformed(inner, small_blocks):
    tokens = np.random.default_rng(0).integers(0, 300, (3, 70), np.int32)
    step = step_of(inner(long_attention), dtype=jnp.bfloat16, microbatches=2)
    state, metrics = step(step.init(LANGUAGE, key=KEY), tokens)
    value, _, params = expected(long_attention, LANGUAGE, tokens)
    assert_close(metrics.loss, value, 1e-3)
    for name, before in LANGUAGE.items():
        error, update = (np.linalg.norm(x - params[name]) for x in (state.params[name], before))
        assert error < 0.03 * update
