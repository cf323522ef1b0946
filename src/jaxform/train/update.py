"""The programs that `TrainStep` compiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxform import all_finite
from jaxform._common import trees
from jaxform._common.meshes import ROLES
from jaxform._common.trees import PyTree
from jaxform.amp.autocast import Autocast

from . import optimiser
from .loss import Function, Loss, LossInputs, Outputs
from .padding.layers import Padding
from .parameters import LeafRole
from .sharding.placement import without
from .state import Evaluation, Metrics, TrainState
from .strategies import Strategy

# How each leaf of a state is split, or None if there is no mesh.
Specs = tuple[PartitionSpec, ...] | None
# From the trained arrays, and whether to differentiate, to the outputs and unscaled gradients.
Objective = Callable[[list[Array], bool], tuple[Outputs, list[Array]]]
Work = Callable[[TrainState, Objective], tuple[TrainState | None, PyTree]]


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """The functions to jit. Each takes a state, its frozen arrays, a batch and `Specs`."""

    loss_fn: Function
    has_aux: bool
    autocast: Autocast
    optimizer: optimiser.Optimizer
    strategy: Strategy
    padding: Padding = dataclasses.field(default_factory=Padding)

    def step(
        self, state: TrainState, frozen: list[Array], batch: PyTree, specs: Specs
    ) -> tuple[TrainState, Metrics]:
        new, metrics = self._on_mesh(self._update, state._with_frozen(frozen), batch, specs)
        return new._without_frozen()[0], metrics

    def evaluate(
        self, state: TrainState, frozen: list[Array], batch: PyTree, specs: Specs
    ) -> Evaluation:
        return self._on_mesh(_evaluate, state._with_frozen(frozen), batch, specs)[1]

    def loss_alone(
        self,
        state: TrainState,
        frozen: list[Array],
        batch: PyTree,
        specs: Specs,
        differentiate: bool,
    ) -> None:
        """Run the loss as `step` or `evaluate` does, with no optimiser."""

        def work(state: TrainState, objective: Objective) -> tuple[None, None]:
            objective(state._layout.pick(LeafRole.TRAINED, state._arrays), differentiate)
            return None, None

        self._on_mesh(work, state._with_frozen(frozen), batch, specs)

    def _on_mesh(self, work: Work, state: TrainState, batch: PyTree, specs: Specs) -> PyTree:
        """All of the mesh's axes are Auto here, even if the state's types have Explicit ones."""
        placement = self.strategy.placement
        if placement is None or specs is None:
            return work(state, self._objective(state, batch, None))
        placed: TrainState = jax.tree.structure(state).unflatten(specs)

        def run(state: TrainState, batch: PyTree) -> PyTree:
            new, rest = work(state, self._objective(state, batch, placed))
            rest = lax.with_sharding_constraint(rest, PartitionSpec())
            return None if new is None else lax.with_sharding_constraint(new, placed), rest

        with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh), ROLES(placement.roles):
            if not (explicit := placement.mesh.explicit_axes):
                return run(state, batch)
            types = jax.tree.map(functools.partial(without, placement.mesh.auto_axes), placed)
            results = types if work == self._update else None, PartitionSpec()
            return jax.sharding.auto_axes(run, axes=explicit, out_sharding=results)(state, batch)

    def _objective(self, state: TrainState, batch: PyTree, specs: TrainState | None) -> Objective:
        placement, scale = self.strategy.placement, state.loss_scale
        padding = dataclasses.replace(self.padding, runs=placement.shards if placement else 1)
        loss = Loss(self.loss_fn, self.has_aux, self.autocast, state._layout, padding)
        key = None if state.key is None else jax.random.split(state.key)[1]
        is_shared_out = self.strategy.independent and self.strategy.shares > 1
        if key is not None and not is_shared_out:  # The whole batch is share 0.
            key = jax.random.fold_in(key, 0)
        inputs = LossInputs(
            state._arrays, batch, state.model_state, key, None if scale is None else scale.value
        )
        compute = self.strategy.method(specs)

        def objective(trained: list[Array], differentiate: bool) -> tuple[Outputs, list[Array]]:
            outputs, grads = compute(loss, loss.with_trained(inputs, trained), differentiate)
            grads = grads if scale is None else scale.unscale(grads)
            return outputs._replace(loss=trees.widened(outputs.loss)), [g.conj() for g in grads]

        return objective

    def _update(self, state: TrainState, objective: Objective) -> tuple[TrainState, Metrics]:
        def value_and_grad(trained: list[Array]) -> tuple[Array, list[Array]]:
            outputs, grads = objective(trained, True)
            return outputs.loss, grads

        layout, scale, arrays = state._layout, state.loss_scale, state._arrays
        key = None if state.key is None else jax.random.split(state.key)[0]
        trained = layout.pick(LeafRole.TRAINED, arrays)
        outputs, grads = objective(trained, True)
        moved, opt_state = optimiser.advance(
            self.optimizer, layout, state.opt_state, trained, (outputs.loss, grads), value_and_grad
        )
        old = trained, state.opt_state, (layout.pick(LeafRole.STATE, arrays), state.model_state)
        new = moved, opt_state, (outputs.changed, outputs.model_state)
        in_range = all_finite(grads)
        is_spoilt = _gains(jnp.isnan, old[1:], new[1:]) | _gains(_is_not_finite, trained, moved)
        skipped = ~in_range | is_spoilt
        moved, opt_state, (changed, model_state) = jax.tree.map(
            lambda a, b: a if a is b else lax.select(skipped, a, _as(b, a)), old, new
        )
        cannot_sink = True if scale is None else in_range | (scale.value <= scale.minimum)
        stalled = jnp.where(skipped & cannot_sink, state.stalled + 1, 0)
        arrays = layout.put(LeafRole.STATE, changed, layout.put(LeafRole.TRAINED, moved, arrays))
        used, scale = (None, None) if scale is None else (scale.value, scale.update(in_range))
        rest = opt_state, scale, model_state, key, state.step + 1, stalled
        norm = jnp.sqrt(sum(jnp.sum(jnp.abs(g) ** 2) for g in grads))
        metrics = Metrics(outputs.loss, outputs.aux, skipped, norm, stalled, used)
        return TrainState.tree_unflatten(layout, (layout.view.unflatten(arrays), *rest)), metrics


def _evaluate(state: TrainState, objective: Objective) -> tuple[None, Evaluation]:
    trained = state._layout.pick(LeafRole.TRAINED, state._arrays)
    outputs, _ = objective(optimiser.for_evaluation(state.opt_state, state._layout, trained), False)
    return None, Evaluation(outputs.loss, outputs.aux)


def _is_not_finite(x: Array) -> Array:
    return ~jnp.isfinite(x)


def _gains(is_bad: Callable[[Array], Array], old: PyTree, new: PyTree) -> Array:
    """Whether some element `is_bad` in the new tree, and was not in the old one."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    gains = (
        jnp.any(is_bad(b) & ~is_bad(a)) for a, b in pairs if a is not b and trees.is_inexact(a)
    )
    return functools.reduce(jnp.logical_or, gains, jnp.array(False))


def _as(new: Array, old: Array) -> Array:
    return new if trees.is_key(old) else jnp.asarray(new, old.dtype)
