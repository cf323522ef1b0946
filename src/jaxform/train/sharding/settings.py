"""The two ways to run a loss that sees whole arrays on a mesh."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxform._common.trees import PyTree

from .. import batches, parameters
from ..loss import Function, LossInputs, ShardingContext, T
from ..parameters import LeafRole
from ..state import TrainState
from .gathering import Gather
from .placement import Placement, without


@dataclasses.dataclass(frozen=True)
class _OnMesh(ShardingContext):
    """`specs` is the state, with a `PartitionSpec` for each leaf."""

    placement: Placement
    specs: TrainState


class OnAutoAxes(_OnMesh):
    """Runs the loss with all the mesh's axes as Auto ones, so the compiler splits the work."""

    def run(self, fn: Callable[[LossInputs], T], inputs: LossInputs) -> T:
        split = batches.specs(inputs.batch, self.placement.roles)
        return fn(inputs._replace(batch=lax.with_sharding_constraint(inputs.batch, split)))

    def wrap(self, fn: Function) -> Function:
        @functools.wraps(fn, updated=())  # `keep` needs the parameters' names.
        def gathering(model: PyTree, batch: PyTree, **options: PyTree) -> PyTree:
            arrays = [*parameters.of(model)[1], *jax.tree.leaves(options.get("model_state"))]
            specs = [*self.specs._arrays, *jax.tree.leaves(self.specs.model_state)]
            axes = self.placement.data_axes
            split = {
                id(x): PartitionSpec(*spec, *[None] * (x.ndim - len(spec)))
                for x, spec in zip(arrays, specs, strict=True)
                if spec != without(axes, spec)
            }
            gather = Gather(axes, of_argument=lambda x: split.get(id(x)))
            return (gather(fn) if split else fn)(model, batch, **options)

        return gathering

    def place_gradients(self, grads: list[Array]) -> list[Array]:
        wanted = self.specs._layout.pick(LeafRole.TRAINED, self.specs._arrays)
        return lax.with_sharding_constraint(grads, wanted)


class OnExplicitAxes(_OnMesh):
    """Runs the loss with the mesh's Explicit axes kept, for one that names shardings."""

    def run(self, fn: Callable[[LossInputs], T], inputs: LossInputs) -> T:
        placement, specs = self.placement, self.specs
        arrays, model_state = specs._arrays, specs.model_state
        if placement.sharding == "fsdp":
            gathered = functools.partial(without, placement.data_axes)
            arrays, model_state = jax.tree.map(gathered, (arrays, model_state))
        batch = batches.specs(inputs.batch, placement.roles, placement.mesh)
        types = LossInputs(
            arrays, batch, model_state, *jax.tree.map(lambda _: PartitionSpec(), inputs[3:])
        )
        types = jax.tree.map(functools.partial(without, placement.mesh.auto_axes), types)
        axes = placement.mesh.explicit_axes
        return jax.sharding.explicit_axes(fn, axes=axes, in_sharding=(types,))(inputs)
