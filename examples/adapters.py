"""Fine-tune distilgpt2's bfloat16 weights with LoRA on four devices, and resume the run."""

import argparse
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from tokenizers import Tokenizer

import gpt2
from jaxform.train import TrainStep

DEVICES, LENGTH, RANK = 4, 32, 4


def with_adapters(params):
    def adapted(index, block):
        inputs, outputs = block["qkv"]["w"].shape
        down = jax.random.normal(jax.random.key(index), (inputs, RANK)) / inputs**0.5
        lora = {"down": down, "up": jnp.zeros((RANK, outputs))}
        return {**block, "qkv": {**block["qkv"], "lora": lora}}

    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    return {**half, "blocks": [adapted(*each) for each in enumerate(half["blocks"])]}


def loss(params, batch):
    """The mean over the tokens that are not padding. The upcast weights are never stored."""
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    return gpt2.padded_loss(wide, batch)


def padded(sentences):
    lengths = np.array([min(len(ids), LENGTH) for ids in sentences])
    tokens = np.array([(ids + [0] * LENGTH)[:LENGTH] for ids in sentences], np.int32)
    return {"tokens": tokens, "is_real": np.arange(LENGTH) < lengths[:, None]}


def train(params, sentences, steps, folder):
    """Half the steps, a checkpoint, and the other half from it. Gives the held-out losses."""
    mesh = jax.make_mesh((DEVICES,), ("data",))
    options = {"mesh": mesh, "sharding": "fsdp", "trainable": "*lora*", "microbatches": 2}
    step = TrainStep(loss, optax.adam(2e-3), **options)
    held_out, rest = padded(sentences[: 2 * DEVICES]), sentences[2 * DEVICES :]
    state, losses = step.init(params), []

    def advance(state, count):
        for _ in range(count):
            chosen = np.random.default_rng(int(state.step)).choice(len(rest), 2 * DEVICES)
            state, metrics = step(state, padded([rest[i] for i in chosen]))
            print(f"step {state.step}: loss {metrics.loss:.3f}")
        losses.append(float(step.evaluate(state, held_out).loss))
        print(f"held-out loss {losses[-1]:.3f}")
        return state

    state = advance(advance(state, 0), steps // 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(folder / "run", step.init(jax.eval_shape(lambda: params)))
    print(f"resumed at step {state.step}")
    advance(state, steps - steps // 2)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    tokenizer = Tokenizer.from_file(gpt2.fetch("tokenizer.json")).compile()
    text = pathlib.Path(__file__).with_name("harbour.txt").read_text(encoding="utf-8")
    sentences = [
        tokenizer.encode(" ".join(part.split()) + ".").ids for part in text.split(".")[:-1]
    ]
    with tempfile.TemporaryDirectory() as folder:
        params = with_adapters(gpt2.load_params())
        train(params, sentences, parser.parse_args().steps, pathlib.Path(folder))


if __name__ == "__main__":
    main()
