"""Optimal transport between two clouds of 100,000 points, whose costs would take 40 GB.

The clouds are Gaussian, so the exact answer is known. On two cores it takes over a minute.
"""

import argparse
import time

import jax
import jax.numpy as jnp

import jaxform as jf

STRETCH, SHIFT = jnp.array([2.0, 0.5]), jnp.array([1.0, -1.0])


def transport(x, y, temperatures):
    """Where each point of x goes, by Sinkhorn's iteration with a falling temperature."""
    costs = jnp.square(x[:, None] - y).sum(-1)

    def step(potentials, temperature):
        f, _ = potentials
        g = -temperature * jax.nn.logsumexp((f[:, None] - costs) / temperature, 0)
        f = -temperature * jax.nn.logsumexp((g - costs) / temperature, 1)
        return (f, g), None

    (_, g), _ = jax.lax.scan(step, (jnp.zeros(len(x)), jnp.zeros(len(y))), temperatures)
    return jax.nn.softmax((g - costs) / temperatures[-1]) @ y


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=100_000)
    options = parser.parse_args(argv)
    x, other = jax.random.normal(jax.random.key(0), (2, options.points, 2))
    args = x, other * STRETCH + SHIFT, jnp.geomspace(4, 0.25, 10)

    plain, fused = (jax.jit(fn).lower(*args).compile() for fn in (transport, jf.fuse(transport)))
    for name, program in ("plain JAX", plain), ("jf.fuse", fused):
        print(f"{name} needs {program.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB")

    start = time.perf_counter()
    moved = fused(*args).block_until_ready()
    print(f"it took {time.perf_counter() - start:.1f} s")
    distance = lambda points: jnp.linalg.norm(points - (x * STRETCH + SHIFT), axis=-1).mean()
    print(f"distance from the exact answer: {distance(x):.2f} before, {distance(moved):.2f} after")
    return moved, args


if __name__ == "__main__":
    main()
