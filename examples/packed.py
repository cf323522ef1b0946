"""Train a small language model on packed documents, at a length that float32 could not hold.

The model is the plain maths: a whole mask, whole scores and whole logits. `TrainStep` runs it under
autocast, which computes them one block at a time, and skips the blocks between two documents.
"""

import argparse
import os
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxform.train import TrainStep

WIDTH, HEADS, DEPTH, BYTES = 128, 2, 2, 256


def pack(length, seed):
    """One sequence of excerpts from a text, and the number of each byte's excerpt."""
    text = np.frombuffer(pathlib.Path(__file__).with_name("harbour.txt").read_bytes(), np.uint8)
    rng = np.random.default_rng(seed)
    documents = np.cumsum(rng.random(length) < 1 / 150, dtype=np.int32)
    starts = rng.integers(len(text), size=documents[-1] + 1)
    return text[(starts[documents] + np.arange(length)) % len(text)].astype(np.int32), documents


def init(key):
    keys = iter(jax.random.split(key, 2 + 4 * DEPTH))

    def matrix(rows, columns):
        return jax.random.normal(next(keys), (rows, columns)) / rows**0.5

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: matrix(rows * WIDTH, columns * WIDTH) for name, (rows, columns) in shapes.items()}
        for _ in range(DEPTH)
    ]
    return {"embed": 10 * matrix(BYTES, WIDTH), "layers": layers, "head": matrix(WIDTH, BYTES)}


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def token_losses(params, tokens, documents):
    """Each byte sees the earlier ones of its own document, and prefers the near ones (ALiBi)."""
    position = jnp.arange(len(tokens))
    distance = position[:, None] - position
    is_seen = (distance >= 0) & (documents[:, None] == documents)
    bias = -(4.0 ** -jnp.arange(HEADS))[:, None, None] * distance

    x = params["embed"][tokens]
    for layer in params["layers"]:
        q, k, v = (y.reshape(len(x), HEADS, -1) for y in jnp.split(norm(x) @ layer["qkv"], 3, -1))
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5 + bias
        weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
        x += jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(norm(x) @ layer["up"]) @ layer["down"]
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])


def loss(params, batch):
    (tokens,), (documents,) = batch
    continues = documents[1:] == documents[:-1]
    return jnp.sum(token_losses(params, tokens, documents) * continues) / continues.sum()


def working_memory(step, state, batch):
    return step.lower(state, batch).compile().memory_analysis().temp_size_in_bytes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=65536, help="the bytes in each step")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(argv)
    if options.length < 2 or options.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")

    batches = [[x[None] for x in pack(options.length, seed)] for seed in range(options.steps)]
    params, optimizer = init(jax.random.key(0)), optax.adam(3e-3)
    plain, step = (TrainStep(loss, optimizer, dtype=t) for t in (jnp.float32, jnp.bfloat16))
    whole, tiled = (working_memory(s, s.init(params), batches[0]) for s in (plain, step))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"A step on {options.length:,} tokens needs {whole / 1e9:.2f} GB in plain float32,")
    print(f"and {tiled / 1e9:.2f} GB under autocast. This machine has {installed / 1e9:.0f} GB.")

    state, losses = step.init(params), []
    for i, batch in enumerate(batches, 1):
        start = time.perf_counter()
        state, metrics = step(state, batch)
        losses.append(float(metrics.loss))
        print(f"step {i}: loss {losses[-1]:.3f}, {time.perf_counter() - start:.1f} s", flush=True)
    return losses, whole, tiled


if __name__ == "__main__":
    main()
