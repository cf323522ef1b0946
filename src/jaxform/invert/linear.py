"""Linear maps that mix elements: products and solves with a known matrix, and accumulations."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op

from .cells import Cell, is_real, is_whole, mask


def dot_general(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    (result,), unknown = results, [i for i in (0, 1) if not is_whole(operands[i])]
    if (
        not is_whole(result)
        or len(unknown) != 1
        or not jnp.issubdtype(op.out_types[0].dtype, jnp.inexact)
    ):
        return None
    (side,), (contracted, batch) = unknown, op.params["dimension_numbers"]
    shapes = [type_.shape for type_ in op.in_types]
    free = [
        [a for a in range(len(shapes[i])) if a not in (*contracted[i], *batch[i])] for i in (0, 1)
    ]

    def size(i: int, axes: Any) -> int:
        return math.prod(shapes[i][axis] for axis in axes)

    other = 1 - side
    stack, terms = size(0, batch[0]), size(0, contracted[0])
    if size(other, free[other]) != terms:
        return None
    wide = jnp.promote_types(op.out_types[0].dtype, jnp.float32)
    matrix = jnp.transpose(operands[other].value, (*batch[other], *free[other], *contracted[other]))
    matrix = matrix.reshape(stack, terms, terms).astype(wide)
    order = (*batch[side], *contracted[side], *free[side])

    def columns(y: Array) -> Array:
        """`y` as `matrix @ x`, with a column for each vector."""
        y = jnp.reshape(y, (stack, size(0, free[0]), size(1, free[1]))).astype(wide)
        return y.mT if side == 0 else y

    def as_operand(x: Array) -> Array:
        return x.reshape([shapes[side][axis] for axis in order]).transpose(np.argsort(order))

    x, shares = jnp.linalg.solve(matrix, columns(result.value)), None
    if ildj:
        total = (
            columns(result.shares).sum(1, keepdims=True)
            - jnp.linalg.slogdet(matrix)[1][:, None, None]
        )
        shares = as_operand(jnp.broadcast_to(total / terms, x.shape))
    learnt = list(operands)
    learnt[side] = Cell(as_operand(x).astype(op.in_types[side].dtype), None, shares)
    return learnt, results


def triangular_solve(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    (known, _), (result,), params = operands, results, op.params
    if not (is_whole(known) and is_whole(result)):
        return None
    matrix = (jnp.tril if params["lower"] else jnp.triu)(known.value)
    if params["unit_diagonal"]:
        matrix = jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), 1, matrix)
    matrix = matrix.mT if params["transpose_a"] else matrix
    matrix = matrix.conj() if params["conjugate_a"] else matrix
    factors = (matrix, result.value) if params["left_side"] else (result.value, matrix)
    shares = None
    if ildj:
        own = jnp.log(jnp.abs(jnp.diagonal(matrix, 0, -2, -1)))
        shares = result.shares + jnp.expand_dims(own, -1 if params["left_side"] else -2)
    return [known, Cell(jnp.matmul(*factors, precision="highest"), None, shares)], results


def accumulate(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    """`x.at[indices].add(updates)` and its kin. The updates often depend on the rest of `x`."""
    (x, indices, updates), (y,), (type_,) = operands, results, op.out_types
    is_matmul = op.primitive.name == "scatter-mul"
    if not (is_whole(indices) and is_real(type_)):
        return None
    if is_whole(updates) and y is not None:
        neutral = jnp.full(type_.shape, is_matmul, type_.dtype)
        (change,) = op.run(neutral, indices.value, updates.value)
        value = y.value / change if is_matmul else y.value - change
        shares = y.shares - jnp.log(jnp.abs(change)) if is_matmul and ildj else y.ildj
        return [Cell.of(value, mask(y, type_.shape), shares), indices, updates], results
    if not indices.is_constant:
        return None
    with jax.ensure_compile_time_eval():
        ones, zeros = jnp.ones(type_.shape), jnp.zeros(op.in_types[2].shape)
        numbers, mode = op.params["dimension_numbers"], op.params["mode"]
        is_same = np.asarray(lax.scatter_min(ones, indices.value, zeros, numbers, mode=mode)) > 0

    def untouched(cell: Any, shares: Any) -> Any:
        known = is_same & mask(cell, type_.shape)
        return cell and Cell.of(jnp.where(known, cell.value, 0), known, shares)

    return [untouched(y, y and y.ildj), indices, updates], [untouched(x, None)]


def cumsum(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    (result,) = results
    if not is_whole(result):
        return None
    shift = [(0, 0, 0)] * op.out_types[0].ndim
    shift[op.params["axis"]] = (-1, 1, 0) if op.params["reverse"] else (1, -1, 0)
    before = lax.pad(result.value, jnp.zeros((), op.out_types[0].dtype), shift)
    return [Cell(result.value - before, None, result.ildj)], results
