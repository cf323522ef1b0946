"""The transpose and the `vmap` of a matmul that is one fused operation.

Each is another matmul of the same kind, with other dimension numbers.
"""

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
    """The cotangent of the operand that is given as a type.

    It is a matmul of `cotangent` with the other operand, which sums over that one's free axes.
    """
    side = 1 if isinstance(args[1], jax.ShapeDtypeStruct) else 0
    other = 1 - side
    summed, batch = numbers
    ranks = [len(x.shape) for x in args if x is not None]
    free = [[d for d in range(ranks[i]) if d not in (*summed[i], *batch[i])] for i in (0, 1)]

    # The cotangent has the batch axes, then the left operand's free axes, then the right one's.
    leading = tuple(range(len(batch[0])))
    start = len(leading) if other == 0 else len(leading) + len(free[0])
    others_in_cotangent = tuple(range(start, start + len(free[other])))
    backward = (others_in_cotangent, tuple(free[other])), (leading, tuple(batch[other]))

    # The new matmul gives the summed axes last, in the order that the other operand has them.
    summed_in_result = [summed[side][i] for i in np.argsort(summed[other])]
    order = [*batch[side], *free[side], *summed_in_result]
    sharding = _cotangent_sharding(cast(jax.ShapeDtypeStruct, args[side]), order)
    (grad,) = make(backward, sharding)(cotangent, cast(Array, args[other]))
    grad = lax.transpose(grad, np.argsort(order).tolist())
    return [grad, None] if side == 0 else [None, grad]


def _cotangent_sharding(like: jax.ShapeDtypeStruct, order: Sequence[int]) -> NamedSharding | None:
    """That of an operand's cotangent with its axes in this order, on an Explicit mesh."""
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
    x_is_mapped, y_is_mapped = (axis is not None for axis in axes)
    x, y = (
        a if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(cast(Sequence[Array], args), axes, strict=True)
    )
    (x_summed, y_summed), (x_batch, y_batch) = numbers
    if x_is_mapped:
        x_summed, x_batch = _shifted(x_summed), _shifted(x_batch)
    if y_is_mapped:
        y_summed, y_batch = _shifted(y_summed), _shifted(y_batch)

    # `place` is where the result has the new axis.
    if x_is_mapped and y_is_mapped:  # It is the first batch axis.
        x_batch, y_batch = (0, *x_batch), (0, *y_batch)
        place = 0
    elif x_is_mapped:  # It is the first free axis of `x`.
        place = len(x_batch)
    else:  # It is the first free axis of `y`.
        place = x.ndim - len(x_summed)

    if sharding is not None:
        mapped_type = jax.typeof(x if x_is_mapped else y)
        partitions = list(sharding.spec.partitions)
        partitions += [None] * (place - len(partitions))
        partitions.insert(place, mapped_type.sharding.spec.partitions[0])
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    summed, batch = (tuple(x_summed), tuple(y_summed)), (tuple(x_batch), tuple(y_batch))
    (result,) = make((summed, batch), sharding)(x, y)
    return [jnp.moveaxis(result, place, 0)]


def _shifted(dims: Sequence[int]) -> tuple[int, ...]:
    """Where some dimensions are after a new first one has been added."""
    return tuple(d + 1 for d in dims)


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
