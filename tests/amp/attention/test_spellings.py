import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.amp.attention import spellings
from tests.amp.attention.checks import assert_like_float32, fusions
from tests.helpers import assert_close, mesh, normal, relative_error


@pytest.mark.parametrize("name", spellings.ATTENTIONS)
def test_attention_is_fused_and_right(name, plain_kernel):
    build, detail = spellings.ATTENTIONS[name]
    fn, args = build()
    (fusion,) = fusions(fn, args)
    assert (fusion.kind, fusion.fused) == ("attention", True)
    assert fusion.detail.partition("in the kernel: ")[2] == detail
    if name == "learned_temperature":  # Its gradient is a sum whose terms nearly cancel.
        assert_like_float32(fn, args, 0.01, dtype=jnp.float16)
    else:
        assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LOSSES)
def test_a_loss_is_fused_and_right(name):
    fn, args = spellings.LOSSES[name]()
    assert [f[2:4] for f in fusions(fn, args)] == [("cross-entropy", True)]
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.UNUSUAL)
def test_what_no_kernel_computes_is_tiled(name):
    build, detail = spellings.UNUSUAL[name]
    fn, args = build()
    (fusion,) = fusions(fn, args)
    assert fusion.fused and detail in fusion.detail
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LEFT_WHOLE)
def test_what_is_left_whole_has_a_reason(name):
    build, reason = spellings.LEFT_WHOLE[name]
    fn, args = build()
    found = fusions(fn, args)
    assert [f.fused for f in found] == [False]
    assert all(reason in f.detail and f.source.file == spellings.__file__ for f in found), found
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", ["dropout", "linen_dropout", "equinox_dropout"])
def test_dropout_keeps_neither_weights_nor_mask(name):
    fn, args = spellings.ATTENTIONS[name][0]()
    _, pull = jax.vjp(lambda *floats: jf.autocast(fn)(*floats, *args[3:]), *args[:3])
    square = [x.dtype for x in jax.tree.leaves(pull) if x.shape.count(spellings.T) == 2]
    assert square == []


@pytest.mark.parametrize("junk", [1e30, jnp.nan])
def test_junk_in_unused_keys_stays_hidden(junk, either_kernel):
    fn, (q, k, v, mask) = spellings.ATTENTIONS["empty_rows"][0]()
    got = jf.autocast(fn)(q, k.at[0, 30:].set(junk), v, mask)
    assert_close(got, fn(q, k, v, mask), 0.01)


def test_two_heads_that_label_each_other():
    def loss(x, w, u):
        a, b = x @ w, x @ u
        return spellings.each_token(a, b.argmax(-1)) + spellings.each_token(b, a.argmax(-1))

    x, w, _ = spellings.head(None)[1]
    args = jnp.round(4 * x), jnp.round(4 * w), jnp.round(4 * w[::-1])
    assert sorted(f.fused for f in fusions(loss, args)) == [False, True]
    assert_close(jf.autocast(loss)(*args), loss(*args), 1e-3)


def test_labels_that_differ_between_shards_of_the_same_logits():
    fn, (x, w, y) = spellings.head(spellings.each_token)
    sharded = jax.shard_map(fn, mesh=mesh(2), in_specs=(P(), P(), P("i")), out_specs=P("i"))
    args = x, w, jnp.concatenate([y, y[::-1]])
    assert_close(jax.jit(jf.autocast(sharded))(*args), jax.jit(sharded)(*args), 0.01)


def documents(fill):
    def fn(q, k, v, document):
        is_seen = document[:, None] == document
        return spellings.attend(lambda s: jnp.where(is_seen, s, fill))(q, k, v)

    return fn, (*spellings.qkv(), np.arange(spellings.T) // 40)


def test_a_nan_key_stays_in_its_document(either_kernel):
    fn, (q, k, v, document) = documents(-1e30)
    args = q, k.at[:, 50].set(jnp.nan), v, document
    assert_close(jax.jit(jf.autocast(fn))(*args)[:, :40], fn(*args)[:, :40], 0.01)


def exact(x):
    """Numbers that half precision holds, so that rounding the operands costs nothing."""
    return x.astype(jnp.bfloat16).astype(float)


def test_minus_infinity_hides_huge_scores_in_float16(either_kernel):
    fn, (q, k, v, document) = documents(-jnp.inf)
    args = 256 * exact(q), 256 * exact(k), v, document
    assert_close(jax.jit(jf.autocast(fn, jnp.float16))(*args), fn(*args), 0.01)


def test_a_weak_causal_mask_hides_nothing_from_large_scores(either_kernel):
    fn = spellings.attend(lambda s: spellings.causal(s, -1e3))
    q, k, v = spellings.qkv()
    args = -32 * abs(exact(q)), 32 * abs(exact(k)), v
    assert relative_error(fn(*args), spellings.attend(spellings.causal)(*args)) > 0.3
    both = lambda f: jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), 2))(*args)[1]
    assert_close(both(jf.autocast(fn)), both(fn), 0.02)


@pytest.mark.parametrize(
    "drop",
    [
        lambda weights, kept: weights,
        lambda weights, kept: jnp.where(kept, weights / 0.9, 0),
        lambda weights, kept: weights * (kept / 0.9),
    ],
    ids=["none", "by_where", "by_product"],
)
def test_a_dominant_key_leaves_the_queries_their_gradient(drop):
    q, k, v, cotangent = (normal(i, 2, 128, 32) for i in range(4))
    q, k = q.at[..., 0].set(5.5), k.at[:, 0].set(0).at[:, 0, 0].set(11.0)
    kept = normal(4, 2, 128, 128) > -1.28

    def loss(q):
        return jnp.sum(drop(jax.nn.softmax(q @ k.mT / 32**0.5), kept) @ v * cotangent)

    assert_close(jax.jit(jax.grad(jf.autocast(loss)))(q), jax.grad(loss)(q), 0.03)


def test_a_matmul_that_makes_a_phase_stays_in_float32():
    def fn(x, w, y):
        return spellings.each_token(5 * jnp.cos(40 * (x @ w)), y)

    args = spellings.head(None)[1]
    assert [f.fused for f in fusions(fn, args)] == [True]
    assert_close(jf.autocast(fn)(*args), fn(*args), 1e-4)


def test_weights_that_are_divided_by_other_rows_totals_reach_no_kernel():
    fn, args = spellings.attend(softmax=spellings.misaligned), spellings.qkv()
    found = fusions(fn, args)
    assert {(each.kind, each.fused) for each in found} == {("attention", True)}
    assert all("not in" in each.detail for each in found)
    assert_like_float32(fn, args)


@pytest.mark.parametrize("stops_maximum", [False, True])
def test_a_denominator_with_no_gradient(stops_maximum, plain_kernel):
    """The maximum's gradient then does not cancel, and a kernel cannot give it."""

    def softmax(scores):
        top = scores.max(-1, keepdims=True)
        terms = jnp.exp(scores - (jax.lax.stop_gradient(top) if stops_maximum else top))
        return terms / jax.lax.stop_gradient(terms.sum(-1, keepdims=True))

    # Half precision holds these exactly, so it finds the same maximum.
    args = [x.astype(jnp.float16).astype(float) for x in spellings.qkv()]
    fn = spellings.attend(softmax=softmax)
    gradient = lambda f: jax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2)))(*args)
    assert ("; in the kernel" in fusions(fn, args)[0].detail) == stops_maximum
    assert_close(gradient(jf.autocast(fn, jnp.float16)), gradient(fn), 1e-2)
