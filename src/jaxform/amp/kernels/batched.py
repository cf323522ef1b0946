"""A batched matmul from bfloat16 to float32 that XLA can run on a CPU.

Before JAX 0.12, XLA chooses a CPU kernel for such a matmul, then may fold a transpose into it that
the kernel does not take, and fails when the program runs. So the transposes are done here, and on a
CPU they are fenced off from the matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax import Array, lax

from jaxform import Fused

Numbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


class Fence(Fused):
    """The identity."""

    def formula(self, *args: Array) -> Sequence[Array]:
        return args

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        return lax.optimization_barrier(args) if platform == "cpu" else args


def dot(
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
