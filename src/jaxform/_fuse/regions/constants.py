"""Formulas for the arrays that a function closes over, such as `np.tril(np.ones((n, n)))`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxform.axes import counters
from jaxform.graph import Value

from ..terms import build
from ..terms.model import Term
from ..terms.named_axes import Layout, leaves, size


def as_term(value: Value, layout: Layout, is_large: bool) -> Term | None:
    """A constant as a number, a position or a triangle, if it is one."""
    if not _is_concrete(value):
        return None
    dtype, long = value.type.dtype, [axes for axes in layout if axes]
    if not long:
        return build.scalar(np.asarray(value.constant).reshape(()), dtype)
    if _is_arange(value):
        return build.position(leaves(*layout), dtype)
    if len(long) != 2 or not is_large:
        return None
    array = np.asarray(value.constant).reshape([*map(size, long)])
    for matrix, axes in ((array, long), (array.T, long[::-1])):
        if _is_triangular(matrix):
            is_below = build.elementwise(lax.ge_p, *map(build.position, axes), dtype=bool)
            below, above = (build.scalar(x, dtype) for x in matrix[0, [0, -1]])
            return build.select(is_below, below, above)
    return None


def is_number_or_arange(value: Value) -> bool:
    return _is_concrete(value) and (not value.type.shape or _is_arange(value))


def _is_triangular(matrix: np.ndarray) -> bool:
    """Whether it has one value on and below its diagonal, and another above."""
    below, above = matrix[0, [0, -1]]
    rows = enumerate(matrix)
    return all((row[: i + 1] == below).all() and (row[i + 1 :] == above).all() for i, row in rows)


def _is_concrete(value: Value) -> bool:
    is_array = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_array and isinstance(value.type.dtype, np.dtype) and value.type.size != 0


def _is_arange(value: Value) -> bool:
    if value.constant is None or not jnp.issubdtype(value.type.dtype, jnp.integer):
        return False
    return counters.of_constant(value.constant) is not None
