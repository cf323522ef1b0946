import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import gpt2
import jaxform as jf
from jaxform.debug import cost
from tests.helpers import here, mesh

X, W = jax.ShapeDtypeStruct((8, 16), jnp.float32), jax.ShapeDtypeStruct((16, 16), jnp.float32)
ONE = 2 * 8 * 16 * 16
LINE = here() + 5


@jax.named_scope("layer")
def layer(x, w):
    return x @ w


def test_one_matmul():
    report = cost(layer, X, W)
    work = (ONE, 4 * (2 * 8 * 16 + 16 * 16))
    assert (report.flops, report.bytes) == work
    assert [report.by(key) for key in ("scope", "primitive", "dtype")] == [
        {name: work} for name in ("layer", "dot_general", "float32")
    ]
    assert [source.line for source in report.by("line")] == [LINE]


def scanned(x, w, length=5):
    return lax.scan(lambda x, _: (layer(x, w), None), x, length=length)[0]


@pytest.mark.parametrize(
    ("fn", "matmuls"),
    [
        (scanned, 5),
        (lambda x, w: lax.scan(lambda x, _: (scanned(x, w), None), x, length=10**9)[0], 5 * 10**9),
        (lambda x, w: lax.switch(0, [layer, scanned, lambda x, w: x], x, w), 5),
        (jax.grad(lambda x, w: jnp.sin(scanned(x, w)).sum(), (0, 1)), 15),
        (jax.jit(jax.checkpoint(layer)), 1),
        (
            lambda x, w: jax.shard_map(
                layer, mesh=mesh(), in_specs=(P("i"), P()), out_specs=P("i")
            )(x, w),
            1,
        ),
    ],
)
def test_constructs(fn, matmuls):
    report = cost(fn, X, W)
    assert (report.matmul_flops, report.unknown_loops, report.opaque) == (matmuls * ONE, (), ())


def test_what_is_not_known_is_marked():
    def fn(x, w):
        x = lax.while_loop(lambda x: x[0, 0] < 1, lambda x: layer(x, w), x)
        return jax.pure_callback(pytest.fail, X, x)

    report = cost(fn, X, W)
    assert [loop.flops for loop in report.unknown_loops] == [ONE + 1]
    assert [name for name, _ in report.opaque] == ["pure_callback"]
    assert "Unknown: how often the while loop" in str(report)


def test_convolutions():
    x, w = jnp.ones((2, 6, 10, 10)), jnp.ones((4, 3, 3, 3))
    fn = lambda x, w: lax.conv_general_dilated(x, w, (2, 2), "SAME", feature_group_count=2)
    assert cost(fn, x, w).flops == 2 * (2 * 4 * 5 * 5) * (3 * 3 * 3)
    assert (
        cost(jax.value_and_grad(lambda *a: fn(*a).sum(), (0, 1)), x, w).matmul_flops
        == 3 * cost(fn, x, w).flops
    )


def test_a_transformer_against_its_closed_form():
    params = jax.eval_shape(lambda: gpt2.random_params(1000, 128, depth=3, context=32))
    tokens = jnp.zeros((2, 32), int)
    expected = 2 * tokens.size * (3 * (12 * 128**2 + 2 * 32 * 128) + 128 * 1000)
    for scan in (False, True):
        assert cost(gpt2.forward, params, tokens, scan).matmul_flops == expected
    assert cost(jf.autocast(gpt2.forward), params, tokens).by("dtype")["bfloat16"].flops >= expected


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jnp.tanh(x @ w + 1.0).sum(0),
        lambda x, w: jnp.exp(x) * x**3 - jnp.maximum(x, 0.5),
        lambda x, w: lax.conv(x[None, None], w[None, None, :3, :3], (1, 1), "VALID"),
        lambda x, w: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID"),
        jax.grad(lambda x, w: jnp.sum(jnp.sin(x @ w) ** 2), (0, 1)),
    ],
)
def test_against_xla(fn):
    counted = jax.jit(fn).lower(X, W).cost_analysis()
    assert cost(fn, X, W).flops == pytest.approx(
        counted["flops"] + counted.get("transcendentals", 0), rel=0.02
    )


def test_an_update_costs_what_it_touches_and_each_loop_is_listed():
    big = jnp.ones(1000)
    assert cost(lambda x, y: lax.dynamic_update_slice(x, y, (3,)), big, big[:1]).bytes < 50
    loop = lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: 2 * x, x)
    twice = cost(lambda x: loop(loop(x)), big)
    assert sum(loop.flops for loop in twice.unknown_loops) == twice.flops
