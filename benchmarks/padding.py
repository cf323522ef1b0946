"""Time a loss and its gradient on a padded batch, with and without `unpad`.

One peer is the same GPT-2 unpadded by hand: each example runs at its own length, and the head runs
on the labelled tokens alone. It has to be compiled again for every batch. The others are that model
in PyTorch on the CPU, if that is installed: eager, compiled, and unpadded by hand.
"""

import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxform as jf
from jaxform.train import TrainStep
from measure import best_times, error, flat, gpt2, print_table

VOCABULARY = 8192
# The examples in a batch, their padded length, and the model's width and depth.
SIZES = (4, 128, 128, 2), (8, 512, 256, 3)


def batch(examples, length, seed=0):
    """Tokens, and labels for the last three fifths of each example. Lengths are log-normal."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(length / 3), 0.6, (examples, 1)).clip(8, length).astype(int)
    lengths[0] = length  # A batch is padded to its longest example.
    tokens, positions = rng.integers(0, VOCABULARY, (examples, length)), np.arange(length)
    has_label = (positions >= lengths * 2 // 5) & (positions < lengths)
    return np.int32(tokens), np.int32(np.where(has_label, np.roll(tokens, -1, 1), -100))


def losses(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels.clip(0)[..., None], -1)[..., 0]


def padded_loss(params, tokens, labels):
    return losses(gpt2.forward(params, tokens), labels).mean(where=labels >= 0)


def unpadded_by_hand(known_labels):
    spans = [(kept[0], kept[-1] + 1) for kept in map(np.flatnonzero, known_labels >= 0)]

    def loss(params, tokens, labels):
        hidden = []
        for example, (start, stop) in zip(tokens, spans, strict=True):
            x = params["wte"][example[:stop]] + params["wpe"][:stop]
            for layer in params["blocks"]:
                x = gpt2.block(layer, x)
            hidden.append(x[start:])
        logits = gpt2.layer_norm(params["ln"], jnp.concatenate(hidden)) @ params["wte"].T
        return losses(logits, labels[known_labels >= 0]).mean()

    return loss


def torch_steps(params, tokens, labels):
    """By name, functions that give the gradients in the order of the parameters' leaves."""
    torch = importlib.import_module("torch")
    nn = torch.nn.functional
    p = jax.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), params)
    lengths = [kept[-1] + 1 for kept in map(np.flatnonzero, labels >= 0)]
    tokens, labels = torch.tensor(tokens).long(), torch.tensor(labels).long()
    linear = lambda layer, x: x @ layer["w"] + layer["b"]
    norm = lambda layer, x: nn.layer_norm(x, x.shape[-1:], layer["w"], layer["b"])

    def attend(qkv):
        heads = (x.unflatten(-1, (-1, gpt2.HEAD_SIZE)).transpose(1, 2) for x in qkv.chunk(3, -1))
        return nn.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)

    def hidden(x, attend):
        for block in p["blocks"]:
            x = x + linear(block["out"], attend(linear(block["qkv"], norm(block["ln1"], x))))
            inner = nn.gelu(linear(block["up"], norm(block["ln2"], x)), approximate="tanh")
            x = x + linear(block["down"], inner)
        return norm(p["ln"], x)

    def padded():
        x = hidden(nn.embedding(tokens, p["wte"]) + p["wpe"], attend)
        return nn.cross_entropy(x.flatten(0, 1) @ p["wte"].T, labels.flatten())

    def packed():
        is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
        x = nn.embedding(tokens[is_real], p["wte"]) + p["wpe"][is_real.nonzero()[:, 1]]
        each = lambda qkv: torch.cat([*map(attend, qkv.split(lengths, 1))], 1)
        x, kept = hidden(x[None], each)[0], labels[is_real]
        return nn.cross_entropy(x[kept >= 0] @ p["wte"].T, kept[kept >= 0])

    def step(loss):
        return lambda: [x.numpy() for x in torch.autograd.grad(loss(), jax.tree.leaves(p))]

    return {
        "PyTorch": step(padded),
        "PyTorch, compiled": step(torch.compile(padded)),
        "PyTorch, unpadded by hand": step(packed),
    }


def rows(examples, length, width, depth):
    tokens, labels = batch(examples, length)
    params = gpt2.random_params(VOCABULARY, width, depth=depth, context=length)
    args = jax.device_put((params, tokens, labels))
    count = lambda: jf.live_rows(padded_loss, *args)
    unpadded = jf.unpad(padded_loss, count())
    contenders = {
        "plain JAX": padded_loss,
        "`fuse`": jf.fuse(padded_loss),
        "unpadded by hand": unpadded_by_hand(labels),
        "`unpad`": unpadded,
        "`fuse` of `unpad`": jf.fuse(unpadded),
        "`autocast` of `unpad`": jf.autocast(unpadded),
    }
    steps = {name: jax.jit(jax.value_and_grad(fn)) for name, fn in contenders.items()}
    runs = {name: lambda step=step: step(*args)[1] for name, step in steps.items()}
    if importlib.util.find_spec("torch"):
        runs |= torch_steps(params, tokens, labels)
    gradients = {name: flat(run()) for name, run in runs.items()}
    times = best_times(runs | {"`live_rows` alone": count}, rounds=5)
    title = f"{examples} x {length}, {(labels >= 0).mean():.0%} labelled"
    for name, seconds in times.items():
        off = error(gradients[name], gradients["plain JAX"]) if name in gradients else ""
        yield title, name, f"{1e3 * seconds:.1f}", f"{seconds / times['plain JAX']:.3f}", off


def training(examples, length, width, depth, steps=200):
    """How many programs `TrainStep` needs for many batches, and how long a few of those take."""
    params = gpt2.random_params(VOCABULARY, width, depth=depth, context=length)
    batches = [batch(examples, length, seed) for seed in range(steps)]
    loss = lambda params, batch: padded_loss(params, *batch)
    for name, unpad in (("padded", False), ("by default", None)):
        step = TrainStep(loss, optax.adam(1e-4), unpad=unpad)
        state, seconds, programs = step.init(params), [], set()
        for each in batches:
            programs.add(step.lower(state, each).compile().cost_analysis()["flops"])
        for each in batches[:9]:
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, each))
            seconds.append(time.perf_counter() - start)
        # Once a step has been lowered, little but the counting is left of that.
        (counting,) = best_times({name: functools.partial(step.lower, state, each)}).values()
        cells = len(programs), f"{1e3 * np.median(seconds):.1f}", f"{1e3 * counting:.1f}"
        yield f"{examples} x {length}", name, *cells


if __name__ == "__main__":
    headings = "Batch", "Program", "ms", "Over plain JAX", "Gradient's error"
    print_table("Times are measured", headings, (row for size in SIZES for row in rows(*size)))
    headings = "Batch", "`TrainStep`", "Programs", "Median ms", "ms to count and look up"
    print_table("Training", headings, (row for size in SIZES for row in training(*size)))
