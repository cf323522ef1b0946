"""Sample from distilgpt2, with a cache that is derived from the function that trains it."""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax import lax

import gpt2
import jaxform as jf

END_OF_TEXT = 50256
decoder = jf.incremental(gpt2.forward, in_axes=(None, 1), out_axes=1)


def generate(params, prompts, key, count, temperature=1.0, stop=END_OF_TEXT):
    """Up to `count` tokens after each prompt. One that has stopped is filled with `stop`."""
    batch, given = prompts.shape

    def sample(step, logits):
        noise = jax.random.gumbel(jax.random.fold_in(key, step), logits[:, -1].shape)
        return (logits[:, -1] + temperature * noise).argmax(-1)

    def has_more(state):
        step, tokens, _ = state
        return (step < count) & (tokens[:, step - 1] != stop).any()

    def advance(state):
        step, tokens, cache = state
        last = tokens[:, step - 1]
        logits, cache = decoder(cache, params, last[:, None])
        chosen = jnp.where(last == stop, stop, sample(step, logits))
        return step + 1, tokens.at[:, step].set(chosen), cache

    cache = decoder.init(params, jax.ShapeDtypeStruct((batch, given + count), prompts.dtype))
    logits, cache = decoder(cache, params, prompts)
    tokens = jnp.full((batch, count), stop).at[:, 0].set(sample(0, logits))
    return lax.while_loop(has_more, advance, (1, tokens, cache))[1]


if __name__ == "__main__":
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The ferry left the harbour, and")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1 or not options.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0.")
    tokenizer = Tokenizer.from_file(gpt2.fetch("tokenizer.json")).compile()
    ids = tokenizer.encode(options.prompt).ids
    if not ids or len(ids) + options.tokens > 1024:
        parser.error("The prompt needs a token, and with the new ones may have at most 1,024.")
    settings = {"count": options.tokens, "temperature": options.temperature}
    run = jax.jit(jf.autocast(functools.partial(generate, **settings)))
    (new,) = run(gpt2.load_params(), jnp.array([ids]), jax.random.key(options.seed)).tolist()
    print(tokenizer.decode(ids + [token for token in new if token != END_OF_TEXT]))
