import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.amp.fuse import spellings
from tests.amp.fuse.checks import assert_like_float32, fusions
from tests.helpers import assert_close, mesh


@pytest.mark.parametrize("name", spellings.ATTENTIONS)
def test_attention_is_fused_and_right(name):
    build, detail = spellings.ATTENTIONS[name]
    fn, args = build()
    assert [f[2:5] for f in fusions(fn, args)] == [("attention", True, detail)]
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LOSSES)
def test_a_loss_is_fused_and_right(name):
    fn, args = spellings.LOSSES[name]()
    assert [f[2:4] for f in fusions(fn, args)] == [("cross-entropy", True)]
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", spellings.LOOKALIKES)
def test_a_lookalike_is_left_alone_with_a_reason(name):
    build, reason = spellings.LOOKALIKES[name]
    fn, args = build()
    found = fusions(fn, args)
    assert [f.fused for f in found] == ([] if reason is None else [False])
    assert all(reason in f.detail and f.source.file == spellings.__file__ for f in found), found
    assert_like_float32(fn, args)


@pytest.mark.parametrize("name", ["dropout", "linen_dropout", "equinox_dropout"])
def test_of_the_weights_dropout_keeps_only_its_mask(name):
    fn, args = spellings.ATTENTIONS[name][0]()
    _, pull = jax.vjp(lambda *floats: jf.autocast(fn)(*floats, *args[3:]), *args[:3])
    square = [x.dtype for x in jax.tree.leaves(pull) if x.shape.count(spellings.T) == 2]
    assert square == [bool]


@pytest.mark.parametrize("junk", [1e30, jnp.nan])
def test_junk_in_unused_keys_stays_hidden(junk):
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
