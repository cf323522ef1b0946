"""A small low-rank update keeps its effect, however it is merged into its weight."""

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
DENSE = {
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
}
SPELLINGS = FACTORED | DENSE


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
