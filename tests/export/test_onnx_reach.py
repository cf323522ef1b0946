"""Random numbers, special functions and general reductions, against JAX and SciPy."""

import errno
import functools
import itertools
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax
from jax.extend.random import threefry_2x32
from scipy import special

import jaxform as jf
from jaxform import export
from tests.export.runtime import assert_same, run
from tests.helpers import normal, relative_error

X = normal(0, 5, 6)


def converted(fn, *args):
    return run(export.to_onnx(fn, *args), *args)


def check(fn, *args, **tolerances):
    assert_same(converted(fn, *args), jax.jit(fn)(*args), **tolerances)


def test_a_sampling_loop_draws_what_jax_draws():
    held = jax.random.key(7)

    def sample(key, table):
        def step(token, key):
            token = jax.random.categorical(jax.random.fold_in(key, token), table[token % 5])
            return token, token

        first, second = jax.random.split(key)
        tokens = lax.scan(step, 0, jax.random.split(first, 12))[1]
        draws = jax.random.normal(second, (3, 5)), jax.random.randint(held, (7,), 0, 1000)
        return tokens, *draws, jax.random.bits(jax.random.key(tokens[0]), (3,), "uint8"), second

    key = jax.random.key(2**31 - 5)
    *draws, last = sample(key, X)
    found = run(export.to_onnx(sample, key, X), jax.random.key_data(key), X)
    assert_same(found, (*draws, jax.random.key_data(last)))
    check(lambda raw: jax.random.permutation(raw, 9), jax.random.PRNGKey(3))


WIDE = np.float32([*np.geomspace(1e-6, 1e6, 60), 0.999, 1.001, 1.9999, 39.9, 40.1])
BOTH = np.concatenate([WIDE, -WIDE[WIDE % 1 != 0]])
SPECIAL = {
    lax.lgamma: (special.gammaln, BOTH),
    lax.digamma: (special.digamma, BOTH),
    lax.bessel_i0e: (special.i0e, BOTH),
    lax.bessel_i1e: (special.i1e, BOTH),
    lax.erf_inv: (special.erfinv, np.linspace(-1, 1, 41, dtype=np.float32)),
    lax.igamma: (special.gammainc, *np.meshgrid(WIDE[15:50:3], [0, *WIDE[::2]])),
    lax.igammac: (special.gammaincc, *np.meshgrid(WIDE[15:50:3], [0, *WIDE[::2]])),
}


@pytest.mark.parametrize("fn", SPECIAL)
def test_special_functions(fn):
    exact, *args = SPECIAL[fn]
    args = [np.float32(x) for x in args]
    assert_same(converted(fn, *args), np.float32(exact(*map(np.float64, args))), 2e-6, 1e-30)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), "SAME")


def first_of_largest(a, b):
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])


def keys(x):
    key = jax.random.wrap_key_data(jax.random.key_data(jax.random.key(x.argmax())))
    first, second = jax.random.split(jax.random.fold_in(jax.random.clone(key), 3))
    words = jax.random.bits(jnp.take(jax.random.split(first, 3), jnp.array([2, 0]))[0], (4,))
    return words, threefry_2x32(jax.random.key_data(second), words)


def newer(x):
    """The elementwise functions that only some releases have."""
    names = "acospi", "asinpi", "atanpi", "exp2m1", "log2p1", "tanpi"
    found = [getattr(lax, name)(x / 9) for name in names if hasattr(lax, name)]
    return *found, getattr(lax, "atan2pi", lax.atan2)(x, x[::-1]), lax.nextafter(x, -x)


