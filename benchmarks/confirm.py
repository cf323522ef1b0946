"""Check on a real GPU or TPU what a CPU cannot: the kernels' values and gradients, then speed.

It needs only JAX, and no network. It exits with 1 if any number is wrong, or if a kernel fails its
trial so that tiles run in its place.
"""

import argparse
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import h100
import jaxform as jf
import specialist
from measure import flat, print_table

TOLERANCES = {"bfloat16": 0.02, "float16": 0.003, "float8_e4m3fn": 0.08}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def attention(edit=lambda s, bias: s, length=256, groups=1, weights=lambda w: w):
    def fn(q, k, v, bias):
        k, v = (jnp.repeat(x, groups, 2) for x in (k, v))
        scores = edit(jnp.einsum("btnh,bsnh->bnts", q, k) / 8, bias)
        return jnp.einsum("bnts,bsnh->btnh", weights(jax.nn.softmax(scores)), v)

    q, k, v = (normal(i, 2, length, n, 64) for i, n in enumerate((4, 4 // groups, 4 // groups)))
    return fn, (q, k, v, normal(3, 4, length, length))


def causal(scores, bias=None):
    return jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -jnp.inf)


def low_scores():
    """At this length and near -110, cuDNN's own gradient is NaN. Half holds the shift exactly."""
    fn, (q, k, v, bias) = attention(length=192)
    shifted = lambda q, k, *rest: fn(q.at[..., 0].set(32), k.at[..., 0].set(-28), *rest)
    return shifted, (q, k, v, bias)


def dominant_key(edit=causal):
    """The first key takes nearly all of each query's weight, as it does in trained models."""
    fn, args = attention(edit)
    tilted = lambda q, k, *rest: fn(q.at[..., 0].set(8), k.at[:, 0, :, 0].set(7), *rest)
    return tilted, args


def masked(is_seen, *data, edit=lambda s: s, **options):
    """The mask is a function of the distance to each key, and of arrays that are arguments."""
    _, args = attention(**options)

    def run(q, k, v, bias, *data):
        behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
        hide = lambda s, _: jnp.where(is_seen(behind, *data), edit(s), -1e30)
        return attention(hide, **options)[0](q, k, v, bias)

    return run, (*args, *data)


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def sinks():
    def fn(q, k, v, bias):
        scores = causal(jnp.einsum("btnh,bsnh->bnts", q, k) / 8)
        column = jnp.broadcast_to(3 + bias[:, :1, :1], (*scores.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]
        return jnp.einsum("bnts,bsnh->btnh", weights, v)

    return fn, attention()[1]


def other_heads(features, channels):
    fn, (q, *_, bias) = attention(causal)
    widths = features, features, channels
    return fn, (*(normal(i, *q.shape[:3], n) for i, n in enumerate(widths)), bias)


def long_mask(edit=lambda s: s):
    """On an accelerator, its mask array is given to the kernel in blocks."""
    length = 4608 if h100.HAS_GPU else 256
    is_seen = lambda behind, period: (behind >= 0) & (behind % period != 1)
    fn, args = masked(is_seen, np.int32(5), edit=edit)
    q, k, v = (normal(i, 1, length, 2, 64) for i in range(3))
    return fn, (q, k, v, *args[3:])


def cross_entropy():
    def fn(x, w, bias):
        return -jax.nn.log_softmax(x @ w + bias - 100)[jnp.arange(512), jnp.arange(512) * 7]

    return fn, (normal(0, 512, 256), normal(1, 256, 5001) / 8, normal(2, 5001))


def packed(scale):
    """With large keys the kernel's mask might leak, so tiles give the result in its place."""
    document = np.arange(256) // 100
    fn, (q, k, v, bias) = attention(lambda s, _: jnp.where(document[:, None] == document, s, -1e30))
    return lambda q, k, *rest: fn(q.at[..., 0].set(0), k.at[..., 0].set(scale), *rest), (
        q,
        k,
        v,
        bias,
    )


def long_loss():
    """It spans several blocks of tokens on a GPU, and its gradient is made in the forward pass."""

    def fn(x, w):
        logp = jax.nn.log_softmax(30 * jnp.tanh(x @ w / 30))
        return (
            -0.9 * logp[jnp.arange(len(x)), jnp.arange(len(x)) * 3].sum()
            - 0.1 * logp.mean(-1).sum()
        )

    tokens, words = (8200, 65537) if h100.HAS_GPU else (300, 1001)
    return fn, (normal(0, tokens, 64), normal(1, 64, words) / 4)


def padded_step():
    """The layers and the head run on their live rows. It is compared with the padded function."""
    attend, _ = attention(causal)

    def fn(x, projections, head, has_label):
        q, k, v = ((x @ w).reshape(2, 256, 4, 64) for w in projections)
        logits = (x + attend(q, k, v, None).reshape(x.shape)) @ head
        return -jax.nn.log_softmax(logits)[..., 0].mean(where=has_label)

    has_label = (np.arange(256) >= 20) & (np.arange(256) < np.array([[50], [131]]))
    weights = normal(1, 3, 256, 256) / 16, normal(2, 256, 5001) / 16
    args = normal(0, 2, 256, 256), *weights, has_label
    return jf.unpad(fn, jf.live_rows(fn, *args)), args, fn


def mixture():
    """The router is a table, so that rounding changes no choice. Two experts overflow."""

    def fn(x, up, down, scores):
        best, ids = jax.lax.top_k(scores, 2)
        gates = (jax.nn.one_hot(ids, 16) * jax.nn.softmax(best)[..., None]).sum(1)
        hidden = jax.nn.gelu(jnp.einsum("td,edf->tef", x, up))
        return jnp.einsum("te,ted->td", gates, jnp.einsum("tef,efd->ted", hidden, down))

    weights = normal(1, 16, 128, 256) / 11, normal(2, 16, 256, 128) / 16
    return fn, (normal(0, 1024, 128), *weights, normal(3, 1024, 16) + np.float32(np.arange(16) < 2))


def layers():
    fn = lambda x, a, b: jax.nn.gelu(x @ a) @ b
    return fn, (normal(0, 512, 256), normal(1, 256, 512) / 16, normal(2, 512, 256) / 16)


IS_REAL = np.arange(256) < np.array([100, 0])[:, None, None, None]
DOCUMENTS = np.stack([np.digitize(np.arange(256), edges) for edges in ([20, 21, 150], [133])])
KEPT = normal(4, 2, 4, 256, 256) < 1
HALF = {
    "no mask": attention,
    "causal, grouped keys": lambda: attention(causal, groups=2),
    "an odd length": lambda: attention(length=197),
    "length 192, low scores": low_scores,
    "padding, with empty rows": lambda: attention(lambda s, _: jnp.where(IS_REAL, s, -1e9)),
    "padding by addition": lambda: attention(lambda s, _: s - 1e9 * ~IS_REAL),
    "causal, a learned bias": lambda: attention(lambda s, bias: causal(s + bias)),
    "dropout": lambda: attention(weights=lambda w: jnp.where(KEPT, w / 0.84, 0)),
    "a cap": lambda: attention(lambda s, _: causal(5 * jnp.tanh(s / 5))),
    "a cap, no mask": lambda: attention(lambda s, _: 5 * jnp.tanh(s / 5)),
    "a window": lambda: masked(lambda behind: (behind >= 0) & (behind < 50), groups=2),
    "a window and lengths": lambda: masked(
        lambda behind, n: (behind >= 0) & (behind < 50) & (jnp.arange(256) < n),
        np.int32([256, 131]).reshape(2, 1, 1, 1),
    ),
    "packed, causal, grouped keys": lambda: masked(
        lambda behind, ids: (behind >= 0) & same(ids), DOCUMENTS, groups=2
    ),
    "interleaved documents": lambda: masked(lambda _, ids: same(ids), DOCUMENTS % 2),
    "sinks": sinks,
    "heads of 256": lambda: other_heads(256, 256),
    "values of another width": lambda: other_heads(96, 64),
    "a mask in blocks": long_mask,
    "a cap and a mask in blocks": lambda: long_mask(lambda s: 5 * jnp.tanh(s / 5)),
    "a dominant key": dominant_key,
    "a dominant key and a bias": lambda: dominant_key(lambda s, bias: causal(s + bias)),
    "packed documents": lambda: packed(0.0),
    "packed documents, huge keys": lambda: packed(2.0**15),
    "cross-entropy": cross_entropy,
    "a capped, smoothed loss": long_loss,
    "a mixture of experts": mixture,
}
CASES = [(name, dtype, HALF[name]) for name in HALF for dtype in ("bfloat16", "float16")]
CASES += [("a padded step", dtype, padded_step) for dtype in ("bfloat16", "float16")]
CASES.append(("two layers", "float8_e4m3fn", layers))


def worst_error(dtype, fn, args, original=None):
    """Of the result and of each gradient, against float32. `fn` may come from an `original`."""

    count = sum(x.dtype == np.float32 for x in args)

    def both(fn, *args):
        out, pull = jax.vjp(lambda *floats: fn(*floats, *args[count:]), *args[:count])
        return out, *pull(normal(9, *out.shape))

    cast = jf.autocast(fn, dtype, force="*" if "float8" in dtype else ())
    found = jax.jit(both, static_argnums=0)(cast, *args)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(both, static_argnums=0)(original or fn, *args)
    pairs = zip(map(flat, found), map(flat, exact), strict=True)
    return np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs])


def check(cases):
    """Print each error, and say whether all are within their tolerances."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        errors = {(name, dtype): worst_error(dtype, *build()) for name, dtype, build in cases}
    failed_trials = [str(x.message) for x in caught if "jaxform will not use" in str(x.message)]
    is_right = {key: error <= TOLERANCES[key[1]] for key, error in errors.items()}
    rows = ((*key, f"{errors[key]:.1e}", "ok" if is_right[key] else "WRONG") for key in errors)
    print_table("Values and gradients", ("Case", "Dtype", "Worst error", ""), rows)
    print(*failed_trials, sep="\n")
    return all(is_right.values()) and not failed_trials


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    is_right = check(CASES)
    if jax.default_backend() == "tpu":
        sys.exit(not is_right)
    if not h100.HAS_GPU:
        sys.exit("There is no NVIDIA GPU or TPU here, so only the tiles were checked.")
    runs = ("gpt2", "bfloat16"), ("wide", "float8_e4m3fn")
    rows = (row for name, dtype in runs for row in specialist.score(name, dtype))
    print_table("Times are measured", specialist.HEADINGS, map(specialist.cells, rows))
    sys.exit(not is_right)
