"""The live rows of the operand of a slice, a gather, a concatenation or the like.

Such an operation is linear, and its transpose sends each element back to where it came from. So
the transpose of the live rows of the result, as ones and zeros, gives those of the operand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.primitives import REARRANGEMENTS
from jaxform._common.trees import has_inexact_dtype
from jaxform._zeros.known import Knowledge, Known
from jaxform._zeros.masks import Mask
from jaxform._zeros.shapes import moved_dims, shrunk_shapes, varying_labels
from jaxform.axes import Signature
from jaxform.axes.resizing import Resized
from jaxform.axes.signatures import Resizable
from jaxform.graph import Node

# A broadcast moves no row, and which of a scatter's updates wins is not defined.
_FOLLOWED = REARRANGEMENTS - {"broadcast_in_dim", "scatter"}


def moves_rows(
    node: Node,
    signature: Signature,
    operand: int,
    result: int,
    row_dims: list[int],
    live: Mask | None,
) -> bool:
    """Whether the labels alone would lose some of what is known of an operand's rows."""
    name = node.op.primitive.name
    if name not in _FOLLOWED or not has_inexact_dtype(node.inputs[operand].type):
        return False
    passing = moved_dims(signature, operand, len(node.inputs) + result)
    if live is not None and not set(live.dims) <= set(passing.values()):
        return True
    return name != "reshape" and not set(row_dims) <= passing.keys()


def indices_of(node: Node, knowledge: Knowledge) -> dict[int, Known] | None:
    """The operands that are indices, by position, or None if some are not known."""
    indices = {}
    for i, value in enumerate(node.inputs):
        if not has_inexact_dtype(value.type):
            known = knowledge.known(value)
            if known is None:
                return None
            indices[i] = known
    return indices


def sent_back(
    signature: Signature, indices: Mapping[int, Known], operand: int, result: int, live: Mask | None
) -> Mask:
    """The elements of an operand that go to the live ones of a result."""
    count = signature.operand_count
    varying = varying_labels(signature, {i: known.array for i, known in indices.items()})
    if live is not None:
        labels = enumerate(signature.labels(count + result))
        varying.update(label for dim, label in labels if dim in live.dims)
    shapes = shrunk_shapes(signature, varying)

    def move(x: Array) -> Array:
        arrays = [jnp.zeros(shape, x.dtype) for shape in shapes[:count]]
        for i, known in indices.items():
            arrays[i] = jnp.broadcast_to(known.array, shapes[i])
        arrays[operand] = x
        return _as_it_reads(signature)(arrays, shapes[count:])[result]

    shape = shapes[count + result]
    ones = jnp.asarray(live.along(range(len(shape))) if live else True, jnp.float32)
    _, transpose = jax.vjp(move, jnp.zeros(shapes[operand], jnp.float32))
    (readers,) = transpose(jnp.broadcast_to(ones, shape))
    arguments = frozenset().union(*(known.arguments for known in indices.values()))
    mask = Mask.of(readers > 0, (arguments | live.arguments) if live else arguments)
    return mask.spread() if live and live.is_spread else mask


def _as_it_reads(signature: Signature) -> Resizable:
    """A gather with indices promised to be in range clips them, but its transpose does not."""
    run = signature.on_pieces
    if not isinstance(run, Resized):
        return run
    params = run.equation.params
    if params.get("mode") is not lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return run
    clipping = {**params, "mode": lax.GatherScatterMode.CLIP}
    return dataclasses.replace(run, equation=run.equation._replace(items=tuple(clipping.items())))
