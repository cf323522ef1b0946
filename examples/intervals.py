"""Interval arithmetic: bound a loop's result for every input in a range."""

import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf


class Interval(jf.Box):
    low: jax.Array
    high: jax.Array
    type = property(lambda self: jax.typeof(self.low))

    def materialize(self):
        raise jf.UnsupportedError("An interval is no array. Add a rule for this primitive.")

    def join(self, other):  # A loop's carry may start as an array.
        return self, Interval(*ends(other))


def ends(x):
    return (x.low, x.high) if isinstance(x, Interval) else (x, x)


class Bounds(jf.Transform):
    @jf.rule(lax.add_p, lax.sub_p, lax.mul_p)
    def corners(self, op, x, y):
        if not isinstance(x, Interval) and not isinstance(y, Interval):
            return op(x, y)
        values = jnp.stack([op(a, b) for a in ends(x) for b in ends(y)])
        return Interval(values.min(0), values.max(0))

    def unbox_result(self, box):
        return box


def savings(growth):
    return lax.fori_loop(0, 10, lambda _, total: total * growth + 100.0, jnp.float32(0))


if __name__ == "__main__":
    print(Bounds()(savings)(Interval(jnp.float32(1.01), jnp.float32(1.05))))