SIZES = np.int32([2, 0, 2])
CASES = {
    "keys": keys,
    "newer": newer,
    "pool gradient": lambda x: jax.grad(lambda x: jnp.sum(pool(x) ** 2))(jnp.round(x)),
    "pool tangent": lambda x: jax.jvp(pool, (x,), (x[::-1],))[1],
    "window": lambda x: lax.reduce_window(x, 1.0, lax.mul, (2, 3), (1, 2), "SAME", (2, 1), (1, 2)),
    "reduce": lambda x: lax.reduce(
        (x, lax.broadcasted_iota(int, x.shape, 0)), (-jnp.inf, 0), first_of_largest, [0]
    ),
    "approx_top_k": lambda x: (*lax.approx_max_k(x, 2), *lax.approx_min_k(x, 2, 0)),
    "ragged": lambda x: lax.ragged_dot(x, normal(1, 3, 6, 4), SIZES),
    "ragged gradient": lambda x: jax.grad(lambda w: lax.ragged_dot(x, w, SIZES).var())(
        normal(1, 3, 6, 4)
    ),
    "bits": lambda x: (lax.clz(n := (x * 1e6).astype(int)), lax.population_count(n)),
    "negative zero": lambda x: (
        1 / jnp.stack([jnp.where(t, x * 0, -x * 0) for t in (x > 1, ~(x > 1))])
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rules(name):
    check(CASES[name], X)


def test_exact_steps_and_logarithms():
    check(jnp.nextafter, X, X[::-1], rtol=0, atol=0)
    powers = np.ldexp(np.float32(1), np.arange(-126, 128))
    exact = hasattr(lax, "log2_p")  # Older releases divide two logarithms.
    exponents = np.arange(-126, 128, dtype=np.float32)
    assert_same(converted(jnp.log2, powers), exponents, rtol=0 if exact else 1e-6, atol=0)


def test_long_sums_keep_their_digits():
    x = np.random.default_rng(0).uniform(100, 101, (400_000, 2)).astype(np.float32)
    total, running = converted(lambda x: (x.sum(0), x.cumsum(0)), x)
    assert relative_error((total, running), (np.float64(x).sum(0), np.float64(x).cumsum(0))) < 1e-7


@pytest.mark.parametrize("length", [1, 2, 4])
def test_interior_padding_of_an_axis_that_may_be_empty(length):
    fn, x = lambda x: lax.pad(x[1:], 7.0, [(1, 1, 2)]), np.arange(length, dtype=np.float32)
    assert_same(run(export.to_onnx(fn, x, batch_axes=0), x), fn(x))


@pytest.mark.parametrize("how", ["closure", "partial", "module"])
def test_a_weight_that_is_read_only_in_half_is_stored_so_under_its_path(how):
    params = {"stack": normal(1, 2, 6, 6) / 3, "tied": normal(2, 6, 6), "bias": normal(3, 6)}

    def predict(params, x):
        x = lax.scan(
            lambda x, w: (jnp.tanh(x @ w.T), None), x + params["tied"][0], params["stack"]
        )[0]
        return x @ params["tied"] + params["bias"]

    class Module(eqx.Module):
        params: dict

        def __call__(self, x):
            return cast(self.params, x)

    cast = jf.autocast(predict, jnp.float16, force="*")
    fn, root = {
        "closure": (lambda x: cast(params, x), "params"),
        "partial": (functools.partial(cast, params), "params"),
        "module": (Module(params), "self.params"),
    }[how]
    model = export.to_onnx(fn, X)
    dtypes = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.data_type) for x in model.graph.initializer
    }
    assert [dtypes[f"{root}[{key!r}]"] for key in params] == [np.float16, np.float32, np.float32]
    assert relative_error(run(model, X), fn(X)) < 2e-3


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_after_any_failure_the_path_holds_a_whole_model(step, tmp_path, monkeypatch):
    path, x, real = tmp_path / "model.onnx", normal(2, 1, 64), getattr(os, step)
    old, new = normal(0, 64, 64), normal(1, 64, 64)
    models = lambda x: x @ old, lambda x: jnp.tanh(x @ new)
    for failing in range(4):
        export.to_onnx(models[0], x, path=path, external_data=True)
        calls = itertools.count()

        def fail(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*args)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, step, fail)
            export.to_onnx(models[1], x, path=path, external_data=True)
        assert relative_error(run(path, x), models[failing > 1](x)) < 1e-5
