"""Greedy decoding with a derived cache, beside one that is written by hand.

The loop is compiled for an H100, and its time is estimated from its kernels. `--clock` times
smaller models on this machine instead.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import h100
import jaxform as jf
import roofline
from measure import best_times, print_table

DEPTH = 4
# The batch, the cache's length, the width, the size of a head, the vocabulary, and the new tokens.
ON_H100 = 8, 2048, 2048, 128, 32000, 256
ON_CPU = (1, 128, 128, 32, 1000, 100), (4, 1024, 512, 64, 8192, 256), (2, 8192, 256, 64, 8192, 256)


def norm(x):
    y = x.astype(jnp.float32)
    return (y * lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def network(head, params, tokens, attend):
    x = params["table"][tokens]
    for i, p in enumerate(params["layers"]):
        heads = (norm(x) @ p["qkv"]).reshape(*tokens.shape, -1, head).swapaxes(1, 2)
        x += attend(i, *jnp.split(heads, 3, 1)).swapaxes(1, 2).reshape(x.shape) @ p["out"]
        x += jax.nn.gelu(norm(x) @ p["up"]) @ p["down"]
    return jnp.matmul(norm(x), params["head"], preferred_element_type=jnp.float32)


def attention(q, k, v, is_seen):
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
    return jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)).astype(v.dtype) @ v


def greedily(step, cache, tokens, count):
    def advance(carry, _):
        logits, cache = step(*carry)
        return (cache, logits.argmax(-1)), logits.argmax(-1)

    return lax.scan(advance, (cache, tokens), length=count)[1]


def by_hand(dtype, size, params, tokens):
    batch, length, width, head, _, count = size
    params = jax.tree.map(lambda w: w.astype(dtype), params)

    def step(cache, tokens):
        position, layers = cache[0], list(cache[1])

        def attend(i, q, *new):
            pairs = zip(layers[i], new, strict=True)
            layers[i] = [lax.dynamic_update_slice_in_dim(*pair, position, 2) for pair in pairs]
            return attention(q, *layers[i], jnp.arange(length) <= position)

        return network(head, params, tokens, attend), (position + 1, layers)

    empty = jnp.zeros((batch, width // head, length, head), dtype)
    return greedily(step, (0, [[empty, empty]] * DEPTH), tokens, count)


def derived(size, params, tokens):
    batch, length, _, head, _, count = size
    attend = lambda _, *qkv: attention(*qkv, jnp.tri(length, dtype=bool))
    decoder = jf.incremental(functools.partial(network, head, attend=attend), (None, 1), 1)
    cache = decoder.init(params, jax.ShapeDtypeStruct((batch, length), tokens.dtype))
    return greedily(lambda cache, tokens: decoder(cache, params, tokens), cache, tokens, count)


def arguments(size, weight):
    batch, _, width, _, words, _ = size
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layer = lambda: {name: weight(a * width, b * width) for name, (a, b) in sides.items()}
    params = {"table": weight(words, width), "head": weight(width, words)}
    return params | {"layers": [layer() for _ in range(DEPTH)]}, jnp.arange(batch)[:, None]


def contenders(size):
    plain, ours = functools.partial(by_hand, jnp.float32, size), functools.partial(derived, size)
    return {
        "by hand": plain,
        "by hand, in bfloat16": functools.partial(by_hand, jnp.bfloat16, size),
        "by hand, under autocast": jf.autocast(plain),
        "derived": ours,
        "derived, under autocast": jf.autocast(ours),
    }


def estimated():
    args = arguments(ON_H100, lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32))
    for name, fn in contenders(ON_H100).items():
        loop = h100.compiled(fn, *args)
        seconds = sum(kernel.seconds for kernel in roofline.kernels(loop.as_text()))
        yield (
            name,
            f"{1e3 * seconds:.0f}",
            f"{loop.memory_analysis().temp_size_in_bytes / 1e6:,.0f}",
        )


def measured(size):
    rng = np.random.default_rng(0)
    args = arguments(size, lambda *s: jnp.asarray(rng.standard_normal(s, np.float32) / s[0] ** 0.5))
    loops = {name: jax.jit(contenders(size)[name]) for name in ("by hand", "derived")}
    runs = {name: functools.partial(loop, *args) for name, loop in loops.items()}
    agreement = np.mean(runs["by hand"]() == runs["derived"]())
    times = (f"{1e3 * seconds / size[-1]:.3f}" for seconds in best_times(runs, 3).values())
    return f"{size[0]} x {size[1]}, width {size[2]}", *times, f"{agreement:.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clock", action="store_true")
    if parser.parse_args().clock:
        headings = "Cache", "By hand", "Derived", "Equal tokens"
        print_table("Measured ms for a token", headings, map(measured, ON_CPU))
    else:
        print_table("Estimated for an H100", ("Cache", "ms", "Compiled peak, MB"), estimated())
