import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxform as jf
from jaxform._fuse.terms.one_pass import MaxAndSum
from tests.amp.attention import spellings
from tests.fuse.checks import assert_rows_close, assert_same_function, fusions
from tests.helpers import lowered_matmuls, normal

WORDS = 300
X, W = normal(0, 2, 19, 6), normal(1, 6, WORDS) / 2
Y = np.random.default_rng(0).integers(0, WORDS, (2, 19), np.int32)
each_token = optax.softmax_cross_entropy_with_integer_labels


@pytest.mark.parametrize("name", ["flattened", "per_token", "classes_first", "whole_iota"])
def test_the_spellings_of_a_label(name):
    assert_same_function(*spellings.LOSSES[name]())


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
def test_a_label_out_of_range_gives_what_indexing_gives(mode):
    def fn(x, w, y):
        logp = jax.nn.log_softmax(x[0] @ w)
        return logp.at[jnp.arange(19), y[0]].get(mode=mode, fill_value=2.0)

    args = X, W, np.where(Y % 2, Y, Y + WORDS)
    both = lambda f: (f(*args), jax.grad(lambda *xs: f(*xs).sum(), (0, 1))(*args))
    assert [f.fused for f in fusions(fn, *args)] == [True]
    assert_rows_close(both(jf.fuse(fn)), both(fn))


def test_tied_logits_share_the_gradient_of_their_maximum():
    fn = lambda w, x, y: each_token(x @ w, y).mean() + (x @ w).max(-1).mean()
    gradient = lambda f: jax.grad(f)(0 * W, X, Y)
    assert_rows_close(gradient(jf.fuse(fn)), gradient(fn))


def test_logged_statistics():
    def fn(w, x, y):
        z = x @ w
        logp = jax.nn.log_softmax(z)
        entropy, top = -(jnp.exp(logp) * logp).sum(-1).mean(), lax.top_k(z, 2)[1]
        logged = (
            entropy,
            z.max(),
            z.std(),
            (z.argmax(-1) == y).sum(),
            top,
            jnp.exp(logp).mean((0, 1)),
        )
        return each_token(z, y).mean(), logged

    assert {f.fused for f in fusions(fn, W, X, Y)} == {True}
    both = lambda f: jax.jit(jax.value_and_grad(f, has_aux=True))(W, X, Y)
    assert_rows_close(both(jf.fuse(fn)), both(fn))


def test_a_statistic_with_no_gradient_repeats_no_matmul():
    def fn(w, x, y):
        logp = jax.nn.log_softmax(x @ w)
        entropy = -(jnp.exp(logp) * logp).sum(-1).mean()
        return each_token(logp, y).mean(), lax.stop_gradient(entropy)

    both = lambda f: jax.value_and_grad(f, has_aux=True)
    alone = jax.grad(jf.fuse(lambda *xs: fn(*xs)[0]))
    assert lowered_matmuls(both(jf.fuse(fn)), W, X, Y) == lowered_matmuls(alone, W, X, Y)
    assert_rows_close(both(jf.fuse(fn))(W, X, Y), both(fn)(W, X, Y))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_one_reading_finds_the_index_that_argmax_does(platform):
    special = np.float32([-np.inf, np.inf, np.nan, -1, 0, 0, 2, 2])
    rows = np.random.default_rng(0).choice(special, (500, 5))
    rows[0] = -np.inf
    top, total, index = MaxAndSum(with_index=True).lower(platform, jnp.asarray(rows))
    np.testing.assert_array_equal(index, rows.argmax(-1))
    np.testing.assert_array_equal(top, rows.max(-1))
    is_finite = np.isfinite(top)
    expected = np.exp(rows[is_finite] - top[is_finite, None]).sum(-1)
    np.testing.assert_allclose(total[is_finite], expected, rtol=1e-6)


def test_a_statistic_of_all_tokens_that_the_logits_then_use():
    def fn(x, w, y):
        z = x @ w
        return each_token(z / jnp.sqrt(jnp.mean(z**2)), y)

    assert_same_function(fn, (X, W, Y))


