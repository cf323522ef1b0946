"""Rule 2: a matmul is rounded only if that gains something, and a network's layers still are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.amp import science
from tests.helpers import assert_close, every_matmul, lowered_matmuls, normal

# One rounding to bfloat16 costs about 2e-3, even where nothing magnifies it.
TOLERANCE = 5e-4


def with_gradient(fn):
    def both(x, *rest):
        out, backward = jax.vjp(lambda x: fn(x, *rest), x)
        return out, backward(normal(9, *out.shape))[0]

    return both


def assert_each_close(actual, expected, tolerance=TOLERANCE):
    for got, want in zip(actual, expected, strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.parametrize("name", science.PROGRAMS)
def test_value_and_gradient_are_those_of_float32(name):
    fn, args = science.PROGRAMS[name]()
    run = lambda fn: jax.jit(with_gradient(fn))(*args)
    expected = run(fn)
    assert_each_close(run(jf.autocast(fn)), expected)
    # The program is a fair test only if rounding would have harmed it.
    with pytest.raises(AssertionError):
        assert_each_close(run(jf.autocast(fn, jnp.bfloat16, force=every_matmul)), expected)


def test_a_logarithm_of_terms_that_float16_cannot_hold():
    loss, args = science.transducer()
    assert_close(jax.grad(jf.autocast(loss, jnp.float16))(*args), jax.grad(loss)(*args))


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), x), lambda x, cotangent: jax.vjp(fn, x)[1](cotangent))
    return wrapped


# Each gives a function of the first argument that returns a value and a gradient.
INSIDE = {
    "grad": lambda fn: jf.autocast(with_gradient(fn)),
    "vmap": lambda fn: with_gradient(jf.autocast(lambda x: jax.vmap(fn)(jnp.stack([x] * 9))[8])),
    "custom_jvp": lambda fn: with_gradient(jf.autocast(with_custom_jvp(fn))),
    "custom_vjp": lambda fn: with_gradient(jf.autocast(with_custom_vjp(fn))),
    "checkpoint": lambda fn: with_gradient(jf.autocast(jax.checkpoint(jax.jit(fn)))),
}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("name", ["reprojection", "ssim", "rbf of points"])
def test_under_other_transforms(name, inside):
    fn, args = science.PROGRAMS[name]()
    # Other code sums in another order, and these programs magnify float32's own errors.
    assert_each_close(jax.jit(INSIDE[inside](fn))(*args), jax.jit(with_gradient(fn))(*args), 2e-3)


def attention_of_points():
    return lambda x, v: jax.nn.softmax(x @ x.T) @ v, (5 + normal(0, 96, 3), normal(1, 96, 3))


FUSED = {
    "attention of points": attention_of_points,
    "rbf of points": lambda: science.rbf(3, count=2048),
    "rbf of vectors": lambda: science.rbf(16, count=2048),
    "transducer": lambda: science.transducer(2048, 2048, 16),
}


@pytest.mark.parametrize("before", [lambda fn: fn, jf.fuse], ids=["plain", "fused already"])
@pytest.mark.parametrize("name", FUSED)
def test_in_a_fused_region(name, before):
    fn, args = FUSED[name]()
    cast = jf.autocast(before(fn))
    report = jf.amp.explain(cast, *args)
    assert any(fusion.fused for fusion in report.fusions)
    assert {product.dtype for product in report.products} == {"float32"}
    run = lambda fn: jax.jit(with_gradient(fn))(*args)
    assert_each_close(run(cast), run(jf.fuse(fn)))


def test_force_reaches_a_fused_region():
    fn, args = attention_of_points()
    assert set(lowered_matmuls(jf.autocast(fn, force=every_matmul), *args)) == {"bf16"}


def test_forces_of_a_network_on_fractional_coordinates():
    fractions, cell = science.uniform(0, 256, 3), 21.3 * jnp.eye(3) + 0.3 * normal(1, 3, 3)
    positions = np.asarray(fractions @ cell)
    gaps = np.linalg.norm(positions[:, None] - positions, axis=-1)
    sources, targets = np.nonzero((gaps > 0) & (gaps < 5))
    first, second = normal(2, 32, 64) / 6, normal(3, 64, 64) / 8

    def energy(fractions):
        positions = fractions @ cell
        lengths = jnp.linalg.norm(positions[sources] - positions[targets], axis=-1)
        basis = jnp.exp(-10 * (lengths[:, None] - jnp.linspace(0, 5, 32)) ** 2)
        return jnp.sum(jax.nn.silu(basis @ first) @ second)

    assert lowered_matmuls(jf.autocast(energy), fractions) == ["f32", "bf16", "bf16"]
    expected = jax.jit(jax.grad(energy))(fractions)
    for forces in (jax.grad(jf.autocast(energy)), jf.autocast(jax.grad(energy))):
        assert_close(jax.jit(forces)(fractions), expected, 0.03)


def dtypes(fn, *shapes):
    """The dtype of each matmul in the forward pass, with 16 for half."""
    types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    lowered = lowered_matmuls(jf.autocast(jax.jit(fn), fuse=False), *types)
    return [{"bf16": 16, "f32": 32}[dtype] for dtype in lowered]


def convolution(groups=1):
    return lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def picked(x):
    return jax.nn.one_hot(x.argmax(-1), x.shape[-1])


X, W, WIDE = (512, 256), (256, 256), (256, 1024)
LAYERS = {
    "colour stem": (convolution(), (8, 3, 32, 32), (32, 3, 3, 3)),
    "grey stem": (convolution(), (8, 1, 32, 32), (32, 1, 3, 3)),
    "groups of four": (convolution(32), (8, 128, 32, 32), (128, 4, 3, 3)),
    "three colours out": (convolution(), (8, 64, 32, 32), (3, 64, 3, 3)),
    "rank 4": (lambda x, a, b: 2 * (x @ a) @ b, X, (256, 4), (4, 256)),
    "heads of 8": (lambda q: jax.nn.softmax(q @ q.mT) @ q, (4, 128, 8)),
    "one token": (jnp.matmul, (256,), WIDE),
    "one query": (lambda x, w, keys: keys @ (x @ w)[:16], (256,), W, (4096, 16)),
    "a value head": (lambda x, w, v: jnp.tanh(x @ w) @ v, X, W, (256,)),
    "cross-entropy": (lambda x, w: jax.nn.log_softmax(x @ w), X, WIDE),
    "log of a softmax": (lambda x, w: jnp.log(jax.nn.softmax(x @ w)), X, WIDE),
    "log of a sigmoid": (lambda x, w: jnp.log(jax.nn.sigmoid(x @ w)), X, W),
    "log of a softplus": (lambda x, w: jnp.log(jax.nn.softplus(x @ w)), X, W),
    "psnr": (lambda x, w: jnp.log10(jnp.mean((x @ w - x) ** 2)), X, W),
    "snake": (lambda x, w: jnp.sin(jnp.tanh(x @ w) @ w) ** 2, X, W),
    "one-hot words": (lambda x, w: picked(x) @ w, (64, 32000), (32000, 256)),
    "dispatch": (lambda x, w: picked(x).T @ (x @ w), X, W),
    "padding": (lambda x, w: (x * (x[:, :1] == 1)) @ w, X, W),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_rounded(name):
    assert set(dtypes(*LAYERS[name])) == {16}


@pytest.mark.parametrize("need", [jnp.log, jnp.floor, lambda y: jnp.sin(30 * y)])
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jnp.tanh])
def test_a_need_ends_at_a_layer(need, activation):
    fn = lambda x, w: need(activation(x @ w) @ w @ w)
    assert dtypes(fn, (512, 32), (32, 32)) == [16, 32, 32]


def test_linear_algebra_does_not_spread_into_a_network():
    def network(x, w):
        x = x @ jnp.linalg.inv(w)
        return jax.nn.gelu(x @ w) @ w

    assert dtypes(network, (512, 32), (32, 32)) == [32, 32, 16]


def test_a_hidden_layer_that_is_scaled_up_is_a_phase():
    fn = lambda x, w: jnp.sin(2 * jnp.pi * jnp.tanh(x @ w) @ w)
    assert dtypes(fn, X, W) == [16, 32]


def test_coordinates_that_a_network_predicts():
    fn = lambda x, w, turn: x @ w @ turn
    assert dtypes(fn, X, (256, 3), (3, 3)) == [16, 32]


def test_a_nearest_neighbour_search_finds_the_same_neighbours():
    def nearest(x, y):
        return (jnp.square(x).sum(1)[:, None] + jnp.square(y).sum(1) - 2 * x @ y.T).argmin(1)

    x = normal(0, 300, 32) + 30
    assert "is part of a distance" in jf.amp.explain(jf.autocast(nearest), x, x).products[0].reason
    assert jf.autocast(nearest)(x, x).tolist() == [*range(300)]
