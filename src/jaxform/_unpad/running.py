"""Running a program with its layers on their live rows.

A layer's matmul packs its operand. What follows stays packed while each operation keeps the rows
apart. Anything else, such as attention or the mean at the end, gets the padded layout back.

A packed value always holds all of its own live rows. That stays true after an operation that reads
every live row of its result from that operand, and so not after a mask has been applied to it.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op, Transform
from jaxform._analysis import dataflow, needed
from jaxform._analysis.primitives import ELEMENTWISE, VIEWS
from jaxform._common.functions import in_scopes
from jaxform._zeros.masks import Mask
from jaxform._zeros.shapes import moved_dims
from jaxform.axes import Signature, random_bits
from jaxform.graph import Node, Value

from .packing import Packed, Packing
from .sites import BodySite

Operand = Array | Packed
# The piece of a mask or of a lookup is made from pieces, through at most this many operations.
_LONGEST_CHAIN = 32
# Attention over fewer keys than this is not fused, and costs little.
_FEWEST_KEYS = 64


class UnpadPlan(NamedTuple):
    """What holds for a whole program.

    Attributes:
        starts: How to pack each layer's result and each carry, whatever their operands are.
        narrowed: As `Liveness` gives it.
        queries: As `Liveness` gives it.
    """

    starts: Mapping[Value, Packing]
    narrowed: Container[tuple[Node, int]]
    queries: Mapping[Node, Mask]


class SiteRun:
    """One evaluation of a site. Making it runs the site's operations on `args`."""

    def __init__(self, site: BodySite, plan: UnpadPlan, args: Sequence[Operand]) -> None:
        self._site, self._plan = site, plan
        self._packed: dict[Value, Packed] = {}
        self._whole: dict[Value, Array] = {}
        self._pieces: dict[Hashable, Array] = {}
        self._store(site.graph.inputs, args)
        opened = {call for node in site.graph.nodes if self._has_start(node) for call in node.calls}
        done: set[Node] = set()
        for node in site.graph.nodes:
            # A call that has nothing to do with packed rows stays a call.
            closed = [x for x in node.calls if x not in opened and not self._reads_packed(x)]
            if not closed:
                self._store(node.outputs, self._results(node))
            elif closed[0] not in done:
                done.add(closed[0])
                self._store(closed[0].outputs, self._as_written(closed[0]))

    def operand(self, value: Value) -> Operand:
        return self._packed[value] if value in self._packed else self.whole(value)

    def whole(self, value: Value) -> Array:
        if value in self._whole:
            return self._whole[value]
        if value in self._packed and value.producer and self._is_repeated(value):
            # Less is moved, and attention still sees that its keys are grouped.
            (self._whole[value],) = self._as_written(value.producer)
        elif value in self._packed:
            self._whole[value] = self._packed[value].unpacked()
        elif value.producer is None:
            return value.constant  # type: ignore[return-value]
        else:  # It lies inside a call that stayed closed.
            self._store(value.producer.outputs, self._as_written(value.producer))
        return self._whole[value]

    def piece(self, value: Value, packing: Packing, depth: int = 0) -> Array:
        held, key = self._packed.get(value), (value, packing.key)
        if held and held.packing.key == packing.key:
            return held.piece
        if key not in self._pieces:
            made = None if held else self._made_from_pieces(value, packing, depth)
            self._pieces[key] = packing.take(self.whole(value)) if made is None else made
        return self._pieces[key]

    def _is_repeated(self, value: Value) -> bool:
        """Whether it is a view of a smaller packed value."""
        size = value.type.size
        while value.producer and value.producer.op.primitive.name in VIEWS:
            value = value.producer.inputs[0]
        return value in self._packed and value.type.size < size

    def _store(self, values: Sequence[Value], results: Sequence[Operand]) -> None:
        for value, x in zip(values, results, strict=True):
            if isinstance(x, Packed):
                self._packed[value] = x
            else:
                self._whole[value] = x

    def _has_start(self, node: Node) -> bool:
        inner = self._site.inner.get(node)
        if self._has_queries(node):
            return True
        return any(v in self._plan.starts for v in (inner.values() if inner else node.outputs))

    def _has_queries(self, node: Node) -> bool:
        """Whether it is the maximum of a softmax whose dead rows `fuse` could skip."""
        if node not in self._plan.queries:
            return False
        (scores,) = node.inputs
        is_long = scores.type.size // node.outputs[0].type.size >= _FEWEST_KEYS
        return is_long and not scores.type.sharding.mesh.explicit_axes

    def _reads_packed(self, node: Node) -> bool:
        return any(value in self._packed for value in node.inputs)

    def _results(self, node: Node) -> Sequence[Operand]:
        if node in self._site.inner and (self._has_start(node) or self._reads_packed(node)):
            return self._scan(node) if node.op.kind == "loop" else self._checkpoint(node)
        masked_sum = self._masked_sum(node) if node.op.primitive.name == "reduce_sum" else None
        if masked_sum is not None:
            return [masked_sum]
        # Each option is an array of the operation, and a way to pack it. The fewest rows are best.
        options = [
            (i, self._packed[value].packing)
            for i, value in enumerate(node.inputs)
            if value in self._packed and (node, i) not in self._plan.narrowed
        ]
        options.sort(key=lambda option: option[1].rows.size)
        if node.outputs and node.outputs[0] in self._plan.starts:
            options.insert(0, (len(node.inputs), self._plan.starts[node.outputs[0]]))
        for array, packing in options:
            results = self._on_pieces(node, array, packing, 0) or self._rearranged(node)
            if results:
                return results
        return self._as_written(node)

    def _masked_sum(self, node: Node) -> Array | None:
        """`(losses * mask).sum()` from a piece. Then `fuse` sees that the head gives a scalar."""
        masking, axes = node.inputs[0].producer, node.op.params["axes"]
        if masking is None:
            return None
        for i, value in enumerate(masking.inputs):
            is_masked = value in self._packed and (masking, i) in self._plan.narrowed
            if not is_masked or not _gives_zeros(masking, i):
                continue
            packing = self._packed[value].packing
            results = (
                self._on_pieces(masking, i, packing, 0) if {*packing.dims} <= {*axes} else None
            )
            if results:
                with node.op.at_source(), in_scopes([*node.calls, node]):
                    return node.op.bind(results[0].without_repeats())[0]
        return None

    def _as_written(self, node: Node) -> list[Array]:
        operands = [*map(self.whole, node.inputs)]
        with in_scopes(node.calls):
            if self._has_queries(node):
                (scores,) = operands
                with node.op.at_source():
                    is_needed = self._plan.queries[node].along(range(scores.ndim))
                    operands = [needed.marked(scores, is_needed)]
            return node.op.using(Transform()).run(*operands)

    def _on_pieces(
        self, node: Node, array: int, packing: Packing, depth: int
    ) -> list[Packed] | None:
        """The packed results, if the operation keeps apart the rows of one of its arrays."""
        signature, count = self._site.signature(node), len(node.inputs)
        if signature is None or not _keeps_apart(node, signature, array, packing.dims):
            return None
        places = [_places(signature, array, i, packing.dims) for i in range(len(signature.shapes))]
        of_results = [packing.at(dims) for dims in places[count:]]
        shapes = [
            x.piece_shape(v.type.shape) for x, v in zip(of_results, node.outputs, strict=True)
        ]
        pieces, is_broadcast = [], False
        for value, dims in zip(node.inputs, places, strict=False):
            if not dims:
                pieces.append(self.whole(value))
            elif len(dims) == len(packing.dims):
                pieces.append(self.piece(value, packing.at(dims), depth))
            else:  # It is the same for each example, as a table of positions is.
                pieces.append(of_results[0].take(self._at_full_rank(node, value)))
                is_broadcast = node.op.primitive.name == "broadcast_in_dim"
        with node.op.at_source(), in_scopes([*node.calls, node]):
            if is_broadcast:
                results = [jnp.broadcast_to(pieces[0], shapes[0])]
            elif node.op.primitive.name == "name":  # A checkpoint's policy may go by it.
                results = node.op.bind(*pieces)
            elif node.op.primitive.name == "dot_general":
                results = [_without_unit_dims(node.op, *pieces).reshape(shapes[0])]
            else:
                results = signature.on_pieces(pieces, shapes)
        return [*map(Packed, results, of_results)]

    def _at_full_rank(self, node: Node, operand: Value) -> Array:
        """An operand that the operation broadcasts, with as many dimensions as the result."""
        x = jnp.asarray(self.whole(operand))
        present = node.op.params.get("broadcast_dimensions", range(x.ndim))
        return lax.expand_dims(x, [d for d in range(node.outputs[0].type.ndim) if d not in present])

    def _made_from_pieces(self, value: Value, packing: Packing, depth: int) -> Array | None:
        """The piece of a cheap value, from those of its operands, so that it need not be whole.

        The labels' one-hot codes, for one, are as large as the logits.
        """
        node = value.producer
        if node is None or depth == _LONGEST_CHAIN or any(x.op.effects for x in node.calls):
            return None
        op = node.op
        if op.primitive.name == "random_bits":
            if op.in_types[0].ndim or not random_bits.follow_from_indices(op):
                return None
            shape, key = packing.piece_shape(value.type.shape), self.whole(node.inputs[0])
            return random_bits.piece(key, value.type, shape, packing.positions(value.type.ndim))
        is_lookup = op.primitive.name == "gather" and not node.calls
        if self._site.traits(value).is_activation and not is_lookup:
            return None
        index = node.outputs.index(value)
        results = self._on_pieces(node, len(node.inputs) + index, packing, depth + 1)
        return results[index].piece if results else None

    def _rearranged(self, node: Node) -> list[Packed] | None:
        """A reshape or a slice of the rows only changes where a piece's rows are said to lie."""
        held, op = self._packed.get(node.inputs[0]), node.op
        moved = None
        if held and op.primitive.name == "reshape" and op.params["dimensions"] is None:
            moved = held.reshaped(op.out_types[0].shape)
        elif held and op.primitive.name == "slice" and set(op.params["strides"] or [1]) == {1}:
            moved = held.sliced(op.params["start_indices"], op.out_types[0].shape)
        return [moved] if moved else None

    def _checkpoint(self, node: Node) -> Sequence[Operand]:
        site, op = self._site.inner[node], node.op

        def body(*args: Operand) -> list[Operand]:
            return [*map(SiteRun(site, self._plan, args).operand, site.graph.outputs)]

        prevent_cse = op.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):  # It has an entry for each of the old operands.
            prevent_cse = any(prevent_cse)
        operands = [*map(self.operand, node.inputs)]
        with op.at_source(), in_scopes([*node.calls, node]):
            return jax.checkpoint(body, policy=op.params["policy"], prevent_cse=prevent_cse)(
                *operands
            )

    def _scan(self, node: Node) -> Sequence[Operand]:
        site, op = self._site.inner[node], node.op
        inputs, outputs = site.graph.inputs, site.graph.outputs
        carries = dataflow.carries(site.body)
        # A carry is packed in one way, or is whole, in every step.
        packings = {
            carry.operand: self._plan.starts.get(inputs[carry.operand]) for carry in carries
        }
        sliced = [i for i, v in enumerate(node.inputs) if v.type.ndim > inputs[i].type.ndim]
        stacked = set(range(len(outputs))) - {carry.output for carry in carries}
        steady = {
            i: self.operand(v) for i, v in enumerate(node.inputs) if i not in (*packings, *sliced)
        }

        def as_array(run: SiteRun, value: Value, operand: int) -> Array:
            packing = packings[operand]
            return run.piece(value, packing) if packing else run.whole(value)

        def as_operand(x: Array, operand: int) -> Operand:
            packing = packings[operand]
            return Packed(x, packing) if packing else x

        def step(state: dict[int, Array], row: dict[int, Array]) -> tuple[dict, dict]:
            args = steady | row | {i: as_operand(x, i) for i, x in state.items()}
            run = SiteRun(site, self._plan, [args[i] for i in range(len(inputs))])
            state = {i: as_array(run, outputs[output], i) for i, output, _ in carries}
            return state, {i: run.whole(outputs[i]) for i in stacked}

        first = {i: as_array(self, node.inputs[i], i) for i in packings}
        rows = {i: self.whole(node.inputs[i]) for i in sliced}
        options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
        with op.at_source(), in_scopes([*node.calls, node]):
            last, results = lax.scan(step, first, rows, **options)
        results |= {result: as_operand(last[i], i) for i, _, result in carries}
        return [results[i] for i in range(len(outputs))]


