"""Reductions with a function of the user's, and the derivatives of pooling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op

from .graph import Rule
from .tools import in_jax

# Each place in a window costs a few nodes.
_LARGEST_WINDOW = 1024


def _combined(op: Op, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    body = op.bodies[0]
    combine = functools.reduce(lambda f, _: jax.vmap(f), range(left[0].ndim), lambda *xs: body(*xs))
    return combine(*left, *right)


def _reduce(op: Op, *args: Array) -> list[Array]:
    """Neighbours are combined in pairs, until one is left."""
    axes, shape, half = op.params["dimensions"], op.out_types[0].shape, len(args) // 2
    count = math.prod(args[0].shape[axis] for axis in axes)
    if not isinstance(count, int):
        raise NotImplementedError("the size of its axis is symbolic")
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(count, *shape) for x in args[:half]]
    rows = [
        jnp.concatenate([jnp.full((1, *shape), s), x])
        for x, s in zip(rows, args[half:], strict=True)
    ]
    while (count := len(rows[0])) > 1:
        left, right = ([lax.slice_in_dim(x, i, count - count % 2, 2) for x in rows] for i in (0, 1))
        pairs = zip(_combined(op, left, right), rows, strict=True)
        rows = [jnp.concatenate([new, old[-1:]]) if count % 2 else new for new, old in pairs]
    return [x[0] for x in rows]


def _settings(op: Op, name: str) -> Sequence[int]:
    return op.params.get(name) or (1,) * op.in_types[0].ndim


def _offsets(op: Op) -> Iterator[tuple[int, ...]]:
    window, dilation = op.params["window_dimensions"], _settings(op, "window_dilation")
    if not all(isinstance(n, int) for n in window) or math.prod(window) > _LARGEST_WINDOW:
        raise NotImplementedError(f"its window is symbolic, or has over {_LARGEST_WINDOW} elements")
    return itertools.product(*(range(0, n * d, d) for n, d in zip(window, dilation, strict=True)))


def _places(op: Op, shape: Sequence[int], *arrays: Array) -> Iterator[list[Array]]:
    """For each place in the window: whether it holds an element, and that of each array."""
    edges = zip(op.params["padding"], _settings(op, "base_dilation"), strict=True)
    padding, strides = [(*pair, d - 1) for pair, d in edges], op.params["window_strides"]
    marked = jnp.ones(arrays[0].shape, bool), *arrays
    padded = [lax.pad(x, np.zeros((), x.dtype), padding) for x in marked]
    for starts in _offsets(op):
        limits = [a + (n - 1) * s + 1 for a, n, s in zip(starts, shape, strides, strict=True)]
        yield [lax.slice(x, starts, limits, strides) for x in padded]


def _reduce_window(op: Op, *args: Array) -> list[Array]:
    shape, half = op.out_types[0].shape, len(args) // 2
    totals = [jnp.full(shape, start) for start in args[half:]]
    for is_there, *elements in _places(op, shape, *args[:half]):
        pairs = zip(_combined(op, totals, elements), totals, strict=True)
        totals = [jnp.where(is_there, new, old) for new, old in pairs]
    return totals


def _winners(op: Op, shape: Sequence[int], x: Array) -> Array:
    """The place that each window selects. The first of equals wins."""
    best, place = jnp.zeros(shape, x.dtype), jnp.full(shape, -1, jnp.int32)
    for index, (is_there, element) in enumerate(_places(op, shape, x)):
        wins = is_there & ((place < 0) | ~op.params["select_prim"].bind(best, element))
        best, place = jnp.where(wins, element, best), jnp.where(wins, index, place)
    return place


def _gather_selected(op: Op, tangent: Array, x: Array) -> Array:
    shape = op.out_types[0].shape
    winners, result = _winners(op, shape, x), jnp.zeros(shape, tangent.dtype)
    for index, (_, element) in enumerate(_places(op, shape, tangent)):
        result = jnp.where(winners == index, element, result)
    return result


def _scatter_to_selected(op: Op, cotangent: Array, x: Array) -> Array:
    winners, total = _winners(op, cotangent.shape, x), jnp.zeros_like(x)
    axes = x.shape, cotangent.shape, op.params["window_strides"], op.params["padding"]
    for index, starts in enumerate(_offsets(op)):
        padding = [
            (start - low, size - (start - low) - ((count - 1) * stride + 1), stride - 1)
            for start, size, count, stride, (low, _) in zip(starts, *axes, strict=True)
        ]
        total += lax.pad(jnp.where(winners == index, cotangent, 0), np.zeros((), x.dtype), padding)
    return total


RULES: dict[str, Rule] = {
    "reduce": in_jax(_reduce),
    "reduce_window": in_jax(_reduce_window),
    "select_and_gather_add": in_jax(_gather_selected),
    "select_and_scatter_add": in_jax(_scatter_to_selected),
}
