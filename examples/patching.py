"""Read and patch the activations of distilgpt2's scanned layers.

Two prompts differ in one word. Copying that word's activations from one run to the other, after
each layer in turn, shows how late in the model the word can still change the prediction.
"""

import argparse

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

import gpt2
from jaxform.harvest import call_and_reap, plant, sow

PROMPT, WORDS, ANSWERS = (
    "In {}, the people speak fluent",
    ("France", "Germany"),
    (" French", " German"),
)


def block(p, x):
    """A layer whose result can be read, and to which a change can be added."""
    x = sow(gpt2.block(p, x), tag="probe", name="stream", mode="append")
    return x + sow(jnp.zeros_like(x), tag="probe", name="change", mode="append")


def preference(params, tokens, answers):
    """How much likelier the first answer is than the second, as a difference of logits."""
    logits = gpt2.forward(params, tokens, scan=True, block=block)[-1, answers]
    return logits[0] - logits[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder with model.safetensors and tokenizer.json")
    folder = parser.parse_args(argv).model
    params, tokenizer = (
        gpt2.load_params(folder),
        Tokenizer.from_file(gpt2.fetch("tokenizer.json", folder)),
    )
    encode = lambda text: jnp.array(tokenizer.compile().encode(text).ids)
    first, second = (encode(PROMPT.format(word)) for word in WORDS)
    answers = jnp.concatenate([*map(encode, ANSWERS)])

    read = jax.jit(call_and_reap(preference, tag="probe", allowlist=["stream"]))
    (high, source), (low, target) = read(params, first, answers), read(params, second, answers)
    print(f"Reaped {source['stream'].shape}: layers, tokens, features.")
    print(f"Preference for{ANSWERS[0]}: {high:+.2f} after {WORDS[0]}, {low:+.2f} after {WORDS[1]}.")

    patched = jax.jit(plant(preference, tag="probe"))
    difference = (source["stream"] - target["stream"]) * (first != second)[:, None]
    results = []
    for layer in range(len(difference)):
        change = jnp.zeros_like(difference).at[layer].set(difference[layer])
        results.append(float(patched({"change": change}, params, second, answers)))
        print(f"With {WORDS[0]} patched in after layer {layer}: {results[-1]:+.2f}")
    return float(high), float(low), results


if __name__ == "__main__":
    main()
