"""Finding the largest memory budget with which a step fits the device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Wrapped

from jaxform._common.tables import quantity
from jaxform._common.trees import PyTree
from jaxform.amp.budget.fitting import BudgetError

from .padding.layers import Padding, Sizes
from .update import Programs

# The rest is left for kernels' work space, the next batch and fragmentation.
_USABLE = 0.9


class JittedSteps:
    """The jitted step for each set of sizes.

    With `is_auto`, it has a budget for each of those, and for each shape of state and batch.
    """

    def __init__(self, programs: Programs, mesh: Mesh | None, is_auto: bool) -> None:
        self._programs, self._devices = programs, mesh.size if mesh else 1
        self._limit = 0
        if is_auto:
            self._limit = _device_limit(mesh.local_devices if mesh else jax.local_devices()[:1])
        self._with_budget = functools.cache(self._jitted)
        self._budgets: dict[Hashable, int | None] = {}

    def for_inputs(
        self, inputs: PyTree, sizes: Sizes, arguments: Callable[[], Sequence[PyTree]]
    ) -> Wrapped:
        """`inputs` are the state and the batch, and `arguments` makes the step's from them."""
        if not self._limit:
            return self._with_budget(self._programs.autocast.policy.memory, sizes)
        leaves, structure = jax.tree.flatten(inputs)
        key = structure, sizes, *((np.shape(x), getattr(x, "dtype", None)) for x in leaves)
        if key not in self._budgets:
            args = arguments()
            lower = lambda budget: self._with_budget(budget, sizes).lower(*args)
            self._budgets[key] = _fitting_budget(lower, self._limit, self._devices)
        return self._with_budget(self._budgets[key], sizes)

    def _jitted(self, budget: int | None, sizes: Sizes) -> Wrapped:
        autocast = self._programs.autocast.with_budget(budget)
        programs = dataclasses.replace(self._programs, autocast=autocast, padding=Padding(sizes))
        return jax.jit(programs.step, donate_argnums=0, static_argnums=3)


def _device_limit(devices: Sequence[jax.Device]) -> int:
    """The bytes that the smallest of some devices can allocate."""
    limits = [_limit(device) for device in devices]
    if not all(limits):
        raise ValueError(
            f'memory="auto" needs the memory limit of the device, and {devices[0].device_kind} '
            'reports none. Give a budget instead, such as memory="8 GB".'
        )
    return min(limits)


def _limit(device: jax.Device) -> int:
    try:
        return (device.memory_stats() or {}).get("bytes_limit", 0)
    except jax.errors.JaxRuntimeError:  # It is only described, for compiling ahead of time.
        return 0


def _fitting_budget(
    lower: Callable[[int | None], jax.stages.Lowered], limit: int, devices: int
) -> int | None:
    """A budget for all the devices together, or None if the step fits without one.

    Each try lowers the budget by what XLA's plan exceeds the device by.
    """
    usable, budget, is_least, factor = int(_USABLE * limit), None, False, 1.0
    while True:
        try:
            state, temporaries = _plan(lower(budget), limit)
        except BudgetError as error:
            budget, is_least = error.least, True
            continue
        excess = state + temporaries - usable
        if excess <= 0:
            return budget
        if state >= usable or is_least or budget == 0:
            raise BudgetError(_refusal(state, temporaries, usable))
        kept = devices * temporaries if budget is None else min(budget, devices * temporaries)
        budget = max(int(kept - factor * devices * max(excess, usable / 50)), kept // 3)
        factor *= 1.5


def _plan(lowered: jax.stages.Lowered, limit: int) -> tuple[int, int]:
    """One device's bytes for the state, the batch and the results, and for temporaries."""
    try:
        plan = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 0, 4 * limit // 3  # A TPU's compiler refuses such a program, and gives no plan.
    assert plan is not None
    arrays = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return arrays, plan.temp_size_in_bytes


def _refusal(state: int, temporaries: int, usable: int) -> str:
    start = f'With memory="auto", a step may use {quantity(usable, "B")} of each device, but '
    if state >= usable:
        return (
            f"{start}the state and the batch alone take {quantity(state, 'B')}. Split the state "
            'with sharding="fsdp", or train fewer weights.'
        )
    return (
        f"{start}it needs {quantity(state + temporaries, 'B')} even with the least budget. Use "
        "more microbatches, or a smaller batch."
    )
