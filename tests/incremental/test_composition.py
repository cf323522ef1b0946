"""A decoder under JAX's transformations and jaxform's, and for each framework's models."""

import dataclasses

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gpt2
import jaxform as jf
from jaxform import export
from jaxform._incremental import prefixes
from tests.helpers import assert_close, mesh, normal
from tests.incremental.stacks import decoded

LENGTH = 32
PARAMS = jax.tree.map(lambda x: 4 * x, gpt2.random_params(50, 64, depth=1, context=2**14))
TOKENS = np.random.default_rng(0).integers(0, 50, (2, LENGTH), np.int32)
DECODER = jf.incremental(gpt2.forward, (None, 1), 1)
CUTS = 0, 3, 6, 9, 20, 23, 26, 29, 32


@pytest.fixture(scope="module")
def expected():
    return jax.jit(gpt2.forward)(PARAMS, TOKENS)


@pytest.fixture(autouse=True)
def _short_prefixes(monkeypatch):
    monkeypatch.setattr(prefixes, "_LEAST_ON_CPU", 0)
    monkeypatch.setattr(prefixes, "_FEWEST_KEYS", 8)


def logits(step, cuts=CUTS):
    return decoded(step, DECODER.init(PARAMS, TOKENS), (PARAMS, TOKENS), cuts, (None, 1))


def test_without_jit(expected):
    assert_close(logits(DECODER, (0, 3, 6)), expected[:, :6])


def test_the_empty_part_of_the_cache_is_not_read(expected):
    cache = DECODER.init(PARAMS, TOKENS)
    spoilt = tuple(x.at[..., 8:, :].set(jnp.nan) for x in cache.arrays)
    out, _ = jax.jit(DECODER)(dataclasses.replace(cache, arrays=spoilt), PARAMS, TOKENS[:, :3])
    assert_close(out, expected[:, :3])


def test_each_example_has_its_own_position_under_vmap(expected):
    decoder = jf.incremental(gpt2.forward, (None, 0))
    empty = decoder.init(PARAMS, TOKENS[0])
    caches = [jax.jit(decoder)(empty, PARAMS, TOKENS[i, :n])[1] for i, n in enumerate((4, 20))]
    cache = jax.tree.map(lambda *xs: jnp.stack(xs), *caches)
    step, args = (
        jax.jit(jax.vmap(decoder, (0, None, 0))),
        (cache, PARAMS, TOKENS[[0, 1], [4, 20], None]),
    )
    out, cache = step(*args)
    assert_close(out[:, 0], expected[[0, 1], [4, 20]])
    assert cache.position.tolist() == [5, 21]
    assert "stablehlo.case" in step.lower(*args).as_text()


def test_an_autocast_loop_rounds_once_and_holds_the_cache_in_half(expected):
    def run(params, tokens):
        step = lambda cache, column: DECODER(cache, params, column[:, None])[::-1]
        return lax.scan(step, DECODER.init(params, tokens), tokens.T)[1][:, :, 0].swapaxes(0, 1)

    assert_close(jax.jit(jf.autocast(run))(PARAMS, TOKENS), expected, 0.02)
    loop = next(op for op in jf.walk(jf.autocast(run), PARAMS, TOKENS) if op.kind == "loop")
    assert [t.dtype for t in loop.out_types if t.shape[-2:] == (LENGTH, 64)] == [jnp.bfloat16] * 2
    casts = (x for x in loop.bodies[0].pruned().ops if x.primitive.name == "convert_element_type")
    assert max(op.in_types[0].size for op in casts) < 64 * 64


def test_a_cache_may_be_cast_to_half(expected):
    cache = DECODER.init(PARAMS, TOKENS)
    cache = dataclasses.replace(cache, arrays=tuple(x.astype(jnp.bfloat16) for x in cache.arrays))
    out, cache = jax.jit(jf.autocast(DECODER))(cache, PARAMS, TOKENS[:, :5])
    assert_close(out, expected[:, :5], 0.02)
    assert cache.arrays[0].dtype == jnp.bfloat16


def windowed(x):
    return jax.nn.dot_product_attention(x, x, x, is_causal=True, local_window_size=(99, 0))


@pytest.mark.parametrize("name", ["full", "window"])
def test_a_prompt_is_read_in_linear_memory_under_fuse(name):
    length = 2**14
    args = PARAMS, jax.ShapeDtypeStruct((1, length), jnp.int32)
    decoder = DECODER
    if name == "window":
        decoder, args = (
            jf.incremental(windowed),
            (jax.ShapeDtypeStruct((length, 1, 16), jnp.float32),),
        )
    step = jax.jit(jf.fuse(decoder)).lower(jax.eval_shape(decoder.init, *args), *args)
    assert step.compile().memory_analysis().temp_size_in_bytes < length**2 / 4


