"""Comparing a step with `jax.value_and_grad` on the whole batch."""

import jax
import jax.numpy as jnp
import optax

import jaxform as jf
from jaxform import debug
from jaxform.train import TrainStep
from tests.helpers import assert_close

KEY = jax.random.key(7)


def step_of(loss, **options):
    """`loss(params, batch, key)` gives `(loss, aux)`."""
    return TrainStep(loss, optax.sgd(1.0), **{"dtype": jnp.float32, "has_aux": True, **options})


def expected(loss, params, batch):
    key = jax.random.fold_in(jax.random.split(KEY)[1], 0)
    (value, aux), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params, batch, key)
    return jax.device_get((value, aux, jax.tree.map(jnp.subtract, params, grads)))


def check(loss, params, batch, tolerance=2e-5, **options):
    step = step_of(loss, **options)
    state, metrics = step(step.init(params, key=KEY), batch)
    got = jax.device_get((metrics.loss, metrics.aux, state.params))
    assert_close(got, expected(loss, params, batch), tolerance)


def work(loss, params, batch, **options):
    """The arithmetic of a step's matmuls, and the size of the largest array that one gives."""
    step = step_of(loss, **options)
    state = step.init(params, key=KEY)
    matmuls = ("dot_general", "conv_general_dilated")
    sizes = [
        op.out_types[0].size for op in jf.walk(step, state, batch) if op.primitive.name in matmuls
    ]
    return debug.cost(step, state, batch).matmul_flops, max(sizes)
