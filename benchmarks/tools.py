"""What `find_nans` costs on a clean run, and `sparsify` beside JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify, sparse

from jaxform.debug import find_nans
from jaxform.sparse import sparsify
from measure import best_times, gpt2, print_table


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()


def clean_runs():
    keys = jax.random.split(jax.random.key(0))
    programs = {
        "gradient of a transformer": (
            jax.grad(gpt2.loss),
            (gpt2.random_params(1024, 128, depth=2, context=128), jnp.zeros((8, 128), int)),
        ),
        "recurrent net of 1,000 steps": (
            recurrent,
            (
                jax.random.normal(keys[0], (128, 128)) / 12,
                jax.random.normal(keys[1], (1000, 32, 128)),
            ),
        ),
    }
    for name, (fn, args) in programs.items():
        plain = jax.jit(fn)
        checked = jax.jit(checkify.checkify(fn, checkify.nan_checks))
        runs = plain, functools.partial(find_nans, plain), checked
        base, *others = best_times({f: functools.partial(f, *args) for f in runs}, 21).values()
        yield name, f"{base * 1e3:.1f} ms", *(f"{t / base:.2f}x" for t in others)


def power_iteration(m, v):
    def step(_, v):
        w = m.T @ (jnp.tanh(m) @ v) + (m * v) @ v
        return w / jnp.linalg.norm(w)

    return lax.fori_loop(0, 5, step, v)


def sparse_products(size=100_000):
    rng, v = np.random.default_rng(0), jnp.ones(size)
    for entries in (10**4, 10**5, 10**6):
        parts = jnp.float32(rng.random(entries)), jnp.int32(rng.integers(size, size=(entries, 2)))
        m = sparse.BCOO(parts, shape=(size, size))
        ours, theirs = (
            jax.jit(t(power_iteration)).lower(m, v).compile() for t in (sparsify, sparse.sparsify)
        )
        times = best_times({f: functools.partial(f, m, v) for f in (ours, theirs)}).values()
        peak = ours.memory_analysis().temp_size_in_bytes
        yield f"{entries:,}", *(f"{t * 1e3:.1f} ms" for t in times), f"{peak / 1e6:.1f} MB"


if __name__ == "__main__":
    print_table("A clean run", ("Program", "plain", "find_nans", "checkify"), clean_runs())
    print_table(
        "A 100,000 x 100,000 matrix, which would take 40 GB if it were dense",
        ("Stored entries", "jaxform", "JAX's sparsify", "jaxform's compiled peak"),
        sparse_products(),
    )
