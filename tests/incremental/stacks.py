"""Random causal networks. `python -m tests.incremental.stacks 0 300` checks many seeds.

Each mixer takes an array of shape (batch, time, features), and a `Context`.
"""

import itertools
import random
from typing import NamedTuple

import tests.conftest  # noqa: F401  # isort: skip  # It sets XLA's flags before JAX starts.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, check_seeds, normal

BATCH, LENGTH, WIDTH, HEADS = 2, 20, 8, 4


class Context(NamedTuple):
    w: jax.Array
    documents: jax.Array
    source: jax.Array


def arguments(length=LENGTH):
    documents = np.cumsum(np.random.default_rng(0).random((BATCH, length)) < 0.2, 1, np.int32)
    return (
        normal(0, 4, WIDTH, WIDTH) / 3,
        normal(1, BATCH, length, WIDTH),
        documents,
        normal(2, BATCH, 5, WIDTH),
    )


IN_AXES = None, 1, 1, None

# Each says which keys a query sees, as an array that broadcasts to (batch, heads, queries, keys).


def behind(n):
    return jnp.arange(n)[:, None] - jnp.arange(n)


MASKS = {
    "tri": lambda n, c: jnp.tri(n, dtype=bool),
    "numpy": lambda n, c: np.tril(np.ones((n, n), bool)),
    "numpy_positions": lambda n, c: jnp.asarray(np.arange(n))[:, None] >= np.arange(n),
    "float_positions": lambda n, c: jnp.arange(float(n))[:, None] - jnp.arange(float(n)) > -0.5,
    "sliced": lambda n, c: ~jnp.triu(jnp.ones((n + 7, n + 7), bool), 1)[:n, :n],
    "window": lambda n, c: (behind(n) >= 0) & (behind(n) < 4),
    "numpy_window": lambda n, c: np.tri(n, dtype=bool) & ~np.tri(n, k=-7, dtype=bool),
    "own_key": lambda n, c: jnp.eye(n, dtype=bool),
    "dilated": lambda n, c: (behind(n) >= 0) & (behind(n) % 3 == 0),
    "first_keys": lambda n, c: (behind(n) >= 0) & ((jnp.abs(behind(n)) < 3) | (jnp.arange(n) < 2)),
    "documents": lambda n, c: jnp.tri(n, dtype=bool) & same(c.documents),
    "documents_window": lambda n, c: same(c.documents) & (behind(n) >= 0) & (behind(n) < 5),
}


def same(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def with_sink(scores, sees):
    column = jnp.full((*scores.shape[:-1], 1), 0.3)
    return jax.nn.softmax(jnp.concatenate([jnp.where(sees, scores, -1e9), column], -1))[..., :-1]


def with_sink_first(scores, sees):
    padded = jnp.pad(jnp.where(sees, scores, -jnp.inf), [(0, 0)] * 3 + [(2, 0)])
    return jax.nn.softmax(padded)[..., 2:]


TEMPERATURE = lambda: 1 + jax.random.uniform(jax.random.key(0))


def by_hand(scores, sees):
    weights = jnp.exp(scores) * sees
    return weights / weights.sum(-1, keepdims=True)


def with_dropout(scores, sees):
    is_kept = jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape)
    return jnp.where(is_kept, jax.nn.softmax(jnp.where(sees, scores, -1e30)), 0)


# Each gives the weights, from the scores and a mask.
WEIGHTS = {
    "where": lambda s, m: jax.nn.softmax(jnp.where(m, s, -jnp.inf)),
    "added": lambda s, m: jax.nn.softmax(s - 1e4 * (1 - m.astype(jnp.float32))),
    "log": lambda s, m: jax.nn.softmax(s + jnp.log(m.astype(jnp.float32))),
    "argument": lambda s, m: jax.nn.softmax(s, where=m),
    "log_softmax": lambda s, m: jnp.exp(jax.nn.log_softmax(jnp.where(m, s, -1e9) / 2)),
    "capped": lambda s, m: jax.nn.softmax(50 * jnp.tanh(s / 50) + jnp.where(m, 0, -1e4)),
    "alibi": lambda s, m: jax.nn.softmax(jnp.where(m, s - 0.2 * behind(s.shape[-1]), -jnp.inf)),
    "sigmoid": lambda s, m: jax.nn.sigmoid(jnp.where(m, s, -1e9)) / 4,
    "relu": lambda s, m: jnp.square(jax.nn.relu(s * m)) / 8,
    "singular": lambda s, m: jax.nn.softmax(s / jnp.abs(s) + jnp.where(m, 0, -1e9)),
    "temperature": lambda s, m: jax.nn.softmax(jnp.where(m, s, -jnp.inf) / TEMPERATURE()),
    "by_hand": by_hand,
    "sink": with_sink,
    "sink_first": with_sink_first,
    "dropout": with_dropout,
}


