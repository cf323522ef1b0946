"""Gathers and scatters, as lookups of whole rows in a matrix, with JAX's rules for bad indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op

from .graph import Graph, Rule, is_key
from .shapes import reshape
from .tools import emit, in_jax, is_float, keeping_nans, signed, unsigned

_Mode = lax.GatherScatterMode


class _Windows(NamedTuple):
    """The windows of an operand, which is seen as a matrix once its axes are put in `order`.

    Attributes:
        numbers: The rows, with the axes of the indices, then those of the window that are picked.
        fits: Where a window was in range before it was clamped. It broadcasts against `numbers`.
        window: The operand's axes that a window has, as they follow the axes of the indices.
    """

    order: list[int]
    height: Any
    width: Any
    numbers: Any
    fits: Any
    window: list[int]


def _rows(
    shape: Sequence[Any], indices: Array, sizes: Sequence[Any], numbers: Sequence[Sequence[int]]
) -> _Windows:
    indexed, dropped, batched, batched_from = numbers
    whole = [
        a
        for a, size in enumerate(shape)
        if a not in (*indexed, *dropped, *batched) and sizes[a] == size
    ]
    picked = [axis for axis in range(len(shape)) if axis not in whole]
    inner = [axis for axis in picked if axis not in (*dropped, *batched)]
    grid = (*indices.shape[:-1], *(sizes[axis] for axis in inner))
    row, fits = jnp.zeros(grid, jnp.int32), jnp.ones(grid, bool)
    for axis in picked:
        row = row * shape[axis]
        if axis in indexed:
            start = lax.index_in_dim(indices, indexed.index(axis), -1, keepdims=False)
            start = jnp.expand_dims(start, range(start.ndim, len(grid)))
            start = (
                start.astype(jnp.promote_types(start.dtype, jnp.int32))
                if start.dtype.itemsize < 4
                else start
            )
            clamped = jnp.clip(start, 0, jnp.asarray(shape[axis] - sizes[axis], start.dtype))
            row, fits = row + clamped.astype(jnp.int32), fits & (start == clamped)
        if axis in batched:
            row += lax.broadcasted_iota(jnp.int32, grid, batched_from[batched.index(axis)])
        if axis in inner:
            row += lax.broadcasted_iota(jnp.int32, grid, indices.ndim - 1 + inner.index(axis))
    height, width = (math.prod(shape[axis] for axis in axes) for axes in (picked, whole))
    return _Windows(picked + whole, height, width, row, fits, inner + whole)


def _places(rank: int, window_axes: Sequence[int], window: list[int]) -> list[int]:
    """Where each axis of the looked-up rows is, in a gather's result or a scatter's updates."""
    others = [axis for axis in range(rank) if axis not in window_axes]
    return others + [window_axes[sorted(window).index(axis)] for axis in window]


def _gather(op: Op, x: Array, indices: Array) -> Array:
    (type_,), n, sizes = op.out_types, op.params["dimension_numbers"], op.params["slice_sizes"]
    numbers = (
        n.start_index_map,
        n.collapsed_slice_dims,
        n.operand_batching_dims,
        n.start_indices_batching_dims,
    )
    rows = _rows(x.shape, indices, sizes, numbers)
    matrix = x.transpose(rows.order).reshape(rows.height, rows.width)
    like = jax.ShapeDtypeStruct((*rows.numbers.shape, rows.width), x.dtype)
    gathered = emit("Gather", matrix, rows.numbers, like=like, indices=[1])
    if op.params["mode"] == _Mode.FILL_OR_DROP:
        fill = (
            jnp.zeros_like(gathered) if is_key(x.dtype) else x.dtype.type(op.params["fill_value"])
        )
        gathered = jnp.where(rows.fits[..., None], gathered, fill)
    places = _places(type_.ndim, n.offset_dims, rows.window)
    return gathered.reshape([type_.shape[axis] for axis in places]).transpose(np.argsort(places))


_REDUCTIONS = {
    "": "none",
    "-add": "add",
    "-sub": "add",
    "-mul": "mul",
    "-min": "min",
    "-max": "max",
}


def _scatter(op: Op, x: Array, indices: Array, updates: Array) -> Array:
    kind, n, dtype = (
        op.primitive.name.removeprefix("scatter"),
        op.params["dimension_numbers"],
        x.dtype,
    )
    if not kind and op.bodies:
        raise NotImplementedError("ONNX has no scatter with a function of one's own")
    gone, spans = (*n.inserted_window_dims, *n.operand_batching_dims), iter(n.update_window_dims)
    sizes = [1 if axis in gone else updates.shape[next(spans)] for axis in range(x.ndim)]
    numbers = (
        n.scatter_dims_to_operand_dims,
        n.inserted_window_dims,
        n.operand_batching_dims,
        n.scatter_indices_batching_dims,
    )
    rows = _rows(x.shape, indices, sizes, numbers)
    # An update that is out of range goes to one more row, which is then cut off.
    is_ranked = kind in ("-min", "-max")

    def widen(a: Array) -> Array:
        if is_float(a):
            return a.astype(jnp.promote_types(dtype, jnp.float32))
        return signed(a) if is_ranked else a.astype(f"int{max(8 * dtype.itemsize, 32)}")

    def write(reduction: str, matrix: Any, updates: Array) -> Any:
        places = jnp.broadcast_to(targets.reshape(targets.size, 1), updates.shape)
        operands = matrix, places, updates
        return emit("ScatterElements", *operands, like=matrix, indices=[1], reduction=reduction)

    moved = widen(x).transpose(rows.order)
    matrix = jnp.pad(moved.reshape(rows.height, rows.width), ((0, 1), (0, 0)))
    is_clipped = op.params["mode"] == _Mode.CLIP
    targets = rows.numbers if is_clipped else jnp.where(rows.fits, rows.numbers, rows.height)
    updates = widen(updates).transpose(_places(updates.ndim, n.update_window_dims, rows.window))
    updates = (-updates if kind == "-sub" else updates).reshape(targets.size, rows.width)
    if is_ranked and is_float(x):
        sign = 1 if kind == "-max" else -1
        done = sign * keeping_nans(functools.partial(write, "max"), sign * matrix, sign * updates)
    else:
        done = write(_REDUCTIONS[kind], matrix, updates)
    done = done[: rows.height].reshape(moved.shape).transpose(np.argsort(rows.order))
    return unsigned(done, dtype) if is_ranked else done.astype(dtype)


def _dynamic_slice(g: Graph, op: Op, x: str, *starts: str) -> str:
    if not starts:
        return x
    sizes = op.out_types[0].shape
    requested = g.node(
        "Concat", *(reshape(g, g.cast(start, "int64"), (1,)) for start in starts), axis=0
    )
    last = g.shape([whole - size for whole, size in zip(op.in_types[0].shape, sizes, strict=True)])
    first = g.node("Min", g.node("Max", requested, g.constant(0)), last)
    return g.node("Slice", x, first, g.node("Add", first, g.shape(sizes)))


def _dynamic_update_slice(op: Op, x: Array, update: Any, *starts: Array) -> Any:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip") if axes else update


RULES: dict[str, Rule] = {
    **{f"scatter{kind}": in_jax(_scatter) for kind in _REDUCTIONS},
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": in_jax(_dynamic_update_slice),
    "gather": in_jax(_gather),
}
