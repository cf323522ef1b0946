"""Matmuls from bfloat16 to float32 that XLA can run on a CPU.

Before JAX 0.12, XLA chooses a CPU kernel for such a matmul, then may fold a transpose into it that
the kernel does not take, and fails when the program runs. So on a CPU, transposes are fenced off
from the matmul: that of its result, and if it is batched, those of its operands too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from jaxform import Fused

Numbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


class Fence(Fused):
    """The identity."""

    def formula(self, *args: Array) -> Sequence[Array]:
        return args

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        return lax.optimization_barrier(args) if platform == "cpu" else args


def result(product: Array) -> Array:
    """The result of a matmul with no batch."""
    return Fence()(product)[0] if jax.__version_info__ < (0, 12) else product


def batched(
    product: Callable[[Array, Array, Numbers], Array], x: Array, y: Array, numbers: Numbers
) -> Array:
    """`product(x, y, numbers)`, which is a `dot_general`, with each operand's summed axes last."""
    (summed, batch), operands = numbers, []
    for side, array in enumerate((x, y)):
        free = [d for d in range(array.ndim) if d not in (*summed[side], *batch[side])]
        operands.append(array.transpose(*batch[side], *free, *summed[side]))
    leading = tuple(range(len(batch[0])))
    last = [tuple(range(array.ndim - len(summed[0]), array.ndim)) for array in operands]
    x, y = Fence()(*operands)
    return Fence()(product(x, y, ((last[0], last[1]), (leading, leading))))[0]
