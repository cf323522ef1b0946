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
from .loss import Inputs, Loss, Outcome, Setting
from .microbatches import Microbatches, OnEachDevice
from .sharding.placement import Placement
from .sharding.settings import OnAutoAxes, OnExplicitAxes
from .state import TrainState

Method = Callable[[Loss, Inputs, bool], Outcome]
# What JAX raises when a loss names shardings that the setting does not have.
_MISFITS = ValueError, TypeError, NotImplementedError


class _Attempt(NamedTuple):
    """`copies` is how many devices each run the loss on their own examples."""

    method: Method
    setting: Setting
    copies: int = 1


@dataclasses.dataclass(frozen=True)
class Strategy:
    """`TrainStep`'s options for sharing out a batch."""

    placement: Placement | None
    microbatches: int
    independent: bool
    weight: Callable[[PyTree], Array] | None

    @property
    def shares(self) -> int:
        return self.microbatches * (self.placement.shards if self.placement else 1)

    def method(self, specs: TrainState | None) -> Method:
        """A function that computes the loss in the first way that its code allows.

        `specs` says how the state is split.
        """
        attempts = list(self._attempts(specs))
        names = self.placement.mesh.axis_names if self.placement else ()

        def compute(loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
            method, setting, copies = attempts[0]
            autocast = loss.autocast if differentiate else loss.autocast.with_budget(None)
            autocast = dataclasses.replace(autocast, copies=copies)
            attempted = dataclasses.replace(loss, setting=setting, autocast=autocast)
            try:
                return _binding(names, method, attempted, inputs, differentiate)
            except (UnsupportedError, *_MISFITS) as error:
                is_refusal = isinstance(error, BudgetError) or (
                    isinstance(error, UnsupportedError) and not isinstance(method, OnEachDevice)
                )
                if is_refusal or len(attempts) == 1:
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
            return [_Attempt(method, Setting())]
        kinds = (OnAutoAxes, OnExplicitAxes) if placement.mesh.explicit_axes else (OnAutoAxes,)
        compiled = [_Attempt(method, kind(placement, specs)) for kind in kinds]
        if shards == 1:
            return compiled
        if placement.sharding is None and self.independent:
            return [_Attempt(Independent(count, self.weight, axes, "shard_map"), Setting(), shards)]
        if placement.sharding is None:
            return [_Attempt(OnEachDevice(count, axes), Setting(), shards), *compiled]
        lanes = _Attempt(Independent(count, self.weight, axes, "vmap"), compiled[0].setting, shards)
        return [lanes, *compiled] if self.independent else compiled


def _binding(
    names: tuple[str, ...], method: Method, loss: Loss, inputs: Inputs, differentiate: bool
) -> Outcome:
    """Run `method`, and bind the mesh's axis names only if the loss turns out to use them.

    A `shard_map` inside the loss would object to names that are already bound.
    """
    try:
        return method(loss, inputs, differentiate)
    except NameError:
        if not names:
            raise
    return method(dataclasses.replace(loss, names=names), inputs, differentiate)
