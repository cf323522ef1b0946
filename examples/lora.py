"""Low-rank adaptation as a box: `weight + a @ b` is used, and trained, without being formed."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf


class LoRA(jf.Box):
    weight: jax.Array
    a: jax.Array
    b: jax.Array

    def materialize(self):
        return self.weight + self.a @ self.b


class LowRank(jf.Transform):
    @jf.rule(lax.dot_general_p)
    def dot(self, op, x, w):
        last = op.in_types[0].ndim - 1
        is_plain_matmul = op.params["dimension_numbers"] == (((last,), (0,)), ((), ()))
        if not (isinstance(w, LoRA) and is_plain_matmul):
            return op(x, w)
        x = jf.materialize(x)
        return op(x, w.weight) + x @ w.a @ w.b


def model(w, x):
    return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=3)[0].sum()


if __name__ == "__main__":
    weight, a, x = jnp.eye(64), jnp.ones((64, 2)) / 64, jnp.ones((8, 64))
    gradient = jax.grad(lambda b: LowRank()(model)(LoRA(weight, a, b), x))(jnp.zeros((2, 64)))
    print("the adapter's gradient has shape", gradient.shape)
