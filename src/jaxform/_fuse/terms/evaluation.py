"""Computing the tiles of terms, given one block of some axes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.meshes import vary
from jaxform._common.trees import is_inexact
from jaxform.axes import Block, Selection, random_bits

from . import graphs, picking
from .model import (
    Elementwise,
    Function,
    Indexed,
    Iota,
    Matmul,
    Operand,
    Pick,
    Positional,
    RandomBits,
    Reduce,
    Scalar,
    Slice,
    Term,
)
from .named_axes import Axes, Axis, Layout, arrange, separate


class _Lengths(dict[Axis, int]):
    """The length of each axis in a tile. One that has not been cut is whole."""

    def __missing__(self, axis: Axis) -> int:
        return axis.size


class Evaluator:
    """Computes terms, each once.

    Args:
        operands: Each operand's tile, by its index.
        blocks: The block of each axis that is not whole.

    Attributes:
        values: The array of each term so far. A caller may put in those that it knows.
    """

    def __init__(
        self, operands: Sequence[Array], blocks: Mapping[Axis, Selection] | None = None
    ) -> None:
        self._operands, self._blocks = operands, blocks or {}
        self._lengths = _Lengths({a: block.count(a.size) for a, block in self._blocks.items()})
        self.values: dict[Term, Array] = {}

    def __call__(self, result: Term) -> Array:
        """The array of a term, with one dimension for each of its axes."""
        for x in graphs.in_order([result], stop=self.values.__contains__):
            if x not in self.values:
                self.values[x] = self._compute(x)
        return self.values[result]

    def arranged(self, x: Term, layout: Layout) -> Array:
        return arrange(self(x), x.axes, layout, self._lengths)

    def counted_once(self, array: Array, axes: Axes, along: Axes, fill: float = 0) -> Array:
        """An array over `axes`, with `fill` where a block of `along` overlaps the previous one."""
        for is_real in self._real_positions(along, separate(axes)):
            array = jnp.where(is_real, array, jnp.full((), fill, array.dtype))
        return array

    def _real_positions(self, along: Sequence[Axis], layout: Layout) -> list[Array]:
        """A mask in this layout for each of some axes whose block may overlap the previous one."""
        masks = {a: self._blocks[a].is_real(a.size) for a in along if a in self._blocks}
        return [
            arrange(mask, (axis,), layout, self._lengths)
            for axis, mask in masks.items()
            if mask is not None
        ]

    def _compute(self, x: Term) -> Array:
        match x:
            case Operand():
                # A sweep widens the operands that it differentiates.
                array = self._operands[x.index]
                return array if array.dtype == x.dtype else lax.convert_element_type(array, x.dtype)
            case Scalar():
                return jnp.asarray(x.value)
            case Iota():
                offset = jnp.full((1,) * len(x.axes), x.ramp.offset, jnp.int32)
                steps = (positions * stride for positions, stride in self._ramp(x))
                return sum(steps, offset).astype(x.dtype)
            case RandomBits():
                key = [self.arranged(word, separate(x.axes)) for word in x.inputs]
                return random_bits.at(key, self._ramp(x), x.ramp.offset, x.dtype)
            case Elementwise():
                return x.equation.bind(*self._broadcast_inputs(x))[x.result]
            case Function():
                return x.fn(*self._broadcast_inputs(x))
            case Reduce():
                return self._reduce(x)
            case Matmul():
                return self._matmul(x)
            case Pick():
                rows, index = self._inputs(x, [(*separate(x.axes), x.over), separate(x.axes)])
                return picking.pick(x.lookup, rows, index)
            case Slice():
                return self._slice(x)
            case Positional():
                return self._positional(x)
        raise TypeError(f"{x!r} has no value of its own.")

    def _inputs(self, x: Term, layouts: Sequence[Layout]) -> list[Array]:
        arrays = [self.arranged(y, layout) for y, layout in zip(x.inputs, layouts, strict=True)]
        return [vary(array, *arrays) for array in arrays]

    def _broadcast_inputs(self, x: Term) -> list[Array]:
        return self._inputs(x, [separate(x.axes)] * len(x.inputs))

    def _shape(self, layout: Layout) -> tuple[int, ...]:
        return tuple(math.prod(self._lengths[axis] for axis in axes) for axes in layout)

    def _as_result(self, x: Term, array: Array, axes: Axes) -> Array:
        """An array whose elements run along `axes`, with the dimensions that a term has."""
        array = lax.reshape(array, self._shape(separate(axes)))
        return arrange(array, axes, separate(x.axes), self._lengths)

    def _ramp(self, x: Indexed) -> list[tuple[Array, int]]:
        """For each axis, its positions as they broadcast to the term, and their stride."""
        parts = []
        for axis, stride in x.ramp.of_each_axis():
            shape = [self._lengths[a] if a is axis else 1 for a in x.axes]
            block = self._blocks.get(axis)
            if block is None or isinstance(block, Block):
                positions = lax.broadcasted_iota(jnp.int32, shape, x.axes.index(axis))
                positions += block.start if block else 0
            else:
                positions = block.positions(axis.size).reshape(shape)
            parts.append((positions, stride))
        return parts

    def _reduce(self, x: Reduce) -> Array:
        # The input may be the same all along an axis that is reduced, and so lack it.
        axes = tuple(dict.fromkeys([*x.inputs[0].axes, *x.over]))
        (array,) = self._inputs(x, [separate(axes)])
        if x.is_sum:
            array = self.counted_once(array, axes, x.over)
        (array,) = x.equation.bind(array, axes=tuple(sorted(map(axes.index, x.over))))
        return self._as_result(x, array, tuple(axis for axis in axes if axis not in x.over))

    def _matmul(self, x: Matmul) -> Array:
        first, second = x.inputs
        batch = tuple(axis for axis in x.axes if axis in first.axes and axis in second.axes)
        free = [tuple(a for a in y.axes if a not in (*batch, *x.over)) for y in x.inputs]
        # XLA on a CPU copies an operand unless it is a stack of matrices, as these layouts are.
        layouts = [
            (*separate(batch), *_in_order_of(y.axes, *_unmerged(free_axes), x.over))
            for y, free_axes in zip(x.inputs, free, strict=True)
        ]
        axes = tuple(dict.fromkeys([*first.axes, *x.over]))
        a = self.counted_once(self.arranged(first, separate(axes)), axes, x.over)
        a = arrange(a, axes, layouts[0], self._lengths)
        b = self.arranged(second, layouts[1])
        summed = tuple((layout.index(x.over),) for layout in layouts)
        shared = (tuple(range(len(batch))),) * 2
        multiply = x.dot.multiply or functools.partial(
            lax.dot_general, precision=x.dot.precision, preferred_element_type=x.dtype
        )
        with jax.named_scope(x.dot.scope) if x.dot.scope else contextlib.nullcontext():
            array = multiply(vary(a, b), vary(b, a), (summed, shared)).astype(x.dtype)
        return self._as_result(x, array, (*batch, *free[0], *free[1]))

    def _slice(self, x: Slice) -> Array:
        others = tuple(axis for axis in x.inputs[0].axes if axis not in x.over)
        (array,) = self._inputs(x, [(*separate(others), x.over)])
        (length,) = self._shape((x.kept,))
        array = lax.slice_in_dim(array, x.start, x.start + length, axis=-1)
        return self._as_result(x, array, others + x.kept)

    def _positional(self, x: Positional) -> Array:
        of_inputs, of_results = x.layouts[: len(x.inputs)], x.layouts[len(x.inputs) :]
        arrays = self._inputs(x, of_inputs)
        if x.has_nonlinear_derivative:
            arrays = [*map(self._differentiated_once, arrays, of_inputs)]
        results = x.operation(arrays, [*map(self._shape, of_results)])
        return self._as_result(x, results[x.result], sum(x.layout, ()))

    def _differentiated_once(self, array: Array, layout: Layout) -> Array:
        """Drop the gradient of the repeated rows: such a rule may give one for a zero cotangent."""
        for is_real in self._real_positions(sum(layout, ()), layout) if is_inexact(array) else ():
            array = jnp.where(is_real, array, lax.stop_gradient(array))
        return array


def _unmerged(axes: Axes) -> list[Axes]:
    """As few dimensions as devices can split."""
    starts = [i for i, axis in enumerate(axes) if i and axis.may_be_split]
    return [axes[a:b] for a, b in itertools.pairwise([0, *starts, len(axes)])]


def _in_order_of(axes: Axes, *groups: Axes) -> list[Axes]:
    """Groups of axes, sorted by where each ends among `axes`."""

    def end(group: Axes) -> int:
        return max((axes.index(axis) for axis in group if axis in axes), default=-1)

    return sorted(groups, key=end)
