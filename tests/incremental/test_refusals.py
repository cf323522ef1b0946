"""What may look ahead is refused with its line, and bad calls say what is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import normal
from tests.incremental.stacks import behind

N = 12
X, TRI = normal(0, N, 4), np.tri(N, dtype=bool)
HIDE = np.where(TRI, 0, -1e9)
softmax = jax.nn.softmax

LEAKS = {
    "no_mask": lambda x: softmax(x @ x.T) @ x,
    "one_ahead": lambda x: softmax(jnp.where(behind(N) >= -1, x @ x.T, -jnp.inf)) @ x,
    "one_element": lambda x: (TRI | np.eye(N, k=N - 1, dtype=bool)) @ x,
    "transposed_mask": lambda x: softmax(jnp.where(TRI.T, x @ x.T, -jnp.inf)) @ x,
    "wrong_axis": lambda x: softmax(jnp.where(TRI, x @ x.T, -jnp.inf), 0) @ x,
    "weak_fill": lambda x: softmax(jnp.where(TRI, x @ x.T, -1000)) @ x,
    "zero_fill": lambda x: softmax(x @ x.T * TRI) @ x,
    "cap_after_mask": lambda x: softmax(jnp.tanh(jnp.where(TRI, x @ x.T, -1e9))) @ x,
    "mask_after_softmax": lambda x: (softmax(x @ x.T) * TRI) @ x,
    "fill_everywhere": lambda x: softmax(x @ x.T - 2e4) @ x,
    "cancelled_fill": lambda x: softmax(x @ x.T - 1e4 * ~TRI + 1e4 * ~TRI) @ x,
    "negated_fill": lambda x: softmax((x @ x.T - 1e4 * ~TRI) + -(x @ x.T - 1e4 * ~TRI)) @ x,
    "scaled_fill": lambda x: softmax(-1e4 * ~TRI - x[:, :1] * (x @ x.T - 1e4 * ~TRI)) @ x,
    "shifted_scores": lambda x: softmax(jnp.pad(HIDE + x @ x.T, ((1, 0), (0, 0)))[:-1]) @ x,
    "learned_sign": lambda x: softmax(jnp.where(TRI, x @ x.T, -1e9) * x[:, :1]) @ x,
    "either_mask": lambda x: softmax(jnp.where(TRI | (x[:, 0] > 0)[None], x @ x.T, -1e9)) @ x,
    "padding_alone": lambda x: softmax(x @ x.T - 1e9 * (1 - x[None, :, 0])) @ x,
    "whole_chunks": lambda x: (jnp.arange(N)[:, None] // 4 >= jnp.arange(N)[None] // 4) @ x,
    "rounded_positions": lambda x: ((behind(N) + 1000).astype(jnp.bfloat16) >= 1000) @ x,
    "wrapped_positions": lambda x: (behind(N).astype(jnp.uint8) >= 0) @ x,
    "mean": lambda x: x - x.mean(0, keepdims=True),
    "last": lambda x: x + x[-1:],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "shift_left": lambda x: jnp.pad(x[1:], ((0, 1), (0, 0))),
    "centred": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "strided": lambda x: jnp.repeat(x[1::2], 2, 0),
    "cumsum_back": lambda x: lax.cumsum(x, 0, reverse=True),
    "scan_back": lambda x: lax.scan(lambda c, y: (c + y,) * 2, jnp.zeros(4), x, reverse=True)[1],
    "last_carry": lambda x: x + lax.scan(lambda c, y: (c + y, y), jnp.zeros(4), x)[0][None],
    "scan_reads_all": lambda x: lax.scan(lambda c, y: (c, y + x.sum()), 0, x)[1],
    "sorted": lambda x: jnp.sort(x, 0),
    "linear_attention": lambda x: x @ (x.T @ x),
    "side_effect": lambda x: (jax.debug.print("{}", x), x)[1],
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_refused_with_its_line(name):
    line = LEAKS[name].__code__.co_firstlineno
    with pytest.raises(jf.UnsupportedError, match=f"test_refusals.py:{line}"):
        jf.incremental(LEAKS[name]).init(X)


def test_a_mask_that_is_an_argument_proves_nothing():
    with pytest.raises(jf.UnsupportedError, match="must come from positions or constants"):
        jf.incremental(lambda m, x: m @ x, (None, 0)).init(TRI, X)


def test_a_result_of_pairs_is_refused():
    with pytest.raises(jf.UnsupportedError, match=r"dimension\(s\) \[0, 1\]"):
        jf.incremental(lambda x: x @ x.T).init(X)


def test_a_negative_mask_under_a_minimum_gives_nan():
    fn = lambda x, mask: jnp.minimum(mask[None], jnp.tri(N, dtype=int)).astype(bool) @ x
    decoder, mask = jf.incremental(fn), jnp.ones(N, int).at[5].set(-1)
    out, cache = jax.jit(decoder)(decoder.init(X, mask), X[:4], mask[:4])
    np.testing.assert_allclose(out, X[:4].cumsum(0), rtol=1e-5)
    assert jnp.isnan(jax.jit(decoder)(cache, X[4:8], mask[4:8])[0]).all()


SUM = jf.incremental(lambda x: (x.cumsum(0), x.argmax(1)))


def test_past_the_end():
    _, cache = SUM(SUM.init(X), X[:10])
    with pytest.raises(ValueError, match=r"has 3 position.*room for 2 of its 12"):
        SUM(cache, X[:3])
    (sums, best), _ = jax.jit(SUM)(cache, X[:3])
    assert jnp.isnan(sums).all() and (best < 0).all()


def test_bad_calls():
    with pytest.raises(ValueError, match=r"shapes \[\(1, 3\)\]"):
        SUM(SUM.init(X), X[:1, :3])
    with pytest.raises(TypeError, match="takes a cache first"):
        SUM(X)
    with pytest.raises(ValueError, match="init takes the whole sequence"):
        SUM.init(X[:1])
    with pytest.raises(ValueError, match="does not have the length 12"):
        jf.incremental(lambda x: x[1:]).init(X)


def test_a_custom_derivative_is_kept_or_its_loss_is_refused():
    def gradient(fn):
        doubled = jax.custom_jvp(fn)
        doubled.defjvp(lambda xs, ts: (fn(*xs), 2 * fn(*ts)))
        decoder = jf.incremental(doubled)
        return jax.grad(lambda x: decoder(decoder.init(X), x)[0].sum())(X[:1])

    assert (gradient(lambda x: 3 * x) == 6).all()
    with pytest.raises(jf.UnsupportedError, match="custom derivative"):
        gradient(lambda x: x.cumsum(0))
