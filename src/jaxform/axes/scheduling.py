"""The backward analysis for running on a selection: in which forms each value is needed.

A value that is not selected itself, such as a mask or a random draw, is made in pieces if only
pieces of it are read. A selected value that is also read whole gets an `Exchange`, as does each
reduction of the axis.
"""

from __future__ import annotations

import collections
import dataclasses
import typing
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis import dataflow

from .locations import Alignment, Location
from .planning import Planner, signature_of
from .policies import Fact, Mode, Notes, Step
from .selections import Selection
from .signatures import Shape

# A *form* of a value is its piece at one location, or None for the whole value. A mask of pairs may
# be needed in several: as some of its rows, and as some of its columns.
Forms = frozenset[Location | None]
WHOLE: Forms = frozenset([None])
EXTREMA = "reduce_max", "reduce_min"
_NOT_SUMS = *EXTREMA, "reduce_and", "reduce_or", "reduce_prod", "reduce_xor"


class Exchange(NamedTuple, Generic[Notes]):
    """A place where the program needs more of the axis than the selection.

    The selection gives its *part*, and must be given the total of all the selections' parts.

    Attributes:
        kind: What the total is. For "sum", the parts are added. For "stack", they are stacked along
            a new first dimension, in any order. For "gather", the parts are the pieces of an array,
            and the total is that array.
        op: The operation that needs it, or None if the function returns the array whole.
        location: For "gather", where the array has the axis.
        shape: That of a part.
        dtype: That of a part.
        trips: How often the loops around it run.
        number: Its index among the program's exchanges.
        fact: What is known of the value.
    """

    kind: typing.Literal["sum", "stack", "gather"]
    op: Op | None
    location: Location | None
    shape: Shape
    dtype: np.dtype
    trips: int
    number: int
    fact: Fact[Notes]


class Nested(NamedTuple, Generic[Notes]):
    """The schedules of a construct's bodies, and the forms in which it takes each operand."""

    schedules: Sequence[Schedule[Notes]]
    operands: Sequence[Forms]


@dataclasses.dataclass(eq=False)
class Schedule(Generic[Notes]):
    """What to compute in one body. Operations are known by their index.

    Attributes:
        outputs: The forms of each output.
        needs: The forms in which each variable is read.
        steps: How each operation that is needed runs. A selected one may run at several locations.
        nested: The same for each construct that is entered.
        reductions: The exchanges of each operation that reduces the axis.
        gathers: The exchange of each selected variable that is also needed in another form.
        exchanges: The numbers of all of these, here and in nested bodies.
        gatherers: The first operation that reads each variable in another form than it has.
    """

    body: Body
    facts: dict[Var, Fact[Notes]]
    outputs: Sequence[Forms]
    needs: dict[Var, Forms] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(frozenset)
    )
    steps: dict[int, Sequence[Step]] = dataclasses.field(default_factory=dict)
    nested: dict[int, Nested[Notes]] = dataclasses.field(default_factory=dict)
    reductions: dict[int, Sequence[Exchange[Notes]]] = dataclasses.field(default_factory=dict)
    gathers: dict[Var, Exchange[Notes]] = dataclasses.field(default_factory=dict)
    exchanges: range = range(0)
    gatherers: dict[Var, Op] = dataclasses.field(default_factory=dict)

    def need(self, atom: Var | Literal, forms: Forms, reader: Op | None) -> None:
        if type(atom) is Literal:
            return
        self.needs[atom] |= forms
        if reader and forms - {self.facts[atom].location}:
            self.gatherers[atom] = reader

    def source(self, var: Var) -> Forms:
        """The forms in which a variable must be made, for the others to follow from them."""
        fact, forms = self.facts[var], self.needs[var]
        if forms and fact.is_selected:
            return frozenset([fact.location])
        return WHOLE if None in forms else forms


