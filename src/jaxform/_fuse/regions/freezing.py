"""Cutting a region's terms loose from the graph that they were found in.

While a region grows, its terms refer to the graph's values, and their axes may still be split or
unified. Frozen terms do neither, so they can be the static parameters of an operation.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array, lax

from jaxform.graph import Value

from ..terms import affine, build, graphs
from ..terms.evaluation import Evaluator
from ..terms.model import Elementwise, Function, Operand, Outside, Slice, Term
from ..terms.named_axes import Axes, Axis, Layout, leaves, numbered


class FrozenTerms:
    """Terms over numbered axes, whose operands are numbered too. Equal regions give equal terms.

    Args:
        results: Terms that read values of a graph. No array may lie twice along one axis.
        order: The axes that come first in the arrays that are computed, in this order.

    Attributes:
        results: The new terms.
        operands: Those of the new terms that are operands.
        values: The graph's value for each of those.
    """

    def __init__(self, results: Sequence[Term], order: Axes) -> None:
        self._names: dict[Axis, Axis] = {}
        self.axes(leaves(order, *(x.axes + x.over for x in graphs.in_order(results))))
        self._ranks = {axis: i for i, axis in enumerate(self._names.values())}
        self._operands: dict[tuple[Value, Axes], Operand] = {}
        self.results = graphs.rewrite(results, self._frozen)
        self.operands = tuple(self._operands.values())
        self.values = [value for value, _ in self._operands]

    def axes(self, axes: Sequence[Axis]) -> Axes:
        """The numbered axes that stand for some of the region's."""
        for axis in leaves(axes):
            self._names.setdefault(axis, numbered(len(self._names), axis.size))
        return tuple(self._names[axis] for axis in leaves(axes))

    def layout(self, layout: Layout) -> Layout:
        return tuple(map(self.axes, layout))

    def _frozen(self, _: Term, x: Term) -> Term:
        if isinstance(x, Outside):
            axes = self.axes(x.axes)
            operand = build.operand(len(self._operands), axes, x.dtype)
            return self._operands.setdefault((x.value, axes), operand)
        x = x.renamed(self.axes)
        if isinstance(x, Slice):
            return x
        axes = build.union(x.inputs) if isinstance(x, Elementwise | Function) else x.axes
        return _chosen(x, axes) or x.but(axes=sorted(axes, key=self._ranks.__getitem__))


def _chosen(x: Term, axes: Axes) -> Term | None:
    """What a `where` always gives, as it does under a window that is longer than the sequence."""
    choice = affine.constant(x.inputs[0]) if x.name == "select_n" else None
    if choice is None or not 0 <= choice < len(x.inputs) - 1:
        return None
    chosen = x.inputs[1 + int(choice)]
    is_computed = not isinstance(chosen, Operand | Slice)
    return chosen if is_computed and set(chosen.axes) == set(axes) else None


def evaluator(operands: Sequence[Term], arrays: Sequence[Array]) -> Evaluator:
    """For the whole arrays of a graph, which are given one dimension for each axis."""
    pairs = zip(operands, arrays, strict=True)
    return Evaluator([lax.reshape(array, [axis.size for axis in x.axes]) for x, array in pairs])
