"""Deciding whether the region around a seed is worth tiling, and in which loops."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax import lax

from jaxform import Op
from jaxform._analysis.families import EXPONENTIALS
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import CUSTOM_DERIVATIVES, VIEWS
from jaxform._common.tables import place
from jaxform.axes.signatures import Resizable
from jaxform.graph import Graph, Node, Replacement, Value

from ..terms import build, graphs
from ..terms.model import Dot, Matmul, Outside, Positional, Reduce, Term
from ..terms.named_axes import Axes, Axis, estimated_size, leaves, share_any, size
from ..terms.plans import Plan, Runner
from . import pairs, replacing
from .choices import CannotTile, Choices, NeedsColumns, Surroundings
from .growth import Growth
from .seeds import (
    ATTENTION,
    CROSS_ENTROPY,
    FEWEST_CLASSES,
    LARGE,
    PAIRS,
    SHORTEST_SEQUENCE,
    SHRINKAGE,
    Seed,
)

# A block of neighbouring rows would lie on one device, if the rows are split over devices. So they
# are divided into this many runs, and each block takes some rows of every run.
_RUNS = 16
# A later axis is cut in place of the first if it has at least this many rows.
_SHORTEST_CUT = 16
# With more loops than this, the large arrays are made often.
_FEW_LOOPS = 4
_NOUNS = {ATTENTION: "scores", CROSS_ENTROPY: "logits", PAIRS: "pairs"}


class Region(NamedTuple):
    """One way to replace a seed and what follows it.

    Attributes:
        members: The operations that depend on its seeds.
        matmuls: Those that it has taken in or that give it a small operand, as for a bias. They
            need no note of their own.
        makers: The others that make its large operands, such as a mask.
        left_whole: Why each large operand is held whole, with the node that makes it.
        footprint: Every node whose equation the search read.
    """

    seed: Seed
    members: set[Node]
    matmuls: set[Node]
    makers: set[Node]
    replacements: list[Replacement]
    left_whole: dict[Node, str]
    footprint: Collection[Node]

    @property
    def nodes(self) -> set[Node]:
        return self.members | self.makers


class Miss(NamedTuple):
    """A seed whose result stays whole.

    Attributes:
        reason: Why, or "" if it is an ordinary layer.
        members: The operations that were reached from it.
        footprint: As for `Region`.
    """

    seed: Seed
    reason: str
    members: set[Node]
    footprint: Collection[Node] = ()


def find(
    graph: Graph,
    seed: Seed,
    around: Surroundings,
    dot: Callable[[Op], Dot],
    runner: Callable[[str, Plan], Runner],
) -> Region | Miss:
    """The region around a seed, with either of its operands bringing the columns."""
    misses: list[Miss] = []
    footprint = {seed.node}
    attempts = [(side, seed.kind == PAIRS) for side in seed.sides]
    for side, may_transpose in attempts:
        choices = Choices(
            side,
            functools.partial(_choose_row, seed),
            dot,
            # Flattened tokens are best cut along their time axis.
            unflattens=seed.kind != ATTENTION,
            noun=_NOUNS[seed.kind],
            may_transpose=may_transpose,
        )
        growth = None
        try:
            growth = Growth(graph, seed, choices, around)
            growth.grow()
            return _region(seed._replace(kind=PAIRS) if may_transpose else seed, growth, runner)
        except CannotTile as error:
            reason = str(error) if seed.is_notable else ""
            if misses and may_transpose and reason != pairs.COSTLY:
                reason = misses[-1].reason  # It names what mixes the rows, which is the cause.
            footprint.update(growth.footprint if growth else ())
            misses.append(Miss(seed, reason, growth.nodes if growth else set(), footprint))
            # Loops in both directions come last, as they make the large arrays twice.
            if isinstance(error, NeedsColumns) and not attempts[-1][1]:
                attempts.append((seed.sides[0], True))
    # The side that got further has the more useful reason.
    return max(misses, key=lambda miss: (bool(miss.reason), len(miss.members)))


def _choose_row(seed: Seed, rows: Axes, columns: Axes) -> Axis:
    """The queries, or else time: the first axis is the likeliest to be split over devices."""
    static = [axis for axis in rows if isinstance(axis.size, int)]
    if not static or not isinstance(size(columns), int):
        raise CannotTile("a length is symbolic, so the number of blocks is not known")
    if seed.kind == PAIRS:
        return max(static, key=lambda axis: axis.size)
    if seed.kind == ATTENTION:
        return max(reversed(static), key=lambda axis: (axis.size == size(columns), axis.size))
    later = [axis for axis in static if axis is not rows[0] and axis.size >= _SHORTEST_CUT]
    return max(later or static, key=lambda axis: axis.size)


def _region(seed: Seed, growth: Growth, runner: Callable[[str, Plan], Runner]) -> Region:
    loops = _by_loop(growth)
    if seed.kind == PAIRS:
        kind = _checked_pairs(growth, [*loops.values()])
    else:
        kind = _checked_kind(seed, growth, [value for each in loops.values() for value in each])
    _check_nonlinear_rules(growth, list(loops.values()))
    replacements = []
    for (_, rows, is_transposed), values in loops.items():
        results = [replacing.Result(value, *growth.members[value][:2]) for value in values]
        loop = _loop(growth, rows, kind, is_transposed=is_transposed)
        loop = _for_pairs(loop, growth) if seed.kind == PAIRS else loop
        _check_cut(loop, [result.term for result in results])
        run = functools.partial(runner, kind)
        replacements.append(replacing.replacement(results, loop, run, growth.seed))
    area = estimated_size([growth.rows[0]]) * min(estimated_size([a]) for a in growth.columns)
    makers = {
        node
        for node in growth.absorbed
        if element_count(node.outputs[0].type) >= area and node.op.primitive.name not in VIEWS
    }
    every = graphs.in_order(member.term for member in growth.members.values())
    operands = [x for x in every if isinstance(x, Outside)]
    small = (x.value.producer for x in operands if not growth.is_large([x.axes]))
    matmuls = {node for node in (*growth.absorbed, *small) if node and is_matmul(node.op)}
    left_whole = _whole_operands(growth, operands)
    seed = seed._replace(kind=kind)
    return Region(seed, growth.nodes, matmuls, makers, replacements, left_whole, growth.footprint)


def _by_loop(growth: Growth) -> dict[tuple[int, Axes, bool], list[Value]]:
    """The results, by their stage, the slice of the rows that they come from, and direction."""
    loops = collections.defaultdict(list)
    for value in growth.results():
        x, _, _, is_transposed = growth.members[value]
        rows = growth.rows_of(x)
        if len(rows) > 1:
            raise CannotTile("different slices of the rows are combined")
        loops[growth.stage(x), next(iter(rows), ()), is_transposed].append(value)
    return loops


def _loop(growth: Growth, rows: Axes, kind: str, *, is_transposed: bool) -> replacing.Loop:
    """Cut the longest of the row axes. A reshape may have split the one that was chosen."""
    columns = leaves(growth.columns)
    if is_transposed:
        rows, columns = columns, rows
    row = max(leaves(rows), key=lambda axis: axis.size, default=None)
    if row is not None and row is leaves(*growth.order)[0] and kind == CROSS_ENTROPY:
        runs = math.gcd(row.size, _RUNS)
        if 1 < runs < row.size:
            growth.unifier.split(row, runs)
            row = row.parts[1]
    main = leaves(growth.rows, growth.columns)
    others = tuple(axis for axis in leaves(*growth.order) if axis not in main)
    return replacing.Loop(row, leaves(rows), leaves(columns), others, _needed(growth))


def _for_pairs(loop: replacing.Loop, growth: Growth) -> replacing.Loop:
    """A point's features stay last, where XLA sums them fastest."""
    trailing = itertools.takewhile(loop.others.__contains__, reversed(leaves(*growth.order)))
    return loop._replace(needed=None, is_of_pairs=True, trailing=tuple(trailing)[::-1])


