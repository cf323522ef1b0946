"""Optax's catalogue, frozen weights and master copies."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

from jaxform.train import TrainStep
from tests.helpers import assert_close, every_matmul, mesh
from tests.train.problem import BATCH, PARAMS, loss


def sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05)), **options)


def catalogue():
    """All that need only a learning rate."""
    for module in (optax, contrib):
        for name, build in inspect.getmembers(module, inspect.isfunction):
            first, *others = [*inspect.signature(build).parameters.values()] or [None]
            is_plain = all(p.default is not p.empty for p in others)
            if first and first.name == "learning_rate" and is_plain and "scale_by" not in name:
                yield name, lambda build=build: build(0.01)


value_fn = lambda params: loss(params, BATCH)
# What each asks for beside the gradients, if anything.
ASKS = {
    **dict.fromkeys(["momo", "momo_adam", "plateau"], lambda value, grad: {"value": value}),
    "lbfgs": lambda value, grad: {"value": value, "grad": grad, "value_fn": value_fn},
    "sophia": lambda *_: {"obj_fn": value_fn},
    "opaque_sam": lambda *_: {"grad_fn": lambda params, _: jax.grad(value_fn)(params)},
}
OPTIMISERS = dict(catalogue()) | {
    "noisy_sgd": lambda: optax.noisy_sgd(0.01, key=0),
    "sam": sam,
    "opaque_sam": lambda: sam(opaque_mode=True),
    "plateau": lambda: optax.MultiSteps(
        optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau()), 2
    ),
    "mechanic": lambda: contrib.mechanize(optax.adam(1.0)),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(0.01),
}


def run(optimizer, params=PARAMS, steps=3, fn=loss, **options):
    step = TrainStep(fn, optimizer, **{"dtype": jnp.float32, **options})
    state = step.init(params)
    for _ in range(steps):
        state, metrics = step(state, BATCH)
    return state, metrics


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_matches_a_loop_by_hand(name):
    optimizer = OPTIMISERS[name]()

    @jax.jit
    def by_hand(params, state):
        value, grad = jax.value_and_grad(value_fn)(params)
        extra = ASKS.get(name, lambda *_: {})(value, grad)
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    expected = jax.lax.fori_loop(0, 3, lambda _, c: by_hand(*c), (PARAMS, optimizer.init(PARAMS)))
    assert_close(run(optimizer)[0].params, expected[0], 1e-4)


LOOKAHEAD = optax.lookahead(optax.adam(0.1), 2, 0.5)


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        LOOKAHEAD,
        optax.inject_hyperparams(lambda limit: optax.chain(optax.clip(limit), LOOKAHEAD))(0.1),
    ],
)
def test_lookahead(optimizer, is_paired):
    pair = first = optax.LookaheadParams.init_synced(PARAMS)
    moments = optimizer.init(PARAMS)
    for _ in range(3):
        updates, moments = jax.jit(optimizer.update)(jax.grad(value_fn)(pair.fast), moments, pair)
        pair = optax.apply_updates(pair, updates)
    fn = lambda params, batch: loss(getattr(params, "fast", params), batch)
    assert_close(
        run(optimizer, first if is_paired else PARAMS, fn=fn)[0].params,
        pair if is_paired else pair.fast,
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        LOOKAHEAD,
        contrib.schedule_free_sgd(0.1),
        contrib.mechanize(optax.sgd(1.0)),
        contrib.dog(0.1),
    ],
)
def test_replaced_weights_are_not_pulled_back_to_the_optimisers_copies(optimizer):
    step, other = TrainStep(loss, optimizer, dtype=jnp.float32), jax.tree.map(np.negative, PARAMS)
    states = step.init(PARAMS).replace(params=other), step.init(other)
    for _ in range(3):
        states = [step(state, BATCH)[0] for state in states]
    assert_close(states[0].params, states[1].params, 0)
    assert_close(states[0].replace(params=jax.device_get(states[0].params)), states[1], 0)


def test_a_schedule_free_optimiser_is_evaluated_at_its_own_point():
    free = optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(0.1))
    optimizer = optax.partition(
        {"free": free, "plain": optax.sgd(0.1)}, {"w1": "plain", "w2": "free"}
    )
    step, (state, _) = TrainStep(loss, optimizer, dtype=jnp.float32), run(optimizer)
    own = state.opt_state.inner_states["free"].inner_state[1]
    w2 = contrib.schedule_free_eval_params(own._replace(z=own.z["w2"]), state.params["w2"])
    assert_close(step.evaluate(state, BATCH).loss, value_fn(state.params | {"w2": w2}))
    assert abs(value_fn(state.params) - step.evaluate(state, BATCH).loss) > 1e-3


def test_those_that_cannot_be_served_are_refused():
    with pytest.raises(TypeError, match="each example's gradient"):
        run(optax.chain(contrib.dpsgd(1.0, 0.5, 0.0, key=0), optax.identity()))
    needy = optax.GradientTransformationExtraArgs(lambda _: (), lambda g, s, p, *, hessian: (g, s))
    with pytest.raises(TypeError, match="cannot take a step"):
        run(needy)


def test_a_nan_from_the_optimiser_is_skipped():
    flat = lambda params, batch: 0 * loss(params, batch)
    state, metrics = run(contrib.normalize(), fn=flat, dtype=jnp.float16)
    assert (metrics.skipped, metrics.stalled, state.loss_scale.value) == (True, 3, 2**15)
    assert_close(state.params, PARAMS, 0)


def test_a_float16_step_scales_a_state_that_has_no_scale():
    faint = lambda params, batch: 1e-8 * loss(params, batch)
    state = TrainStep(faint, optax.sgd(1e7), dtype=jnp.float32).init(PARAMS)
    state, _ = TrainStep(faint, optax.sgd(1e7), dtype=jnp.float16, force=every_matmul)(state, BATCH)
    assert_close(state.params, run(optax.sgd(0.1), steps=1)[0].params, 1e-3)


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.base = nnx.Linear(6, 2, param_dtype=jnp.bfloat16, rngs=rngs)
        self.lora, self.norm = nnx.LoRA(6, 2, 2, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)


def adapted_loss(model, batch):
    x = model.norm(batch["x"])
    return jnp.mean((model.base(x) + model.lora(x) - batch["y"]) ** 2)


@pytest.mark.parametrize("shown", [nnx.Param, nnx.LoRAParam, None])
@pytest.mark.parametrize("options", [{}, {"mesh": mesh(), "sharding": "fsdp"}])
def test_lora_on_a_bfloat16_base(shown, options):
    decays = lambda kind: jax.tree.map(lambda p: p.ndim > 1, nnx.state(Adapted(), kind))
    adamw = lambda mask: optax.adamw(0.1, weight_decay=0.5, mask=mask)
    own = nnx.as_pure(decays(nnx.LoRAParam))
    mask = decays(shown) if shown else own
    model, twin = Adapted(), Adapted()
    state, metrics = run(adamw(mask), model, 2, adapted_loss, trainable="*lora*", **options)
    optimizer = nnx.Optimizer(twin, adamw(own), wrt=nnx.LoRAParam)
    for _ in range(2):
        grads = nnx.grad(adapted_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(twin, BATCH)
        optimizer.update(twin, grads)
    assert_close(jax.device_get(nnx.state(state.params)), nnx.state(twin), 1e-4)
    assert_close(metrics.grad_norm, optax.tree.norm(grads), 1e-4)
    assert sum(x.size for x in jax.tree.leaves(state.opt_state)) == 1 + 2 * (12 + 4)
    assert options or state.params.base.kernel[...] is model.base.kernel[...]


def test_a_mask_of_the_params_fits_a_model_with_batch_statistics():
    mask = jax.tree.map(lambda p: p.ndim > 1, nnx.state(Adapted(), nnx.Param))
    optimizer = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5, mask))
    new = run(optimizer, Adapted(), 1, adapted_loss)[0].params
    assert_close(new.lora.lora_a[...], Adapted().lora.lora_a[...] / 2)
    assert_close(new.norm.scale[...], jnp.ones(6))


def test_an_nnx_base_as_model_state():
    def fn(w, batch, model_state):
        return adapted_loss(model_state, {**batch, "x": batch["x"] * w}), model_state

    step, twin = TrainStep(fn, optax.sgd(0.1), dtype=jnp.float32, mesh=mesh(1)), Adapted()
    state, metrics = step(step.init(np.ones(6, np.float32), Adapted()), BATCH)
    assert_close(metrics.loss, adapted_loss(twin, BATCH))
    assert_close(jax.device_get(state.model_state.norm.mean[...]), twin.norm.mean[...])


def test_a_master_copy_learns_from_small_steps_and_follows_a_replacement():
    step = TrainStep(lambda w, x: jnp.mean(w * x), optax.adam(1e-3))
    state, ones = step.init(jnp.ones(4, jnp.bfloat16)), jnp.ones(4)
    for _ in range(100):
        state, _ = step(state, ones)
    assert_close(state.params, jnp.full(4, 0.9, jnp.bfloat16), 0)
    state, _ = step(state.replace(params=jnp.full(4, 5, jnp.bfloat16)), ones)
    assert_close(state.opt_state.master, jnp.full(4, 4.999))


@pytest.mark.parametrize("chooser", [nnx.LoRAParam, nnx.PathContains("lora")])
def test_trainable_takes_nnx_filters(chooser):
    got, wanted = (
        run(optax.sgd(0.1), Adapted(), 1, adapted_loss, trainable=t)[0] for t in (chooser, "*lora*")
    )
    assert_close(got, wanted, 0)
    with pytest.raises(ValueError, match=r"trainable's .* matches none"):
        run(optax.sgd(0.1), trainable=nnx.LoRAParam)


def test_a_frozen_integer_base_is_neither_copied_nor_donated():
    base = jnp.ones((6, 8), jnp.int8)
    fn = lambda params, batch: loss(params | {"w1": params["w1"] / 8}, batch)
    state, _ = run(optax.sgd(0.1), PARAMS | {"w1": base}, fn=fn, trainable="*w2*")
    assert state.params["w1"] is base
    assert not base.is_deleted()


def test_a_state_that_trains_other_arrays_is_refused():
    state = TrainStep(loss, optax.sgd(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match=r"step.init\(state.params\)"):
        TrainStep(loss, optax.sgd(0.1), trainable="*w1*")(state, BATCH)
