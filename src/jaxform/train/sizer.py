"""`Sizer`: the sizes to compile a step for, given its batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxform import stage
from jaxform._common import trees
from jaxform._common.trees import PyTree

from .padding import sizing
from .padding.layers import Largest, Layers, Padding, Sizes
from .state import TrainState
from .update import Programs, Specs

# A count takes a fraction of a millisecond on a CPU. On an accelerator, the host must also wait for
# the previous step before it starts the next. With this many FLOPs in a device's forward pass,
# either costs a step under 2%.
_LEAST_WORK_ON_CPU, _LEAST_WORK_ON_ACCELERATOR = 5e8, 1e12


class Sizer:
    """Counts the live rows of a step's batches.

    Args:
        programs: The step's.
        differentiate: Whether it is for the step itself, and not for `evaluate`.
        unpad: As for `TrainStep`.
    """

    def __init__(self, programs: Programs, differentiate: bool, unpad: bool | None) -> None:
        self._programs, self._differentiate, self._unpad = programs, differentiate, unpad
        self._counters: dict[Hashable, Callable[[PyTree], Sizes]] = {}

    def __call__(
        self, state: TrainState, frozen: list[Array], batch: PyTree, specs: Specs
    ) -> Sizes:
        if self._unpad is not None and not self._unpad:
            return ()
        examples, structure = jax.tree.flatten(batch)
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in examples):
            return ()
        leaves, of_state = jax.tree.flatten((state, frozen))
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            return ()
        types = ((np.shape(x), getattr(x, "dtype", type(x))) for x in (*examples, *leaves))
        key = structure, of_state, specs, *types
        if key not in self._counters:
            self._counters[key] = self._counter((state, frozen), batch, specs)
        return self._counters[key](batch)

    def _counter(self, model: PyTree, batch: PyTree, specs: Specs) -> Callable[[PyTree], Sizes]:
        """The function that gives the sizes for any batch of the same shapes."""
        # A small model is not even traced: each of its weights meets each token once at most.
        if not self._pays(2 * _element_count(model) * _element_count(batch)):
            return lambda batch: ()
        found: dict[Layers, None] = {}
        programs = dataclasses.replace(self._programs, padding=Padding(found=found))
        types = jax.tree.map(jax.typeof, model)

        def with_marks(*examples: Array) -> None:
            # Masks come only from the batch, so zeros stand for the state.
            state, frozen = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
            rebuilt = jax.tree.structure(batch).unflatten(examples)
            programs.loss_alone(state, frozen, rebuilt, specs, self._differentiate)

        program = stage(with_marks, *trees.structs(map(jax.typeof, jax.tree.leaves(batch))))
        masked, work = [x for x in found if x.has_mask], sum(x.work for x in found)
        strategy = programs.strategy
        if not self._pays(sum(x.work // x.runs for x in masked) * strategy.shares) or not masked:
            return lambda batch: ()

        def largest_counts(batch: PyTree) -> Array:
            run = Largest().with_state(lambda *examples: program(*examples))
            _, counts = run(dict.fromkeys(masked, jnp.int32(0)), *jax.tree.leaves(batch))
            return jnp.stack([counts[x] for x in masked])

        placement = strategy.placement
        on_every_device = placement and NamedSharding(placement.mesh, PartitionSpec())
        count = jax.jit(largest_counts, out_shardings=on_every_device)

        def sizes(batch: PyTree) -> Sizes:
            with jax.core.eval_context():  # A function that is being traced may close over a batch.
                counts = np.asarray(count(batch)).tolist()
            return sizing.sizes(dict(zip(masked, counts, strict=True)), work)

        if all(x.is_fixed for x in masked):
            fixed = sizes(batch)
            return lambda batch: fixed
        return sizes

    def _pays(self, work: int) -> bool:
        """Whether counting pays for a forward pass with this many FLOPs, on all the devices."""
        placement = self._programs.strategy.placement
        devices = list(placement.mesh.devices.flat) if placement else jax.local_devices()[:1]
        least = _LEAST_WORK_ON_CPU if devices[0].platform == "cpu" else _LEAST_WORK_ON_ACCELERATOR
        return bool(self._unpad) or work >= least * len(devices)


def _element_count(tree: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))
