"""Running one of the user's first-order operations on a tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxform import Op
from jaxform._analysis.primitives import SCATTERS

from .. import random_bits
from .alignment import Alignment
from .grid import Position, Tile, replicated, sharded_as
from .schedule import EXTREMA, SUMS, Exchange


def on_tile(op: Op, alignment: Alignment, args: Sequence[Array], tile: Tile) -> list[Array]:
    """The tiles of an operation's results, from those of its operands."""
    name, params, position = op.primitive.name, op.params, cast(Position, alignment[len(args)])
    types = zip((*op.in_types, *op.out_types), alignment, strict=True)
    shapes = [tile.grid.shape(t.shape, p) for t, p in types]
    shape, dim = shapes[len(args)], op.out_types[0].ndim + position.dim
    if name == "iota" and params["dimension"] == dim:
        elements = tile.elements(position).astype(params["dtype"])
        return [sharded_as(lax.broadcast_in_dim(elements, shape, [dim]), op.out_types[0])]
    if name == "random_bits" and alignment[0] is None:
        return [
            sharded_as(_draw(op, args[0], shape, dim, tile.elements(position)), op.out_types[0])
        ]
    if name in ("gather", "scatter", *SCATTERS) and alignment[0] and alignment[1]:
        args = [args[0], _renumbered(op, args[1], alignment[0], alignment[1]), *args[2:]]
    changes: dict[str, object] = {}
    if name in ("broadcast_in_dim", "iota"):
        changes["shape"] = shape
    elif name == "reshape":
        changes["new_sizes"] = shape
    elif name == "dynamic_slice":
        changes["slice_sizes"] = shape
    elif name == "scan":
        changes["length"] = shape[0]
    elif name == "split":
        changes["sizes"] = tuple(each[params["axis"]] for each in shapes[1:])
    elif name == "slice":
        start = params["start_indices"][dim] // position.length * tile.grid.size(position.length)
        changes["start_indices"] = _but(params["start_indices"], dim, start)
        changes["limit_indices"] = _but(params["limit_indices"], dim, start + shape[dim])
    elif name == "gather" and alignment[0] and not alignment[1]:
        along = alignment[0].dim
        changes["slice_sizes"] = _but(params["slice_sizes"], along, shapes[0][along])
    return op.bind(*args, **changes)


def reduced(
    op: Op,
    alignment: Alignment,
    args: Sequence[Array],
    tile: Tile,
    exchanges: Sequence[Exchange],
    exchange: Callable[[Exchange, Array], Array],
) -> Array:
    """The whole result of an operation that reduces over the examples."""
    name, dtype = op.primitive.name, op.out_types[0].dtype
    if name not in SUMS:
        x = tile.masked(args[0], alignment[0], _identity(name, dtype))
        (part,) = op.bind(x)
        parts = exchange(exchanges[0], part)
        if len(exchanges) == 1:
            return op.bind(parts, axes=(0,), **dict.fromkeys(op.params.keys() & {"out_sharding"}))[
                0
            ]
        is_tied = tile.masked(x == lax.expand_dims(part, op.params["axes"]), alignment[0], False)
        ties = exchange(exchanges[1], is_tied.sum(op.params["axes"], jnp.float32))
        return _extremum(name == EXTREMA[0], parts, ties)
    (only,) = exchanges
    if name in SCATTERS:
        base, indices, updates = args
        unordered = {"unique_indices": False, "indices_are_sorted": False}
        (part,) = op.bind(
            jnp.zeros_like(base), indices, tile.masked(updates, alignment[2], 0), **unordered
        )
        return base + exchange(only, part.astype(only.dtype)).astype(dtype)
    args = [tile.masked(x, position, 0) for x, position in zip(args, alignment, strict=False)]
    if name == "reduce_sum":
        args = [args[0].astype(only.dtype)]
    return exchange(only, op.bind(*args)[0].astype(only.dtype)).astype(dtype)


def _identity(reduction: str, dtype: np.dtype) -> ArrayLike:
    if reduction not in EXTREMA:
        return np.array({"reduce_and": -1, "reduce_prod": 1}.get(reduction, 0)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        low, high = (False, True) if dtype == jnp.bool_ else (-np.inf, np.inf)
    return low if reduction == "reduce_max" else high


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extremum(is_maximum: bool, parts: Array, ties: Array) -> Array:
    """The best of the tiles' extrema. All elements that equal it share its derivative equally."""
    return parts.max(0) if is_maximum else parts.min(0)


@_extremum.defjvp
def _(is_maximum: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    parts, ties = primals
    best = _extremum(is_maximum, parts, ties)
    shares = jnp.where(parts == best[None], ties, 0)
    return best, (tangents[0] * (shares / shares.sum(0, keepdims=True)).astype(parts.dtype)).sum(0)


def _but(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[dim] = value
    return tuple(changed)


def _renumbered(op: Op, indices: Array, of_operand: Position, of_indices: Position) -> Array:
    """An index that counted the batch's examples now counts the tile's."""
    indexed, dim = op.params["dimension_numbers"][2], op.in_types[0].ndim + of_operand.dim
    if dim not in indexed:
        return indices
    counter = lax.broadcasted_iota(indices.dtype, indices.shape, indices.ndim + of_indices.dim)
    component = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1)
    return jnp.where(component == indexed.index(dim), counter, indices)


def _draw(op: Op, key: Array, shape: tuple[int, ...], dim: int, elements: Array) -> Array:
    """The bits that the whole batch's draw has at these elements of one dimension."""
    (type_,), data = op.out_types, replicated(jax.random.key_data(key))
    words = [lax.broadcast_in_dim(data[..., i], shape, range(key.ndim)) for i in (0, 1)]
    ramp = []
    for d in range(key.ndim, len(shape)):
        along = elements.astype(jnp.uint32) if d == dim else lax.iota(jnp.uint32, shape[d])
        others = [other for other in range(len(shape)) if other != d]
        ramp.append((lax.expand_dims(along, others), math.prod(type_.shape[d + 1 :])))
    if type_.size >= 2**32:
        return random_bits.at(words, ramp, 0, type_.dtype)
    flat = functools.reduce(jnp.add, (along * np.uint32(stride) for along, stride in ramp))
    return random_bits.hashed(words, (jnp.uint32(0), flat), type_.dtype)
