import gc
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import Count, Swap, SwapBoxed, primitives

X = jnp.ones((2, 2))
WRAPS = [
    lambda f: jax.jit(lambda x: f(x)),
    lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    lambda f: jax.checkpoint(lambda x: f(x)),
    lambda f: lambda x: lax.cond(x[0, 0] > 0, f, lax.neg, x),
]


def nested(depth):
    fn = lambda x: lax.sin(x @ x)
    for level in range(depth):
        fn = WRAPS[level % 4](fn)
    return fn


@pytest.mark.parametrize(
    "transform", [Swap(), Swap().eager, lambda f: jf.autocast(jf.simplify(Swap()(f)), force="*")]
)
def test_100_levels(transform):
    limit = sys.getrecursionlimit()
    (cosine,) = (op for op in jf.walk(transform(nested(100)), X) if op.primitive is lax.cos_p)
    assert len(cosine.inside) >= 100
    assert sys.getrecursionlimit() == limit


def test_nesting_that_is_too_deep_for_python():
    limit = sys.getrecursionlimit()
    with pytest.raises(jf.UnsupportedError, match="nested too deeply") as caught:
        Swap()(nested(2000))(X)
    assert isinstance(caught.value, RecursionError)
    assert (sys.getrecursionlimit(), primitives(Swap()(lax.sin), X)) == (limit, ["cos"])


@pytest.mark.parametrize(
    "transform",
    [
        Swap(),
        SwapBoxed().eager,
        jf.autocast(force="*"),
        lambda f: lambda x: Count().with_state(f)(0, x)[0],
    ],
)
def test_nothing_leaks(transform):
    fn = transform(lambda x: jax.nn.relu(nested(4)(x)).sum())
    with jax.checking_leaks():
        jax.eval_shape(jax.vmap(jax.grad(fn)), X[None])

    def objects(calls):
        for _ in range(calls):
            jax.eval_shape(lambda x: fn(x), X)
        jax.clear_caches()
        while gc.collect():  # Each collection can free the keys of more weak dictionaries.
            pass
        return len(gc.get_objects())

    before = objects(5)
    assert objects(50) - before < 50
