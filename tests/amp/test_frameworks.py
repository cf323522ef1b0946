"""Unmodified models of the four frameworks."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import jaxform as jf
from tests.helpers import assert_close, every_matmul, normal

KEY, X = jax.random.key(0), normal(0, 8, 8, 8)


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Conv(8, (3,))(x))
        x = linen.Dropout(0.1, deterministic=False)(linen.gelu(x))
        x = x + linen.MultiHeadDotProductAttention(1)(x)
        return linen.Dense(3, name="head")(linen.RNN(linen.LSTMCell(8))(x))


def linen_case():
    variables = jax.jit(LinenModel().init)(KEY, X)

    def loss(params):
        given = {**variables, "params": params}
        out, _ = LinenModel().apply(given, X, rngs={"dropout": KEY}, mutable=["batch_stats"])
        return jnp.sum(out**2)

    return loss, variables["params"], jax.value_and_grad, ["*/head", "*['head']['kernel']"]


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(8, 8, (3,), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, 8, decode=False, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs))
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.gelu(self.norm(self.conv(x))))
        return self.head(self.rnn(x + self.attention(x)))


def nnx_case():
    loss = lambda model: jnp.sum(model(X) ** 2)
    gradient = lambda f: lambda model: nnx.value_and_grad(f)(nnx.clone(model))
    return loss, NnxModel(nnx.Rngs(0)), gradient, ["model.head.kernel", "*.head"]


class EquinoxModel(eqx.Module):
    layers: list

    def __init__(self):
        self.layers = [
            eqx.nn.Conv1d(8, 8, 3, padding=1, key=KEY),
            eqx.nn.GRUCell(8, 8, key=KEY),
            eqx.nn.Linear(8, 3, key=KEY),
            eqx.nn.Dropout(0.1),
        ]

    def __call__(self, x):
        conv, cell, head, dropout = self.layers
        x = dropout(conv(x), key=KEY).reshape(8, 1, 8)
        x = jax.nn.dot_product_attention(x, x, x, is_causal=True).reshape(8, 8)
        return head(jax.lax.scan(lambda h, row: (cell(row, h), None), x[0], x)[0])


def equinox_case():
    loss = lambda model: jnp.sum(jax.vmap(model)(X) ** 2)
    return loss, EquinoxModel(), eqx.filter_value_and_grad, ["*layers[2].weight"]


def haiku_case():
    @hk.transform_with_state
    def model(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv1D(8, 3)(x), is_training=True)
        x = hk.dropout(hk.next_rng_key(), 0.1, jax.nn.gelu(x))
        x = x + hk.MultiHeadAttention(1, 8, w_init=hk.initializers.VarianceScaling())(x, x, x)
        core = hk.LSTM(8)
        return hk.Linear(3, name="head")(hk.dynamic_unroll(core, x, core.initial_state(8))[0])

    params, state = jax.jit(model.init)(KEY, X)
    loss = lambda params: jnp.sum(model.apply(params, state, KEY, X)[0] ** 2)
    return loss, params, jax.value_and_grad, ["head", "*['head']['w']"]


@pytest.mark.parametrize("case", [linen_case, nnx_case, equinox_case, haiku_case])
def test_model(case):
    loss, params, gradient, patterns = case()
    run = lambda f: jax.tree.leaves(eqx.filter_jit(gradient(f))(params))
    assert_close(run(jf.autocast(loss, jnp.float16)), run(loss), 5e-3)
    report, wide = (jf.amp.explain(f, params) for f in (jf.autocast(loss), loss))
    assert report.flops == {"bfloat16": wide.flops["float32"]}
    assert report.stored_bytes < 0.6 * wide.stored_bytes
    for keep in patterns:
        ops = jf.walk(jf.autocast(loss, keep=keep), params)
        (head,) = (op for op in ops if op.primitive.name == "dot_general" and "keep" in op.scope)
        assert 3 in head.out_types[0].shape
        assert head.in_types[0].dtype == jnp.float32


def test_nnx_updates_reach_the_caller():
    model, twin = NnxModel(nnx.Rngs(0)), NnxModel(nnx.Rngs(0))
    cast, plain = (nnx.jit(wrap(lambda m: m(X))) for wrap in (jf.autocast, lambda f: f))
    for _ in range(2):
        assert_close(cast(model), plain(twin), 0.03)
    assert_close(model.norm.var[...], twin.norm.var[...], 1e-3)


def test_an_autocast_equinox_module_can_be_trained():
    model = eqx.nn.MLP(8, "scalar", 8, 2, jnp.tanh, key=KEY)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: m(X[0, 0])))
    cast = jf.autocast(model, keep="*layers[2].weight", force=every_matmul)
    assert_close(jax.tree.leaves(gradient(cast)), jax.tree.leaves(gradient(model)), 0.02)
    assert eqx.apply_updates(cast, gradient(cast))(X[0, 0]) > cast(X[0, 0])
