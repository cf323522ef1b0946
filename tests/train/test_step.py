import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxform as jf
from jaxform.train import TrainStep, global_batch
from tests.helpers import assert_close, every_matmul, mesh
from tests.train.problem import BATCH, PARAMS, loss, poisoned, predict, reference

MESHES = {
    "none": lambda: None,
    "one": lambda: mesh(1),
    "auto": mesh,
    "explicit": lambda: mesh(kind=AxisType.Explicit),
    "grid": lambda: jax.make_mesh((2, 2), ("a", "b")),
}


def run(step, steps, batch=BATCH, **init):
    state = step.init(PARAMS, **init)
    for _ in range(steps):
        state, metrics = step(state, batch)
    return state, metrics


def host(tree):
    return jax.tree.map(np.array, tree)


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("name", MESHES)
def test_the_update_is_that_of_the_full_batch(name, microbatches):
    options = {"mesh": MESHES[name](), "microbatches": microbatches}
    state, metrics = run(TrainStep(loss, optax.sgd(0.1, 0.9), dtype=jnp.float32, **options), 3)
    assert_close(host(state.params), reference(optax.sgd(0.1, 0.9), 3))
    value, grads = jax.value_and_grad(loss)(reference(optax.sgd(0.1, 0.9), 2), BATCH)
    assert_close(host((metrics.loss, metrics.grad_norm)), (value, optax.tree.norm(grads)))
    assert (state.step, metrics.skipped, state.loss_scale, metrics.aux) == (3, False, None, None)


def test_under_set_mesh_and_inside_scan():
    explicit = mesh(kind=AxisType.Explicit)
    with jax.set_mesh(explicit):
        step = TrainStep(loss, optax.sgd(0.1), dtype=jnp.float32, mesh=explicit)
        state, _ = step(step.init(PARAMS), global_batch(BATCH, explicit))
        state, _ = jax.lax.scan(lambda state, _: step(state, BATCH), state, length=2)
    assert_close(host(state.params), reference(optax.sgd(0.1), 3))


@pytest.mark.parametrize("build", [optax.lbfgs, lambda: optax.polyak_sgd(0.3)])
def test_optimisers_that_need_the_loss(build):
    state, _ = run(TrainStep(loss, build(), dtype=jnp.float32, mesh=mesh()), 2)
    assert_close(host(state.params), reference(build(), 2), 1e-4)


def test_gradients_are_unscaled_by_the_scale_that_scaled_them_before_clipping():
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(0.1))
    scale = jf.LossScale(64.0, growth_interval=1)
    state, _ = run(
        TrainStep(
            loss, optimizer, dtype=jnp.float16, force=every_matmul, loss_scale=scale, mesh=mesh()
        ),
        3,
    )
    assert state.loss_scale.value == 512
    assert_close(host(state.params), reference(optimizer, 3), 1e-3)


def test_float16_learns_tiny_gradients_only_with_a_scale():
    tiny = lambda params, batch: 1e-7 * loss(params, batch)
    fixed = jf.LossScale(1.0, minimum=1.0, maximum=1.0)
    scaled, unscaled = (
        run(
            TrainStep(tiny, optax.sgd(1e6), dtype=jnp.float16, force=every_matmul, loss_scale=s), 2
        )[0].params
        for s in (None, fixed)
    )
    assert_close(scaled, reference(optax.sgd(0.1), 2), 1e-3)
    assert_close(unscaled, PARAMS, 0)


