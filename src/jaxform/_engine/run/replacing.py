"""Running a graph with some of its values replaced."""

from __future__ import annotations

import collections
import contextlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import jax
from jax.typing import ArrayLike

from jaxform._compat import equations, values

from ..model import errors
from ..model.box import Box, materialize
from ..model.protocols import Handler
from ..model.site import innermost, is_users
from . import reach
from .dispatch import conform, dispatch
from .nodes import Node, Replacement, Value, Wired


class _NodeTask(NamedTuple):
    """A node, or a replacement that runs at a node. None is for a result that is not wanted."""

    node: Node
    inputs: Sequence[Value]
    outputs: Sequence[Value | None]
    replacement: Replacement | None = None

    @property
    def has_effects(self) -> bool:
        return self.replacement is None and bool(self.node.op.effects)


def run(
    graph: Wired,
    args: Sequence[ArrayLike],
    replacements: Sequence[Replacement],
    rules: Mapping[Node, Handler],
) -> list[jax.Array]:
    if len(args) != len(graph.inputs):
        raise TypeError(f"The body takes {len(graph.inputs)} argument(s), but got {len(args)}.")
    computed: dict[Value | None, ArrayLike | None] = dict(zip(graph.inputs, args, strict=True))
    replay = equations.replayer(graph._body.jaxpr)
    order, stuck = schedule(graph, replacements)
    if stuck:
        raise ValueError(
            f"The replacement at {stuck[0].node.op.source} takes a value that cannot be computed "
            "until its own results are."
        )
    for step in order:
        node, op = step.node, step.node.op
        operands = [computed.get(v, v.constant) for v in step.inputs]
        if step.replacement is not None:
            with _at(node):
                results: Sequence[jax.Array] = _replaced(node, step.replacement, operands)
        elif node.calls or node in rules or _is_touched(node, operands):
            with _at(node):
                results = dispatch(op, operands, rules.get(node))
        else:
            results = replay(op._eqn, operands)
        computed.update(zip(step.outputs, results, strict=True))
    return cast(list[jax.Array], [computed.get(v, v.constant) for v in graph.outputs])


def schedule(
    graph: Wired, replacements: Sequence[Replacement]
) -> tuple[list[_NodeTask], list[_NodeTask]]:
    """The steps that can run, in order, and the replacements that would wait for ever."""
    return _in_order(_needed(graph, _steps(graph, replacements)))


def _is_touched(node: Node, operands: Sequence[object]) -> bool:
    op = node.op
    boxed = any(isinstance(x, Box) for x in operands)
    return boxed or reach.rule_for(op) is not None or reach.enters(op)


def _replaced(node: Node, replacement: Replacement, operands: Sequence[object]) -> list[jax.Array]:
    try:
        returned = replacement.fn(*(values.as_array(materialize(x)) for x in operands))
        return conform(returned, [v.type for v in replacement.results], "The replacement")
    except Exception as error:
        errors.locate(error, lambda: f"While replacing the code at {node.op.source}")
        raise


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    """The scopes and settings of a node and its calls, and the user's innermost line."""
    with contextlib.ExitStack() as stack:
        for depth, op in enumerate(each.op for each in (*node.calls, node)):
            traceback = op._eqn.source_info.traceback
            is_own = not depth or (
                traceback is not op._frame.site.stale and is_users(innermost(traceback))
            )
            stack.enter_context(equations.Restored(op._eqn, source=is_own))
        yield


def _steps(graph: Wired, replacements: Sequence[Replacement]) -> list[_NodeTask]:
    """Everything that could run, with the calls opened that a replacement reaches into."""
    steps: list[_NodeTask] = []
    replaced: set[Value] = set()
    opened: set[Node] = set()
    for replacement in replacements:
        producers = [v.producer for v in replacement.results if v.producer is not None]
        if not producers or len(producers) != len(replacement.results):
            raise ValueError("A replacement needs results, and operations must compute them all.")
        if not replaced.isdisjoint(replacement.results):
            raise ValueError(f"Two replacements give the value at {producers[0].op.source}.")
        replaced.update(replacement.results)
        opened.update(call for node in producers for call in node.calls)
        at = replacement.at or producers[0]
        steps.append(_NodeTask(at, replacement.operands, replacement.results, replacement))
    for value in (v for replacement in replacements for v in replacement.operands):
        calls = value.producer.calls if value.producer else ()
        hiding = [i for i, call in enumerate(calls) if value not in call.outputs]
        opened.update(calls[: max(hiding, default=-1) + 1])
    for node in graph._all:
        if node not in opened and opened.issuperset(node.calls):
            outputs = [
                v if v not in replaced and v.producer and v.producer.index >= node.index else None
                for v in node.outputs
            ]
            steps.append(_NodeTask(node, node.inputs, outputs))
    return sorted(steps, key=lambda step: step.node.index)


def _needed(graph: Wired, steps: list[_NodeTask]) -> list[_NodeTask]:
    makers = {v: i for i, step in enumerate(steps) for v in step.outputs}
    pending = [i for i, step in enumerate(steps) if step.has_effects]
    pending += [makers[v] for v in graph.outputs if v in makers]
    needed: set[int] = set()
    while pending:
        if (i := pending.pop()) not in needed:
            needed.add(i)
            pending += [makers[v] for v in steps[i].inputs if v in makers]
    return [steps[i] for i in sorted(needed)]


def _in_order(steps: list[_NodeTask]) -> tuple[list[_NodeTask], list[_NodeTask]]:
    """The given order, except that a step waits for its operands and for earlier effects."""
    makers = {v: i for i, step in enumerate(steps) for v in step.outputs}
    waiting, followers, last_effect = [], collections.defaultdict(list), None
    for i, step in enumerate(steps):
        before = {makers[v] for v in step.inputs if v in makers}
        if step.has_effects:
            before.update(() if last_effect is None else (last_effect,))
            last_effect = i
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(i)
    ready, order = [i for i, count in enumerate(waiting) if not count], []
    while ready:
        order.append(steps[i := heapq.heappop(ready)])
        for later in followers[i]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, later)
    return order, [s for s, count in zip(steps, waiting, strict=True) if count and s.replacement]