def test_a_fused_prompt_is_right():
    x, decoder = normal(0, 300, 1, 16), jf.incremental(windowed)
    out = decoded(
        lambda c, x: jax.jit(jf.fuse(decoder))(c, x[0]),
        decoder.init(x),
        [x[None]],
        (0, 150, 300),
        [1],
    )
    assert_close(out.swapaxes(0, 1).reshape(x.shape), windowed(x))


def test_the_cache_is_updated_in_place():
    whole = jax.ShapeDtypeStruct((2, 2**14), jnp.int32)
    cache = jax.eval_shape(DECODER.init, PARAMS, whole)
    text = (
        jax.jit(DECODER, donate_argnums=0).lower(cache, PARAMS, TOKENS[:, :1]).compile().as_text()
    )
    assert not [line for line in text.splitlines() if "16384,64]" in line and " copy(" in line]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_batch_that_is_split_over_devices(kind, expected):
    def model(params, x):
        return gpt2.block(params["blocks"][0], x)

    x, decoder = normal(0, 2, LENGTH, 64), jf.incremental(model, (None, 1), 1)
    with jax.set_mesh(mesh(2, kind)):
        split = jax.device_put(x, NamedSharding(mesh(2, kind), PartitionSpec("i")))
        params = jax.device_put(PARAMS, NamedSharding(mesh(2, kind), PartitionSpec()))
        cache = decoder.init(params, split)
        out = decoded(jax.jit(decoder), cache, (params, split), (0, 4, 8), (None, 1))
    assert_close(jax.device_get(out), model(PARAMS, x)[:, :8])


def test_it_is_saved(expected, tmp_path):
    export.save(tmp_path / "step", DECODER, DECODER.init(PARAMS, TOKENS), PARAMS, TOKENS[:, :4])
    assert_close(logits(export.load(tmp_path / "step"), range(0, 33, 4)), expected)


def test_it_runs_in_onnx_runtime(expected):
    cache = DECODER.init(PARAMS, TOKENS)
    model = export.to_onnx(lambda cache, x: DECODER(cache, PARAMS, x), cache, TOKENS[:, :1])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]

    def step(arrays, _, tokens):
        out, *arrays = session.run(None, dict(zip(names, [*arrays, tokens], strict=True)))
        return out, arrays

    first = [*map(np.asarray, jax.tree.leaves(cache))]
    assert_close(decoded(step, first, (PARAMS, TOKENS), range(33), (None, 1)), expected)


X = normal(0, 2, 12, 8)


def with_linen():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x += linen.Conv(8, (3,), padding="CAUSAL")(x) + linen.RNN(linen.GRUCell(8))(x)
            mask = linen.make_causal_mask(x[..., 0])
            return x + linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x), mask=mask), None

    model = linen.scan(linen.remat(Block), {"params": 0}, split_rngs={"params": True}, length=2)()
    params = jax.jit(model.init)(jax.random.key(0), X, None)
    return lambda x: model.apply(params, x, None)[0]


def with_nnx():
    class Model(nnx.Module):
        def __init__(self):
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.attention(x, mask=nnx.make_causal_mask(x[..., 0]))

    return Model()


def with_equinox():
    class Model(eqx.Module):
        attention: eqx.nn.MultiheadAttention

        def __call__(self, x):
            rotate = jax.vmap(eqx.nn.RotaryPositionalEmbedding(4), 1, 1)
            heads = lambda q, k, v: (rotate(q), rotate(k), v)
            mask = jnp.tril(jnp.ones((x.shape[1],) * 2, bool))
            return jax.vmap(lambda x: self.attention(x, x, x, mask, process_heads=heads))(x)

    return Model(eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0)))


def with_haiku():
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.LSTM(8)
        x, _ = hk.dynamic_unroll(core, x, core.initial_state(2), time_major=False)
        attention = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
        return attention(x, x, x, np.tri(x.shape[1])[None, None])

    params = jax.jit(model.init)(jax.random.key(0), X)
    return lambda x: model.apply(params, x)


@pytest.mark.parametrize("build", [with_linen, with_nnx, with_equinox, with_haiku])
def test_frameworks(build):
    model = build()
    decoder = jf.incremental(model, 1, 1)
    step = jax.jit(lambda cache, x: decoder(cache, x))
    assert_close(
        decoded(step, decoder.init(X), [X], (0, 4, 8, 12), [1]), jax.jit(lambda x: model(x))(X)
    )
