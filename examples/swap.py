"""Replace one primitive by another, however deeply it is nested."""

import jax
from jax import lax

import jaxform as jf


class Swap(jf.Transform):
    @jf.rule(lax.add_p)
    def add(self, op, x, y):
        return x * y


@jax.jit
def total(a, b):
    return a + b


if __name__ == "__main__":
    print("staged:", Swap()(total)(1.0, 5.0))
    print("eager:", Swap().eager(total)(1.0, 5.0))
    print("untouched:", total(1.0, 5.0))
