"""A function as one list of operations, each with the times of its results.

A scan over layers is unrolled. Each layer then has arrays of its own in the cache, which XLA can
update in place, and a window of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxform import Body, Op, UnsupportedError, stage
from jaxform._analysis import dataflow
from jaxform._analysis.matmuls import contracted_size, is_matmul
from jaxform._analysis.primitives import CALLS, CUSTOM_DERIVATIVES
from jaxform._analysis.softmax import is_jaxs_softmax
from jaxform._common.trees import structs
from jaxform.axes import Location, calls
from jaxform.graph import Node, Value

from . import spellings, times
from .attention import Attentions
from .folding import Constants
from .times import NotCausal, Time, Times

# A scan of more steps than this is not unrolled.
_MOST_LAYERS = 512


class Timeline:
    """The analysis of a whole function.

    Args:
        locations: Where its first inputs have the sequence. The others lack it.

    Attributes:
        costly: The values without a time that a matmul or a loop has gone into.
        opened: The calls whose custom derivatives have been lost.
    """

    def __init__(self, body: Body, locations: Sequence[Location]) -> None:
        self.length = locations[0].length
        self.signature = functools.cache(calls.of_node)
        self._constants = Constants()
        self.attentions = Attentions(self.length, self.signature, self._constants)
        self.costly: set[Value] = set()
        self.opened: list[Node] = []
        self._count = 0
        self.inputs = [Value(v.aval) for v in body.inputs]
        self._times: dict[Value, Times | NotCausal] = {
            value: (Time(at),) for value, at in zip(self.inputs, locations, strict=False)
        }
        self.outputs = self._add(body, self.inputs, ())

    def times(self, value: Value) -> Times:
        """It raises `NotCausal` if the value may depend on later positions."""
        found = self._times.get(value, ())
        if isinstance(found, NotCausal):
            raise found
        return found

    def _add(self, body: Body, inputs: Sequence[Value], around: tuple[Node, ...]) -> list[Value]:
        values = {v: Value(v.aval, constant=x) for v, x in body.constants.items()}
        values.update(zip(body.inputs, inputs, strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Value]:
            return [
                Value(v.aval, constant=v.val) if type(v) is Literal else values[v] for v in atoms
            ]

        for op in body.ops:
            self._count += 1
            node = Node(op, read(op.inputs), (), around, self._count)
            node.outputs = [Value(v.aval, node) for v in op.outputs]
            if op.has_side_effects and op.kind not in CALLS:
                raise UnsupportedError(
                    f"{op.primitive.name} at {op.source} has a side effect, which a decoder could "
                    "not repeat as the whole function has it. Remove it."
                )
            try:
                results = self._results(node, [*map(self.times, node.inputs)])
            except NotCausal as error:
                results = node.outputs
                self._times.update(dict.fromkeys(results, error.with_traceback(None)))
            values.update(zip(op.outputs, results, strict=True))
        return read(body.outputs)

    def _results(self, node: Node, operands: Sequence[Times]) -> Sequence[Value]:
        op, inside = node.op, (*node.calls, node)
        if op.kind in CALLS:
            return self._add(op.bodies[0], node.inputs, inside)
        dims = [{time.location.dim for time in each} for each in operands]
        rewrite = spellings.rewritten(node, dims, self._constants)
        if rewrite is not None:
            return self._call(node, rewrite, node.inputs)
        if not any(operands):
            if _is_costly(node) or not self.costly.isdisjoint(node.inputs):
                self.costly.update(node.outputs)
        elif times.is_along_scan(node, operands):
            self._times.update(zip(node.outputs, times.of_scan(node, operands), strict=True))
        elif op.primitive.name == "scan":
            return self._unrolled(node)
        elif op.kind == "branch":
            return self._selected(node)
        elif op.kind in CUSTOM_DERIVATIVES and not self._is_pointwise(node, operands):
            self.opened += [] if is_jaxs_softmax(op) else [node]
            return self._add(op.bodies[0], node.inputs, inside)
        elif "operation" in op.params:
            raise NotCausal(node, "is fused. Apply incremental first, and then fuse or autocast.")
        else:
            self._times.update(zip(node.outputs, self._followed(node, operands), strict=True))
        return node.outputs

    def _followed(self, node: Node, operands: Sequence[Times]) -> list[Times]:
        reached: list[list[Time]] = [[] for _ in node.outputs]
        reduced: dict[int, Time] = {}
        for i, time in ((i, time) for i, each in enumerate(operands) for time in each):
            moved = times.moved(node, self.signature(node), i, time, self.length)
            if not any(moved) and reduced.setdefault(i, time) is not time:
                raise NotCausal(node, "reduces over both the queries and the keys.")
            for each, new in zip(reached, moved, strict=True):
                each += [new] if new else []
        results = [times.joined(node, each) for each in reached]
        return [(self.attentions.add(node, reduced, results[0]),)] if reduced else results

    def _is_pointwise(self, node: Node, operands: Sequence[Times]) -> bool:
        """A function of pairs does not count, as the proof of a mask must see into it."""
        signature = self.signature(node) if max(map(len, operands)) == 1 else None
        if signature is None:
            return False
        each = [signature.align(i, x.location) for i, times in enumerate(operands) for x in times]
        is_kept = all(alignment and all(alignment[len(operands) :]) for alignment in each)
        return is_kept and len(set(each)) == 1

    def _call(self, node: Node, fn: spellings.Rewrite, inputs: Sequence[Value]) -> list[Value]:
        """Add the operations of a function, as if they were written in a node's place."""
        with node.op.at_source():
            body = stage(fn, *structs(value.type for value in inputs))
        return self._add(body, inputs, (*node.calls, node))

    def _unrolled(self, scan: Node) -> list[Value]:
        (body,), length = scan.op.bodies, scan.op.params["length"]
        if not 0 < length <= _MOST_LAYERS:
            raise NotCausal(scan, f"has {length} steps, but at most {_MOST_LAYERS} are unrolled.")
        carries, sliced = dataflow.carries(body), times.sliced_operands(scan)
        inputs, steps = list(scan.inputs), {}
        for step in range(length)[:: -1 if scan.op.params["reverse"] else 1]:
            rows = self._call(
                scan, functools.partial(_rows, step), [scan.inputs[i] for i in sliced]
            )
            for i, row in zip(sliced, rows, strict=True):
                inputs[i] = row
            steps[step] = self._add(body, inputs, (*scan.calls, scan))
            for carry in carries:
                inputs[carry.operand] = steps[step][carry.output]
        last = {carry.result: inputs[carry.operand] for carry in carries}
        columns = enumerate(zip(*(steps[step] for step in range(length)), strict=True))
        return [last.get(i) or self._call(scan, _stacked, column)[0] for i, column in columns]

    def _selected(self, cond: Node) -> list[Value]:
        """Unless the choice is a constant, every branch runs, and so keeps its own cache."""
        (index, *operands), bodies, inside = cond.inputs, cond.op.bodies, (*cond.calls, cond)
        if cond.op.params.get("branches_platforms"):
            raise NotCausal(cond, "depends on the platform, so its cache would too.")
        chosen = self._constants.get(index)
        if chosen is not None:
            return self._add(bodies[chosen.clip(0, len(bodies) - 1)], operands, inside)
        columns = zip(*(self._add(body, operands, inside) for body in bodies), strict=True)
        return [self._call(cond, _select, [index, *column])[0] for column in columns]


def _is_costly(node: Node) -> bool:
    """An outer product is not, such as that of positions and frequencies."""
    if is_matmul(node.op):
        return contracted_size(node.op) > 1
    return node.op.kind not in CUSTOM_DERIVATIVES | {None} or any(
        is_matmul(op) for op in _equations(node.op.bodies)
    )


def _equations(bodies: Sequence[Body]) -> list[Op]:
    return [x for body in bodies for op in body.ops for x in (op, *_equations(op.bodies))]


def _rows(step: int, *xs: Array) -> list[Array]:
    return [lax.index_in_dim(x, step, keepdims=False) for x in xs]


def _stacked(*rows: Array) -> list[Array]:
    return [jnp.stack(rows)]


def _select(index: Array, *cases: Array) -> list[Array]:
    return [lax.select_n(index, *cases)]
