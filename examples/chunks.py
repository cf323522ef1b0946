"""Run any row-wise function in chunks of rows, so that its intermediates stay small."""

import jax
import jax.numpy as jnp

from jaxform import axes


def in_chunks(fn, size):
    """`fn(params, x)` on `size` rows of `x` at a time. Its result must have the rows first."""

    def chunked(params, x):
        report = axes.follow(fn, params, x, in_axes=(None, 0))
        if report.mixing or report.out_axes != 0:
            raise ValueError(f"The function is not row-wise.\n{report}")

        @jax.checkpoint  # The backward pass then holds only one chunk too.
        def step(result, index):
            block = axes.Block.numbered(index, size, len(x))
            on_block = axes.restrict(fn, block, len(x), in_axes=(None, 0))
            return block.put(result, on_block(params, block.take(x))), None

        empty = jnp.zeros_like(jax.eval_shape(fn, params, x))
        return jax.lax.scan(step, empty, jnp.arange(-(-len(x) // size)))[0]

    return chunked


def model(w, x):
    """Its positions and its dropout would be wrong if it were simply called on each chunk."""
    hidden = jax.nn.relu((x + jnp.sin(jnp.arange(len(x)))[:, None]) @ w)
    return (hidden * jax.random.bernoulli(jax.random.key(0), 0.9, hidden.shape)) @ w.T


if __name__ == "__main__":
    w, x = jax.random.normal(jax.random.key(1), (8, 512)) / 8, jnp.ones((1000, 8))
    same = jnp.allclose(in_chunks(model, 64)(w, x), model(w, x), atol=1e-4)
    print("same result:", same)
