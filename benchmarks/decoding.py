"""Greedy decoding with a cache, against code that a specialist has cast to bfloat16.

The loop is compiled for an H100, and its time is estimated from its kernels.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import h100
import jaxform as jf
import roofline
from measure import print_table

BATCH, CACHED, WIDTH, HEADS, DEPTH, WORDS, TOKENS = 8, 2048, 2048, 16, 4, 32000, 256


def norm(x):
    y = x.astype(jnp.float32)
    return (y * lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def layer(p, x, cache, position):
    q, *new = jnp.split((norm(x) @ p["qkv"]).reshape(BATCH, 3 * HEADS, 1, -1), 3, 1)
    keys, values = (
        lax.dynamic_update_slice_in_dim(*pair, position, 2) for pair in zip(cache, new, strict=True)
    )
    scores = jnp.matmul(q, keys.mT, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(CACHED) <= position, scores, -jnp.inf))
    x += (weights.astype(x.dtype) @ values).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(norm(x) @ p["up"]) @ p["down"], (keys, values)


def decode(dtype, params, tokens):
    params = jax.tree.map(lambda w: w.astype(dtype), params)

    def advance(carry, position):
        x, caches = params["table"][carry[0]], list(carry[1])
        for i, p in enumerate(params["layers"]):
            x, caches[i] = layer(p, x, caches[i], position)
        tokens = jnp.matmul(norm(x), params["head"], preferred_element_type=jnp.float32).argmax(-1)
        return (tokens, caches), tokens

    empty = jnp.zeros((BATCH, HEADS, CACHED, WIDTH // HEADS), dtype)
    return lax.scan(advance, (tokens, [(empty, empty)] * DEPTH), jnp.arange(TOKENS))[1]


def row(name, fn):
    weight = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [{k: weight(a * WIDTH, b * WIDTH) for k, (a, b) in sides.items()}] * DEPTH
    params = {"table": weight(WORDS, WIDTH), "head": weight(WIDTH, WORDS), "layers": layers}
    loop = h100.compiled(fn, params, jnp.zeros(BATCH, int))
    seconds = sum(kernel.seconds for kernel in roofline.kernels(loop.as_text()))
    return (
        name,
        f"{1e3 * seconds:.0f} ms",
        f"{loop.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB",
    )


if __name__ == "__main__":
    plain, cast = (functools.partial(decode, dtype) for dtype in (jnp.float32, jnp.bfloat16))
    rows = row("float32", plain), row("specialist", cast), row("autocast", jf.autocast(plain))
    print_table("Estimated for an H100", ("Approach", "Time", "Compiled peak"), rows)
