"""Time a loss and its gradient on a padded batch, with and without `unpad`.

The peer is the same GPT-2 unpadded by hand: each example runs at its own length, and the head runs
on the labelled tokens alone. It has to be compiled again for every batch.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxform as jf
from measure import best_times, error, flat, gpt2, print_table

VOCABULARY = 8192
# The examples in a batch, their padded length, and the model's width and depth.
SIZES = (4, 128, 128, 2), (8, 512, 256, 3)


def batch(examples, length):
    """Tokens, and labels for the last three fifths of each example. Lengths are log-normal."""
    rng = np.random.default_rng(0)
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
    gradients = {name: flat(step(*args)[1]) for name, step in steps.items()}
    runs = {name: lambda step=step: step(*args) for name, step in steps.items()}
    times = best_times(runs | {"`live_rows` alone": count}, rounds=5)
    title = f"{examples} x {length}, {(labels >= 0).mean():.0%} labelled"
    for name, seconds in times.items():
        off = error(gradients[name], gradients["plain JAX"]) if name in gradients else ""
        yield title, name, f"{1e3 * seconds:.1f}", f"{seconds / times['plain JAX']:.3f}", off


if __name__ == "__main__":
    headings = "Batch", "Program", "ms", "Over plain JAX", "Gradient's error"
    print_table("Times are measured", headings, (row for size in SIZES for row in rows(*size)))
