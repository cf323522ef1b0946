"""Each rewrite that claims to change no result, on random programs.

`REWRITE_SEEDS=1000 pytest tests/amp/rewrites` tries more of them.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from jaxform.amp.adapters.splitting import protect_updates
from jaxform.amp.casts.loops import RoundOnce
from tests.amp.rewrites import steps
from tests.amp.rewrites.steps import drawn, noise, perhaps_nested, pick
from tests.helpers import assert_close

SEEDS = range(int(os.environ.get("REWRITE_SEEDS", 8)))
WIDTH = 32
ALL_STEPS = steps.SELECTIONS | steps.ARITHMETIC
# Otherwise XLA skips some roundings, and which ones depends on what it fuses.
jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


@pytest.fixture(autouse=True)
def _free_programs(request):
    yield
    if request.node.name.endswith("00]"):
        jax.clear_caches()


def with_gradient(fn):
    def both(*args):
        result, backward = jax.vjp(fn, *args)
        cotangent = np.cos(np.arange(result.size)).reshape(result.shape)
        return result, backward(jnp.asarray(cotangent, result.dtype))

    return both


def multiplied(seed, weight, dtype=np.float32, **options):
    """A matmul of `weight`, on either side, with any axes contracted or batched."""
    rng = np.random.default_rng(seed)
    longest = int(np.argmax(weight.shape))
    others = [int(d) for d in rng.permutation(weight.ndim) if d != longest]
    summed = [longest] if rng.random() < 0.5 else [others.pop()]
    batch = [others.pop()] if len(others) > 1 and rng.random() < 0.5 else []
    x = noise(rng, *(weight.shape[d] for d in (*batch, *summed)), WIDTH)
    x = jnp.asarray(x + 1j * x[..., ::-1] if dtype == np.complex64 else x, dtype)
    axes = ([len(batch)], summed), ([*range(len(batch))], batch)
    if dtype != np.float32 and rng.random() < 0.5:
        x, weight = (z.astype(jnp.promote_types(dtype, weight.dtype)) for z in (x, weight))
    if rng.random() < 0.5:
        return lax.dot_general(x, weight, axes, **options)
    return lax.dot_general(weight, x, [pair[::-1] for pair in axes], **options)


def adapted_layer(seed):
    rng = np.random.default_rng(seed)
    # Most programs use only the steps that factors can be followed through.
    followed = "broadcast_in_dim copy div dynamic_slice mul name neg reshape slice split squeeze"
    others = "transpose", "stop_gradient", "a scalar", "a norm", "a sum with itself", "sub"
    table = pick(rng, [ALL_STEPS, *[{x: ALL_STEPS[x] for x in (*followed.split(), *others)}] * 2])
    before, after = drawn(rng, table), drawn(rng, table)
    merge = pick(rng, [jnp.add, jnp.subtract, lambda base, update: update - base])
    low_rank = pick(rng, [jnp.matmul] * 4 + [
        functools.partial(jnp.matmul, precision="highest"),
        lambda a, b: (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(jnp.float32),
        lambda a, b: jnp.einsum("lir,ro->lio", jnp.stack([a, a * a]), b),
        lambda a, b: jnp.einsum("irs,sro->oi", a[..., None], b[None]),
        lambda a, b: a @ b - (a * a) @ b,
    ])  # fmt: skip
    dtype = pick(rng, [np.float32] * 12 + [np.complex64, jnp.bfloat16, np.float64])
    options = pick(rng, [{}] * 5 + [{"precision": "highest"}])
    if dtype == np.float32 and rng.random() < 0.1:
        options = {"preferred_element_type": np.float64}
    matmul = perhaps_nested(rng, lambda weight: multiplied(seed, weight, dtype, **options))

    def layer(base, a, b):
        update = before(low_rank(a, b))
        return matmul(after(merge(jnp.resize(base, update.shape), update)))

    is_double = np.float64 in (dtype, options.get("preferred_element_type"))
    return layer, (noise(rng, 12, 8), noise(rng, 12, 2), noise(rng, 2, 8)), is_double


def protected(fn, *args):
    """The program after the rewrite and before any cast, so that nothing is rounded."""
    program = jf.stage(fn, *args)
    return protect_updates(program, args, jf.autocast().policy, program.paths)


@pytest.mark.parametrize("seed", SEEDS)
def test_protecting_updates(seed):
    layer, args, is_double = adapted_layer(seed)
    with jax.enable_x64(is_double):
        program = protected(layer, *args)
        rewritten = lambda *xs: program(*xs)[0]
        got, want = jit(lambda *xs: [with_gradient(f)(*xs) for f in (rewritten, layer)])(*args)
        assert_close(got[0], want[0], 1e-12 if is_double else 1e-5)
        assert_close(got[1], want[1], 1e-4)


def test_many_of_those_programs_are_split():
    count = lambda fn, args: sum(x.primitive.name == "dot_general" for x in jf.walk(fn, *args))
    layers = [(fn, args) for fn, args, is_double in map(adapted_layer, range(40)) if not is_double]
    split = [count(protected(fn, *args).__call__, args) > count(fn, args) for fn, args in layers]
    assert len(split) / 5 < sum(split) < len(split)


def decoding_step(seed):
    rng = np.random.default_rng(seed)
    prepare = drawn(rng, pick(rng, [steps.SELECTIONS] * 3 + [ALL_STEPS]))
    finish = pick(rng, steps.BY_DTYPE.values()) if rng.random() < 0.4 else lambda x, y: y
    first = perhaps_nested(rng, lambda w: finish(w, multiplied(seed, prepare(w))))
    also_exact = rng.random() < 0.1

    def step(w, v):
        hidden = jnp.resize(jnp.tanh(first(w) / 8), (WIDTH, WIDTH))
        return hidden @ v + (w.sum() if also_exact else 0)

    dtype = pick(rng, [jnp.bfloat16, jnp.float16])
    args = [jnp.asarray(noise(rng, WIDTH, WIDTH)) for _ in "wv"]
    return jf.autocast(step, dtype, force=lambda op: True), args


@pytest.mark.parametrize("seed", SEEDS)
def test_round_arguments(seed):
    fn, args = decoding_step(seed)
    rounded = jf.amp.round_arguments(fn, *args)
    assert rounded[1].dtype != jnp.float32
    assert_close(*jit(lambda xs, ys: (fn(*xs), fn(*ys)))(rounded, args), 1e-6)


@pytest.mark.parametrize("name", steps.BY_DTYPE)
def test_a_weight_whose_dtype_python_reads_is_not_rounded(name):
    fn = jf.autocast(lambda w, v, x: steps.BY_DTYPE[name](w, x @ w + x @ v))
    w, v, x = (jnp.asarray(noise(np.random.default_rng(i), WIDTH, WIDTH)) for i in range(3))
    rounded = jf.amp.round_arguments(lambda w, v: fn(w, v, x), w, v)
    assert [z.dtype for z in rounded] == ["float32", "bfloat16"]


@pytest.mark.parametrize("name", steps.SELECTIONS)
def test_a_weight_that_is_only_rearranged_is_rounded(name):
    selected = lambda w: steps.SELECTIONS[name](np.random.default_rng(0), w)
    fn = jf.autocast(lambda w: multiplied(0, selected(w)), force=lambda op: True)
    (rounded,) = jf.amp.round_arguments(fn, jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32))
    assert rounded.dtype == "bfloat16"


def decoding_loop(seed):
    """A loop that reads a weight and a cache, and whether to differentiate it."""
    rng = np.random.default_rng(seed)
    tables = [steps.SELECTIONS] * 3 + [ALL_STEPS]
    of_weight, of_cache, of_row = (drawn(rng, pick(rng, tables)) for _ in range(3))
    is_scan, returns_cache, reads_weight = rng.random(3) < (0.7, 0.2, 0.2)
    trips = pick(rng, [0, 1, 3, 3, 3])
    square = lambda x: jnp.resize(x, (WIDTH, WIDTH))
    matmuls = lambda x, w, cache: x @ square(of_weight(w)) + x @ square(of_cache(cache))
    matmuls = perhaps_nested(rng, matmuls)

    def loop(w, cache, x):
        def advance(i, carry):
            x, cache = carry
            x = jnp.tanh(matmuls(x, w, cache) / 16) + (w[0] if reads_weight else 0)
            return x, cache.at[i].set(square(of_row(x))[0])

        if is_scan:
            x, cache = lax.fori_loop(0, trips, advance, (x, cache))
        else:
            x, cache = lax.fori_loop(0, jnp.ones(trips, int).sum(), advance, (x, cache))
        return x + cache if returns_cache else x

    # A gradient takes much longer to compile.
    return loop, [noise(rng, WIDTH, WIDTH) for _ in range(3)], is_scan and rng.random() < 0.3


@pytest.mark.parametrize("seed", SEEDS)
def test_hoisting_casts(seed, monkeypatch):
    loop, args, has_gradient = decoding_loop(seed)

    def run():
        fn = jf.autocast(lambda *xs: loop(*xs))
        return jit(with_gradient(fn) if has_gradient else fn)(*args)

    got = run()
    monkeypatch.setattr(RoundOnce, "evaluate", lambda self, body, *args: body(*args))
    assert_close(got, run(), 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_memory_budget(seed):
    rng = np.random.default_rng(seed)
    middles = [drawn(rng, ALL_STEPS) for _ in range(3)]

    def network(w, x):
        for middle in middles:
            x = x + jnp.resize(jnp.sin(middle(x @ w / 4)), x.shape) @ w / 4
        return x

    args = noise(rng, 8, 8), noise(rng, 16, 8)
    within = lambda memory: with_gradient(jf.autocast(network, jnp.float32, memory=memory))
    run = lambda memory: jit(lambda *xs: (within(memory)(*xs), with_gradient(network)(*xs)))(*args)
    try:
        got, want = run(int(rng.integers(6) * args[1].nbytes))
    except ValueError as refusal:
        got, want = run(int(re.search(r"least that can is memory=(\d+)", str(refusal))[1]))
    assert_close(got, want, 1e-4)
