"""The sizes of matrix matmuls and convolutions."""

import math
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.lax import DotDimensionNumbers

from jaxform import Op

MATMULS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})


def is_matmul(op: Op) -> bool:
    return op.primitive.name in MATMULS


def size(type_: ShapedArray | Array) -> int:
    """The number of elements, with a guess for each symbolic dimension."""
    return math.prod(d if isinstance(d, int) else 1024 for d in getattr(type_, "shape", ()))


def einsum_labels(
    numbers: DotDimensionNumbers, left_rank: int, right_rank: int
) -> tuple[list[int], list[int], list[int]]:
    """The labels of a `dot_general`'s two operands and its result, as `jnp.einsum` takes them."""
    summed, batch = numbers
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left = [*range(left_rank)]
    right = [shared.get(dim, left_rank + dim) for dim in range(right_rank)]
    free = [label for label in (*left, *right) if label not in shared.values()]
    return left, right, [*batch[0], *free]


def einsum(op: Op) -> tuple[list[int], list[int], list[int]]:
    """The `einsum_labels` of a `dot_general`."""
    left, right = op.in_types
    return einsum_labels(op.params["dimension_numbers"], left.ndim, right.ndim)


def free_lengths(op: Op, side: int) -> list[int]:
    """The lengths of the dimensions that only one operand of a `dot_general` has."""
    labels = einsum(op)
    pairs = zip(labels[side], op.in_types[side].shape, strict=True)
    return [length for label, length in pairs if label not in labels[1 - side]]


def contracted_size(op: Op) -> Any:
    """How many terms are summed for one element of a matmul's result."""
    lhs, rhs = (type_.shape for type_ in op.in_types[:2])
    if op.primitive.name == "conv_general_dilated":
        return math.prod(rhs[axis] for axis in op.params["dimension_numbers"].rhs_spec[1:])
    return math.prod(lhs[axis] for axis in _contracted_axes(op))


def matmul_flops(op: Op) -> Any:
    """The work in a matmul, with a multiply-add counted as 2."""
    shape = op.out_types[0].shape
    if op.primitive.name == "ragged_dot_general":
        (ragged,) = op.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
        if ragged in _contracted_axes(op):  # The groups share out the terms among themselves.
            shape = shape[1:]
    # The zeros that a transposed convolution puts between its inputs take no work.
    spacing = math.prod(op.params.get("lhs_dilation", ()))
    return 2 * math.prod(shape) * contracted_size(op) // spacing


def _contracted_axes(op: Op) -> Any:
    if op.primitive.name == "ragged_dot_general":
        return op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    return op.params["dimension_numbers"][0][0]
