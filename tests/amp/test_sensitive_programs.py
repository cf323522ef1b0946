"""Ordinary programs that a list of primitives gets silently wrong, against float64 maths."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import gaussian_kde
from scipy import special, stats

import jaxform as jf
from jaxform._analysis import families, primitives
from tests.helpers import assert_close, normal, relative_error

RNG = np.random.default_rng(0)
# Half precision holds these exactly, but not their product.
A, B = (RNG.integers(0, 16, shape).astype(np.float32) for shape in ((64, 32), (32, 16)))
EXACT = A.astype(np.float64) @ B


def after_product(fn):
    return np.asarray(jax.jit(jf.autocast(lambda a, b: fn(a @ b)))(A, B))


def on_a_grid(seed, *shape):
    return jnp.clip(jnp.round(32 * normal(seed, *shape)), -255, 255) / 32


def gradient_error(loss, w):
    return relative_error(*(jax.jit(jax.grad(f))(w) for f in (jf.autocast(loss), loss)))


LOGITS = {
    "clip": (lambda z: jnp.clip(z, -1e4, 1e4), lambda z: z),
    "nan_to_num": (jnp.nan_to_num, lambda z: z),
    "indexed_add": (lambda z: z.at[:, 0].add(1.0), lambda z: z + (np.arange(16) == 0)),
    "maximum": (lambda z: z.reshape(64, 8, 2).max(-1), lambda z: z.reshape(64, 8, 2).max(-1)),
    "soft_cap": (lambda z: 500 * jnp.tanh(z / 500), lambda z: 500 * np.tanh(z / 500)),
    "fft": (lambda z: jnp.fft.irfft(jnp.fft.rfft(z)), lambda z: z),
}


@pytest.mark.parametrize("name", LOGITS)
def test_logits_are_not_rounded(name):
    ours, theirs = LOGITS[name]
    found = after_product(lambda z: jax.nn.softmax(ours(z / 16)))
    np.testing.assert_allclose(found, special.softmax(theirs(EXACT / 16), -1), atol=1e-3)


INTEGERS = {
    "cummax": (lambda z: lax.cummax(z, 1), lambda z: np.maximum.accumulate(z, 1)),
    "pool": (
        lambda z: lax.reduce_window(z, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"),
        lambda z: z.reshape(64, 8, 2).max(-1),
    ),
    "median": (lambda z: jnp.median(z[:, 1:], 1), lambda z: np.median(z[:, 1:], 1)),
    "searchsorted": (lambda z: jnp.searchsorted(jnp.arange(4e3), z), lambda z: z),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact(name):
    ours, theirs = INTEGERS[name]
    np.testing.assert_array_equal(after_product(lambda z: ours(z).astype(int)), theirs(EXACT))


def test_a_phase_does_not_drift():
    found = after_product(lambda z: jnp.sin(jnp.cumsum(z / 64, 0)))
    np.testing.assert_allclose(found, np.sin(np.cumsum(EXACT / 64, 0)), atol=0.02)


def test_inner_products_are_no_matmuls():
    norm = lambda x: x * lax.rsqrt(jnp.vecdot(x, x)[:, None] / 768)
    assert_close(jf.autocast(norm, jnp.float16)(jnp.full((2, 768), 10.0)), jnp.ones((2, 768)))
    scores, mask = normal(0, 4, 512) - 100, jnp.ones((4, 512))
    margin = lambda s, m: jnp.diff(jnp.einsum("bt,bt->b", s, m))
    assert_close(jf.autocast(margin)(scores, mask), margin(scores, mask))


def test_a_density_far_from_the_origin():
    data, points = 100 + normal(0, 2, 200), 100 + normal(1, 2, 16)
    found = jax.jit(jf.autocast(lambda data, points: gaussian_kde(data)(points)))(data, points)
    np.testing.assert_allclose(found, stats.gaussian_kde(np.float64(data))(points), rtol=0.01)


def test_the_backward_pass_takes_the_same_side_of_a_clip():
    x, w, gains = on_a_grid(0, 64, 16), on_a_grid(1, 16, 50), normal(2, 64)
    chosen = lambda w: jax.nn.log_softmax(x @ w)[jnp.arange(64), np.arange(64) % 50]
    old = chosen(w)

    def loss(w):
        ratio = jnp.exp(chosen(w) - old)
        return jnp.minimum(ratio * gains, jnp.clip(ratio, 0.997, 1.003) * gains).mean()

    assert gradient_error(loss, w) < 0.01


def test_a_sigmoid_of_logits_far_below_their_peak():
    x, w = on_a_grid(0, 16, 16), on_a_grid(1, 16, 16)

    def loss(w):
        z = x @ w + 300 * jnp.eye(16)
        return jnp.sum((jax.nn.softmax(z) + jax.nn.sigmoid(z)) * x)

    assert gradient_error(loss, w) < 0.01


COMPLEX = {
    "spectrum": lambda h, w: jnp.abs(jnp.fft.rfft(h)),
    "mixing": lambda h, w: jnp.fft.fft2(h).real @ w,
    "product": lambda h, w: jnp.abs(h @ (w * (1 + 1j))),
    "long_sum": lambda h, w: jnp.abs(jnp.exp(1j * h).sum(1)),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_gradients_through_complex_values(name):
    x, w = on_a_grid(0, 4, 16), on_a_grid(1, 16, 16) / 4
    assert gradient_error(lambda w: jnp.sum(COMPLEX[name](x @ w, w) ** 2), w) < 0.03


def test_a_batch_axis_in_the_middle():
    x, w = normal(0, 16, 2, 8), normal(1, 2, 8, 8)
    got = jax.jit(jf.autocast(lambda x, w: jnp.einsum("thd,hde->the", x, w)))(x, w)
    assert relative_error(got, np.einsum("thd,hde->the", x, w)) < 0.01


TRANSPOSING = {
    "transpose": lambda y: y.T,
    "solve": lambda y: jnp.linalg.solve(jnp.tri(16) + 16 * jnp.eye(16), y),
    "fft": lambda y: jnp.fft.fft(y, axis=0).real,
}


@pytest.mark.parametrize("name", TRANSPOSING)
def test_a_matmul_whose_result_is_transposed(name):
    def f(x, w):
        y = TRANSPOSING[name](x @ w)
        return jnp.sum(y**2), y

    x, w = normal(0, 16, 16), normal(1, 16, 16)
    run = lambda f: jax.jit(jax.grad(f, has_aux=True))(x, w)
    assert relative_error(run(jf.autocast(f)), run(f)) < 0.01
    got = jax.jit(jf.autocast(lambda x, w: f(x, w)[1]))(x, w)
    assert relative_error(got, f(x, w)[1]) < 0.01


def test_every_primitive_of_jax_is_classified():
    script = """
import gc, jax, jax.extend.core, jax.experimental.checkify, jax.export, jax.scipy.special
import jax.experimental.custom_partitioning, jax.custom_batching
from jax.experimental import compute_on, fused, multihost_utils, rnn, xla_metadata
print(*{x.name for x in gc.get_objects() if issubclass(type(x), jax.extend.core.Primitive)})
"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    tables = (x for m in (families, primitives) for x in vars(m).values() if type(x) is frozenset)
    assert "dot_general" in found.stdout, found.stderr
    assert set(found.stdout.split()).difference(*tables) == set()
