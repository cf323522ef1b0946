"""With `independent=True`, a step is the average of its shares' steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxform as jf
from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh, normal
from tests.train.problem import BATCH, PARAMS, predict

MASKED = BATCH | {"mask": np.float32(np.arange(32) % 3 > 0) * (np.arange(32) >= 8)}
LARGE = PARAMS | {"w1": normal(0, 6, 64), "w2": normal(1, 64, 2) / 8}
count = lambda batch: batch["mask"].sum()


def normed(params, batch, model_state):
    h = batch["x"] @ params["w1"]
    out = (h - h.mean(0)) @ params["w2"]
    value = (((out - batch["y"]) ** 2).sum(1) * batch["mask"]).sum() / count(batch)
    return (value, {"out": out.T, "loss": value, "rows": len(out)}), (model_state + h.mean()) / 2


def trained(loss, **options):
    step = TrainStep(
        loss,
        optax.sgd(1.0),
        dtype=jnp.float32,
        has_aux=True,
        independent=True,
        weight=count,
        **options,
    )
    state, metrics = step(step.init(LARGE, np.float32(1)), MASKED)
    return jax.device_get((metrics.loss, metrics.aux, state.params, state.model_state))


def by_hand(rows):
    """`rows` has the examples of each device's each microbatch."""
    grads, value, out, states = (
        jax.tree.map(np.zeros_like, LARGE),
        0,
        np.zeros((2, 32), np.float32),
        [],
    )
    for microbatches in rows:
        state = np.float32(1)
        for share in microbatches:
            batch = jax.tree.map(lambda x, share=share: x[share], MASKED)
            (own, aux), new = normed(LARGE, batch, state)
            out[:, share], weight = aux["out"], count(batch) / count(MASKED)
            if weight:
                change = jax.grad(lambda *args: normed(*args)[0][0])(LARGE, batch, state)
                grads, value = optax.tree.add_scale(grads, weight, change), value + weight * own
            state = new
        states.append(state)
    aux = {"out": out, "loss": value, "rows": np.int32(32)}
    return value, aux, optax.tree.sub(LARGE, grads), np.mean(states, dtype=np.float32)


@pytest.mark.parametrize(
    ("options", "devices"),
    [({}, 1), ({"mesh": mesh(2)}, 2), ({"mesh": mesh(2), "sharding": "fsdp"}, 2)],
)
def test_each_share_is_a_batch_and_an_empty_one_adds_nothing(options, devices):
    rows = np.arange(32).reshape(devices, -1, 8)
    assert_close(trained(normed, microbatches=4 // devices, **options), by_hand(rows), 1e-4)


def test_a_loss_that_splits_its_own_arrays_has_one_share_for_each_microbatch():
    def named(params, batch, model_state):
        return normed(params, lax.with_sharding_constraint(batch, jax.P("i")), model_state)

    rows = np.arange(32).reshape(2, 2, 8).swapaxes(0, 1).reshape(1, 2, 16)
    assert_close(trained(named, microbatches=2, mesh=mesh(2), sharding="fsdp"), by_hand(rows), 1e-4)


def test_the_meshs_axes_are_the_devices():
    fn = lambda params, batch: (
        predict(params, batch["x"]).mean(),
        lax.axis_index("i") + 0 * batch["y"][:, 0],
    )
    step = TrainStep(fn, optax.sgd(0.1), mesh=mesh(), has_aux=True, independent=True)
    np.testing.assert_array_equal(step.evaluate(step.init(PARAMS), BATCH).aux, np.arange(32) // 8)


def test_nnx_dropout_differs_between_shares_and_steps():
    fn = lambda model, x: (model(x).mean(), model(x) == 0)
    model = nnx.Sequential(nnx.Linear(2, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    step = TrainStep(
        fn, optax.sgd(0.1), mesh=mesh(), microbatches=2, has_aux=True, independent=True
    )
    state, first = step(step.init(model), np.ones((8, 2), np.float32))
    rows = [*np.asarray(first.aux), *np.asarray(step(state, np.ones((8, 2), np.float32))[1].aux)]
    assert len({row.tobytes() for row in rows}) == 16


def test_aux_of_a_loss_written_for_one_size_of_share():
    fixed = lambda params, batch: (predict(params, batch["x"]).mean(), batch["y"].reshape(16, 2))
    step = TrainStep(fixed, optax.sgd(0.1), microbatches=2, has_aux=True, independent=True)
    assert_close(step.evaluate(step.init(PARAMS), BATCH).aux, BATCH["y"], 0)


def test_a_table_that_would_be_cut_is_refused():
    fn = lambda params, batch: (
        predict(params, batch["x"])[:, 0] * batch["weights"][batch["y"]]
    ).mean()
    step = TrainStep(fn, optax.sgd(0.1), microbatches=2, independent=True)
    with pytest.raises(
        jf.UnsupportedError, match=r"batch\['weights'\] is used as a table at .*test_indep"
    ):
        step(step.init(PARAMS), {"x": BATCH["x"], "y": np.arange(32)[::-1], "weights": np.ones(32)})


def aux_of(fn, size, *, is_fixed=False):
    """`fn(x, key)` as the `aux` of four shares of `size` examples, and how often it is traced."""
    traces = []

    def loss(params, x, key):
        traces.append(1)
        x = x.reshape(size, 6) if is_fixed else x
        return predict(params, x).mean(), fn(x, key)

    step = TrainStep(loss, optax.sgd(0.1), microbatches=4, has_aux=True, independent=True)
    state = step.init(PARAMS, key=jax.random.key(0))
    return step.evaluate(state, BATCH["x"][: 4 * size]).aux, len(traces)


@pytest.mark.parametrize("size", [1, 6])  # An example has 6 features too.
@pytest.mark.parametrize("is_fixed", [False, True])
def test_aux_is_joined_along_the_examples_and_no_other_axis(size, is_fixed):
    def fn(x, key):
        draw = jax.random.normal(key, (len(x), 2))
        return x.T, x.ravel(), x.mean(0), jnp.arange(len(x)), draw

    (columns, flat, mean, counted, drawn), _ = aux_of(fn, size, is_fixed=is_fixed)
    x = BATCH["x"][: 4 * size]
    assert_close((columns, mean), (x.T, x.mean(0)))
    np.testing.assert_array_equal(counted, np.tile(np.arange(size), 4))
    assert drawn.shape == (4 * size, 2)
    if size > 1 or not is_fixed:  # Otherwise nothing tells one example's row from a total.
        assert_close(flat, x.ravel())


def test_aux_that_is_as_long_as_a_share_by_chance_is_not_joined():
    histogram = lambda x: jnp.zeros(6, int).at[x.argmax(1)].add(jnp.ones(len(x), int))
    (counts, grid), _ = aux_of(lambda x, _: (histogram(x), jnp.arange(6.0)), 6)
    np.testing.assert_array_equal(counts, histogram(BATCH["x"][:24]))
    assert_close(grid, jnp.arange(6.0))


def test_aux_that_can_be_followed_needs_no_trace_at_another_size():
    (columns, _), traces = aux_of(lambda x, _: (x.T, x.sum()), 6)
    assert_close(columns, BATCH["x"][:24].T)
    assert traces == 2  # For the analysis, and under autocast.
