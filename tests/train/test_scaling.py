"""Float16's loss scale changes no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxform as jf
from jaxform.train import TrainStep
from tests.helpers import mesh, normal

W, X, HIDDEN = normal(0, 16, 16) / 4, normal(1, 32, 16), normal(2, 16, 16) / 4


def with_backward(rule):
    call = jax.custom_vjp(lambda x: x)
    call.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return call


def error(loss, x=X, factor=1.0, **options):
    """That of the first step that is not skipped."""
    step = TrainStep(loss, optax.sgd(factor), dtype=jnp.float16, **options)
    state, metrics = step(step.init(W), x)
    while metrics.skipped and state.step < 30:
        state, metrics = step(state, x)
    wanted = factor * jax.grad(loss)(W, x)
    return np.linalg.norm(W - state.params - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (lambda g: jnp.clip(g, -0.002, 0.002), {}),
        (lambda g: jnp.clip(g, -0.002, 0.002), {"microbatches": 2}),
        (lambda g: g / jnp.linalg.norm(g), {}),
        (lambda g: g + 0.01, {}),
        (jnp.sign, {}),
        (lambda g: lax.cond(jnp.linalg.norm(g) > 3, jnp.zeros_like, lambda g: g, g), {}),
    ],
)
def test_a_backward_rule_that_is_not_linear(rule, options):
    def loss(w, x):
        layer = lambda x, _: (with_backward(rule)(jnp.tanh(x @ w)), None)
        return jnp.mean((lax.scan(jax.checkpoint(layer), x, length=1)[0] @ HIDDEN) ** 2)

    assert error(loss, **options) < 0.03


def test_such_a_rule_inside_a_shard_map():
    clipped = jax.shard_map(
        with_backward(lambda g: g.clip(-0.002, 0.002)),
        mesh=mesh(2),
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
    )
    assert error(lambda w, x: jnp.mean(clipped(x @ w) ** 2), mesh=mesh(2)) < 0.01


def test_an_overflow_is_not_clipped_out_of_sight():
    loss = lambda w, x: (
        1e3 * jnp.mean(jnp.tanh(with_backward(lambda g: g.clip(-9, 9))(x @ w) @ HIDDEN))
    )
    assert error(loss, loss_scale=jf.LossScale(2.0**16)) < 0.01


def test_a_linear_rule_keeps_the_scale_and_its_half_matmuls():
    layer = jax.custom_vjp(jnp.matmul)
    layer.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
    loss = lambda w, x: 1e-6 * jnp.mean(layer(x, w) ** 2)
    assert error(loss, factor=1e6) < 0.01
    step = TrainStep(loss, optax.sgd(0.1), dtype=jnp.float16)
    matmuls = [op for op in jf.walk(step, step.init(W), X) if op.primitive is lax.dot_general_p]
    assert {op.in_types[0].dtype for op in matmuls} == {np.dtype("float16")}


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}])
@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit])
def test_a_gradient_inside_the_loss_does_not_underflow(around, options):
    def loss(w, x):
        critic = around(lambda x: 1e-6 * jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ HIDDEN)))
        return jnp.mean((jnp.linalg.norm(1e9 * jax.grad(critic)(x), axis=-1) - 1) ** 2)

    assert error(loss, **options) < 0.02
