"""The operations that move positions along an axis, or that read a window of them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from jaxform._analysis.primitives import WINDOWS
from jaxform.axes import Location
from jaxform.graph import Node


class Stretch(NamedTuple):
    """An operand whose first position is the result's position `start`, which may be negative."""

    operand: int
    location: Location
    start: int


class Window(NamedTuple):
    """How a convolution or a pool reads its first operand along one dimension.

    Attributes:
        dim: That dimension of the operand.
        result: That of the result.
        number: Its place in the parameters, such as `padding`.
        span: The distance from the first position of a window to its last.
        is_strided: Whether the result has more or fewer positions for each of the operand's.
    """

    dim: int
    result: int
    number: int
    span: int
    is_strided: bool


def is_whole(location: Location) -> bool:
    """Whether an axis has a dimension to itself."""
    return location.outer == location.inner == 1


def stretches(node: Node, location: Location) -> list[Stretch] | None:
    """For a slice or a concatenation along an axis, where its operands lie in its result."""
    op, dim = node.op, location.dim
    if op.primitive.name not in ("concatenate", "slice") or not is_whole(location):
        return None
    locations = [Location.along(value.type.shape, dim) for value in node.inputs]
    if op.primitive.name == "slice":
        is_cut = locations[0].length != op.out_types[0].shape[dim]
        is_strided = op.params["strides"] is not None and op.params["strides"][dim] != 1
        start = -op.params["start_indices"][dim]
        return [Stretch(0, locations[0], start)] if is_cut and not is_strided else None
    if op.params["dimension"] != op.out_types[0].ndim + dim:
        return None
    starts = itertools.accumulate((each.length for each in locations), initial=0)
    return [*map(Stretch, itertools.count(), locations, starts)]


def windows(node: Node) -> list[Window]:
    """One for each dimension that an operation has windows along."""
    op, params = node.op, node.op.params
    if op.primitive.name == "conv_general_dilated":
        of_image, of_kernel, of_result = (spec[2:] for spec in params["dimension_numbers"])
        widths = [op.in_types[1].shape[dim] for dim in of_kernel]
        spacings, dilations = params["lhs_dilation"], params["rhs_dilation"]
    elif op.primitive.name in WINDOWS:
        of_image = of_result = range(op.in_types[0].ndim)
        widths = params["window_dimensions"]
        spacings, dilations = params["base_dilation"], params["window_dilation"]
    else:
        return []
    rank, strides = op.in_types[0].ndim, params["window_strides"]
    return [
        Window(
            of_image[i] - rank,
            of_result[i] - rank,
            i,
            (width - 1) * dilations[i],
            strides[i] != 1 or spacings[i] != 1,
        )
        for i, width in enumerate(widths)
    ]


def window(node: Node, location: Location) -> Window | None:
    """The window along an axis of the first operand, if it moves one position at a time."""
    found = (x for x in windows(node) if x.dim == location.dim and not x.is_strided)
    return next(found, None) if is_whole(location) else None
