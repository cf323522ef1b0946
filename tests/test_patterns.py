"""`Pattern` and `rewrite`. The oracle is the same program, written with the replacement."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl

import jaxform as jf
from tests.corpus import PROGRAMS
from tests.corpus.checks import in_contexts
from tests.helpers import Swap, assert_close, here, mesh, normal, primitives

X, Y = normal(0, 4, 6), normal(1, 4, 6)
SWISH = jf.Pattern(lambda x: x * jax.nn.sigmoid(x), jnp.ones(3), replace=jnp.tanh)


def centre(x):
    return x - x.mean(-1, keepdims=True)


CENTRE = jf.Pattern(centre, jnp.ones((2, 3)), replace=jnp.cos)


def apart(x):
    gate = jax.nn.sigmoid(x)
    other = jnp.cos(Y) @ Y.T
    return x * gate + 0 * other.sum()


@pytest.mark.parametrize(
    "swish",
    [
        lambda x: x * jax.nn.sigmoid(x),
        lambda x: jax.nn.sigmoid(x) * x,
        jax.nn.silu,
        apart,
        lambda x: jax.jit(jnp.multiply)(jax.jit(jax.jit(jax.nn.sigmoid))(x), x),
        lambda x: jnp.multiply(*jax.jit(lambda x: (x, lax.logistic(x)))(x)),
    ],
)
def test_spellings(swish):
    fn = jf.rewrite(lambda x: jnp.sum(swish(2 * x) * Y), SWISH)
    expected = jax.value_and_grad(lambda x: jnp.sum(jnp.tanh(2 * x) * Y))(X)
    assert_close(jax.value_and_grad(fn)(X), expected)
    assert "logistic" not in primitives(fn, X)


@pytest.mark.parametrize(
    ("pattern", "fn"),
    [
        (SWISH, lambda x: (x + 1) * jax.nn.sigmoid(x)),
        (SWISH, lambda x: x / jax.nn.sigmoid(x)),
        (SWISH, lambda x: x * jax.nn.sigmoid(lax.stop_gradient(x))),
        (SWISH, lambda x: x * jax.nn.sigmoid(x.astype(jnp.bfloat16))),
        (CENTRE, lambda x: x - x.mean(0, keepdims=True)),
        (CENTRE, lambda x: x - x.sum(-1, keepdims=True) / 3),
        (CENTRE, lambda x: x.mean(-1, keepdims=True) - x),
        (CENTRE, lambda x: x[:, :4] - x[:, :4].mean(-1)),
    ],
)
def test_near_misses_are_left_and_warn(pattern, fn):
    assert pattern.find(fn, X) == []
    with pytest.warns(UserWarning, match=r"test_patterns\.py:\d+\) matches nothing") as caught:
        assert_close(jf.rewrite(fn, pattern)(X), fn(X))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("shape", [(4, 6), (5,), (2, 3, 7), (3, 1)])
def test_sizes_and_the_constants_that_follow_from_them_may_differ(shape):
    x = normal(0, *shape)
    assert_close(jf.rewrite(centre, CENTRE)(x), jnp.cos(x))


@pytest.mark.parametrize(("example", "shape"), [((3,), (6,)), ((2, 3), (6,)), ((2, 3), (5, 4, 6))])
def test_operands_that_broadcast(example, shape):
    pattern = jf.Pattern(
        lambda x, b: jnp.tanh(x + b), jnp.ones(example), jnp.ones(3), replace=jnp.subtract
    )
    x, b = normal(0, *shape), normal(1, 6)
    assert_close(jf.rewrite(lambda x, b: jnp.tanh(x + b), pattern)(x, b), x - b)


@pytest.mark.parametrize(
    ("examples", "shapes"),
    [
        ([(3,), (3,)], [(4, 6), (6,)]),
        ([(2, 3), (2, 3)], [(4, 6), (4, 1)]),
        ([(2, 3), (3,)], [(4, 6), (4, 1)]),
        ([(2, 3), (3,)], [(4, 6), (4, 6)]),
        ([(2, 3), (3,)], [(4, 6), (1,)]),
        ([(2, 3), (2, 1)], [(4, 6), (1, 6)]),
    ],
)
def test_operands_must_relate_as_the_examples_do(examples, shapes):
    fn = lambda x, b: jnp.tanh(x) - b
    pattern = jf.Pattern(fn, *map(jnp.ones, examples), replace=jnp.add)
    with pytest.warns(UserWarning, match="do not relate as the examples'"):
        jf.rewrite(fn, pattern)(*map(jnp.ones, shapes))


def rms(x, w, epsilon=1e-6):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + epsilon) * w


def equinox_norm(x, w):
    norm = eqx.tree_at(lambda m: m.weight, eqx.nn.RMSNorm(6, 1e-6, use_bias=False), w)
    return jax.vmap(norm)(x)


def nnx_norm(x, w):
    norm = nnx.RMSNorm(6, rngs=nnx.Rngs(0))
    norm.scale = nnx.Param(w)
    return norm(x)


NORMS = {
    "linen": lambda x, w: nn.RMSNorm().apply({"params": {"scale": w}}, x),
    "nnx": nnx_norm,
    "equinox": equinox_norm,
    "regrouped": lambda x, w: w * lax.rsqrt(1e-6 + (x * x).mean(-1))[..., None] * x,
    "power": lambda x, w: (x * w) * (jnp.sum(jnp.square(x), 1)[:, None] * (1 / 6) + 1e-6) ** -0.5,
    "reciprocal": lambda x, w: (1 / jnp.sqrt(jnp.mean(x.T**2.0, 0) + 1e-6) * x.T).T * w,
}
RMS = jf.Pattern(rms, jnp.ones((3, 7)), jnp.ones(7), replace=jnp.subtract)


@pytest.mark.parametrize("name", NORMS)
def test_the_spellings_of_a_norm(name):
    model = lambda x, w: NORMS[name](x * Y, w)
    assert_close(model(X, Y[0]), rms(X * Y, Y[0]))
    assert_close(jf.rewrite(model, RMS)(X, Y[0]), X * Y - Y[0])
    reverse = jf.Pattern(NORMS[name], X, Y[0], replace=jnp.subtract)
    assert_close(jf.rewrite(rms, reverse)(X, Y[0]), X - Y[0])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            lambda x, w: rms(x, w, 1e-5),
            "has the constant 1e-06, the function has the constant 1e-05",
        ),
        (lambda x, w: x / jnp.sqrt(jnp.max(x**2, -1, keepdims=True) / 6 + 1e-6) * w, "reduce_max"),
        (lambda x, w: x / jnp.sqrt(jnp.mean(x**2, 0, keepdims=True) + 1e-6) * w, r"axes \(0,\)"),
    ],
)
def test_the_nearest_miss_is_named(fn, message):
    with pytest.warns(
        UserWarning, match=rf"nearest miss ends at test_patterns.py:\d+: .*{message}"
    ):
        jf.rewrite(fn, RMS)(X, Y[0])


@pytest.mark.filterwarnings("ignore:.*matches nothing")
@pytest.mark.parametrize("seed", range(6))
def test_a_random_formula_matches_only_what_equals_it(seed):
    rng = np.random.default_rng(seed)
    steps = [
        *(lambda a, b: a * b, lambda a, b: a / b, lambda a, b: b * lax.rsqrt(a)),
        *(lambda a, b: b / jnp.sqrt(a), lambda a, b: a**2, lambda a, b: a + b),
        *(lambda a, b: b * a.sum(0), lambda a, b: b * a.sum(1)[:, None], lambda a, b: 2 * a.T),
    ]

    def formula(plan):
        def fn(x, y):
            values = [x, y]
            for kind, other in plan:
                values.append(steps[kind](values[-1], values[other % len(values)]))
            return values[-1] + x * y

        return fn

    plan, args = rng.integers(len(steps), size=(3, 2)), [1 + normal(i, 3, 3) ** 2 for i in (0, 1)]
    pattern = jf.Pattern(formula(plan), *args, replace=formula(plan))
    assert pattern.find(formula(plan), *args)
    for _ in range(8):
        other = formula(np.where(rng.random(plan.shape) < 0.2, rng.integers(9, size=(3, 2)), plan))
        assert_close(jf.rewrite(other, pattern)(*args), other(*args))


def test_pytrees_static_leaves_and_constants_as_operands():
    def scaled(p, x, power):
        return {"y": p["a"] * x**power}

    def replace(p, x, power):
        return {"y": p["a"] + power * x}

    pattern = jf.Pattern(scaled, {"a": jnp.float32(1)}, jnp.ones(2), 3, replace=replace)
    assert_close(jf.rewrite(lambda x: 5 * x**3 + 5 * x**2, pattern)(X), 5 + 3 * X + 5 * X**2)


def test_several_results():
    pattern = jf.Pattern(
        lambda x: (jnp.sin(x), jnp.cos(x)), jnp.ones(2), replace=lambda x: (x, 2 * x)
    )
    fn = lambda x, y: (jnp.cos(x) + jnp.sin(y), jnp.sin(x))
    assert_close(jf.rewrite(fn, pattern)(X, Y), (2 * X + jnp.sin(Y), X))


def test_results_that_feed_each_other_are_no_match():
    pattern = jf.Pattern(lambda x, y: (jnp.sin(x), x * y), X, X, replace=lambda x, y: (x, y))
    assert pattern.find(lambda x: x * jnp.exp(jnp.sin(x)), X) == []


def test_an_intermediate_with_another_reader_is_still_computed():
    def fn(x):
        gate = jax.nn.sigmoid(x)
        return x * gate, gate

    assert_close(jf.rewrite(fn, SWISH)(X), (jnp.tanh(X), jax.nn.sigmoid(X)))


@pytest.mark.parametrize("sigmoid", [lax.logistic, jax.jit(lambda x: lax.logistic(x))])
def test_the_earlier_pattern_wins(sigmoid):
    gate = jf.Pattern(lax.logistic, X, replace=jnp.sin)
    fn = lambda x: x * sigmoid(x) + sigmoid(2 * x)
    assert_close(jf.rewrite(fn, SWISH, gate)(X), jnp.tanh(X) + jnp.sin(2 * X))
    with pytest.warns(UserWarning, match="matches nothing"):
        assert_close(jf.rewrite(fn, gate, SWISH)(X), X * jnp.sin(X) + jnp.sin(2 * X))


def test_matches_in_a_row():
    fn = lambda x: jax.nn.silu(jax.nn.silu(x))
    assert_close(jf.rewrite(fn, SWISH)(X), jnp.tanh(jnp.tanh(X)))


def test_find_and_where():
    line = here() + 5

    def fn(x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = lax.map(lambda row: row * jax.nn.sigmoid(row), x)
        return x

    found = SWISH.find(fn, jax.ShapeDtypeStruct((4, 6), jnp.float32))
    assert [(m.source.line, m.scope) for m in found] == [(line, "first"), (line, "second")]
    assert [op.primitive.name for op in found[0].ops] == ["logistic", "mul"]
    assert found[0].in_types[0].shape == (6,)
    second = jf.Pattern(jax.nn.silu, X, replace=jnp.tanh, where=lambda m: m.scope == "second")
    rewritten = jf.rewrite(fn, second)
    assert_close(rewritten(X), jnp.tanh(jax.nn.silu(X)))
    (tanh,) = (op for op in jf.walk(rewritten, X) if op.primitive is lax.tanh_p)
    assert (tanh.source.line, tanh.scope) == (line, "second")


@pytest.mark.filterwarnings("ignore:.*matches nothing")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_reaches_every_construct(name):
    program = PROGRAMS[name]()
    rewritten = jf.rewrite(program.fn, jf.Pattern(lax.sin, X, replace=lax.cos))
    actual, expected = (
        jax.jit(lambda x, fn=fn: fn(x, *program.args[1:])).lower(program.args[0]).as_text()
        for fn in (rewritten, Swap()(program.fn))
    )
    assert ("stablehlo.sine" in actual) == ("stablehlo.sine" in expected)
    if name in ("custom_jvp", "custom_vjp", "scan"):
        assert_close(*(in_contexts(name, program, fn) for fn in (rewritten, Swap()(program.fn))))


@jax.custom_jvp
def odd(x):
    return jnp.sin(jnp.exp(x))


odd.defjvp(lambda xs, ts: (odd(*xs), 7 * ts[0]))


def test_a_custom_derivative_is_replaced_whole_or_keeps_its_rule():
    slope = lambda pattern: jax.grad(jf.rewrite(lambda x: 2 * odd(x), pattern))(jnp.float32(1))
    assert slope(jf.Pattern(lambda x: jnp.sin(jnp.exp(x)), X, replace=jnp.square)) == 14
    assert slope(jf.Pattern(lambda x: 2 * odd(x), X, replace=jnp.square)) == 2
    assert slope(jf.Pattern(jnp.exp, X, replace=jnp.square)) == 14
    with pytest.warns(UserWarning, match="matches nothing"):
        assert slope(jf.Pattern(lambda x: 2 * jnp.sin(x), X, replace=jnp.square)) == 14


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_matches_only_the_same_rule(kind):
    def with_slope(slope):
        if kind == "jvp":
            fn = jax.custom_jvp(lambda x: jnp.round(x))
            fn.defjvp(lambda xs, ts: (fn(*xs), slope * ts[0]))
        else:
            fn = jax.custom_vjp(lambda x: jnp.round(x))
            fn.defvjp(lambda x: (fn(x), None), lambda _, ct: (slope * ct,))
        return lambda x: 2 * fn(x)

    models = with_slope(1.0), with_slope(3.0), lambda x: 2 * jnp.round(x)
    assert [len(jf.Pattern(with_slope(1.0), X).find(fn, X)) for fn in models] == [1, 0, 0]
    assert not jf.Pattern(models[2], X).find(models[0], X)


def test_a_rule_on_an_identity_is_not_skipped():
    reverse = jax.custom_jvp(lambda x: x)
    reverse.defjvp(lambda xs, ts: (xs[0], -ts[0]))
    fn = jf.rewrite(lambda x: jax.nn.silu(reverse(x)), SWISH)
    assert jax.grad(fn)(jnp.float32(0)) == -1


def test_a_pattern_that_holds_a_loop():
    loop = lambda step, n: lambda x: lax.scan(lambda c, _: (step(c), None), x, length=n)[0]
    pattern = jf.Pattern(loop(jnp.sin, 3), jnp.ones(2), replace=jnp.negative)
    assert_close(jf.rewrite(loop(jnp.sin, 3), pattern)(X), -X)
    assert pattern.find(loop(jnp.sin, 2), X) == pattern.find(loop(jnp.cos, 3), X) == []


def test_effects_keep_their_order_and_calls_stay_whole():
    seen = []
    layer = jax.jit(lambda x: jax.nn.silu(x) + 1)

    def fn(x):
        gate = jax.nn.sigmoid(x)
        jax.debug.callback(lambda: seen.append(1), ordered=True)
        y = layer(layer(x * gate))
        jax.debug.callback(lambda _: seen.append(2), y, ordered=True)
        return y

    assert_close(jf.rewrite(fn, SWISH)(X), jnp.tanh(jnp.tanh(jnp.tanh(X)) + 1) + 1)
    jax.effects_barrier()
    assert seen == [1, 2]
    calls = [op for op in jf.stage(jf.rewrite(fn, SWISH), X).ops if op.name == "<lambda>"]
    assert len(calls) == 2
    assert calls[0].params["jaxpr"] is calls[1].params["jaxpr"]


def test_shards_and_symbolic_sizes():
    spec = jax.P("i")
    sharded = jax.shard_map(centre, mesh=mesh(), in_specs=spec, out_specs=spec)
    assert_close(jax.jit(jf.rewrite(sharded, CENTRE))(X), jnp.cos(X))
    type_ = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.float32)
    assert_close(jax.export.export(jax.jit(jf.rewrite(centre, CENTRE)))(type_).call(X), jnp.cos(X))


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    plan = rng.integers(1000, size=(12, 4))

    def program(swish):
        steps = [
            lambda a, b: swish(a),
            jnp.add,
            lambda a, b: a * jax.nn.sigmoid(b + 1),
            jnp.minimum,
        ]

        def fn(x):
            values = [x, swish(x)]
            for kind, a, b, wrap in plan:
                step = (lambda f: f, jax.jit, jax.checkpoint)[wrap % 3](steps[kind % 4])
                values.append(step(values[a % len(values)], values[b % len(values)]))
            return sum(values).sum()

        return fn

    rewritten = jf.rewrite(program(lambda x: jax.nn.sigmoid(x) * x), SWISH)
    assert_close(*(jax.jit(jax.value_and_grad(f))(X) for f in (rewritten, program(jnp.tanh))))


@pytest.mark.parametrize("wrong", [jnp.sum, lambda x: x.astype(jnp.float16), lambda x: (x, x)])
def test_a_replacement_of_another_type_is_refused(wrong):
    fn = jf.rewrite(lambda x: jnp.sin(x), jf.Pattern(jnp.sin, X, replace=wrong))
    with pytest.raises(TypeError, match=rf"(?s)replacement returned.*patterns.py:{here() - 1}"):
        fn(X)


def test_bad_patterns():
    with pytest.raises(ValueError, match="must be computed from"):
        jf.Pattern(lambda x: x, X)
    with pytest.raises(ValueError, match="must use each"):
        jf.Pattern(lambda x, y: -x, X, Y)
    with pytest.raises(TypeError, match="replace must be a function"):
        jf.Pattern(jnp.sin, X, replace=3)
    with pytest.raises(TypeError, match="no replace="):
        jf.rewrite(jnp.sin, jf.Pattern(jnp.sin, X))
    with pytest.raises(TypeError, match="as an argument"):
        jf.rewrite(jnp.sin, [SWISH])


def kernel(factor):
    def scale(x, out):
        out[...] = x[...] * factor

    return lambda x: pl.pallas_call(scale, jax.typeof(x), interpret=True)(x)


def through_a_ref(factor):
    def fn(x):
        ref = jax.new_ref(x)
        ref[...] *= factor
        return ref[...] + x

    return fn


def sharded(spec):
    grid = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    total, out = lambda x: lax.psum(x, "a"), jax.P(None, "b")
    return jax.shard_map(total, mesh=grid, in_specs=jax.P(*spec), out_specs=out)


@pytest.mark.parametrize(
    ("make", "first", "second", "dtype"),
    [
        (kernel, 2, 3, "float32"),
        (through_a_ref, 2, 3, "float32"),
        (sharded, "ab", "ba", "float32"),
        (lambda n: lambda x: x / 256 / 256 / n, 1024, 2048, "float16"),
        (lambda n: lambda x: x * 300 * n, 300, 900, "float16"),
    ],
    ids=["kernel", "ref", "specs", "underflow", "overflow"],
)
def test_code_that_differs_outside_its_dataflow_does_not_match(make, first, second, dtype):
    x = jnp.ones((4, 4), dtype)
    pattern = jf.Pattern(make(first), x, replace=make(first))
    with pytest.warns(UserWarning, match="match"):
        assert (jf.rewrite(make(second), pattern)(x) == make(second)(x)).all()
