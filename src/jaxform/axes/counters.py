"""Recognising the indices that only count, as `arange(n)` does in `x[arange(n), labels]`.

Such an index does not mix the rows that it names. It says that they run together with those of
the other indices. JAX puts it through a test for negative indices, some broadcasts and a
concatenation before the gather reads it, so it is followed through those.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.typing import ArrayLike

from jaxform import Op
from jaxform._analysis.primitives import IDENTITIES, VIEWS
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Value

from . import table
from .locations import Location

# A narrower integer might wrap.
_INDEX_TYPES = jnp.int32, jnp.int64, jnp.uint32, jnp.uint64
# Indexing puts about half as many operations between an `arange` and its gather.
_MOST_STEPS = 16


class Counter(NamedTuple):
    """An integer array that is `arange(n)` along one dimension.

    Attributes:
        dims: That dimension. An array of index vectors has one for each component of the vector,
            or None for a component that does not count.
        is_false: The array is instead all false, as `arange(n) < 0` is.
    """

    dims: tuple[int | None, ...]
    is_false: bool = False


_FALSE = Counter((), is_false=True)
# What each operand of an operation counts along, if anything.
Counters = Sequence[Counter | None]


def of_constant(x: ArrayLike) -> Counter | None:
    if isinstance(x, jax.core.Tracer) or not jnp.ndim(x) or not jnp.size(x):
        return None
    dtype = jax.typeof(x).dtype
    if dtype == jnp.bool:
        return None if np.any(np.asarray(x)) else _FALSE
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    array = np.asarray(x)
    dim = int(np.argmax(array.shape))
    return Counter((dim,)) if np.array_equal(array.ravel(), np.arange(array.shape[dim])) else None


def of_result(op: Op, operands: Counters) -> Counter | None:
    """What an operation's result counts along, if it has one result and that counts."""
    name = op.primitive.name
    if len(op.outputs) != 1 or not (name == "iota" or any(operands)):
        return None
    (result,) = op.out_types
    if name == "iota":
        return Counter((op.params["dimension"],)) if result.dtype in _INDEX_TYPES else None
    if name == "select_n":  # The index was not negative, so it is chosen as it is.
        is_whole = op.in_types[1].shape == result.shape
        return operands[1] if operands[0] == _FALSE and is_whole else None
    if name in IDENTITIES:
        return operands[0]
    if name == "convert_element_type":
        return operands[0] if result.dtype in _INDEX_TYPES else None
    dims = [*map(_only_dimension, operands)]
    if _joins_components(op):
        return Counter(tuple(dims))
    if dims[0] is None:
        return None
    if name == "lt":
        bound = op.inputs[1]
        return _FALSE if type(bound) is Literal and not np.any(bound.val) else None
    return _moved(op, dims[0]) if name in VIEWS else None


def of_values(values: Sequence[Value]) -> Counters:
    """What each of some values of a graph counts along."""

    @functools.cache
    def of_value(value: Value, steps_left: int) -> Counter | None:
        node = value.producer
        if node is None:
            return None if value.constant is None else of_constant(value.constant)
        if not steps_left or has_inexact_dtype(value.type):
            return None
        return of_result(node.op, [of_value(v, steps_left - 1) for v in node.inputs])

    return [of_value(value, _MOST_STEPS) for value in values]


def of_indices(op: Op, operands: Counters) -> Sequence[int | None]:
    """For a gather or a scatter, the dimension along which each component of the index counts."""
    indices = operands[1] if len(operands) > 1 else None
    if indices is None or indices.is_false or op.in_types[1].shape[-1:] != (len(indices.dims),):
        return ()
    return indices.dims


def _only_dimension(counter: Counter | None) -> int | None:
    return counter.dims[0] if counter and len(counter.dims) == 1 else None


def _joins_components(op: Op) -> bool:
    """Whether each operand becomes one index along the last dimension."""
    last = op.out_types[0].ndim - 1
    if op.primitive.name == "concatenate" and op.params["dimension"] == last:
        return all(type_.shape[-1] == 1 for type_ in op.in_types)
    return op.primitive.name == "stack" and op.params["axis"] == last


def _moved(op: Op, dim: int) -> Counter | None:
    signature = table.of_primitive(op)
    alignment = signature and signature.align(0, Location.along(op.in_types[0].shape, dim))
    moved = alignment[-1] if alignment else None
    if moved is None or moved.outer != 1 or moved.inner != 1:
        return None
    return Counter((op.out_types[0].ndim + moved.dim,))
