"""What FP8 on every layer costs distilgpt2 in accuracy. It downloads the model."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxform as jf
from jaxform.train import TrainStep
from measure import error, flat, gpt2, print_table

LENGTH, STEPS = 128, 20
OPTIONS = {"float32": {}, "bfloat16": {}, "float8_e4m3fn": {"force": "*"}}


def gradient(params, dtype):
    loss = jf.autocast(gpt2.loss, dtype, **OPTIONS[dtype])
    return flat(jax.jit(jax.grad(loss))(params, jnp.array(gpt2.TOKENS)))


def fine_tuned(params, dtype, tokens):
    """The loss on the last fifth of the tokens, in float32, after training on the rest."""
    training, held_out = np.split(tokens, [len(tokens) * 4 // 5])
    step = TrainStep(gpt2.loss, optax.adam(2e-5), dtype=dtype, **OPTIONS[dtype])
    state = step.init(params)
    for start in np.random.default_rng(0).integers(len(training) - LENGTH, size=STEPS):
        state, _ = step(state, training[None, start : start + LENGTH])
    return [f"{jax.jit(gpt2.loss)(p, held_out):.4f}" for p in (params, state.params)]


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
    text = pathlib.Path(gpt2.__file__).with_name("harbour.txt").read_text(encoding="utf-8")
    tokens = np.array(Tokenizer.from_file(gpt2.fetch("tokenizer.json")).compile().encode(text).ids)
    params = gpt2.load_params()
    exact = gradient(params, "float32")
    print_table(
        f"{STEPS} steps of Adam on {LENGTH} tokens",
        ("Dtype", "Error of the gradient", "Held-out loss before", "After"),
        [(d, error(gradient(params, d), exact), *fine_tuned(params, d, tokens)) for d in OPTIONS],
    )
