"""Reductions, running totals, rankings and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxform import Op

from .graph import Graph, Rule
from .tools import emit, in_jax, is_float, keeping_nans, signed, widened


def _reduce(op_type: str) -> Rule:
    def rule(g: Graph, op: Op, x: str) -> str:
        axes = list(op.params["axes"])
        return g.node(op_type, x, g.constant(axes), keepdims=0) if axes else x

    return widened(rule)


def _is_long(type_: ShapedArray, axes: Sequence[int], *, is_running: bool = False) -> bool:
    """Whether a runtime would lose digits. It adds one by one, but for a total of the last axes."""
    terms = math.prod(type_.shape[axis] for axis in axes)
    is_last = not is_running and min(axes, default=type_.ndim) == type_.ndim - len(axes)
    return not isinstance(terms, int) or terms > (2**14 if is_last else 2**8)


def _total(op_type: str, running: Any, start: int) -> Rule:
    """A runtime may add integers as doubles, and saturate. JAX wraps, as a running total does."""

    def by_running(op: Op, x: Array) -> Array:
        axes, shape = op.params["axes"], op.out_types[0].shape
        moved = jnp.moveaxis(x, axes, range(len(axes)))
        rows = moved.reshape(math.prod(moved.shape[: len(axes)]), *shape)
        return running(jnp.pad(rows, [(1, 0)] + [(0, 0)] * len(shape), constant_values=start))[-1]

    def rule(g: Graph, op: Op, x: str) -> Any:
        (type_,) = op.in_types
        if is_float(type_) and op_type == "ReduceSum" and _is_long(type_, op.params["axes"]):
            return g.cast(str(_reduce(op_type)(g, op, g.cast(x, "float64"))), type_.dtype)
        if is_float(type_):
            return _reduce(op_type)(g, op, x)
        if op_type == "ReduceSum" and type_.dtype.itemsize <= 4:
            axes = g.constant(list(op.params["axes"]))
            total = g.node(op_type, g.cast(x, "int64"), axes, keepdims=0, noop_with_empty_axes=1)
            return g.cast(total, type_.dtype)
        return in_jax(by_running)(g, op, x)

    return rule


def _extreme(op_type: str) -> Rule:
    def rule(g: Graph, op: Op, x: str) -> Any:
        """A runtime may pass over a NaN, and JAX does not."""
        result = _reduce(op_type)(g, op, x)
        if not is_float(op.in_types[0]):
            return result
        restore = lambda x, y: jnp.where(jnp.any(x != x, op.params["axes"]), jnp.nan, y)
        return g.inline(restore, (*op.in_types, *op.out_types), x, str(result))

    return rule


def _of_booleans(test: Any) -> Rule:
    def rule(g: Graph, op: Op, x: str) -> Any:
        if op.in_types[0].dtype != jnp.bool_:
            raise NotImplementedError("ONNX has no bitwise reduction")
        return in_jax(lambda op, x: test(x, op.params["axes"]))(g, op, x)

    return rule


def _position(op_type: str) -> Rule:
    def rule(op: Op, x: Array) -> Array:
        (axis,), (type_,) = op.params["axes"], op.out_types

        def find(op_type: str, x: Array) -> Any:
            return emit(op_type, x, like=type_, axis=axis, keepdims=0)

        if not is_float(x):
            return find(op_type, signed(x))
        is_nan = x != x  # The first NaN wins.
        return jnp.where(
            is_nan.any(axis), find("ArgMax", is_nan.astype(jnp.int32)), find(op_type, x)
        )

    return in_jax(rule)


def _cumsum(g: Graph, op: Op, x: str) -> str:
    (type_,), axis = op.in_types, op.params["axis"]
    is_wide = is_float(type_) and _is_long(type_, [axis], is_running=True)
    terms = g.cast(x, "float64") if is_wide else x
    totals = g.node("CumSum", terms, g.constant(axis), reverse=int(op.params["reverse"]))
    return g.cast(totals, type_.dtype) if is_wide else totals


def _cumulative(combine: Any) -> Rule:
    def rule(op: Op, x: Array) -> Array:
        if not isinstance(x.shape[op.params["axis"]], int):
            raise NotImplementedError("the size of its axis is symbolic")
        return lax.associative_scan(combine, x, op.params["reverse"], op.params["axis"])

    return in_jax(rule)


def _ranked(keys: Array, count: int, axis: int, *, largest: bool) -> Array:
    """The positions of the first `count` elements in order. Equal ones keep their order."""
    keys = keys.astype(jnp.float32 if keys.dtype == jnp.bfloat16 else keys.dtype)
    shape = (*keys.shape[:axis], count, *keys.shape[axis + 1 :])
    like = jax.ShapeDtypeStruct(shape, jnp.int32)
    return emit(
        "TopK",
        signed(keys),
        jnp.full(1, count),
        like=like,
        indices=[1],
        axis=axis,
        largest=int(largest),
    )


def _taken(x: Array, order: Array, axis: int) -> Array:
    like = jax.ShapeDtypeStruct(order.shape, x.dtype)
    return emit("GatherElements", x, order, like=like, indices=[1], axis=axis)


def _beyond_finite(x: Array) -> Array:
    """2 for a NaN, 1 for infinity and 0 otherwise. A runtime's own order has no place for NaN."""
    return jnp.where(x != x, 2, x == jnp.inf).astype(jnp.int32)