def test_a_sum_beyond_float16_is_reduced_in_float32():
    params, batch = {"w": jnp.ones((2, 1))}, jnp.full((8, 2), 40_000.0)
    scale = jf.LossScale(4.0)
    fn = lambda params, x: (x @ params["w"]).mean()
    step = TrainStep(
        fn, optax.sgd(1.0), dtype=jnp.float16, force=every_matmul, loss_scale=scale, mesh=mesh()
    )
    state, metrics = step(step.init(params), batch)
    assert (metrics.skipped, state.params["w"][0, 0]) == (False, 1 - 40_000)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_an_infinity_on_one_shard_skips_everywhere_and_training_recovers(dtype):
    def counting(params, batch, model_state):
        return loss(params, batch), model_state + batch["y"].mean()

    optimizer = optax.MultiSteps(optax.adam(0.05), 2)
    step = TrainStep(
        counting, optimizer, dtype=dtype, force=every_matmul, mesh=mesh(), microbatches=2
    )
    state, first = run(step, 1, model_state=0.0)
    before = host((state.params, state.opt_state, state.model_state))
    state, metrics = step(state, poisoned(BATCH, 17))
    assert [bool(shard.data) for shard in metrics.skipped.addressable_shards] == [True] * 4
    after = state.params, state.opt_state, state.model_state
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        assert all(np.array_equal(shard.data, old) for shard in new.addressable_shards)
    assert dtype == jnp.bfloat16 or state.loss_scale.value == 2.0**14
    for _ in range(8):
        state, metrics = step(state, BATCH)
    assert not metrics.skipped
    assert metrics.loss < first.loss


def test_a_stall_is_reported():
    scale = jf.LossScale(4.0, minimum=1.0)
    step = TrainStep(loss, optax.sgd(0.1), dtype=jnp.float16, force=every_matmul, loss_scale=scale)
    with pytest.warns(RuntimeWarning, match="10 steps in a row") as caught:
        state, metrics = run(step, 30, poisoned(BATCH, 0))
    assert (len(caught), metrics.stalled) == (1, 28)
    assert step(state, BATCH)[1].stalled == 0


def test_a_scale_that_occasional_bad_batches_sink_is_reported():
    step = TrainStep(
        loss,
        optax.sgd(0.1),
        dtype=jnp.float16,
        force=every_matmul,
        loss_scale=jf.LossScale(2.0**-12),
    )
    state, scales = step.init(PARAMS), []
    with pytest.warns(RuntimeWarning, match="down to its minimum") as caught:
        for batch in [poisoned(BATCH, 0), BATCH] * 5:
            state, metrics = step(state, batch)
            scales.append(metrics.loss_scale * 2**14)
    assert (len(caught), scales[:5]) == (1, [4, 2, 2, 1, 1])


@pytest.mark.parametrize("microbatches", [1, 4])
def test_gradients_are_reduced_once_in_float32(microbatches):
    step = TrainStep(
        loss,
        optax.adam(0.1),
        dtype=jnp.float16,
        force=every_matmul,
        mesh=mesh(),
        microbatches=microbatches,
    )
    text = step.lower(step.init(PARAMS), BATCH).compile().as_text()
    loops, main = text.split("\nENTRY")
    assert "all-reduce" not in loops
    reduced = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(re.findall(r"= (.*) all-reduce\(", main)))
    assert sorted(reduced) == [("f32", ""), ("f32", "6,8"), ("f32", "8,2")]


def test_half_parameters_accumulate_in_float32():
    fn = lambda w, x: (w.astype(jnp.float32) * x).mean()
    step = TrainStep(fn, optax.sgd(1.0), microbatches=1024)
    state, _ = step(step.init(jnp.bfloat16(0)), jnp.ones(1024))
    assert (state.params, state.params.dtype) == (-1, jnp.bfloat16)


def test_aux_is_that_of_the_full_batch():
    def with_aux(params, batch):
        out = predict(params, batch["x"])
        aux = {"out": out, "mean": out.mean(), "count": (out > 0).sum(), "four": jnp.arange(4.0)}
        aux |= {"flat": out.ravel(), "transposed": out.T}
        return loss(params, batch), aux

    options = {"dtype": jnp.float32, "mesh": mesh(), "microbatches": 2, "has_aux": True}
    _, metrics = run(TrainStep(with_aux, optax.sgd(0.1), **options), 1)
    assert_close(host(metrics.aux), with_aux(PARAMS, BATCH)[1])


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)])
@pytest.mark.parametrize("independent", [False, True])
def test_each_step_and_example_has_its_own_draw(key, independent):
    def drawing(params, batch, key):
        return loss(params, batch), jax.random.uniform(key, batch["x"].shape[:1])

    options = {"mesh": mesh(), "microbatches": 2, "independent": independent}
    step = TrainStep(drawing, optax.sgd(0.1), has_aux=True, **options)
    state, first = run(step, 1, key=key)
    assert len({*first.aux.tolist(), *step(state, BATCH)[1].aux.tolist()}) == 64


