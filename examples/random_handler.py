"""An effect handler: draw random numbers anywhere, and supply the key from outside."""

import jax
from jax import lax
from jax.extend.core import Primitive

import jaxform as jf

# `like` gives the shape. The primitive has no meaning until a handler gives it one.
noise_p = Primitive("noise")
noise_p.def_abstract_eval(lambda like: like)


def noise(like):
    return noise_p.bind(lax.stop_gradient(like))


class Seeded(jf.Transform):
    @jf.rule(noise_p)
    def noise(self, op, like):
        op.state, key = jax.random.split(op.state)
        return jax.random.normal(key, like.shape, like.dtype)


def random_walk(start):
    def step(x, _):
        x = x + noise(x)
        return x, x

    return lax.scan(step, start, length=4)[1]


if __name__ == "__main__":
    path, _ = jax.jit(Seeded().with_state(random_walk))(jax.random.key(0), 0.0)
    print(path)
