"""Making the `Replacement` that computes some of a region's results in one loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxform.graph import Node, Replacement, Value

from ..devices import shares
from ..terms import build, graphs
from ..terms.model import Operand, Slice, Term
from ..terms.named_axes import Axes, Axis, Layout, size
from ..terms.plans import Plan, Runner
from . import finishing, freezing
from .choices import CannotTile


class Result(NamedTuple):
    """A value of the graph, with its term and the axes of its dimensions."""

    value: Value
    term: Term
    layout: Layout


class Loop(NamedTuple):
    """The axes of the large arrays.

    Attributes:
        row: The one of `rows` to cut. It is None if a slice has left only one row.
        others: Those that are neither rows nor columns, such as the heads.
        trailing: Those of `others` that come after the columns, such as a point's features.
        needed: As in `Plan`, and so is `is_of_pairs`.
    """

    row: Axis | None
    rows: Axes
    columns: Axes
    others: Axes
    needed: Term | None = None
    is_of_pairs: bool = False
    trailing: Axes = ()


def replacement(
    results: Sequence[Result], loop: Loop, runner: Callable[[Plan], Runner], at: Node
) -> Replacement:
    """It runs the plan that `runner` is given, and the little that lies before and after that."""
    steps = [finishing.in_two_steps(result.term, loop.rows) for result in results]
    parts = [part for _, each in steps for part in each]
    leading = (axis for axis in loop.others if axis not in loop.trailing)
    order = *leading, *loop.rows, *loop.columns, *loop.trailing
    masks = [] if loop.needed is None else [loop.needed]
    frozen = freezing.FrozenTerms([*parts, *(x for x, _ in steps), *masks], order)
    remaining = iter(frozen.results)
    in_loop, finished, masks = ([next(remaining) for _ in each] for each in (parts, steps, masks))
    layouts = [frozen.layout(result.layout) for result in results]
    operands = [*filter(_is_before_loop, graphs.in_order(in_loop, stop=_is_before_loop))]
    # The loops take their mesh from an operand, so a region of positions alone is given one.
    operands = [*dict.fromkeys([*operands, *masks])] or [build.scalar(0, "int8")]
    planned: tuple[Term, ...] = ()
    run: Runner = lambda *operands: []
    if loop.row is not None:
        planned, (row,) = tuple(dict.fromkeys(in_loop)), frozen.axes([loop.row])
        if not all(row in x.axes or _is_summed(x, row) for x in planned):
            raise CannotTile("a result neither lies along the rows nor is a sum over them")
        plan = Plan(
            planned, (), row, frozen.axes(loop.columns), size(loop.rows), next(iter(masks), None)
        )
        devices = shares.devices_of(frozen.values, frozen.operands, frozen.axes(loop.rows))
        plan = dataclasses.replace(plan, devices=devices, is_of_pairs=loop.is_of_pairs)
        run = runner(plan.with_operands(operands))

    def replace(*arrays: Array) -> list[Array]:
        evaluate = freezing.evaluator(frozen.operands, arrays)
        evaluate.values.update(zip(planned, run(*map(evaluate, operands)), strict=True))
        return [evaluate.arranged(x, layout) for x, layout in zip(finished, layouts, strict=True)]

    values = [result.value for result in results]
    return Replacement(values, frozen.values, on_auto_axes(replace, values), at)


def _is_before_loop(x: Term) -> bool:
    return isinstance(x, Operand | Slice)


def _is_summed(x: Term, row: Axis) -> bool:
    return any(y.is_sum and row in y.over for y in graphs.in_order([x]))


def on_auto_axes(
    fn: Callable[..., list[Array]], results: Sequence[Value]
) -> Callable[..., list[Array]]:
    """On an Explicit mesh, leave the sharding of the new code to the compiler."""
    shardings = [value.type.sharding for value in results]
    explicit_axes = shardings[0].mesh.explicit_axes
    if not explicit_axes:
        return fn
    return jax.sharding.auto_axes(fn, axes=explicit_axes, out_sharding=shardings)
