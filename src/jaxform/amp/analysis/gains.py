"""What rounding a matmul would gain, judged by its shape.

Half precision is faster because tensor cores multiply whole tiles, and use each number that they
load many times. A matmul that cannot fill a tile spends its time reading its operands, which it
must do in float32 anyway to round them. Such matmuls are also where rounding hurts most: no long
sum averages their errors, and their operands are often coordinates or fields, of which only
differences matter.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxform import Op
from jaxform._analysis.matmuls import contracted_size, size

from ..policy import Reason

# The shortest side of a tensor core's tile. Fewer elements than this are "few".
TILE = 8
# A matrix-vector product gains only by reading its matrix in half, which matters for a decoder's
# weights. With a side shorter than this, the matrix holds a filter's taps or a system's dynamics.
_SHORT_VECTOR = 64
# The side of the block that a GPU's matmul kernel works on. If one of a matmul's three matrices
# fits in a block, it has too little arithmetic for each byte to keep the tensor cores busy.
_BLOCK = 128


class Sides(NamedTuple):
    """The sizes of one product in a batch or in a group of channels.

    Attributes:
        free: How many rows the first operand brings, and how many columns the second does.
        terms: How many products are summed for one element of the result.
    """

    free: tuple[int, int]
    terms: int

    @property
    def ascending(self) -> list[int]:
        return sorted([*self.free, self.terms])


def sides(op: Op) -> Sides:
    lhs, rhs = op.in_types[:2]
    result = op.out_types[0]
    terms = _count(contracted_size(op))
    if op.primitive.name == "conv_general_dilated":
        channels = _count(rhs.shape[op.params["dimension_numbers"].rhs_spec[0]])
        positions = size(result) // max(channels, 1)
        return Sides((positions, channels // _groups(op)), terms)
    if op.primitive.name == "ragged_dot_general":
        return Sides((size(lhs) // max(terms, 1), _count(result.shape[-1])), terms)
    summed, batch = op.params["dimension_numbers"]
    rows = _count_without(lhs.shape, (*summed[0], *batch[0]))
    columns = _count_without(rhs.shape, (*summed[1], *batch[1]))
    return Sides((rows, columns), terms)


def why_none(op: Op, *, follows_a_layer: bool) -> Reason | None:
    """Why a matmul gains next to nothing, or None if it is shaped like a layer.

    If it `follows_a_layer`, an operand may be held in half already, as a decoder's cache is.
    """
    shape = sides(op)
    if _is_filter(op, shape):
        return Reason.FILTER
    if shape.terms < TILE:
        return Reason.FEW_TERMS
    # A derivative's matmuls have the same three sides in another order, so the order is ignored.
    shortest, middle, _ = shape.ascending
    has_short_vector = shortest == 1 and middle < _SHORT_VECTOR and not follows_a_layer
    return Reason.THIN if middle < TILE or has_short_vector else None


def is_cheap(op: Op) -> bool:
    """Whether a matmul gains so little that another operation's need for float32 outweighs it."""
    _, middle, _ = sides(op).ascending
    return middle <= _BLOCK or why_none(op, follows_a_layer=False) is not None


def _is_filter(op: Op, shape: Sides) -> bool:
    """Whether it is a convolution of one channel at a time, or of a field of a few components."""
    if op.primitive.name != "conv_general_dilated":
        return False
    inputs = _count(op.in_types[1].shape[op.params["dimension_numbers"].rhs_spec[1]])
    _, outputs = shape.free
    # cuDNN packs small groups, such as ResNeXt's, into tiles.
    has_few_inputs = inputs == 1 or inputs * _groups(op) < TILE
    return has_few_inputs and outputs < TILE


def _groups(op: Op) -> int:
    return _count(op.params["feature_group_count"], op.params["batch_group_count"])


def _count_without(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return _count(*(n for axis, n in enumerate(shape) if axis not in axes))


def _count(*lengths: object) -> int:
    """The product of some lengths. A symbolic one is taken to be long."""
    return math.prod(n if isinstance(n, int) else _BLOCK**2 for n in lengths)
