"""Loops round their weights once and hold their caches in half, and no number changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import jaxform as jf
from jaxform.amp.casts.loops import RoundOnce
from tests.helpers import assert_close, normal

WORDS, WIDTH, STEPS = 50, 16, 8
PARAMS = {"table": normal(0, WORDS, WIDTH), "layers": normal(1, 2, WIDTH, 3 * WIDTH) / 4}
FIRST, CACHE = jnp.arange(3), jnp.zeros((2, 2, 3, STEPS, WIDTH))


def layer(at, x, each):
    w, cache = each
    q, k, v = jnp.split(x @ w, 3, -1)
    keys = lax.dynamic_update_slice_in_dim(cache[0], jnp.arctan(k)[:, None], at, 1)
    values = cache[1].at[:, at].set(jnp.tanh(v))
    scores = jnp.where(jnp.arange(STEPS) <= at, jnp.einsum("bd,bsd->bs", q, keys), -jnp.inf)
    return x + jnp.einsum("bs,bsd->bd", jax.nn.softmax(scores), values), jnp.stack([keys, values])


def step(params, token, cache, at):
    """The embedding is tied, and the layers are scanned."""
    x, cache = lax.scan(
        functools.partial(layer, at), params["table"][token], (params["layers"], cache)
    )
    return x @ params["table"].T, cache


def by_scan(params, keep_cache=False, step=step):
    def body(carry, at):
        logits, cache = step(params, *carry, at)
        return (logits.argmax(-1), cache), logits

    (_, cache), logits = lax.scan(body, (FIRST, CACHE), jnp.arange(STEPS))
    return (logits, cache) if keep_cache else logits


def by_while(params):
    def body(carry):
        at, token, cache, _ = carry
        logits, cache = step(params, token, cache, at)
        return at + 1, logits.argmax(-1), cache, logits

    test = lambda carry: ~((carry[0] >= STEPS) | jnp.all(carry[1] == WORDS - 1))
    return lax.while_loop(test, body, (0, FIRST, CACHE, jnp.zeros((3, WORDS))))[3]


def in_a_branch(params, token, cache, at):
    skip = lambda: (jnp.zeros((3, WORDS)), cache * 0 + 1.001)
    return lax.cond(at == 2, skip, lambda: step(params, token, cache, at))


LOOPS = {
    "scan": by_scan,
    "while": by_while,
    "jitted": jax.jit(functools.partial(by_scan, step=jax.jit(step))),
    "returned cache": functools.partial(by_scan, keep_cache=True),
    "branch": functools.partial(by_scan, step=in_a_branch),
}


def without_the_pass(monkeypatch):
    monkeypatch.setattr(RoundOnce, "evaluate", lambda self, body, *args: body(*args))


@pytest.mark.parametrize("name", LOOPS)
def test_nothing_large_is_rounded_in_the_loop(name, monkeypatch):
    fn = jf.autocast(LOOPS[name])
    ops = list(jf.walk(fn, PARAMS))
    casts = (op for op in ops if op.primitive.name == "convert_element_type")
    inner = [
        op for op in casts if "loop" in op.inside_kinds and op.out_types[0].dtype == "bfloat16"
    ]
    assert not {(WIDTH, WORDS), (WIDTH, 3 * WIDTH)} & {op.out_types[0].shape for op in inner}
    loop = next(op for op in ops if op.kind == "loop")
    dtypes = [type_.dtype for type_ in loop.out_types if type_.shape == CACHE.shape]
    assert dtypes == ["float32" if name in ("returned cache", "branch") else "bfloat16"]
    got = jax.jit(fn)(PARAMS)
    without_the_pass(monkeypatch)
    assert_close(got, jax.jit(jf.autocast(LOOPS[name]))(PARAMS), 0)


def test_derivatives_are_the_same(monkeypatch):
    def everything(params):
        loss = jf.autocast(lambda params: jnp.sum(jnp.tanh(by_scan(params))))
        mapped = jax.vmap(jf.autocast(by_scan))(jax.tree.map(lambda x: jnp.stack([x, -x]), params))
        tangent = jax.jvp(jf.autocast(by_while), (params,), (params,))
        return jax.grad(loss)(params), tangent, mapped

    got = jax.jit(everything)(PARAMS)
    without_the_pass(monkeypatch)
    assert_close(got, jax.jit(lambda params: everything(params))(PARAMS), 1e-6)


def test_a_gradient_is_added_up_in_float32():
    def loss(w):
        return lax.scan(lambda total, x: (total + (x @ w).sum(), None), 0.0, jnp.ones((999, 8, 8)))[
            0
        ]

    np.testing.assert_array_equal(jax.grad(jf.autocast(loss))(jnp.ones((8, 8))), 999 * 8)


def test_data_that_each_step_reads_a_row_of_is_not_copied():
    def fn(data, w):
        return lax.fori_loop(0, 5, lambda i, total: total + data[i] @ w, jnp.zeros((8, 8)))

    ops = jf.walk(jf.autocast(fn), normal(0, 100, 8, 8), normal(1, 8, 8))
    assert not any(t.shape[:1] == (100,) and t.dtype == "bfloat16" for x in ops for t in x.in_types)


def test_flax_decodes_with_a_half_cache():
    model, x = nn.MultiHeadAttention(2, decode=True), normal(0, 3, 8, WIDTH)
    variables = model.init(jax.random.key(0), x)

    def decode(params):
        def body(cache, x):
            y, new = model.apply({"params": params, "cache": cache}, x[:, None], mutable="cache")
            return new["cache"], y

        return lax.scan(body, variables["cache"], x.swapaxes(0, 1))[1]

    loop = next(op for op in jf.walk(jf.autocast(decode), variables["params"]) if op.kind == "loop")
    assert [t.dtype for t in loop.out_types if t.shape == (3, 8, 2, 8)] == ["bfloat16"] * 2
    assert_close(jf.autocast(decode)(variables["params"]), decode(variables["params"]), 0.02)


def test_arguments_that_are_read_only_in_half_are_rounded():
    fn, args = jax.jit(jf.autocast(step)), (PARAMS, FIRST, CACHE, 0)
    rounded = jf.amp.round_arguments(fn, *args)
    dtypes = [x.dtype for x in (rounded[0]["layers"], rounded[0]["table"], rounded[2])]
    assert dtypes == ["bfloat16", "float32", "float32"]
    assert_close(fn(*rounded), fn(*args), 0)
    assert jf.amp.round_arguments(jf.autocast(by_scan), PARAMS)[0]["layers"].dtype == "bfloat16"


def test_an_argument_whose_dtype_matters_is_not_rounded():
    def fn(a, b, c, d, x):
        return jnp.exp(a @ b) + jnp.exp(x.astype(c.dtype) @ c) + x @ d

    args = [normal(i, 8, 8) for i in range(5)]
    rounded = jf.amp.round_arguments(jf.autocast(fn), *args)
    assert rounded[3].dtype == "bfloat16"
    assert "float32" in (rounded[0].dtype, rounded[1].dtype)
    assert_close(jf.autocast(fn)(*rounded), jf.autocast(fn)(*args), 0)


def test_a_loop_with_a_limit_is_not_said_to_be_endless():
    assert "stopping test" not in str(jf.amp.explain(jf.autocast(by_while), PARAMS))

    def solve(step, x, w):
        test = lambda carry: (carry[0] < 100) & (jnp.abs(carry[1]).max() > 1e-3)
        return lax.while_loop(test, lambda carry: (carry[0] + step, carry[1] @ w), (0, x))

    for stride, ending in ((1, "more steps. jaxform"), (0, "or never end")):
        fn = jf.autocast(functools.partial(solve, stride))
        assert ending in str(jf.amp.explain(fn, normal(0, 8, 8), normal(1, 8, 8)))
