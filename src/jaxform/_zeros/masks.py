"""`Mask`: a Boolean for each element of an array, held only along the dimensions that vary."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

Old = TypeVar("Old", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """Most operations only rename a mask's dimensions, and so add nothing to the program.

    Attributes:
        dims: A name for each dimension of `array`: the value's, or an operation's label.
        arguments: The indices of the function's arguments that it is computed from.
        is_spread: Whether some rows are in it because other rows read them, as in attention.
        covers: Arrays that it is known to be the union of, so that a union need not be repeated.
    """

    array: Array
    dims: tuple[Hashable, ...]
    arguments: frozenset[int] = frozenset()
    is_spread: bool = False
    covers: tuple[Array, ...] = ()

    @classmethod
    def of(cls, compact: Array, arguments: frozenset[int] = frozenset()) -> Mask:
        """From a Boolean array that has a length of 1 wherever it does not vary."""
        dims = tuple(dim for dim, length in enumerate(compact.shape) if length != 1)
        return cls(compact.reshape([compact.shape[dim] for dim in dims]), dims, arguments)

    def along(self, dims: Sequence[Hashable]) -> Array:
        """Its array with these dimensions, of which those that it lacks have a length of 1."""
        present = [dim for dim in dims if dim in self.dims]
        array = lax.transpose(self.array, [*map(self.dims.index, present)])
        return lax.expand_dims(array, [i for i, dim in enumerate(dims) if dim not in self.dims])

    def within(self, dims: Collection[Hashable]) -> Mask:
        """True wherever it is true anywhere along its other dimensions."""
        others = [i for i, dim in enumerate(self.dims) if dim not in dims]
        if not others:
            return self
        kept = tuple(dim for dim in self.dims if dim in dims)
        return Mask(self.array.any(others), kept, self.arguments, self.is_spread)

    def renamed(self, names: Mapping[Old, Hashable]) -> Mask:
        """With new names for its dimensions. It no longer varies along those that get none."""
        new_names: dict[Hashable, Hashable] = dict(names.items())
        mask = self.within(new_names)
        return dataclasses.replace(mask, dims=tuple(new_names[dim] for dim in mask.dims))

    def spread(self) -> Mask:
        return dataclasses.replace(self, is_spread=True)

    def contains(self, other: Mask) -> bool:
        """Whether it is known, without computing anything, to be true wherever the other is."""
        return self.dims == other.dims and any(x is other.array for x in (self.array, *self.covers))

    def __and__(self, other: Mask) -> Mask:
        return self._combined(jnp.logical_and, other)

    def __or__(self, other: Mask) -> Mask:
        if self.contains(other):
            return self
        if other.contains(self):
            return other
        union = self._combined(jnp.logical_or, other)
        parts = (x for x in (self, other) if x.dims == union.dims)
        return dataclasses.replace(
            union, covers=tuple(y for x in parts for y in (x.array, *x.covers))
        )

    def _combined(self, fn: Callable[[Array, Array], Array], other: Mask) -> Mask:
        dims = tuple(dict.fromkeys(self.dims + other.dims))
        array = fn(self.along(dims), other.along(dims))
        return Mask(
            array, dims, self.arguments | other.arguments, self.is_spread or other.is_spread
        )


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """The intersection, where None stands for a mask that is true everywhere."""
    return first & second if first and second else first or second


def either(first: Mask | None, second: Mask | None) -> Mask | None:
    return first | second if first and second else None
