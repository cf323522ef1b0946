"""Working out, backwards from the results, which rows of each activation they can depend on.

For a causal model whose loss is `(losses * is_label).sum()`:

    losses                live where is_label          the support of the other factor
    logits, hidden        the same                     each operation keeps the rows apart
    attention's queries   the same
    its keys and values   live where some live query sees them, which is up to the last label

The masks are arrays in the current trace, so this adds a small program that computes them. If an
operation's effect on the rows is not known, all the rows of its operands are live.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import dataflow
from jaxform._analysis.matmuls import matmul_flops
from jaxform._zeros.known import Knowledge
from jaxform._zeros.masks import Mask, both
from jaxform._zeros.shapes import moved_dims
from jaxform.axes import Signature
from jaxform.graph import Node, Value

from . import rearrangements
from .demands import Demand, union
from .sites import BodySite

# The demand on each of some values, or None where there is none.
Demands = Sequence[Demand | None]


class Use(NamedTuple):
    """A place where it would pay to have only the live rows: a layer's matmul, or a scan's carry.

    Attributes:
        value: The matmul's result, or the carry as its body takes it.
        dims: The dimensions of that value which are its rows.
        work: The matmul's FLOPs, in all the steps of the loops around it. A carry has none.
    """

    op: Op
    value: Value
    dims: tuple[int, ...]
    demand: Demand
    work: int


class Liveness:
    """The analysis of one site, and of those inside it.

    Attributes:
        inputs: The demand on each input.
        uses: Those here and further in, the last first.
        narrowed: Each operation and operand of which fewer rows may be live than of the result.
        queries: For the maximum of each softmax of scores, the rows of those that are live.
    """

    def __init__(
        self, site: BodySite, knowledge: Knowledge, outputs: Demands, trips: int = 1
    ) -> None:
        self._site, self._knowledge, self._trips = site, knowledge, trips
        self._demands: dict[Value, Demand | None] = {}
        self.uses: list[Use] = []
        self.narrowed: set[tuple[Node, int]] = set()
        self.queries: dict[Node, Mask] = {}
        self._add(site.graph.outputs, outputs)
        for node in reversed(site.graph.nodes):
            results = [*map(self._demands.get, node.outputs)]
            if any(results) or node.op.effects:
                self._add(node.inputs, self._of_operands(node, results))
        self.inputs = [*map(self._demands.get, site.graph.inputs)]
        for node in site.graph.nodes:
            if node.op.primitive.name == "reduce_max":
                self._note_queries(node)

    def _add(self, values: Sequence[Value], demands: Demands) -> None:
        for value, demand in zip(values, demands, strict=True):
            if self._site.traits(value).is_activation:
                self._demands[value] = union(self._demands.get(value), demand)

    def _of_operands(self, node: Node, results: Demands) -> Demands:
        if node in self._site.inner:
            return self._of_construct(node, results)
        signature = self._site.signature(node)
        if signature is None:
            return [Demand(cause=node.op)] * len(node.inputs)
        if node.op.primitive.name == "dot_general" and results[0]:
            self._note_layer(node, signature, results[0])
        demands: list[Demand | None] = [None] * len(node.inputs)
        activations = [i for i, v in enumerate(node.inputs) if self._site.traits(v).is_activation]
        for result, demand in enumerate(results):
            if demand is None:
                continue
            for i in activations:
                moved = self._if_rearranged(node, signature, i, result, demand)
                new = moved or self._by_labels(node, signature, i, result, demand)
                demands[i] = union(demands[i], new)
        return demands

    def _if_rearranged(
        self, node: Node, signature: Signature, operand: int, result: int, demand: Demand
    ) -> Demand | None:
        """The demand on the operand of a slice, a gather or the like, if that moves its rows."""
        row_dims, live = self._site.row_dims(node.inputs[operand]), demand.rows
        if not rearrangements.moves_rows(node, signature, operand, result, row_dims, live):
            return None
        indices = rearrangements.indices_of(node, self._knowledge)
        if indices is None:
            return None
        # Some of the result of any other may come from elsewhere.
        if node.op.primitive.name not in ("reshape", "slice"):
            self.narrowed.add((node, operand))
        mask = rearrangements.sent_back(signature, indices, operand, result, live).within(row_dims)
        return Demand(mask if mask.dims else None, None, demand.cause)

    def _by_labels(
        self, node: Node, signature: Signature, operand: int, result: int, demand: Demand
    ) -> Demand:
        """The demand on an operand, whose rows are live along any dimension that is mixed."""
        site, op, value = self._site, node.op, node.inputs[operand]
        demand = demand.renamed(_labels(signature, len(node.inputs) + result), op)
        reads = self._reads(node, signature, operand)
        if reads is not None and reads.dims:
            self.narrowed.add((node, operand))
            if any(site.traits(v).is_scores for v in node.inputs):
                demand = dataclasses.replace(demand, pairs=demand.pairs or reads)
            else:
                demand = dataclasses.replace(demand, rows=both(demand.rows, reads))
        row_dims, labels = site.row_dims(value), _labels(signature, operand)
        demand = demand.renamed({labels[dim]: dim for dim in row_dims if dim in labels}, op)
        if site.traits(value).is_scores:
            return demand
        # A sum over rows is what keeps them all alive, unless a mask comes before it.
        is_to_blame = len(row_dims) > len(site.row_dims(node.outputs[result]))
        return dataclasses.replace(demand.merged(), cause=op if is_to_blame else demand.cause)

    def _reads(self, node: Node, signature: Signature, operand: int) -> Mask | None:
        """Where an operation's result depends on an operand, along the operation's labels."""
        knowledge, name, inputs = self._knowledge, node.op.primitive.name, node.inputs
        array, mask = len(inputs), None  # The array whose dimensions the mask has.
        if name == "select_n" and operand and len(inputs) == 3:
            mask = knowledge.chosen(node, operand)
        elif name == "exp":
            mask = knowledge.support(node.outputs[0])
        elif name == "reduce_max":
            array, mask = 0, knowledge.visible(inputs[0], tuple(node.op.params["axes"]))
        elif name in ("and", "mul") and operand != self._masking_factor(node):
            mask = knowledge.along_rows(inputs[1 - operand], node.outputs[0])
        elif name == "dot_general" and operand != self._masking_factor(node):
            array, mask = 1 - operand, self._of_weighing(node, signature, operand)
        return mask.renamed(_labels(signature, array)) if mask else None

    def _masking_factor(self, product: Node) -> int:
        """The factor whose zeros may hide the other. It stays live, or its zeros would be lost."""
        traits = [*map(self._site.traits, product.inputs)]
        return max((1, 0), key=lambda i: (not traits[i].is_activation, traits[i].is_scores))

    def _of_weighing(self, matmul: Node, signature: Signature, operand: int) -> Mask | None:
        """The support of the other factor, if that weighs this one's rows as a softmax does."""
        labels, other = signature.labels(operand), matmul.inputs[1 - operand]
        summed = {dim for dim, label in enumerate(labels) if label in signature.reduced}
        if not summed <= set(self._site.row_dims(matmul.inputs[operand])):
            return None
        # A float matrix that all the examples share is a weight, even if it has zeros.
        known = self._knowledge.known(other)
        _, (batch_dims, _) = matmul.op.params["dimension_numbers"]
        is_weight = known is not None and known.smooth and not batch_dims
        return None if is_weight else self._knowledge.support(other)

    def _note_layer(self, matmul: Node, signature: Signature, demand: Demand) -> None:
        """Record a matmul in which only one operand has rows."""
        (result,) = matmul.outputs
        rows = self._site.row_dims(result)
        have_rows = [set(rows) & set(moved_dims(signature, side, 2).values()) for side in (0, 1)]
        if rows and not all(have_rows):
            work = self._trips * matmul_flops(matmul.op)
            self.uses.append(Use(matmul.op, result, tuple(rows), demand, work))

    def _note_queries(self, maximum: Node) -> None:
        (scores,), keys = maximum.inputs, maximum.op.params["axes"]
        demand = self._demands.get(scores)
        if demand is None or demand.rows is None or not self._site.traits(scores).is_scores:
            return
        rows = demand.rows.within([dim for dim in demand.rows.dims if dim not in keys])
        if rows.dims:
            self.queries[maximum] = rows

    def _of_construct(self, node: Node, results: Demands) -> Demands:
        """The demands on the operands of a checkpoint or a scan."""
        site, op = self._site.inner[node], node.op
        carries, inputs = dataflow.carries(site.body), site.graph.inputs
        sliced = {i for i, v in enumerate(node.inputs) if v.type.ndim > inputs[i].type.ndim}
        changing = sliced | {carry.operand for carry in carries}
        knowledge = self._knowledge.inside(node, site, inputs, changing)
        triples = zip(results, node.outputs, site.graph.outputs, strict=True)
        outputs: Demands = [_of_one_step(*each, op) for each in triples]
        if carries:
            outputs = _in_every_step(site, knowledge, outputs)
        inner = Liveness(site, knowledge, outputs, self._trips * (site.body.trips or 1))
        self.uses += inner.uses
        self.narrowed |= inner.narrowed
        self.queries |= inner.queries
        demands = [Demand(cause=op) if i in sliced else x for i, x in enumerate(inner.inputs)]
        for operand, output, _ in carries:
            demand, value = outputs[output], inputs[operand]
            demands[operand] = demand
            if demand and demand.rows and not site.traits(value).is_scores:
                self.uses.append(Use(op, value, tuple(site.row_dims(value)), demand, 0))
        return demands


