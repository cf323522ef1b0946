"""The solver behind every dataflow analysis. It goes through every construct, in either direction.

A `Forward` analysis gives each value a *fact*, which says where it comes from. A `Backward` one
gives it a *demand*, which says what it is used for. An analysis says what an operation does to
these, and how two are joined. The solver does the rest. It wires a construct's operands to its
bodies, and joins the branches of a `cond`. It runs a loop's body until the carries no longer
change, so `join` must reach a fixed point.

Each body is solved once for each distinct tuple of facts or demands at its edges, so a layer that
is called 100 times costs one pass.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.core import Literal, Var
from jax.ref import AbstractRef
from jax.typing import ArrayLike

from jaxform import Body, Op

from . import primitives

Fact = TypeVar("Fact", bound=Hashable)
Demand = TypeVar("Demand", bound=Hashable)
State = TypeVar("State")

_WIRED = primitives.OPEN | primitives.CUSTOM_DERIVATIVES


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


def _wired_bodies(op: Op) -> Sequence[Body]:
    """The bodies that an analysis enters by default. Their edges are operands and results."""
    return op.bodies if op.kind in _WIRED else ()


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
        return _wired_bodies(op)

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

        return fixed_point(step, operands) if any(map(carries, bodies)) else operands

    def at_any_step(self, op: Op, operands: tuple[Fact, ...]) -> tuple[Fact, ...]:
        """`settled`, for the bodies that this analysis enters."""
        return self.settled(op, self.bodies(op, operands), operands)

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
        if len(results) < len(op.outputs):  # What no body gives is the operation's own.
            results = dict(enumerate(self.transfer(op, operands))) | results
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


class Edges(NamedTuple, Generic[Demand, Fact]):
    """A body, with the demands on its outputs and the facts of its inputs."""

    body: Body
    outputs: tuple[Demand, ...]
    facts: tuple[Fact, ...]


class Backward(abc.ABC, Generic[Demand, Fact]):
    """An analysis that runs from the outputs of a program to its inputs.

    Args:
        forward: An analysis whose facts this one reads. Without one, every tuple of facts is empty.
    """

    def __init__(self, forward: Forward[Fact] | None = None) -> None:
        self._forward = forward
        self._solved: weakref.WeakKeyDictionary[object, dict[Hashable, dict[Var, Demand]]]
        self._solved = weakref.WeakKeyDictionary()

    # What an analysis defines.

    nothing: Demand  # The demand on a value that nothing reads.

    @abc.abstractmethod
    def transfer(
        self, body: Body, index: int, results: tuple[Demand, ...], facts: tuple[Fact, ...]
    ) -> Sequence[Demand]:
        """What `body.ops[index]` itself demands of its operands, or `()` if nothing.

        A construct is asked too, and what its bodies demand is joined to the answer.
        """

    @abc.abstractmethod
    def join(self, first: Demand, second: Demand) -> Demand:
        """The demand on a value that has both readers."""

    def bodies(self, op: Op) -> Sequence[Body]:
        """The bodies to enter."""
        return _wired_bodies(op)

    def of_unwired(self, body: Body) -> Demand:
        """The demand on an output that is no result, such as that of a loop's test."""
        return self.nothing

    def across_steps(self, demand: Demand) -> Demand:
        """As much of a demand as passes to a loop's step from the next, or from after the loop."""
        return demand

    def enter(self, op: Op, body: Body, results: tuple[Demand, ...]) -> tuple[Demand, ...]:
        """The demands on a body's outputs."""
        if op.kind == "loop":
            results = tuple(map(self.across_steps, results))
        return self.of_outputs(body, results)

    def leave(self, body: Body, demand: Demand) -> Demand:
        """The demand on an input of a body, as it is outside."""
        return demand

    # What the solver gives.

    def solve(
        self, body: Body, outputs: Sequence[Demand], facts: Sequence[Fact] = ()
    ) -> dict[Var, Demand]:
        """The demand on each variable that has one. `facts` are those of the body's inputs."""
        solved = self._solved.setdefault(body.jaxpr, {})
        key = tuple(outputs), tuple(facts)
        if key not in solved:
            solved[key] = self._solve(body, outputs, facts)
        return solved[key]

    def read(self, table: dict[Var, Demand], variables: Sequence[Var]) -> tuple[Demand, ...]:
        return tuple(table.get(v, self.nothing) for v in variables)

    def of_outputs(self, body: Body, results: Sequence[Demand]) -> tuple[Demand, ...]:
        """The demands on a body's outputs, given those on the results that they become."""
        return tuple(self.of_unwired(body) if i is None else results[i] for i in body.results)

    def at_any_step(
        self, op: Op, results: tuple[Demand, ...], facts: tuple[Fact, ...] = ()
    ) -> tuple[Demand, ...]:
        """The demands on the results, with each carry's holding after every step of its loop."""
        carried = self._carries(op)

        def step(current: tuple[Demand, ...]) -> tuple[Demand, ...]:
            operands = self._of_bodies(op, current, facts)
            following = list(current)
            for operand, _, result in carried:
                of_next_step = self.across_steps(operands[operand])
                following[result] = self.join(current[result], of_next_step)
            return tuple(following)

        return fixed_point(step, results) if carried else results

    def through(
        self, op: Op, results: tuple[Demand, ...], facts: tuple[Fact, ...] = ()
    ) -> Sequence[Demand]:
        """What a construct's bodies demand of its operands, which have these facts."""
        results = self.at_any_step(op, results, facts)
        operands = self._of_bodies(op, results, facts)
        for operand, _, result in self._carries(op):  # The loop may take no step at all.
            operands[operand] = self.join(operands[operand], self.across_steps(results[result]))
        return operands

    def inside(
        self, op: Op, results: tuple[Demand, ...], facts: tuple[Fact, ...] = ()
    ) -> list[Edges[Demand, Fact]]:
        """Each body that is entered, with what `solve` needs for it."""
        return self._edges(op, self.at_any_step(op, results, facts), facts)

    def _solve(
        self, body: Body, outputs: Sequence[Demand], inputs: Sequence[Fact]
    ) -> dict[Var, Demand]:
        forward = self._forward
        known = forward.solve(body, inputs) if forward else {}
        table: dict[Var, Demand] = {}
        self._add(table, body.outputs, outputs)
        for index, op in reversed(list(enumerate(body.ops))):
            facts = forward.read(known, op.inputs) if forward else ()
            results = self.read(table, op.outputs)
            if self.bodies(op):
                self._add(table, op.inputs, self.through(op, results, facts))
            elif op.effects:  # What goes into a Ref comes out elsewhere, so the Ref is a result.
                refs = [v for v in op.inputs if isinstance(v.aval, AbstractRef)]
                results += self.read(table, refs)
            self._add(table, op.inputs, self.transfer(body, index, results, facts))
        return table

    def _carries(self, op: Op) -> list[Carry]:
        return [carry for body in self.bodies(op) for carry in carries(body)]

    def _edges(
        self, op: Op, results: tuple[Demand, ...], facts: tuple[Fact, ...]
    ) -> list[Edges[Demand, Fact]]:
        forward = self._forward
        settled = forward.at_any_step(op, facts) if forward else ()
        edges = []
        for body in self.bodies(op):
            inputs = forward.enter(op, body, settled) if forward else ()
            edges.append(Edges(body, self.enter(op, body, results), tuple(inputs)))
        return edges

    def _of_bodies(
        self, op: Op, results: tuple[Demand, ...], facts: tuple[Fact, ...]
    ) -> list[Demand]:
        """The demands on the operands from one run of each body."""
        operands = [self.nothing] * len(op.inputs)
        for body, outputs, inputs in self._edges(op, results, facts):
            demands = self.read(self.solve(body, outputs, inputs), body.inputs)
            for i, demand in zip(body.operands, demands, strict=True):
                if i is not None:
                    operands[i] = self.join(operands[i], self.leave(body, demand))
        return operands

    def _add(
        self, table: dict[Var, Demand], atoms: Sequence[Var | Literal], demands: Sequence[Demand]
    ) -> None:
        for atom, demand in zip(atoms, demands, strict=False):
            if demand != self.nothing and type(atom) is not Literal:
                table[atom] = self.join(table.get(atom, self.nothing), demand)