def _check_cut(loop: replacing.Loop, results: Sequence[Term]) -> None:
    """After a slice or a concatenation, a transposed loop may have columns that it does not cut."""
    others = [axis for axis in loop.rows if axis is not loop.row]
    for x in graphs.in_order(results):
        if x.has(loop.columns) and x.has(others) and loop.row and not x.has([loop.row]):
            raise CannotTile("different slices of the columns are combined")


def _checked_pairs(growth: Growth, loops: Sequence[Sequence[Value]]) -> str:
    """`PAIRS`, or else it raises `CannotTile`, because tiling would not pay."""
    in_loops = [graphs.in_order(growth.members[v].term for v in values) for values in loops]
    uses = collections.Counter(x for each in in_loops for x in each if growth.is_large([x.axes]))
    elements = element_count(growth.seed.outputs[0].type)
    operands = [element_count(x.value.type) for x in uses if isinstance(x, Outside)]
    if not uses or max(operands, default=0) >= elements:
        raise CannotTile  # It is only a mask or a bias, for an array that is whole in any case.
    if elements < LARGE or growth.row_count * estimated_size(growth.columns) < pairs.FEWEST:
        raise CannotTile("fusing does not pay for so few pairs")
    largest = max(element_count(value.type) for values in loops for value in values)
    if elements < SHRINKAGE * largest:
        raise CannotTile(f"what comes of the pairs is less than {SHRINKAGE} times smaller")
    is_often = len(loops) > _FEW_LOOPS
    repeated = [x for x, count in uses.items() if count > (_FEW_LOOPS if is_often else 1)]
    main = leaves(growth.rows, growth.columns)
    if elements < pairs.HUGE and not pairs.is_cheap(repeated, main, is_repeated_often=is_often):
        raise CannotTile(pairs.COSTLY)
    return PAIRS


