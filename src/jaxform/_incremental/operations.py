"""The task that runs one of the user's operations on pieces, with no cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Transform
from jaxform._common.functions import in_scopes
from jaxform.axes import Location, Signature, random_bits
from jaxform.axes.resizing import Resized
from jaxform.graph import Node

from . import shifts
from .attention import KeyReductions, Reduction
from .pieces import NEW, Cut, DecoderCall, Keys, Span, Task, TimePiece, along
from .times import NotCausal

# The cut of each operand and then of each result, for one cut of a result.
Cuts = list[tuple[Location | None, Cut]]


def whole(node: Node) -> Task:
    def run(call: DecoderCall, *operands: Array) -> list[Array]:
        with in_scopes(node.calls):  # It enters its own line and scope.
            return node.op.using(Transform()).run(*operands)

    return Task([*map(TimePiece, node.inputs)], [*map(TimePiece, node.outputs)], run)


def taken(piece: TimePiece, larger: TimePiece) -> Task:
    """From a piece that has only some of its cuts."""

    def run(call: DecoderCall, x: Array) -> list[Array]:
        for at, cut in piece.cuts:
            x = x if (at, cut) in larger.cuts else call.selection(at, cut).take(jnp.asarray(x), at)
        return [x]

    return Task([larger], [piece], run, piece.value.producer)


def cuts_of(
    node: Node, signature: Signature | None, piece: TimePiece, at: Location, cut: Cut, is_time: bool
) -> Cuts | None:
    """What the operation needs for one cut of a piece. None if it cannot run on that."""
    stretches = shifts.stretches(node, at)
    if stretches is not None and (isinstance(cut, Span) or node.op.primitive.name == "slice"):
        if isinstance(cut, Keys) and is_time:  # The slice drops margins.
            ((_, source, start),) = stretches
            after = cut.after + source.length + start - at.length
            return [(source, cut._replace(before=cut.before - start, after=after)), (at, cut)]
        if isinstance(cut, Span) or not (cut.before or cut.after):
            return [*((x.location, cut.moved(-x.start)) for x in stretches), (at, cut)]
    window = next((x for x in shifts.windows(node) if x.result == at.dim and x.span), None)
    if window and is_time and isinstance(cut, Span):
        wider = Span(cut.offset + window.span, cut.extra + window.span)
        source = Location.along(node.inputs[0].type.shape, window.dim)
        return [(source, wider), *[(None, cut)] * (len(node.inputs) - 1), (at, cut)]
    if stretches is not None or signature is None:
        return None
    alignment = signature.align(len(node.inputs) + node.outputs.index(piece.value), at)
    return None if alignment is None else [(location, cut) for location in alignment]


def with_margins(node: Node, piece: TimePiece, at: Location, cut: Keys) -> Cuts | None:
    """For a concatenation of the keys' own positions with others, which are read whole."""
    stretches, cuts = shifts.stretches(node, at) or [], Cuts()
    for _, location, start in stretches:
        before, after = cut.before - start, cut.after - (at.length - start - location.length)
        has_keys = min(before, after) >= 0 and before + after < location.length
        cuts.append((location if has_keys else None, cut._replace(before=before, after=after)))
    return [*cuts, (at, cut)] if sum(x is not None for x, _ in cuts) == 1 else None


def on_pieces(node: Node, signature: Signature, cuts: Sequence[Cuts]) -> Task:
    values = *node.inputs, *node.outputs
    pieces = [TimePiece.of(value, (each[i] for each in cuts)) for i, value in enumerate(values)]
    inputs, outputs = pieces[: len(node.inputs)], pieces[len(node.inputs) :]
    rule = _RULES.get(node.op.primitive.name)

    def run(call: DecoderCall, *operands: Array) -> list[Array]:
        if rule is not None:
            return [rule(node, outputs[0], call, *operands)]
        shapes, resized = [*map(call.shape, pieces)], signature.on_pieces
        if not isinstance(resized, Resized):
            return resized(operands, shapes[len(inputs) :])
        # The operation itself is bound, so that it keeps its shardings.
        return node.op.bind(*resized.renumbered(operands), **resized.changes(shapes))

    return Task(inputs, outputs, run, node)


def reduced(
    node: Node, signature: Signature, reduction: Reduction, attention: KeyReductions
) -> Task:
    keys = Keys(attention, *reduction.margins)
    cuts: list[Cuts] = [
        [(at, NEW) for at in reduction.queries],
        [(at, keys) for at in reduction.keys],
    ]
    return on_pieces(node, signature, cuts)


def refusal(node: Node) -> NotCausal:
    return NotCausal(
        node, "moves attention's queries or keys along the sequence, which has no rule."
    )


def _positions(piece: TimePiece, call: DecoderCall) -> dict[int, Array]:
    """For each dimension that is cut, the indices along it, as they broadcast against the piece."""
    rank, found = piece.value.type.ndim, {}
    for at, cut in piece.cuts:
        selection = call.selection(at, cut)
        indices = selection.positions(at.length) if shifts.is_whole(at) else selection.elements(at)
        found[rank + at.dim] = along(indices, Location(at.dim, 1, at.length, 1), rank)
    return found


def _iota(node: Node, piece: TimePiece, call: DecoderCall) -> Array:
    dim, shape, dtype = node.op.params["dimension"], call.shape(piece), piece.value.type.dtype
    positions = _positions(piece, call)
    if dim not in positions:
        return lax.broadcasted_iota(dtype, shape, dim)
    return jnp.broadcast_to(positions[dim].astype(dtype), shape)


def _draw(node: Node, piece: TimePiece, call: DecoderCall, key: Array) -> Array:
    if not random_bits.follow_from_indices(node.op):
        return node.op.bind(key)[0]  # Only the keys have been cut.
    positions = {dim: x for dim, x in _positions(piece, call).items() if dim >= key.ndim}
    return random_bits.piece(key, piece.value.type, call.shape(piece), positions)


def _slice(node: Node, piece: TimePiece, call: DecoderCall, x: Array) -> Array:
    params, shape = node.op.params, call.shape(piece)
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    for at, _ in piece.cuts:
        if shifts.stretches(node, at) is None:  # It takes whole runs, and they all shrink alike.
            starts[at.dim] = starts[at.dim] * x.shape[at.dim] // node.inputs[0].type.shape[at.dim]
        elif x.shape[at.dim] == shape[at.dim]:  # The operand's own cut was moved.
            starts[at.dim] = 0
        limits[at.dim] = starts[at.dim] + shape[at.dim]
    return lax.slice(x, starts, limits, params["strides"])


def _concatenate(node: Node, piece: TimePiece, call: DecoderCall, *operands: Array) -> Array:
    for at, cut in piece.cuts:
        stretches = shifts.stretches(node, at)
        if stretches is not None and isinstance(cut, Span):
            # Each operand has been read at all the positions, and is chosen where it has them.
            indices = along(call.indices(cut), at, piece.value.type.ndim)
            result = operands[0]
            for stretch in stretches[1:]:
                result = jnp.where(indices >= stretch.start, operands[stretch.operand], result)
            return result
    return lax.concatenate(operands, node.op.params["dimension"])


_RULES: dict[str, Callable[..., Array]] = {
    "concatenate": _concatenate,
    "iota": _iota,
    "random_bits": _draw,
    "slice": _slice,
}
