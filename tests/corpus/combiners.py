"""Scalar combiners. The matmul feeds the combiner, which can hold only scalars."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import program


@program("scatter with the marker as its combiner", grad=False)
def scatter_apply(x, w, *, marker=lax.sin):
    return (x @ w).at[jnp.array([0, 2])].apply(marker)


@program("scatter with the built-in combiners")
def scatter_builtin(x, w, *, marker=lax.sin):
    y, rows = marker(x @ w), jnp.array([3, 1, 0, 2])
    at = x.at[rows]
    return at.add(y), at.max(y), at.multiply(y, unique_indices=True), at.set(y)


def larger_by(key):
    """An associative, commutative combiner for which 0 is an identity."""
    return lambda a, b: lax.select((b == 0) | ((a != 0) & (key(a) > key(b))), a, b)


@program("reduce with the marker in its combiner")
def reduce_combiner(x, w, *, marker=lax.sin):
    return lax.reduce(x @ w, np.float32(0), larger_by(marker), (0,))


@program("reduce_window with the marker in its combiner", grad=False)
def reduce_window_combiner(x, w, *, marker=lax.sin):
    return lax.reduce_window(x @ w, np.float32(0), larger_by(marker), (2, 1), (1, 1), "VALID")
