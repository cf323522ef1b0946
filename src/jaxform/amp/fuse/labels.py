"""Recognising the choice of one class for each token: a gather, or a one-hot array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform.graph import Node, Value

from . import axes, constants, rows
from .axes import Layout, Placed
from .constants import Constants
from .following import Lookup


class Choice(NamedTuple):
    """One class for each token.

    Attributes:
        operand: The value that holds the labels.
        labels: Gives them as a row array.
        outside: What a label that is no class gives. With None, it gives the nearest class.
        finish: From the chosen row array to the operation's result.
    """

    operand: Value
    labels: Callable[[Lookup], Array]
    outside: float | None
    finish: Callable[[Array], Array] = lambda x: x


def gathered(node: Node, axis: int, known: Constants) -> Choice | None:
    """The choice that a gather makes, if it takes one element of each row."""
    (wide, indices), params = node.inputs, node.op.params
    numbers, tokens = params["dimension_numbers"], indices.type.shape[:-1]
    indexed = [int(d) for d in numbers.start_index_map]
    if axis not in indexed or any(size != 1 for size in params["slice_sizes"]):
        return None
    # For each dimension of the logits, the one of the indices that runs along it.
    along = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    for component, dim in enumerate(indexed):
        if dim != axis and wide.type.shape[dim] != 1:
            along[dim] = _counter(indices, component, known)
    shape = rows.shape(wide, axis)
    order = [along.get(dim, -1) for dim, size in enumerate(shape) if size != 1]
    used = [dim for dim, size in enumerate(tokens) if size != 1]
    if sorted(order) != used:
        return None
    sizes, permutation = [size for size in shape if size != 1], [*map(used.index, order)]
    if [tokens[dim] for dim in order] != sizes:
        return None

    def labels(get: Lookup) -> Array:
        own = get(indices)[..., indexed.index(axis)].reshape([tokens[dim] for dim in used])
        return own.transpose(permutation).reshape(shape)

    def finish(x: Array) -> Array:
        back = [int(i) for i in np.argsort(permutation)]
        return x.reshape(sizes).transpose(back).reshape(node.outputs[0].type.shape)

    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return Choice(indices, labels, float(params["fill_value"]) if fills else None, finish)


def _counter(indices: Value, component: int, known: Constants) -> int:
    """The dimension along which one component of the indices counts 0, 1, 2, ..., or else -1."""
    node = indices.producer
    if node is None or node.op.primitive.name != "concatenate":
        return -1
    is_stack = all(v.type.shape == (*indices.type.shape[:-1], 1) for v in node.inputs)
    return _counts_along(node.inputs[component], known) if is_stack else -1


def _counts_along(value: Value, known: Constants) -> int:
    expression = known.expression(value)
    if expression is None:
        return -1
    grid = constants.grid(expression.shape)
    numbers = expression.at(grid)
    counting = (d for d, index in enumerate(grid) if index.size > 1 and np.all(numbers == index))
    return next(counting, -1)


def one_hot(
    x: Placed, layout: Layout, axis: int, known: Constants
) -> tuple[Choice, Sequence[rows.Step]] | None:
    """The choice that `x` marks with its only nonzero, and steps that multiply by that entry."""
    x = x.source()
    node = x.value.producer
    if node is None or rows.is_row(x, layout, axis):
        return None
    name = node.op.primitive.name
    operands = [Placed.operand(v, x.layout).source() for v in node.inputs]
    is_spelled_out = name == "select_n" and [*map(known.scalar, node.inputs[1:])] == [0, 1]
    if is_spelled_out or name in ("convert_element_type", "stop_gradient"):
        found = one_hot(operands[0], layout, axis, known)
        return found if found and not found[1] else None
    for position, wide in enumerate(operands):
        if name == "eq" and _are_classes(wide, layout[axis], known):
            given = operands[1 - position]
            if rows.is_row(given, layout, axis):
                return _marked_by(given, layout, axis), ()
        elif name in ("mul", "neg") or (name == "div" and position == 0):
            step = rows.elementwise(node, position, x.layout, layout, axis)
            if step and (found := one_hot(wide, layout, axis, known)):
                return found[0], (*found[1], step)
    return None


def _marked_by(given: Placed, layout: Layout, axis: int) -> Choice:
    shape = [1 if d == axis else axes.size(each) for d, each in enumerate(layout)]
    labels = lambda get: jnp.broadcast_to(given.arrange(get(given.value), layout), shape)
    return Choice(given.value, labels, 0.0)


def _are_classes(x: Placed, classes: axes.Axes, known: Constants) -> bool:
    if not jnp.issubdtype(x.value.type.dtype, jnp.integer):
        return False
    dim = _counts_along(x.value, known)
    return dim >= 0 and axes.leaves(x.layout[dim]) == axes.leaves(classes)
