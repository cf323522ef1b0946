"""The programs that `TrainStep` compiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxform import all_finite
from jaxform._common import trees
from jaxform._common.trees import PyTree

from . import batches, optimising
from .gradients import Gradients, Parts
from .layout import Role
from .loss import Function, Loss, Setting
from .placement import Placement, without
from .settings import Typed, Untyped
from .state import Evaluation, Metrics, TrainState

# How each leaf of a state is split, or None if each device has all of it.
Specs = tuple[PartitionSpec, ...] | None
Work = Callable[
    [TrainState, "Callable[[Array | None], Gradients]"], tuple[TrainState | None, PyTree]
]


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """Each takes a state without its frozen arrays, those arrays, a batch and `Specs`."""

    loss_fn: Function
    has_aux: bool
    cast: Callable[[Function], Function]
    optimizer: optimising.Optimizer
    parts: Parts
    placement: Placement | None

    def step(
        self, state: TrainState, frozen: list[Array], batch: PyTree, specs: Specs
    ) -> tuple[TrainState, Metrics]:
        new, metrics = self._on_mesh(self._update, state._with_frozen(frozen), batch, specs)
        return new._without_frozen()[0], metrics

    def evaluate(
        self, state: TrainState, frozen: list[Array], batch: PyTree, specs: Specs
    ) -> Evaluation:
        return self._on_mesh(_evaluate, state._with_frozen(frozen), batch, specs)[1]

    def _on_mesh(self, work: Work, state: TrainState, batch: PyTree, specs: Specs) -> PyTree:
        placement = self.placement
        if placement is not None and specs is not None:
            with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
                return self._sharded(work, placement, state, batch, specs)
        run = functools.partial(self._run, work, Setting(), list)
        if placement is None:
            return run(state, batch)
        split = jax.tree.map(lambda x: batches.spec(x, placement.batch_axes), batch)
        whole = PartitionSpec()
        # Varying types are off, or a model's own loops would have to declare theirs.
        return jax.shard_map(
            run, mesh=placement.mesh, in_specs=(whole, split), out_specs=whole, check_vma=False
        )(state, batch)

    def _run(
        self,
        work: Work,
        setting: Setting,
        settle: Callable[[list[Array]], list[Array]],
        state: TrainState,
        batch: PyTree,
    ) -> tuple[TrainState | None, PyTree]:
        loss = Loss(self.loss_fn, self.has_aux, self.cast, state._layout, setting)
        return work(state, lambda key: Gradients(loss, self.parts, state, batch, key, settle))

    def _sharded(
        self,
        work: Work,
        placement: Placement,
        state: TrainState,
        batch: PyTree,
        specs: Sequence[PartitionSpec],
    ) -> PyTree:
        """The compiler splits the work, unless the loss needs an Explicit mesh's types."""
        placed: TrainState = jax.tree.structure(state).unflatten(specs)
        explicit, auto = placement.mesh.explicit_axes, placement.mesh.auto_axes

        def settle(grads: list[Array]) -> list[Array]:
            wanted = state._layout.pick(Role.TRAINED, placed._arrays)
            return lax.with_sharding_constraint(grads, wanted)

        def run(kind: type[Untyped | Typed], state: TrainState, batch: PyTree) -> PyTree:
            new, rest = self._run(work, kind(placement, placed), settle, state, batch)
            rest = lax.with_sharding_constraint(rest, PartitionSpec())
            return None if new is None else lax.with_sharding_constraint(new, placed), rest

        if not explicit:
            return run(Untyped, state, batch)
        types = jax.tree.map(functools.partial(without, auto), placed)
        results = None if work is _evaluate else types, PartitionSpec()
        untyped = functools.partial(jax.sharding.auto_axes, axes=explicit, out_sharding=results)
        try:
            return untyped(functools.partial(run, Untyped))(state, batch)
        except (ValueError, TypeError):
            return untyped(functools.partial(run, Typed))(state, batch)

    def _update(
        self, state: TrainState, prepare: Callable[[Array | None], Gradients]
    ) -> tuple[TrainState, Metrics]:
        layout, scale, arrays = state._layout, state.loss_scale, state._arrays
        key, step_key = (None, None) if state.key is None else jax.random.split(state.key)
        gradients, trained = prepare(step_key), layout.pick(Role.TRAINED, arrays)
        outcome = gradients(trained)
        moved, opt_state = optimising.advance(
            self.optimizer,
            layout,
            state.opt_state,
            trained,
            outcome[:2],
            lambda x: gradients(x)[:2],
        )
        old = trained, state.opt_state, (layout.pick(Role.STATE, arrays), state.model_state)
        new = moved, opt_state, outcome.mutable
        in_range = all_finite(outcome.grads)
        is_spoilt = _gains(jnp.isnan, old[1:], new[1:]) | _gains(_is_not_finite, trained, moved)
        skipped = ~in_range | is_spoilt
        moved, opt_state, (changed, model_state) = jax.tree.map(
            lambda a, b: a if a is b else lax.select(skipped, a, _as(b, a)), old, new
        )
        cannot_sink = True if scale is None else in_range | (scale.value <= scale.minimum)
        stalled = jnp.where(skipped & cannot_sink, state.stalled + 1, 0)
        arrays = layout.put(Role.STATE, changed, layout.put(Role.TRAINED, moved, arrays))
        used, scale = (None, None) if scale is None else (scale.value, scale.update(in_range))
        rest = opt_state, scale, model_state, key, state.step + 1, stalled
        norm = jnp.sqrt(sum(jnp.sum(jnp.abs(g) ** 2) for g in outcome.grads))
        metrics = Metrics(outcome.loss, outcome.aux, skipped, norm, stalled, used)
        return TrainState.tree_unflatten(layout, (layout.view.unflatten(arrays), *rest)), metrics


def _evaluate(
    state: TrainState, prepare: Callable[[Array | None], Gradients]
) -> tuple[None, Evaluation]:
    key = None if state.key is None else jax.random.split(state.key)[1]
    outcome = prepare(key)(state._layout.pick(Role.TRAINED, state._arrays), differentiate=False)
    return None, Evaluation(outcome.loss, outcome.aux)


def _is_not_finite(x: Array) -> Array:
    return ~jnp.isfinite(x)


def _gains(is_bad: Callable[[Array], Array], old: PyTree, new: PyTree) -> Array:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    gains = (
        jnp.any(is_bad(b) & ~is_bad(a)) for a, b in pairs if a is not b and trees.is_inexact(a)
    )
    return functools.reduce(jnp.logical_or, gains, jnp.array(False))


def _as(new: Array, old: Array) -> Array:
    return new if trees.is_key(old) else jnp.asarray(new, old.dtype)
