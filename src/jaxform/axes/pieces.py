"""Running one of the user's first-order operations on the pieces of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxform import Op
from jaxform._analysis.primitives import SCATTERS
from jaxform._common.meshes import sharded_as

from . import random_bits
from .locations import Alignment, Location
from .policies import Step
from .resizing import Resized
from .scheduling import EXTREMA, Exchange
from .selections import Selection
from .signatures import Shape

# From an exchange and this selection's part to the total.
OnMixing = Callable[[Exchange, Array], Array]


def selected(op: Op, step: Step, pieces: Sequence[Array], selection: Selection) -> list[Array]:
    """The pieces of an operation's results."""
    types = zip((*op.in_types, *op.out_types), step.alignment, strict=True)
    shapes = [selection.shape(type_.shape, location) for type_, location in types]
    signature, location = step.signature, step.alignment[-1]
    if signature is None or location is None or not isinstance(signature.on_pieces, Resized):
        raise ValueError(f"{op!r} was not planned to run on pieces.")
    if signature.labels(-1)[location.dim] in signature.positional:
        piece = _at_positions(op, pieces, shapes[-1], location, selection)
        return [sharded_as(piece, op.out_types[0])]
    resized = signature.on_pieces
    # The operation itself is bound, so that it keeps its shardings.
    return op.bind(*resized.renumbered(pieces), **resized.changes(shapes))


def _at_positions(
    op: Op, operands: Sequence[Array], shape: Shape, location: Location, selection: Selection
) -> Array:
    """The piece of an iota or of a random draw, which depends on where it lies."""
    (type_,), elements = op.out_types, selection.elements(location)
    dim = type_.ndim + location.dim
    if op.primitive.name == "iota":
        return lax.broadcast_in_dim(elements.astype(type_.dtype), shape, [dim])
    others = [other for other in range(type_.ndim) if other != dim]
    return random_bits.piece(operands[0], type_, shape, {dim: lax.expand_dims(elements, others)})


def reduced(
    op: Op,
    alignment: Alignment,
    pieces: Sequence[Array],
    selection: Selection,
    exchanges: Sequence[Exchange],
    total: OnMixing,
) -> Array:
    """The whole result of an operation that reduces the axis."""
    if exchanges[0].kind == "sum":
        return _summed(op, alignment, pieces, selection, exchanges[0], total)
    name, axes = op.primitive.name, op.params["axes"]
    x = selection.masked(pieces[0], alignment[0], _identity(name, op.out_types[0].dtype))
    (part,) = op.bind(x)
    parts = total(exchanges[0], part)
    if len(exchanges) == 1:
        unsharded = dict.fromkeys(op.params.keys() & {"out_sharding"})
        return op.bind(parts, axes=(0,), **unsharded)[0]
    is_tied = selection.masked(x == lax.expand_dims(part, axes), alignment[0], False)
    ties = total(exchanges[1], is_tied.sum(axes, jnp.float32))
    return _extremum(name == "reduce_max", parts, ties)


def _summed(
    op: Op,
    alignment: Alignment,
    pieces: Sequence[Array],
    selection: Selection,
    exchange: Exchange,
    total: OnMixing,
) -> Array:
    dtype = op.out_types[0].dtype
    if op.primitive.name in SCATTERS:
        # The array that is added to counts once. A repeated position repeats its index too.
        base, indices, updates = pieces
        updates = selection.masked(updates, alignment[2], 0)
        unordered = {"unique_indices": False, "indices_are_sorted": False}
        (part,) = op.bind(jnp.zeros_like(base), indices, updates, **unordered)
        return base + total(exchange, part.astype(exchange.dtype)).astype(dtype)
    pieces = [selection.masked(x, at, 0) for x, at in zip(pieces, alignment, strict=False)]
    if op.primitive.name == "reduce_sum":
        pieces = [pieces[0].astype(exchange.dtype)]
    (part,) = op.bind(*pieces)
    return total(exchange, part.astype(exchange.dtype)).astype(dtype)


def _identity(reduction: str, dtype: np.dtype) -> ArrayLike:
    """The element that changes no result of a reduction."""
    if reduction not in EXTREMA:
        return np.array({"reduce_and": -1, "reduce_prod": 1}.get(reduction, 0)).astype(dtype)
    if dtype == jnp.bool:
        return reduction == "reduce_min"
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if reduction == "reduce_max" else jnp.iinfo(dtype).max
    return -np.inf if reduction == "reduce_max" else np.inf


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extremum(is_maximum: bool, parts: Array, ties: Array) -> Array:
    """The best of the pieces' extrema. All elements that equal it share its derivative equally."""
    return parts.max(0) if is_maximum else parts.min(0)


@_extremum.defjvp
def _(is_maximum: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    parts, ties = primals
    best = _extremum(is_maximum, parts, ties)
    counts = jnp.where(parts == best[None], ties, 0)
    shares = counts / counts.sum(0, keepdims=True)
    return best, (tangents[0] * shares.astype(parts.dtype)).sum(0)
