"""Each example's gradient norm in each weight, without any example's gradient.

For `y = x @ w`, one example's gradient is the outer product of its row of `x` and its row of the
cotangent of `y`, so its norm is the product of theirs. Each weight must be used once.
"""

import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf


@jax.custom_vjp
def tapped(y, x, tap):
    """It gives `y`. The gradient in `tap` is each example's squared norm."""
    return y


tapped.defvjp(
    lambda y, x, tap: (y, x),
    lambda x, cotangent: (cotangent, None, jnp.sum(x**2, 1) * jnp.sum(cotangent**2, 1)),
)


class Tap(jf.Transform):
    taps: dict

    @jf.rule(lax.dot_general_p)
    def matmul(self, op, x, w):
        _, path = op.paths
        if path is None:
            return op(x, w)
        if x.ndim != 2 or op.params["dimension_numbers"][0][0] != (1,):
            raise jf.UnsupportedError("This example needs one row of the input for each example.")
        return tapped(op(x, w), x, self.taps[path])


def squared_norms(loss, params, x):
    """By each weight's path. Stacked layers count as one weight."""
    matmuls = (op for op in jf.walk(loss, params, x) if op.primitive is lax.dot_general_p)
    taps = {op.paths[1]: jnp.zeros(len(x)) for op in matmuls if op.paths[1]}
    return jax.grad(lambda taps: Tap(taps)(loss)(params, x))(taps)


def loss(params, x):
    layer = jax.jit(lambda x, w: jnp.tanh(x @ w))
    x, _ = lax.scan(lambda x, w: (layer(x, w), None), layer(x, params["first"]), params["stack"])
    return jnp.sum((x @ params["head"].T.astype(x.dtype)) ** 2)


def problem():
    keys = iter(jax.random.split(jax.random.key(0), 4))
    normal = lambda *shape: jax.random.normal(next(keys), shape) / 3
    return {"first": normal(5, 8), "stack": normal(3, 8, 8), "head": normal(2, 8)}, normal(4, 5)


if __name__ == "__main__":
    for path, norms in squared_norms(loss, *problem()).items():
        print(path, jnp.sqrt(norms))
