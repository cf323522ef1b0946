import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest

import jaxform as jf
from jaxform.axes import random_bits
from tests.amp.attention import spellings
from tests.fuse.checks import assert_rows_close, assert_same_function, fusions, largest_array
from tests.helpers import assert_close, normal

T = 100
QKV = tuple(normal(i, 2, T, 4) for i in range(3))
J = np.arange(T)


def attend(edit, weigh=jax.nn.softmax):
    def fn(q, k, v, *rest):
        j = jnp.arange(k.shape[-2])
        return weigh(edit(q @ k.mT, jnp.arange(q.shape[-2])[:, None], j, *rest)) @ v

    return fn


LONG = tuple(normal(i, 112, 4) for i in range(3))
DOCUMENT = np.arange(112) // 32


@pytest.mark.parametrize(
    ("edit", "pairs"),
    [
        (lambda s, i, j, d: jnp.where(j <= i, s, -jnp.inf), 28),
        (lambda s, i, j, d: s + (j > i) * -1e9, 28),
        (lambda s, i, j, d: s * (j <= i) - 1e4 * (1.0 - (j <= i)), 28),
        (lambda s, i, j, d: jnp.where((j <= i) & (i - j < 16), 9 * jnp.tanh(s), -1e30), 13),
        (lambda s, i, j, d: jnp.where(d[i] == d[j], s, jnp.finfo(s.dtype).min), 13),
        (lambda s, i, j, d: jnp.where(j < 16 * d.max(), s, -1e9), 21),
        (lambda s, i, j, d: jnp.where(d[:, None] - d + np.eye(112, k=200) == 0, s, -1e9), 13),
        (lambda s, i, j, d: jnp.where(j <= i, s, -2.0), 49),
    ],
    ids=["where", "sum", "product", "window", "packed", "padded", "array", "weak"],
)
def test_hidden_blocks_are_skipped_in_both_passes(edit, pairs, visits):
    total = lambda f: lambda q: jnp.sin(f(q, *LONG[1:], DOCUMENT)).sum()
    got = jax.block_until_ready(jax.jit(jax.grad(total(jf.fuse(attend(edit)))))(LONG[0]))
    assert len(visits) == 2 * pairs
    assert_rows_close(got, jax.grad(total(attend(edit)))(LONG[0]))


@pytest.mark.parametrize("fill", [-1e9, jnp.finfo(jnp.float32).min])
def test_a_row_that_sees_no_key_averages_every_value(fill):
    fn = attend(lambda s, i, j: jnp.where((j <= i) & (j >= 30), s, fill))
    assert_close(fn(*QKV)[:, 3], QKV[2].mean(1))
    assert_same_function(fn, QKV)


def test_a_row_of_minus_infinities_is_nan_unless_the_softmax_has_a_mask():
    fn = attend(lambda s, i, j: jnp.where(j < i, s, -jnp.inf))
    assert np.isnan(fn(*QKV)[:, 0]).all()
    assert_rows_close(jf.fuse(fn)(*QKV), fn(*QKV))
    masked = attend(lambda s, i, j: s, lambda s: jax.nn.softmax(s, where=J[:, None] > J))
    assert_same_function(masked, QKV)


def test_a_fill_hides_nothing_from_scores_that_are_as_low():
    fn = attend(lambda s, i, j, shift: jnp.where(j <= i, jnp.round(s) + shift, -1000.0))
    assert_rows_close(jf.fuse(fn)(*QKV, -1000), fn(*QKV, -1000))


def test_positions_that_wrap_around_hide_nothing():
    fn = attend(lambda s, i, j: jnp.where((j - i).astype(jnp.uint8) > 100, s, -1e9))
    assert_same_function(fn, QKV)


def test_a_tied_largest_score_shares_its_gradient():
    def fn(q, k, v):
        scores = q @ k.mT
        return jax.nn.softmax(scores) @ v, scores.max(-1)

    assert_same_function(fn, (0 * QKV[0], *QKV[1:]))


def test_a_custom_derivative_of_the_scores_is_kept():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    q, k, v = (jnp.round(x) for x in QKV)  # Many scores are 0, where `maximum` is not a ReLU.
    fn = attend(lambda s, i, j: jax.nn.relu(s) + 0.3 * reversed_gradient(s))
    assert [f.fused for f in fusions(fn, q, k, v)] == [True]
    gradient = lambda f: jax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2)))(q, k, v)
    assert_rows_close(gradient(jf.fuse(fn)), gradient(fn))


def dropout(key):
    drop = lambda s: jax.nn.softmax(s) * jax.random.bernoulli(key, 0.5, s.shape)
    return attend(lambda s, i, j: s, drop)


