"""The transpose and the `vmap` of a matmul that is one operation, as others of its kind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh

from jaxform import Fused
from jaxform._fuse.terms.model import DimensionNumbers

from . import fences

Some = Sequence[Array | None]
Operands = Sequence[Array | jax.ShapeDtypeStruct | None]
# Gives a matmul from its dimension numbers and, on an Explicit mesh, the sharding of its result.
Make = Callable[[DimensionNumbers, NamedSharding | None], Fused]


def transposed(
    make: Make, numbers: DimensionNumbers, cotangent: Array, args: Operands
) -> list[Array | None]:
    """The cotangent of the operand that is given as a type."""
    side = int(isinstance(args[1], jax.ShapeDtypeStruct))
    summed, batch = numbers
    ranks = [len(x.shape) for x in args if x is not None]
    free = [[d for d in range(n) if d not in (*summed[i], *batch[i])] for i, n in enumerate(ranks)]
    start = len(batch[0]) + (0 if side else len(free[0]))
    backward = (
        (tuple(range(start, start + len(free[1 - side]))), tuple(free[1 - side])),
        (tuple(range(len(batch[0]))), tuple(batch[1 - side])),
    )
    order = [*batch[side], *free[side], *(summed[side][i] for i in np.argsort(summed[1 - side]))]
    sharding = _cotangent_sharding(cast(jax.ShapeDtypeStruct, args[side]), order)
    (grad,) = make(backward, sharding)(cotangent, cast(Array, args[1 - side]))
    grad = lax.transpose(grad, np.argsort(order).tolist())
    return [None, grad] if side else [grad, None]


def _cotangent_sharding(like: jax.ShapeDtypeStruct, order: Sequence[int]) -> NamedSharding | None:
    sharding, mesh = like.sharding, get_abstract_mesh()
    if not isinstance(sharding, NamedSharding):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * len(order)))
    if not sharding.mesh.explicit_axes:
        return None
    spec = sharding.spec.to_ct_spec()
    return sharding.update(spec=spec.update(partitions=[spec.partitions[d] for d in order]))


def batched(
    make: Make,
    numbers: DimensionNumbers,
    sharding: NamedSharding | None,
    args: Some,
    axes: Sequence[int | None],
) -> list[Array]:
    """The result under `vmap`, with the new axis first. An unmapped operand is not copied."""
    is_mapped = [axis is not None for axis in axes]
    x, y = (
        a if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(cast(Sequence[Array], args), axes, strict=True)
    )
    summed, batch = (
        tuple(tuple(d + is_mapped[i] for d in dims[i]) for i in (0, 1)) for dims in numbers
    )
    place = len(batch[0]) if is_mapped[0] else x.ndim - len(summed[0])
    if all(is_mapped):
        place, batch = 0, tuple((0, *dims) for dims in batch)
    if sharding is not None:
        parts = [*sharding.spec.partitions]
        parts += [None] * (place - len(parts))
        parts.insert(place, jax.typeof(x if is_mapped[0] else y).sharding.spec.partitions[0])
        sharding = sharding.update(spec=sharding.spec.update(partitions=parts))
    (result,) = make((summed, batch), sharding)(x, y)
    return [jnp.moveaxis(result, place, 0)]


class TangentMatmul(Fused):
    """A `dot_general` in bfloat16 that keeps its `fences` when it is transposed or mapped.

    A CPU so always runs it with the summed axes last. Before JAX 0.12, one that sums over its first
    operand's leading axis, as a weight's gradient does, is twenty times slower and less precise.
    """

    numbers: DimensionNumbers
    sharding: NamedSharding | None = None

    def formula(self, *args: Array) -> list[Array]:
        return [self._dot(args[0], args[1], self.numbers)]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        if platform == "cpu":
            return [fences.dot(self._dot, args[0], args[1], self.numbers)]
        return self.formula(*args)

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        (x, y), (dx, dy) = primals, tangents
        terms = [self(a, b)[0] for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
        return self(x, y), [functools.reduce(jnp.add, terms)]

    def transpose(self, cotangents: Some, args: Operands) -> list[Array | None]:
        return transposed(TangentMatmul, self.numbers, cast(Array, cotangents[0]), args)

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return batched(TangentMatmul, self.numbers, self.sharding, args, axes)

    def _dot(self, x: Array, y: Array, numbers: fences.Numbers) -> Array:
        return lax.dot_general(x, y, numbers, None, jnp.bfloat16, out_sharding=self.sharding)  # type: ignore[arg-type]
