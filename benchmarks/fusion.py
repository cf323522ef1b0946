"""Time attention and a loss, with their gradients: plain JAX, `fuse`, `autocast` and PyTorch.

Each runs on the default device. PyTorch runs on the CPU, and its column is empty if it is not
installed. It gets `scaled_dot_product_attention`, with the causal flag or a mask array, and
`cross_entropy`. It has no fused kernel for capped scores, so it runs their plain maths.
"""

import argparse
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxform as jf
from measure import best_times, flat, print_table

HEADS, HEAD_SIZE, WINDOW, CAP = 4, 64, 256, 5.0
TOKENS, WIDTH, WORDS, SMOOTHING = 2048, 128, 32000, 0.1
MASKS = {
    "causal": lambda i, j, documents: j <= i,
    "window": lambda i, j, documents: (j <= i) & (i - j < WINDOW),
    "packed": lambda i, j, documents: (j <= i) & (documents[i] == documents[j]),
}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(length, mask=None, cap=None):
    """The function in JAX, its arguments, and the same function in PyTorch."""
    qkv = [normal(seed, HEADS, length, HEAD_SIZE) for seed in range(3)]
    documents = np.cumsum(np.random.default_rng(3).random(length) < 1 / 200)

    def in_jax(qkv, documents):
        (q, k, v), j = qkv, jnp.arange(length)
        scores = q @ k.mT / HEAD_SIZE**0.5
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        if mask:
            scores = jnp.where(MASKS[mask](j[:, None], j, documents), scores, -jnp.inf)
        return jnp.sin(jax.nn.softmax(scores) @ v).sum()

    def in_torch(torch):
        j = np.arange(length)
        is_seen = torch.tensor(MASKS[mask](j[:, None], j, documents)) if mask else None
        options = {"is_causal": True} if mask == "causal" else {"attn_mask": is_seen}

        def fused(*qkv):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*(x[None] for x in qkv), **options).sin().sum()

        def capped(q, k, v):
            scores = cap * torch.tanh(q @ k.mT / HEAD_SIZE**0.5 / cap)
            return (scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ v).sin().sum()

        return capped if cap else fused

    return in_jax, (qkv, documents), in_torch


def smoothed_loss():
    labels = np.arange(TOKENS) * 7

    def in_jax(arrays, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, WORDS), SMOOTHING)
        return optax.softmax_cross_entropy(arrays[0] @ arrays[1], targets).mean()

    def in_torch(torch):
        loss, targets = torch.nn.CrossEntropyLoss(label_smoothing=SMOOTHING), torch.tensor(labels)
        return lambda x, w: loss(x @ w, targets)

    return in_jax, ([normal(0, TOKENS, WIDTH), normal(1, WIDTH, WORDS) / 8], labels), in_torch


CASES = {
    "no mask, 2,048 tokens": lambda: attention(2048),
    "causal, 2,048 tokens": lambda: attention(2048, "causal"),
    "causal and capped, 2,048 tokens": lambda: attention(2048, "causal", CAP),
    f"a window of {WINDOW}, 4,096 tokens": lambda: attention(4096, "window"),
    "packed documents, 4,096 tokens": lambda: attention(4096, "packed"),
    f"a smoothed loss, {TOKENS:,} x {WORDS:,}": smoothed_loss,
}
TOLERANCES = {"fuse": 1e-4, "autocast": 0.03, "PyTorch": 1e-4}


def row(name, fn, args, in_torch):
    placed = jax.device_put(args)
    forms = {"float32": fn, "fuse": jf.fuse(fn), "autocast": jf.autocast(fn)}
    steps = {
        key: jax.jit(jax.value_and_grad(f)).lower(*placed).compile() for key, f in forms.items()
    }
    runs = {key: lambda step=step: step(*placed)[1] for key, step in steps.items()}
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        peer, tensors = in_torch(torch), [torch.tensor(x, requires_grad=True) for x in args[0]]
        runs["PyTorch"] = lambda: [x.numpy() for x in torch.autograd.grad(peer(*tensors), tensors)]
    grads = {key: flat(run()) for key, run in runs.items()}
    exact = grads.pop("float32")
    for key, grad in grads.items():
        if not np.linalg.norm(grad - exact) <= TOLERANCES[key] * np.linalg.norm(exact):
            raise SystemExit(f"{name}: the gradient from {key} is wrong.")
    seconds = best_times(runs, rounds=5)
    shares = (f"{seconds[k] / seconds['float32']:.2f}" if k in seconds else "" for k in TOLERANCES)
    memory = (steps[key].memory_analysis().temp_size_in_bytes / 1e6 for key in ("float32", "fuse"))
    return (
        name,
        f"{1e3 * seconds['float32']:.0f} ms",
        *shares,
        "{:.0f} to {:.0f} MB".format(*memory),
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    headings = "Value and gradient", "float32", *TOLERANCES, "Compiled peak, float32 to fuse"
    rows = (row(name, *build()) for name, build in CASES.items())
    print_table("Times as shares of float32's", headings, rows)
