"""Doing to one logit of each token what the program does to all of them.

A *row* array has the shape of some wide value, except that it has one class.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform.graph import Node, Value

from . import axes
from .axes import Layout, Placed
from .following import Lookup


def _select(*operands: Array) -> Array:
    return lax.select_n(*jnp.broadcast_arrays(*operands))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "neg": jnp.negative,
    "exp": jnp.exp,
    "log": jnp.log,
    "integer_pow": operator.pow,
    "select_n": _select,
    "stop_gradient": lax.stop_gradient,
}


class Step(NamedTuple):
    """One operation on a row array. If it moves the tokens, `undo` moves labels back."""

    apply: Callable[[Array, Lookup], Array]
    operands: Sequence[Value] = ()
    undo: Callable[[Array], Array] | None = None


def shape(value: Value, axis: int) -> tuple[int, ...]:
    return (*value.type.shape[:axis], 1, *value.type.shape[axis + 1 :])


def is_row(x: Placed, layout: Layout, axis: int) -> bool:
    """Whether `x` is the same for every class."""
    return set(x.axes).isdisjoint(axes.leaves(layout[axis]))


def elementwise(node: Node, position: int, own: Layout, whole: Layout, axis: int) -> Step | None:
    """`node`, if its other operands are the same for every class.

    Its result has the layout `own`, and the wide value that the step is for has `whole`.
    """
    name = node.op.primitive.name
    others = [Placed.operand(v, own).source() for i, v in enumerate(node.inputs) if i != position]
    if name not in _FUNCTIONS or not all(is_row(x, whole, axis) for x in others):
        return None
    extra = [node.op.params["y"]] if name == "integer_pow" else []

    def apply(x: Array, get: Lookup) -> Array:
        arrays = [other.arrange(get(other.value), whole) for other in others]
        arrays = [y.astype(x.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y for y in arrays]
        return _FUNCTIONS[name](*arrays[:position], x, *arrays[position:], *extra)

    return Step(apply, [other.value for other in others])


def move(node: Node, axis: int) -> tuple[Step, int] | None:
    """A slice or one of `axes.MOVES` that leaves the classes whole, and where they are after it."""
    (wide,), (result,), params = node.inputs, node.outputs, node.op.params
    old, new = wide.type.shape, result.type.shape
    name = node.op.primitive.name
    if name == "transpose":
        order = tuple(params["permutation"])
        undo = lambda y: y.transpose(np.argsort(order))
        return Step(lambda x, _: x.transpose(order), undo=undo), order.index(axis)
    if name == "slice":
        if new[axis] != old[axis] or any(stride != 1 for stride in params["strides"] or ()):
            return None
        starts, limits = params["start_indices"], list(params["limit_indices"])
        widths = [(a, n - b, 0) for a, b, n in zip(starts, limits, old, strict=True)]
        limits[axis] = 1
        undo = lambda y: lax.pad(y, jnp.zeros((), y.dtype), widths)
        return Step(lambda x, _: lax.slice(x, starts, limits), undo=undo), axis
    tokens_before = math.prod(old[:axis])
    places = [d for d, n in enumerate(new) if (n, math.prod(new[:d])) == (old[axis], tokens_before)]
    is_reordered = (name == "reshape" and params["dimensions"]) or not _is_sorted(params)
    if not places or is_reordered or wide.type.size != result.type.size:
        return None
    there, here = shape(result, places[0]), shape(wide, axis)
    return Step(lambda x, _: x.reshape(there), undo=lambda y: y.reshape(here)), places[0]


def _is_sorted(params: Mapping[str, Sequence[int]]) -> bool:
    dims = list(params.get("broadcast_dimensions", ()))
    return dims == sorted(dims)
