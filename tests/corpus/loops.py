"""Loops and branches."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from .base import program


@program("scan with consts, carry, xs and ys")
def scan_basic(x, w, *, marker=lax.sin):
    def step(c, row):
        c = marker((c + row) @ w)
        return c, 2.0 * c

    return lax.scan(step, jnp.zeros(3), x)


@program("scan with reverse and an unroll that does not divide the length")
def scan_reverse_unroll(x, w, *, marker=lax.sin):
    step = lambda c, row: (marker((c + row) @ w), c)
    return lax.scan(step, x[0], x, reverse=True, unroll=3)


@program("scan with a length and no xs or ys")
def scan_no_xs(x, w, *, marker=lax.sin):
    return lax.scan(lambda c, _: (marker(c @ w), None), x, length=3)[0]


@program("scan of length zero, then of length one")
def scan_zero_length(x, w, *, marker=lax.sin):
    step = lambda c, row: (marker((c + row) @ w), c)
    c, empty = lax.scan(step, x[0], x[:0])
    return empty, lax.scan(step, c, x[:1])


@program("scan with an integer, boolean and forwarded carry")
def scan_mixed_carry(x, w, *, marker=lax.sin):
    def step(c, row):
        y = jnp.where(c["odd"], marker(row @ c["w"]), row)
        return {"n": c["n"] + 1, "odd": ~c["odd"], "w": c["w"], "no": None}, (y, ())

    return lax.scan(step, {"n": 0, "odd": jnp.array(True), "w": w, "no": None}, x)


@program("scan in which the input reaches the marker only on the third step")
def scan_fixpoint(x, w, *, marker=lax.sin):
    def step(c, _):
        a, b, d = c
        return (a, a + b, marker(b @ w) + d), d

    return lax.scan(step, (x, jnp.zeros((4, 3)), jnp.zeros((4, 3))), length=4)


@program("scan inside scan, closing over the outer carry")
def scan_nested(x, w, *, marker=lax.sin):
    def outer(c, row):
        inner = lambda d, s: (marker((d + s * c) @ w), None)
        return lax.scan(inner, row, row)[0], c

    return lax.scan(outer, x[0], x)


@program("scan with a typed PRNG key in the carry")
def scan_prng(x, w, *, marker=lax.sin):
    def step(key, row):
        key, sub = jax.random.split(key)
        return key, marker(row @ w) * jax.random.uniform(sub, (3,))

    key, ys = lax.scan(step, jax.random.key(0), x)
    return jax.random.key_data(key), ys


@program("scan with a weakly typed carry that is promoted")
def scan_weak_carry(x, w, *, marker=lax.sin):
    return lax.scan(lambda c, row: (c + marker(row @ w).sum(), 1.0), 0, x)


@program("while with different consts in the test and the body", grad=False)
def while_consts(x, w, *, marker=lax.sin):
    limit = 2.0 + jnp.abs(x).max()
    body = lambda c: (c[0] + 1.0, marker(c[1] @ w))
    return lax.while_loop(lambda c: c[0] < limit, body, (0.0, x))


@program("while with the marker only in the test", grad=False)
def while_marker_in_test(x, w, *, marker=lax.sin):
    def test(n):
        return n < 5.0 + 4.0 * marker(0.1 * x @ w).mean()

    return lax.while_loop(test, lambda n: n + 1.0, x[0, 0])


@program("while with a batched test", grad=False)
def while_vmapped(x, w, *, marker=lax.sin):
    def run(row, steps):
        body = lambda c: (c[0] + 1, marker(c[1] @ w))
        return lax.while_loop(lambda c: c[0] < steps, body, (0, row))

    return jax.vmap(run)(x, jnp.arange(4))


@program("fori_loop with static bounds")
def fori_static(x, w, *, marker=lax.sin):
    return lax.fori_loop(0, 3, lambda i, c: c.at[i].set(marker(c[i + 1] @ w)), x)


@program("fori_loop with a bound that depends on the data", grad=False)
def fori_dynamic(x, w, *, marker=lax.sin):
    return lax.fori_loop(0, 2 + jnp.argmax(x[0]), lambda i, c: marker(c @ w), x)


@program("cond, both ways, with branches that close over different values")
def cond_closures(x, w, *, marker=lax.sin):
    def branch(p):
        return lax.cond(p, lambda: marker(x @ w), lambda: -marker(x @ (x.T @ x)))

    return branch(x.sum() > 0), branch(x.sum() <= 0)


@program("cond in which one branch returns a constant")
def cond_constant_branch(x, w, *, marker=lax.sin):
    taken = jnp.abs(x).sum() > 0
    return lax.cond(taken, lambda a: marker(a @ w), lambda a: jnp.ones((4, 3)), x)


@program("switch with out-of-range indices")
def switch(x, w, *, marker=lax.sin):
    branches = [lambda a: -a, lambda a: a * a, lambda a: marker(a @ w)]
    return [lax.switch(jnp.int32(i), branches, x) for i in (-1, 1, 7)]


@program("cond chosen by platform; the other branch cannot be lowered on CPU")
def platform_dependent(x, w, *, marker=lax.sin):
    foreign = Primitive("foreign")
    foreign.def_abstract_eval(lambda a: a)
    other = lambda a: a * foreign.bind(w)[0, 0]
    return lax.platform_dependent(x, cpu=lambda a: marker(a @ w), default=other)


@program("associative_scan")
def associative_scan(x, w, *, marker=lax.sin):
    return lax.associative_scan(lambda a, b: a + marker(b @ w), x)


@program("lax.map with a batch_size that leaves a remainder")
def map_batched(x, w, *, marker=lax.sin):
    return lax.map(lambda row: marker(row @ w), x, batch_size=3)