def _labels(signature: Signature, array: int) -> dict[Hashable, Hashable]:
    return {dim: label for dim, label in enumerate(signature.labels(array)) if label is not None}


def _of_one_step(demand: Demand | None, result: Value, output: Value, op: Op) -> Demand | None:
    """The demand on an output of a body, given that on the result, which a scan may stack."""
    if demand is None:
        return None
    steps = result.type.ndim - output.type.ndim
    names: dict[Hashable, Hashable] = {dim + steps: dim for dim in range(output.type.ndim)}
    return Demand(demand.rows, None, demand.cause).renamed(names, op)


def _in_every_step(site: BodySite, knowledge: Knowledge, outputs: Demands) -> Demands:
    """The demands on a scan's outputs, with each carry's grown to hold at every step.

    With a sliding window, more rows are live in each earlier layer. How many more depends on the
    data, so it is a loop in the program that finds the fixed point.
    """

    def step(demands: Demands) -> Demands:
        inputs, following = Liveness(site, knowledge.afresh(), demands).inputs, list(demands)
        for operand, output, _ in dataflow.carries(site.body):
            grown = union(demands[output], inputs[operand])
            following[output] = grown and Demand(grown.rows, None, grown.cause)
        return following

    # First what is static must settle: which masks there are, and along which dimensions.
    before, settled = outputs, step(outputs)
    while [*map(_form, before)] != [*map(_form, settled)]:
        before, settled = settled, step(settled)
    masks = {i: demand.rows for i, demand in enumerate(settled) if demand and demand.rows}
    if not masks:
        return settled

    def with_arrays(arrays: dict[int, Array]) -> Demands:
        rows = {i: dataclasses.replace(masks[i], array=x, covers=()) for i, x in arrays.items()}
        return [x and dataclasses.replace(x, rows=rows.get(i)) for i, x in enumerate(settled)]

    def grow(state: tuple[Array, dict[int, Array]]) -> tuple[Array, dict[int, Array]]:
        _, old = state
        grown = {i: x.rows for i, x in enumerate(step(with_arrays(old))) if x and x.rows}
        new = {i: grown[i].along(masks[i].dims) for i in old}
        has_grown = jnp.array([(new[i] != old[i]).any() for i in old]).any()
        return has_grown, new

    start = jnp.array(True), {i: mask.array for i, mask in masks.items()}
    _, arrays = lax.while_loop(lambda state: state[0], grow, start)
    return with_arrays(arrays)


def _form(demand: Demand | None) -> Hashable:
    if demand is None or demand.rows is None:
        return demand is None
    return frozenset(demand.rows.dims), demand.rows.arguments, demand.rows.is_spread
