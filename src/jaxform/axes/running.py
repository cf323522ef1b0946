"""The transform that runs a scheduled body on a selection."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxform import Body, Box, Op, Transform, materialize
from jaxform._analysis.primitives import OPEN
from jaxform._common.functions import unchanged
from jaxform._common.meshes import sharded_as

from . import pieces
from .locations import Alignment, Location
from .policies import Mode, Step
from .scheduling import WHOLE, Exchange, Forms, Nested, Schedule
from .selections import Selection

# Runs a call with a custom derivative on the pieces of its operands.
RunCall = Callable[[Op, Alignment, Selection, Sequence[Array]], list[Array]]


class Pieces(Box):
    """An array of which the piece at each of some locations is at hand, and perhaps the whole."""

    slices_by_leaf: ClassVar[bool] = True

    at: dict[Location, Array]
    whole: Array | None = None

    @property
    def type(self) -> jax.core.ShapedArray:
        location, piece = next(iter(self.at.items()))
        return jax.core.ShapedArray(location.resize(piece.shape, location.length), piece.dtype)

    def materialize(self) -> Array:
        if self.whole is None:
            raise ValueError("An array is needed whole, but was scheduled only in pieces.")
        return self.whole


Operand = Array | Pieces
_Rule = Callable[..., Operand | Sequence[Operand]]


class OnSelection(Transform):
    """A subclass says how the totals of exchanges are found.

    Attributes:
        schedules: One for each body of the operation that it is applied to.
    """

    traces_floats: ClassVar[bool] = False

    schedules: tuple[Schedule, ...]
    selection: Selection
    run_call: RunCall

    def total(self, body: Body, exchange: Exchange, part: Array) -> Array:
        """The total of an exchange in `body`, given this selection's part."""
        raise NotImplementedError

    def skips(self, op: Op) -> bool:
        """Whether to leave out an operation that has a side effect and no result."""
        return False

    def run_nested(
        self, body: Body, op: Op, schedules: Sequence[Schedule], args: Sequence[Operand]
    ) -> Sequence[Operand]:
        """Run a construct of `body`, whose own bodies have these schedules."""
        inner = dataclasses.replace(self, schedules=tuple(schedules))
        if op.kind in OPEN:
            return op.using(inner)(*args)
        formula = schedules[0].body.using(inner, body.state)  # A `Fused` operation runs in line.
        results = formula(*args)
        body.state = formula.state
        return results

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        schedule = next(each for each in self.schedules if each.body.jaxpr is body.jaxpr)
        run = _BodyRun(self, schedule, body)
        rules = {op: run.rule(i, op) for i, op in enumerate(body.ops)}
        inputs = map(run.gathered, body.inputs, args)
        results = body.run(*inputs, rules={op: rule for op, rule in rules.items() if rule})
        return [*map(run.in_forms, results, schedule.outputs, (v.aval for v in body.outputs))]


class _BodyRun:
    """One evaluation of a body."""

    def __init__(self, transform: OnSelection, schedule: Schedule, body: Body) -> None:
        self._transform, self._schedule, self._body = transform, schedule, body
        self._selection = transform.selection
        self._total = functools.partial(transform.total, body)

    def rule(self, index: int, op: Op) -> _Rule | None:
        """None for a first-order operation that runs as it was written."""
        steps = self._schedule.steps.get(index)
        is_skipped = op.effects and not (op.outputs or op.bodies) and self._transform.skips(op)
        if not steps or is_skipped or steps[0].mode is Mode.EMPTY:
            return lambda op, *args: [*map(_zeros, op.out_types)]
        rule: Callable[..., Sequence[Operand]]
        match steps[0].mode:
            case Mode.WHOLE:
                return unchanged if op.bodies or op.has_lazy_rules else None
            case Mode.PASSED:
                rule = lambda op, *args: args
            case Mode.NESTED:
                rule = functools.partial(self._nested, self._schedule.nested[index])
            case Mode.REDUCED:
                rule = functools.partial(self._reduced, steps[0], self._schedule.reductions[index])
            case _:
                rule = functools.partial(self._on_pieces, steps)
        return lambda op, *args: [*map(self.gathered, op.outputs, rule(op, *args))]

    def gathered(self, var: Var, x: Operand) -> Operand:
        """With the whole array too, if it is selected and is needed in another form."""
        exchange = self._schedule.gathers.get(var)
        if exchange is None or exchange.location is None:
            return x
        piece = self._in_form(x, exchange.location)
        whole = sharded_as(self._total(exchange, piece), var.aval)
        return Pieces({exchange.location: piece}, whole)

    def in_forms(self, x: Operand, forms: Forms, type_: jax.core.ShapedArray) -> Operand:
        """In exactly these forms, as the two sides of a construct's boundary must agree."""
        if not forms:
            return _zeros(type_)
        if forms == WHOLE:
            return materialize(x)
        at = {location: self._in_form(x, location) for location in forms if location}
        return Pieces(at, materialize(x) if None in forms else None)

    def _in_form(self, x: Operand, location: Location | None) -> Array:
        if location is None:
            return materialize(x)
        if isinstance(x, Pieces) and location in x.at:
            return x.at[location]
        return self._selection.take(jnp.asarray(materialize(x)), location)

    def _reduced(
        self, step: Step, exchanges: Sequence[Exchange], op: Op, *args: Operand
    ) -> Sequence[Operand]:
        operands = [*map(self._in_form, args, step.alignment)]
        return [
            pieces.reduced(op, step.alignment, operands, self._selection, exchanges, self._total)
        ]

    def _on_pieces(self, steps: Sequence[Step], op: Op, *args: Operand) -> Sequence[Operand]:
        results: list[dict[Location, Array]] = [{} for _ in op.outputs]
        for step in steps:
            operands = [*map(self._in_form, args, step.alignment)]
            if step.mode is Mode.CUSTOM:
                made = self._transform.run_call(op, step.alignment, self._selection, operands)
            else:
                made = pieces.selected(op, step, operands, self._selection)
            for at, location, piece in zip(results, step.alignment[len(args) :], made, strict=True):
                if location is not None:
                    at[location] = piece
        return [*map(Pieces, results)]

    def _nested(self, nested: Nested, op: Op, *args: Operand) -> Sequence[Operand]:
        args = tuple(map(self.in_forms, args, nested.operands, op.in_types))
        if all(map(_is_whole, nested.schedules)) and not op.effects:
            return op.bind(*args)
        return self._transform.run_nested(self._body, op, nested.schedules, args)


def _is_whole(schedule: Schedule) -> bool:
    """Whether a body runs just as it was written."""
    forms = (*schedule.needs.values(), *schedule.outputs)
    if schedule.exchanges or not all(each <= WHOLE for each in forms):
        return False
    return all(_is_whole(inner) for each in schedule.nested.values() for inner in each.schedules)


def _zeros(type_: jax.core.ShapedArray) -> Array:
    """Stands for a value that nothing reads, or that has no elements."""
    return sharded_as(jnp.zeros(type_.shape, type_.dtype), type_)
