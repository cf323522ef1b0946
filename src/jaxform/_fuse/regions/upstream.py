"""Following an operand backwards, so that a mask or a bias is made for each block.

For `where(arange(n) <= arange(n)[:, None], scores, -inf)`, the mask is *pulled* with the layout of
the scores. Its producer is lifted, and that producer's operands are pulled in turn, down to the two
iotas. So the region holds the mask's equations, and needs no operand for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import jax.numpy as jnp

from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform.graph import Node, Value

from ..terms.model import Outside, Term
from ..terms.named_axes import Axes, Axis, Layout, Unifier, has_repeats, leaves, share_any
from . import constants, lifting, narrowing
from .lifting import POINTWISE, Lifted

T = TypeVar("T")

# A value is followed back through at most this many operations, and a region through this many in
# all. Beyond that it becomes an operand, so tracing takes bounded time and stack.
_LONGEST_CHAIN, _MOST_FOLLOWED = 64, 2048
_STATIC = POINTWISE | VIEWS | {"iota", "pvary"}
# An axis that comes of the columns counts as columns too, unless it is this many times shorter.
_MUCH_SHORTER = 4


class Upstream:
    """Makes the terms of the values that go into a region.

    A value is *large* if it lies along both a row axis and a column axis. The equations of a large
    value join the region, as do those of a constant. Any other value becomes an operand.

    Args:
        settings: The JAX settings that an operation must have to join.
        unflattens: Whether to follow a small value back through a reshape that merges its axes.

    Attributes:
        rows: The axis to cut into blocks, and any that are slices of it.
        columns: The axes that make the region's arrays large.
        absorbed: The nodes whose equations have joined the region this way.
        footprint: Every node that it has tried to lift, whether or not that joined.
    """

    def __init__(self, settings: Hashable, *, unflattens: bool = False) -> None:
        self._settings, self._unflattens = settings, unflattens
        self.unifier = Unifier()
        self.rows: list[Axis] = []
        self.columns: list[Axis] = []
        self.absorbed: dict[Node, None] = {}
        self.footprint: set[Node] = set()
        self._static: dict[Value, bool] = {}
        self._pulled: dict[tuple[Value, Layout], Term] = {}
        self._slices: dict[tuple[Axis, int, int], Axes] = {}
        self._layouts: list[Layout] = []
        self._followed = 0

    def attempt(self, rule: Callable[[], T | None]) -> T | None:
        """Apply a rule that may decline by giving None. If it does, it leaves nothing behind."""
        lists: Sequence[list] = self.rows, self.columns, self._layouts
        dicts: Sequence[dict] = self.absorbed, self._pulled, self._slices
        unified = len(self.unifier.journal)
        list_lengths, dict_lengths = [*map(len, lists)], [*map(len, dicts)]
        result = rule()
        if result is None:
            self.unifier.undo(unified)
            for items, length in zip(lists, list_lengths, strict=True):
                del items[length:]
            for entries, length in zip(dicts, dict_lengths, strict=True):
                while len(entries) > length:
                    entries.popitem()
        return result

    def is_large(self, layout: Iterable[Iterable[Axis]]) -> bool:
        axes = leaves(*layout)
        return share_any(axes, self.rows) and share_any(axes, self.columns)

    @property
    def has_repeated_axis(self) -> bool:
        """Whether some array has turned out to lie twice along one axis, as `x + x.T` does."""
        return any(has_repeats(leaves(*layout)) for layout in self._layouts)

    def lift(self, node: Node) -> Lifted | None:
        """An operation joins only under the region's settings, unless it is a broadcast.

        No setting changes a broadcast's values, and `vmap` makes its own under the operand's mesh.
        """
        op = node.op
        self.footprint.add(node)
        if op.settings != self._settings and op.primitive.name != "broadcast_in_dim":
            return None
        lifted = self.lifted(node)
        if lifted is not None:
            self._layouts += [*lifted.inputs, *lifted.outputs]
        return lifted

    def lifted(self, node: Node) -> Lifted | None:
        """A subclass may know more operations."""
        return lifting.lift(node)

    def member(self, value: Value, layout: Layout) -> Term | None:
        """The term of a value that the region computes anyway."""
        return None

    def build(self, node: Node, lifted: Lifted, inputs: Sequence[Term]) -> Sequence[Term]:
        """The terms of a node's results. A subclass may put others in their place."""
        return lifted.build(*inputs)

    def pull(self, value: Value, layout: Layout, depth: int = 0) -> Term:
        """The term of a value whose dimensions lie along `layout`."""
        key = value, tuple(leaves(axes) for axes in layout)
        if key in self._pulled:
            return self._pulled[key]
        x = self.member(value, layout) or constants.as_term(value, layout, self.is_large(layout))
        if x is None and self.is_worth_following(value, layout, depth):
            x = self.attempt(functools.partial(self.follow, value, layout, depth))
        self._pulled[key] = x or Outside((), leaves(*layout), value.type.dtype, value)
        return self._pulled[key]

    def pulled_as(self, value: Value) -> tuple[Layout, Term] | None:
        """The layout with which a value was first pulled, and its term."""
        return next(((key[1], x) for key, x in self._pulled.items() if key[0] is value), None)

    def add_columns(self, lifted: Lifted) -> None:
        """If an operation mixes the columns, the long axes that it makes are columns too."""
        mixed = leaves(lifted.over)
        widths = [axis.size for axis in leaves(self.columns) if axis in mixed]
        known = leaves(self.rows, self.columns)
        for axis in mixed if widths else ():
            is_long = isinstance(axis.size, int) and _MUCH_SHORTER * axis.size >= max(widths)
            if is_long and axis not in known:
                self.columns.append(axis)

    def is_worth_following(self, value: Value, layout: Layout, depth: int) -> bool:
        node = value.producer
        if node is None or depth >= _LONGEST_CHAIN or self._followed >= _MOST_FOLLOWED:
            return False
        name = node.op.primitive.name
        if name in VIEWS and (self._unflattens or not _flattens(node)):
            return True
        # A gather can be a pick only if the components of its index are seen one by one.
        is_index = name == "concatenate" and jnp.issubdtype(value.type.dtype, jnp.integer)
        if is_index and all(reader.op.primitive.name == "gather" for reader in value.readers):
            return True
        return self.is_large(layout) or self._is_static(value)

    def follow(self, value: Value, layout: Layout, depth: int) -> Term | None:
        """The term of a value, from its producer's equation."""
        self._followed += 1
        node = value.producer
        lifted = self.lift(node) if node else None
        if node is None or lifted is None:
            return None
        index, name = node.outputs.index(value), node.op.primitive.name
        if not self.unifier.unify_layouts(lifted.outputs[index], layout):
            return None
        if name == "slice" and self.narrows(node):
            x = self._sliced(node, lifted, depth)
        elif name in HINTS:  # It may have other operands, which pass through by themselves.
            x = self.pull(node.inputs[index], lifted.inputs[index], depth + 1)
        elif share_any(lifted.over, self.rows):
            return None
        else:
            if name != "dot_general":
                self.add_columns(lifted)
            pairs = zip(node.inputs, lifted.inputs, strict=True)
            x = self.build(node, lifted, [self.pull(*pair, depth + 1) for pair in pairs])[index]
            # Other code may read this value too, and such a rule must see all its readers at once.
            if x.has_nonlinear_derivative and name not in VIEWS:
                return None
        self.absorbed[node] = None
        return x

    def narrows(self, node: Node) -> bool:
        """Whether a slice is moved up to the operands of the equations before it."""
        return True

    def _sliced(self, node: Node, lifted: Lifted, depth: int) -> Term | None:
        """A slice, as its operand's equations on the part that it takes."""
        if any(step != 1 for step in node.op.params["strides"] or ()):
            return None
        (old,), (new,) = lifted.inputs, lifted.outputs
        cut = lifting.sliced_dimensions(node.op)
        for family in (self.rows, self.columns):
            family += [old[dim][0] for dim in cut if share_any(new[dim], family)]
        x: Term | None = self.pull(node.inputs[0], old, depth + 1)
        for dim in cut:
            if x is None or len(leaves(old[dim])) != 1:
                return None
            (axis,), start = leaves(old[dim]), node.op.params["start_indices"][dim]
            x = narrowing.narrow(x, axis, start, leaves(new[dim]), self.unifier)
        return x

    def _is_static(self, value: Value, depth: int = 0) -> bool:
        """Whether it is made of nothing but positions and numbers."""
        if value not in self._static:
            node = value.producer
            if node is None:
                is_static = constants.is_number_or_arange(value)
            elif depth < _LONGEST_CHAIN and node.op.primitive.name in _STATIC:
                is_static = all(self._is_static(v, depth + 1) for v in node.inputs)
            else:
                is_static = False
            self._static[value] = is_static
        return self._static[value]


def _flattens(view: Node) -> bool:
    """Whether a reshape merges axes, other than to repeat an array."""
    (operand,), (result,) = view.inputs, view.outputs
    before, after = (sum(n != 1 for n in value.type.shape) for value in (operand, result))
    source = operand.producer
    repeats = source is not None and source.op.primitive.name == "broadcast_in_dim"
    return after < before and not repeats
