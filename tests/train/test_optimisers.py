"""Optax's catalogue, frozen weights and master copies."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from optax import contrib

from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh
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


def test_lookahead():
    fast = run(optax.sgd(0.1), steps=2)[0].params
    state, _ = run(optax.lookahead(optax.sgd(0.1), 2, 0.5), steps=2)
    assert_close(state.params, jax.tree.map(lambda a, b: (a + b) / 2, PARAMS, fast))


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
    state, _ = TrainStep(faint, optax.sgd(1e7), dtype=jnp.float16)(state, BATCH)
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
    new = run(optimizer, Adapted(), 1, adapted_loss, master=True)[0].params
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
    step = TrainStep(lambda w, x: jnp.mean(w * x), optax.adam(1e-3), master=True)
    state, ones = step.init(jnp.ones(4, jnp.bfloat16)), jnp.ones(4)
    for _ in range(100):
        state, _ = step(state, ones)
    assert_close(state.params, jnp.full(4, 0.9, jnp.bfloat16), 0)
    state, _ = step(state.replace(params=jnp.full(4, 5, jnp.bfloat16)), ones)
    assert_close(state.opt_state.master, jnp.full(4, 4.999))


def test_flax_serialization():
    fn = lambda model, batch, key: adapted_loss(model, batch)
    step = TrainStep(fn, optax.adam(0.1), dtype=jnp.float16, mesh=mesh(), master=True)
    start = lambda: step.init(Adapted(), key=jax.random.key(0))
    state, _ = step(start(), BATCH)
    restored = serialization.from_bytes(start(), serialization.to_bytes(state))
    both = step(restored, BATCH), step(state, BATCH)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), *both))


@pytest.mark.parametrize("option", [{"trainable": "*w1*"}, {"master": True}])
def test_a_state_that_was_made_with_other_choices_is_refused(option):
    with pytest.warns(UserWarning, match="master"):
        state = TrainStep(loss, optax.sgd(0.1)).init(jax.tree.map(jnp.bfloat16, PARAMS))
    with pytest.raises(ValueError, match=r"step.init\(state.params\)"):
        TrainStep(loss, optax.sgd(0.1), **option)(state, BATCH)
