"""Checkpoints that come in half precision, and weights that cross the network."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gpt2
import jaxform as jf
from tests.helpers import assert_close, mesh, normal, relative_error


def as_dtype(dtype, tree):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def test_they_are_fused_and_keep_no_more_than_float32_ones():
    wide = gpt2.random_params(512, 64, depth=2, context=64)
    half, tokens = as_dtype(jnp.bfloat16, wide), jnp.arange(256).reshape(4, 64)
    ours, theirs = (jf.amp.explain(jf.autocast(gpt2.loss), p, tokens) for p in (half, wide))
    assert [(f.fused, f.calls) for f in ours.fusions] == [(True, 2), (True, 1)]
    assert ours.stored_bytes <= theirs.stored_bytes
    got = jax.jit(jax.grad(jf.autocast(gpt2.loss)))(half, tokens)
    assert {x.dtype for x in jax.tree.leaves(got)} == {jnp.dtype(jnp.bfloat16)}
    want = jax.jit(jax.grad(gpt2.loss))(as_dtype(jnp.float32, half), tokens)
    assert relative_error(got, want) < 0.02


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("control", ["keep", "full_precision"])
def test_a_request_for_float32_avoids_an_overflow(control, wrap):
    matmul = wrap(lambda w, x: x @ w)
    matmul = jf.full_precision(matmul) if control == "full_precision" else matmul
    keep = "w" if control == "keep" else ()
    head = jf.autocast(lambda w, x: matmul(w, x) / 1000, jnp.float16, keep=keep)
    w, x = jnp.full((4, 4), 300, jnp.float16), jnp.full((2, 4), 100, jnp.float16)
    assert_close(head(w, x), jnp.full((2, 4), 120, jnp.float16))
    assert [p.dtype for p in jf.amp.explain(head, w, x).products] == ["float32"]


@pytest.mark.parametrize("scan", [False, True, "checkpoint"])
def test_an_upcast_weight_is_not_kept_in_float32(scan):
    def loss(ws, x):
        ws = ws.astype(jnp.float32)
        layer = lambda x, w: (jnp.tanh(x @ w), None)
        layer = jax.checkpoint(layer) if scan == "checkpoint" else layer
        x = lax.scan(layer, x, ws)[0] if scan is True else layer(layer(x, ws[0])[0], ws[1])[0]
        return jnp.sum(x**2)

    args = (normal(0, 2, 64, 64) / 8).astype(jnp.bfloat16), normal(1, 4, 64)
    stored = jf.amp.explain(jf.autocast(loss), *args).stored
    assert sum(s.bytes for s in stored if s.dtype == "float32") < 64 * 64 * 4
    assert_close(jax.grad(jf.autocast(loss))(*args), jax.grad(loss)(*args), 0.02)


@pytest.mark.parametrize("name", ["all_gather", "reshard"])
def test_weights_cross_the_network_in_half(name):
    devices = mesh(4, AxisType.Explicit)
    gathered = lambda w, x: jnp.tanh(x @ lax.all_gather(w, "i", tiled=True))
    layer = {
        "all_gather": jax.shard_map(gathered, mesh=devices, in_specs=P("i"), out_specs=P("i")),
        "reshard": lambda w, x: jnp.tanh(x @ jax.sharding.reshard(w, P())),
    }[name]
    args = jax.device_put((normal(0, 16, 16), normal(1, 8, 16)), NamedSharding(devices, P("i")))
    with jax.set_mesh(devices):
        ops = [op for op in jf.walk(jf.autocast(layer), *args) if name in op.primitive.name]
        assert [op.in_types[0].dtype for op in ops] == [jnp.bfloat16]
        assert_close(jax.jit(jf.autocast(layer))(*args), jax.jit(layer)(*args), 0.02)