def test_dropout_under_vmap_draws_the_same_bits():
    keys = jax.random.split(jax.random.key(0), 2)
    assert_same_function(jax.vmap(lambda q, k, v, key: dropout(key)(q, k, v)), (*QKV, keys))


@pytest.mark.parametrize(("impl", "is_partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_bits_that_do_not_follow_from_an_index_are_drawn_whole(impl, is_partitionable):
    fn = dropout(jax.random.key(0, impl=impl))
    with jax.threefry_partitionable(is_partitionable):
        assert_rows_close(jf.fuse(fn)(*QKV), fn(*QKV))


def test_an_index_beyond_32_bits_draws_what_the_hash_of_it_gives():
    rows, stride, offset = np.array([0, 70000, 2**31 - 1]), 2**33 + 2**31 + 12345, 2**32 - 1
    index = np.array([(int(i) * stride + offset) % 2**64 for i in rows], np.uint64)
    key = [jnp.full(3, word, jnp.uint32) for word in (5, 7)]
    words = (index >> 32).astype(np.uint32), index.astype(np.uint32)
    first, second = jax.extend.random.threefry2x32_p.bind(*key, *words)
    got = random_bits.at(key, [(jnp.asarray(rows, jnp.int32), stride)], offset, jnp.uint32)
    np.testing.assert_array_equal(got, first ^ second)


def test_half_precision_code_keeps_its_dtypes():
    fn = attend(lambda s, i, j: jnp.where(j <= i, s, -jnp.inf))
    halves = [x.astype(jnp.bfloat16) for x in QKV]
    both = lambda f, *xs: jax.value_and_grad(lambda *xs: f(*xs).astype(float).sum(), 2)(*xs)[1]
    assert jf.fuse(fn)(*halves).dtype == jnp.bfloat16
    assert_close(both(jf.fuse(fn), *halves).astype(float), both(fn, *QKV), 0.02)


def test_double_precision():
    with jax.enable_x64():
        fn = attend(lambda s, i, j: jnp.where(j <= i, s, -200.0))
        assert_same_function(fn, [x.astype(jnp.float64) for x in QKV], 1e-12)


@pytest.mark.parametrize("name", ["linen_dropout", "library_window", "passed_down", "equinox"])
def test_the_libraries_attention(name):
    assert_same_function(*spellings.ATTENTIONS[name][0]())


def test_attention_without_a_softmax_is_tiled_once_it_is_large():
    fn = attend(lambda s, i, j: jnp.where(j <= i, s, -jnp.inf), jax.nn.sigmoid)
    x = jax.ShapeDtypeStruct((4096, 16), jnp.float32)
    assert fusions(fn, *QKV) == ()
    assert [f[2:4] for f in fusions(fn, x, x, x)] == [("attention", True)]
    assert largest_array(lambda *xs: jf.fuse(fn)(*xs).sum(), x, x, x) <= 4096 * 16


def test_a_feed_forward_layer_is_left_alone():
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((65536, 64), (64, 256)))
    assert fusions(lambda x, w: jax.nn.gelu(x @ w) @ w.T, x, w) == ()


def test_tracing_does_not_depend_on_the_length():
    def operations(length):
        def fn(x):
            is_seen = jnp.tril(jnp.ones((length, length), bool))
            return (jax.nn.softmax(jnp.where(is_seen, x @ x.T, -jnp.inf)) @ x).sum()

        x = jax.ShapeDtypeStruct((length, 8), jnp.float32)
        return [op.primitive for op in jf.walk(jax.grad(jf.autocast(fn)), x)]

    assert operations(2**20) == operations(2**17)  # A whole mask would take a terabyte.


def test_a_mask_on_exponentials_that_have_no_maximum_taken_off():
    def fn(q, k, v):
        terms = jnp.where(J < 99, jnp.exp(q @ k.mT + jnp.where(J < 99, -30.0, 80.0)), 0)
        return terms @ v / terms.sum(-1, keepdims=True)

    args = QKV[0] / 4, *QKV[1:]
    assert np.isfinite(fn(*args)).all()
    assert_rows_close(jf.fuse(fn)(*args), fn(*args))


def test_complex_values():
    assert_same_function(lambda q, k, v: (jax.nn.softmax(q @ k.mT) @ (v + 1j * k)).imag, QKV)


def test_a_bias_from_a_matmul_is_listed_once():
    def edit(s, i, j, table):
        return s + jax.nn.one_hot(jnp.clip(i - j, 0, 7), 8) @ table

    assert_same_function(attend(edit), (*QKV, normal(3, 8)))


def test_weights_that_leave_a_checkpoint():
    weigh = jax.checkpoint(lambda q, k: jax.nn.softmax(q @ k.mT))
    assert_same_function(lambda q, k, v: weigh(q, k) @ v, QKV)