def heads(x):
    return x.reshape(*x.shape[:2], HEADS, -1)


# Each gives the keys or the values of every head.
GROUPINGS = {
    "own": heads,
    "repeated": lambda x: jnp.repeat(heads(x)[:, :, :2], 2, 2),
    "tiled": lambda x: jnp.tile(heads(x)[:, :, :2], (1, 1, 2, 1)),
    "shared": lambda x: jnp.broadcast_to(heads(x)[:, :, :1], heads(x).shape),
}


def attention(mask="tri", weights="where", grouping="own"):
    def mixer(x, c):
        turns = jnp.cos(jnp.outer(jnp.arange(x.shape[1]), jnp.arange(WIDTH) / 9))[None]
        k, v = (GROUPINGS[grouping](y) for y in (x @ c.w[1] * turns, x @ c.w[2]))
        scores = jnp.einsum("bqhd,bkhd->bhqk", heads(x @ c.w[0] * turns), k)
        each = WEIGHTS[weights](scores, jnp.asarray(MASKS[mask](x.shape[1], c)))
        return jnp.einsum("bhqk,bkhd->bqhd", each, v).reshape(x.shape)

    return mixer


def cross_attention(x, c):
    k, v = (heads(jnp.tanh(c.source @ c.w[3]) @ w) for w in c.w[:2])
    return jax.nn.dot_product_attention(heads(x), k, v).reshape(x.shape)


def learned_keys(x, c):
    keys = jnp.concatenate([c.source, x @ c.w[0]], 1)
    sees = jnp.tri(x.shape[1], keys.shape[1], c.source.shape[1], bool)
    return jax.nn.softmax(jnp.where(sees, x @ keys.mT, -jnp.inf)) @ keys


def convolve(x, c, padding, dilation=1):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, c.w[:3], (1,), [padding], None, (dilation,), numbers)


def padded(x, before, after=0, fill=0.0):
    return jnp.pad(x, ((0, 0), (before, after), (0, 0)), constant_values=fill)


def recurrent(x, c):
    def step(carry, row):
        h = jnp.tanh(carry[0] @ c.w[0] + row[0]) + row[1] * carry[1]
        return (h, carry[1] + 1), h

    first = c.source[:, 0] @ c.w[1], 0.0
    return lax.scan(step, first, (x.swapaxes(0, 1), jnp.linspace(0, 0.1, x.shape[1])))[1].swapaxes(
        0, 1
    )


def flattened(x, c):
    rows = jnp.tanh(x.reshape(-1, WIDTH) @ c.w[0])
    return (rows * (jnp.arange(len(rows)) % 3)[:, None]).reshape(x.shape)


def decayed(x, c):
    total = jnp.cumsum(-jax.nn.softplus(x[..., 0]), 1)
    gaps = jnp.where(jnp.tri(x.shape[1], dtype=bool), total[:, :, None] - total[:, None], -jnp.inf)
    return jnp.exp(gaps) @ x


def shifted_by_dynamic_slice(x, c):
    return lax.dynamic_slice_in_dim(padded(x, 2, fill=0.5), 0, x.shape[1], 1)


