"""Following the examples through one operation, from any operand or result to the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.typing import ArrayLike

from jaxform import Op
from jaxform._analysis import dimensions
from jaxform._analysis.primitives import IDENTITIES

from .. import random_bits
from .grid import Position

# Where the examples are in each operand, and then in each result. None stands for a whole array.
Alignment = tuple[Position | None, ...]


class Counter(NamedTuple):
    """An integer array that is `arange(n)` along one dimension.

    Attributes:
        dims: That dimension. If there are several, each is for one index along the last dimension.
        is_false: The array is instead all false, as `arange(n) < 0` is, which indexing computes.
    """

    dims: tuple[int | None, ...]
    is_false: bool = False


def align(
    op: Op, array: int, position: Position, counters: Sequence[Counter | None] = ()
) -> Alignment | None:
    """How `op` runs on tiles, given the position in one of its arrays. None if it cannot.

    If no result has a position, the operation reduces over the examples.
    """
    name, types = op.primitive.name, (*op.in_types, *op.out_types)
    if op.effects or not all(getattr(t, "size", 0) for t in types):
        return None
    if name in ("random_fold_in", "random_split") and str(op.out_types[0].dtype) != "key<fry>":
        return None  # Other generators may treat an array of keys as one.
    if name == "reshape":
        return _reshaped(op, array, position)
    if name in ("concatenate", "slice", "split", "tile") and (runs := _in_runs(op, position)):
        return runs
    dim = types[array].ndim + position.dim
    labels = _labels(op, counters) or dimensions.leading(op, dim + 1)
    if labels is None or (label := labels[array][dim]) is None:
        return None
    return tuple(
        position._replace(dim=each.index(label) - len(each)) if label in each else None
        for each in labels
    )


def _labels(op: Op, counters: Sequence[Counter | None]) -> dimensions.Labels | None:
    if op.primitive.name == "random_bits":
        return _of_draw(op)
    if op.kind == "loop":
        return _of_map(op)
    indices = counters[1] if len(counters) > 1 else None
    is_usable = (
        indices and not indices.is_false and op.in_types[1].shape[-1:] == (len(indices.dims),)
    )
    return dimensions.labels(op, indices.dims if indices and is_usable else ())


def _of_draw(op: Op) -> dimensions.Labels:
    """Only Threefry draws for each key by itself, and may give any part of one draw."""
    (keys,), (bits,) = op.in_types, op.out_types
    count = (
        bits.ndim
        if random_bits.follow_from_indices(op)
        else keys.ndim * (str(keys.dtype) == "key<fry>")
    )
    return [[d if d < count else None for d in range(t.ndim)] for t in (keys, bits)]


def _of_map(op: Op) -> dimensions.Labels | None:
    """The steps of a scan without a carry are independent."""
    body = op.bodies[-1]
    if body.trips is None or any(carry is not None for carry in body.carries):
        return None
    pairs = zip((*op.in_types, *op.out_types), (*body.inputs, *body.outputs), strict=True)
    return [["step"] * (t.ndim - v.aval.ndim) + [None] * v.aval.ndim for t, v in pairs]


def _reshaped(op: Op, array: int, position: Position) -> Alignment | None:
    if op.params["dimensions"] is not None:
        return None
    shapes = op.in_types[0].shape, op.out_types[0].shape
    shape, other = shapes[array], shapes[1 - array]
    stride = position.inner * math.prod(shape[len(shape) + position.dim + 1 :])
    for dim, length in enumerate(other):
        inner, rest = divmod(stride, math.prod(other[dim + 1 :]))
        if inner and not rest and length % (inner * position.length) == 0:
            moved = Position(
                dim - len(other), length // (inner * position.length), position.length, inner
            )
            return (moved, position) if array else (position, moved)
    return None


def _in_runs(op: Op, position: Position) -> Alignment | None:
    """Joining or separating whole runs of the examples, as in `concatenate([chosen, rejected])`."""
    run, dim = position.length * position.inner, position.dim
    lengths = [t.shape[dim] for t in (*op.in_types, *op.out_types)]
    start = op.params["start_indices"][dim] if op.primitive.name == "slice" else 0
    if (op.params.get("strides") or {dim: 1})[dim] != 1 or any(n % run for n in (start, *lengths)):
        return None
    return tuple(position._replace(outer=n // run) for n in lengths)


def coarser(op: Op, position: Position) -> Position | None:
    """Larger units of examples, which a reshape or a slice of the batch would keep apart.

    They are groups of neighbours for `reshape(-1, 4, ...)`, and pairs for the two halves.
    """
    name, (dim, outer, length, inner), shape = op.primitive.name, position, op.in_types[0].shape
    if name in ("slice", "split"):
        start = op.params["start_indices"][dim] if name == "slice" else 0
        run = math.gcd(start, length * inner, *(t.shape[dim] for t in op.out_types)) // inner
        return (
            Position(dim, outer * length // run, run, inner) if run and not length % run else None
        )
    stride, new = inner * math.prod(shape[len(shape) + dim + 1 :]), op.out_types[0].shape
    sizes = (math.prod(new[d:]) for d in range(len(new)))
    group = math.lcm(stride, next((n for n in sizes if n < stride * length), 1)) // stride
    if name != "reshape" or length % group:
        return None
    options = (
        Position(dim, outer, length // group, inner * group),
        Position(dim, outer * length // group, group, inner),
    )
    return max(options, key=lambda option: option.length)


def counter_of_constant(x: ArrayLike) -> Counter | None:
    if isinstance(x, jax.core.Tracer) or not jnp.ndim(x) or not jnp.size(x):
        return None
    if not any(jnp.issubdtype(jax.typeof(x).dtype, kind) for kind in (jnp.bool, jnp.integer)):
        return None
    array = np.asarray(x)
    if array.dtype == bool:
        return None if array.any() else Counter((), is_false=True)
    dim = int(np.argmax(array.shape))
    return Counter((dim,)) if np.array_equal(array.ravel(), np.arange(array.shape[dim])) else None


def counter_after(op: Op, operands: Sequence[Counter | None]) -> Counter | None:
    """What the first result counts along, if anything."""
    name = op.primitive.name
    holds_indices = lambda: op.out_types[0].dtype in (jnp.int32, jnp.int64, jnp.uint32, jnp.uint64)
    if name == "iota":
        return Counter((op.params["dimension"],)) if holds_indices() else None
    if not any(operands):
        return None
    if name == "select_n":
        return operands[1] if operands[0] and operands[0].is_false else None
    plain = [x.dims[0] if x and len(x.dims) == 1 and not x.is_false else None for x in operands]
    if name == "concatenate" and op.params["dimension"] == op.out_types[0].ndim - 1:
        return Counter(tuple(plain)) if op.out_types[0].shape[-1] == len(operands) else None
    if name == "stack" and op.params["axis"] == op.in_types[0].ndim:
        return Counter(tuple(plain))
    if name in IDENTITIES or (name == "convert_element_type" and holds_indices()):
        return operands[0] if len(operands) == 1 else None
    if plain[0] is None:
        return None
    if name == "lt":
        bound = op.inputs[1]
        return Counter((), True) if type(bound) is Literal and not np.any(bound.val) else None
    if name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
        moved = (align(op, 0, Position.along(op.in_types[0].shape, plain[0])) or [None])[-1]
        if moved and moved.outer == moved.inner == 1:
            return Counter((op.out_types[0].ndim + moved.dim,))
    return None
