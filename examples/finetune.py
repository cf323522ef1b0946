"""Fine-tune distilgpt2 for a few steps in float32 and under autocast, and compare the runs."""

import argparse
import pathlib
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer
from tqdm import tqdm

import gpt2
import jaxform as jf
from jaxform.train import TrainStep

DTYPES = ("float32", "bfloat16", "float16")
FILES = "tokenizer.json", "model.safetensors", "config.json"
CONTEXT = 1024


def load(folder, text):
    """The model's parameters, the text's tokens and a learning rate."""
    try:
        paths = [gpt2.fetch(name, folder) for name in FILES]
    except Exception as error:  # The hub's client raises many kinds, one for each way to fail.
        print(f"Could not download distilgpt2 ({type(error).__name__}); is the network down?")
        print("Training a small fresh model on the text's bytes instead.")
        return gpt2.random_params(256, 128, depth=2, context=CONTEXT), list(text.encode()), 1e-3
    for path in paths:
        if not pathlib.Path(path).is_file():
            sys.exit(f"{path} is missing. The folder must hold a GPT-2 model from Hugging Face.")
    tokenizer = Tokenizer.from_file(paths[0]).compile()
    return gpt2.load_params(folder), tokenizer.encode(text).ids, 5e-5


def train(params, batches, rate, dtype):
    """One column of the table."""
    scale = jf.LossScale(2.0**10) if dtype == "float16" else None
    step = TrainStep(gpt2.loss, optax.adam(rate), dtype=dtype, loss_scale=scale)
    state, column, seconds = step.init(params), {}, []
    memory = step.lower(state, batches[0]).compile().memory_analysis().temp_size_in_bytes
    for i, batch in enumerate(tqdm(batches, desc=f"{dtype:>8}", unit="step")):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - start)
        column[f"loss at step {i + 1}"] = f"{metrics.loss:.4f}" + "*" * bool(metrics.skipped)
    report = jf.amp.explain(jf.autocast(gpt2.loss, dtype), params, batches[0])
    column["matmul work in half"] = f"{report.half_share:.0%}"
    for kind in ("attention", "cross-entropy"):
        column[f"fused {kind}"] = str(
            sum(f.calls for f in report.fusions if f.fused and f.kind == kind)
        )
    column["kept for the backward pass"] = f"{report.stored_bytes / 1e6:.1f} MB"
    column["working memory of a step"] = f"{memory / 1e6:.1f} MB"
    column["time of the fastest step"] = f"{min(seconds):.2f} s"
    return column


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    own_text = pathlib.Path(__file__).with_name("harbour.txt")
    parser.add_argument("--model", help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("--text", type=pathlib.Path, default=own_text, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=CONTEXT, help="the tokens in each step")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.length < 2:
        parser.error("--length must be at least 2")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    if not text.strip():
        parser.error(f"{options.text} holds no text")

    params, tokens, rate = load(options.model, text)
    length = min(options.length, len(params["wpe"]))
    batches = jnp.asarray(np.resize(tokens, (options.steps, 1, length)))
    columns = [train(params, batches, rate, dtype) for dtype in DTYPES]
    print(f"\n{'':28}" + "".join(f"{dtype:>12}" for dtype in DTYPES))
    for row in columns[0]:
        print(f"{row:28}" + "".join(f"{column[row]:>12}" for column in columns))
    if any("*" in cell for column in columns for cell in column.values()):
        print("* The gradients overflowed, so the step was skipped and the loss scale halved.")
    device = jax.devices()[0]
    print(f"\nMeasured on this machine's {device.device_kind}, with {length} tokens in each step.")
    if device.platform == "cpu":
        print("A CPU gains no speed from half precision unless it has bfloat16 instructions.")


if __name__ == "__main__":
    main()
