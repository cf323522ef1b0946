"""An operation's key, the arguments that supply it, and whether it is in a derivative rule."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, normal

PARAMS = {"a": normal(0, 4, 4), "b": normal(1, 4, 4), "stack": normal(2, 3, 4, 4)}
X = normal(3, 2, 4)
layer = jax.jit(lambda x, w: jax.nn.relu(x @ w))


def model(params, x):
    x = layer(layer(x, params["a"]), jax.jit(jnp.transpose)(params["b"]).astype(jnp.float32))
    x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, params["stack"])
    x = lax.cond(x[0, 0] > 0, layer, layer, x, params["stack"][1].astype(jnp.bfloat16))
    step = lambda _, c: (layer(layer(c[0], c[1]), c[2]), c[1], 2 * c[2])
    return lax.fori_loop(0, 2, step, (x, params["a"], params["b"]))[0].sum()


def matmuls(fn, *args):
    return [op for op in jf.walk(fn, *args) if op.primitive is lax.dot_general_p]


def test_keys_differ_between_layers_and_not_between_walks():
    keys = [op.key for op in matmuls(model, PARAMS, X)]
    assert len(set(keys)) == len(keys) == 7
    assert keys == [op.key for op in matmuls(model, PARAMS, jnp.ones((9, 4)))]
    assert keys[3:5] == [f"cond#0.{i}/jit#0/dot_general#0" for i in (0, 1)]


def test_a_rule_has_the_same_keys_as_a_walk():
    class Scale(jf.Transform):
        factors: dict

        @jf.rule(lax.dot_general_p)
        def matmul(self, op, x, w):
            return self.factors[op.key] * op(x, w)

    twice = lambda params, x, a=1, b=1: layer(layer(a * x, params["a"]) * b, params["a"]).sum()
    keys = [op.key for op in matmuls(twice, PARAMS, X)]
    got = jax.value_and_grad(Scale(dict(zip(keys, (-2.0, 3.0), strict=True)))(twice))(PARAMS, X)
    assert_close(got, jax.value_and_grad(twice)(PARAMS, X, -2, 3))
    with pytest.raises(jf.UnsupportedError, match="no key"):
        Scale({}).eager(twice)(PARAMS, X)


def test_paths_are_followed_into_constructs_and_through_views():
    a, b, stack = (f"params[{name!r}]" for name in PARAMS)
    expected = [("x", a), (None, b), *[(None, stack)] * 3, (None, a), (None, None)]
    assert [op.paths for op in matmuls(model, PARAMS, X)] == expected


def test_a_shared_body_is_transformed_again_for_another_path():
    class Freeze(jf.Transform):
        @jf.rule(lax.dot_general_p)
        def matmul(self, op, x, w):
            return op(x, lax.stop_gradient(w) if op.paths[1] == "b" else w)

    fn = lambda a, b, x: layer(layer(layer(x, a), b), a).sum()
    grads = jax.grad(Freeze()(fn), (0, 1))(PARAMS["a"], PARAMS["b"], X)
    assert_close(grads, (jax.grad(fn)(PARAMS["a"], PARAMS["b"], X), jnp.zeros((4, 4))))


sine = jax.jit(jnp.sin)


@jax.custom_vjp
def wave(x):
    return sine(x)


wave.defvjp(lambda x: (sine(x), x), lambda x, ct: (sine(x) * ct,))


@pytest.mark.parametrize("eager", [False, True])
def test_a_rule_can_tell_that_it_is_in_a_derivative_rule(eager):
    class Name(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return jnp.full_like(x, {None: 1, "fwd": 2, "bwd": 3}[op.derivative_rule])

    fn = Name().eager(wave) if eager else Name()(wave)
    assert (fn(0.0), *jax.value_and_grad(fn)(0.0)) == (1, 2, 3)


def test_keys_in_derivative_rules():
    keys = set()

    class Note(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            keys.add(op.key)
            return op(x)

    inner = jax.jit(wave)
    jax.grad(Note()(lambda x: inner(inner(x))))(0.0)
    assert len(keys) == 6
    assert sum(".bwd/" in key for key in keys) == 2


def test_a_part_of_a_body():
    program = jf.stage(lambda x, y: lax.exp(lax.sin(x) * y) + lax.sin(x), X, X)
    first, second = program.part(range(2)), program.part(range(2, 5))
    assert second.inputs == [*first.outputs, program.inputs[0]]
    assert_close(second(*first(X, -X), X), program(X, -X))
    assert [op.key for op in second.ops] == ["exp#0", "sin#1", "add#0"]
    with pytest.raises(ValueError, match="not a range"):
        program.part(range(9))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_paths_reach_the_rule_that_replaces_a_function_under_grad(kind, wrap):
    class Double(jf.Transform):
        @jf.rule(lax.dot_general_p)
        def matmul(self, op, x, w):
            return op(x, w) * (2 if op.paths[1] == "b" else 1)

    if kind == "jvp":
        apply = jax.custom_jvp(lambda x, w: x @ w)
        apply.defjvp(lambda xs, ts: (xs[0] @ xs[1], ts[0] @ xs[1]))
    else:
        apply = jax.custom_vjp(lambda x, w: x @ w)
        apply.defvjp(lambda x, w: (x @ w, w), lambda w, ct: (ct @ w.T, None))
    apply, a, b = wrap(apply), PARAMS["a"], PARAMS["b"]
    fn = Double()(lambda x, a, b: apply(apply(x, a), b).sum())
    assert_close([fn(X, a, b), jax.value_and_grad(fn)(X, a, b)[0]], [2 * (X @ a @ b).sum()] * 2)
