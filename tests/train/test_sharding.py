"""A split state trains as a plain loop on one device does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxform.train import TrainStep
from tests.helpers import assert_close
from tests.train import language
from tests.train.language import BATCH, PARAMS, by_role, loss

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
ADAM = optax.adam(0.01)


def grid(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("data", "model"), axis_types=(kind, kind))


def placed(mesh):
    put = lambda path, x: jax.device_put(x, NamedSharding(mesh, by_role(path[-1].key, x)))
    return jax.tree.map_with_path(put, PARAMS)


def share(tree):
    """The most that one device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def train(step, params, steps=2):
    state = step.init(params)
    for _ in range(steps):
        state, metrics = step(state, BATCH)
    return state, metrics


@functools.cache
def expected():
    return language.reference(ADAM, 2)


# Each has its options, whether the parameters arrive split, and the parts that the state is in.
WAYS = {
    "fsdp": ({"sharding": "fsdp"}, False, 4),
    "given": ({"sharding": "given"}, True, 2),
    "function": ({"sharding": by_role}, False, 2),
    "both": ({"sharding": "fsdp", "batch_axes": "data"}, True, 4),
}


@KINDS
@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("name", WAYS)
def test_each_way_gives_the_plain_loops_weights(name, microbatches, kind):
    (options, is_placed, parts), mesh = WAYS[name], grid(kind)
    step = TrainStep(loss, ADAM, dtype=jnp.float32, mesh=mesh, microbatches=microbatches, **options)
    first = step.init(placed(mesh) if is_placed else PARAMS)
    shardings = [x.sharding for x in jax.tree.leaves(first)]
    assert share(first) == pytest.approx(1 / parts, abs=0.01)
    state, _ = step(step(first, BATCH)[0], BATCH)
    assert_close(jax.device_get(state.params), expected(), 1e-4)
    pairs = zip(jax.tree.leaves(state), shardings, strict=True)
    assert all(x.sharding.is_equivalent_to(before, x.ndim) for x, before in pairs)
    assert_close(step.evaluate(state, BATCH).loss, loss(expected(), BATCH), 1e-4)


@KINDS
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_model_that_names_shardings(kind, microbatches):
    mesh, rows = grid(kind), P("data")

    def named(params, batch):
        if kind is AxisType.Auto:
            x = lax.with_sharding_constraint(params["table"][batch["tokens"]], rows)
        else:
            x = params["table"].at[batch["tokens"]].get(out_sharding=rows)
        return jnp.mean(jnp.tanh(x @ params["up"][0]) ** 2)

    plain = lambda p: jnp.mean(jnp.tanh(p["table"][BATCH["tokens"]] @ p["up"][0]) ** 2)
    options = {"mesh": mesh, "sharding": "fsdp", "batch_axes": "data", "microbatches": microbatches}
    state, _ = train(TrainStep(named, optax.sgd(1.0), **options), PARAMS, 1)
    moved = jax.tree.map(np.subtract, PARAMS, jax.device_get(state.params))
    assert_close(moved, jax.grad(plain)(PARAMS), 0.01)


@KINDS
@pytest.mark.parametrize("is_eager", [False, True])
def test_nnx_partitioning_metadata(kind, is_eager):
    mesh, x = grid(kind), np.ones((4, 8), np.float32)
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"), eager_sharding=is_eager)
    with jax.set_mesh(mesh):
        model = nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))
    step = TrainStep(lambda m, x: m(x).mean(), optax.sgd(16.0, 0.9), mesh=mesh, sharding="given")
    state, _ = step(step.init(model), x)
    assert share(state.params.kernel) == share(state.opt_state[0].trace["kernel"]) == 0.5
    np.testing.assert_allclose(state.params.kernel[...], 0, atol=1e-6)


def test_a_flat_optimiser_and_an_integer_weight():
    options = {"mesh": grid(AxisType.Explicit), "sharding": by_role, "dtype": jnp.float32}
    step = TrainStep(loss, optax.flatten(ADAM), **options)
    state, _ = train(step, {**PARAMS, "codes": np.ones((4, 4), np.int8)})
    assert share(state.params["codes"]) == 0.5
    assert_close(jax.device_get(state.params["up"]), expected()["up"], 1e-4)


def test_aux_keeps_the_order_of_the_examples():
    fn = lambda params, batch: (loss(params, batch), batch["tokens"].T)
    options = {"mesh": grid(AxisType.Explicit), "sharding": "fsdp", "microbatches": 2}
    _, metrics = train(TrainStep(fn, ADAM, has_aux=True, **options), PARAMS, 1)
    np.testing.assert_array_equal(metrics.aux, BATCH["tokens"].T)


@KINDS
def test_made_and_stepped_under_jit(kind):
    step = TrainStep(loss, ADAM, dtype=jnp.float32, mesh=grid(kind), sharding="fsdp")
    state = jax.jit(lambda: step.init(jax.tree.map(jnp.asarray, PARAMS)))()
    assert share(state) < 0.26
    state, _ = lax.scan(lambda state, _: step(state, BATCH), state, length=2)
    assert share(state) < 0.26
    assert_close(jax.device_get(state.params), expected(), 1e-4)


def test_a_checkpoint_restores_onto_another_mesh(tmp_path):
    build = functools.partial(TrainStep, loss, ADAM, dtype=jnp.float32)
    state, _ = train(build(mesh=grid(AxisType.Auto), sharding="fsdp"), PARAMS, 1)
    other = build(mesh=grid(AxisType.Explicit, (1, 4)), sharding=by_role)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "run", other.init(jax.eval_shape(lambda: PARAMS))
        )
    for each in (restored, state):  # A step also takes a state straight from another mesh.
        new, _ = other(each, BATCH)
        assert new.params["up"].sharding.spec == P(None, None, "model")
        assert_close(jax.device_get(new.params), expected(), 1e-4)


def test_microbatches_of_an_explicit_batch_without_a_mesh():
    fn = lambda w, x: (jnp.mean((x @ w) ** 2), x)
    w, x = PARAMS["up"][0], PARAMS["table"]
    with jax.set_mesh(grid(AxisType.Explicit)):
        step = TrainStep(fn, optax.sgd(1.0), dtype=jnp.float32, microbatches=2, has_aux=True)
        state, metrics = step(step.init(w), jax.device_put(x, P("data")))
    assert_close((state.params, metrics.aux), (w - jax.grad(fn, has_aux=True)(w, x)[0], x))


def test_split_parameters_that_would_be_copied_are_reported():
    mesh = grid(AxisType.Auto)
    with pytest.warns(UserWarning, match=r"params\['down'\] is sharded.*sharding="):
        assert share(TrainStep(loss, ADAM, mesh=mesh).init(placed(mesh))) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sharding": "zero"}, ValueError, "must be None"),
        ({"sharding": "fsdp", "mesh": None}, ValueError, "need a mesh"),
        ({"batch_axes": "rows"}, ValueError, "among the mesh's"),
        ({"sharding": lambda path, x: "data"}, TypeError, r"for params\['down'\] it gave 'data'"),
        ({"sharding": lambda path, x: P(("data", "model"))}, ValueError, "cannot split evenly"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        TrainStep(loss, ADAM, **{"mesh": grid(AxisType.Auto), **options}).init(PARAMS)