def _needed(growth: Growth) -> Term | None:
    """The rows that matter, if `unpad` has marked the operand of every maximum."""
    maxima = [node for node in growth.nodes if node.op.primitive.name == "reduce_max"]
    marks = [node.inputs[0].producer for node in sorted(maxima, key=lambda node: node.index)]
    masks = [growth.needed[mark] for mark in marks if mark in growth.needed]
    if not masks or len(masks) < len(marks):
        return None
    return functools.reduce(functools.partial(build.elementwise, lax.or_p), dict.fromkeys(masks))


def _checked_kind(seed: Seed, growth: Growth, results: Sequence[Value]) -> str:
    """Whether it is attention or a loss. It raises `CannotTile` if tiling would not pay."""
    every = graphs.in_order(growth.members[value].term for value in results)
    sums = [x for x in every if x.is_sum and x.mixes(growth.columns)]
    exponentials = [x for x in every if x.name in EXPONENTIALS and growth.is_large([x.axes])]
    # A softmax may also lie inside a function of each row that has a custom derivative.
    hidden = [x for x in every if _is_custom(x) and x.mixes(growth.columns) and seed.is_notable]
    after = graphs.dependents(every, exponentials + hidden, smooth=False)
    totals = [x for x in sums if isinstance(x, Reduce) and x in after and x.has(growth.rows)]
    has_softmax = bool(hidden or totals)
    # Attention's matmul reads the weights themselves. A CTC loss's reads their logarithms.
    weights = {*exponentials, *hidden}
    for x in every:
        if growth.is_large([x.axes]) and not weights.isdisjoint(x.inputs):
            weights.add(x)
    weighing = (x for x in after if not weights.isdisjoint(x.inputs))
    mixers = [x for x in (weighing if has_softmax else sums) if isinstance(x, Matmul)]
    is_attention = any(seed.kind == ATTENTION or growth.stage(x) == 0 for x in mixers)
    width = size(axis for axis in leaves(*growth.order) if share_any([axis], growth.columns))
    if not has_softmax:
        elements = element_count(seed.node.outputs[0].type)
        largest = max((element_count(value.type) for value in results), default=elements)
        if elements < max(LARGE, SHRINKAGE * largest):
            raise CannotTile  # It is an ordinary layer.
        if any(_is_stack_of_layers(x, growth) for x in every):
            raise CannotTile  # They are dense experts, whose matmuls cost too much to repeat.
    elif is_attention:
        for noun, length in (("queries", growth.row_count), ("keys", width)):
            if length < SHORTEST_SEQUENCE:
                raise CannotTile(f"fusing does not pay for fewer than {SHORTEST_SEQUENCE} {noun}")
    elif width < FEWEST_CLASSES:
        raise CannotTile(f"fusing does not pay for fewer than {FEWEST_CLASSES} classes")
    if is_attention:
        return ATTENTION
    return CROSS_ENTROPY if exponentials or hidden else PAIRS


def _is_stack_of_layers(x: Term, growth: Growth) -> bool:
    """Whether it is a matmul that sums over some of the columns, with a matrix for each other."""
    if not isinstance(x, Matmul) or not x.mixes(growth.columns):
        return False
    weights = (y for y in x.inputs if not y.has(growth.rows))
    return any(len({*leaves(y.axes)} & {*leaves(growth.columns)}) > 1 for y in weights)


def _is_custom(x: Term) -> bool:
    return isinstance(x, Positional) and x.is_custom


def _check_nonlinear_rules(growth: Growth, loops: Sequence[Sequence[Value]]) -> None:
    """A derivative rule that is not linear must run once for each element, in just one loop."""
    in_loops = [{*graphs.in_order(growth.members[v].term for v in values)} for values in loops]
    seen: set[Resizable] = set()
    for node in growth.nodes:
        x = growth.members[node.outputs[0]].term
        if node.op.kind not in CUSTOM_DERIVATIVES or not isinstance(x, Positional):
            continue
        if not x.has_nonlinear_derivative:
            continue
        # Equal calls might come to share one term, and each result of a call has its own.
        is_one_term = x.operation not in seen and len(node.outputs) == 1
        runs_once = is_one_term and sum(x in terms for terms in in_loops) == 1
        # Each block would add its own share to the gradient of an operand that lacks the rows.
        is_transposed = growth.members[node.outputs[0]].is_transposed
        rows = leaves(growth.columns if is_transposed else growth.rows[:1])
        has_rows = all({*rows} <= {*leaves(*x.layouts[array])} for array in x.nonlinear_arrays)
        if not (runs_once and has_rows):
            raise CannotTile(
                f"the derivative rule of {node.op.name} at {place(node.op.source)} is not linear, "
                "and would not see its whole cotangent exactly once"
            )
        seen.add(x.operation)


def _whole_operands(growth: Growth, operands: Sequence[Outside]) -> dict[Node, str]:
    reasons = {}
    for x in operands:
        node = x.value.producer
        if node and growth.is_large([x.axes]) and element_count(x.value.type) >= LARGE:
            reasons[node] = (
                f"an operand comes whole from {node.op.name or node.op.primitive.name} at "
                f"{place(node.op.source)}, which cannot run on blocks"
            )
    return reasons
