"""The time and memory that converting distilgpt2 to ONNX takes. It downloads the model."""

import resource
import sys
import time

import jax
import jax.numpy as jnp

import jaxform as jf
from jaxform.export import to_onnx
from measure import gpt2, print_table


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def rows(before):
    params = jax.block_until_ready(gpt2.load_params())
    weights = sum(x.nbytes for x in jax.tree.leaves(params))
    for dtype in ("float32", "float16"):
        fn, start = (
            jf.autocast(lambda tokens: gpt2.forward(params, tokens), dtype),
            time.perf_counter(),
        )
        nodes = len(to_onnx(fn, jnp.zeros((1, 128), int), batch_axes=0).graph.node)
        yield (
            dtype,
            f"{time.perf_counter() - start:.1f} s",
            f"{(peak_bytes() - before) / weights:.2f}x",
            nodes,
        )


if __name__ == "__main__":
    to_onnx(jnp.sin, jnp.ones(1))
    print_table(
        "distilgpt2 to ONNX",
        ("Dtype", "Time", "Peak memory over its weights'", "Nodes"),
        rows(peak_bytes()),
    )
