"""A region that has been found, in a form that no longer refers to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

from jax import Array, lax

from jaxform._analysis.axes import Axes, Axis, Layout, estimated_size, leaves, numbered
from jaxform.graph import Value

from . import affine, terms
from .blocks import Dims
from .evaluation import Evaluator
from .terms import Kind, Term


@dataclasses.dataclass(frozen=True)
class Plan:
    """Some results as a function of some operands, and the axes that make it large.

    Attributes:
        row: The axis to cut into blocks. Each result lies along it, or is a sum over it.
        columns: The other axes of the large arrays, such as the keys or the classes.
        length: How many rows the user's code has. A reshape may have made `row` a part of them.
        is_frugal: Whether to use small blocks on an accelerator too, at a little cost in time.
    """

    results: tuple[Term, ...]
    operands: tuple[Term, ...]
    row: Axis
    columns: Axes
    length: int
    is_frugal: bool = False

    @property
    def terms(self) -> list[Term]:
        return terms.in_order(self.results)

    @property
    def matmuls(self) -> list[Term]:
        return [x for x in self.terms if x.kind is Kind.MATMUL]

    @property
    def largest(self) -> int:
        """The number of elements in the largest array that it would hold, if it were not tiled."""
        return max(estimated_size(x.axes) for x in self.terms if self.is_large(x))

    def is_large(self, x: Term) -> bool:
        return self.row in x.axes and x.has(self.columns)

    def with_results(self, results: Sequence[Term]) -> Plan:
        return dataclasses.replace(self, results=tuple(results))

    def with_operands(self, operands: Sequence[Term]) -> Plan:
        """The plan that takes these terms as its operands, in this order."""
        new = {x: terms.operand(i, x.axes, x.dtype) for i, x in enumerate(operands)}
        results = terms.substitute(self.results, new)
        return dataclasses.replace(self, results=tuple(results), operands=tuple(new.values()))

    def whole(self, *operands: Array) -> list[Array]:
        """The results, computed without blocks."""
        return [*map(Evaluator(operands), self.results)]


def dims(x: Term, grid: Axes) -> Dims:
    return tuple(x.axes.index(axis) if axis in x.axes else None for axis in grid)


class Frozen:
    """Terms over numbered axes, whose operands are numbered too.

    Args:
        results: Terms whose operands are values of a graph.
        order: The axes that come first in the arrays that are computed, in this order.

    Attributes:
        results: The new terms.
        values: The graph's value for each operand.

    Raises:
        ValueError: If an array lies twice along one axis, as `x + x.T` does.
    """

    def __init__(self, results: Sequence[Term], order: Axes) -> None:
        ordered = terms.in_order(results)
        every = leaves(order, *(axes for x in ordered for axes in (x.axes, x.over)))
        self._names = {axis: numbered(i, axis.size) for i, axis in enumerate(dict.fromkeys(every))}
        self._ranks = {axis: i for i, axis in enumerate(self._names.values())}
        self._operands: dict[tuple[Value, Axes], Term] = {}
        self.results = terms.rewrite(results, self._renamed)
        self.values = [value for value, _ in self._operands]
        self.operands = list(self._operands.values())

    def axes(self, axes: Sequence[Axis]) -> Axes:
        for axis in leaves(axes):
            self._names.setdefault(axis, numbered(len(self._names), axis.size))
        return tuple(self._names[axis] for axis in leaves(axes))

    def layout(self, layout: Layout) -> Layout:
        return tuple(map(self.axes, layout))

    def _renamed(self, _: Term, x: Term) -> Term:
        axes = self.axes(x.axes)
        if x.kind in (Kind.ELEMENTWISE, Kind.CUSTOM):
            axes = terms.union(x.inputs)
        if len(set(axes)) != len(axes):
            raise ValueError("An array lies twice along one axis.")
        if x.name == "select_n" and (choice := affine.constant(x.inputs[0])) is not None:
            chosen = x.inputs[
                1 + int(choice)
            ]  # As under a window that is longer than the sequence.
            if set(chosen.axes) == set(axes) and chosen.kind not in (Kind.OPERAND, Kind.SLICE):
                return chosen
        if x.kind is Kind.OPERAND:
            new = terms.operand(len(self._operands), axes, x.dtype)
            return self._operands.setdefault((cast(Value, x.detail), axes), new)
        if x.kind is not Kind.SLICE:
            axes = tuple(sorted(axes, key=self._ranks.__getitem__))
        return x.but(axes=axes, over=self.axes(x.over), dims=self.layout(x.dims))


def as_operands(operands: Sequence[Term], arrays: Sequence[Array]) -> list[Array]:
    """Give each array one dimension for each axis of its operand."""
    pairs = zip(operands, arrays, strict=True)
    return [lax.reshape(array, [axis.size for axis in x.axes]) for x, array in pairs]


# Runs a plan: from the operands' arrays to the results'.
Runner = Callable[..., Sequence[Array]]
