"""The transpose of a matmul that is one operation, as another operation of its kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Fused
from jaxform._tiling.terms import DimensionNumbers

from . import fences

Operands = Sequence[Array | jax.ShapeDtypeStruct | None]


def transposed(
    make: Callable[[DimensionNumbers], Fused],
    numbers: DimensionNumbers,
    cotangent: Array,
    args: Operands,
) -> list[Array | None]:
    """The cotangent of the operand that is given as a type. `make` gives the matmul to use."""
    side = int(isinstance(args[1], jax.ShapeDtypeStruct))
    summed, batch = numbers
    ranks = [len(x.shape) for x in args if x is not None]
    free = [[d for d in range(n) if d not in (*summed[i], *batch[i])] for i, n in enumerate(ranks)]
    start = len(batch[0]) + (0 if side else len(free[0]))
    backward = (
        (tuple(range(start, start + len(free[1 - side]))), tuple(free[1 - side])),
        (tuple(range(len(batch[0]))), tuple(batch[1 - side])),
    )
    (grad,) = make(backward)(cotangent, cast(Array, args[1 - side]))
    inner = [summed[side][i] for i in np.argsort(summed[1 - side])]
    grad = lax.transpose(grad, np.argsort([*batch[side], *free[side], *inner]).tolist())
    return [None, grad] if side else [grad, None]


class TangentMatmul(Fused):
    """A `dot_general` in bfloat16, whose transposes a CPU also runs with the summed axes last.

    Before JAX 0.12, one that sums over its first operand's leading axis, as a weight's gradient
    does, is twenty times slower on a CPU that has bfloat16 instructions.
    """

    numbers: DimensionNumbers

    def formula(self, *args: Array) -> list[Array]:
        return [_dot(args[0], args[1], self.numbers)]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        x, y = args
        return [fences.dot(_dot, x, y, self.numbers)] if platform == "cpu" else self.formula(x, y)

    def transpose(self, cotangents: Sequence[Array | None], args: Operands) -> list[Array | None]:
        return transposed(TangentMatmul, self.numbers, cast(Array, cotangents[0]), args)


def _dot(x: Array, y: Array, numbers: fences.Numbers) -> Array:
    return lax.dot_general(x, y, numbers, preferred_element_type=jnp.bfloat16)  # type: ignore[arg-type]
