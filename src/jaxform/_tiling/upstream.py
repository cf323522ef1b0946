"""Following an operand backwards, so that a mask or a bias is made for each block."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxform._analysis.axes import Axis, Layout, leaves, size, unify_layouts
from jaxform.graph import Node, Value

from . import lifting, narrowing, terms
from .lifting import HINTS, MOVES, POINTWISE
from .terms import Kind, Term

_LONGEST_CHAIN = 64
_STATIC = POINTWISE | MOVES | {"iota", "pvary"}


class Upstream:
    """Makes the terms of the values that go into a region.

    A value is *large* if it lies along both a row axis and a column axis. The equations of a large
    value join the region, as do those of a constant. Any other value becomes an operand.

    Attributes:
        rows: The axis to cut into blocks, and any that are slices of it.
        columns: The axes that make the region's arrays large.
        absorbed: The nodes whose equations have joined the region this way.
        unflattens: Whether to follow a small value back through a reshape that merges its axes.
    """

    def __init__(self, settings: Hashable) -> None:
        self.settings = settings
        self.rows: list[Axis] = []
        self.columns: list[Axis] = []
        self.absorbed: set[Node] = set()
        self.unflattens = False
        self._static: dict[Value, bool] = {}
        self._pulled: dict[tuple[Value, Layout], Term] = {}

    def is_large(self, layout: Iterable[Iterable[Axis]]) -> bool:
        axes = set(leaves(*layout))
        return not (axes.isdisjoint(leaves(self.rows)) or axes.isdisjoint(leaves(self.columns)))

    def mixes_rows(self, x: Term) -> bool:
        return not set(leaves(x.over)).isdisjoint(leaves(self.rows))

    def lift(self, node: Node) -> lifting.Lifted | None:
        """An operation joins only under the region's settings, unless it is a broadcast.

        No setting changes a broadcast's values, and `vmap` makes its own under the operand's mesh.
        """
        op = node.op
        may_join = op.settings == self.settings or op.primitive.name == "broadcast_in_dim"
        return lifting.lift(op) if may_join else None

    def member(self, value: Value, layout: Layout) -> Term | None:
        """The term of a value that the region computes anyway."""
        return None

    def build(self, node: Node, lifted: lifting.Lifted, inputs: list[Term]) -> list[Term]:
        return list(lifted.build(*inputs))

    def pull(self, value: Value, layout: Layout, depth: int = 0) -> Term:
        """The term of a value whose dimensions lie along `layout`."""
        key = value, tuple(leaves(axes) for axes in layout)
        if key not in self._pulled:
            x = self.member(value, layout) or self._constant(value, layout)
            if x is None and depth < _LONGEST_CHAIN and self._is_worth_following(value, layout):
                x = self._follow(value, layout, depth)
            if x is None:
                x = terms.term(Kind.OPERAND, (), leaves(*layout), value.type.dtype, value)
            self._pulled[key] = x
        return self._pulled[key]

    def widen_families(self, lifted: lifting.Lifted) -> None:
        """If an operation mixes the columns, the long axes that it makes are columns too."""
        sides = [set(leaves(*layout)) for layout in (*lifted.inputs, *lifted.outputs)]
        changed = set.union(*sides) - set.intersection(*filter(None, sides))
        if widths := [axis.size for axis in leaves(self.columns) if axis in changed]:
            self.columns += [
                a for a in changed if isinstance(a.size, int) and 4 * a.size >= max(widths)
            ]

    def _is_worth_following(self, value: Value, layout: Layout) -> bool:
        if value.producer is None:
            return False
        name = value.producer.op.primitive.name
        is_index = name == "concatenate" and jnp.issubdtype(value.type.dtype, jnp.integer)
        is_index = is_index and all(r.op.primitive.name == "gather" for r in value.readers)
        is_move = name in MOVES and (self.unflattens or not _flattens(value))
        return is_move or is_index or self.is_large(layout) or self._is_static(value)

    def _follow(self, value: Value, layout: Layout, depth: int) -> Term | None:
        node = value.producer
        if node is None or (lifted := self.lift(node)) is None:
            return None
        index, name = node.outputs.index(value), node.op.primitive.name
        if not unify_layouts(lifted.outputs[index], layout):
            return None
        if name == "slice":
            x = self._sliced(node, lifted, depth)
        elif name in HINTS:
            x = self.pull(node.inputs[index], lifted.inputs[index], depth + 1)
        else:
            if name in ("concatenate", "pad"):
                self.widen_families(lifted)
            pairs = zip(node.inputs, lifted.inputs, strict=True)
            x = self.build(node, lifted, [self.pull(v, axes, depth + 1) for v, axes in pairs])[
                index
            ]
        if x is None or (name not in MOVES | HINTS and self.mixes_rows(x) and name != "slice"):
            return None
        self.absorbed.add(node)
        return x

    def _sliced(self, node: Node, lifted: lifting.Lifted, depth: int) -> Term | None:
        if any(step != 1 for step in node.op.params["strides"] or ()):
            return None
        (old,), (new,), cut = lifted.inputs, lifted.outputs, lifting.sliced_dimensions(node.op)
        for family in (self.rows, self.columns):
            family += [old[i][0] for i in cut if set(leaves(new[i])) & set(leaves(family))]
        x: Term | None = self.pull(node.inputs[0], old, depth + 1)
        for i in cut:
            if x is None or len(axis := leaves(old[i])) != 1:
                return None
            x = narrowing.narrow(x, axis[0], node.op.params["start_indices"][i], leaves(new[i]))
        return x

    def _is_static(self, value: Value, depth: int = 0) -> bool:
        """Whether it is made of nothing but positions and numbers."""
        if value not in self._static:
            node = value.producer
            if node is None:
                is_static = _is_concrete(value) and (not value.type.shape or _is_arange(value))
            else:
                is_static = depth < _LONGEST_CHAIN and node.op.primitive.name in _STATIC
                is_static = is_static and all(self._is_static(v, depth + 1) for v in node.inputs)
            self._static[value] = is_static
        return self._static[value]

    def _constant(self, value: Value, layout: Layout) -> Term | None:
        """An array that the function closes over, if a formula gives it."""
        if not _is_concrete(value):
            return None
        dtype, long = value.type.dtype, [axes for axes in layout if axes]
        if not long:
            return terms.scalar(np.asarray(value.constant).reshape(()), dtype)
        if _is_arange(value):
            return terms.position(leaves(*layout), dtype)
        if len(long) != 2 or not self.is_large(layout):
            return None
        array = np.asarray(value.constant).reshape([*map(size, long)])
        for matrix, axes in ((array, long), (array.T, long[::-1])):
            if _is_triangular(matrix):
                is_below = terms.elementwise(lax.ge_p, *map(terms.position, axes), dtype=bool)
                below, above = (terms.scalar(x, dtype) for x in matrix[0, [0, -1]])
                return terms.select(is_below, below, above)
        return None


def _is_triangular(matrix: np.ndarray) -> bool:
    """Whether it has one value on and below its diagonal, and another above."""
    below, above = matrix[0, [0, -1]]
    rows = enumerate(matrix)
    return all((row[: i + 1] == below).all() and (row[i + 1 :] == above).all() for i, row in rows)


def _flattens(value: Value) -> bool:
    """Whether a reshape merges axes to give this value, other than to repeat an array."""
    node = cast(Node, value.producer)
    before, after = (sum(n != 1 for n in v.type.shape) for v in (node.inputs[0], value))
    source = node.inputs[0].producer
    repeats = source is not None and source.op.primitive.name == "broadcast_in_dim"
    return after < before and not repeats


def _is_concrete(value: Value) -> bool:
    is_array = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_array and isinstance(value.type.dtype, np.dtype) and value.type.size != 0


def _is_arange(value: Value) -> bool:
    type_ = value.type
    if not jnp.issubdtype(type_.dtype, jnp.integer) or type_.size not in type_.shape:
        return False
    return np.array_equal(np.ravel(value.constant), np.arange(type_.size))  # type: ignore[arg-type]
