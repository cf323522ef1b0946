"""Primitives that move elements to places that are known in advance."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import primitives

from .graph import Graph, Rule
from .tools import in_jax, widened

_BEFORE_START = -(2**63)


def reshape(g: Graph, x: str, shape: Any) -> str:
    return g.node("Reshape", x, g.shape(shape), allowzero=1)


def transpose(g: Graph, x: str, order: Any) -> str:
    order = [*map(int, order)]
    return x if order == sorted(order) else g.node("Transpose", x, perm=order)


def flip(g: Graph, x: str, axes: Any) -> str:
    last, end = (g.constant([value] * len(axes)) for value in (-1, _BEFORE_START))
    return g.node("Slice", x, last, end, g.constant(list(axes)), last) if axes else x


def _reshape(g: Graph, op: Op, x: str) -> str:
    return reshape(g, transpose(g, x, op.params.get("dimensions") or ()), op.out_types[0].shape)


def _broadcast(g: Graph, op: Op, x: str) -> str:
    before, after = op.in_types[0].shape, op.out_types[0].shape
    axes = op.params["broadcast_dimensions"]
    placed = dict(zip(axes, before, strict=True))
    sizes = tuple(placed.get(axis, 1) for axis in range(len(after)))
    x = reshape(g, transpose(g, x, sorted(range(len(axes)), key=axes.__getitem__)), sizes)
    return x if sizes == after else g.node("Expand", x, g.shape(after))


def _slice(g: Graph, op: Op, x: str) -> str:
    params, rank = op.params, op.in_types[0].ndim
    bounds = (
        params["start_indices"],
        params["limit_indices"],
        range(rank),
        params["strides"] or [1] * rank,
    )
    return g.node("Slice", x, *map(g.shape, bounds)) if rank else x


def _split(g: Graph, op: Op, x: str) -> Any:
    sizes = op.params["sizes"]
    return g.node("Split", x, g.shape(sizes), axis=int(op.params["axis"]), outputs=len(sizes))


def _spaced(op: Op, x: Array, fill: Array) -> Array:
    """Interior padding: each element is followed by its share. The result may be too long."""
    outer = []
    for axis, (low, high, interior) in enumerate(op.params["padding_config"]):
        if interior and x.shape[axis] != 0:
            after = [(0, interior * (i == axis + 1), 0) for i in range(x.ndim + 1)]
            x = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), fill, after), axis, axis + 2)
        outer.append((low, high, 0))
    return lax.pad(x, fill, outer)


def _pad(g: Graph, op: Op, x: str, fill: str) -> Any:
    if not op.in_types[0].ndim:
        return x
    if any(interior for _, _, interior in op.params["padding_config"]):
        (spaced,), shape = in_jax(_spaced)(g, op, x, fill), op.out_types[0].shape
        return g.node("Slice", spaced, g.constant([0] * len(shape)), g.shape(shape))
    return widened(_pad_edges)(g, op, x, fill)


def _pad_edges(g: Graph, op: Op, x: str, fill: str) -> str:
    """A runtime may crop before it pads, which differs if it crops more than there is."""
    lows, highs, _ = zip(*op.params["padding_config"], strict=True)
    added = [0 if isinstance(n, int) and n < 0 else n for n in (*lows, *highs)]
    x = g.node("Pad", x, g.shape(added), fill)
    if added == [*lows, *highs]:
        return x
    starts = [a - n for a, n in zip(added, lows, strict=False)]
    ends = [start + size for start, size in zip(starts, op.out_types[0].shape, strict=True)]
    return g.node("Slice", x, g.shape(starts), g.shape(ends))


def _iota(g: Graph, op: Op) -> str:
    (type_,), axis = op.out_types, op.params["dimension"]
    count = reshape(g, g.shape([type_.shape[axis]]), ())
    line = g.cast(g.node("Range", g.constant(0), count, g.constant(1)), type_.dtype)
    placed = reshape(g, line, [size if i == axis else 1 for i, size in enumerate(type_.shape)])
    return g.node("Expand", placed, g.shape(type_.shape))


def _zeros(op: Op) -> Array:
    return jnp.zeros(op.out_types[0].shape, op.out_types[0].dtype)


def _unstack(op: Op, x: Array) -> Any:
    axis = op.params["axis"]
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _stack(op: Op, *xs: Array) -> Any:
    axis = op.params["axis"]
    return lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(primitives.IDENTITIES - {"pvary"}, lambda g, op, *xs: xs[: len(op.outputs)]),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda g, op, *xs: g.node("Concat", *xs, axis=int(op.params["dimension"])),
    "dim_as_value": lambda g, op: g.cast(
        reshape(g, g.shape([op.params["dim"]]), ()), op.out_types[0].dtype
    ),
    **dict.fromkeys(("empty", "empty2"), in_jax(_zeros)),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda g, op, x: flip(g, x, op.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda g, op, x: reshape(g, x, op.out_types[0].shape),
    "stack": in_jax(_stack),
    "tile": lambda g, op, x: g.node("Tile", x, g.shape(op.params["reps"])),
    "transpose": lambda g, op, x: transpose(g, x, op.params["permutation"]),
    "unstack": in_jax(_unstack),
}
