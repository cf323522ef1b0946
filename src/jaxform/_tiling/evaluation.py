"""Running terms on one block of some axes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.axes import Axes, Axis, Layout, arrange, separate

from . import picking, random_bits, terms
from .blocks import Block, vary
from .terms import Dot, Equation, Kind, Lookup, Ramp, Term


class _Lengths(dict[Axis, int]):
    def __missing__(self, axis: Axis) -> int:
        return axis.size


class Evaluator:
    """Computes terms, each once.

    Args:
        operands: An array for each operand's index, already cut to the block.
        blocks: The block of each axis that is not whole.
    """

    def __init__(
        self, operands: Sequence[Array], blocks: Mapping[Axis, Block] | None = None
    ) -> None:
        self._operands, self._blocks = operands, blocks or {}
        self._lengths = _Lengths({axis: block.size for axis, block in self._blocks.items()})
        self.values: dict[Term, Array] = {}

    def __call__(self, result: Term) -> Array:
        """The array of a term, with one dimension for each of its axes."""
        for x in terms.in_order([result], stop=self.values.__contains__):
            if x not in self.values:
                self.values[x] = _RULES[x.kind](self, x)
        return self.values[result]

    def arranged(self, x: Term, layout: Layout) -> Array:
        return arrange(self(x), x.axes, layout, self._lengths)

    def counted_once(self, array: Array, axes: Axes, along: Axes, fill: float = 0) -> Array:
        """An array over `axes`, with `fill` where a block of `along` overlaps the previous one."""
        for axis in along:
            block = self._blocks.get(axis)
            if block is not None and block.overlap is not None:
                is_new = arrange(block.is_new(), (axis,), separate(axes), self._lengths)
                array = jnp.where(is_new, array, jnp.full((), fill, array.dtype))
        return array

    def _shape(self, axes: Axes) -> list[int]:
        return [self._lengths[axis] for axis in axes]

    def _inputs(self, x: Term, layouts: Sequence[Layout]) -> list[Array]:
        arrays = [self.arranged(*pair) for pair in zip(x.inputs, layouts, strict=True)]
        return [vary(array, *arrays) for array in arrays]

    def _result(self, x: Term, array: Array, axes: Axes) -> Array:
        return arrange(lax.reshape(array, self._shape(axes)), axes, separate(x.axes), self._lengths)

    def _operand(self, x: Term) -> Array:
        array = self._operands[cast(int, x.detail)]
        return array if array.dtype == x.dtype else lax.convert_element_type(array, x.dtype)

    def _scalar(self, x: Term) -> Array:
        return jnp.asarray(terms.scalar_value(x))

    def _ramp(self, x: Term) -> list[tuple[Array, int]]:
        """For each axis, its positions as they broadcast to the term, and their stride."""
        parts = []
        for axes, stride in zip(x.dims, cast(Ramp, x.detail).strides, strict=True):
            for axis in reversed(axes):
                shape = [self._lengths[a] if a is axis else 1 for a in x.axes]
                start = self._blocks[axis].start if axis in self._blocks else 0
                index = lax.broadcasted_iota(jnp.int32, shape, x.axes.index(axis))
                parts.append((index + start, stride))
                stride = stride * axis.size
        return parts

    def _position(self, x: Term) -> Array:
        offset = jnp.full((1,) * len(x.axes), cast(Ramp, x.detail).offset, jnp.int32)
        return sum((index * stride for index, stride in self._ramp(x)), offset).astype(x.dtype)

    def _random_bits(self, x: Term) -> Array:
        key = [self.arranged(word, separate(x.axes)) for word in x.inputs]
        return random_bits.at(key, self._ramp(x), cast(Ramp, x.detail).offset, x.dtype)

    def _elementwise(self, x: Term) -> Array:
        return cast(Equation, x.detail).bind(*self._inputs(x, [separate(x.axes)] * len(x.inputs)))

    def _custom(self, x: Term) -> Array:
        fn = cast(Callable[..., Array], x.detail)
        return fn(*self._inputs(x, [separate(x.axes)] * len(x.inputs)))

    def _reduce(self, x: Term) -> Array:
        axes = tuple(dict.fromkeys([*x.inputs[0].axes, *x.over]))
        (array,) = self._inputs(x, [separate(axes)])
        array = self.counted_once(array, axes, x.over) if x.is_sum else array
        array = cast(Equation, x.detail).bind(array, axes=tuple(sorted(map(axes.index, x.over))))
        return self._result(x, array, tuple(axis for axis in axes if axis not in x.over))

    def _matmul(self, x: Term) -> Array:
        batch = tuple(axis for axis in x.axes if all(axis in y.axes for y in x.inputs))
        free = [tuple(a for a in y.axes if a not in (*batch, *x.over)) for y in x.inputs]
        # XLA on a CPU copies an operand unless it is a stack of matrices, as these layouts are.
        layouts = [
            (*separate(batch), *sorted((free_axes, x.over), key=lambda axes: _place(axes, y.axes)))
            for free_axes, y in zip(free, x.inputs, strict=True)
        ]
        first = x.inputs[0]
        axes = tuple(dict.fromkeys([*first.axes, *x.over]))
        a = self.counted_once(self.arranged(first, separate(axes)), axes, x.over)
        a, b = arrange(a, axes, layouts[0], self._lengths), self.arranged(x.inputs[1], layouts[1])
        a, b = vary(a, b), vary(b, a)
        summed = tuple((layout.index(x.over),) for layout in layouts)
        shared = (tuple(range(len(batch))),) * 2
        dot = cast(Dot, x.detail)
        multiply = dot.multiply or functools.partial(
            lax.dot_general, precision=dot.precision, preferred_element_type=x.dtype
        )
        with jax.named_scope(dot.scope) if dot.scope else contextlib.nullcontext():
            array = multiply(a, b, (summed, shared)).astype(x.dtype)
        return self._result(x, array, (*batch, *free[0], *free[1]))

    def _pick(self, x: Term) -> Array:
        array, index = self._inputs(x, [(*separate(x.axes), x.over), separate(x.axes)])
        return picking.pick(cast(Lookup, x.detail), array, index)

    def _slice(self, x: Term) -> Array:
        old, new = x.dims
        others = tuple(axis for axis in x.inputs[0].axes if axis not in old)
        (array,) = self._inputs(x, [(*separate(others), old)])
        start, length = cast(int, x.detail), math.prod(self._shape(new))
        return self._result(
            x, lax.slice_in_dim(array, start, start + length, axis=-1), others + new
        )

    def _positional(self, x: Term) -> Array:
        *layouts, result = terms.layouts(x)
        arrays = self._inputs(x, layouts)
        fn = x.detail
        if isinstance(fn, Equation):
            fn = functools.partial(fn.bind, **_resized(fn, x, layouts[0], arrays[0].shape))
        array = cast(Callable[..., Array], fn)(*arrays)
        return self._result(x, array, tuple(axis for axes in result for axis in axes))


def _place(axes: Axes, among: Axes) -> int:
    return max((among.index(axis) for axis in axes if axis in among), default=-1)


def _resized(
    equation: Equation, x: Term, layout: Layout, shape: Sequence[int]
) -> dict[str, object]:
    """A slice's limits, for a block of the dimensions that it leaves whole."""
    limits = cast(tuple[int, ...] | None, dict(equation.params).get("limit_indices"))
    if limits is None:
        return {}
    passes = [bool(axes) and axes[0] not in x.over for axes in layout]
    triples = zip(limits, shape, passes, strict=True)
    return {"limit_indices": tuple(length if ok else limit for limit, length, ok in triples)}


_RULES: dict[Kind, Callable[[Evaluator, Term], Array]] = {
    Kind.OPERAND: Evaluator._operand,
    Kind.SCALAR: Evaluator._scalar,
    Kind.POSITION: Evaluator._position,
    Kind.RANDOM_BITS: Evaluator._random_bits,
    Kind.ELEMENTWISE: Evaluator._elementwise,
    Kind.CUSTOM: Evaluator._custom,
    Kind.REDUCE: Evaluator._reduce,
    Kind.MATMUL: Evaluator._matmul,
    Kind.PICK: Evaluator._pick,
    Kind.SLICE: Evaluator._slice,
    Kind.POSITIONAL: Evaluator._positional,
}
