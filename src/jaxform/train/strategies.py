"""Choosing how a batch's loss and gradient are computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from jaxform import UnsupportedError
from jaxform._common.trees import PyTree
from jaxform.amp.budget.fitting import BudgetError

from .independent import Independent
from .loss import Inputs, Loss, Outcome, ShardingContext
from .microbatches.methods import Microbatches, OnEachDevice
from .sharding.placement import Placement
from .sharding.settings import OnAutoAxes, OnExplicitAxes
from .state import TrainState

Method = Callable[[Loss, Inputs, bool], Outcome]
# What JAX raises when a loss names shardings that its `ShardingContext` does not have.
_MISMATCH_ERRORS = ValueError, TypeError, NotImplementedError


class _Attempt(NamedTuple):
    """`device_count` is how many devices each run the loss on their own examples."""

    method: Method
    context: ShardingContext
    device_count: int = 1


@dataclasses.dataclass(frozen=True)
class Strategy:
    """`TrainStep`'s options for sharing out a batch."""

    placement: Placement | None
    microbatches: int
    independent: bool
    weight: Callable[[PyTree], Array] | None

    @property
    def shares(self) -> int:
        """Into how many parts the microbatches and the devices together cut a batch."""
        return self.microbatches * (self.placement.shards if self.placement else 1)

    def method(self, specs: TrainState | None) -> Method:
        """A function that tries each way of computing the loss, and remembers those that failed.

        `specs` says how the state is split.
        """
        attempts = list(self._attempts(specs))
        names = self.placement.mesh.axis_names if self.placement else ()

        def compute(loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
            method, context, device_count = attempts[0]
            autocast = loss.autocast if differentiate else loss.autocast.with_budget(None)
            autocast = dataclasses.replace(autocast, device_count=device_count)
            attempted = dataclasses.replace(loss, context=context, autocast=autocast)
            try:
                return _retry_with_axis_names(names, method, attempted, inputs, differentiate)
            except (UnsupportedError, *_MISMATCH_ERRORS) as error:
                # XLA's partitioner may support a loss that cannot run on each device by itself.
                is_final = isinstance(error, BudgetError) or (
                    isinstance(error, UnsupportedError) and not isinstance(method, OnEachDevice)
                )
                if is_final or len(attempts) == 1:
                    raise
            del attempts[0]
            return compute(loss, inputs, differentiate)

        return compute

    def _attempts(self, specs: TrainState | None) -> Sequence[_Attempt]:
        placement, count = self.placement, self.microbatches
        axes, shards = (placement.batch_axes, placement.shards) if placement else ((), 1)
        method: Method = Loss.of_whole_batch
        if count > 1:
            method = (
                Independent(count, self.weight, axes)
                if self.independent
                else Microbatches(count, shards)
            )
        if placement is None or specs is None:
            return [_Attempt(method, ShardingContext())]
        kinds = (OnAutoAxes, OnExplicitAxes) if placement.mesh.explicit_axes else (OnAutoAxes,)
        xla_partitioned = [_Attempt(method, kind(placement, specs)) for kind in kinds]
        if shards == 1:
            return xla_partitioned
        if placement.sharding is None and self.independent:
            return [
                _Attempt(
                    Independent(count, self.weight, axes, "shard_map"), ShardingContext(), shards
                )
            ]
        if placement.sharding is None:
            return [
                _Attempt(OnEachDevice(count, axes), ShardingContext(), shards),
                *xla_partitioned,
            ]
        mapped_over_shards = _Attempt(
            Independent(count, self.weight, axes, "vmap"), xla_partitioned[0].context, shards
        )
        return [mapped_over_shards, *xla_partitioned] if self.independent else xla_partitioned


def _retry_with_axis_names(
    names: tuple[str, ...], method: Method, loss: Loss, inputs: Inputs, differentiate: bool
) -> Outcome:
    """Run `method`, and bind the mesh's axis names only if the loss turns out to use them.

    A `shard_map` inside the loss would object to names that are already bound.
    """
    try:
        return method(loss, inputs, differentiate)
    except NameError:  # This is how JAX reports an unbound axis name.
        if not names:
            raise
    return method(dataclasses.replace(loss, names=names), inputs, differentiate)
