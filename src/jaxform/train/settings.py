"""The two ways to run a loss that sees whole arrays on a mesh."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxform._common.trees import PyTree

from . import batches, layout
from .gathering import Gather
from .loss import Function, Inputs, Setting
from .placement import Placement, without
from .state import TrainState


@dataclasses.dataclass(frozen=True)
class _Split(Setting):
    """`specs` is the state, with a `PartitionSpec` for each leaf."""

    placement: Placement
    specs: TrainState

    def _of_batch(self, batch: PyTree) -> PyTree:
        return jax.tree.map(lambda x: batches.spec(x, self.placement.batch_axes), batch)


class Untyped(_Split):
    """All the mesh's axes are Auto."""

    def run(self, fn: Callable[[Inputs], PyTree], inputs: Inputs) -> PyTree:
        batch = lax.with_sharding_constraint(inputs.batch, self._of_batch(inputs.batch))
        return fn(inputs._replace(batch=batch))

    def call(self, fn: Function, model: PyTree, batch: PyTree, **options: PyTree) -> PyTree:
        arrays = [*layout.of(model)[1], *jax.tree.leaves(options.get("model_state"))]
        specs = [*self.specs._arrays, *jax.tree.leaves(self.specs.model_state)]
        axes = self.placement.batch_axes
        split = {
            id(x): PartitionSpec(*spec, *[None] * (x.ndim - len(spec)))
            for x, spec in zip(arrays, specs, strict=True)
            if spec != without(axes, spec)
        }
        gather = Gather(axes, of_argument=lambda x: split.get(id(x)))
        return (gather(fn) if split else fn)(model, batch, **options)


class Typed(_Split):
    """The loss names shardings in its types, so the Explicit axes stay so."""

    def run(self, fn: Callable[[Inputs], PyTree], inputs: Inputs) -> PyTree:
        placement, specs = self.placement, self.specs
        arrays, model_state = specs._arrays, specs.model_state
        if placement.sharding == "fsdp":
            gathered = functools.partial(without, placement.batch_axes)
            arrays, model_state = jax.tree.map(gathered, (arrays, model_state))
        types = Inputs(arrays, self._of_batch(inputs.batch), model_state, specs.key, None)
        types = jax.tree.map(functools.partial(without, placement.mesh.auto_axes), types)
        axes = placement.mesh.explicit_axes
        return jax.sharding.explicit_axes(fn, axes=axes, in_sharding=(types,))(inputs)