class Scheduler(Generic[Notes]):
    """Schedules the bodies of one program.

    Attributes:
        exchanges: All the program's, in the order of their numbers.
        schedules: Those of all its bodies.
    """

    def __init__(self, planner: Planner[Notes], selection: Selection) -> None:
        self._planner, self._selection = planner, selection
        self.exchanges: list[Exchange[Notes]] = []
        self.schedules: list[Schedule[Notes]] = []
        self._shared: dict[Hashable, Schedule[Notes]] = {}

    def schedule(
        self,
        body: Body,
        inputs: Sequence[Fact[Notes]],
        outputs: Sequence[Forms],
        trips: int = 1,
        *,
        has_whole_inputs: bool = False,
    ) -> Schedule[Notes]:
        """With `has_whole_inputs`, the selected inputs are also at hand whole."""
        key = body.jaxpr, *inputs, *outputs
        if key in self._shared:
            return self._shared[key]
        first_exchange = len(self.exchanges)
        schedule = Schedule(body, self._planner.solve(body, inputs), outputs)
        for atom, forms in zip(body.outputs, outputs, strict=True):
            schedule.need(atom, forms, None)
        for index, op in reversed(list(enumerate(body.ops))):
            if op.effects or any(schedule.needs[v] for v in op.outputs):
                self._gather(schedule, op.outputs, trips)
                operands = self._operands(schedule, index, op, trips)
                for atom, forms in zip(op.inputs, operands, strict=True):
                    schedule.need(atom, forms, op)
        if not has_whole_inputs:
            self._gather(schedule, body.inputs, trips)
        schedule.exchanges = range(first_exchange, len(self.exchanges))
        self.schedules.append(schedule)
        if not schedule.exchanges:  # Otherwise each call needs exchanges of its own.
            self._shared[key] = schedule
        return schedule

    def _added(self, exchange: Exchange[Notes]) -> Exchange[Notes]:
        self.exchanges.append(exchange._replace(number=len(self.exchanges)))
        return self.exchanges[-1]

    def _gather(self, schedule: Schedule[Notes], variables: Sequence[Var], trips: int) -> None:
        for v in variables:
            fact = schedule.facts[v]
            if fact.is_selected and schedule.needs[v] - {fact.location}:
                op, shape = (
                    schedule.gatherers.get(v),
                    self._selection.shape(v.aval.shape, fact.location),
                )
                exchange = Exchange(
                    "gather", op, fact.location, shape, v.aval.dtype, trips, 0, fact
                )
                schedule.gathers[v] = self._added(exchange)

    def _operands(
        self, schedule: Schedule[Notes], index: int, op: Op, trips: int
    ) -> Sequence[Forms]:
        """Record how an operation runs, and give the forms that it needs of each operand."""
        operands = self._planner.read(schedule.facts, op.inputs)
        step, results = self._planner.step(op, operands), [*map(schedule.source, op.outputs)]
        schedule.steps[index] = [step]
        if step.mode is Mode.EMPTY:
            return [frozenset()] * len(operands)
        if step.mode is Mode.PASSED:
            return results
        if step.mode is Mode.NESTED:
            schedule.nested[index] = self._nested(op, operands, results, trips)
            return schedule.nested[index].operands
        if step.mode is Mode.REDUCED:
            schedule.reductions[index] = self._reduction(op, schedule.facts[op.outputs[0]], trips)
        if step.mode is Mode.WHOLE:
            on_demand = self._on_demand(schedule, op, results)
            if not on_demand:
                return [WHOLE] * len(operands)
            schedule.steps[index] = on_demand
        alignments = [each.alignment for each in schedule.steps[index]]
        return [frozenset(alignment[i] for alignment in alignments) for i in range(len(operands))]

    def _on_demand(self, schedule: Schedule[Notes], op: Op, results: Sequence[Forms]) -> list[Step]:
        """The steps that give a whole operation's results in pieces, if only pieces are needed."""
        are_allowed = (
            self._planner.policy.is_made_on_demand(schedule.facts[v]) for v in op.outputs
        )
        if op.has_lazy_rules or any(None in forms for forms in results) or not all(are_allowed):
            return []
        signature = signature_of(op, self._planner.read(schedule.facts, op.inputs))
        alignments: dict[Alignment, None] = {}
        for array, forms in enumerate(results, len(op.inputs)):
            for location in sorted(filter(None, forms)):
                alignment = signature and signature.align(array, location)
                if not alignment:
                    return []
                alignments[alignment] = None
        return [Step(Mode.SELECTED, alignment, signature) for alignment in alignments]

    def _reduction(self, op: Op, fact: Fact[Notes], trips: int) -> list[Exchange[Notes]]:
        name, (type_,) = op.primitive.name, op.out_types
        exchange = Exchange("stack", op, None, type_.shape, type_.dtype, trips, 0, fact)
        if name not in _NOT_SUMS:
            is_half = jnp.issubdtype(type_.dtype, jnp.floating) and type_.dtype.itemsize < 4
            dtype = jnp.dtype(jnp.float32) if is_half else type_.dtype
            return [self._added(exchange._replace(kind="sum", dtype=dtype))]
        if name in EXTREMA and fact.is_differentiated:
            # The derivative is shared among the elements that tie, so those are counted too.
            ties = exchange._replace(
                dtype=jnp.dtype(jnp.float32), fact=fact._replace(is_differentiated=False)
            )
            return [self._added(exchange), self._added(ties)]
        return [self._added(exchange)]

    def _nested(
        self, op: Op, facts: tuple[Fact[Notes], ...], results: Sequence[Forms], trips: int
    ) -> Nested[Notes]:
        wired = {i for body in op.bodies for i in body.operands}
        operands = [frozenset() if i in wired else WHOLE for i in range(len(facts))]
        # A carry has one form throughout its loop.
        settled, carried = self._planner.settled(op, op.bodies, facts), {}
        for carry in dataflow.carries(op.bodies[-1]):
            fact = settled[carry.operand]
            carried[carry.operand] = frozenset([fact.location]) if fact.is_selected else WHOLE
        schedules = []
        for body, inputs in self._planner.inside(op, facts):
            outputs = [
                _of_output(*pair, results) for pair in zip(body.outputs, body.results, strict=True)
            ]
            for carry in dataflow.carries(body):
                outputs[carry.output] = carried[carry.operand]
            inner = self.schedule(
                body, inputs, outputs, trips * (1 if body.trips is None else body.trips)
            )
            schedules.append(inner)
            for i, var in zip(body.operands, body.inputs, strict=True):
                if i is not None:
                    operands[i] = carried.get(i) or operands[i] | inner.source(var)
        return Nested(schedules, operands)


def _of_output(atom: Var | Literal, result: int | None, results: Sequence[Forms]) -> Forms:
    """The forms of a body's output. No step of a scan can give a piece along its steps."""
    forms = WHOLE if result is None else results[result]
    is_stacked = any(location and location.dim < -atom.aval.ndim for location in forms)
    return WHOLE if is_stacked else forms
