"""Choosing how to share out a batch traces the loss no more often than it must."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

from jaxform.train import TrainStep
from tests.helpers import assert_close
from tests.train.problem import BATCH, PARAMS, loss, predict

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
OPTIONS = [
    {},
    {"microbatches": 2},
    {"sharding": "fsdp"},
    {"independent": True},
    {"independent": True, "sharding": "fsdp", "microbatches": 2},
]


def mesh_of(kind):
    return jax.make_mesh((2,), ("i",), (kind,), devices=jax.devices()[:2])


def counting(fn, kind, **options):
    """A step, and a list that grows whenever its loss is traced."""
    traces = []

    def counted(params, batch):
        traces.append(1)
        return fn(params, batch)

    step = TrainStep(counted, optax.sgd(1.0), dtype=jnp.float32, mesh=mesh_of(kind), **options)
    return step, traces


BUGS = {
    "matmul": (lambda p, b: (b["x"] @ p["w2"]).sum(), TypeError, "contracting dimensions"),
    "broadcast": (lambda p, b: (b["x"][0] + b["y"]).sum(), ValueError, "Incompatible shapes"),
    "name": (lambda p, b: misspelt, NameError, "misspelt"),  # noqa: F821
}


@KINDS
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_traced_once_and_raised_as_it_is(bug, options, kind):
    fn, error, message = BUGS[bug]
    step, traces = counting(fn, kind, **options)
    with jax.numpy_rank_promotion("allow"), pytest.raises(error, match=message):
        step(step.init(PARAMS), BATCH)
    assert len(traces) == 1


@KINDS
@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_a_plain_loss_is_traced_once(options, kind):
    step, traces = counting(loss, kind, **options)
    step.lower(step.init(PARAMS), BATCH)
    assert len(traces) == 1


def in_a_shard_map(x, kind):
    rows = jax.P("i")
    return jax.shard_map(lambda x: x, mesh=mesh_of(kind), in_specs=rows, out_specs=rows)(x)


@jax.custom_vjp
def constrains_its_cotangent(x):
    return x


constrains_its_cotangent.defvjp(
    lambda x: (x, None), lambda _, g: (lax.with_sharding_constraint(g, jax.P("i")),)
)


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        (AxisType.Auto, lambda x: lax.with_sharding_constraint(x, jax.P("i"))),
        (AxisType.Auto, lambda x: in_a_shard_map(x, AxisType.Auto)),
        (AxisType.Auto, constrains_its_cotangent),
        (AxisType.Explicit, lambda x: jax.sharding.reshard(x, jax.P("i"))),
        (AxisType.Explicit, lambda x: jnp.reshape(x, x.shape, out_sharding=jax.P("i"))),
        (AxisType.Explicit, lambda x: in_a_shard_map(x, AxisType.Explicit)),
        (
            AxisType.Explicit,
            lambda x: jax.device_put(x, jax.NamedSharding(mesh_of(AxisType.Explicit), jax.P("i"))),
        ),
    ],
)
@pytest.mark.parametrize("options", [{}, {"independent": True, "sharding": "fsdp"}], ids=str)
def test_a_loss_that_uses_the_mesh_finds_its_plan(kind, place, options):
    placed = lambda p, b: jnp.mean((place(predict(p, b["x"])) - b["y"]) ** 2)
    step, _ = counting(placed, kind, **options)
    state, _ = step(step.init(PARAMS), BATCH)
    expected = optax.tree.sub(PARAMS, jax.grad(loss)(PARAMS, BATCH))
    assert_close(jax.device_get(state.params), expected, 1e-4)
