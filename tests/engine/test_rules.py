import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import Swap, assert_close, here, mesh, primitives

X = jnp.array([0.3, -0.7])


@pytest.fixture(params=["staged", "eager"])
def apply(request):
    return lambda t, fn: t(fn) if request.param == "staged" else t.eager(fn)


def test_a_rules_own_operations_are_not_handled_again(apply):
    class Twice(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return jax.jit(jnp.sin)(jnp.sin(x))

    assert_close(apply(Twice(), jnp.sin)(X), jnp.sin(jnp.sin(X)))


def test_the_most_specific_rule_wins(apply):
    class Tag(jf.Transform):
        @jf.rule(jf.any_primitive)
        def other(self, op, *args):
            return op(*args) + 100

        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return op(x) + 10

        @jf.rule(jf.named("layer"))
        def layer(self, op, x):
            return x + 1

    @jax.jit
    def layer(x):
        return lax.sin(x)

    out = apply(Tag(), lambda x: (layer(x), lax.sin(x), jax.jit(lambda x: lax.cos(x))(x)))(X)
    assert_close(out, (X + 1, jnp.sin(X) + 10, jnp.cos(X) + 100))


def test_subclasses_override():
    class ByMatcher(Swap):
        @jf.rule(lax.sin_p)
        def other_name(self, op, x):
            return -x

    class ByMethod(Swap):
        def sin(self, op, x):
            return 2 * super().sin(op, x)

    assert_close(ByMatcher()(jnp.sin)(X), -X)
    assert_close(ByMethod()(jnp.sin)(X), 2 * jnp.cos(X))
    assert_close(Swap()(jnp.sin)(X), jnp.cos(X))


def test_two_equal_claims_are_an_error():
    with pytest.raises(TypeError, match=r"Both\.one and Both\.two"):

        class Both(jf.Transform):
            @jf.rule(lax.sin_p)
            def one(self, op, x): ...

            @jf.rule(lax.cos_p, lax.sin_p)
            def two(self, op, x): ...


@pytest.mark.parametrize("matchers", [(), (lax.sin,), ("sin",)])
def test_bad_matchers(matchers):
    with pytest.raises(TypeError, match=r"jax\.lax\.sin_p"):
        jf.rule(*matchers)


def test_named_takes_a_call_once_and_its_derivative_follows(apply):
    class Shift(jf.Transform):
        @jf.rule(jf.named("relu"))
        def relu(self, op, x):
            return 2 * op(x + 1.0)

    fn = apply(Shift(), lambda x: jax.nn.relu(x).sum())
    expected = jax.value_and_grad(lambda x: 2 * jax.nn.relu(x + 1.0).sum())(X)
    assert_close(jax.value_and_grad(fn)(X), expected)


def test_named_warns_only_when_it_matches_nothing(apply):
    class Soft(jf.Transform):
        @jf.rule(jf.named("softplus"))
        def softplus(self, op, x):
            return x

    with pytest.warns(UserWarning, match=r"named\('softplus'\)") as caught:
        apply(Soft(), jnp.sin)(X)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert_close(apply(Soft(), jax.checkpoint(jax.nn.softplus))(X), X)


def test_a_rule_for_a_construct_can_still_transform_its_body(apply):
    class Reverse(Swap):
        @jf.rule(lax.scan_p)
        def scan(self, op, *args):
            return op.replace(reverse=True)(*args)

    def fn(xs, marker=jnp.sin, reverse=False):
        return lax.scan(lambda c, x: (marker(c + x), c), 0.0, xs, reverse=reverse)

    assert_close(apply(Reverse(), fn)(X), fn(X, jnp.cos, reverse=True))


def test_replace_changes_parameters_and_names_unknown_ones(apply):
    class Power(jf.Transform):
        name: str

        @jf.rule(lax.integer_pow_p)
        def power(self, op, x):
            return op.replace(**{self.name: op.params["y"] + 1})(x)

    assert_close(apply(Power("y"), lambda x: x**2)(X), X**3)
    with pytest.raises(TypeError, match="no parameter 'z'"):
        apply(Power("z"), lambda x: x**2)(X)


def test_an_op_knows_its_place(apply):
    seen = []

    class Look(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            seen.append((op.source, op.scope, op.local_scope, op.inside, op.in_types[0].shape))
            return op(x)

    def step(c, _):
        with jax.named_scope("inner"):
            return jnp.sin(c), None

    line = here() - 2

    @jax.named_scope("outer")
    def fn(x):
        return jax.checkpoint(lambda x: lax.scan(step, x, length=2)[0])(x)

    apply(Look(), fn)(X)
    ((source, *rest),) = set(seen)
    assert (source.file, source.line) == (__file__, line)
    assert source.function.endswith("step")
    assert rest == ["outer/inner", "inner", ("remat2", "scan"), (2,)]


def test_one_function_under_two_scopes_gets_two_treatments(apply):
    class OnlyInA(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return jnp.cos(x) if op.scope == "a" else op(x)

    layer = jax.jit(lambda x: jax.checkpoint(jnp.sin)(x))

    def fn(x):
        return [jax.named_scope(scope)(layer)(x) for scope in "baab"]

    assert_close(apply(OnlyInA(), fn)(X), [jnp.sin(X), jnp.cos(X), jnp.cos(X), jnp.sin(X)])


class Scale(jf.Transform):
    factor: object

    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        return self.factor * op(x)


def test_transforms_are_frozen_dataclasses():
    assert Scale(2.0) == Scale(factor=2.0) != Scale(3.0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Scale(2.0).factor = 3.0


def test_no_cache_confuses_two_field_values():
    fn = jax.jit(lambda x: jnp.sin(x))
    mutable = np.float32([1, 2])
    transform = Scale(mutable)
    transform(fn)(X)
    mutable += 1
    assert_close(transform(fn)(X), mutable * jnp.sin(X))
    for factor in (2.0, 3.0, jnp.float32(4), jnp.float32(5)):
        assert_close(Scale(factor)(fn)(X), factor * jnp.sin(X))


def test_a_field_can_be_differentiated(apply):
    def fn(x, sin=jnp.sin):
        return lax.scan(lambda c, _: (jax.jit(lambda c: sin(c))(c), None), x, length=2)[0].sum()

    with jax.checking_leaks():
        actual = jax.grad(lambda k: apply(Scale(k), fn)(X))(2.0)
    assert_close(actual, jax.grad(lambda k: fn(X, lambda x: k * jnp.sin(x)))(2.0))


def test_derivative_rules_are_transformed(apply):
    @jax.custom_vjp
    def backward(x):
        return x

    @jax.custom_jvp
    def forward(x):
        return x

    backward.defvjp(lambda x: (x, jnp.sin(x)), lambda r, ct: (ct * r * jnp.sin(r),))
    forward.defjvp(lambda xs, ts: (xs[0], ts[0] * jnp.sin(xs[0])))
    assert_close(jax.grad(apply(Swap(), forward))(0.3), jnp.cos(0.3))
    assert_close(jax.grad(apply(Swap(), backward))(0.3), jnp.cos(0.3) * jnp.cos(jnp.cos(0.3)))


def test_a_derivative_rule_runs_only_when_jax_asks(apply):
    @jax.custom_jvp
    def fn(x):
        return jnp.sin(x)

    @fn.defjvp
    def _(xs, ts):
        raise ZeroDivisionError

    assert_close(apply(Swap(), fn)(X), jnp.cos(X))
    with pytest.raises(ZeroDivisionError):
        jax.grad(apply(Swap(), fn))(1.0)


def test_walk_lists_nested_operations_without_running_them():
    def fn(x):
        jax.debug.callback(pytest.fail, x)
        return lax.cond(True, jax.checkpoint(lax.sin), lax.exp, x)

    ops = [*jf.walk(fn, jax.ShapeDtypeStruct((3,), jnp.float32))]
    assert [(op.primitive.name, op.inside) for op in ops if op.inside] == [
        ("exp", ("cond",)),
        ("remat2", ("cond",)),
        ("sin", ("cond", "remat2")),
    ]
    assert "sin" not in primitives(Swap()(fn), X)


def test_stage_names_inputs_and_gives_constants():
    table = jnp.arange(2.0)
    body = jf.stage(lambda p, rate: p["w"][0] * rate + table, {"w": [X]}, 0.5)
    assert body.paths == ("p['w'][0]",)
    assert_close(body(X), [X * 0.5 + table])


def test_evaluate_can_wrap_regions_and_single_out_operations():
    class LastSin(jf.Transform):
        def evaluate(self, body, *args):
            sines = [op for op in body.ops if op.primitive is lax.sin_p]
            rules = dict.fromkeys(sines[-1:], lambda op, x: -x)
            return body.run(*args, rules=rules, regions={range(len(sines)): jax.checkpoint})

    fn = LastSin()(lambda x: lax.sin(lax.sin(x)))
    assert_close(fn(X), -jnp.sin(X))
    assert primitives(fn, X) == ["remat2", "sin", "neg"]
    with pytest.raises(jf.UnsupportedError, match="whole program"):
        LastSin().eager(lax.sin)(X)


def test_attributes_that_are_not_compared_or_are_mutable_are_never_stale():
    class Uncompared(Scale):
        factor: float = dataclasses.field(compare=False)

    class Settings:
        value = 1.0

        def __mul__(self, x):
            return self.value * x

    fn, settings = jax.jit(lambda x: jnp.sin(x)), Settings()
    for settings.value in (2.0, 3.0):
        assert_close(Uncompared(settings.value)(fn)(X), settings.value * jnp.sin(X))
        assert_close(Scale(settings)(fn)(X), settings.value * jnp.sin(X))


def test_a_transformed_pytree_carries_traced_fields():
    call, module = jax.jit(lambda m: m(X)), jax.tree_util.Partial(jnp.sin)
    both = jax.jit(lambda a, b: (call(Scale(a)(module)), call(Scale(b)(module))))
    assert_close(both(1.0, 10.0), (jnp.sin(X), 10 * jnp.sin(X)))


def test_named_refuses_a_call_that_has_been_differentiated(apply):
    class Tanh(jf.Transform):
        @jf.rule(jf.named("act"))
        def act(self, op, x):
            return jnp.tanh(x)

    @jax.jit
    def act(x):
        return 2 * x

    with pytest.raises(jf.UnsupportedError, match="already differentiated"):
        apply(Tanh(), jax.grad(act))(3.0)
    assert_close(apply(Tanh(), lambda c: jax.grad(lambda x: x * act(c))(1.0))(3.0), jnp.tanh(3.0))
    assert_close(apply(Tanh(), jax.vmap(act))(X), jnp.tanh(X))


def test_a_transform_with_no_rules_changes_nothing(apply):
    sharded = jax.shard_map(jnp.cos, mesh=mesh(2), in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert_close(jax.jit(apply(jf.Transform(), jax.nn.relu))(X), jax.nn.relu(X))
    assert_close(apply(Swap(), sharded)(X), jnp.cos(X))
