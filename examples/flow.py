"""A normalising flow for the two moons, written only in the direction that makes samples."""

import argparse
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from jax import lax
from sklearn.datasets import make_moons
from tqdm import trange

from jaxform.invert import inverse_and_ildj

LAYERS, WIDTH = 8, 32


def init(key):
    shapes = {"in": (WIDTH,), "bias": (WIDTH,), "out": (WIDTH, 2)}
    keys = jax.random.split(key, len(shapes))
    params = {
        name: jax.random.normal(k, (LAYERS, *shapes[name]))
        for name, k in zip(shapes, keys, strict=True)
    }
    return params | {"out": 0.01 * params["out"]}


def sample(params, z):
    """From a normal point to a data point, through affine coupling layers."""

    def couple(point, p):
        a, b = point
        log_scale, shift = jnp.tanh(2 * p["in"] * a + p["bias"]) @ p["out"]
        return jnp.stack([b * jnp.exp(jnp.tanh(log_scale)) + shift, a]), None

    return lax.scan(couple, z, params)[0]


@functools.partial(jax.vmap, in_axes=(None, 0))
def log_density(params, x):
    z, log_determinant = inverse_and_ildj(functools.partial(sample, params))(x)
    return jax.scipy.stats.norm.logpdf(z).sum() + log_determinant


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--plot", default="flow.png")
    options = parser.parse_args(argv)
    data = jnp.float32(make_moons(512, noise=0.07, random_state=0)[0]) - jnp.array([0.5, 0.25])
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, options.steps))

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: -log_density(p, data).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    params = init(jax.random.key(0))
    state = optimizer.init(params)
    for _ in trange(options.steps, unit="step"):
        params, state, loss = step(params, state)

    axis = jnp.linspace(-2.5, 2.5, 200)
    grid = jnp.stack(jnp.meshgrid(axis, axis), -1)
    density = jnp.exp(jax.jit(log_density)(params, grid.reshape(-1, 2))).reshape(grid.shape[:2])
    drawn = jax.vmap(sample, (None, 0))(params, jax.random.normal(jax.random.key(1), data.shape))
    figure, panels = plt.subplots(1, 3, figsize=(9, 2.6), sharey=True, layout="constrained")
    panels[0].scatter(*data.T, s=3)
    panels[1].pcolormesh(axis, axis, density)
    panels[2].scatter(*drawn.T, s=3)
    for panel, title in zip(panels, ("Data", "Learnt density", "Samples"), strict=True):
        panel.set(title=title, xlim=(-2, 2), ylim=(-1.4, 1.4))
    figure.savefig(options.plot, dpi=90)
    mass = float(density.sum() * (axis[1] - axis[0]) ** 2)
    print(f"Negative log-likelihood {loss:.3f}. The density integrates to {mass:.3f}.")
    print(f"The picture is in {options.plot}.")
    return float(loss), mass


if __name__ == "__main__":
    main()
