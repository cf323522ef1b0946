import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import Count, assert_close, mesh

X = jnp.array([0.3, -0.7, 0.1, 0.9])


@pytest.fixture(params=[False, True], ids=["staged", "eager"])
def run(request):
    return functools.partial(jf.Transform.with_state, eager=request.param)


class Digits(jf.Transform):
    """Appends a digit for each operation, so the state shows their order."""

    @jf.rule(lax.sin_p, lax.cos_p, lax.tanh_p)
    def note(self, op, x):
        op.state = 10 * op.state + ["sin", "cos", "tanh"].index(op.primitive.name) + 1
        return op(x)


class Total(jf.Transform):
    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        op.state = op.state + jnp.sum(x**2)
        return op(x)


def sharded(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=P("i"), out_specs=P("i"))


def test_execution_order(run):
    def fn(x):
        test = lambda c: (c[0] < 2) & (jnp.cos(c[1]) < 2)
        x = lax.while_loop(test, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]
        step = lambda x, i: (lax.switch(i, [jnp.sin, jnp.cos, jnp.tanh], x), None)
        return lax.scan(step, x, jnp.arange(3), reverse=True)[0]

    assert run(Digits(), fn)(0, 0.5)[1] == 21212321


def test_a_rule_can_read_and_change_a_container_in_place(run):
    class Tally(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            op.state["calls"] += 1
            return op.state["gain"] * x

    initial = {"calls": 0, "gain": 2.0}
    fn = lambda x: lax.fori_loop(0, 3, lambda _, x: jax.jit(jnp.sin)(x), x)
    out, state = run(Tally(), fn)(initial, X)
    assert_close(out, 8 * X)
    assert (state["calls"], initial["calls"]) == (3, 0)


def test_state_can_be_batched_and_differentiated(run):
    fn = lambda x: lax.map(jax.checkpoint(jnp.sin), x)
    total = lambda start, x: run(Total(), fn)(start, x)[1]
    assert_close(jax.grad(total, 1)(0.0, X), 2 * X)
    assert_close(jax.vmap(total, (0, None))(X, X), X + jnp.sum(X**2))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_derivatives_stay_intact_and_count_once(run, kind):
    if kind == "jvp":
        fn = jax.custom_jvp(lambda x: jnp.sin(x))
        fn.defjvp(lambda xs, ts: (fn(*xs), 5 * ts[0] + 0 * jnp.sin(xs[0]) * ts[0]))
    else:
        fn = jax.custom_vjp(lambda x: jnp.sin(x))
        fn.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (5 * ct + 0 * jnp.sin(x),))
    for wrap in (lambda f: f, jax.jit):
        gradient, count = jax.grad(lambda x, w=wrap: run(Count(), w(fn))(0, x), has_aux=True)(0.3)
        assert (gradient, count) == (5, 1)


def test_a_backward_rule_reads_the_state_of_its_call(run):
    class Gain(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            op.state = op.state + 1.0
            return op.state * x

    probe = jax.custom_vjp(lambda x: x)
    probe.defvjp(lambda x: (x, None), lambda _, ct: (jnp.sin(ct),))

    def fn(x):
        jnp.sin(x)
        y = probe(x)
        jnp.sin(x)
        return y

    assert jax.jit(jax.grad(lambda x: run(Gain(), fn)(10.0, x), has_aux=True))(1.0) == (12, 12)


def test_shards_are_merged(run):
    assert run(Count(), sharded(jnp.sin))(10, X)[1] == 14


def test_state_changed_in_shard_map_needs_merge_shards(run):
    with pytest.raises(jf.UnsupportedError, match=r"Total\.merge_shards"):
        run(Total(), sharded(jnp.sin))(0.0, X)
    assert run(Total(), sharded(jnp.cos))(0.0, X)[1] == 0


def test_a_merge_must_agree_across_shards(run):
    class Careless(Total):
        def merge_shards(self, before, after, axes):
            return after

    with pytest.raises(TypeError, match="may differ along"):
        run(Careless(), sharded(jnp.sin))(0.0, X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=2)[0],
        lambda x: lax.while_loop(lambda c: c[0] > 0.1, jnp.sin, x),
        lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.exp, x),
    ],
)
def test_a_leaf_whose_type_changes_is_named(run, fn):
    class Log(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            op.state = {"log": jnp.append(op.state["log"], x)}
            return op(x)

    with pytest.raises(TypeError, match=r"state\['log'\] is f32\[0\]"):
        run(Log(), fn)({"log": jnp.zeros(0)}, X)


def test_state_without_with_state():
    for fn in (Count()(jax.jit(jnp.sin)), Count().eager(jnp.sin)):
        with pytest.raises(jf.UnsupportedError, match="with_state"):
            fn(X)


def test_a_sealed_body_is_fine_if_the_state_does_not_change(run):
    class Outside(Count):
        def sin(self, op, x):
            return op(x) if "scatter" in op.inside else super().sin(op, x)

    assert run(Outside(), lambda x: jnp.sin(x).at[0].apply(jnp.sin))(0, X)[1] == 4


def test_leaves_must_be_numbers():
    with pytest.raises(TypeError, match=r"state\['name'\] is 'x'"):
        Count().with_state(jnp.sin)({"name": "x"}, X)


def test_a_weak_state_takes_the_dtype_of_the_rule(run):
    fn = lambda x: lax.map(jnp.sin, x)
    assert run(Total(), fn)(0.0, X.astype(jnp.bfloat16))[1].dtype == jnp.bfloat16


def test_a_repeated_call_sees_a_new_structure(run):
    class Gain(jf.Transform):
        @jf.rule(lax.cos_p, lax.sin_p)
        def both(self, op, x):
            if op.primitive is lax.cos_p:
                op.state = {"gain": 10.0}
            return op.state.get("gain", 1.0) * x

    layer = jax.jit(lambda x: jnp.sin(x))
    assert run(Gain(), lambda x: (layer(x), jnp.cos(x), layer(x)))({}, 1.0)[0] == (1, 10, 10)
