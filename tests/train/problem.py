"""A small regression, and the plain full-batch training that steps must match."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

_rng = np.random.default_rng(0)
PARAMS = {"w1": _rng.normal(0, 0.4, (6, 8)), "w2": _rng.normal(0, 0.4, (8, 2))}
BATCH = {"x": _rng.normal(size=(32, 6)), "y": _rng.normal(size=(32, 2))}
PARAMS, BATCH = jax.tree.map(np.float32, (PARAMS, BATCH))


def predict(params, x):
    return jnp.tanh(x @ params["w1"]) @ params["w2"]


def loss(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


def reference(optimizer, steps):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, state):
        value_fn = lambda params: loss(params, BATCH)
        value, grads = jax.value_and_grad(value_fn)(params)
        extra = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    carry = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        carry = step(*carry)
    return carry[0]


def poisoned(batch, row):
    x = batch["x"].copy()
    x[row] = np.inf
    return {**batch, "x": x}
