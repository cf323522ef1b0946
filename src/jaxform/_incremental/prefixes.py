"""Reading only the part of a cache that has been filled.

Shapes are static, so an attention is compiled for a few lengths, and each call takes the shortest
that holds all its keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .attention import KeyReductions
from .pieces import DecoderCall, Task, TimePiece

# A branch pays if the keys and values have this many elements. An accelerator has to wait for the
# host to choose one, in which time it could have read tens of megabytes.
_LEAST_ON_CPU, _LEAST_ON_ACCELERATOR = 2**18, 2**28
# With more queries than this, `fuse` skips the empty blocks.
_MOST_QUERIES = 63
_FEWEST_KEYS = 64
# XLA on a CPU copies a slice before it multiplies it, so half of a cache takes longer than it all.
_DIVISORS = 64, 32, 16, 8, 4, 1


class Ladder(NamedTuple):
    """The lengths that an attention is compiled for, the shortest first."""

    sizes: Sequence[int]
    suits_accelerators: bool

    @classmethod
    def of(
        cls, tasks: Sequence[Task], attention: KeyReductions, call: DecoderCall
    ) -> Ladder | None:
        """None if the attention is best run on its whole cache."""
        if call.is_first or call.count > _MOST_QUERIES or attention.window < call.length:
            return None
        cached = {x.value for task in tasks for x in task.inputs if x.store is not None}
        elements = sum(value.type.size for value in cached)
        shares = (call.length // divisor for divisor in _DIVISORS)
        sizes = [size for size in shares if size >= max(_FEWEST_KEYS, call.count)]
        if elements < _LEAST_ON_CPU or len(sizes) < 2:
            return None
        return cls(sizes, elements >= _LEAST_ON_ACCELERATOR)

    def switch(
        self,
        call: DecoderCall,
        branches: Sequence[Callable[..., list[Array]]],
        operands: Sequence[Array],
    ) -> list[Array]:
        needed = _greatest(jnp.asarray(call.position + call.count))
        index = (needed > np.int32(self.sizes[:-1])).sum(dtype=jnp.int32)
        if not isinstance(index, jax.core.Tracer):  # JAX would compile the branches on every call.
            return branches[index](*operands)
        if not self.suits_accelerators:  # XLA removes a branch whose index is a constant.
            last = np.int32(len(branches) - 1)
            index = lax.platform_dependent(index, cpu=lambda x: x, default=lambda _: last)
        return lax.switch(index, branches, *operands)


def members(tasks: Sequence[Task], attention: KeyReductions) -> list[Task]:
    """The tasks of an attention, with those that lie between them. None if one has other work."""
    own = [i for i, task in enumerate(tasks) if task.attention is attention]
    found, made = [], set[TimePiece]()
    for task in tasks[own[0] : own[-1] + 1]:
        if task.attention is attention or not made.isdisjoint(task.inputs):
            if task.uses_cache or task.attention not in (None, attention):
                return []
            found.append(task)
            made.update(task.outputs)
    return found


@jax.custom_batching.custom_vmap
def _greatest(x: Array) -> Array:
    """The identity. Under `vmap` all the examples take one branch, where JAX would run them all."""
    return x


@_greatest.def_vmap
def _(size: int, is_mapped: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return _greatest(x.max(0) if is_mapped[0] else x), False
