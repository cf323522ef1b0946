"""Autocast's error and memory on the real distilgpt2. It downloads the model."""

import functools
import os
import time

import jax
import jax.numpy as jnp

import jaxform as jf
from measure import error, flat, gpt2, print_table


def cast_everything(fn, dtype):
    return lambda params, tokens: fn(jax.tree.map(lambda x: x.astype(dtype), params), tokens)


APPROACHES = {"cast everything": cast_everything, "autocast": jf.autocast}


def errors(params):
    tokens = jnp.array(gpt2.TOKENS)

    def results(forward, loss):
        gradient = jax.grad(lambda *args: 1024 * loss(*args).astype(jnp.float32))
        return [flat(jax.jit(fn)(params, tokens)) for fn in (forward, gradient)]

    with jax.default_matmul_precision("highest"):
        exact = results(gpt2.forward, gpt2.loss)
    for dtype in ("bfloat16", "float16"):
        for name, wrap in APPROACHES.items():
            found = results(*(wrap(fn, jnp.dtype(dtype)) for fn in (gpt2.forward, gpt2.loss)))
            yield dtype, name, *(error(a, b) for a, b in zip(found, exact, strict=True))


def memory(params):
    tokens = jnp.zeros((8, 512), int)
    for layers in ("unrolled", "scanned"):
        loss = functools.partial(gpt2.loss, scan=layers == "scanned")
        wrapped = {name: wrap(loss, jnp.bfloat16) for name, wrap in APPROACHES.items()}
        for name, fn in {"float32": loss, **wrapped}.items():
            step = jax.jit(jax.value_and_grad(fn)).lower(params, tokens).compile()
            kept = jf.amp.explain(fn, params, tokens).stored_bytes
            peak = step.memory_analysis().temp_size_in_bytes
            yield layers, name, *(f"{size / 1e6:,.0f} MB" for size in (kept, peak))


def tuning(params):
    tokens = jnp.array(gpt2.TOKENS)

    def seconds(work):
        jax.clear_caches()
        start = time.perf_counter()
        return jax.block_until_ready(work()), time.perf_counter() - start

    _, step = seconds(lambda: jax.jit(jax.value_and_grad(jf.autocast(gpt2.loss)))(params, tokens))
    for tolerance in (1e-2, 1e-3):
        tune = functools.partial(jf.amp.tune, gpt2.forward, params, tokens, tolerance=tolerance)
        report, took = seconds(tune)
        kept = f"{len(report.keep)} of {len(report.products)}"
        yield f"{tolerance:g}", kept, f"{report.error:.1e}", f"{took:.0f} s", f"{took / step:.1f}x"


if __name__ == "__main__":
    # Otherwise XLA may skip some roundings, which flatters every approach.
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
    weights = gpt2.load_params()
    print_table("Error", ("Dtype", "Approach", "Logits", "Gradient"), errors(weights))
    headings = "Tolerance", "Kept", "Error", "Time", "Over one compile and step"
    print_table("Tuning the logits in bfloat16", headings, tuning(weights))
    headings = "Layers", "Approach", "Residuals", "Compiled peak"
    print_table("A bfloat16 step on 8 x 512 tokens", headings, memory(weights))
