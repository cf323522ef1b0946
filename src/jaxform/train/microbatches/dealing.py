"""Dealing the examples of a batch into microbatches."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._common.meshes import replicated, sharded_as
from jaxform.axes import Location, Selection


@dataclasses.dataclass(frozen=True)
class Deal:
    """`count` microbatches of equal size. If they are ragged, the last example fills them.

    Attributes:
        spread: How many devices share each microbatch. It takes some of every device's examples,
            so none has to move. With 8 examples on 2 devices, the first of 2 is [0, 1, 4, 5].
    """

    count: int
    spread: int = 1

    @property
    def shares(self) -> int:
        """How many parts the batch is dealt into: one for each device in each microbatch."""
        return self.count * self.spread

    def size(self, length: int) -> int:
        """How many examples a microbatch has, out of `length`."""
        return -(-length // self.shares) * self.spread

    def split(self, x: Array, location: Location) -> Array:
        """The pieces of an array for all the microbatches, stacked."""
        dim, (_, outer, length, inner) = x.ndim + location.dim, location
        before, after = (*x.shape[:dim], outer), (inner, *x.shape[dim + 1 :])
        examples = replicated(x).reshape(*before, length, *after)
        size = self.size(length)
        if size * self.count > length:
            filled = np.minimum(np.arange(size * self.count), length - 1)
            examples = examples[*[slice(None)] * len(before), filled]
        dealt = examples.reshape(*before, self.spread, self.count, size // self.spread, *after)
        stacked = jnp.moveaxis(dealt, len(before) + 1, 0)
        pieces = stacked.reshape(self.count, *location.resize(x.shape, size))
        return sharded_as(pieces, jax.typeof(x))

    def join(self, pieces: Array, location: Location) -> Array:
        """The inverse of `split`."""
        shape, (_, outer, length, inner) = pieces.shape[1:], location
        dim, size = len(shape) + location.dim, self.size(length)
        before, after = (*shape[:dim], outer), (inner, *shape[dim + 1 :])
        stacked = replicated(pieces).reshape(
            self.count, *before, self.spread, size // self.spread, *after
        )
        dealt = jnp.moveaxis(stacked, 0, len(before) + 1)
        examples = dealt.reshape(*before, self.count * size, *after)
        real = lax.slice_in_dim(examples, 0, length, axis=len(before))
        return real.reshape(location.resize(shape, length))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Microbatch(Selection):
    """The examples of one microbatch."""

    deal: Deal = dataclasses.field(metadata={"static": True})
    number: Array | np.int32

    def count(self, length: int) -> int:
        return self.deal.size(length)

    def positions(self, length: int) -> Array:
        return jnp.minimum(self._places(length), length - 1)

    def is_real(self, length: int) -> Array | None:
        return self._places(length) < length if length % self.deal.shares else None

    def take(self, x: Array, axis: int | Location = 0) -> Array:
        """Unlike a gather, this leaves each example on its device."""
        location = axis if isinstance(axis, Location) else Location.along(x.shape, axis)
        return lax.dynamic_index_in_dim(self.deal.split(x, location), self.number, keepdims=False)

    def _places(self, length: int) -> Array:
        """Its positions in the batch once that has been filled."""
        per_device = self.count(length) // self.deal.spread
        device, within = jnp.divmod(lax.iota(jnp.int32, self.count(length)), per_device)
        return (device * self.deal.count + self.number) * per_device + within
