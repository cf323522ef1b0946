"""The solver behind every dataflow analysis. It carries facts through every construct.

An analysis says what a *fact* is, how an operation turns its operands' facts into its results',
and how two facts are joined. The solver does the rest. It wires a construct's operands to its
bodies, and joins the branches of a `cond`. It runs a loop's body until the facts of the carries no
longer change, so `join` must reach a fixed point.

Each body is solved once for each distinct tuple of facts at its inputs, so a layer that is called
100 times costs one pass.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform import Body, Op

from . import primitives

Fact = TypeVar("Fact", bound=Hashable)
State = TypeVar("State")


def fixed_point(step: Callable[[State], State], start: State) -> State:
    """Apply `step` until it changes nothing."""
    while True:
        following = step(start)
        if following == start:
            return start
        start = following


class Carry(NamedTuple):
    """One carry of a loop: the operand that it starts as, its output, and the result it ends as."""

    operand: int
    output: int
    result: int


def carries(body: Body) -> list[Carry]:
    wired = zip(body.carries, body.results, strict=True)
    return [
        Carry(operand, output, result)
        for output, (carry, result) in enumerate(wired)
        if carry is not None and result is not None
        if (operand := body.operands[carry]) is not None
    ]


class Visit(NamedTuple, Generic[Fact]):
    """An operation, with the facts of its operands and results."""

    op: Op
    operands: tuple[Fact, ...]
    results: tuple[Fact, ...]


class Forward(abc.ABC, Generic[Fact]):
    """An analysis that runs from the inputs of a program to its outputs."""

    def __init__(self) -> None:
        self._solved: weakref.WeakKeyDictionary[object, dict[tuple[Fact, ...], dict[Var, Fact]]]
        self._solved = weakref.WeakKeyDictionary()

    # What an analysis defines.

    @abc.abstractmethod
    def of_constant(self, value: ArrayLike) -> Fact:
        """The fact of an array that the code closes over."""

    def of_literal(self, atom: Literal) -> Fact:
        return self.of_constant(atom.val)

    @abc.abstractmethod
    def transfer(self, op: Op, operands: tuple[Fact, ...]) -> Sequence[Fact]:
        """The facts of the results of an operation that is not entered."""

    @abc.abstractmethod
    def join(self, op: Op, first: Fact, second: Fact) -> Fact:
        """The fact of a value that may be either of two: in two branches, or in two steps."""

    def bodies(self, op: Op, operands: tuple[Fact, ...]) -> Sequence[Body]:
        """The bodies to enter. With none, `transfer` treats the operation as a whole."""
        is_wired = op.kind in primitives.OPEN | primitives.CUSTOM_DERIVATIVES
        return op.bodies if is_wired else ()

    def enter(self, op: Op, body: Body, operands: tuple[Fact, ...]) -> Sequence[Fact]:
        """The facts of a body's inputs. Override it if some are not operands as they are."""
        return [operands[i] for i in body.operands if i is not None]

    def leave(self, op: Op, body: Body, outputs: tuple[Fact, ...]) -> Sequence[Fact]:
        """The facts of a body's outputs, as they are outside it."""
        return outputs

    def decided_by(self, op: Op, result: Fact, choice: Fact) -> Fact:
        """The fact of a construct's result, given that of the branch's index or the loop's test."""
        return result

    # What the solver gives.

    def solve(self, body: Body, inputs: Sequence[Fact]) -> dict[Var, Fact]:
        """The fact of each variable of a body."""
        solved, inputs = self._solved.setdefault(body.jaxpr, {}), tuple(inputs)
        if inputs not in solved:
            table = {v: self.of_constant(x) for v, x in body.constants.items()}
            table.update(zip(body.inputs, inputs, strict=True))
            for op in body.ops:
                results = self.results(op, self.read(table, op.inputs))
                table.update(zip(op.outputs, results, strict=True))
            solved[inputs] = table
        return solved[inputs]

    def read(self, table: dict[Var, Fact], atoms: Sequence[Var | Literal]) -> tuple[Fact, ...]:
        return tuple(self.of_literal(v) if type(v) is Literal else table[v] for v in atoms)

    def outputs(self, body: Body, inputs: Sequence[Fact]) -> tuple[Fact, ...]:
        return self.read(self.solve(body, inputs), body.outputs)

    def results(self, op: Op, operands: tuple[Fact, ...]) -> Sequence[Fact]:
        bodies = self.bodies(op, operands)
        return self.through(op, bodies, operands) if bodies else self.transfer(op, operands)

    def settled(
        self, op: Op, bodies: Sequence[Body], operands: tuple[Fact, ...]
    ) -> tuple[Fact, ...]:
        """The facts of the operands, with each carry's holding at every step of its loop."""

        def step(current: tuple[Fact, ...]) -> tuple[Fact, ...]:
            following = list(current)
            for body in bodies:
                for operand, output, _ in carries(body):
                    after_step = self._left(op, body, current)[output]
                    following[operand] = self.join(op, current[operand], after_step)
            return tuple(following)

        return fixed_point(step, operands) if op.kind == "loop" else operands

    def through(self, op: Op, bodies: Sequence[Body], operands: tuple[Fact, ...]) -> Sequence[Fact]:
        """The facts of a construct's results, from those of its bodies' outputs."""
        operands = self.settled(op, bodies, operands)
        choices = list(operands[:1]) if op.kind == "branch" else []
        results: dict[int, Fact] = {}
        for body in bodies:
            outputs = list(self._left(op, body, operands))
            if body.role == "test":
                choices += outputs
            for operand, output, _ in carries(body):  # The loop may take no step at all.
                outputs[output] = operands[operand]
            for fact, i in zip(outputs, body.results, strict=True):
                if i is not None:
                    results[i] = self.join(op, results[i], fact) if i in results else fact
        facts = [results[i] for i in range(len(op.outputs))]
        for choice in choices:
            facts = [self.decided_by(op, fact, choice) for fact in facts]
        return facts

    def inside(self, op: Op, operands: tuple[Fact, ...]) -> list[tuple[Body, tuple[Fact, ...]]]:
        """Each body that is entered, with the facts of its inputs."""
        bodies = self.bodies(op, operands)
        settled = self.settled(op, bodies, operands)
        return [(body, tuple(self.enter(op, body, settled))) for body in bodies]

    def walk(
        self, body: Body, inputs: Sequence[Fact], seen: set[Hashable] | None = None
    ) -> Iterator[Visit[Fact]]:
        """Each operation, followed by those inside it.

        If a set is given as `seen`, a body that is entered again with the same facts is left out.
        """
        if seen is not None:
            if (body.jaxpr, *inputs) in seen:
                return
            seen.add((body.jaxpr, *inputs))
        table = self.solve(body, inputs)
        for op in body.ops:
            operands = self.read(table, op.inputs)
            yield Visit(op, operands, self.read(table, op.outputs))
            for inner, facts in self.inside(op, operands):
                yield from self.walk(inner, facts, seen)

    def _left(self, op: Op, body: Body, operands: tuple[Fact, ...]) -> Sequence[Fact]:
        return self.leave(op, body, self.outputs(body, self.enter(op, body, operands)))