@pytest.mark.parametrize("name", ["none", "one", "auto"])
def test_donation_spares_the_users_arrays_and_compiles_once(name):
    traces = []

    def tied(params, batch, key, model_state):
        traces.append(1)
        return loss(params, batch) + params["again"].sum(), model_state + 1

    params, key = jax.tree.map(jnp.asarray, PARAMS), jax.random.key(0)
    params["again"] = params["w1"]
    step = TrainStep(tied, optax.adam(0.1), dtype=jnp.float16, mesh=MESHES[name]())
    for _ in range(2):
        first = step.init(params, 0, key)
        step(step(first, BATCH)[0], BATCH)
        assert first.params["w1"].is_deleted()
    assert not any(x.is_deleted() for x in (key, *params.values()))
    assert len(traces) == 1


@pytest.mark.parametrize("keep", ["params['w2']", "problem.py:predict#1"])
@pytest.mark.parametrize("options", [{}, {"mesh": mesh(2)}, {"microbatches": 2}])
def test_autocast_options_are_passed_on(options, keep):
    step = TrainStep(
        loss, optax.sgd(0.1), keep=keep, recompute=False, force=every_matmul, **options
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        text = step.lower(step.init(PARAMS), BATCH).as_text()
    assert "tensor<6x8xbf16>" in text
    assert "tensor<8x2xbf16>" not in text
    assert all(op.kind != "checkpoint" for op in jf.walk(step, step.init(PARAMS), BATCH))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": BATCH["x"][:12], "y": BATCH["y"][:12]}, r"batch\['x'\] has 12 .* multiple of 8"),
        ({**BATCH, "y": BATCH["y"][:16]}, r"batch\['x'\] has 32 .* batch\['y'\] has 16"),
        ({**BATCH, "name": "a"}, r"batch\['name'\] is 'a'"),
        ({"x": BATCH["x"][:0]}, "has 0 examples"),
        ({}, "no arrays"),
    ],
)
def test_a_bad_batch_is_refused_and_the_state_survives(batch, message):
    step = TrainStep(loss, optax.sgd(0.1), mesh=mesh(), microbatches=2, independent=True)
    state = step.init(PARAMS)
    with pytest.raises(ValueError, match=message):
        step(state, batch)
    assert_close(host(state.params), PARAMS, 0)


@pytest.mark.parametrize(
    ("fn", "options", "init", "message"),
    [
        (lambda p, b: predict(p, b["x"]), {}, {}, "must be a floating-point scalar"),
        (lambda p, b: (loss(p, b), 1), {}, {}, "has_aux=True"),
        (loss, {"has_aux": True}, {}, r"must return \(loss, aux\)"),
        (lambda p, b, model_state: loss(p, b), {}, {"model_state": 0}, "new_model_state"),
        (lambda p, b, model_state: (loss(p, b), b["y"]), {}, {"model_state": 0}, "the shape of"),
        (loss, {"mesh": 4}, {}, "must be a jax.sharding.Mesh"),
    ],
)
def test_misuse(fn, options, init, message):
    with pytest.raises(TypeError, match=message):
        run(TrainStep(fn, optax.sgd(0.1), **options), 1, **init)


def test_a_keep_that_matches_nothing_is_reported_once():
    step = TrainStep(loss, optax.sgd(0.1), keep="*w3*", microbatches=2)
    with pytest.warns(UserWarning, match=r"(?s)matches no matmul.*params\['w1'\]") as caught:
        step.lower(step.init(PARAMS), BATCH)
    assert len(caught) == 1


def test_complex_parameters_go_downhill():
    step = TrainStep(lambda z, x: jnp.mean(jnp.abs(z - x) ** 2), optax.sgd(0.5))
    assert step(step.init(jnp.complex64(0)), jnp.full(2, 1 + 2j))[0].params == 1 + 2j


def test_a_nan_in_the_model_state_is_not_kept():
    fn = lambda params, batch, model_state: (loss(params, batch), jnp.log(model_state - 2))
    state, metrics = run(TrainStep(fn, optax.sgd(0.1)), 1, model_state=1.0)
    assert (metrics.skipped, state.model_state) == (True, 1.0)
