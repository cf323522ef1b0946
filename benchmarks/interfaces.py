"""A training step of each kind of model through each interface, as a share of plain JAX's time.

Plain JAX is called in the same way: under `jit`, with no `jit`, or as a jitted step with Adam.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxform as jf
from jaxform.train import TrainStep
from measure import best_times, gpt2, print_table

RNG = np.random.default_rng(0)
OPTIMIZER = optax.adam(1e-4)


def normal(*shape):
    return jnp.asarray(RNG.standard_normal(shape, np.float32) / shape[-2] ** 0.5)


def perceptron(rows, width):
    def loss(layers, x):
        return jnp.square(functools.reduce(lambda x, w: jnp.tanh(x @ w), layers, x)).mean()

    return loss, [normal(width, width) for _ in range(4)], normal(rows, width)


def transformer(length, width, *, is_padded=False):
    def loss(params, batch):
        tokens, mask = batch
        logits = jax.vmap(gpt2.forward, (None, 0))(params, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=mask)

    lengths = length * (np.array([1, 0.2, 0.45, 0.3]) if is_padded else np.ones(4))
    batch = RNG.integers(0, 5000, (4, length + 1), np.int32), np.arange(length) < lengths[:, None]
    params = gpt2.random_params(5000, width, depth=3, context=length)
    return loss, params, jax.device_put(batch)


def experts(tokens, width):
    def loss(params, x):
        best, ids = lax.top_k(x @ params["router"], 2)
        gates = jnp.einsum("tk,tke->te", jax.nn.softmax(best), jax.nn.one_hot(ids, 12))
        hidden = jax.nn.gelu(jnp.einsum("td,edf->tef", x, params["up"]))
        outputs = jnp.einsum("tef,efd->ted", hidden, params["down"])
        return jnp.square(jnp.einsum("te,ted->td", gates, outputs)).mean()

    up, down = normal(12, width, 2 * width), normal(12, 2 * width, width)
    return loss, {"router": normal(width, 12), "up": up, "down": down}, normal(tokens, width)


def point_clouds(count):
    def loss(x, y):
        distances = jnp.square(x[:, None] - y).sum(-1)
        return distances.min(0).mean() + distances.min(1).mean()

    return loss, normal(count, 3), normal(count, 3)


CASES = {
    "Perceptron": (perceptron, (48, 96), (3000, 640)),
    "Transformer": (transformer, (48, 64), (700, 192)),
    "Padded transformer": (functools.partial(transformer, is_padded=True), (48, 64), (700, 192)),
    "Experts": (experts, (100, 48), (3000, 192)),
    "Point clouds": (point_clouds, (300,), (6000,)),
}


def stepping(step, state, batch):
    """A function that takes the next step each time that it is called."""
    states = [state]

    def run():
        states.append(step(states.pop(), batch)[0])
        return states[0]

    return run


def plain_step(loss):
    def step(state, batch):
        params, moments = state
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    return jax.jit(step, donate_argnums=0)


def cells(runs):
    """Plain JAX's time, and then each other's share of it."""
    jax.block_until_ready([run() for run in runs])
    plain, *others = best_times(dict(enumerate(runs)), 5).values()
    return f"{plain * 1e3:,.1f} ms", *(f"{seconds / plain:.2f}" for seconds in others)


def row(name, sizes):
    loss, params, batch = CASES[name][0](*sizes)
    inner = loss
    if name.startswith("Padded"):
        inner = jf.unpad(loss, jf.live_rows(loss, params, batch))
    gradients = [jax.grad(fn) for fn in (loss, jf.fuse(inner), jf.autocast(inner))]
    jitted = cells([functools.partial(jax.jit(fn), params, batch) for fn in gradients])
    eager = cells([functools.partial(fn, params, batch) for fn in gradients])

    ours = TrainStep(loss, OPTIMIZER)
    state = jax.tree.map(jnp.copy, (params, OPTIMIZER.init(params)))
    steps = stepping(plain_step(loss), state, batch), stepping(ours, ours.init(params), batch)
    return name, " x ".join(map(str, sizes)), *jitted, *eager, *cells(steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    names = parser.parse_args().cases
    headings = (
        "`jit`",
        "`fuse`",
        "Autocast",
        "No `jit`",
        "`fuse`",
        "Autocast",
        "Step",
        "`TrainStep`",
    )
    rows = (row(name, sizes) for name in names for sizes in CASES[name][1:])
    print_table("Shares of plain JAX's time", ("Model", "Size", *headings), rows)
