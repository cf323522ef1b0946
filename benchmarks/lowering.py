"""How much longer `jit(grad(f))` takes to trace and lower when `f` is under autocast."""

import functools
import time

import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf
from measure import best_times, gpt2, print_table

X = jnp.ones((8, 8))


def transformer(depth):
    params = jax.eval_shape(lambda: gpt2.random_params(512, 128, depth=depth, context=128))
    return gpt2.loss, params, jnp.zeros((2, 128), int)


def softmaxes(count):
    return lambda x: functools.reduce(lambda x, _: jax.nn.softmax(x @ x), range(count), x).sum(), X


def scans(depth):
    def level(depth, x):
        x = jnp.tanh(x @ x)
        return lax.scan(lambda x, _: (level(depth - 1, x), None), x, length=2)[0] if depth else x

    return lambda x: level(depth, x).sum(), X


def row(name, fn, *args):
    def lower(fn):
        jax.clear_caches()
        jax.jit(jax.grad(fn)).lower(*args)

    runs = {f: functools.partial(lower, f) for f in (fn, jf.autocast(fn))}
    plain, cast = best_times(runs, 2, time.process_time).values()
    return name, f"{plain:.1f} s", f"{cast / plain:.1f}x"


PROGRAMS = {
    "a transformer of {} layers": (transformer, 48, 480),
    "{:,} softmaxes": (softmaxes, 100, 1000),
    "scans nested {} deep": (scans, 30),
}

if __name__ == "__main__":
    rows = (row(name.format(n), *make(n)) for name, (make, *ns) in PROGRAMS.items() for n in ns)
    print_table("Time to lower a gradient", ("Program", "Plain JAX", "Under autocast"), rows)
