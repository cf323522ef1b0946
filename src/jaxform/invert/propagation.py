"""`propagate`: running rules forwards and backwards until nothing more is learnt."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis import primitives

Rule = Callable[[Op, list[Any], list[Any]], "tuple[Sequence[Any], Sequence[Any]] | None"]

_MOST_CHANGES = 10_000


@dataclasses.dataclass(eq=False)
class Variable:
    """A variable of one call. `cell` is what is known of it, or None."""

    cell: Any = None
    steps: list[Constraint] = dataclasses.field(default_factory=list, repr=False)
    changes: int = 0


@dataclasses.dataclass(eq=False)
class Constraint:
    """An operation in one call. With no `op`, its operand and its result are the same value."""

    op: Op | None
    operands: list[Variable]
    results: list[Variable]
    order: tuple[int, ...]
    caller: Constraint | None = dataclasses.field(repr=False)
    is_entered: bool = False
    # A rule has answered for this whole call.
    is_taken: bool = False

    @property
    def is_live(self) -> bool:
        return self.caller is None or (not self.caller.is_taken and self.caller.is_live)


class Propagation(NamedTuple):
    """What `propagate` returns: a `Variable` for each input and output.

    A node's `cell` is what was learnt of it. Its `steps`, each with an `op`, `operands` and
    `results`, lead to the other nodes.
    """

    inputs: list[Variable]
    outputs: list[Variable]


def propagate(
    body: Body,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    rule: Rule,
    join: Callable[[Any, Any], Any],
    constant: Callable[[Any], Any],
) -> Propagation:
    """Spread knowledge through a program, in both directions, to a fixed point.

    What is known of a variable is a *cell*: any value of your lattice, or None for nothing.

    Args:
        body: The program, from `jaxform.stage` or `Op.bodies`.
        inputs: A cell for each input.
        outputs: A cell for each output.
        rule: `rule(op, operands, results)` gets their cells, and returns the same two lists with
            what it can add, or None. If it returns None for a `jit`, a checkpoint or a custom
            derivative, the call is entered. Once it answers for one, the inside is left.
        join: `join(old, new)` merges two cells, neither None. It must return `old` itself when
            `new` adds nothing, and can do otherwise only finitely often.
        constant: Gives the cell for a literal or a closed-over array.
    """
    if (len(inputs), len(outputs)) != (len(body.inputs), len(body.outputs)):
        raise ValueError(
            f"The body has {len(body.inputs)} input(s) and {len(body.outputs)} output(s), but "
            f"there are {len(inputs)} and {len(outputs)} cell(s)."
        )
    propagation = Propagation(
        [Variable(cell) for cell in inputs], [Variable(cell) for cell in outputs]
    )
    # Steps are taken in the order of the program, a call before what is inside it.
    pending: list[tuple[int, ...]] = []
    waiting: dict[tuple[int, ...], Constraint] = {}

    def schedule(step: Constraint) -> None:
        if step.order not in waiting:
            waiting[step.order] = step
            heapq.heappush(pending, step.order)

    def enter(
        body: Body, operands: list[Variable], results: list[Variable], caller: Constraint | None
    ) -> None:
        nodes = {v: Variable(constant(value)) for v, value in body.constants.items()}
        nodes.update(zip(body.inputs, operands, strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Variable]:
            return [
                Variable(constant(v.val)) if type(v) is Literal else nodes.setdefault(v, Variable())
                for v in atoms
            ]

        links: list[Any] = [(op, read(op.inputs), read(op.outputs)) for op in body.ops]
        links += [(None, [a], [b]) for a, b in zip(read(body.outputs), results, strict=True)]
        for number, (op, before, after) in enumerate(links):
            step = Constraint(
                op, before, after, (*(caller.order if caller else ()), number), caller
            )
            for node in (*before, *after):
                node.steps.append(step)
            schedule(step)

    def learn(step: Constraint, nodes: list[Variable], cells: Sequence[Any]) -> None:
        for node, new in zip(nodes, cells, strict=True):
            old = node.cell
            if new is not None and new is not old:
                node.cell = new if old is None else join(old, new)
            if node.cell is not old:
                node.changes += 1
                if node.changes > _MOST_CHANGES:
                    where = f" at {step.op.source}" if step.op else ""
                    raise ValueError(
                        f"A cell{where} never settles. join must return `old` itself at last."
                    )
                for other in node.steps:
                    schedule(other)

    enter(body, propagation.inputs, propagation.outputs, None)
    while pending:
        step = waiting.pop(heapq.heappop(pending))
        if not step.is_live:
            continue
        before, after = ([node.cell for node in nodes] for nodes in (step.operands, step.results))
        with step.op.at_source() if step.op else contextlib.nullcontext():
            answer = rule(step.op, before, after) if step.op else (after, before)
        if answer is not None:
            step.is_taken = True
            learn(step, step.operands, answer[0])
            learn(step, step.results, answer[1])
        elif step.op and step.op.kind in primitives.RUN_ONCE and not step.is_entered:
            step.is_entered = True
            enter(step.op.bodies[0], step.operands, step.results, step)
    return propagation
