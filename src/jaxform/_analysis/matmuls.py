"""The sizes of matrix matmuls and convolutions."""

import math
from typing import Any

from jax import Array
from jax.core import ShapedArray

from jaxform import Op

MATMULS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})


def is_matmul(op: Op) -> bool:
    return op.primitive.name in MATMULS


def size(type_: ShapedArray | Array) -> int:
    """The number of elements, with a guess for each symbolic dimension."""
    return math.prod(d if isinstance(d, int) else 1024 for d in getattr(type_, "shape", ()))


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
