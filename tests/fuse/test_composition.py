"""Tiles work wherever the code is written, and under whatever is applied to it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import export
from tests.amp.attention.test_composition import WRAPPERS
from tests.export.runtime import run
from tests.fuse.checks import assert_same_function, fusions, largest_array
from tests.helpers import assert_close, lowered_matmuls, mesh, normal

T, WORDS = 65, 260
PARAMS = {
    "qkv": normal(0, 8, 3, 4, 2) / 3,
    "bias": normal(1, 4, 1, T),
    "head": normal(2, 8, WORDS) / 3,
}
X, Y = normal(3, 4, T, 8), jnp.arange(4 * T).reshape(4, T) % WORDS


def mask_of(y):
    document, j = jnp.cumsum(y % 29 == 0, -1), jnp.arange(y.shape[1])
    return (document[:, None, :, None] == document[:, None, None]) & (j <= j[:, None])


def layer(params, x, mask):
    q, k, v = jnp.einsum("btd,dcnh->cbtnh", x, params["qkv"])
    scores = 2 * jnp.tanh(jnp.einsum("bqnh,bknh->bnqk", q, k)) + params["bias"]
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30))
    mixed = checkpoint_name(jnp.einsum("bnqk,bknh->bqnh", weights, v), "attention")
    return x + jnp.sin(mixed).reshape(x.shape)


def model(params, x, y, wrap=lambda f: f):
    return wrap(layer)(params, x, mask_of(y)) @ params["head"]


def of_logits(z, y):
    return optax.softmax_cross_entropy_with_integer_labels(z, y).mean(-1).sum()


def loss(params, x, y):
    return of_logits(model(params, x, y), y)


def scanned(layer):
    return lambda p, x, mask: lax.scan(lambda x, _: (layer(p, x, mask), None), x, length=2)[0]


def branching(layer):
    return lambda p, x, mask: lax.cond(x[0, 0, 0] < 9, layer, lambda p, x, mask: x, p, x, mask)


def around_the_layer(wrap):
    return lambda p, x, y: of_logits(model(p, x, y, wrap), y)


PLACES = {
    "jitted_model": lambda p, x, y: of_logits(jax.jit(model)(p, x, y), y),
    "checkpointed_model": lambda p, x, y: of_logits(jax.checkpoint(model)(p, x, y), y),
    "both": lambda p, x, y: of_logits(jax.checkpoint(jax.jit(model))(p, x, y), y),
    "checkpointed_loss": lambda p, x, y: jax.checkpoint(of_logits)(model(p, x, y), y),
    "each_checkpointed": lambda p, x, y: jax.checkpoint(of_logits)(
        jax.checkpoint(model)(p, x, y), y
    ),
    "jitted_layer": around_the_layer(jax.jit),
    "scanned_layer": around_the_layer(lambda f: scanned(jax.checkpoint(f))),
    "branch": around_the_layer(branching),
    "mapped_layer": around_the_layer(
        lambda f: lambda p, *xs: jax.vmap(f, (None, 0, 0))(p, *(x[:, None] for x in xs))[:, 0]
    ),
}


@pytest.mark.parametrize("name", PLACES)
def test_no_large_array_is_whole_wherever_it_is_written(name):
    fn, length = PLACES[name], 1024
    params = {**PARAMS, "bias": normal(1, 4, 1, length)}
    args = params, normal(3, 1, length, 8), jnp.arange(length)[None] % WORDS
    assert {f[2:4] for f in fusions(fn, *args)} == {("attention", True), ("cross-entropy", True)}
    assert largest_array(jf.fuse(fn), *args) <= length * 24
    assert_close(*(jax.jit(jax.grad(f))(PARAMS, X, Y) for f in (jf.fuse(fn), fn)))


def test_a_checkpoint_around_the_model_still_stores_little():
    fn = jf.fuse(PLACES["both"])
    kept = lambda f: sum(x.size for x in jax.tree.leaves(jax.vjp(lambda p: f(p, X, Y), PARAMS)[1]))
    assert kept(fn) < kept(jf.fuse(loss)) / 2


def test_flax_lifted_transforms():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, mask):
            return x + linen.MultiHeadDotProductAttention(2)(x, mask=mask), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
    stack = linen.scan(linen.remat(Block), in_axes=linen.broadcast, **options)()

    def fn(params, x):
        return stack.apply(params, x, linen.make_causal_mask(x[..., 0]))[0].sum()

    params = stack.init(jax.random.key(0), X, None)
    assert largest_array(jf.fuse(fn), params, normal(0, 1, 1024, 8)) <= 1024 * 16
    assert_close(*(jax.jit(jax.grad(f, 1))(params, X) for f in (jf.fuse(fn), fn)))


def test_a_layer_that_is_called_often_stays_one_function():
    block = jax.jit(lambda x: layer(PARAMS, x, jnp.tri(T, dtype=bool)))
    program = jf.stage(jf.fuse(lambda x: block(block(block(x)))), X)
    assert len({op.bodies[0].jaxpr for op in program.ops}) == 1


@pytest.mark.parametrize(
    ("transform", "forward"), [(jf.fuse, "TiledSoftmax"), (jf.autocast(force="*"), "Attention")]
)
@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("attention"),
    ],
    ids=["dots", "name"],
)
def test_a_checkpoint_policy_can_save_the_result_of_attention(transform, forward, policy):
    def forward_passes(policy):
        fn = transform(lambda p: jax.checkpoint(layer, policy=policy)(p, X, mask_of(Y)).sum())
        return sum(op.name == forward for op in jf.walk(jax.value_and_grad(fn), PARAMS))

    assert (forward_passes(policy), forward_passes(None)) == (1, 2)


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "autocast_again"])
def test_under_other_transformations(name, monkeypatch):
    monkeypatch.setattr("tests.amp.attention.test_composition.PARAMS", PARAMS)
    assert_close(*(jax.jit(WRAPPERS[name](f))(PARAMS, X, Y) for f in (jf.fuse(loss), loss)), 2e-5)


def test_a_gradient_inside():
    fn = jax.grad(loss)
    assert_close(jax.jit(jf.fuse(fn))(PARAMS, X, Y), fn(PARAMS, X, Y))


def test_fusing_twice_changes_nothing():
    once = jf.fuse(loss)
    assert lowered_matmuls(jf.fuse(once), PARAMS, X, Y) == lowered_matmuls(once, PARAMS, X, Y)
    assert_same_function(jf.fuse(loss), (PARAMS, X, Y))


SPLITS = {
    "batch": ({}, P("i")),
    "heads": ({"qkv": P(None, None, "i"), "bias": P("i")}, P()),
    "vocabulary": ({"head": P(None, "i")}, P()),
}


@pytest.mark.parametrize("name", SPLITS)
def test_split_arrays_are_not_gathered(name):
    specs, of_batch = SPLITS[name]
    place = lambda x, spec: jax.device_put(x, NamedSharding(mesh(), spec))
    params = {key: place(x, specs.get(key, P())) for key, x in PARAMS.items()}
    args = params, place(X, of_batch), place(Y, of_batch)
    ours, plain = (jax.jit(jax.grad(f)).lower(*args).compile() for f in (jf.fuse(loss), loss))
    gathers = lambda step: len(re.findall(r"(all-gather|all-to-all)\(", step.as_text()))
    assert gathers(ours) <= gathers(plain)
    assert_close(ours(*args), jax.grad(loss)(PARAMS, X, Y))


def test_flat_tokens_that_are_split_are_not_gathered():
    fn = jf.fuse(lambda w, x, y: of_logits(x @ w, y))
    x, y = jax.device_put((normal(0, 256, 8), np.arange(256)), NamedSharding(mesh(), P("i")))
    text = jax.jit(jax.grad(fn)).lower(PARAMS["head"], x, y).compile().as_text()
    assert "while(" in text and not re.search("all-gather|all-to-all", text)


def test_on_an_explicit_mesh():
    devices = mesh(kind=AxisType.Explicit)
    x, y = jax.device_put((X, Y), NamedSharding(devices, P("i")))
    with jax.set_mesh(devices):
        assert [f.fused for f in fusions(loss, PARAMS, x, y)] == [True, True]
        got = jax.jit(jax.grad(jf.fuse(loss)))(PARAMS, x, y)
    assert_close(got, jax.grad(loss)(PARAMS, X, Y))


def test_inside_shard_map():
    summed = lambda *args: lax.psum(loss(*args), "i")
    fn = jax.shard_map(summed, mesh=mesh(), in_specs=(P(), P("i"), P("i")), out_specs=P())
    assert [f.fused for f in fusions(fn, PARAMS, X, Y)] == [True, True]
    assert_close(*(jax.jit(jax.grad(f))(PARAMS, X, Y) for f in (jf.fuse(fn), loss)))


def test_a_saved_function_is_still_tiled(tmp_path):
    export.save(tmp_path / "loss", jf.fuse(loss), PARAMS, X, Y, gradients=True)
    loaded = export.load(tmp_path / "loss")
    assert_close(*(jax.value_and_grad(f)(PARAMS, X, Y) for f in (loaded, loss)))
    assert largest_array(loaded, PARAMS, X, Y) < 4 * 4 * T * T / 4


def test_onnx():
    def fn(params, x, y, key):
        drop = functools.partial(jax.random.bernoulli, jax.random.wrap_key_data(key), 0.9)
        scores = x @ x.mT
        return loss(params, x, y), (jax.nn.softmax(scores) * drop(scores.shape)) @ x

    args = PARAMS, X, Y, np.array([1, 2], np.uint32)
    assert_close(run(export.to_onnx(jf.fuse(fn), *args), *args), [*fn(*args)])


def test_a_mask_that_cannot_run_on_blocks_is_listed():
    def fn(x):
        mask = jnp.zeros((4096, 4096), bool).at[jnp.arange(4096)[::-1], 0].set(True)
        return jax.nn.softmax(jnp.where(mask, x @ x.T, -1e9)) @ x

    whole, tiled = sorted(fusions(fn, normal(0, 4096, 8)), key=lambda f: f.fused)
    assert tiled.fused and "comes whole from scatter at test_composition.py" in whole.detail
