"""A small update keeps its effect, whatever its form and however it is merged into its weight."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, normal

X, BASE = normal(0, 8, 32), normal(1, 32, 48) / 6
A, B = normal(2, 32, 2), 1e-4 * normal(3, 2, 48)


def stacked(x, base, a, b):
    bases, lefts = (jnp.stack([w, -2 * w]) for w in (base, a))
    merged = bases + jnp.einsum("lir,ro->lio", lefts, b)
    return lax.scan(lambda total, w: (total + x @ w, None), jnp.zeros((8, 48)), merged)[0]


def by_heads(x, base, a, b):
    merged = base.reshape(32, 4, 12) + (a @ b).reshape(32, 4, 12)
    return jnp.einsum("ti,ihd->thd", x, merged).reshape(8, 48)


def magnitudes(x, base, a, b):
    merged = base + a @ b
    return x @ (merged / lax.stop_gradient(jnp.linalg.norm(base, axis=0)) * jnp.arange(48.0))


def dora(x, base, a, b, axis=0):
    merged = base + a @ b
    return x @ (2 * merged / jnp.linalg.norm(merged, axis=axis, keepdims=True))


def convolution(x, base, a, b):
    kernel = (base + a @ b).reshape(2, 16, 48)
    return lax.conv_general_dilated(x.reshape(8, 2, 16), kernel, (1,), "VALID", None, None, NUMBERS)


custom = jax.custom_vjp(lambda x, w: x @ w)
custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda xs, ct: (ct @ xs[1].T, xs[0].T @ ct))
MESH = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
NUMBERS = "NHC", "HIO", "NHC"
FACTORED = {
    "plain": lambda x, base, a, b: x @ (base + a @ b),
    "scaled": lambda x, base, a, b: x @ (-(a @ b) * x[0, 0] / 2 + base),
    "subtracted": lambda x, base, a, b: x @ (2 * (base - 3 * a @ b)),
    "transposed": lambda x, base, a, b: ((base.T + (a @ b).T) @ x.T).T,
    "factors transposed": lambda x, base, a, b: x @ (base.T + b.T @ a.T).T,
    "two adapters": lambda x, base, a, b: x @ (base + a @ b + a[::-1] @ b),
    "a sum of adapters": lambda x, base, a, b: x @ (base + sum([a @ b, a[::-1] @ b])),
    "three factors": lambda x, base, a, b: x @ (base + a @ jnp.tri(2) @ b),
    "a half base": lambda x, base, a, b: x @ (base.astype(jnp.bfloat16) + a @ b),
    "split": lambda x, base, a, b: jnp.hstack([x @ w for w in jnp.split(base + a @ b, 3, 1)]),
    "across calls": lambda x, base, a, b: jax.checkpoint(jnp.dot)(x, jax.jit(jnp.add)(base, a @ b)),
    "mapped": lambda x, base, a, b: jax.vmap(lambda x, a: x @ (base + a @ b))(x, x[..., None] * a),
    "stacked": stacked,
    "by heads": by_heads,
    "magnitudes": magnitudes,
}
MERGED = {
    "masked": lambda x, base, a, b: x @ (base + (a @ b) * (base > 0)),
    "convolution": convolution,
    "selected": lambda x, base, a, b: x @ (base + jnp.where(base > 0, a @ b, 0)),
    "switched": lambda x, base, a, b: x @ jnp.where(x[0, 0] > -9, base + a @ b, base),
    "branch": lambda x, base, a, b: x @ lax.cond(x[0, 0] > -9, lambda: base + a @ b, lambda: base),
    "custom derivative": lambda x, base, a, b: custom(x, base + a @ b),
    "joined": lambda x, base, a, b: x @ jnp.hstack([base + a @ b, base]),
    "some columns": lambda x, base, a, b: x @ base.at[:, :16].add(a @ b[:, :16]),
    "summed": lambda x, base, a, b: x @ (base + (jnp.stack([a, a]) @ jnp.stack([b, b])).sum(0)),
    "shared": lambda x, base, a, b: lax.map(lambda w: x @ w, jnp.stack([base, base[::-1]]) + a @ b),
    "sharded": lambda x, base, a, b: jax.shard_map(
        jnp.matmul, mesh=MESH, in_specs=(jax.P(), jax.P(None, "i")), out_specs=jax.P(None, "i")
    )(x, base + a @ b),
    "DoRA": dora,
    "DoRA by rows": lambda *args: dora(*args, axis=1),
    "LoHa": lambda x, base, a, b: x @ (base + (a @ b) * (a[::-1] @ base[:2]) * 6),
    "LoKr": lambda x, base, a, b: x @ (base + jnp.kron(a[:4], a[:8] @ b[:, :24])),
    "Kronecker": lambda x, base, a, b: x @ (base + jnp.kron(a[:16, :1], b)),
    "a sine": lambda x, base, a, b: x @ (base + jnp.sin(100 * a @ b) / 100),
    "an outer product": lambda x, base, a, b: x @ (base + a[:, :1] * b[0]),
    "dense": lambda x, base, a, b: x @ (base + jnp.tile(b, (16, 1))),
    "dense, on the left": lambda x, base, a, b: jax.vmap((base + jnp.tile(b, (16, 1))).T.dot)(x),
    "dense, in a loop": lambda x, base, a, b: lax.map(
        lambda w: x @ w, jnp.stack([base, -base]) + jnp.tile(b, (2, 16, 1))
    ),
    "sparse": lambda x, base, a, b: x @ base.at[jnp.array([3, 7])].add(9 * b),
    "IA3": lambda x, base, a, b: x @ (base * (1 + 9 * b[0])),
    "IA3 by rows": lambda x, base, a, b: x @ ((1 + 9 * b[0, :32])[:, None] * base),
}
SPELLINGS = FACTORED | MERGED


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_young_adapter_has_its_effect_and_gradient(name):
    def measured(fn):
        grads = jax.grad(lambda *xs: jnp.sum(jnp.sin(fn(*xs))), (0, 1, 2, 3))(X, BASE, A, B)
        return fn(X, BASE, A, B) - fn(X, BASE, A, 0 * B), *grads

    plain = SPELLINGS[name]
    if name == "magnitudes":
        measured = lambda fn: (fn(X, BASE, A, B) - fn(X, BASE, A, 0 * B),)
    got, want = (jax.jit(measured, static_argnums=0)(fn) for fn in (jf.autocast(plain), plain))
    for ours, exact in zip(got, want, strict=True):
        assert_close(ours, exact, 0.03)


@pytest.mark.parametrize("name", FACTORED)
def test_the_update_is_never_formed(name):
    report = jf.amp.explain(jf.autocast(FACTORED[name]), X, BASE, A, B)
    base_alone = 2 * 8 * 32 * 48 * (1 + (name == "stacked"))
    assert sum(x.flops for x in report.products) <= 1.25 * base_alone


def test_masked_scores_and_a_cache_are_not_adapters():
    def fn(x, w, cache):
        keys = lax.dynamic_update_slice(cache, x @ w, (0, 0))
        return jnp.tril(x @ x.T) @ keys

    report = jf.amp.explain(jf.autocast(fn), A, B, jnp.zeros((32, 48)))
    assert sum(x.calls for x in report.products) == 3


def test_a_residual_stream_is_not_an_adapter():
    def fn(x, w, a, b):
        x = jnp.tanh(x @ w)
        return (x + jnp.tanh(x @ b.T) @ b) @ w.T

    assert sum(x.calls for x in jf.amp.explain(jf.autocast(fn), X, BASE, A, B).products) == 4


def test_dora_multiplies_its_base_in_half():
    report = jf.amp.explain(jf.autocast(dora), X, BASE, A, B)
    assert max(report.products, key=lambda row: row.flops).dtype == "bfloat16"


WIDE, SQUARE = normal(4, 64, 32), normal(5, 32, 32) / 6
mlp = lambda h, w: jnp.tanh(h @ w) @ w
rms = lambda h: h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True))
ORDINARY = {
    "positions": lambda x, y, w: mlp(x + y, w),
    "positions, under vmap": lambda x, y, w: jax.vmap(lambda v: w @ jnp.tanh(w @ v))(x + y),
    "a lookup": lambda x, y, w: mlp(rms(x[jnp.arange(64) % 9] + y), w),
    "noise": lambda x, y, w: mlp(0.9 * x + jax.random.normal(jax.random.key(0), x.shape), w),
    "a gain": lambda x, y, w: mlp(rms(x) * (1 + y[0]), w),
    "patches": lambda x, y, w: mlp(rms(x @ y.T + y @ x.T) @ y, w),
    "a scanned stream": lambda x, y, w: lax.scan(
        lambda h, _: (h + mlp(h, w), None), x + y, length=2
    )[0],
    "a bias on scores": lambda x, y, w: jax.nn.softmax(x @ y.T + w[0, 0] * jnp.eye(64)) @ (x @ w),
    "rotary keys": lambda x, y, w: x @ (y * jnp.cos(x) + y[:, ::-1] * jnp.sin(x)).T,
    "self-loops": lambda x, y, w: (w + jnp.eye(32)) @ jnp.tanh(w @ w),
    "a pruned weight": lambda x, y, w: mlp(x, w * (1 - (w > 0))),
    "a normalised weight": lambda x, y, w: mlp(x, (w - w.mean(0)) / w.std(0) * y[0]),
    "a quantised weight": lambda x, y, w: mlp(x, w + lax.stop_gradient(jnp.round(8 * w) / 8 - w)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_network_loses_no_half_matmul(name):
    fn, args = ORDINARY[name], (WIDE, WIDE[::-1], SQUARE)
    report = jf.amp.explain(jf.autocast(fn, fuse=False), *args)
    assert {row.dtype for row in report.products} == {"bfloat16"}
    written = jf.amp.explain(fn, *args).products
    assert sum(row.calls for row in report.products) == sum(row.calls for row in written)


def test_a_cast_of_a_low_rank_matmul_stays():
    """A graph's edges, and one more between any two nodes that share a group."""

    def propagate(edges, groups, x):
        return (edges + (groups @ groups.T).astype(bool).astype(jnp.float32)) @ x

    args = jnp.float32(SQUARE > 0), jnp.float32(normal(6, 32, 4) > 0), BASE
    assert_close(jax.jit(jf.autocast(propagate))(*args), propagate(*args), 0.01)


