"""Greedy decoding from distilgpt2 with a cache of keys and values, written in plain float32."""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax import lax

import gpt2
import jaxform as jf


def attend(p, x, cache, position):
    heads = len(x), -1, p.get("head_size", gpt2.HEAD_SIZE)
    q, k, v = (part.reshape(heads) for part in jnp.split(gpt2.linear(p["qkv"], x), 3, -1))
    keys, values = (old.at[:, position].set(new) for old, new in zip(cache, (k, v), strict=True))
    scores = jnp.einsum("bhd,bthd->bht", q, keys) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[1]) <= position, scores, -jnp.inf))
    mixed = jnp.einsum("bht,bthd->bhd", weights, values).reshape(x.shape)
    return gpt2.linear(p["out"], mixed), (keys, values)


def step(params, tokens, caches, position):
    """The logits after one more token of each sequence, and the new caches."""
    x, caches = params["wte"][tokens] + params["wpe"][position], list(caches)
    for i, p in enumerate(params["blocks"]):
        attended, caches[i] = attend(p, gpt2.layer_norm(p["ln1"], x), caches[i], position)
        x += attended
        hidden = jax.nn.gelu(gpt2.linear(p["up"], gpt2.layer_norm(p["ln2"], x)))
        x += gpt2.linear(p["down"], hidden)
    return gpt2.layer_norm(params["ln"], x) @ params["wte"].T, caches


def empty_caches(params, batch, length):
    size = params["blocks"][0].get("head_size", gpt2.HEAD_SIZE)
    empty = jnp.zeros((batch, length, params["wte"].shape[1] // size, size))
    return [(empty, empty)] * len(params["blocks"])


def generate(params, prompts, count):
    """`count` tokens after each prompt, in one compiled loop."""
    batch, given = prompts.shape

    def advance(carry, position):
        chosen, caches = carry
        tokens = jnp.where(position < given, prompts[:, position], chosen)
        logits, caches = step(params, tokens, caches, position)
        return (logits.argmax(-1), caches), logits.argmax(-1)

    start = prompts[:, 0], empty_caches(params, batch, given + count)
    return lax.scan(advance, start, jnp.arange(given + count - 1))[1][given - 1 :].T


def stream(params, prompt, count):
    """The same for one prompt, from a Python loop that yields each token as it comes."""
    fast, caches = jax.jit(jf.autocast(step)), empty_caches(params, 1, len(prompt) + count)
    params, *_ = jf.amp.round_arguments(fast, params, prompt[:1], caches, 0)
    for position in range(len(prompt) - 1):
        _, caches = fast(params, prompt[position, None], caches, position)
    token = prompt[-1:]
    for position in range(len(prompt) - 1, len(prompt) - 1 + count):
        logits, caches = fast(params, token, caches, position)
        yield (token := logits.argmax(-1)).item()


if __name__ == "__main__":
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The ferry left the harbour, and")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(gpt2.fetch("tokenizer.json"))
    if not (ids := tokenizer.encode(options.prompt).ids) or len(ids) + options.tokens > 1024:
        parser.error("The prompt needs a token, and with the new ones may have at most 1,024.")
    decode = jax.jit(jf.autocast(functools.partial(generate, count=options.tokens)))
    print(tokenizer.decode(ids + decode(gpt2.load_params(), jnp.array([ids]))[0].tolist()))
