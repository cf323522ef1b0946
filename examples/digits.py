"""scikit-learn's 8 x 8 handwritten digits, and two small float32 classifiers for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

TEST_SIZE = 360


def load():
    """The training set and the test set, each as `{"image": ..., "label": ...}`."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (
        np.float32(digits.images[order, ..., None] / 16),
        np.int32(digits.target[order]),
    )
    parts = slice(TEST_SIZE, None), slice(TEST_SIZE)
    return [{"image": images[part], "label": labels[part]} for part in parts]


def batches(data, size, steps, seed):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.choice(len(data["label"]), size, replace=False)
        yield {name: values[rows] for name, values in data.items()}


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (16, 32):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    """Each row of pixels is a token."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32)(x[..., 0]) + self.param("position", nn.initializers.normal(0.3), (8, 32))
        for _ in range(2):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x = x + nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


def init(model, seed):
    return jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, 8, 8, 1)))


def loss(model, params, batch):
    logits = model.apply(params, batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def accuracy(apply, params, data):
    return float((jax.jit(apply)(params, data["image"]).argmax(-1) == data["label"]).mean())
