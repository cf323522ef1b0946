"""Elementwise operations, on arrays of which only some elements may be known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxform import Op
from jaxform._common.functions import is_jaxs

from . import formulas, slopes
from .cells import Cell, is_real, is_whole, mask


def _pick(x: Array, where: np.ndarray) -> Any:
    """Only the chosen elements are computed on, so that no others put a NaN in a gradient."""
    if not jnp.ndim(x):
        return x
    return x if where.all() else jnp.broadcast_to(x, where.shape)[where]


def _put(x: Any, where: np.ndarray) -> Any:
    if where.all():
        return jnp.broadcast_to(x, where.shape)
    return jnp.zeros(where.shape, x.dtype).at[where].set(x, unique_indices=True)


def _zeros_of(op: Op, cell: Cell | None) -> np.ndarray:
    """Where a constant factor is zero. That is how a masked coupling layer splits its input."""
    is_factor = op.primitive.name == "mul" and cell is not None and cell.is_constant
    return np.broadcast_to(is_factor and np.asarray(cell.value) == 0, op.out_types[0].shape)  # type: ignore[union-attr]


def forward(op: Op, operands: Sequence[Any], result: Cell | None) -> Cell | None:
    (type_,) = op.out_types
    where = np.logical_and.reduce([mask(cell, type_.shape) for cell in operands])
    known = np.logical_or.reduce([where, *(_zeros_of(op, cell) for cell in operands)])
    if not (known & ~mask(result, type_.shape)).any():
        return None
    if not where.any():
        return Cell.of(jnp.zeros(type_.shape, type_.dtype), known)
    (value,) = op.run(*(_pick(jnp.broadcast_to(c.value, type_.shape), where) for c in operands))
    return Cell.of(_put(value, where), known)


def formulas_for(op: Op) -> Sequence[formulas.Formula]:
    name = op.primitive.name
    if op.bodies:
        candidates = formulas.BY_CALL.get(op.name or "", ())
        return candidates if candidates and is_jaxs(op) else ()
    before, after = op.in_types[0], op.out_types[0]
    if name == "convert_element_type":
        is_lossless = is_real(after) or (
            not is_real(before) and np.can_cast(before.dtype, after.dtype)
        )
        return formulas.BY_PRIMITIVE[name] if is_lossless and before.dtype.kind != "c" else ()
    if name not in ("add", "sub", "neg") and not jnp.issubdtype(after.dtype, jnp.inexact):
        return ()
    return () if op.params.get("y") == 0 else formulas.BY_PRIMITIVE.get(name, ())


def backward(op: Op, operands: Sequence[Any], result: Cell, ildj: bool) -> list[Cell | None]:
    shape = op.out_types[0].shape
    learnt: list[Cell | None] = [None] * len(operands)
    choices = list(enumerate(formulas_for(op)[: len(operands)]))
    is_twice = len(operands) == 2 and op.inputs[0] is op.inputs[1]
    if is_twice:
        choices = [
            (0, f)
            for name, f in formulas.OF_ITSELF.items()
            if name == op.primitive.name and choices
        ]
    for i, formula in choices:
        if is_whole(operands[i]):
            continue
        others = [] if is_twice else [cell for k, cell in enumerate(operands) if k != i]
        usable = (mask(cell, shape) & ~_zeros_of(op, cell) for cell in others)
        where = np.logical_and.reduce([mask(result, shape), ~mask(operands[i], shape), *usable])
        where = _first_of_each(np.asarray(where), op.in_types[i].shape)
        if where.any():
            extra = [_pick(cell.value, where) for cell in others]
            extra += [op.params["y"]] if op.primitive.name == "integer_pow" else []
            learnt[i] = _undo(formula, extra, result, where, op.in_types[i], ildj)
    return learnt


def _spread_axes(shape: tuple[int, ...], operand_shape: tuple[int, ...]) -> tuple[int, ...]:
    operand_shape = (1,) * (len(shape) - len(operand_shape)) + operand_shape
    return tuple(axis for axis, size in enumerate(shape) if operand_shape[axis] != size)


def _first_of_each(where: np.ndarray, operand_shape: tuple[int, ...]) -> np.ndarray:
    """An operand that is broadcast is recovered from only one of the results that it goes into."""
    for axis in _spread_axes(where.shape, operand_shape):
        where = where & (where.cumsum(axis) == 1)
    return where


def _undo(
    formula: Callable[..., Any],
    extra: list[Array],
    result: Cell,
    where: np.ndarray,
    type_: ShapedArray,
    ildj: bool,
) -> Cell | None:
    y, shares = _pick(jnp.asarray(result.value), where), None
    if ildj and is_real(y):
        wide = jnp.promote_types(y.dtype, jnp.float32)  # A slope can overflow half precision.
        y, *extra = (jnp.asarray(a, wide) if is_real(a) else a for a in (y, *extra))
        x, slope = jax.jvp(lambda y: formula(y, *extra), (y,), (jnp.ones_like(y),))
        stable, before = slopes.OF_FORMULA.get(formula), _pick(result.shares, where)
        log_slope = stable(y, *extra) if stable else jnp.log(jnp.abs(slope))
        shares = before + jnp.broadcast_to(log_slope, jnp.shape(x)).astype(before.dtype)
    else:
        x = formula(y, *extra)
    x = x if is_real(type_) or not is_real(x) else jnp.round(x)
    x = (x if type_.dtype.kind == "c" else x.real).astype(type_.dtype)
    axes = _spread_axes(where.shape, type_.shape)

    def place(values: Any) -> Any:
        whole = _put(values, where)
        return (whole.sum(axes, values.dtype) if axes else whole).reshape(type_.shape)

    known = where.any(axes).reshape(type_.shape)
    return Cell.of(place(x), known, None if shares is None else place(shares))
