"""Deciding whether the region around a seed is worth tiling, and replacing it."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxform import Op
from jaxform._analysis.axes import Axes, Axis, estimated_size, leaves, size, split
from jaxform._analysis.families import EXPONENTIALS
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Replacement, Value

from . import terms
from .custom import CustomCall
from .evaluation import Evaluator
from .growth import CannotTile, Growth, per_row
from .lifting import MOVES
from .plans import Frozen, Plan, Runner, as_operands
from .seeds import (
    ATTENTION,
    CROSS_ENTROPY,
    FEWEST_CLASSES,
    LARGE,
    SHORTEST_SEQUENCE,
    SHRINKAGE,
    Seed,
)
from .terms import Dot, Kind, Term

# Rows that may be split over devices are taken in this many runs, so each block has some of each.
_RUNS = 16


class Region(NamedTuple):
    """One way to replace a seed and what follows it.

    Attributes:
        members: The operations that depend on its seeds.
        matmuls: The others that it has taken in, such as one that looks up a bias.
        nodes: Those, and the ones that make its large operands.
        left_whole: Why each large operand is held whole, with the node that makes it.
    """

    seed: Seed
    members: set[Node]
    matmuls: set[Node]
    nodes: set[Node]
    replacements: list[Replacement]
    left_whole: dict[Node, str]


class Miss(NamedTuple):
    """A seed whose result stays whole.

    Attributes:
        reason: Why, or "" if it is an ordinary layer.
        members: The operations that were reached from it.
    """

    seed: Seed
    reason: str
    members: set[Node]


def find(
    graph: Graph, seed: Seed, dot: Callable[[Op], Dot], runner: Callable[[str, Plan], Runner]
) -> Region | Miss:
    """The region around a seed, with either of its operands bringing the columns."""
    noun, misses = "scores" if seed.kind == ATTENTION else "logits", []
    for side in seed.sides:
        growth = None
        try:
            choose = functools.partial(_choose_row, seed)
            growth = Growth(graph, seed.node, side, choose, dot, noun)
            growth.grow()
            return _region(seed, growth, runner)
        except CannotTile as error:
            reason = str(error) if seed.is_notable else ""
            misses.append(Miss(seed, reason, growth.nodes if growth else set()))
    return max(misses, key=lambda miss: (bool(miss.reason), len(miss.members)))


def _choose_row(seed: Seed, rows: Axes, columns: Axes) -> Axis:
    """The queries, or else time: the first axis is the likeliest to be split over devices."""
    static = [axis for axis in rows if isinstance(axis.size, int)]
    if not static or not isinstance(size(columns), int):
        raise CannotTile("a length is symbolic, so the number of blocks is not known")
    if seed.kind == ATTENTION:
        return max(reversed(static), key=lambda axis: (axis.size == size(columns), axis.size))
    return max(static, key=lambda axis: (axis is not rows[0] and axis.size >= 16, axis.size))


def _region(seed: Seed, growth: Growth, runner: Callable[[str, Plan], Runner]) -> Region:
    groups: dict[tuple[int, Axes], list[Value]] = collections.defaultdict(list)
    for value in growth.results():
        x = growth.members[value].term
        rows = growth.rows_of(x)
        if len(rows) > 1:
            raise CannotTile("different slices of the rows are combined")
        groups[growth.stage(x), next(iter(rows), ())].append(value)
    kind = _checked_kind(seed, growth, [v for values in groups.values() for v in values])
    replacements = [
        _replacement(growth, rows, values, functools.partial(runner, kind), kind)
        for (_, rows), values in groups.items()
    ]
    every = terms.in_order(member.term for member in growth.members.values())
    whole = [x.detail for x in every if x.kind is Kind.OPERAND and growth.is_large([x.axes])]
    left_whole = {
        node: f"an operand comes whole from {node.op.name or node.op.primitive.name} at "
        f"{place(node.op.source)}, which cannot run on blocks"
        for value in whole
        if isinstance(value, Value)
        and (node := value.producer)
        and element_count(value.type) >= LARGE
    }
    area = estimated_size([growth.rows[0]]) * min(estimated_size([a]) for a in growth.columns)
    makers = {
        n
        for n in growth.absorbed
        if element_count(n.outputs[0].type) >= area and n.op.primitive.name not in MOVES
    }
    return Region(
        seed._replace(kind=kind),
        growth.nodes,
        {n for n in growth.absorbed if is_matmul(n.op)},
        growth.nodes | makers,
        replacements,
        left_whole,
    )


def _checked_kind(seed: Seed, growth: Growth, results: Sequence[Value]) -> str:
    every = terms.in_order(growth.members[value].term for value in results)
    columns = set(leaves(growth.columns))
    sums = [x for x in every if x.is_sum and not columns.isdisjoint(leaves(x.over))]
    exponentials = [x for x in every if x.name in EXPONENTIALS and growth.is_large([x.axes])]
    # A softmax may also lie inside a function of each row that has a custom derivative.
    hidden = [x for x in every if isinstance(x.detail, CustomCall) and x.over and seed.is_notable]
    after = terms.dependents(every, exponentials + hidden, smooth=False)
    totals = (x for x in sums if x.kind is Kind.REDUCE and x in after and x.has(growth.rows))
    has_softmax = bool(hidden) or any(totals)
    matmuls = [x for x in (every if has_softmax else sums) if x.kind is Kind.MATMUL]
    is_attention = any(x in after or not has_softmax for x in matmuls if not growth.stage(x))
    elements = element_count(seed.node.outputs[0].type)
    width = size(a for a in leaves(*growth.order) if a in columns)
    if not has_softmax:
        largest = max((element_count(value.type) for value in results), default=elements)
        if elements < max(LARGE, SHRINKAGE * largest):
            raise CannotTile  # It is an ordinary layer.
    elif not is_attention and width < FEWEST_CLASSES:
        raise CannotTile(f"fusing does not pay for fewer than {FEWEST_CLASSES} classes")
    elif is_attention:
        for noun, length in (("queries", growth.row_count), ("keys", width)):
            if length < SHORTEST_SEQUENCE:
                raise CannotTile(f"fusing does not pay for fewer than {SHORTEST_SEQUENCE} {noun}")
    return ATTENTION if is_attention else CROSS_ENTROPY


def _replacement(
    growth: Growth, rows: Axes, values: Sequence[Value], runner: Callable[[Plan], Runner], kind: str
) -> Replacement:
    members = [growth.members[value] for value in values]
    rows, columns = leaves(rows), leaves(growth.columns)
    row = max(rows, key=lambda axis: axis.size, default=None)
    is_first = row is leaves(*growth.order)[0] if row else False
    if (
        row
        and is_first
        and kind == CROSS_ENTROPY
        and 1 < (runs := math.gcd(row.size, _RUNS)) < row.size
    ):
        split(row, runs)
        row = row.parts[1]
    others = [a for a in leaves(*growth.order) if a not in (*columns, *leaves(growth.rows))]
    inner = [per_row(member.term, leaves(rows)) for member in members]
    try:
        frozen = Frozen([*inner, *(member.term for member in members)], (*others, *rows, *columns))
    except ValueError:
        raise CannotTile("an array is combined with its own transpose") from None
    inner, finished = frozen.results[: len(members)], frozen.results[len(members) :]
    layouts = [frozen.layout(member.layout) for member in members]
    is_outside = lambda x: x.kind is Kind.OPERAND or x.kind is Kind.SLICE
    operands = [*filter(is_outside, terms.in_order(inner, stop=is_outside))]
    plan = None
    if row is not None:
        plan = Plan(
            tuple(dict.fromkeys(inner)), (), frozen.axes([row])[0], frozen.axes(columns), size(rows)
        )
        if not all(plan.row in x.axes or _is_summed(x, plan.row) for x in plan.results):
            raise CannotTile("a result neither lies along the rows nor is a sum over them")
    run = plan and runner(plan.with_operands(operands))

    def replace(*arrays: Array) -> list[Array]:
        evaluate = Evaluator(as_operands(frozen.operands, arrays))
        if plan and run:
            results = dict(zip(plan.results, run(*map(evaluate, operands)), strict=True))
            evaluate.values.update(results)
            for part, x in zip(inner, finished, strict=True):
                if part is not x:
                    rest = tuple(axis for axis in x.over if axis in part.axes)
                    evaluate.values[x] = evaluate(x.but(inputs=[part], over=rest))
        return [evaluate.arranged(*pair) for pair in zip(finished, layouts, strict=True)]

    fn = _on_auto_axes(replace, [value.type for value in values])
    return Replacement(values, frozen.values, fn, growth.seed)


def _is_summed(x: Term, row: Axis) -> bool:
    return any(y.is_sum and row in y.over for y in terms.in_order([x]))


def _on_auto_axes(
    fn: Callable[..., list[Array]], types: Sequence[jax.core.ShapedArray]
) -> Callable[..., list[Array]]:
    """On an Explicit mesh, leave the sharding of the new code to the compiler."""
    mesh = types[0].sharding.mesh
    if not mesh.explicit_axes:
        return fn
    shardings = [type_.sharding for type_ in types]
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)
