"""A tiny language model with padded batches, and plain training of it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

_rng = np.random.default_rng(0)
_SHAPES = {"table": (32, 16), "up": (2, 16, 32), "down": (2, 32, 16)}
PARAMS = {name: np.float32(_rng.normal(0, 0.3, shape)) for name, shape in _SHAPES.items()}
BATCH = {
    "tokens": _rng.integers(0, 32, (8, 6), np.int32),
    "mask": np.arange(6) < np.array([6, 1, 2, 5, 0, 0, 3, 0])[:, None],
}
LONG = _rng.integers(0, 32, (1, 128), np.int32)


def each_token(params, batch):
    layer = lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None)
    x, _ = jax.lax.scan(layer, params["table"][batch["tokens"]], (params["up"], params["down"]))
    labels = jnp.roll(batch["tokens"], 1, 1)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, labels)


def loss(params, batch):
    return jnp.sum(each_token(params, batch) * batch["mask"]) / batch["mask"].sum()


def attending(params, tokens):
    x = params["table"][tokens][:, :, None]
    x += jax.nn.dot_product_attention(x, 2 * x, -x, is_causal=True)
    logits = x[:, :-1, 0] @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def by_role(path, x):
    """Tensor parallelism."""
    return P(None, None, "model") if "up" in path else P(None, "model")


def reference(optimizer, steps):
    params, state, gradient = PARAMS, optimizer.init(PARAMS), jax.jit(jax.grad(loss))
    for _ in range(steps):
        updates, state = optimizer.update(gradient(params, BATCH), state, params)
        params = optax.apply_updates(params, updates)
    return jax.device_get(params)
