import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import Swap, assert_close

X = jnp.array([0.3, -0.7])
front_ends = pytest.mark.parametrize("swap", [Swap(), Swap().eager], ids=["staged", "eager"])


@front_ends
def test_static_leaves_pass_in_and_out(swap):
    token = object()

    def fn(tree, *, mode, count):
        assert (type(tree["rate"]), type(count), mode) == (float, int, "on")
        return {"y": tree["act"](jnp.sin(tree["x"])), "rest": [token, "text", count + 1, None]}

    out = swap(fn)({"x": np.asarray(X), "rate": 0.1, "act": jnp.tanh}, mode="on", count=2)
    assert_close(out["y"], jnp.tanh(jnp.cos(X)))
    assert out["rest"] == [token, "text", 3, None]


@front_ends
def test_a_float_argument_becomes_a_weak_array(swap):
    out = swap(lambda a, *, b: (a, b))(1.0, b=2.0)
    assert [(isinstance(x, jax.Array), x.weak_type) for x in out] == [(True, True)] * 2


def test_a_transform_can_leave_floats_static():
    class Static(Swap):
        traces_floats = False

    assert Static()(lambda rate: "low" if rate < 0.5 else "high")(0.1) == "low"


@front_ends
def test_keywords_keep_their_order_and_any_name(swap):
    out = swap(lambda **given: [*given])(z=X, self=X, fn=X, transform=X)
    assert out == ["z", "self", "fn", "transform"]


@front_ends
def test_the_python_body_runs_on_every_call(swap):
    scale = [1.0]
    fn = swap(lambda x: scale[0] * jnp.sin(x))
    fn(X)
    scale[0] = 2.0
    assert_close(fn(X), 2 * jnp.cos(X))


@front_ends
def test_name_docstring_and_signature_are_kept(swap):
    def layer(x, scale=2):
        """A layer."""

    fn = swap(layer)
    assert (fn.__name__, fn.__doc__) == ("layer", "A layer.")
    assert inspect.signature(fn) == inspect.signature(layer)
    assert not hasattr(swap(jax.jit(layer)), "lower")


@front_ends
def test_a_callable_pytree_stays_one(swap):
    fn = swap(jax.tree_util.Partial(lambda w, x: jnp.sin(w * x).sum(), X))
    (gradient,) = jax.tree.leaves(jax.jit(jax.grad(lambda fn: fn(2.0)))(fn))
    assert_close(gradient, -2 * jnp.sin(2 * X))


@front_ends
def test_keys_refs_and_closed_over_tracers(swap):
    ref, key = jax.new_ref(X), jax.random.key(0)

    def update(ref, key):
        ref[...] = jnp.sin(ref[...]) + jax.random.normal(key)

    assert swap(update)(ref, key) is None
    assert_close(ref[...], jnp.cos(X) + jax.random.normal(key))
    with jax.checking_leaks():
        slope = jax.grad(lambda w: swap(jax.jit(lambda: jnp.sin(w)))())(0.3)
    assert_close(slope, -jnp.sin(0.3))
