"""Matmuls and convolutions.

ONNX gives a matmul the dtype of its operands. So where JAX's result is wider, the operands are
widened first, and a sum that fits in float32 does not overflow in float16.
"""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxform import Op

from .graph import Graph, Rule
from .shapes import reshape, transpose
from .tools import cast, emit, in_jax, is_float, wider

_ROUNDED_TO = {
    **dict.fromkeys(("BF16_BF16_BF16", "BF16_BF16_F32"), "bfloat16"),
    **dict.fromkeys(("F16_F16_F16", "F16_F16_F32"), "float16"),
}


def _dot_general(g: Graph, op: Op, *inputs: str) -> str:
    (type_,), (contracted, batch) = op.out_types, op.params["dimension_numbers"]
    dtypes = [t.dtype for t in (type_, *op.in_types)]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    work = jnp.result_type(*floats) if floats else wider(type_.dtype)
    matrices = []
    if rounded := _ROUNDED_TO.get(getattr(op.params["precision"], "name", "")):
        pairs = zip(inputs, op.in_types, strict=True)
        inputs = tuple(g.cast(g.cast(x, rounded), t.dtype) for x, t in pairs)
    for side, (x, operand) in enumerate(zip(inputs, op.in_types, strict=True)):
        free = [a for a in range(operand.ndim) if a not in (*contracted[side], *batch[side])]
        groups = (contracted[side], free) if side else (free, contracted[side])
        x = transpose(g, cast(g, x, operand.dtype, work), (*batch[side], *groups[0], *groups[1]))
        sizes = [math.prod(operand.shape[axis] for axis in group) for group in groups]
        shape = (*(operand.shape[axis] for axis in batch[side]), *sizes)
        matrices.append(
            x if operand.ndim == len(shape) and len(free) == 1 else reshape(g, x, shape)
        )
    return cast(g, reshape(g, g.node("MatMul", *matrices), type_.shape), work, type_.dtype)


def _conv(op: Op, x: jax.Array, kernel: jax.Array) -> jax.Array:
    params, (type_,) = op.params, op.out_types
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    if not is_float(type_) or x.ndim == 2:
        raise NotImplementedError("ONNX convolves only floats, along at least one axis")
    work = jnp.result_type(type_.dtype, x.dtype)
    x, kernel = x.astype(work).transpose(lhs_spec), kernel.astype(work).transpose(rhs_spec)
    groups, split = params["feature_group_count"], params["batch_group_count"]
    if split > 1:  # The groups of the batch become groups of features.
        x = lax.collapse(x.reshape(split, -1, *x.shape[1:]).swapaxes(0, 1), 1, 3)
    edges = [tuple(pair) for pair in params["padding"]]
    if set(params["lhs_dilation"]) != {1} or not all(
        isinstance(n, int) and n >= 0 for pair in edges for n in pair
    ):
        spaced = [(*pair, d - 1) for pair, d in zip(edges, params["lhs_dilation"], strict=True)]
        x, edges = lax.pad(x, np.array(0, work), [(0, 0, 0)] * 2 + spaced), [(0, 0)] * len(edges)
    result = emit(
        "Conv",
        x,
        kernel,
        like=jax.ShapeDtypeStruct([type_.shape[axis] for axis in out_spec], work),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=[pair[end] for end in (0, 1) for pair in edges],
        group=groups * split,
    )
    return result.transpose(np.argsort(out_spec)).astype(type_.dtype)


def _ragged_dot(op: Op, x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    """A whole product for each group, of which only that group's rows are used."""
    numbers, (type_,) = op.params["ragged_dot_dimension_numbers"], op.out_types
    (ragged,), (summed, batch) = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers
    if sizes.ndim != 1 or not isinstance(sizes.size, int) or op.params["group_offset"] is not None:
        raise NotImplementedError("its groups have an offset, a symbolic number or a batch axis")
    dot = functools.partial(lax.dot_general, preferred_element_type=type_.dtype)
    ends = jnp.cumsum(sizes)

    def within(group: int, a: jax.Array, axis: int) -> jax.Array:
        rows = lax.broadcasted_iota(ends.dtype, a.shape, axis)
        return jnp.where((ends[group] - sizes[group] <= rows) & (rows < ends[group]), a, 0)

    groups = range(sizes.size)
    if ragged in batch[0]:
        return dot(x, y, (summed, batch))
    if ragged in summed[0]:
        other = summed[1][list(summed[0]).index(ragged)]
        return jnp.stack(
            [dot(within(i, x, ragged), within(i, y, other), (summed, batch)) for i in groups]
        )
    (axis,) = numbers.rhs_group_dimensions
    without = tuple((left, [d - (d > axis) for d in right]) for left, right in (summed, batch))
    place = len(batch[0]) + sum(d not in (*summed[0], *batch[0]) for d in range(ragged))
    each = (dot(x, lax.index_in_dim(y, i, axis, keepdims=False), without) for i in groups)
    return sum(
        (within(i, z, place) for i, z in enumerate(each)), jnp.zeros(type_.shape, type_.dtype)
    )


RULES: dict[str, Rule] = {
    "conv_general_dilated": in_jax(_conv),
    "dot_general": _dot_general,
    "ragged_dot_general": in_jax(_ragged_dot),
}