def test_a_complex_input_keeps_its_imaginary_part():
    args = X + 1j * X[::-1], BASE, A, 1e4 * B
    assert_close(jax.jit(jf.autocast(FACTORED["plain"]))(*args), FACTORED["plain"](*args), 0.01)


def pissa(x, base, a, b, first):
    """The adapter less its initial value, which nearly cancel."""
    with jax.named_scope("adapter"):
        update = a @ b - first @ b
    with jax.named_scope("layer"):
        return x @ (base + update)


KEEPS = {
    "predicate": lambda op: op.out_types[0].shape == (512, 512),
    "scope": "adapter",
    "path": "b",
    "ids": ["test_adapters.py:pissa#0", "test_adapters.py:pissa#1"],
    "the layer's predicate": lambda op: op.in_types[1].shape == (512, 512),
    "the layer's scope": "layer",
    "the layer's path": "base",
}


@pytest.mark.parametrize("name", KEEPS)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_keep_holds_for_the_parts_of_a_matmul(name, wrap):
    first = normal(2, 512, 32)
    args = normal(0, 64, 512), 0.01 * normal(1, 512, 512), 1.001 * first, normal(3, 32, 512), first
    kept = jf.autocast(wrap(pissa), keep=KEEPS[name])
    assert_close(jax.jit(kept)(*args), pissa(*args), 0.01)
    largest = max(jf.amp.explain(kept, *args).products, key=lambda row: row.flops)
    assert largest.dtype == ("float32" if "layer" in name else "bfloat16")


def test_force_rounds_an_updated_weight():
    fn = lambda x, base, delta: x @ (base + delta)
    (row,) = jf.amp.explain(jf.autocast(fn), X, BASE, BASE).products
    assert (row.dtype, row.reason) == ("float32", "would round away an update to its weight")
    (row,) = jf.amp.explain(jf.autocast(fn, force="delta"), X, BASE, BASE).products
    assert row.dtype == "bfloat16"


def test_a_first_layer_with_a_bias_for_each_head_is_no_update():
    def scores(table, w, bias, tokens):
        q = jnp.einsum("bqm,mhd->bqhd", table[tokens], w) + bias
        return jnp.einsum("bqhd,bkhd->bhqk", q, jnp.flip(q, 1))

    args = normal(0, 50, 24), normal(1, 24, 4, 8), normal(2, 4, 8), jnp.ones((2, 40), int)
    assert {x.dtype for x in jf.amp.explain(jf.autocast(scores), *args).products} == {"bfloat16"}