def test_the_last_token_alone():
    def fn(x, w, y):
        z = x @ w
        return each_token(z[:, :-1], y[:, 1:]).mean(), z[:, -1]

    assert_same_function(fn, (X, W, Y))


def test_a_mean_loss_needs_no_fourth_matmul():
    def smoothed(x, w):
        logp = jax.nn.log_softmax(x @ w)
        return -0.9 * jnp.take_along_axis(logp, Y[..., None], -1).mean() - 0.1 * logp.mean()

    count = lambda f: len(lowered_matmuls(jax.value_and_grad(f, (0, 1)), X, W))
    assert count(jf.fuse(smoothed)) == count(smoothed) == 3
    assert count(jf.fuse(lambda x, w: jnp.sin(each_token(x @ w, Y).sum(-1)).sum())) == 4


def test_a_loss_without_a_softmax_is_tiled_once_it_is_large():
    fn = lambda x, w, y: optax.sigmoid_binary_cross_entropy(x @ w, jax.nn.one_hot(y, 2**14)).mean()
    args = normal(0, 256, 4), normal(1, 4, 2**14), np.arange(256)
    assert [f.detail for f in fusions(fn, *args)] == ["256 x 16384 pairs"]
    assert_rows_close(jax.jit(jax.grad(jf.fuse(fn), 1))(*args), jax.grad(fn, 1)(*args), 1e-4)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda z: (jax.nn.logsumexp(z, -1), z), "logits are returned"),
        (lambda z: jax.nn.logsumexp(jnp.cumsum(z, 1), -1), "rows by cumsum at test_losses.py"),
        (lambda z: jax.nn.logsumexp(z.at[0, 0].set(1), -1), "rows by scatter at test_losses.py"),
        (lambda z: jax.nn.logsumexp(jax.pure_callback(np.sin, z, z), -1), "go into pure_callback"),
    ],
)
def test_logits_that_stay_whole_are_listed_with_the_reason(fn, reason):
    (fusion,) = fusions(lambda x, w: fn(x @ w), X, W)
    assert not fusion.fused and reason in fusion.detail


UNUSUAL = {
    "custom_derivative": lambda z, y: optax.safe_softmax_cross_entropy(z, jax.nn.one_hot(y, WORDS)),
    "rolled": lambda z, y: each_token(z + jnp.roll(z, 1, -1) / 2, y),
    "base_two": lambda z, y: jnp.log2(jnp.exp2(z).sum(-1)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_function_of_a_row(name):
    assert_same_function(lambda x, w, y: UNUSUAL[name](x @ w, y), (X, W, Y))


def test_a_contrastive_loss():
    fn = lambda a, b: jax.nn.log_softmax(a @ b.T)[jnp.arange(WORDS), jnp.arange(WORDS)].mean()
    assert_same_function(fn, (W.T, normal(2, WORDS, 6)))


def test_a_loss_that_is_printed(capsys):
    def fn(x, w):
        loss = each_token(x @ w, Y).mean()
        jax.debug.print("{:.3f}", loss)
        return loss

    assert [f.fused for f in fusions(fn, X, W)] == [True]
    loss = jax.block_until_ready(jf.fuse(fn)(X, W))
    jax.effects_barrier()
    assert capsys.readouterr().out == f"{loss:.3f}\n"


def test_an_empty_slice_of_the_logits():
    fn = lambda x, w: each_token(z := x @ w, Y).mean() + z[:, :0].sum()
    assert_rows_close(jf.fuse(fn)(X, W), fn(X, W))


def test_a_loss_that_also_ranks_its_tokens_has_the_reason():
    fn = lambda x, w: (each_token(z := x @ w, Y).mean(), z.argmax(1))
    (fusion,) = fusions(fn, X, W)
    assert not fusion.fused and "rows by argmax" in fusion.detail
