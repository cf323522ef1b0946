"""How cost grows with a program's length, its depth, the calls to it and the transforms on it."""

import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf
from measure import best_times, print_table
from overhead import Swap, X, chain


def layers(equations):
    def fn(x):
        for _ in range(equations // 4):
            x = lax.add(lax.sin(lax.tanh(lax.dot(x, x))), x)
        return x

    return fn


def nested(depth):
    fn = layers(4)
    for _ in range(depth):
        fn = jax.jit(lambda x, fn=fn: fn(x))
    return fn


def seconds(transform, build, rounds=1):
    run = lambda: jax.make_jaxpr(lambda x: transform(build())(x))(X)
    return best_times({0: run}, rounds, time.process_time)[0]


def growth():
    transforms = {
        "plain JAX": lambda f: f,
        "a rule": Swap(),
        "autocast": jf.autocast,
        "simplify": jf.simplify,
    }
    for name, transform in transforms.items():
        lengths = (seconds(transform, functools.partial(layers, n)) / n for n in (10_000, 100_000))
        depths = (seconds(transform, functools.partial(nested, n), 3) / n for n in (25, 100))
        yield name, *(f"{t * 1e6:.0f} µs" for t in (*lengths, *depths))


def stacked():
    build = functools.partial(chain, 2000)

    class Tanh(jf.Transform):
        @jf.rule(lax.tanh_p)
        def tanh(self, op, x):
            return op(x)

    one = seconds(Tanh(), build, 5)
    five = seconds(lambda fn: functools.reduce(lambda f, _: Tanh()(f), range(5), fn), build, 5)
    yield "five stacked transforms, over five times one", f"{five / (5 * one):.2f}"


def leaks():
    fn = jf.autocast(
        Swap()(jax.jit(lambda x: lax.scan(lambda c, _: (jnp.sin(c @ c), None), x, length=2)[0]))
    )

    def held(calls):
        for _ in range(calls):
            fn(X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = held(100), held(1000)
    tracemalloc.stop()
    yield "memory gained over 1,000 calls", f"{round((after - before) / 1e3)} kB"


def importing():
    script = (
        "import time, jax; t = time.perf_counter(); import jaxform; print(time.perf_counter() - t)"
    )
    # An installed package has its bytecode compiled. Here the first run does that.
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", script]
        best = min(float(subprocess.check_output(command, env=env)) for _ in range(6))
    yield "import jaxform, after import jax", f"{best * 1e3:.0f} ms"


if __name__ == "__main__":
    headings = "per equation of 10,000", "of 100,000", "per level of 25", "of 100"
    print_table("Time to trace", ("Transform", *headings), growth())
    print_table("Other limits", ("Measure", "Value"), [*stacked(), *leaks(), *importing()])
