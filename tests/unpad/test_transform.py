"""`unpad` keeps a function, refuses what it cannot keep, and composes with the other transforms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxform as jf
from jaxform import debug, export
from jaxform.train import TrainStep
from tests.helpers import assert_close, lowered_matmuls, mesh, normal

LENGTH = 32
W, X = normal(0, 16, 16) / 4, normal(1, 4, LENGTH, 16)
IS_REAL = np.arange(LENGTH) < np.array([[5], [16], [0], [11]])


def loss(w, x, mask):
    hidden = jnp.tanh(x @ w)
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), hidden @ hidden.mT, -jnp.inf)
    hidden += jax.nn.softmax(scores) @ hidden
    return (jnp.square(hidden @ w).sum(-1) * mask).sum() / mask.sum()


def gradient(fn, *args):
    return jax.jit(jax.value_and_grad(fn))(*args)


@pytest.fixture(scope="module")
def unpadded():
    return jf.unpad(loss, jf.live_rows(loss, W, X, IS_REAL))


@pytest.fixture(scope="module")
def expected():
    return gradient(loss, W, X, IS_REAL)


def test_the_layers_do_less_work():
    fn = lambda w, x, m: jnp.tanh(jnp.tanh(x @ w) @ w).sum(where=m[..., None])
    unpadded = jf.unpad(fn, jf.live_rows(fn, W, X, IS_REAL))
    assert debug.cost(unpadded, W, X, IS_REAL).matmul_flops == 2 * 2 * IS_REAL.sum() * W.size


def test_a_batch_without_padding_runs_the_function_itself():
    assert jf.unpad(loss, jf.live_rows(loss, W, X, np.ones_like(IS_REAL))) is loss


def test_it_runs_without_jit(unpadded, expected):
    assert_close(jax.value_and_grad(unpadded)(W, X, IS_REAL), expected)


def test_a_batch_that_does_not_fit_raises_outside_jit(unpadded):
    with pytest.raises(ValueError, match=r"test_transform.py:\d+ need 128 rows .* room for 32"):
        unpadded(W, X, np.ones_like(IS_REAL))


def test_a_batch_that_does_not_fit_gives_nan_under_jit(unpadded):
    value, grad = gradient(unpadded, W, X, np.ones_like(IS_REAL))
    assert np.isnan(value) and np.isnan(grad).all()


def test_a_batch_that_does_not_fit_gives_no_plausible_integer():
    fn = lambda w, x, m: jnp.where(m, (x @ w).argmax(-1), 0)
    unpadded = jax.jit(jf.unpad(fn, jf.live_rows(fn, W, X, IS_REAL)))
    np.testing.assert_array_equal(unpadded(W, X, IS_REAL), fn(W, X, IS_REAL))
    assert (unpadded(W, X, ~IS_REAL) == np.iinfo(np.int32).min).all()


def test_python_numbers_in_a_mask_that_is_packed():
    fn = lambda w, x, m: (x @ w + (1 - m[..., None]) * -1e9).max(1)[:2].sum()
    unpadded = jf.unpad(fn, jf.live_rows(fn, W, X, IS_REAL))
    assert unpadded is not fn
    assert_close(gradient(unpadded, W, X, IS_REAL), gradient(fn, W, X, IS_REAL))


def test_rows_for_other_shapes_are_refused(unpadded):
    with pytest.raises(ValueError, match="arguments of the same shapes"):
        unpadded(W, X[:2], IS_REAL[:2])


def test_rows_must_come_from_live_rows():
    with pytest.raises(TypeError, match="the result of live_rows"):
        jf.unpad(loss, 32)


def test_a_float_mask_counts_but_cannot_be_differentiated(expected):
    mask = jnp.float32(IS_REAL)
    unpadded = jf.unpad(loss, jf.live_rows(loss, W, X, mask))
    assert_close(gradient(unpadded, W, X, mask), expected)
    with pytest.raises(jf.UnsupportedError, match="cannot differentiate by mask"):
        jax.grad(unpadded, 2)(W, X, mask)


def test_a_flax_model_keeps_its_dropout_and_its_batch_statistics():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            x = nn.Dropout(0.3, deterministic=False)(nn.Dense(16)(x))
            return nn.Dense(4)(nn.BatchNorm(False)(x, mask=mask[..., None]))

    variables = jax.jit(Model().init)(jax.random.key(0), X, IS_REAL)

    def fn(variables, x, mask, key):
        y, state = Model().apply(variables, x, mask, rngs=key, mutable="batch_stats")
        return jnp.sin(y).mean(where=mask[..., None]), state

    args = variables, X, IS_REAL, jax.random.key(1)
    rows = jf.live_rows(fn, *args)
    assert {size.computed for size in rows.sizes} == {32}
    run = lambda fn: jax.jit(jax.value_and_grad(fn, has_aux=True))(*args)
    assert_close(run(jf.unpad(fn, rows)), run(fn))


def test_grouped_keys_are_repeated_after_their_padding_is_restored():
    def fn(w, x, mask):
        keys = jnp.repeat((x @ w).reshape(4, LENGTH, 2, 8), 3, 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", keys, keys)
        weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, keys).sum(where=mask[..., None, None])

    unpadded = jf.unpad(fn, jf.live_rows(fn, W, X, IS_REAL))
    assert_close(gradient(unpadded, W, X, IS_REAL), gradient(fn, W, X, IS_REAL))
    scatters = [op for op in jf.walk(unpadded, W, X, IS_REAL) if "scatter" in op.primitive.name]
    assert max(op.out_types[0].size for op in scatters) == X.size


def test_under_fuse(unpadded, expected):
    assert_close(gradient(jf.fuse(unpadded), W, X, IS_REAL), expected)


@pytest.mark.parametrize("options", [{}, {"memory": "60 kB"}])
def test_under_autocast(unpadded, expected, options):
    mixed = jf.autocast(unpadded, **options)
    assert set(lowered_matmuls(mixed, W, X, IS_REAL)) == {"bf16"}
    assert_close(gradient(mixed, W, X, IS_REAL), expected, 2e-2)


def test_as_the_loss_of_a_train_step(expected):
    fn, batch = lambda w, batch: loss(w, *batch), (X, IS_REAL)
    step = TrainStep(jf.unpad(fn, jf.live_rows(fn, W, batch)), optax.sgd(1), dtype=jnp.float32)
    state, metrics = step(step.init(W), batch)
    assert_close((metrics.loss, W - state.params), expected)


def test_saved_and_loaded(unpadded, expected, tmp_path):
    export.save(tmp_path / "loss", unpadded, W, X, IS_REAL)
    assert_close(export.load(tmp_path / "loss")(W, X, IS_REAL), expected[0])


def test_each_device_packs_its_own_rows(expected):
    x, mask = jax.device_put((X, IS_REAL), NamedSharding(mesh(2), PartitionSpec("i")))
    rows = jf.live_rows(loss, W, x, mask)
    # The first device has 21 live rows, so each gets room for 24.
    assert {size.computed for size in rows.sizes} == {48}
    compiled = jax.jit(jax.value_and_grad(jf.unpad(loss, rows))).lower(W, x, mask).compile()
    assert_close(compiled(W, x, mask), expected)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