def _gives_zeros(masking: Node, operand: int) -> bool:
    """Whether an operation that masks an operand gives zeros where it does not read that."""
    name = masking.op.primitive.name
    if name != "select_n":
        return name == "mul"
    other = masking.inputs[3 - operand]
    while other.producer and other.producer.op.primitive.name in VIEWS | {"convert_element_type"}:
        other = other.producer.inputs[0]
    is_concrete = other.constant is not None and not isinstance(other.constant, jax.core.Tracer)
    return is_concrete and not np.any(other.constant)


def _without_unit_dims(matmul: Op, x: Array, y: Array) -> Array:
    """Unless its operands are matrices, XLA on a CPU transposes them for a weight's gradient."""
    summed, batch = matmul.params["dimension_numbers"]
    operands, new_summed, new_batch = [], [], []
    for array, own_summed, own_batch in zip((x, y), summed, batch, strict=True):
        kept = [d for d, n in enumerate(array.shape) if n != 1 or d in (*own_summed, *own_batch)]
        operands.append(lax.reshape(array, [array.shape[dim] for dim in kept]))
        new_summed.append(tuple(map(kept.index, own_summed)))
        new_batch.append(tuple(map(kept.index, own_batch)))
    numbers = tuple(new_summed), tuple(new_batch)
    (result,) = matmul.replace(dimension_numbers=numbers).bind(*operands)
    return result


def _places(signature: Signature, source: int, target: int, dims: Sequence[int]) -> tuple[int, ...]:
    """Where another array of an operation has some dimensions of one, as far as it has them."""
    moved = moved_dims(signature, source, target)
    return tuple(moved[dim] for dim in dims if dim in moved)


def _keeps_apart(node: Node, signature: Signature, array: int, dims: Sequence[int]) -> bool:
    """Whether an operation can run on some rows of one array, which lie along `dims`."""
    if any(signature.labels(array)[dim] in signature.positional for dim in dims):
        return False
    counts = [len(_places(signature, array, i, dims)) for i in range(len(signature.shapes))]
    of_operands, of_results = counts[: len(node.inputs)], counts[len(node.inputs) :]
    can_broadcast = node.op.primitive.name in ELEMENTWISE | {"broadcast_in_dim"}
    has_all_or_none = set(of_operands) <= {0, len(dims)}
    return set(of_results) == {len(dims)} and (can_broadcast or has_all_or_none)
