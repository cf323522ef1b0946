"""`TrainStep`: one compiled update."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxform import LossScale, all_finite, autocast
from jaxform._common import extras, trees

from . import batches, layout
from .gradients import Gradients
from .state import Metrics, TrainState

optax = extras.require("optax", "train")

# The first warning comes after this many stalled steps, and each later one after ten times more.
_PATIENCE = 10
# A scale that has sunk to this is worth a warning by itself.
_LOW_SCALE = 2.0**-4


class TrainStep:
    """A compiled training step, with mixed precision, loss scaling and data parallelism.

    Args:
        loss_fn: `loss_fn(params, batch)` gives the mean loss over the batch, or `(loss, aux)`
            with `has_aux`. If `init` had a key, it also gets `key=`. If `init` had a model
            state, it also gets `model_state=`, and returns `(that result, new_model_state)`.
        optimizer: Any Optax optimiser. It gets unscaled gradients of the whole batch.
        dtype: The dtype for `autocast`. `jnp.float16` turns loss scaling on.
        mesh: The devices to share each batch among, along all of its axes. Each holds a copy
            of the state.
        microbatches: Each device works through its share in this many parts.
        has_aux: Whether there is an `aux`. Its leaves that grow with the batch are
            concatenated. Of the others, floats are averaged and integers summed.
        loss_scale: The scale to start from, in place of the default for `dtype`.
        keep: As for `autocast`.
        force: As for `autocast`.
        recompute: As for `autocast`.
        fuse: As for `autocast`.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        *,
        dtype: Any = jnp.bfloat16,
        mesh: Mesh | None = None,
        microbatches: int = 1,
        has_aux: bool = False,
        loss_scale: LossScale | None = None,
        keep: Any = (),
        force: Any = (),
        recompute: bool = True,
        fuse: bool = True,
    ) -> None:
        is_count = isinstance(microbatches, numbers.Integral) and not isinstance(microbatches, bool)
        if not is_count or microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, not {microbatches!r}.")
        for name, value, is_valid, wanted in (
            ("loss_fn", loss_fn, callable(loss_fn), "a function"),
            ("optimizer", optimizer, hasattr(optimizer, "update"), "such as optax.adam(1e-3)"),
            ("mesh", mesh, isinstance(mesh, Mesh | None), "a jax.sharding.Mesh"),
            ("loss_scale", loss_scale, isinstance(loss_scale, LossScale | None), "a LossScale"),
        ):
            if not is_valid:
                raise TypeError(f"TrainStep's {name} must be {wanted}, not {value!r}.")
        cast = autocast(loss_fn, dtype, keep=keep, force=force, recompute=recompute, fuse=fuse)
        axes, shards = ((), 1) if mesh is None else (mesh.axis_names, mesh.size)
        self._gradients = Gradients(cast, has_aux, axes, shards, int(microbatches))
        self._optimizer, self._mesh = optax.with_extra_args_support(optimizer), mesh
        is_float16 = jnp.dtype(dtype) == jnp.float16
        self._loss_scale = LossScale() if loss_scale is None and is_float16 else loss_scale
        update: Callable[..., Any] = self._update
        if mesh is not None:
            # Varying types are off, or a model's own loops would have to declare theirs.
            specs = PartitionSpec(), batches.by_example(mesh).spec
            update = jax.shard_map(
                update, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
            )
        self._compiled = jax.jit(update, donate_argnums=0)
        self._last: tuple[Any, Any] = 0, None
        self._has_sunk = False

    def init(self, params: Any, model_state: Any = None, key: Any = None) -> TrainState:
        """The first state. It holds copies, so the arrays given here stay valid.

        Args:
            params: Any pytree, whose floating-point arrays are trained. Of a Flax NNX model,
                each `nnx.Param` is, and the other variables are treated as model state.
            model_state: Arrays that the loss function updates, such as batch statistics.
                Across devices, floats are averaged and integers take their maximum.
            key: A random key. Each step, device and microbatch gets its own from it.
        """
        static, arrays = layout.of(params)
        if not any(static.trained):
            raise ValueError(
                "params holds no floating-point array to train. A Python number counts as a "
                "setting: make it an array with jnp.asarray."
            )
        for path, leaf in jax.tree.leaves_with_path(model_state):
            if not (trees.is_array(leaf) or isinstance(leaf, numbers.Number)):
                raise TypeError(
                    f"model_state holds only arrays, but model_state{jax.tree_util.keystr(path)} "
                    f"is {leaf!r}. Pass a module's arrays, and rebuild it in the loss function."
                )
        arrays = [*map(self._own, arrays)]
        opt_state = self._optimizer.init(static.trainable(arrays))
        rest = opt_state, self._loss_scale, model_state, key, jnp.int32(0), jnp.int32(0)
        children = static.view.unflatten(arrays), *jax.tree.map(self._own, rest)
        return TrainState.tree_unflatten(static, children)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Take one step. The arrays of `state` are donated, so use only the new one.

        Raises:
            ValueError: If the leaves of `batch` differ in length, or do not divide evenly
                among the devices and microbatches. Then `state` is still valid.
        """
        state, metrics = self._compiled(state, self._prepared(state, batch))
        if not isinstance(metrics.stalled, jax.core.Tracer):
            # Reading the step before leaves the devices this one to work on.
            before, self._last = self._last, (metrics.stalled, metrics.loss_scale)
            if warning := self._warning(int(before[0]), before[1]):
                advice = "The cause is in the model or the data: jaxform.debug.find_nans finds it."
                warnings.warn(f"{warning} {advice}", RuntimeWarning, stacklevel=2)
        return state, metrics

    def lower(self, state: TrainState, batch: Any) -> jax.stages.Lowered:
        """The step as `jax.jit` lowers it, for looking at the program or its memory."""
        return self._compiled.lower(state, self._prepared(state, batch))

    def _warning(self, stalled: int, scale: Any) -> str | None:
        if stalled >= _PATIENCE and str(stalled).rstrip("0") == "1":
            return (
                f"Training has stalled: {stalled} steps in a row were skipped for non-finite "
                "gradients, with the loss scale at its minimum or not in use."
            )
        first = self._loss_scale
        if stalled and first and not self._has_sunk and scale <= min(first.minimum, _LOW_SCALE):
            self._has_sunk = True
            return (
                f"Skipped steps have driven the loss scale down to its minimum, {scale:g}, where "
                "small gradients vanish in float16."
            )
        return None

    def _own(self, x: Any) -> jax.Array:
        """A copy that can be donated, whose type will not change after a step."""
        if trees.is_key(x):
            data = self._own(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        copy: Any = jnp.array(x, jnp.result_type(x))
        if self._mesh is None:
            return copy
        if self._mesh.is_multi_process and getattr(copy, "is_fully_addressable", False):
            copy = jax.device_get(copy)  # From the host, JAX checks that the processes agree.
        return jax.device_put(copy, NamedSharding(self._mesh, PartitionSpec()))

    def _prepared(self, state: Any, batch: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes the state from step.init, not a {type(state).__name__}.")
        batches.check(batch, self._gradients.shards, self._gradients.microbatches)
        if self._mesh is None:
            return batch
        sharding = batches.by_example(self._mesh)

        def place(x: Any) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return x.update(sharding=sharding)
            return x if getattr(x, "sharding", None) == sharding else jax.device_put(x, sharding)

        return jax.tree.map(place, batch)

    def _update(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        static, scale = state._layout, state.loss_scale
        trainable, rest = static.split(jax.tree.leaves(state._view))
        key, step_key = (None, None) if state.key is None else jax.random.split(state.key)

        def gradients(trainable: Any) -> Any:
            outcome = self._gradients(state, trainable, batch, step_key)
            grads = jax.tree.map(lambda g, p: g.conj().astype(p.dtype), outcome.grads, trainable)
            return outcome, grads

        outcome, grads = gradients(trainable)
        in_range = all_finite(grads)
        finite = in_range & _gains_no_nan((rest, state.model_state), outcome.mutable)
        # Some optimisers need the loss, and a line search needs it at other points too.
        extra = {"value": outcome.loss, "grad": grads, "value_fn": _value_fn(gradients)}
        updates, opt_state = self._optimizer.update(grads, state.opt_state, trainable, **extra)
        trainable, opt_state, (rest, model_state) = jax.tree.map(
            lambda new, old: old if new is old else jax.lax.select(finite, _as(new, old), old),
            (optax.apply_updates(trainable, updates), opt_state, outcome.mutable),
            (trainable, state.opt_state, (rest, state.model_state)),
        )
        is_stalled = (
            ~finite if scale is None else ~finite & (in_range | (scale.value <= scale.minimum))
        )
        stalled = jnp.where(is_stalled, state.stalled + 1, 0)
        view = static.view.unflatten(static.join(trainable, rest))
        used, scale = (None, None) if scale is None else (scale.value, scale.update(in_range))
        children = view, opt_state, scale, model_state, key, state.step + 1, stalled
        norm = jnp.sqrt(sum(jnp.sum(jnp.abs(g) ** 2) for g in jax.tree.leaves(outcome.grads)))
        metrics = Metrics(outcome.loss, outcome.aux, ~finite, norm, stalled, used)
        return TrainState.tree_unflatten(static, children), metrics


def _gains_no_nan(old: Any, new: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    gains = (
        jnp.any(jnp.isnan(b) & ~jnp.isnan(a))
        for a, b in pairs
        if a is not b and trees.is_inexact(a)
    )
    return ~functools.reduce(jnp.logical_or, gains, jnp.array(False))


def _as(new: Any, old: jax.Array) -> Any:
    return jnp.asarray(new, old.dtype) if trees.is_inexact(old) or not trees.is_array(new) else new


def _value_fn(gradients: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    """The loss of the whole batch, whose derivative is the scaled and reduced one."""

    @jax.custom_jvp
    def value(params: Any) -> jax.Array:
        return gradients(params)[0].loss

    @value.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        outcome, grads = gradients(*primals)
        terms = jax.tree.map(lambda g, t: jnp.sum(g.conj() * t).real, grads, *tangents)
        return outcome.loss, sum(jax.tree.leaves(terms), jnp.zeros_like(outcome.loss))

    return lambda params: value(params)
