"""Fine-tune distilgpt2 on padded paragraphs, in plain JAX and with jaxform, and compare the runs.

By default the text is Python's language reference, which comes with Python.
"""

import argparse
import functools
import pathlib
import re
import sys
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer
from tqdm import tqdm

import gpt2
import jaxform as jf
from jaxform.train import TrainStep

PLAIN = "plain JAX"
COLUMNS = PLAIN, "float32", "bfloat16", "float16"
FILES = "tokenizer.json", "model.safetensors", "config.json"
CONTEXT = 1024


def load(folder):
    """The model's parameters, a function from text to tokens, and a learning rate."""
    try:
        paths = [gpt2.fetch(name, folder) for name in FILES]
    except Exception as error:  # The hub's client raises many kinds, one for each way to fail.
        print(f"Could not download distilgpt2 ({type(error).__name__}); is the network down?")
        print("Training a small fresh model on the text's bytes instead.")
        params = gpt2.random_params(256, 128, depth=2, context=CONTEXT)
        return params, lambda text: list(text.encode()), 1e-3
    for path in paths:
        if not pathlib.Path(path).is_file():
            sys.exit(f"{path} is missing. The folder must hold a GPT-2 model from Hugging Face.")
    tokenizer = Tokenizer.from_file(paths[0]).compile()
    return gpt2.load_params(folder), lambda text: tokenizer.encode(text).ids, 5e-5


def paragraphs(text):
    return [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]


def reference_prose():
    """Its paragraphs of running text, without the headings, grammar and code."""
    is_prose = lambda paragraph: re.fullmatch(r"[A-Z][^|=]{80,}\.", paragraph)
    return [*filter(is_prose, dict.fromkeys(paragraphs("\n\n".join(topics.values()))))]


def batches_of(examples, steps, size, length):
    """Random batches, in which each example is padded to `length`."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        chosen = [examples[i] for i in rng.choice(len(examples), size, len(examples) < size)]
        tokens = np.int32([ids + [0] * (length - len(ids)) for ids in chosen])
        is_real = np.arange(length) < np.array([[len(ids)] for ids in chosen])
        yield {"tokens": tokens, "is_real": is_real}


def plain_step(optimizer):
    """The step as it is written without jaxform."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        params, opt_state = state
        loss, grads = jax.value_and_grad(gpt2.padded_loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return step


def train(params, batches, rate, name):
    """One column of the table."""
    optimizer = optax.adam(rate)
    if name == PLAIN:
        step = plain_step(optimizer)
        state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    else:
        scale = jf.LossScale(2.0**10) if name == "float16" else None
        step = TrainStep(gpt2.padded_loss, optimizer, dtype=name, loss_scale=scale)
        state = step.init(params)
    column, seconds = {}, []
    for i, batch in enumerate(tqdm(batches, desc=f"{name:>9}", unit="step")):
        state, result = step(state, batch)
        loss, is_skipped = (result, False) if name == PLAIN else (result.loss, result.skipped)
        column[f"loss at step {i + 1}"] = f"{loss:.4f}" + "*" * bool(is_skipped)
    # A batch may need a program of another size, so the steps that are timed repeat one.
    for _ in range(2):
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batches[0]))
        seconds.append(time.perf_counter() - start)
    memory = step.lower(state, batches[0]).compile().memory_analysis().temp_size_in_bytes
    column["working memory of a step"] = f"{memory / 1e6:.1f} MB"
    column["time of a step"] = f"{min(seconds):.2f} s"
    return column


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file of paragraphs")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--length", type=int, default=128, help="the tokens that an example is padded to"
    )
    parser.add_argument("--batch", type=int, default=16, help="the examples in each step")
    options = parser.parse_args(argv)
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    if options.length < 2:
        parser.error("--length must be at least 2")
    try:
        text = options.text and options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    params, encode, rate = load(options.model)
    length = min(options.length, len(params["wpe"]))
    encoded = map(encode, paragraphs(text) if options.text else reference_prose())
    # A long paragraph gives several examples. One token alone has nothing to predict.
    examples = [ids[i : i + length] for ids in encoded for i in range(0, len(ids) - 1, length)]
    if not examples:
        parser.error(f"{options.text} holds no text to learn from")
    batches = [*batches_of(examples, options.steps, options.batch, length)]
    columns = [train(params, batches, rate, name) for name in COLUMNS]
    print(f"\n{'':40}{'jaxform':^36}")
    print(f"{'':28}" + "".join(f"{name:>12}" for name in COLUMNS))
    for row in columns[0]:
        print(f"{row:28}" + "".join(f"{column[row]:>12}" for column in columns))
    if any("*" in cell for column in columns for cell in column.values()):
        print("* The gradients overflowed, so the step was skipped and the loss scale halved.")
    device = jax.devices()[0]
    is_real = batches[0]["is_real"]
    print(f"\nMeasured on this machine's {device.device_kind}, with the first batch.")
    print(f"It has {options.batch} examples of {length} tokens, and {is_real.mean():.0%} are real.")
    if device.platform == "cpu":
        print("A CPU gains no speed from half precision unless it has bfloat16 instructions.")


if __name__ == "__main__":
    main()
