"""A memory budget is kept, costs as little as it can, and changes no number."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import assert_close, normal

WIDTH = 16


def block(p, x, key=None):
    h = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True))
    x = x + jnp.tanh(h @ p["in"]) @ p["out"]
    h = jax.nn.gelu(x @ p["up"])
    if key is not None:
        h = jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h / 0.8, 0)
    return x + h @ p["down"]


def weights(depth):
    shapes = {"in": (1, 1), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        name: normal(i, depth, a * WIDTH, b * WIDTH) / (2 * WIDTH)
        for i, (name, (a, b)) in enumerate(shapes.items())
    }


def unrolled(depth=4, layer=block):
    def loss(layers, x):
        return jnp.sum(jnp.sin(functools.reduce(lambda x, p: layer(p, x), layers, x)))

    layers = [jax.tree.map(lambda w, i=i: w[i], weights(depth)) for i in range(depth)]
    return loss, (layers, normal(9, 256, WIDTH))


def scanned(depth=6, reverse=False, rows=256):
    def loss(stacked, x):
        keys = jax.random.split(jax.random.key(0), depth)
        step = lambda x, each: (y := block(each[0], x, each[1]), y.mean())
        x, means = lax.scan(step, x, (stacked, keys), reverse=reverse)
        return jnp.sum(jnp.sin(x)) + means @ jnp.arange(float(depth))

    return loss, (weights(depth), normal(9, rows, WIDTH))


def transformer():
    def layer(p, x):
        q = (x @ p["in"]).reshape(2, 128, WIDTH)
        scores = jnp.where(jnp.tri(128, dtype=bool), q @ q.mT / 4, -jnp.inf)
        return block(p, x + (jax.nn.softmax(scores) @ q).reshape(x.shape))

    return unrolled(2, layer)


def within(wrap, depth=4):
    loss, args = unrolled(depth)
    return wrap(loss), args


def on_shards(loss):
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    each = lambda *args: lax.psum(loss(*args), "i")
    return jax.shard_map(each, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())


def in_branch(loss):
    return lambda layers, x: lax.cond(x[0, 0] < 9, loss, lambda _, x: x.sum(), layers, x)


def stored(fn, args):
    """Counted without `explain`."""
    residuals = jax.make_jaxpr(lambda *xs: jax.tree.leaves(jax.vjp(fn, *xs)[1]))(*args).jaxpr
    made = {v for eqn in residuals.eqns for v in eqn.outvars}
    kept = {v for v in residuals.outvars if type(v).__name__ == "Var" and v in made}
    return sum(v.aval.size * v.aval.dtype.itemsize for v in kept)


def budgeted(loss, args, share, **options):
    budget = int(share * stored(jf.autocast(loss, **options), args))
    return jf.autocast(loss, memory=budget, **options), budget


def least(loss, args):
    with pytest.raises(ValueError, match="cannot be met") as caught:
        jax.eval_shape(jf.autocast(loss, memory=0), *args)
    return int(re.search(r"memory=(\d+)", str(caught.value))[1]), str(caught.value)


CASES = {
    "unrolled": (unrolled, 0.6, {}),
    "unrolled in groups": (lambda: unrolled(6), 0.08, {}),
    "scanned": (scanned, 0.5, {}),
    "scanned in groups": (scanned, 0.1, {}),
    "a remainder, in reverse": (lambda: scanned(7, reverse=True, rows=512), 0.1, {}),
    "dropout": (lambda: unrolled(3, lambda p, x: block(p, x, jax.random.key(1))), 0.2, {}),
    "attention": (transformer, 0.25, {}),
    "fp8": (lambda: unrolled(3), 0.3, {"dtype": jnp.float8_e4m3fn, "force": "*"}),
    "float32": (lambda: unrolled(3), 0.1, {"dtype": jnp.float32}),
    "jitted layers": (lambda: unrolled(3, jax.jit(block)), 0.5, {}),
    "a jitted model": (lambda: within(jax.jit), 0.15, {}),
    "a branch": (lambda: within(in_branch), 0.5, {}),
    "a shard_map": (lambda: within(on_shards, 2), 0.4, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_budget_is_kept_and_the_gradient_is_the_same(name):
    build, share, options = CASES[name]
    loss, args = build()
    fn, budget = budgeted(loss, args, share, **options)
    assert 0.5 * budget < stored(fn, args) <= budget
    # By default, which roundings XLA skips and the order of its sums depend on what it fuses.
    options_of_xla = {
        "xla_allow_excess_precision": False,
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    jit = functools.partial(jax.jit, compiler_options=options_of_xla)
    got, want = (jit(jax.value_and_grad(f))(*args) for f in (fn, jf.autocast(loss, **options)))
    assert_close(got, want, 1e-6)


@pytest.mark.parametrize("build", [lambda: unrolled(8), lambda: scanned(12)])
def test_less_memory_costs_more_arithmetic(build):
    loss, args = build()
    reports = [jf.amp.explain(budgeted(loss, args, x)[0], *args) for x in (1, 0.6, 0.3, 0.07)]
    assert reports[0].repeated_flops == 0
    for larger, smaller in itertools.pairwise(reports):
        assert larger.stored_bytes > smaller.stored_bytes
        extra = sum(smaller.flops.values()) - sum(larger.flops.values())
        assert smaller.repeated_flops - larger.repeated_flops == extra > 0
    assert "repeats" in repr(reports[1])
    assert "repeats" not in repr(reports[0])


def test_cheap_matmuls_are_repeated_before_dear_ones():
    def loss(short, long, x, y):
        return jnp.sum(jnp.sin(x @ short) * jnp.sin(y @ long))

    args = normal(0, 8, 64), normal(1, 512, 64), normal(2, 32, 8), normal(3, 32, 512)
    report = jf.amp.explain(jf.autocast(loss, memory=32 * 64 * 4), *args)
    assert (report.stored_bytes, report.repeated_flops) == (32 * 64 * 4, 2 * 32 * 8 * 64)


def test_a_budget_that_is_not_needed_changes_nothing():
    loss, args = unrolled(2)
    text = lambda fn: jax.jit(jax.grad(fn)).lower(*args).as_text()
    assert text(jf.autocast(loss, memory="1 GB")) == text(jf.autocast(loss))


def test_other_derivatives_and_vmap():
    loss, (layers, x) = unrolled(2)

    def everything(fn):
        gradient = jax.grad(lambda x: fn(layers, x))
        second = jax.grad(lambda x: jnp.sum(gradient(x) ** 2))(x)
        mapped = jax.grad(lambda xs: jax.vmap(jax.jit(fn), (None, 2))(layers, xs).sum())
        return jax.jvp(gradient, (x,), (x,)), second, mapped(jnp.stack([x, -x], 2))

    options = {"dtype": jnp.float32}
    fn, _ = budgeted(loss, (layers, x), 0.3, **options)
    assert_close(*(jax.jit(everything, static_argnums=0)(f) for f in (fn, loss)), 1e-5)


def test_weights_that_are_closed_over():
    loss, (layers, x) = unrolled(3)
    budget = stored(jf.autocast(loss), (layers, x)) // 3
    outer = lambda layers: jf.autocast(lambda x: loss(layers, x), memory=budget)(x)
    assert stored(outer, (layers,)) <= budget
    assert_close(jax.jit(jax.grad(outer))(layers), jax.jit(jax.grad(jf.autocast(loss)))(layers, x))


def test_no_effect_is_repeated():
    calls = []

    def noisy(p, x):
        jax.debug.callback(lambda x: calls.append(x), x.sum())
        return block(p, x)

    loss, args = unrolled(3, noisy)
    budget, message = least(loss, args)
    assert re.search(r"debug_callback at test_budget.py:\d+ must not run twice", message)
    jax.block_until_ready(jax.jit(jax.grad(jf.autocast(loss, memory=budget)))(*args))
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_checkpoint_of_the_users_keeps_its_policy():
    saving = jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable)
    loss, args = unrolled(2, saving)
    budget, message = least(loss, args)
    assert "keeps its own policy" in message
    assert jf.amp.explain(jf.autocast(loss, memory=budget), *args).repeated_flops == 0


@pytest.mark.parametrize("build", [unrolled, scanned])
def test_a_refusal_gives_the_least_budget(build):
    loss, args = build()
    budget, _ = least(loss, args)
    assert stored(jf.autocast(loss, memory=budget), args) == budget
    with pytest.raises(ValueError, match=f"memory={budget} "):
        jf.amp.explain(jf.autocast(loss, memory=budget - 1), *args)


@pytest.mark.parametrize(
    ("text", "size"), [("20 GB", 2e10), ("1.5GiB", 1.5 * 2**30), (" 64 kb", 64000), (1e6, 1e6)]
)
def test_sizes(text, size):
    assert jf.autocast(memory=text).policy.memory == size


@pytest.mark.parametrize("memory", ["lots", "20 G B", "auto", -1, 0.5, np.nan, True, [1]])
def test_bad_sizes(memory):
    with pytest.raises(ValueError, match="bytes"):
        jf.autocast(jnp.sin, memory=memory)


def test_an_argument_that_has_no_derivative_does_not_spoil_the_count():
    loss, (layers, x) = unrolled()
    prepared = lambda layers, x: loss(layers, jax.pure_callback(np.sin, jax.typeof(x), x))
    stored = lambda memory: (
        jf.amp.explain(
            jf.autocast(prepared, memory=memory), layers, x, trainable="layers*"
        ).stored_bytes
    )
    assert stored(budget := stored(None) // 3) <= budget


def test_steps_are_not_grouped_if_copying_their_weights_would_cost_more():
    def loss(stacked, x):
        return lax.scan(lambda x, p: (block(p, x), None), x, stacked)[0].sum()

    x = normal(0, 2, WIDTH)
    with pytest.raises(ValueError, match=f"memory={12 * x.nbytes} "):
        jf.amp.explain(jf.autocast(loss, memory=1), weights(12), x)


def gated(x, weights):
    up, gate, down = weights
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down


def gated_layers(layers, x):
    return jnp.mean(functools.reduce(gated, layers, x) ** 2)


def gated_scan(stacked, x):
    return jnp.mean(lax.scan(lambda x, weights: (gated(x, weights), None), x, stacked)[0] ** 2)


def gated_types(*layers):
    shapes = (64, 256), (64, 256), (256, 64)
    return [jax.ShapeDtypeStruct((*layers, *shape), jnp.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("loss", "weights"),
    [
        pytest.param(
            gated_layers,
            [gated_types()] * 8,
            marks=pytest.mark.skipif(
                jax.__version_info__ < (0, 11), reason="On a CPU, its XLA undoes recomputation."
            ),
        ),
        (gated_scan, gated_types(16)),
    ],
)
def test_a_smaller_budget_does_not_raise_the_peak(loss, weights):
    x = jax.ShapeDtypeStruct((32768, 64), jnp.float32)

    def peak(streams):
        gradient = jax.jit(jax.grad(jf.autocast(loss, memory=int(streams * 4 * x.size))))
        return gradient.lower(weights, x).compile().memory_analysis().temp_size_in_bytes

    for larger, smaller in itertools.pairwise(map(peak, (15, 7.9, 5.7, 3.9, 3.1))):
        assert smaller <= 1.02 * larger
