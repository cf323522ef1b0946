"""Autocast on public checkpoints in KerasHub: errors, fusions, tuning and time on an H100.

It needs jaxform's "checkpoints" extra, and downloads 2.3 GB of weights. Times are always estimates.
"""

import argparse
import functools

import jax
import numpy as np

import h100
import jaxform as jf
import public
import roofline
from measure import print_table

# Few products of these models are large enough for FP8 to pay, so it is forced on all of them.
DTYPES = {"bfloat16": {}, "float16": {}, "float8_e4m3fn": {"force": "*"}}
SCALE = 1024


class AnyAlgorithm(jf.Transform):
    """JAX's attention asks for a float16 algorithm by a name that no CPU knows."""

    @jf.rule(jax.lax.dot_general_p)
    def product(self, op, x, y):
        return op.replace(precision=None)(x, y)


def outcome(loss, weights, batch):
    """The model's results, and the gradient with a loss scale."""

    def scaled(weights, batch):
        value, results = loss(weights, batch)
        return SCALE * value, results

    # Otherwise XLA may skip some roundings, which flatters every approach.
    options = {"xla_allow_excess_precision": False}
    return jax.jit(jax.grad(scaled, has_aux=True), compiler_options=options)(weights, batch)[::-1]


def errors(found, exact):
    def error(*trees):
        pairs = zip(*map(jax.tree.leaves, trees), strict=True)
        norms = [[np.linalg.norm(x) for x in (np.float64(a) - b, np.float64(b))] for a, b in pairs]
        return f"{np.divide(*np.linalg.norm(norms, axis=0)):.1e}"

    return ", ".join(map(error, found, exact))


def accuracy(name):
    checkpoint = public.CHECKPOINTS[name]
    model, batch = checkpoint.model(), checkpoint.batch(checkpoint.small)
    loss, weights = checkpoint.loss(model), public.weights(model)
    with jax.default_matmul_precision("highest"):
        exact = outcome(loss, weights, batch)
    for dtype, options in DTYPES.items():
        ours = errors(outcome(jf.autocast(loss, dtype, **options), weights, batch), exact)
        theirs = ""
        if not options:
            half = checkpoint.model(dtype=dtype)
            cast = AnyAlgorithm()(checkpoint.loss(half))
            theirs = errors(outcome(cast, public.weights(half), batch), exact)
        tuning = jf.amp.tune(lambda w, b: loss(w, b)[1], weights, batch, dtype=dtype, **options)
        kept = f"{len(tuning.keep)} of {len(tuning.products)}" if tuning.met else "not met"
        yield name, dtype, theirs, ours, kept
        jax.clear_caches()


def cost(fn, *args):
    step = h100.compiled(jax.value_and_grad(fn), *args)
    seconds = sum(kernel.seconds for kernel in roofline.kernels(step.as_text()))
    return np.array([1e3 * seconds, step.memory_analysis().temp_size_in_bytes / 1e6])


def speed(name):
    checkpoint = public.CHECKPOINTS[name]
    model = checkpoint.model(load_weights=False)
    args = public.weights(model), checkpoint.batch(checkpoint.large)
    loss = lambda *args: checkpoint.loss(model, training=True)(*args)[0]
    fusions = jf.amp.explain(jf.autocast(loss), *args).fusions
    fused = [fusion.fused for fusion in fusions if fusion.kind == "attention"]
    time, memory = plain = cost(loss, *args)
    ratios = (cost(jf.autocast(loss, d, **options), *args) / plain for d, options in DTYPES.items())
    cells = ("{:.2f}, {:.2f}".format(*ratio) for ratio in ratios)
    yield name, f"{sum(fused)} of {len(fused)}", f"{time:.0f} ms, {memory:,.0f} MB", *cells


TABLES = {
    "accuracy": (accuracy, "Dtype", "Cast everything", "Autocast", "Kept by tune"),
    "speed": (speed, "Attentions fused", "float32", *DTYPES),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    some = functools.partial(parser.add_argument, nargs="+")
    some("--models", choices=public.CHECKPOINTS, default=public.CHECKPOINTS)
    some("--tables", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    for title in arguments.tables:
        rows, *headings = TABLES[title]
        every = (row for name in arguments.models for row in rows(name))
        print_table(title, ("Model", *headings), every)
