"""Train a small mixture of experts. As written it runs them all, and autocast runs two."""

import jax
import jax.numpy as jnp
import optax

import jaxform as jf
from jaxform.train import TrainStep

COUNT, CHOSEN, WIDTH, HIDDEN = 16, 2, 32, 64


def mixture(params, x):
    """The layer's result, and a penalty that is least when the experts are used evenly."""
    scores = x @ params["router"]
    best, ids = jax.lax.top_k(scores, CHOSEN)
    is_chosen = jax.nn.one_hot(ids, COUNT)
    gates = jnp.einsum("tk,tke->te", jax.nn.softmax(best), is_chosen)
    hidden = jax.nn.gelu(jnp.einsum("td,edf->tef", x, params["up"]))
    outputs = jnp.einsum("tef,efd->ted", hidden, params["down"])
    imbalance = COUNT * is_chosen.mean((0, 1)) @ jax.nn.softmax(scores).mean(0)
    return jnp.einsum("te,ted->td", gates, outputs), imbalance


def loss(params, batch):
    x, target = batch
    y, imbalance = mixture(params, x)
    return jnp.square(y - target).mean() + 0.01 * imbalance


def draw(key, tokens=512):
    """The signs of a token's first three features say how far its target is rolled."""
    x = jax.random.normal(key, (tokens, WIDTH))
    return x, jax.vmap(jnp.roll)(x, (x[:, :3] > 0) @ jnp.array([1, 2, 4]))


if __name__ == "__main__":
    shapes = {
        "router": (WIDTH, COUNT),
        "up": (COUNT, WIDTH, HIDDEN),
        "down": (COUNT, HIDDEN, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), 303)
    params = {
        name: 0.05 * jax.random.normal(key, shape)
        for key, (name, shape) in zip(keys[:3], shapes.items(), strict=True)
    }
    for fusion in jf.amp.explain(jf.autocast(loss), params, draw(keys[0])).fusions:
        print(f"{fusion.kind}: {fusion.detail}")
    step = TrainStep(loss, optax.adam(0.01))
    state = step.init(params)
    for i, key in enumerate(keys[3:], 1):
        state, metrics = step(state, jax.jit(draw)(key))
        if i in (1, 100, 300):
            print(f"step {i}: loss {metrics.loss:.2f}")
