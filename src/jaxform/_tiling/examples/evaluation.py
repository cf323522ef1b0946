"""The transform that runs a scheduled body on one tile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jaxform import Body, Box, Op, Transform, materialize
from jaxform._analysis.primitives import OPEN
from jaxform._common.functions import unchanged

from . import operations
from .alignment import Alignment
from .analysis import Mode
from .grid import Grid, Position, Tile, replicated, sharded_as
from .schedule import WHOLE, Exchange, Forms, Schedule

# Runs a call with a custom derivative, given the operands' tiles.
RunCustom = Callable[[Op, Alignment, Tile, Sequence[Array]], list[Array]]


class Tiled(Box):
    """An array of which one tile is at hand for each of some positions, and perhaps the whole."""

    slices_by_leaf: ClassVar[bool] = True

    tiles: dict[Position, Array]
    whole: Array | None = None

    @property
    def type(self) -> jax.core.ShapedArray:
        position, tile = next(iter(self.tiles.items()))
        return jax.core.ShapedArray(position.resize(tile.shape, position.length), tile.dtype)

    def materialize(self) -> Array:
        if self.whole is None:
            raise ValueError("An array is needed whole, but was scheduled only in tiles.")
        return self.whole


Value = Array | Tiled


class OnTile(Transform):
    """Gives each exchange's part to the state, and takes its total from `totals`.

    The state has, for each exchange, how often it has run and its parts so far.

    Attributes:
        schedules: One for each body of the operation that it is applied to.
        index: The number of the tile.
        effects: Whether side effects happen. They do only once, when all totals are known.
    """

    traces_floats: ClassVar[bool] = False

    schedules: tuple[Schedule, ...]
    grid: Grid
    index: Array
    totals: Mapping[int, Array]
    effects: bool
    custom: RunCustom

    def evaluate(self, body: Body, *args: Value) -> Sequence[Value]:
        schedule = next(s for s in self.schedules if s.plan.body.jaxpr is body.jaxpr)
        run = _Run(self, schedule, body)
        rules = {op: rule for i, op in enumerate(body.ops) if (rule := run.rule(i, op))}
        results = body.run(*map(run.collected, body.inputs, args), rules=rules)
        return [*map(run.in_forms, results, schedule.outputs, (v.aval for v in body.outputs))]


class _Run:
    """One evaluation of a body."""

    def __init__(self, transform: OnTile, schedule: Schedule, body: Body) -> None:
        self._transform, self._schedule, self._body = transform, schedule, body
        self._tile = Tile(transform.grid, transform.index)

    def rule(self, index: int, op: Op) -> Callable[..., Value | Sequence[Value]] | None:
        schedule, mode = self._schedule, self._schedule.plan.steps[index].mode
        if mode is Mode.SKIPPED:
            rule: Callable[..., Sequence[Value]] = lambda op, *args: args
        elif index in schedule.nested:
            rule = functools.partial(self._nested, *schedule.nested[index])
        elif index not in schedule.runs or (
            op.effects and not op.outputs and not self._transform.effects
        ):
            return lambda op, *args: [*map(_unread, op.out_types)]
        elif not schedule.runs[index]:
            return unchanged if op.bodies or op.has_lazy_rules else None
        else:
            rule = functools.partial(self._on_tiles, index)
        return lambda op, *args: [*map(self.collected, op.outputs, rule(op, *args))]

    def collected(self, var: Var, x: Value) -> Value:
        """With the whole array too, if it is tiled and is needed in another form."""
        if (exchange := self._schedule.collections.get(var)) is None:
            return x
        position = cast(Position, exchange.facts.position)
        tile = self._form(x, position)
        whole = self._tile.grid.join(self._exchange(exchange, tile), position)
        return Tiled({position: tile}, sharded_as(whole, var.aval))

    def in_forms(self, x: Value, forms: Forms, type_: jax.core.ShapedArray) -> Value:
        """In exactly these forms, as the two sides of a construct's boundary must agree."""
        if not forms:
            return _unread(type_)
        whole = self._form(x, None) if None in forms else None
        tiles = {form: self._form(x, form) for form in forms if form}
        return Tiled(tiles, whole) if tiles else self._form(x, None)

    def _form(self, x: Value, position: Position | None) -> Array:
        if position is None:
            return materialize(x)
        if isinstance(x, Tiled) and position in x.tiles:
            return x.tiles[position]
        return self._tile.take(jnp.asarray(materialize(x)), position)

    def _on_tiles(self, index: int, op: Op, *args: Value) -> Sequence[Value]:
        step, tile = self._schedule.plan.steps[index], self._tile
        results: list[dict[Position, Array]] = [{} for _ in op.outputs]
        for alignment in self._schedule.runs[index]:
            operands = [*map(self._form, args, alignment)]
            if step.mode is Mode.REDUCED:
                exchanges = self._schedule.reductions[index]
                return [
                    operations.reduced(op, alignment, operands, tile, exchanges, self._exchange)
                ]
            if step.mode is Mode.CUSTOM:
                tiles = self._transform.custom(op, alignment, tile, operands)
            else:
                tiles = operations.on_tile(op, alignment, operands, tile)
            for result, position, x in zip(results, alignment[len(args) :], tiles, strict=True):
                result[cast(Position, position)] = x
        return [*map(Tiled, results)]

    def _nested(
        self, schedules: Sequence[Schedule], forms: Sequence[Forms], op: Op, *args: Value
    ) -> Sequence[Value]:
        args = tuple(map(self.in_forms, args, forms, op.in_types))
        if all(map(_is_whole, schedules)) and not op.effects:
            return op.bind(*args)
        # Only the exchanges inside it pass through a construct.
        numbers, outside = [n for s in schedules for n in s.exchanges], self._body.state
        totals = {n: self._transform.totals[n] for n in numbers}
        inner = dataclasses.replace(self._transform, schedules=tuple(schedules), totals=totals)
        holder = self._body
        holder.state = {n: outside[n] for n in numbers}
        if op.kind in OPEN:
            results = op.using(inner)(*args)
        else:  # A `Fused` operation's formula runs in line.
            holder = schedules[0].plan.body.using(inner, holder.state)
            results = holder(*args)
        self._body.state = outside | holder.state
        return results

    def _exchange(self, exchange: Exchange, part: Array) -> Array:
        state, total = self._body.state, self._transform.totals[exchange.number]
        (count, parts), part = state[exchange.number], replicated(part)
        if exchange.trips != 1:
            part = lax.dynamic_update_index_in_dim(parts, part, count, 0)
            total = lax.dynamic_index_in_dim(total, count, 0 if exchange.is_summed else 1, False)
        self._body.state = state | {exchange.number: (count + 1, part)}
        return total


def _is_whole(schedule: Schedule) -> bool:
    """Whether a body runs just as it was written."""
    forms = (*schedule.needs.values(), *schedule.outputs)
    nested = (inner for schedules, _ in schedule.nested.values() for inner in schedules)
    is_local = not schedule.exchanges
    return is_local and all(each <= WHOLE for each in forms) and all(map(_is_whole, nested))


def _unread(type_: jax.core.ShapedArray) -> Array:
    """Stands for a value that nothing reads."""
    return jnp.zeros(type_.shape, type_.dtype)
