"""A matmul that rounds its operands and gives float32, as do its derivatives of every order.

Inside a tile no result is stored, so none is rounded. That keeps the cancellation in a softmax's
backward pass exact, and lets the weights' gradient add up in float32 over the blocks.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Fused
from jaxform._common.mapping import all_mapped
from jaxform._fuse.terms.model import DimensionNumbers

from . import fences
from .transposing import TangentMatmul, batched, transposed

Some = Sequence[Array | None]
_dot = functools.partial(lax.dot_general, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class HalfMultiply:
    """How one matmul of a region runs.

    Attributes:
        is_large: Whether it gives scores or logits, whose cotangent two matmuls read.
        stored_as: The dtype in which an accelerator writes its result to memory, behind a barrier.
            XLA then gives all the reductions that read it one kernel. None leaves it to XLA.
        is_split: Whether its first operand is given as two halves that add up to it. Attention's
            weights need that once they have been scaled, for the largest is then no longer 1.
        has_half_gradients: Whether they leave their matmuls in half, as devices then exchange them.
    """

    dtype: np.dtype
    is_large: bool = False
    stored_as: np.dtype | None = None
    is_split: bool = False
    has_half_gradients: bool = False

    @property
    def itemsize(self) -> int:
        dtype = np.dtype(np.float32) if self.stored_as is None else self.stored_as
        return dtype.itemsize

    def unblocked(self) -> HalfMultiply:
        return dataclasses.replace(self, has_half_gradients=self.is_large)

    def __call__(self, x: Array, y: Array, numbers: DimensionNumbers, /) -> Array:
        (result,) = HalfMatmul(self, numbers)(x.astype(jnp.float32), y.astype(jnp.float32))
        return result


class HalfMatmul(Fused):
    """A `dot_general` of float32 arrays."""

    how: HalfMultiply
    numbers: DimensionNumbers

    def formula(self, *args: Array) -> list[Array]:
        is_fenced = self.how.dtype == jnp.bfloat16 and fences.are_needed(self.numbers)
        dot = functools.partial(fences.dot, _dot) if is_fenced else _dot
        return [self._with(dot, *args)]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        if platform == "cpu":
            return [self._with(_fenced, *args)]
        result = self._with(_dot, *args)
        if self.how.stored_as is not None:
            result = lax.optimization_barrier(result.astype(self.how.stored_as)).astype(jnp.float32)
        return [result]

    def _with(self, dot: Callable[..., Array], x: Array, y: Array) -> Array:
        dtype = self.how.dtype
        parts = [x]
        if self.how.is_split:
            info = jnp.finfo(dtype)
            high = lax.reduce_precision(x, info.nexp, info.nmant)  # XLA may skip a pair of casts.
            parts = [high, x - high]
        matmuls = (dot(part.astype(dtype), y.astype(dtype), self.numbers) for part in parts)
        return functools.reduce(jnp.add, matmuls)

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        (x, y), (dx, dy) = primals, tangents
        terms = [
            self._linear(a, b) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None
        ]
        tangent = functools.reduce(jnp.add, terms)
        results = self(x, y)
        if self.how.is_large:
            return results, WrittenInHalf(self.how.dtype)(tangent)
        return results, [tangent]

    def _linear(self, x: Array, y: Array) -> Array:
        dtype = self.how.dtype
        if self.how.has_half_gradients and dtype == jnp.bfloat16:
            (half,) = TangentMatmul(self.numbers)(x.astype(dtype), y.astype(dtype))
            return half.astype(x.dtype)
        (result,) = HalfMatmul(HalfMultiply(dtype), self.numbers)(x, y)
        return result

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        plain = lambda numbers, _: HalfMatmul(HalfMultiply(self.how.dtype), numbers)
        return transposed(plain, self.numbers, cast(Array, cotangents[0]), args)

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        alike = lambda numbers, _: HalfMatmul(self.how, numbers)
        return batched(alike, self.numbers, None, args, axes)


def _fenced(x: Array, y: Array, numbers: DimensionNumbers) -> Array:
    """XLA must not fold a transpose into it: see `fences`."""
    return lax.optimization_barrier(_dot(*lax.optimization_barrier((x, y)), numbers))


class WrittenInHalf(Fused):
    """The identity on a tangent. An accelerator writes it, and so its cotangent, once and in half.

    Otherwise XLA would compute the cotangent for each matmul that reads it, or write it in float32.
    """

    dtype: np.dtype

    def formula(self, *args: Array) -> Sequence[Array]:
        return args

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if platform == "cpu":
            return args
        return [lax.optimization_barrier(args[0].astype(self.dtype)).astype(jnp.float32)]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        return self(*cotangents)

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return self(*all_mapped(args, axes))
