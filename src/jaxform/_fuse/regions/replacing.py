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
from ..terms.model import Operand, Reduce, Slice, Term
from ..terms.named_axes import Axes, Axis, Layout, leaves, size
from ..terms.plans import Plan, Runner
from . import freezing
from .growth import CannotTile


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
        needed: As in `Plan`.
    """

    row: Axis | None
    rows: Axes
    columns: Axes
    others: Axes
    needed: Term | None = None


def replacement(
    results: Sequence[Result], loop: Loop, runner: Callable[[Plan], Runner], at: Node
) -> Replacement:
    """It runs the plan that `runner` is given, and the little that lies before and after that."""
    in_loop = [_for_each_row(result.term, loop.rows) for result in results]
    order = *loop.others, *loop.rows, *loop.columns
    masks = [] if loop.needed is None else [loop.needed]
    frozen = freezing.Frozen([*in_loop, *(result.term for result in results), *masks], order)
    count = len(results)
    in_loop, finished, masks = (frozen.results[i * count : (i + 1) * count] for i in range(3))
    layouts = [frozen.layout(result.layout) for result in results]
    operands = [*filter(_is_before_loop, graphs.in_order(in_loop, stop=_is_before_loop))]
    operands = [*dict.fromkeys([*operands, *masks])]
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
        run = runner(dataclasses.replace(plan, devices=devices).with_operands(operands))

    def replace(*arrays: Array) -> list[Array]:
        evaluate = freezing.evaluator(frozen.operands, arrays)
        evaluate.values.update(zip(planned, run(*map(evaluate, operands)), strict=True))
        for part, x in zip(in_loop, finished, strict=True):
            if part is not x:
                remaining = tuple(axis for axis in x.over if axis in part.axes)
                evaluate.values[x] = evaluate(x.but(inputs=[part], over=remaining))
        return [evaluate.arranged(x, layout) for x, layout in zip(finished, layouts, strict=True)]

    values = [result.value for result in results]
    return Replacement(values, frozen.values, on_auto_axes(replace, values), at)


def _for_each_row(x: Term, rows: Axes) -> Term:
    """What to compute on blocks for a result. A maximum over the rows is finished afterwards."""
    if not isinstance(x, Reduce) or x.is_sum or not x.mixes(rows):
        return x
    others = tuple(axis for axis in leaves(x.over) if axis not in leaves(rows))
    return build.reduce(x.equation, x.inputs[0], others)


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