MIXERS = {
    "cross_attention": cross_attention,
    "learned_keys": learned_keys,
    "library": lambda x, c: jax.nn.dot_product_attention(
        heads(x), *[heads(x)[:, :, :2]] * 2, is_causal=True, local_window_size=(5, 0)
    ).reshape(x.shape),
    "convolution": lambda x, c: convolve(x, c, (2, 0)),
    "dilated": lambda x, c: convolve(padded(x, 6), c, (0, 0), 3),
    "trimmed": lambda x, c: convolve(x, c, (2, 2))[:, :-2],
    "two_convolutions": lambda x, c: convolve(
        jnp.sin(convolve(padded(x, 4, fill=1.0), c, (0, 0))), c, (0, 0)
    ),
    "max_pool": lambda x, c: lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), [(0, 0), (2, 0), (0, 0)]
    ),
    "shift": lambda x, c: padded(x, 1)[:, :-1],
    "dynamic_slice": shifted_by_dynamic_slice,
    "start_token": lambda x, c: jnp.concatenate([c.source[:, :1], x[:, :-1]], 1),
    "repeated_edge": lambda x, c: jnp.concatenate([x[:, :1], x[:, :-1]], 1),
    "difference": lambda x, c: padded(jnp.diff(x, axis=1), 1),
    "taps": lambda x, c: sum(padded(x, 3)[:, i : i + x.shape[1]] @ c.w[i] for i in range(4)),
    "cumsum": lambda x, c: jnp.cumsum(x, 1) / jnp.arange(1, x.shape[1] + 1)[None, :, None],
    "exclusive_cumsum": lambda x, c: padded(jnp.cumsum(x[:, :-1], 1), 1) / 4,
    "cummax": lambda x, c: lax.cummax(x, 1) - lax.cumlogsumexp(x, 1),
    "recurrent": recurrent,
    "flattened": flattened,
    "decayed": decayed,
    "ratios": lambda x, c: jnp.einsum(
        "qk,bqkd->bqd", jnp.tri(x.shape[1]), jnp.sin(jnp.exp(x)[:, :, None] / jnp.exp(x)[:, None])
    ),
    "token_mixing": lambda x, c: jnp.tril(normal(3, x.shape[1], x.shape[1]) * c.w[0, 0, 0]) @ x,
    "table": lambda x, c: x + normal(4, 64, WIDTH)[None, : x.shape[1]] @ c.w[0],
    "branch": lambda x, c: lax.cond(c.w.sum() > 0, lambda: padded(x, 1)[:, :-1], lambda: -x),
}
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: (
        lambda x, c: lax.scan(
            lambda x, w: (f(x, c._replace(w=w)), None), x, jnp.stack([c.w, -c.w])
        )[0]
    ),
]


def network(*layers):
    def fn(w, x, documents, source):
        for layer in layers:
            x = layer(x, Context(w, documents, source))
        return x

    return fn


def residual(mixer):
    return lambda x, c: jnp.tanh(x + mixer(x, c))


def decoded(step, cache, args, cuts, in_axes=IN_AXES):
    """The results of the calls for some cuts of the sequence, joined."""
    pieces = []
    for start, stop in itertools.pairwise(cuts):
        pairs = zip(args, in_axes, strict=True)
        piece, cache = step(cache, *(x if axis is None else x[:, start:stop] for x, axis in pairs))
        pieces.append(piece)
    return jnp.concatenate(pieces, 1)


def assert_same(fn, cuts=(0, 1, 2, 11, 20)):
    args, decoder = arguments(cuts[-1]), jf.incremental(fn, IN_AXES, 1)
    cache = jax.jit(decoder.init)(*args)
    assert_close(decoded(jax.jit(decoder), cache, args, cuts), jax.jit(fn)(*args), 2e-5)


def check(seed):
    """Compare a random network, cut at random, with its whole call."""
    pick = random.Random(seed)

    def layer():
        mixer = attention(*(pick.choice([*each]) for each in (MASKS, WEIGHTS, GROUPINGS)))
        mixer = mixer if pick.random() < 0.5 else pick.choice([*MIXERS.values()])
        return pick.choice(WRAPPERS)(residual(mixer) if pick.random() < 0.8 else mixer)

    fn = network(*(layer() for _ in range(pick.randint(1, 3))))
    sizes = pick.choices([1, pick.randint(2, 12)], k=6)
    cuts = [0, *itertools.accumulate(sizes)]
    args, decoder = arguments(cuts[-1]), jf.incremental(fn, IN_AXES, 1)
    # In the same `jit` as `init`, the first call knows that the cache is empty.
    step = jax.jit(decoder)
    first = lambda cache, *xs: (decoder if isinstance(cache.position, np.ndarray) else step)(
        cache, *xs
    )
    run = jax.jit(
        lambda *args: decoded(pick.choice([first, step]), decoder.init(*args), args, cuts)
    )
    assert_close(run(*args), jax.jit(fn)(*args), 1e-4)
    return True


if __name__ == "__main__":
    check_seeds(check, "decoded")
