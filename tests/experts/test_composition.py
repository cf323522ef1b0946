"""A routed mixture under JAX's transformations, and with the rest of jaxform."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxform as jf
from jaxform import debug, export
from jaxform.train import TrainStep
from tests.experts.mixtures import rows
from tests.helpers import assert_close, lowered_matmuls, mesh, normal

COUNT, WIDTH, HIDDEN = 8, 16, 32
PARAMS = {
    "router": normal(0, WIDTH, COUNT),
    "up": normal(1, COUNT, WIDTH, HIDDEN) / 4,
    "down": normal(2, COUNT, HIDDEN, WIDTH) / 6,
}
# The tokens lean towards some experts, so those overflow their first round.
X = normal(3, 4, 32, WIDTH) + 0.5


def mixture(p, x):
    best, ids = jax.lax.top_k(x @ p["router"], 2)
    gates = (jax.nn.one_hot(ids, COUNT) * jax.nn.softmax(best)[..., None]).sum(-2)
    hidden = jax.nn.gelu(jnp.einsum("...d,edf->...ef", x, p["up"]))
    outputs = jnp.einsum("...ef,efd->...ed", hidden, p["down"])
    return jnp.einsum("...e,...ed->...d", gates, outputs)


def loss(p, x):
    return jnp.square(mixture(p, x) - x).mean()


def gradient(fn, *args):
    return jax.jit(jax.value_and_grad(fn))(*args)


@pytest.fixture(scope="module")
def expected():
    return gradient(loss, PARAMS, X)


TRANSFORMATIONS = {
    "jvp": lambda f: lambda p, x: jax.jvp(f, (p, x), (p, x)),
    "vmap": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "hessian": lambda f: lambda p, x: jax.jvp(lambda p: jax.grad(f)(p, x), (p,), (p,)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_jaxs_transformations(name):
    ours, plain = (jax.jit(TRANSFORMATIONS[name](f))(PARAMS, X) for f in (jf.fuse(loss), loss))
    assert_close(ours, plain)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.02), ({"memory": 2**14}, 0.02), ({"dtype": jnp.float8_e4m3fn, "force": "*up*"}, 0.1)],
    ids=["bfloat16", "budget", "fp8"],
)
def test_autocast(options, tolerance, expected):
    cast = jf.autocast(loss, **options)
    assert [row.fused for row in rows(cast, PARAMS, X)] == [True]
    assert_close(gradient(cast, PARAMS, X), expected, tolerance)


def test_keep_reaches_the_experts():
    assert "bf16" in lowered_matmuls(jf.autocast(loss), PARAMS, X)
    kept = jf.autocast(loss, keep=["*up*", "*down*"])
    assert set(lowered_matmuls(kept, PARAMS, X)) == {"f32"}


def test_padding_is_not_routed():
    def masked(p, x, is_real):
        return jnp.square(mixture(p, x)).mean(where=is_real[..., None])

    args = PARAMS, X, np.arange(32) < np.array([[20], [3], [32], [9]])
    both = jf.fuse(jf.unpad(masked, jf.live_rows(masked, *args)))
    assert_close(gradient(both, *args), gradient(masked, *args))
    assert debug.cost(both, *args).matmul_flops < debug.cost(jf.fuse(masked), *args).matmul_flops


def test_low_rank_updates_of_the_experts():
    def adapted(factors, x):
        return loss(PARAMS | {"up": PARAMS["up"] + factors[0] @ factors[1]}, x)

    factors = normal(4, COUNT, WIDTH, 2) / 4, normal(5, COUNT, 2, HIDDEN) / 100
    assert [row.fused for row in rows(jf.autocast(adapted), factors, X)] == [True]
    assert_close(gradient(jf.autocast(adapted), factors, X), gradient(adapted, factors, X), 0.03)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"microbatches": 2},
        lambda: {"mesh": mesh(2, AxisType.Explicit), "sharding": "fsdp"},
        lambda: {"mesh": mesh(2), "microbatches": 2},
    ],
    ids=["microbatches", "fsdp", "each_device"],
)
def test_a_train_step(options, expected):
    step = TrainStep(loss, optax.sgd(1.0), **options())
    state = step.init(PARAMS)
    assert f"x{X.shape[1]}x{COUNT}x{HIDDEN}x" not in step.lower(state, X).as_text()
    state, metrics = step(state, X)
    grads = jax.tree.map(np.subtract, PARAMS, jax.device_get(state.params))
    assert_close((metrics.loss, grads), expected, 0.02)


def test_no_device_gathers_the_others_experts(expected):
    split = NamedSharding(mesh(2), PartitionSpec("i"))
    params = PARAMS | {name: jax.device_put(PARAMS[name], split) for name in ("up", "down")}
    step = jax.jit(jax.value_and_grad(jf.fuse(loss))).lower(params, X).compile()
    assert_close(jax.device_get(step(params, X)), expected)
    whole = rf"f32\[{COUNT},(1,)?({WIDTH},{HIDDEN}|{HIDDEN},{WIDTH})\]"
    assert not re.search(whole, step.as_text())


def test_it_is_saved(tmp_path):
    export.save(tmp_path / "mixture", jf.fuse(mixture), PARAMS, X)
    assert_close(export.load(tmp_path / "mixture")(PARAMS, X), mixture(PARAMS, X))
