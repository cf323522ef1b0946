"""Models of real frameworks, and checkpoints."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

from jaxform.train import TrainStep
from tests.helpers import assert_close, every_matmul, mesh
from tests.train.problem import BATCH

KEY = jax.random.key(0)


class Linen(linen.Module):
    axis_name: str | None = None

    @linen.compact
    def __call__(self, x):
        x = linen.RNN(linen.GRUCell(4))(x[..., None])[:, -1]
        return linen.Dense(2)(linen.BatchNorm(False, axis_name=self.axis_name)(x))


def test_linen_with_a_loop_and_synchronised_batch_norm():
    variables = jax.jit(Linen().init)(KEY, BATCH["x"])

    def train(model, **options):
        def loss(params, batch, model_state):
            out, new = model.apply(
                {"params": params, **model_state}, batch["x"], mutable=["batch_stats"]
            )
            return jnp.mean((out - batch["y"]) ** 2), new

        step = TrainStep(loss, optax.sgd(0.1), dtype=jnp.float32, **options)
        state = step.init(variables["params"], {"batch_stats": variables["batch_stats"]})
        state, _ = step(state, BATCH)
        return jax.device_get((state.params, state.model_state))

    assert_close(train(Linen("i"), mesh=mesh()), train(Linen()), 1e-4)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.linear = nnx.BatchNorm(6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)
        self.dropout, self.table = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.full(2, 0.1))

    def __call__(self, x):
        return self.dropout(self.linear(self.norm(x)) + self.table[...])


def nnx_loss(model, batch, key=None):
    out = model(batch["x"])
    return jnp.mean((out - batch["y"]) ** 2), out == 0


def test_nnx_matches_its_own_optimiser():
    model, twin = Nnx(), Nnx()
    optimizer = nnx.Optimizer(twin, optax.adamw(0.1), wrt=nnx.Param)
    step = TrainStep(nnx_loss, optax.adamw(0.1), dtype=jnp.float32, has_aux=True)
    state = step.init(model)
    for _ in range(2):
        state, _ = step(state, BATCH)
        optimizer.update(twin, nnx.grad(nnx_loss, has_aux=True)(twin, BATCH)[0])
    floats = nnx.Not(nnx.RngState)
    assert_close(nnx.state(state.params, floats), nnx.state(twin, floats), 1e-4)
    assert_close(nnx.state(model, floats), nnx.state(Nnx(), floats), 0)


def test_nnx_dropout_differs_between_shards_microbatches_and_steps():
    step = TrainStep(nnx_loss, optax.sgd(0.1), mesh=mesh(), microbatches=2, has_aux=True)
    state, batch, masks = step.init(Nnx()), jax.tree.map(lambda x: np.tile(x, (4, 1)), BATCH), []
    for _ in range(2):
        state, metrics = step(state, batch)
        masks += [part.tobytes() for part in np.split(np.asarray(metrics.aux), 8)]
    assert len(set(masks)) == 16


def equinox_loss(model, batch, key):
    out = eqx.nn.Dropout(0.2)(jax.vmap(model)(batch["x"]), key=key)
    return jnp.mean((out - batch["y"]) ** 2), None


@pytest.mark.parametrize(
    ("build", "loss"), [(lambda: eqx.nn.MLP(6, 2, 8, 1, key=KEY), equinox_loss), (Nnx, nnx_loss)]
)
def test_a_resumed_run_matches_an_unbroken_one_bit_for_bit(build, loss, tmp_path):
    def start():
        step = TrainStep(
            loss, optax.adam(0.05), dtype=jnp.float16, force=every_matmul, mesh=mesh(), has_aux=True
        )
        return step, step.init(build(), key=KEY)

    def advance(step, state):
        for _ in range(4):
            state, _ = step(state, BATCH)
        return state

    step, state = start()
    state = advance(step, state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        unbroken = advance(step, state)
        step, fresh = start()
        resumed = advance(step, checkpointer.restore(tmp_path / "run", fresh))
    assert isinstance(resumed.params, type(build()))
    assert resumed.step == 8
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), resumed, unbroken))


def test_the_tree_of_a_checkpoint_is_that_of_the_first_release():
    step = TrainStep(nnx_loss, optax.sgd(0.1, 0.9), dtype=jnp.float16, has_aux=True)
    state = step.init(nnx.BatchNorm(2, use_scale=False, rngs=nnx.Rngs(0)), {"n": 0}, KEY)
    leaves = jax.tree.leaves_with_path(state, is_leaf=lambda x: x is None)
    assert {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves} == {
        *(f"params/{name}/value" for name in ("bias", "mean", "var")),
        *(f"opt_state/0/trace/{name}/value" for name in ("bias", "mean", "var")),
        *("loss_scale/value", "loss_scale/finite_steps", "loss_scale/growth_interval"),
        *("loss_scale/minimum", "loss_scale/maximum", "model_state/n", "key", "step", "stalled"),
    }
