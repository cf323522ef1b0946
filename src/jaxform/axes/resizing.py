"""Running a primitive on pieces of its operands, with the parameters that suit their shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxform import Op
from jaxform._analysis.primitives import HINTS

from .signatures import Shape

# Components of the indices of a gather or a scatter, each with the dimension that it counts along.
Counted = tuple[tuple[int, int], ...]
# As in `Op.params`, the type of each value depends on the primitive.
Params = Mapping[str, Any]

_SHARDINGS = "sharding", "out_sharding"


class Equation(NamedTuple):
    """A primitive with its parameters. Unlike an `Op`, it belongs to no program."""

    primitive: Primitive
    items: tuple[tuple[str, Hashable], ...] = ()

    @classmethod
    def of(cls, op: Op, *, without: Sequence[str] = ()) -> Equation:
        """Shardings describe the whole arrays, so they are dropped and left to the compiler."""
        params = {name: value for name, value in op.params.items() if name not in without}
        params.update({name: None for name in _SHARDINGS if name in params})
        return cls(op.primitive, tuple(params.items()))

    @property
    def params(self) -> Params:
        return dict(self.items)

    def bind(self, *operands: Array, **changes: object) -> list[Array]:
        """Its results, with some parameters changed."""
        results = self.primitive.bind(*operands, **{**self.params, **changes})
        return list(results) if self.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class Resized:
    """An equation that was written for arrays of `shapes`, as a function of pieces of them."""

    equation: Equation
    shapes: tuple[Shape, ...]
    counted: Counted = ()

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        if self.equation.primitive.name in HINTS:
            return list(operands)
        changes = self.changes([*map(np.shape, operands), *shapes])
        return self.equation.bind(*self.renumbered(operands), **changes)

    def changes(self, shapes: Sequence[Shape]) -> Params:
        """The parameters that differ if the operands and results have these shapes."""
        rule = _CHANGES.get(self.equation.primitive.name)
        return rule(self.equation.params, self.shapes, shapes) if rule else {}

    def renumbered(self, operands: Sequence[Array]) -> Sequence[Array]:
        """An index that counted the whole array's rows must count those of the piece."""
        if not self.counted:
            return operands
        array, indices, *others = operands
        components = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1)
        for component, along in self.counted:
            counter = lax.broadcasted_iota(indices.dtype, indices.shape, along)
            indices = jnp.where(components == component, counter, indices)
        return array, indices, *others


_Shapes = Sequence[Shape]


def _result_shape(name: str) -> Callable[[Params, _Shapes, _Shapes], Params]:
    """The rule for a primitive that has its result's shape as a parameter."""
    return lambda params, whole, pieces: {name: tuple(pieces[-1])}


def _slice(params: Params, whole: _Shapes, pieces: _Shapes) -> Params:
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    for dim, (old, new) in enumerate(zip(whole[0], pieces[0], strict=True)):
        if new != old:  # It takes whole runs, and they all shrink alike.
            starts[dim] = starts[dim] * new // old
            limits[dim] = starts[dim] + pieces[1][dim]
    return {"start_indices": tuple(starts), "limit_indices": tuple(limits)}


def _split(params: Params, whole: _Shapes, pieces: _Shapes) -> Params:
    return {"sizes": tuple(shape[params["axis"]] for shape in pieces[1:])}


def _gather(params: Params, whole: _Shapes, pieces: _Shapes) -> Params:
    numbers, sizes = params["dimension_numbers"], list(params["slice_sizes"])
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    windows = [dim for dim in range(len(sizes)) if dim not in dropped]
    for dim, offset in zip(windows, numbers.offset_dims, strict=True):
        sizes[dim] = pieces[-1][offset]
    return {"slice_sizes": tuple(sizes)}


def _convolution(params: Params, whole: _Shapes, pieces: _Shapes) -> Params:
    of_image, of_kernel, _ = params["dimension_numbers"]
    return {"feature_group_count": pieces[0][of_image[1]] // pieces[1][of_kernel[1]]}


def _scan(params: Params, whole: _Shapes, pieces: _Shapes) -> Params:
    return {"length": pieces[-1][0]}


_CHANGES: dict[str, Callable[[Params, _Shapes, _Shapes], Params]] = {
    "broadcast_in_dim": _result_shape("shape"),
    "conv_general_dilated": _convolution,
    "dynamic_slice": _result_shape("slice_sizes"),
    "gather": _gather,
    "iota": _result_shape("shape"),
    "reshape": _result_shape("new_sizes"),
    "scan": _scan,
    "slice": _slice,
    "split": _split,
}
