"""Count how often a primitive really runs, through a loop whose length depends on the data."""

from jax import lax

import jaxform as jf


class CountDivisions(jf.Transform):
    @jf.rule(lax.div_p)
    def div(self, op, x, y):
        op.state = op.state + 1
        return op(x, y)

    def merge_shards(self, before, after, axes):
        return before + lax.psum(after - before, axes)


def square_root(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-5 * a, lambda x: 0.5 * (x + a / x), a)


if __name__ == "__main__":
    for a in (2.0, 1e6):
        root, count = CountDivisions().with_state(square_root)(0, a)
        print(f"sqrt({a:g}) = {root:.4g} after {count} divisions")
