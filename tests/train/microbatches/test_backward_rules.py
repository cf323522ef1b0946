"""A user's backward rule gives the whole batch's gradient in microbatches, or is refused."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import mesh
from tests.train.microbatches.problem import BATCH, PARAMS, batch_of, network, of_logits, xent
from tests.train.oracle import check


def with_backward(rule):
    call = jax.custom_vjp(lambda x: x)
    call.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return call


@jax.custom_vjp
def dense(x, w):
    return x @ w


dense.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (
        g @ saved[1].T + 0.01,
        jnp.einsum("bti,bto->io", saved[0], g.clip(-0.002, 0.002)),
    ),
)


def spike_guard(g):
    return lax.cond(jnp.linalg.norm(g) > 0.1, jnp.zeros_like, lambda g: g, g)


def in_float8(g):
    return g.astype(jnp.float8_e5m2).astype(g.dtype)


def scaled_by_a_total(p, x):
    z = jnp.tile(network(p, x), (1, 1, 600))
    return (z * with_backward(lambda g: g.clip(-0.01, 0.01))(p["t"] / lax.stop_gradient(z).max()))[
        ..., :5
    ]


def test_a_backward_rule_that_normalises_the_outputs_gradient():
    normalised = with_backward(lambda g: g / jnp.linalg.norm(g))
    check(of_logits(lambda z, b: xent(normalised(z), b["y"]).mean()), PARAMS, BATCH, microbatches=2)


def test_backward_rules_that_treat_each_example_alone():
    def loss(p, b, key):
        h = with_backward(lambda g: g.clip(-0.001, 0.001))(
            jax.nn.relu(b["x"] @ with_backward(jnp.negative)(p["w"]))
        )
        return xent(dense(h, p["v"]), b["y"]).mean(), None

    check(loss, PARAMS, batch_of(7), microbatches=2)


@pytest.mark.parametrize(
    "apply",
    [
        lambda p, x: network(p | {"w": with_backward(lambda g: g.clip(-0.01, 0.01))(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(lambda g: g + 1)(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(spike_guard)(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(in_float8)(p["w"])}, x),
        lambda p, x: network(
            p, with_backward(lambda g: g / jnp.linalg.norm(g))(network(p, x))[..., :3]
        ),
        scaled_by_a_total,
    ],
)
def test_backward_rules_that_need_the_whole_gradient(apply):
    loss = lambda p, b, key: (xent(apply(p, b["x"]), b["y"]).mean(), None)
    with pytest.raises(jf.UnsupportedError, match=r" at .*test_backward_rules.py"):
        check(loss, PARAMS, BATCH, microbatches=2)
    check(loss, PARAMS, BATCH, mesh=mesh())
