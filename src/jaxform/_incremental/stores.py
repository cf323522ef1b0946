"""What the cache holds for each operation that mixes the positions, and how a call updates it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._analysis import dataflow
from jaxform._common.meshes import sharded_as
from jaxform._common.trees import widened
from jaxform.axes import Location
from jaxform.graph import Node, Value

from .pieces import DecoderCall, Span

# How each cumulative operation joins two parts, and the element that changes nothing.
_CUMULATIVE = {
    "cumlogsumexp": (jnp.logaddexp, -np.inf),
    "cummax": (lax.max, -np.inf),
    "cummin": (lax.min, np.inf),
    "cumprod": (lax.mul, 1.0),
    "cumsum": (lax.add, 0.0),
}


@dataclasses.dataclass(eq=False)
class CacheArray:
    """One array of the cache, for a value. This kind starts as that value, which has no time.

    Attributes:
        index: Its place in `DecoderCall.arrays`.
    """

    starts_as_value: ClassVar[bool] = True

    index: int
    value: Value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.type.shape

    def first(self, read: Callable[[Value], Array]) -> Array:
        """Its array in an empty cache. Only a store that `starts_as_value` may read one."""
        return _cast(jnp.asarray(read(self.value)), self.value.type.dtype)

    def get(self, call: DecoderCall) -> Array:
        return _cast(call.arrays[self.index], self.value.type.dtype)

    def set(self, call: DecoderCall, array: Array) -> None:
        call.arrays[self.index] = _cast(array, call.arrays[self.index].dtype)


@dataclasses.dataclass(eq=False)
class Fixed(CacheArray):
    """A costly value that never changes, such as an encoder's keys.

    Attributes:
        order: That of its dimensions in the cache.
    """

    order: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.type.shape[dim] for dim in self.order)

    def first(self, read: Callable[[Value], Array]) -> Array:
        return lax.transpose(super().first(read), self.order)

    def read(self, call: DecoderCall) -> list[Array]:
        return [lax.transpose(self.get(call), np.argsort(self.order).tolist())]


@dataclasses.dataclass(eq=False)
class _Positions(CacheArray):
    """`size` positions of a value.

    They are held along the last dimension but one. Attention's matmuls then read the array as a
    stack of matrices, so XLA need not transpose it at every step.
    """

    starts_as_value = False

    at: Location
    size: int

    @property
    def axis(self) -> int:
        return -1 if self.at.dim == -1 and self.at.inner == 1 else -2

    @property
    def shape(self) -> tuple[int, ...]:
        others = [*self._before, *self._after]
        others.insert(len(others) + 1 + self.axis, self.size)
        return tuple(others)

    @property
    def _before(self) -> list[int]:
        return [*self.value.type.shape[: self.at.dim], *[self.at.outer] * (self.at.outer > 1)]

    @property
    def _after(self) -> list[int]:
        return [*[self.at.inner] * (self.at.inner > 1), *self.value.type.shape[self.at.dim :][1:]]

    def first(self, read: Callable[[Value], Array]) -> Array:
        type_ = self.value.type
        zeros = jnp.zeros(self.at.resize(type_.shape, self.size), type_.dtype)
        return self.as_held(sharded_as(zeros, type_))

    def as_held(self, piece: Array) -> Array:
        return jnp.moveaxis(
            piece.reshape(*self._before, -1, *self._after), len(self._before), self.axis
        )

    def as_piece(self, held: Array) -> Array:
        shape = self.at.resize(self.value.type.shape, held.shape[self.axis])
        piece = jnp.moveaxis(held, self.axis, len(self._before)).reshape(shape)
        return _cast(piece, self.value.type.dtype)


class KeysAndValues(_Positions):
    """All the positions, or for a window, the latest in a ring."""

    def write(self, call: DecoderCall, piece: Array) -> list[Array]:
        """It gives what `DecoderCall.slots` describes."""
        old = call.arrays[self.index]
        new, axis = _cast(self.as_held(piece), old.dtype), old.ndim + self.axis
        if self.size == call.length or call.count == 1:
            slot = call.position % self.size if self.size < call.length else call.position
            updated = lax.dynamic_update_slice_in_dim(old, new, slot, axis)
            call.arrays[self.index] = updated
            return [new if call.is_first else updated]
        both = lax.concatenate([old, new], axis)
        # Each slot takes the last of the new positions that falls on it, if any does.
        slots, last = lax.iota(jnp.int32, self.size), call.position + call.count - 1
        among_new = call.count - 1 - (last - slots) % self.size
        sources = jnp.where(among_new >= 0, self.size + among_new, slots)
        call.arrays[self.index] = jnp.take(both, sources, axis, mode="clip")
        return [new if call.is_first else both]

    def read(self, call: DecoderCall, held: Array) -> list[Array]:
        if call.prefix:
            held = lax.slice_in_dim(held, 0, call.prefix, axis=self.axis)
        return [self.as_piece(held)]


class History(_Positions):
    """The last few positions, for a shift or a convolution."""

    def write(self, call: DecoderCall, piece: Array) -> list[Array]:
        """It gives those, followed by the new ones."""
        both = jnp.concatenate([self.get(call), self.as_held(piece)], self.axis)
        self.set(call, lax.slice_in_dim(both, call.count, None, axis=self.axis))
        return [both]

    def read(self, span: Span, call: DecoderCall, both: Array) -> list[Array]:
        """The span's offset is from the newest positions."""
        end = self.size + span.offset
        held = lax.slice_in_dim(both, end - span.extra, end + call.count, axis=self.axis)
        return [self.as_piece(held)]


@dataclasses.dataclass(eq=False)
class Total(CacheArray):
    """The last result of a cumulative operation."""

    starts_as_value = False

    node: Node

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.value.type.shape
        return Location.along(whole, self.node.op.params["axis"]).resize(whole, 1)

    def first(self, read: Callable[[Value], Array]) -> Array:
        # An infinity becomes an integer's extreme.
        _, identity = _CUMULATIVE[self.node.op.primitive.name]
        first = jnp.full(self.shape, identity).astype(self.value.type.dtype)
        return sharded_as(widened(first), self.value.type)

    def run(self, call: DecoderCall, piece: Array) -> list[Array]:
        op = self.node.op
        # In half precision, a sum that grows by one position at a time would soon stop growing.
        (own,) = op.bind(widened(piece)) if call.count > 1 else [widened(piece)]
        result = _CUMULATIVE[op.primitive.name][0](_cast(call.arrays[self.index], own.dtype), own)
        self.set(call, lax.index_in_dim(result, call.count - 1, op.params["axis"]))
        return [_cast(result, piece.dtype)]


def run_scan(
    node: Node, stores: Sequence[CacheArray], call: DecoderCall, *others: Array
) -> list[Array]:
    """The stacked results of a scan along the sequence, given its operands but for the carries."""
    carries, operands = dataflow.carries(node.op.bodies[0]), list(others)
    for carry, store in zip(carries, stores, strict=True):
        operands.insert(carry.operand, store.get(call))
    results = dict(enumerate(node.op.bind(*operands, length=call.count)))
    for carry, store in zip(carries, stores, strict=True):
        store.set(call, results.pop(carry.result))
    return [*results.values()]


def _cast(x: Array, dtype: np.dtype) -> Array:
    """The user may hold the cache in half precision."""
    return x if x.dtype == dtype and not jax.typeof(x).weak_type else x.astype(dtype)
