"""Large arrays that are made of positions and small arrays, as masks, biases and distances are.

A region makes its own blocks of such an array. If other code reads it too, it would still be made
whole for that code. So a construct that reads it gets its `Recipe`, and a reduction of it, such as
the test for a query that sees no key, runs on blocks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import NamedTuple

from jax import Array

from jaxform import Box
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import REDUCTIONS
from jaxform.graph import Node, Replacement, Value

from ..loops.rows import TiledRows
from ..terms import graphs
from ..terms.model import Outside, Pick, RandomBits, Term
from ..terms.named_axes import Layout, fresh, leaves
from ..terms.plans import Plan, Runner
from . import diagonals, freezing, replacing
from .choices import CannotTile
from .lifting import Lifted
from .seeds import LARGE, SHORTEST_SEQUENCE
from .upstream import Upstream


class Recipe(NamedTuple):
    """How to make an array from its operands."""

    result: Term
    operands: tuple[Term, ...]
    layout: Layout


class DeferredArray(Box):
    """A large array that enters a loop, a branch or a call as the small arrays behind it."""

    arrays: tuple[Array, ...]
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    def materialize(self) -> Array:
        evaluate = freezing.evaluator(self.recipe.operands, self.arrays)
        return evaluate.arranged(self.recipe.result, self.recipe.layout)


class Deferral(NamedTuple):
    """A recipe, with the values of the graph that it reads and the nodes that it stands for."""

    recipe: Recipe
    values: list[Value]
    nodes: list[Node]


def deferral(value: Value, reader: Node, *, with_matmuls: bool = False) -> Deferral | None:
    """How to make a large value from positions and small arrays, if that is all that it needs."""
    shape = getattr(value.type, "shape", ())
    longest = _longest_dimensions(shape)
    if len(longest) < 2 or shape[longest[0]] < SHORTEST_SEQUENCE:
        return None
    layout, upstream = fresh(shape), _FromSmallArrays(reader.op.settings)
    upstream.takes_matmuls = with_matmuls
    result = upstream.term_of(value, layout, *longest)
    # The construct's body could not read the code for these back into terms.
    if result is None or any(isinstance(x, Pick | RandomBits) for x in graphs.in_order([result])):
        return None
    frozen = freezing.FrozenTerms([result], leaves(*layout))
    recipe = Recipe(frozen.results[0], frozen.operands, frozen.layout(layout))
    return Deferral(recipe, frozen.values, list(upstream.absorbed))


def tiled_reductions(masks: set[Node], taken: Container[Node]) -> list[Replacement]:
    """Each reduction of a large array that comes of `masks`, unless a region has taken it."""
    reached, pending = {*masks}, [*masks]
    while pending:
        large = (v for v in pending.pop().outputs if element_count(v.type) >= SHORTEST_SEQUENCE**2)
        readers = {node for value in large for node in value.readers} - reached
        reached |= readers
        pending += [node for node in readers if node not in taken]
    candidates = sorted((node for node in reached if node not in taken), key=lambda x: x.index)
    return [*filter(None, (_tiled_reduction(node, masks) for node in candidates))]


def _tiled_reduction(node: Node, masks: Container[Node]) -> Replacement | None:
    """A reduction of a large array on blocks, if that array comes of one of these nodes."""
    if node.op.primitive.name not in REDUCTIONS | {"argmax", "argmin"}:
        return None
    (value,), (result,) = node.inputs, node.outputs
    longest = _longest_dimensions(value.type.shape)
    if element_count(value.type) < LARGE or len(longest) < 2:
        return None
    # The blocks are cut along a dimension that is kept, if there is one.
    row, column = sorted(longest, key=lambda dim: dim in node.op.params["axes"])
    upstream = _FromSmallArrays(node.op.settings)
    lifted = upstream.lift(node)
    if lifted is None or column not in node.op.params["axes"]:
        return None
    (layout,), (result_layout,) = lifted.inputs, lifted.outputs
    operand = upstream.term_of(value, layout, row, column)
    if operand is None or not any(each in masks for each in upstream.absorbed):
        return None
    (x,) = lifted.build(operand)
    rows, columns = leaves(layout[row]), leaves(layout[column])
    cut = max(rows, key=lambda axis: axis.size)
    if not upstream.is_large([operand.axes]):
        return None
    others = tuple(axis for axis in leaves(*layout) if axis not in rows + columns)
    loop = replacing.Loop(cut, rows, columns, others)
    try:
        return replacing.replacement([replacing.Result(result, x, result_layout)], loop, _run, node)
    except CannotTile:
        return None


def _run(plan: Plan) -> Runner:
    return lambda *operands: TiledRows.of(plan, operands)(*operands)


def _longest_dimensions(shape: tuple[int, ...]) -> list[int]:
    """The two longest, with the longer last. Of equal ones, the later are taken."""
    static = [dim for dim, length in enumerate(shape) if isinstance(length, int) and length > 1]
    return sorted(static, key=lambda dim: (shape[dim], dim))[-2:]


class _FromSmallArrays(Upstream):
    takes_matmuls = False

    def lifted(self, node: Node) -> Lifted | None:
        return diagonals.lift(node) or super().lifted(node)

    def term_of(self, value: Value, layout: Layout, row: int, column: int) -> Term | None:
        """The term of a value, unless it needs an operand that has both of those dimensions."""
        self.rows, self.columns = list(layout[row]), list(layout[column])
        result = self.pull(value, layout)
        operands = (x for x in graphs.in_order([result]) if isinstance(x, Outside))
        if self.has_repeated_axis or any(self.is_large([x.axes]) for x in operands):
            return None
        return result

    def lift(self, node: Node) -> Lifted | None:
        """A matmul may always look rows up in a table."""
        if is_matmul(node.op) and not self.takes_matmuls:
            largest_operand = max(map(element_count, node.op.in_types))
            if element_count(node.outputs[0].type) > largest_operand:
                return None
        return super().lift(node)
