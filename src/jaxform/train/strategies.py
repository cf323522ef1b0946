"""Choosing how a batch's loss and gradient are computed.

The options and the mesh give a list of plans, the best first. A plan traces the loss and reads its
program. If that shows that the plan does not suit, it gives way to the next.

A loss that is written for another view of the mesh has no program to read: JAX will not trace
`out_sharding=` on Auto axes, a sharding constraint on Manual ones, or `psum` over an unbound name.
Only such an error, which is about the mesh, leads to another trace. Any other is the user's, and is
raised as it is.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from jaxform._common.trees import PyTree

from .independent import Independent
from .loss import Loss, LossInputs, Outcome, ShardingContext, UnsuitableError
from .microbatches.methods import Microbatches, OnEachDevice
from .sharding.placement import Placement
from .sharding.settings import OnAutoAxes, OnExplicitAxes
from .state import TrainState

Method = Callable[[Loss, LossInputs, bool], Outcome]
# JAX has no class for an error about the mesh, but each of its messages has one of these words.
_ABOUT_THE_MESH = re.compile(
    r"\b((abstract)?mesh|(named|out_)?sharding|partitionspec|shard_map|spmd_axis_name)\b",
    re.IGNORECASE,
)


class _DevicePlan(NamedTuple):
    """`device_count` is how many devices each run the loss on their own examples."""

    method: Method
    context: ShardingContext
    device_count: int = 1

    def run(
        self, loss: Loss, inputs: LossInputs, differentiate: bool, axis_names: tuple[str, ...]
    ) -> Outcome:
        """The mesh's `axis_names` are bound only if the loss turns out to use them.

        A `shard_map` inside the loss would object to names that are already bound.
        """
        autocast = loss.autocast if differentiate else loss.autocast.with_budget(None)
        autocast = dataclasses.replace(autocast, device_count=self.device_count)
        padding = dataclasses.replace(loss.padding, runs=loss.padding.runs // self.device_count)
        loss = dataclasses.replace(loss, context=self.context, autocast=autocast, padding=padding)
        try:
            return self.method(loss, inputs, differentiate)
        except NameError as error:
            if not axis_names or "unbound axis name" not in str(error):
                raise
        return self.method(dataclasses.replace(loss, names=axis_names), inputs, differentiate)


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
        """A function that follows the best plan that suits the loss, and remembers which that is.

        `specs` says how the state is split.
        """
        plans = list(self._plans(specs))
        axis_names = self.placement.mesh.axis_names if self.placement else ()

        def compute(loss: Loss, inputs: LossInputs, differentiate: bool) -> Outcome:
            while len(plans) > 1:
                try:
                    return plans[0].run(loss, inputs, differentiate, axis_names)
                except Exception as error:
                    if not _calls_for_another_plan(error):
                        raise
                del plans[0]
            return plans[0].run(loss, inputs, differentiate, axis_names)

        return compute

    def _plans(self, specs: TrainState | None) -> Sequence[_DevicePlan]:
        """The best first. The last never raises `UnsuitableError`."""
        placement, count = self.placement, self.microbatches
        if placement is None or specs is None:
            return [_DevicePlan(self._on_all_devices(), ShardingContext())]
        auto = OnAutoAxes(placement, specs)
        by_compiler = [_DevicePlan(self._on_all_devices(), auto)]
        if placement.mesh.explicit_axes:
            by_compiler.append(
                _DevicePlan(self._on_all_devices(), OnExplicitAxes(placement, specs))
            )
        axes, shards = placement.batch_axes, placement.shards
        if shards == 1:
            return by_compiler
        # A device that has the whole state, and whole examples, can run the loss by itself.
        has_copies = placement.sharding is None and not placement.roles.sequence
        if self.independent and has_copies:
            method = Independent(count, self.weight, axes, "shard_map")
            return [_DevicePlan(method, ShardingContext(), shards)]
        if self.independent:
            method = Independent(count, self.weight, axes, "vmap")
            return [_DevicePlan(method, auto, shards), *by_compiler]
        if has_copies:
            return [_DevicePlan(OnEachDevice(count, axes), ShardingContext(), shards), *by_compiler]
        return by_compiler

    def _on_all_devices(self) -> Method:
        """The method that runs each microbatch on all the devices together."""
        placement, count = self.placement, self.microbatches
        if count == 1:
            return Loss.of_whole_batch
        if self.independent:
            return Independent(count, self.weight, placement.batch_axes if placement else ())
        return Microbatches(count, placement.shards if placement else 1)


def _calls_for_another_plan(error: Exception) -> bool:
    if isinstance(error, UnsuitableError):
        return True
    may_be_jaxs = isinstance(error, ValueError | TypeError | NotImplementedError)
    return may_be_jaxs and _ABOUT_THE_MESH.search(str(error)) is not None
