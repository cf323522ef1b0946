"""Computations over all pairs of two sets of points, in plain JAX and under `fuse`.

If PyKeOps is installed, it is timed too, on the formulas rewritten in its own language.
"""

import argparse
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxform as jf
from measure import best_times, print_table


def squared_distances(x, y):
    return jnp.square(x[:, None] - y).sum(-1)


def kernel_sum(x, y):
    return jnp.sin(jnp.exp(-squared_distances(x, y)) @ y / 100).mean()


def chamfer(x, y):
    distances = squared_distances(x, y)
    return distances.min(0).mean() + distances.min(1).mean()


def gravity(x, y):
    offsets = x - x[:, None]
    pull = y[:, 0] * (jnp.square(offsets).sum(-1) + 0.1) ** -1.5
    return jnp.square((offsets * pull[..., None]).mean(1)).mean()


def sinkhorn(x, y):
    costs = squared_distances(x, y)

    def step(f, _):
        g = -jax.nn.logsumexp(f[:, None] - costs, 0)
        return -jax.nn.logsumexp(g - costs, 1), g

    f, g = lax.scan(step, jnp.zeros(len(x)), length=5)
    return f.mean() + g[-1].mean()


def neighbours(x, y):
    return -lax.top_k(-squared_distances(x, y), 8)[0].mean()


def clip(x, y):
    scores = x @ y.T / 4
    return -sum(jnp.diag(jax.nn.log_softmax(scores, axis)).mean() for axis in (0, 1))


def clip_by_labels(x, y):
    scores, labels = x @ y.T / 4, jnp.arange(len(x))
    loss = optax.softmax_cross_entropy_with_integer_labels
    return loss(scores, labels).mean() + loss(scores.T, labels).mean()


# Each has the width of its points.
CASES = {
    "Kernel sum": (kernel_sum, 3),
    "Chamfer distance": (chamfer, 3),
    "Gravity": (gravity, 3),
    "Sinkhorn, 5 steps": (sinkhorn, 3),
    "8 nearest neighbours": (neighbours, 3),
    "CLIP, by diagonals": (clip, 64),
    "CLIP, by labels": (clip_by_labels, 64),
    "Kernel sum, width 32": (kernel_sum, 32),
}


def row(name, count):
    fn, width = CASES[name]
    args = jnp.asarray(np.random.default_rng(0).standard_normal((2, count, width), np.float32))
    args = tuple(args * (3 / width) ** 0.5 if fn is kernel_sum else args)
    runs = []
    for transform in (lambda f: f, lambda f: jax.grad(f, (0, 1))):
        runs += [jax.jit(transform(f)).lower(*args).compile() for f in (fn, jf.fuse(fn))]
    peaks = [run.memory_analysis().temp_size_in_bytes / 1e6 for run in runs[2:]]
    calls = [lambda run=run: run(*args) for run in runs]
    if importlib.util.find_spec("pykeops"):
        import pairs_in_keops

        calls += pairs_in_keops.calls(fn.__name__, *args, expected=runs[0](*args))
    cells = [f"{seconds * 1e3:,.0f}" for seconds in best_times(dict(enumerate(calls)), 3).values()]
    return name, f"{count:,}", *cells, *[""] * (6 - len(cells)), *(f"{x:,.0f}" for x in peaks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--cases", nargs="+", default=[""], help="parts of their names")
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.cases)]
    headings = "Value", "Fused", "Gradient", "Fused", "KeOps", "Its gradient", "MB", "Fused"
    rows = (row(name, count) for name in names for count in options.points)
    print_table("Milliseconds", ("Case", "Points", *headings), rows)
