"""Optimisation barriers ("fences") around a bfloat16 matmul, so that a CPU runs it correctly.

Before JAX 0.12, XLA chooses a CPU kernel for a bfloat16 matmul, then may fold a transpose into it
that the kernel does not take. With a float32 result the program then fails. With a bfloat16 result,
JAX 0.11 falls back to a kernel that sums in bfloat16, and the error is ten times as large. So the
transposes are done here, and on a CPU barriers separate them from the matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax import Array, lax

from jaxform import Fused
from jaxform._common.mapping import all_mapped
from jaxform._compat.kernels import CPU_TRANSPOSES_BFLOAT16

Numbers = tuple[Sequence[Sequence[int]], Sequence[Sequence[int]]]


class Fence(Fused):
    """The identity."""

    def formula(self, *args: Array) -> Sequence[Array]:
        return args

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        return lax.optimization_barrier(args) if platform == "cpu" else args

    def batch(self, args: Sequence[Array | None], axes: Sequence[int | None]) -> Sequence[Array]:
        """Moving the mapped axis is a transpose too, and the matmul may be on either side."""
        before_move = self(*args)
        return self(*all_mapped(before_move, axes))


def are_needed(numbers: Numbers) -> bool:
    _, (batch, _) = numbers
    return bool(batch) or not CPU_TRANSPOSES_BFLOAT16


def dot(
    matmul: Callable[[Array, Array, Numbers], Array], x: Array, y: Array, numbers: Numbers
) -> Array:
    """`matmul(x, y, numbers)`, which is a `dot_general`, with the summed axes of `x` last."""
    (x_summed, y_summed), (x_batch, y_batch) = numbers
    x, x_summed = _summed_last(x, x_summed, x_batch)
    if x_batch:
        y, y_summed = _summed_last(y, y_summed, y_batch)
        x, y = Fence()(x, y)
    else:  # With one fence for both, a `vmap` over examples would copy the weight for each.
        (x,) = Fence()(x)
        (y,) = Fence()(y)
    leading = tuple(range(len(x_batch)))
    result = matmul(x, y, ((x_summed, y_summed), (leading, leading)))
    return Fence()(result)[0]


def _summed_last(
    x: Array, summed: Sequence[int], batch: Sequence[int]
) -> tuple[Array, Sequence[int]]:
    """`x` with its batch axes first and its summed axes last, and where the summed ones are."""
    free = [d for d in range(x.ndim) if d not in (*summed, *batch)]
    return x.transpose(*batch, *free, *summed), tuple(range(x.ndim - len(summed), x.ndim))
