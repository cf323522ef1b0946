"""Seeded nestings of constructs, against the same nesting with `cos` written in."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.helpers import Count, Swap, SwapBoxed, assert_close, normal


def custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (g(*xs), (2.0 + xs[0]) * ts[0]))
    return g


def custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, ct: (3.0 * ct + x * ct,))
    return g


def loop(f):
    return lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def scanned(f):
    def run(x):
        carry, ys = lax.scan(lambda c, s: (f(c * s), c), x, jnp.array([0.5, 1.0, 1.5]))
        return carry + ys.mean(0)

    return run


# Each wraps a function, and calls it this many times.
WRAPPERS = [
    (jax.jit, 1),
    (jax.checkpoint, 1),
    (custom_jvp, 1),
    (custom_vjp, 1),
    (scanned, 3),
    (lambda f: custom_vjp(loop(f)), 2),
    (lambda f: lambda x: lax.cond(jnp.abs(x).sum() >= 0, f, jnp.tanh, x), 1),
    (lambda f: lambda x: lax.switch(jnp.int32(2), [jnp.exp, jnp.abs, f], x), 1),
    (lambda f: lambda x: f(x) * f(x + 1.0), 2),
]


@pytest.mark.parametrize("seed", range(16))
def test_nesting(seed):
    chosen = random.Random(seed).choices(WRAPPERS, k=4)

    def build(marker):
        return functools.reduce(lambda f, w: w[0](f), chosen, lambda x: 0.5 * marker(x) + 0.1 * x)

    def run(fn):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda x: fn(x).sum())))(normal(seed, 2, 3))

    transform = [Swap(), Swap().eager, SwapBoxed(), SwapBoxed().eager][seed % 4]
    assert_close(run(transform(build(lax.sin))), run(build(lax.cos)))
    _, count = Count().with_state(build(lax.sin), eager=bool(seed % 2))(0, normal(seed, 3))
    assert count == 3 * functools.reduce(lambda n, w: n * w[1], chosen, 1)
