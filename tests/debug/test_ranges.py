import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform.debug import ranges
from tests.helpers import assert_close, here, mesh, normal

X = jnp.array([0.0, 1e-5, 2.0, 300.0])
LINE = here() + 4


def square(x):
    return x * x


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(pytest.fail)
    return wrapped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: lambda x: lax.map(jax.checkpoint(f), x),
        lambda f: jax.shard_map(f, mesh=mesh(), in_specs=P("i"), out_specs=P("i")),
        with_custom_jvp,
    ],
)
def test_extremes_and_shares(wrap):
    (line,) = ranges(wrap(square), X).lines
    assert (line.source.line, line.primitive) == (LINE, "mul")
    assert (line.smallest, line.largest) == pytest.approx((1e-10, 9e4))
    assert line.overflow == line.vanish == {"float16": 0.25, "bfloat16": 0}


def test_shares_match_real_casts():
    x = np.float32(np.random.default_rng(0).choice([-1, 1], 4000) * np.logspace(-10, 6, 4000))
    x[:4] = 65519.99, 65520, 2.0**-25, 2.0**-25 * 1.001
    _, line = ranges(lax.neg, x).lines
    with np.errstate(over="ignore"):
        half = x.astype(np.float16)
    assert line.overflow["float16"] == pytest.approx(np.isinf(half).mean())
    assert line.vanish["float16"] == pytest.approx((half == 0).mean())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_an_overflow_that_leaves_the_result_finite(dtype):
    fn = lambda x: jnp.where(x > 1, x * lax.rsqrt(square(x).sum()), -jnp.inf).max()
    assert jnp.isfinite(fn(X.astype(dtype)))
    report = ranges(fn, X.astype(dtype))
    assert report.unsafe()[0].source.line == LINE
    assert f"In float16, test_ranges.py:{LINE}" in str(report)
    assert not ranges(fn, X / 10).unsafe()


def test_a_branch_that_is_not_taken_is_not_listed():
    assert ranges(lambda x: lax.cond(True, lambda x: x, square, x), X).lines == ()


def test_the_suggested_scale_rescues_float16():
    loss = lambda w: 1e-9 * jnp.sum(jnp.tanh(normal(0, 8, 4) @ w) ** 2)
    w = normal(1, 4, 4) / 2
    scale = ranges(jax.grad(loss), w).loss_scale
    cast = jf.autocast(loss, jnp.float16, force="*")
    half = lambda scale: jax.grad(lambda w: scale * cast(w))(w) / scale
    assert not half(1.0).any()
    assert_close(half(scale), jax.grad(loss)(w), 3e-3)
    assert ranges(loss, w).loss_scale is None


def test_sealed_bodies_are_listed():
    report = ranges(lambda b: lax.custom_linear_solve(lambda v: v, b, lambda _, b: square(b)), X)
    assert [name for name, _ in report.sealed] == ["custom_linear_solve"]
    assert report.unsafe()


def test_masks_are_safe_unless_they_are_written_too_large():
    attend = lambda fill: lambda x: jax.nn.softmax(jnp.where(x > 0, x, fill) + jnp.log(x))
    assert not ranges(attend(jnp.finfo(jnp.float32).min), X).unsafe()
    assert ranges(attend(-1e9), X).unsafe()


def test_arguments_and_constants_that_are_too_large():
    (line,) = ranges(jax.jit(lambda x: jnp.log(x[1:])), 1e3 * X).unsafe()
    assert (line.primitive, line.largest, line.source.line) == ("argument", 3e5, here() - 1)
    assert [line.primitive for line in ranges(lambda x: x * 1e6, X / 1e6).unsafe()] == ["constant"]


def test_a_large_bound_is_safe():
    assert not ranges(lambda x: jnp.clip(x, -1e9, 1e9), X).unsafe()
    assert not ranges(lambda x: jnp.clip(x, jnp.full(x.shape, -1e9)), X).unsafe()
    assert not ranges(lambda x: lax.clamp(-1e9, x, 1e9), X).unsafe()
    assert not ranges(jax.grad(lambda x: jnp.clip(x, -1e9, 10**9).sum()), X).unsafe()
    assert ranges(lambda x: jnp.clip(x, -1e9, 10**9) / 10**9, X).unsafe()


def test_no_scale_is_suggested_after_an_overflow():
    gradient = jax.grad(lambda x: (x * 1000 * 1000).sum())
    assert ranges(gradient, X / 1e9).loss_scale == 2.0**-5
    assert ranges(gradient, jnp.float16(X / 1e9)).loss_scale is None
