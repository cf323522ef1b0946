"""The final style."""

import threading

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from swap import Swap as AddToMul
from tests.helpers import Count, Swap, SwapBoxed, assert_close

X = jnp.array([0.3, -0.7])


@pytest.mark.parametrize("disable_jit", [False, True])
@pytest.mark.parametrize("fn", [lambda a, b: a + b, jax.jit(lambda a, b: a + b), jnp.add])
def test_it_sees_into_jit_and_leaves_caches_clean(fn, disable_jit):
    with jax.disable_jit(disable_jit):
        assert AddToMul().eager(fn)(1.0, 5.0) == 5.0
        assert fn(jnp.float32(1), 5.0) == 6.0
        assert AddToMul().eager(fn)(1.0, 5.0) == 5.0


def test_constructs_under_disable_jit():
    def fn(x, marker=jnp.sin):
        step = lambda c, _: (lax.cond(c[0] > 0, marker, jax.nn.relu, c), None)
        return lax.scan(step, x, length=2)[0]

    with jax.disable_jit():
        assert_close(Swap().eager(fn)(X), fn(X, jnp.cos))


@pytest.mark.parametrize("transform", [Swap(), SwapBoxed()])
def test_python_sees_real_values(transform, capsys):
    def fn(x):
        y = jnp.sin(x)
        print(y)
        print(float(y), int(y), y.item(), y.tolist(), f"{y:.1f}", *jnp.stack([y]).tolist())
        return y if y > 0.5 and y else -y

    assert transform.eager(fn)(0.0) == 1.0
    assert capsys.readouterr().out.splitlines()[1] == "1.0 1 1.0 1.0 1.0 1.0"


def test_rules_see_real_values():
    class Clip(jf.Transform):
        @jf.rule(lax.log_p)
        def log(self, op, x):
            return op(x) if x > 0 else jnp.zeros_like(x)

    assert [Clip().eager(jnp.log)(x) for x in (1.0, -1.0)] == [0.0, 0.0]


def test_python_control_flow_under_grad():
    fn = Swap().eager(lambda x: jnp.sin(x) if x > 0 else x)
    assert_close([jax.grad(fn)(x) for x in (0.3, -0.3)], [-jnp.sin(0.3), jnp.asarray(1.0)])


def test_grad_inside_shows_the_backward_pass():
    assert_close(Swap().eager(jax.grad(jnp.cos))(0.3), -jnp.cos(0.3))


def test_a_python_loop_threads_state():
    def fn(x):
        while x > 0.5:
            x = jnp.sin(x)
        return x

    x, steps = jnp.float32(1), 0
    while x > 0.5:
        x, steps = jnp.sin(x), steps + 1
    assert Count().with_state(fn, eager=True)(0, 1.0)[1] == steps


def test_an_exception_restores_the_trace():
    def fn(x):
        jax.jit(jnp.sin)(x)
        raise KeyError

    with pytest.raises(KeyError):
        Swap().eager(fn)(X)
    assert jnp.sin(0.0) == 0.0


def test_threads_do_not_see_each_others_transforms():
    seen = []

    def fn(x):
        thread = threading.Thread(target=lambda: seen.append(float(jnp.sin(0.0))))
        thread.start()
        thread.join()
        return jnp.sin(x)

    assert (Swap().eager(fn)(0.0), seen) == (1.0, [0.0])


def test_the_inner_transform_goes_first():
    class CosToExp(jf.Transform):
        @jf.rule(lax.cos_p)
        def cos(self, op, x):
            return lax.exp(x)

    assert_close(CosToExp().eager(Swap().eager(jnp.sin))(X), jnp.exp(X))
    assert_close(Swap().eager(CosToExp().eager(jnp.sin))(X), jnp.cos(X))


def test_a_named_rule_leaves_other_custom_derivatives_concrete():
    class Soft(Swap):
        @jf.rule(jf.named("softplus"))
        def softplus(self, op, x):
            return 2 * x

    fn = jax.custom_jvp(lambda x: jax.nn.softplus(jnp.sin(x)) if x > 0 else x)
    fn.defjvp(lambda xs, ts: (fn(*xs), ts[0]))
    assert_close(jax.value_and_grad(Soft().eager(fn))(0.3)[0], 2 * jnp.cos(0.3))
