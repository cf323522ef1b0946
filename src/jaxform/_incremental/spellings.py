"""Rewriting an operation as others that the later passes have rules for, or that keep less.

Each rule gives a function of the operation's operands, or None to leave it as it is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform.axes import Location, signature
from jaxform.axes.locations import Run
from jaxform.graph import Node, Value

from . import shifts
from .folding import Constants

Rewrite = Callable[..., Sequence[Array]]
# The value that a pool pads its operand with.
_PADDING = {"reduce_window_max": -np.inf, "reduce_window_min": np.inf}
_COPIES = VIEWS | HINTS | {"convert_element_type", "tile"}


def rewritten(node: Node, dims: Sequence[set[int]], constants: Constants) -> Rewrite | None:
    """`dims` has the dimensions of each operand that hold the sequence, counted from the end."""
    name = node.op.primitive.name
    if name == "dynamic_slice":
        return _slice_at_constants(node, constants)
    if not any(dims):
        return None
    if name == "dot_general":
        return _without_repeats(node)
    if name == "split" and node.op.params["axis"] - node.inputs[0].type.ndim in dims[0]:
        return _slices(node)
    if name == "pad":
        return _concatenation(node, dims[0])
    return _padded_first(node, dims[0]) if shifts.windows(node) else None


def _slice_at_constants(node: Node, constants: Constants) -> Rewrite | None:
    starts = [x for x in map(constants.get, node.inputs[1:]) if x is not None]
    sizes, shape = node.op.params["slice_sizes"], node.inputs[0].type.shape
    if len(starts) < len(shape):
        return None
    clipped = np.clip(starts, 0, np.subtract(shape, sizes))
    return lambda x, *_: [lax.slice(x, clipped.tolist(), np.add(clipped, sizes).tolist())]


def _slices(split: Node) -> Rewrite:
    edges = [
        *itertools.pairwise(itertools.accumulate(map(int, split.op.params["sizes"]), initial=0))
    ]
    return lambda x: [lax.slice_in_dim(x, *pair, axis=split.op.params["axis"]) for pair in edges]


def _concatenation(pad: Node, dims: set[int]) -> Rewrite | None:
    config = [*pad.op.params["padding_config"]]
    if not np.any(config):  # `jnp.pad` makes these. Its copies would each get a store.
        return lambda x, _: [x]
    padded = {dim: config[dim][:2] for dim in dims if any(config[dim]) and not config[dim][2]}
    for dim in padded:
        config[dim] = 0, 0, 0

    def rewrite(x: Array, fill: Array) -> list[Array]:
        for dim, edges in padded.items():
            x = _padded(x, fill, dim, *edges)
        return [lax.pad(x, fill, config) if np.any(config) else x]

    return rewrite if padded else None


def _padded(x: Array, fill: Array, dim: int, low: int, high: int) -> Array:
    dim += x.ndim
    if min(low, high) < 0:
        x = lax.slice_in_dim(x, max(-low, 0), x.shape[dim] + min(high, 0), axis=dim)
    before, after = (
        [lax.broadcast(fill, (*x.shape[:dim], n, *x.shape[dim + 1 :]))] if n > 0 else []
        for n in (low, high)
    )
    return lax.concatenate([*before, x, *after], dim)


def _padded_first(node: Node, dims: set[int]) -> Rewrite | None:
    """A convolution or a pool, with its padding along the sequence made by a concatenation."""
    op, padding = node.op, [*node.op.params["padding"]]
    windows = (x for x in shifts.windows(node) if x.dim in dims and not x.is_strided)
    padded = {x: padding[x.number] for x in windows if any(padding[x.number])}
    for window in padded:
        padding[window.number] = 0, 0

    def rewrite(x: Array, *others: Array) -> list[Array]:
        fill = jnp.asarray(_PADDING.get(op.primitive.name, 0.0)).astype(x.dtype)
        for window, edges in padded.items():
            x = _padded(x, fill, window.dim, *edges)
        return op.bind(x, *others, padding=tuple(padding))

    return rewrite if padded else None


def _without_repeats(matmul: Node) -> Rewrite | None:
    """A matmul that reads each group's keys once, and not once for each of its heads."""
    _, batch = matmul.op.params["dimension_numbers"]
    for side, value in enumerate(matmul.inputs):
        for at in _repeats(value):
            if at.dim + value.type.ndim in batch[side]:
                index = batch[side].index(at.dim + value.type.ndim)
                return lambda *xs: [_grouped(matmul, xs, side, index, at)]
    return None


def _repeats(value: Value) -> list[Location]:
    """The axes along which a value has been broadcast."""
    node = value.producer
    if node is None or node.op.primitive.name not in _COPIES:
        return []
    of_node = signature(node.op) if len(node.inputs) == 1 else None
    if of_node is None:
        return []
    alignments = (of_node.align(0, at) for at in _repeats(node.inputs[0]))
    found = [each[1] for each in alignments if each and each[1]]
    if node.op.primitive.name == "broadcast_in_dim":
        new = (d for d, n in enumerate(value.type.shape) if n > 1 and d not in of_node.labels(0))
        found += [Location.along(value.type.shape, dim) for dim in new]
    for dim, copies in enumerate(node.op.params.get("reps", ())):
        each = Run(node.inputs[0].type.shape[dim], copies)
        found += [Location.within(value.type.shape, dim, each)] if copies > 1 else []
    return found


def _grouped(matmul: Node, xs: Sequence[Array], side: int, index: int, at: Location) -> Array:
    """The repeats leave one operand, and become a free dimension of the other."""
    summed, batch = matmul.op.params["dimension_numbers"]
    operands = []
    for i, x in enumerate(xs):
        dim = batch[i][index]
        x = x.reshape(*x.shape[:dim], at.outer, at.length, at.inner, *x.shape[dim + 1 :])
        x = lax.index_in_dim(x, 0, dim + 1, False) if i == side else jnp.moveaxis(x, dim + 1, -1)
        operands.append(lax.collapse(x, dim, dim + 2))
    (result,) = matmul.op.bind(*operands)
    # The new dimension is the last free one of its operand.
    new = result.ndim - 1 if side == 0 else xs[0].ndim - len(summed[0])
    result = jnp.moveaxis(result, new, index + 1)
    leading, trailing = result.shape[:index], result.shape[index + 2 :]
    result = result.reshape(*leading, at.outer, at.inner, at.length, *trailing)
    return result.swapaxes(index + 1, index + 2).reshape(*leading, math.prod(at[1:]), *trailing)
