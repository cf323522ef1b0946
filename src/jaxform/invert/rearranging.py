"""Operations that only move elements. Running one on the elements' numbers shows where to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform import Op
from jaxform._analysis.linearity import terms

from .cells import Cell, is_real, is_whole, mask

# These keep every element, once.
_ONE_TO_ONE = ("concatenate", "reshape", "rev", "split", "squeeze", "stack", "transpose", "unstack")


def _apply(
    op: Op, operands: Sequence[Cell | None], data: Sequence[Any], fill: Any = None
) -> list[Any]:
    by_index = {i: cell.value for i, cell in enumerate(operands) if cell}
    by_index.update(zip(terms(op), data, strict=True))
    moving = (
        op.replace(fill_value=fill) if fill is not None and op.primitive.name == "gather" else op
    )
    return moving.run(*(by_index[i] for i in range(len(operands))))


def _back(op: Op, operands: Sequence[Cell | None], results: Sequence[Any]) -> list[Any]:
    """Put elements back where they came from. That is the transpose."""
    dtype = results[0].dtype
    blanks = [jnp.zeros(op.in_types[i].shape, dtype) for i in terms(op)]
    move = lambda data: _apply(op, operands, data, 0)
    if jnp.issubdtype(dtype, jnp.inexact):
        return jax.vjp(move, blanks)[1](list(results))[0]
    return jax.linear_transpose(move, blanks)(list(results))[0]


def _recover(op: Op, operands: Any, results: Any, taken: Any, ildj: bool) -> list[tuple[Any, Any]]:
    """The value and the shares of each moved operand, from the `taken` elements of the results."""
    cells = [
        c or Cell(jnp.zeros(t.shape, t.dtype)) for c, t in zip(results, op.out_types, strict=True)
    ]

    def back(arrays: list[Array]) -> list[Any]:
        pairs = zip(taken, map(jnp.asarray, arrays), strict=True)
        return _back(
            op, operands, [x if np.all(t) else jnp.where(t, x, jnp.zeros_like(x)) for t, x in pairs]
        )

    values = back([cell.value for cell in cells])
    has_shares = ildj and any(cell.ildj is not None for cell in cells)
    shares = back([cell.shares for cell in cells]) if has_shares else [None] * len(values)
    return list(zip(values, shares, strict=True))


def rule(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> tuple[Any, Any] | None:
    data, learnt = terms(op), list(operands)
    if not any((*(operands[i] for i in data), *results)):
        return None
    indices = [cell for i, cell in enumerate(operands) if i not in data]
    if all(map(is_whole, results)) and op.primitive.name in _ONE_TO_ONE:
        recovered = _recover(op, operands, results, [True] * len(results), ildj)
        return [Cell(value, None, shares) for value, shares in recovered], results
    if not all(cell is not None and cell.is_constant for cell in indices):
        return _permutation(op, operands, results, ildj) if all(map(is_whole, indices)) else None

    shapes = [op.in_types[i].shape for i in data]
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def unflatten(flat: np.ndarray) -> list[np.ndarray]:
        return [x.reshape(s) for x, s in zip(np.split(flat[:-1], ends[:-1]), shapes, strict=True)]

    # The last number is for an element that comes from no operand.
    with jax.ensure_compile_time_eval():
        numbers = unflatten(np.arange(ends[-1] + 1, dtype=np.int32))
        sources = [np.asarray(x) for x in _apply(op, operands, numbers, int(ends[-1]))]
    known = np.concatenate(
        [*(mask(operands[i], s).ravel() for i, s in zip(data, shapes, strict=True)), [True]]
    )

    made: list[Any] = [None] * len(results)
    if any(
        (known[s] & ~mask(cell, s.shape)).any() for s, cell in zip(sources, results, strict=True)
    ):
        filled = [
            operands[i].value if operands[i] else jnp.zeros(s, op.in_types[i].dtype)
            for i, s in zip(data, shapes, strict=True)
        ]
        made = [
            Cell.of(x, known[s]) for x, s in zip(_apply(op, operands, filled), sources, strict=True)
        ]

    taken, new = [], np.zeros_like(known)
    for source, cell in zip(sources, results, strict=True):
        useful = np.flatnonzero(mask(cell, source.shape) & ~known[source] & ~new[source])
        numbers_found, first = np.unique(source.ravel()[useful], return_index=True)
        new[numbers_found] = True
        taken.append(np.zeros(source.shape, bool))
        taken[-1].flat[useful[first]] = True
    if new.any():
        recovered = _recover(op, operands, results, taken, ildj)
        for i, (value, shares), where in zip(data, recovered, unflatten(new), strict=True):
            learnt[i] = Cell.of(value, where, shares)
    return learnt, made


def _permutation(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    """A gather by traced indices. If they are no permutation, what they miss comes back as NaN."""
    before, (after, *_) = op.in_types[0], op.out_types
    if (
        op.primitive.name != "gather"
        or not is_whole(results[0])
        or before.size != after.size
        or not is_real(before)
    ):
        return None
    ((value, shares),) = _recover(op, operands, results, [True], ildj)
    (hits,) = _back(op, operands, [jnp.ones(after.shape, jnp.float32)])
    return [Cell(jnp.where(hits == 1, value, jnp.nan), None, shares), *operands[1:]], results