def _largest(x: Array, count: int, axis: int) -> Array:
    """The first NaNs and infinities, and then the largest of the rest. It sorts no whole row."""
    if not is_float(x):
        return _ranked(x, count, axis, largest=True)
    kinds, first = (
        _beyond_finite(x),
        functools.partial(_ranked, count=count, axis=axis, largest=True),
    )
    special, plain = first(kinds), first(jnp.where(kinds > 0, jnp.inf, x))
    is_right = _taken(kinds, special, axis) > 0, _taken(kinds, plain, axis) == 0
    return _taken(
        jnp.concatenate([special, plain], axis), first(jnp.concatenate(is_right, axis)), axis
    )


def _top_k(op: Op, x: Array) -> tuple[Array, Array]:
    axis = op.params.get("axis", -1) % x.ndim
    order = _largest(x, op.params["k"], axis)
    return _taken(x, order, axis), order.astype(op.out_types[1].dtype)


def _approx_top_k(op: Op, x: Array) -> tuple[Array, Array]:
    """The exact answer is a valid one."""
    axis = op.params["reduction_dimension"] % x.ndim
    count, keys = op.out_types[0].shape[axis], jnp.where(x != x, jnp.inf, x)
    order = _ranked(keys, count, axis, largest=op.params["is_max_k"])
    return _taken(x, order, axis), order.astype(op.out_types[1].dtype)


def _sort(op: Op, *arrays: Array) -> Sequence[Array]:
    """Stable sorts, from the last key to the first. One more pass puts NaN after infinity."""
    axis = op.params["dimension"]
    passes = (lambda x: x != x, lambda x: jnp.where(x != x, jnp.inf, x))
    for i in reversed(range(op.params["num_keys"])):
        for key in passes if is_float(arrays[i]) else (jnp.asarray,):
            order = _ranked(key(arrays[i]), arrays[i].shape[axis], axis, largest=False)
            arrays = tuple(_taken(x, order, axis) for x in arrays)
    return arrays


def _pool(kind: str, op: Op, x: Array) -> Any:
    params, (type_,) = op.params, op.out_types
    window, strides, dilation = (
        params[k] for k in ("window_dimensions", "window_strides", "window_dilation")
    )
    if kind == "min":
        return -_pool("max", op, -x) if is_float(x) else ~_pool("max", op, ~x)
    least = -np.inf if is_float(x) else x.dtype != bool and jnp.iinfo(x.dtype).min
    padding = [
        (*edges, d - 1) for edges, d in zip(params["padding"], params["base_dilation"], strict=True)
    ]
    x = lax.pad(x, np.array(0 if kind == "sum" else least, x.dtype), padding)
    axes = [axis for axis in range(x.ndim) if (window[axis], strides[axis]) != (1, 1)]
    if not (1 <= len(axes) <= 3 and is_float(x) and set(dilation) == {1}):
        return _by_slices(jnp.add if kind == "sum" else jnp.maximum, op, x)
    order = [axis for axis in range(x.ndim) if axis not in axes] + axes
    count = math.prod(x.shape[axis] for axis in order[: -len(axes)])
    images = x.transpose(order).reshape(count, 1, *(x.shape[axis] for axis in axes))
    pool = functools.partial(
        emit,
        "AveragePool" if kind == "sum" else "MaxPool",
        like=jax.ShapeDtypeStruct((count, 1, *(type_.shape[axis] for axis in axes)), x.dtype),
        kernel_shape=[window[axis] for axis in axes],
        strides=[strides[axis] for axis in axes],
    )
    pooled = pool(images) * math.prod(window) if kind == "sum" else keeping_nans(pool, images)
    return pooled.reshape([type_.shape[axis] for axis in order]).transpose(np.argsort(order))


def _by_slices(combine: Any, op: Op, x: Array) -> Any:
    """One axis at a time, with a slice for each place in the window."""
    settings = (op.params[k] for k in ("window_dimensions", "window_strides", "window_dilation"))
    for axis, (size, window, stride, step) in enumerate(
        zip(op.out_types[0].shape, *settings, strict=True)
    ):
        starts = range(0, window * step, step)
        parts = (lax.slice_in_dim(x, s, s + (size - 1) * stride + 1, stride, axis) for s in starts)
        x = functools.reduce(combine, parts)
    return x


RULES: dict[str, Rule] = {
    "approx_top_k": in_jax(_approx_top_k),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "cummax": _cumulative(jnp.maximum),
    "cummin": _cumulative(jnp.minimum),
    "cumprod": _cumulative(jnp.multiply),
    "cumsum": widened(_cumsum),
    "reduce_and": _of_booleans(lambda x, axes: jnp.sum(~x, axes, jnp.int32) == 0),
    "reduce_max": _extreme("ReduceMax"),
    "reduce_min": _extreme("ReduceMin"),
    "reduce_or": _of_booleans(lambda x, axes: jnp.sum(x, axes, jnp.int32) > 0),
    "reduce_prod": _total("ReduceProd", lax.cumprod, 1),
    "reduce_sum": _total("ReduceSum", lax.cumsum, 0),
    "reduce_window_max": in_jax(functools.partial(_pool, "max")),
    "reduce_window_min": in_jax(functools.partial(_pool, "min")),
    "reduce_window_sum": in_jax(functools.partial(_pool, "sum")),
    "sort": in_jax(_sort),
    "top_k": in_jax(_top_k),
}
