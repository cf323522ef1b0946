"""The backward analysis: in which forms each value is needed, and what the tiles exchange.

A value that is not tiled itself, such as a mask or a random draw, is made in tiles if it is only
read in tiles.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var
from jax.typing import DTypeLike

from jaxform import Op

from .alignment import Alignment, align
from .analysis import BodyAnalysis, Facts, Mode, OpAnalysis
from .grid import Grid, Position

# The positions at which tiles of a value are needed. None stands for the whole value.
Forms = frozenset[Position | None]
WHOLE: Forms = frozenset([None])
SUMS = ("conv_general_dilated", "dot_general", "reduce_sum", "scatter-add", "scatter-sub")
EXTREMA = ("reduce_max", "reduce_min")


class Exchange(NamedTuple):
    """A place where each tile gives a part, and gets the total: all parts added, or else stacked.

    Attributes:
        shape: That of a part.
        trips: How often the loops around it run. Parts then gain a dimension of that length.
    """

    number: int
    is_summed: bool
    shape: tuple[int, ...]
    dtype: DTypeLike
    trips: int
    facts: Facts

    @property
    def part(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.trips,) * (self.trips != 1) + self.shape, self.dtype)


@dataclasses.dataclass(eq=False)
class Schedule:
    """What to compute in one body. Operations are known by their index.

    Attributes:
        outputs: The forms of each output.
        needs: The forms in which each variable is read.
        runs: The alignments in which each operation runs on tiles. One without any runs whole.
        nested: The schedules of each construct's bodies, and the forms of its operands.
        reductions: The exchanges of each operation that reduces over the examples.
        collections: The exchange of each tiled variable that is also needed in another form.
        exchanges: The numbers of all of these, here and in nested bodies.
    """

    plan: BodyAnalysis
    outputs: Sequence[Forms]
    needs: dict[Var, Forms] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(frozenset)
    )
    runs: dict[int, Sequence[Alignment]] = dataclasses.field(default_factory=dict)
    nested: dict[int, tuple[Sequence[Schedule], Sequence[Forms]]] = dataclasses.field(
        default_factory=dict
    )
    reductions: dict[int, Sequence[Exchange]] = dataclasses.field(default_factory=dict)
    collections: dict[Var, Exchange] = dataclasses.field(default_factory=dict)
    exchanges: range = range(0)

    def need(self, atom: Var | Literal, forms: Forms) -> None:
        if type(atom) is not Literal:
            self.needs[atom] |= forms

    def source(self, var: Var) -> Forms:
        """The forms in which a variable must be made, for the others to follow from them."""
        facts, forms = self.plan.facts[var], self.needs[var]
        if forms and facts.is_tiled:
            return frozenset([facts.position])
        return WHOLE if None in forms else forms


class Scheduler:
    """Schedules the bodies of one program.

    Attributes:
        exchanges: All the program's, in the order of their numbers.
        largest_whole: The size of the largest array of examples that is needed whole.
    """

    def __init__(self, grid: Grid) -> None:
        self.exchanges: list[Exchange] = []
        self.largest_whole = 0
        self._grid = grid
        self._schedules: dict[object, Schedule] = {}

    def schedule(
        self,
        plan: BodyAnalysis,
        outputs: Sequence[Forms],
        trips: int = 1,
        *,
        has_whole_inputs: bool = False,
    ) -> Schedule:
        """With `has_whole_inputs`, the tiled inputs are also at hand whole."""
        if (key := (plan, *outputs)) in self._schedules:
            return self._schedules[key]
        schedule, body, first = Schedule(plan, outputs), plan.body, len(self.exchanges)
        for atom, forms in zip(body.outputs, outputs, strict=True):
            schedule.need(atom, forms)
        for index, op in reversed(list(enumerate(body.ops))):
            if op.effects or any(schedule.needs[v] for v in op.outputs):
                self._collect(schedule, op.outputs, trips)
                for atom, forms in zip(
                    op.inputs, self._operands(schedule, index, op, trips), strict=True
                ):
                    schedule.need(atom, forms)
        self._collect(schedule, () if has_whole_inputs else body.inputs, trips)
        whole = (
            v for v, forms in schedule.needs.items() if None in forms and plan.facts[v].is_data
        )
        self.largest_whole = max(self.largest_whole, *(v.aval.size for v in whole), 0)
        schedule.exchanges = range(first, len(self.exchanges))
        if not schedule.exchanges:
            self._schedules[key] = schedule
        return schedule

    def _exchange(
        self, is_summed: bool, shape: tuple[int, ...], dtype: DTypeLike, trips: int, facts: Facts
    ) -> Exchange:
        self.exchanges.append(Exchange(len(self.exchanges), is_summed, shape, dtype, trips, facts))
        return self.exchanges[-1]

    def _collect(self, schedule: Schedule, variables: Sequence[Var], trips: int) -> None:
        for v in variables:
            facts = schedule.plan.facts[v]
            if facts.is_tiled and schedule.needs[v] - {facts.position}:
                shape = self._grid.shape(v.aval.shape, facts.position)
                schedule.collections[v] = self._exchange(False, shape, v.aval.dtype, trips, facts)

    def _operands(self, schedule: Schedule, index: int, op: Op, trips: int) -> Sequence[Forms]:
        """Decide how an operation runs, and give the forms that it needs of each operand."""
        step, results = schedule.plan.steps[index], [*map(schedule.source, op.outputs)]
        if step.mode is Mode.SKIPPED:
            return results
        if step.mode is Mode.NESTED:
            schedule.nested[index] = self._nested(op, step, results, trips)
            return schedule.nested[index][1]
        if step.mode is Mode.REDUCED:
            schedule.reductions[index] = self._reduction(
                op, schedule.plan.facts[op.outputs[0]], trips
            )
        runs = (
            _on_demand(op, schedule.plan, results) if step.mode is Mode.WHOLE else [step.alignment]
        )
        if step.mode is Mode.CUSTOM:
            runs = [self._of_custom(step)]
        schedule.runs[index] = runs
        return [frozenset(run[i] for run in runs) or WHOLE for i in range(len(op.inputs))]

    def _of_custom(self, step: OpAnalysis) -> Alignment:
        """An operand that the function reads only in tiles is given to it so."""
        (plan,), count = step.plans, len(step.plans[0].body.inputs)
        results = step.alignment[count:]
        inner = self.schedule(plan, [frozenset([position]) for position in results])
        forms = map(inner.source, plan.body.inputs)
        pairs = zip(step.alignment, forms, strict=False)
        return *(p or (next(iter(each)) if len(each) == 1 else None) for p, each in pairs), *results

    def _reduction(self, op: Op, facts: Facts, trips: int) -> list[Exchange]:
        shape, dtype = op.out_types[0].shape, op.out_types[0].dtype
        if op.primitive.name in SUMS:
            is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
            return [self._exchange(True, shape, jnp.float32 if is_half else dtype, trips, facts)]
        exchanges = [self._exchange(False, shape, dtype, trips, facts)]
        if op.primitive.name in EXTREMA and facts.is_trained:  # How many elements are tied.
            exchanges.append(
                self._exchange(False, shape, jnp.float32, trips, facts._replace(is_trained=False))
            )
        return exchanges

    def _nested(
        self, op: Op, step: OpAnalysis, results: Sequence[Forms], trips: int
    ) -> tuple[list[Schedule], list[Forms]]:
        wired = {i for plan in step.plans for i in plan.body.operands}
        operands = [frozenset() if i in wired else WHOLE for i in range(len(op.inputs))]
        last = step.plans[-1]
        # A carry has one form throughout.
        carried = {
            last.body.operands[i]: frozenset([x.position]) if x.is_tiled else WHOLE
            for i, x in enumerate(last.read(last.body.inputs))
            if i in last.body.carries
        }
        schedules = []
        for plan in step.plans:
            body, outputs = plan.body, []
            for atom, result, carry in zip(body.outputs, body.results, body.carries, strict=True):
                forms = WHOLE if result is None else results[result]
                is_stacked = any(form and form.dim < -atom.aval.ndim for form in forms)
                outputs.append(
                    carried[body.operands[carry]]
                    if carry is not None
                    else WHOLE
                    if is_stacked
                    else forms
                )
            schedules.append(
                inner := self.schedule(
                    plan, outputs, trips * (1 if body.trips is None else body.trips)
                )
            )
            for i, v in zip(body.operands, body.inputs, strict=True):
                if i is not None:
                    operands[i] = carried.get(i) or operands[i] | inner.source(v)
        return schedules, operands


def _on_demand(op: Op, plan: BodyAnalysis, results: Sequence[Forms]) -> list[Alignment]:
    """The runs that give a whole operation's results in tiles, if only tiles are needed."""
    operands = plan.read(op.inputs)
    is_late = any(plan.facts[v].meeting for v in op.outputs)
    if op.has_lazy_rules or is_late or any(None in forms for forms in results):
        return []
    counters = [x.counter for x in operands]
    runs = [
        align(op, len(operands) + i, form, counters)
        for i, forms in enumerate(results)
        for form in sorted(filter(None, forms))
    ]
    return [*dict.fromkeys(filter(None, runs))] if all(runs) else []
