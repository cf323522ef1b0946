"""Estimates for an H100 of one attention's value and gradient, by each path that it can take."""

import jax
import jax.numpy as jnp

import h100
import jaxform as jf
import roofline
from measure import print_table

BATCH, HEADS = 4, 16


def attend(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).astype(jnp.float32).sum()


def milliseconds(fn, *types):
    step = h100.compiled(jax.value_and_grad(fn, (0, 1, 2)), *types)
    return f"{1e3 * sum(kernel.seconds for kernel in roofline.kernels(step.as_text())):.1f}"


def row(length, width):
    types = [jax.ShapeDtypeStruct((BATCH, length, HEADS, width), jnp.bfloat16)] * 3
    # `fuse` by itself never calls a vendor's kernel.
    paths = attend, jf.fuse(attend), jf.autocast(attend)
    return f"{length:,}", width, *(milliseconds(fn, *types) for fn in paths)


if __name__ == "__main__":
    rows = (row(length, width) for length in (2048, 8192) for width in (64, 128))
    print_table("Estimated milliseconds", ("Tokens", "Head", "Whole", "Tiles", "cuDNN"), rows)
