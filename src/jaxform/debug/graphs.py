"""A program as nodes and edges, at a chosen level of detail."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Program, Source
from jaxform._common.tables import place

# Arguments with more leaves than this are named in the nodes that read them, when space is short.
_FEW_LEAVES = 6


class Cluster(NamedTuple):
    """A named scope, or one body of a construct."""

    number: int
    label: str
    is_scope: bool


@dataclasses.dataclass(eq=False)
class Vertex:
    """`role` is "input", "output", "operation" or "summary"."""

    role: str
    label: str
    types: Sequence[ShapedArray]
    groups: tuple[Cluster, ...] = ()
    sources: Sequence[Source] = ()
    # For each node that it reads, whether it does so only from the iteration before.
    reads: dict[Vertex, bool] = dataclasses.field(default_factory=dict)


def build(program: Program) -> list[Vertex]:
    """Every operation, however deep."""
    nodes = [
        Vertex("input", p, [v.aval]) for p, v in zip(program.paths, program.inputs, strict=True)
    ]
    numbers = itertools.count()

    def add(role: str, label: str, types: Any, groups: Any, sources: Any, reads: Any) -> Vertex:
        nodes.append(Vertex(role, label, types, groups, sources, dict.fromkeys(reads, False)))
        return nodes[-1]

    def visit(body: Body, inputs: Sequence[list[Vertex]], groups: tuple[Cluster, ...]) -> list[Any]:
        makers = dict(zip(body.inputs, inputs, strict=True))
        scopes: tuple[Cluster, ...] = ()

        def read(atoms: Sequence[Var | Literal]) -> list[list[Vertex]]:
            return [[] if type(v) is Literal else makers.get(v, []) for v in atoms]

        for op in body.ops:
            names = op.local_scope.split("/") if op.local_scope else []
            same = [
                *itertools.takewhile(lambda p: p[0].label == p[1], zip(scopes, names, strict=False))
            ]
            scopes = (
                *scopes[: len(same)],
                *(Cluster(next(numbers), n, True) for n in names[len(same) :]),
            )
            makers.update(
                zip(op.outputs, visit_op(op, read(op.inputs), groups + scopes), strict=True)
            )
        return read(body.outputs)

    def visit_op(
        op: Op, operands: list[list[Vertex]], groups: tuple[Cluster, ...]
    ) -> list[list[Vertex]]:
        name = "checkpoint" if op.kind == "checkpoint" else op.primitive.name
        bodies = [body for body in op.bodies if body.role != "combiner"]
        if not bodies:
            node = add(
                "operation", name, op.out_types, groups, [op.source], itertools.chain(*operands)
            )
            return [[node]] * len(op.outputs)
        is_counted = op.kind == "loop" and bodies[0].trips is not None
        title = f"{name} x {bodies[0].trips}" if is_counted else f"{name} {op.name or ''}"
        groups = (*groups, Cluster(next(numbers), title.strip(), False))
        results: list[list[Vertex]] = [[] for _ in op.outputs]
        # One node stands for whatever the construct does that is not in its bodies.
        loose = [x for i, x in enumerate(operands) if all(i not in b.operands for b in bodies)]
        latest = list(operands)  # A loop's test reads the carries that its body makes.
        for number, body in sorted(enumerate(bodies), key=lambda pair: pair[1].role == "test"):
            role = f"branch {number}" if body.role == "branch" else body.role
            inner = (*groups, Cluster(next(numbers), role, True)) if len(bodies) > 1 else groups
            inputs = [[] if i is None else latest[i] for i in body.operands]
            carried = {
                i: add("operation", "carry", [body.inputs[i].aval], inner, [op.source], inputs[i])
                for i in body.carries
                if i is not None
            }
            for i, node in carried.items():
                if (operand := body.operands[i]) is not None:
                    latest[operand] = [node]
            outputs = visit(
                body, [[carried[i]] if i in carried else x for i, x in enumerate(inputs)], inner
            )
            for makers, result, carry in zip(outputs, body.results, body.carries, strict=True):
                if carry is not None:
                    carried[carry].reads.update(dict.fromkeys(makers, True))
                if result is None:
                    loose.append(makers)
                else:
                    results[result] = results[result] + makers
        if loose:
            rest = add(
                "operation", name, op.out_types, groups, [op.source], itertools.chain(*loose)
            )
            return [[*makers, rest] for makers in results]
        return results

    outputs = visit(program, [[node] for node in nodes], ())
    for i, (atom, makers) in enumerate(zip(program.outputs, outputs, strict=True)):
        add("output", f"result {i}" if len(outputs) > 1 else "result", [atom.aval], (), (), makers)
    return nodes


def level(node: Vertex) -> int:
    return len(node.groups)


def condense(nodes: list[Vertex], depth: int, *, by_line: bool) -> list[Vertex]:
    """Make one node of each group below `depth`, and with `by_line`, of each run of one line."""
    runs, last = itertools.count(), None
    members: dict[Any, list[Vertex]] = {}
    for node in nodes:
        key: Any = node
        if level(node) > depth and not (by_line and _is_small_call(node, depth)):
            key = node.groups[depth]
        elif by_line and node.role == "operation":
            line = node.groups[:depth], node.sources[0], node.label == "carry"
            key = last = last if last and last[0] == line else (line, next(runs))
        elif by_line:
            key = node.role, _argument(node.label) if node.role == "input" else ""
        members.setdefault(key, []).append(node)

    merged = {key: _merge(key, group, depth) for key, group in members.items()}
    new = {node: merged[key] for key, group in members.items() for node in group}
    crowds = {
        key
        for key, group in members.items()
        if group[0].role == "input" and len(group) > _FEW_LEAVES
    }
    hidden = {merged[key] for key in crowds}
    for key, group in members.items():
        reads = [(source, late) for node in group for source, late in node.reads.items()]
        merged[key].reads = {
            new[s]: late for s, late in reads if new[s] not in (*hidden, merged[key])
        }
        if weights := [s.label for s, _ in reads if new[s] in hidden]:
            merged[key].label += f"\n{_common_path(weights)}"
    return [node for node in merged.values() if node not in hidden]


def _is_small_call(node: Vertex, depth: int) -> bool:
    """Calls such as `jnp.where` and the scopes of `jnp.einsum` belong to their line."""
    group = node.groups[depth]
    return "->" in group.label or group.label.startswith(("jit ", "custom_jvp_call "))


def _argument(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


def _common_path(paths: list[str]) -> str:
    parts = [path.replace("[", "\0[").replace(".", "\0.").split("\0") for path in paths]
    shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))
    return "".join(column[0] for column in shared)


def _merge(key: Any, group: list[Vertex], depth: int) -> Vertex:
    first, last = group[0], group[-1]
    sources = list(dict.fromkeys(source for node in group for source in node.sources))
    if isinstance(key, Cluster):
        label = f"{key.label}\n{len(group)} operation{'s' * (len(group) > 1)}"
        return Vertex("summary", label, last.types, first.groups[:depth], sources)
    if len(group) == 1:
        return Vertex(first.role, first.label, first.types, first.groups[:depth], sources)
    if first.role != "operation":
        return Vertex(first.role, f"{key[1] or 'results'}: {len(group)} arrays", ())
    function = sources[0].function.rpartition(".")[2]
    label = f"{place(sources[0])} {function}\n{len(group)} operations"
    return Vertex("summary", label, last.types, first.groups[:depth], sources)
