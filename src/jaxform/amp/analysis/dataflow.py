"""A solver for dataflow analyses whose values are bit masks, across every construct.

The forward analysis gives each value its *facts*, which say where it came from. The backward
analysis then gives it its *demands*, which say what it is used for. Each body is solved once for
each distinct set of bits at its inputs and outputs, so a layer that is called 100 times costs one
pass.
"""

from __future__ import annotations

import abc
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Literal, Var
from jax.ref import AbstractRef

from jaxform import Body, Op

from .summary import code_of

Bits = tuple[int, ...]


def union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def read(table: dict[Var, int], atoms: Sequence[Var | Literal]) -> Bits:
    return tuple(0 if type(v) is Literal else table.get(v, 0) for v in atoms)


class Dataflow(abc.ABC):
    """The solver. A subclass says how bits pass through first-order primitives."""

    def __init__(self) -> None:
        self._solved: weakref.WeakKeyDictionary[Any, dict[Any, dict[Any, int]]]
        self._solved = weakref.WeakKeyDictionary()

    def literal_fact(self, atom: Literal) -> int:
        return 0

    def constant_fact(self, value: Array) -> int:
        return 0

    def facts_of(self, table: dict[Var, int], atoms: Sequence[Var | Literal]) -> Bits:
        return tuple(self.literal_fact(v) if type(v) is Literal else table.get(v, 0) for v in atoms)

    @abc.abstractmethod
    def forward(self, op: Op, operands: Bits) -> Sequence[int]:
        """The facts of an operation's results."""

    @abc.abstractmethod
    def backward(self, body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
        """The demands on the operands of `body.ops[index]`, given their facts."""

    @abc.abstractmethod
    def unknown_fact(self, body: Body, operands: Bits) -> int:
        """The facts of a constant, or of an input that no operand is known to supply."""

    @abc.abstractmethod
    def unknown_demand(self, body: Body) -> int:
        """The demands on an output that is not known to be a result."""

    def input_facts(self, body: Body, operands: Bits) -> Bits:
        unknown = self.unknown_fact(body, operands) if None in body.operands else 0
        return tuple(unknown if i is None else operands[i] for i in body.operands)

    def output_demands(self, body: Body, results: Bits) -> Bits:
        return tuple(self.unknown_demand(body) if i is None else results[i] for i in body.results)

    def facts(self, body: Body, inputs: Bits) -> dict[Var, int]:
        """The forward analysis: the facts of each variable, given those of the inputs."""
        solved = self._solved.setdefault(body.jaxpr, {})
        if inputs not in solved:
            unknown = self.unknown_fact(body, ())
            table = {v: unknown | self.constant_fact(x) for v, x in body.constants.items()}
            table.update(zip(body.inputs, inputs, strict=True))
            for op in body.ops:
                results = self.through(op, self.facts_of(table, op.inputs))[1]
                table.update(zip(op.outputs, results, strict=True))
            solved[inputs] = table
        return solved[inputs]

    def through(self, op: Op, incoming: Bits) -> tuple[Bits, Sequence[int]]:
        """The facts of the operands, in any iteration of a loop, and those of the results."""
        bodies = [body for body in code_of(op) if any(i is not None for i in body.results)]
        if not bodies:
            return incoming, self.forward(op, incoming)
        while True:
            operands, results = list(incoming), [0] * len(op.outputs)
            for body in bodies:
                outputs = read(self.facts(body, self.input_facts(body, incoming)), body.outputs)
                for bits, result in zip(outputs, body.results, strict=True):
                    if result is not None:
                        results[result] |= bits
                for operand, result in _carries(body):
                    operands[operand] = results[result] = operands[operand] | results[result]
            if tuple(operands) == incoming:
                return incoming, results
            incoming = tuple(operands)

    def demands(self, body: Body, inputs: Bits, outputs: Bits) -> dict[Var, int]:
        """The backward analysis: the demands on each variable, given those on the outputs."""
        facts, solved = self.facts(body, inputs), self._solved[body.jaxpr]
        if (inputs, outputs) not in solved:
            table: dict[Var, int] = {}
            _add(table, body.outputs, outputs)
            for index, op in reversed(list(enumerate(body.ops))):
                operands, results = self.facts_of(facts, op.inputs), read(table, op.outputs)
                if op.effects and not code_of(op):  # What goes into a Ref comes out elsewhere.
                    refs = [v for v in op.inputs if isinstance(v.aval, AbstractRef)]
                    results += read(table, refs)
                if code_of(op):
                    settled = self.through(op, operands)[0]
                    _add(table, op.inputs, self.back_through(op, settled, results)[0])
                _add(table, op.inputs, self.backward(body, index, operands, union(results)))
            solved[inputs, outputs] = table
        return solved[inputs, outputs]

    def back_through(self, op: Op, facts: Bits, outgoing: Bits) -> tuple[Sequence[int], Bits]:
        """The demands on the operands, and on the results of any iteration of a loop."""
        while True:
            operands, results = [0] * len(op.inputs), list(outgoing)
            for body in code_of(op):
                edges = self.input_facts(body, facts), self.output_demands(body, outgoing)
                inputs = read(self.demands(body, *edges), body.inputs)
                for bits, operand in zip(inputs, body.operands, strict=True):
                    if operand is not None:
                        operands[operand] |= bits
            for body in code_of(op):
                for operand, result in _carries(body):
                    operands[operand] = results[result] = operands[operand] | results[result]
            if tuple(results) == outgoing:
                return operands, outgoing
            outgoing = tuple(results)


def _carries(body: Body) -> list[tuple[int, int]]:
    """For each carry of a loop, the operand that it starts as and the result that it ends as."""
    pairs = [
        (body.operands[carry], result)
        for carry, result in zip(body.carries, body.results, strict=True)
        if carry is not None
    ]
    return [(i, j) for i, j in pairs if i is not None and j is not None]


def _add(table: dict[Var, int], atoms: Sequence[Var | Literal], bits: Sequence[int]) -> None:
    for v, new in zip(atoms, bits, strict=False):
        if new and type(v) is not Literal:
            table[v] = table.get(v, 0) | new
