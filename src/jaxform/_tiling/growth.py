"""Growing a region forwards from a matmul, until only small values leave it."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp

from jaxform import Op
from jaxform._analysis.axes import (
    Axes,
    Axis,
    Layout,
    estimated_size,
    fresh,
    leaves,
    size,
    unify,
    unify_layouts,
)
from jaxform._analysis.matmuls import size as element_count
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Value

from . import lifting, narrowing, terms
from .lifting import HINTS, MOVES
from .terms import Dot, Equation, Kind, Term
from .upstream import Upstream

# Each stage computes the large arrays again.
_MOST_STAGES = 4


class CannotTile(Exception):
    """The large arrays must be held whole. The message says why, if they are worth a mention."""


class Role(enum.Enum):
    LARGE = enum.auto()
    ROW = enum.auto()  # A few numbers for each row, such as its maximum.
    MIXED = enum.auto()  # The result of a matmul over the columns, such as attention's.
    SUMMED = enum.auto()  # A sum over the rows, of which a block holds only its share.
    FINAL = enum.auto()  # Any other. The region does not follow it.


class Member(NamedTuple):
    """A value that the region computes."""

    term: Term
    layout: Layout
    role: Role


class _AnotherSeed(Exception):
    pass


class Growth(Upstream):
    """The region around one matmul.

    Args:
        graph: The graph that holds it.
        seed: The matmul.
        side: Which of its operands brings the columns.
        choose_row: Picks the axis to cut, from the other operand's axes, given the columns.
        dot: Says how a matmul runs. It may raise `CannotTile`.
        noun: What to call the large arrays in a message.

    Attributes:
        members: The values that depend on the seeds and belong to the region.
        order: The axes of the seed's result.
        nodes: The operations that make the members.
    """

    def __init__(
        self,
        graph: Graph,
        seed: Node,
        side: int,
        choose_row: Callable[[Axes, Axes], Axis],
        dot: Callable[[Op], Dot],
        noun: str,
    ) -> None:
        super().__init__(seed.op.settings)
        self._graph, self._dot, self._noun = graph, dot, noun
        self.seed = seed
        self.members: dict[Value, Member] = {}
        self.nodes: set[Node] = set()
        self._stages: dict[Value, int] = {}
        self._slices: dict[tuple[Axis, int, int], Axes] = {}
        lifted = cast(lifting.Lifted, lifting.lift(seed.op))
        self.unflattens = noun == "logits"  # Flattened tokens are best cut along their time axis.
        for value, layout in zip(seed.inputs, lifted.inputs, strict=True):
            self.pull(value, layout)
        (self.order,), sides = lifted.outputs, [leaves(*layout) for layout in lifted.inputs]
        rows, columns = (
            tuple(a for a in sides[i] if a not in sides[1 - i]) for i in (1 - side, side)
        )
        if not rows or not columns:
            raise CannotTile(f"the {noun} are no larger than an operand of their matmul")
        self.rows, self.columns = [choose_row(rows, columns)], list(columns)
        self.row_count = estimated_size(rows)
        self._seeds = {seed: self.order}

    def grow(self) -> None:
        """Find the members, with any other matmul whose result meets the seed's as a seed too."""
        while True:
            for collection in (self.members, self.nodes, self._stages, self._pulled):
                collection.clear()
            try:
                return self._scan()
            except _AnotherSeed:
                continue

    def results(self) -> list[Value]:
        """The members that the rest of the program needs."""

        @functools.cache
        def is_needed(value: Value) -> bool:
            return value.is_output or value in operands or any(map(remains, value.readers))

        def remains(node: Node) -> bool:
            if node in self.nodes:
                return False
            return node not in self.absorbed or any(map(is_needed, node.outputs))

        ordered = terms.in_order(member.term for member in self.members.values())
        operands = {x.detail for x in ordered if x.kind is Kind.OPERAND}
        needed = (v for v, m in self.members.items() if m.role is not Role.LARGE and is_needed(v))
        return list(dict.fromkeys(map(self._before_moves, needed)))

    def _before_moves(self, value: Value) -> Value:
        """Another region may read a result from before it is rearranged, so that is replaced."""
        while (node := cast(Node, value.producer)).op.primitive.name in MOVES:
            value = node.inputs[0]
        return value

    def stage(self, x: Term) -> int:
        """How many times the region must run before the operands of a term are all known."""
        operands = (y.detail for y in terms.in_order([x]) if y.kind is Kind.OPERAND)
        return max(map(self._stage_after, cast(Sequence[Value], operands)), default=0)

    def rows_of(self, x: Term) -> frozenset[Axes]:
        """The row axes along which a term's matmuls lie. A slice makes a new one."""
        matmuls = [y for y in terms.in_order([x]) if y.kind is Kind.MATMUL]
        return frozenset(leaves([row]) for row in self.rows if any(y.has([row]) for y in matmuls))

    def member(self, value: Value, layout: Layout) -> Term | None:
        member = self.members.get(value)
        if member is None or member.role not in (Role.LARGE, Role.ROW):
            return None
        if not unify_layouts(layout, member.layout):
            raise self._refusal(cast(Node, value.producer), "are reshaped in two ways after")
        return member.term

    def build(self, node: Node, lifted: lifting.Lifted, inputs: list[Term]) -> list[Term]:
        results = list(lifted.build(*inputs))
        if results[0].kind is Kind.MATMUL and node.op.primitive.name == "dot_general":
            is_growing = self.is_large(lifted.outputs[0]) and not any(
                map(self.is_large, lifted.inputs)
            )
            is_as_large = 2 * element_count(node.op.out_types[0]) >= element_count(
                self.seed.op.out_types[0]
            )
            if is_growing and is_as_large and node not in self._seeds:
                self._seeds[node] = lifted.outputs[0]
                raise _AnotherSeed
            return [results[0].but(detail=self._dot(node.op))]
        if node.op.primitive.name.startswith("reduce_") and results[0].kind is Kind.REDUCE:
            return [narrowing.reduce_pieces(results[0]) or results[0]]
        return results

    def _scan(self) -> None:
        first, last = (fn(node.index for node in self._seeds) for fn in (min, max))
        for node in itertools.dropwhile(lambda node: node.index < first, self._graph.nodes):
            if node.index > last:
                break
            roles = {self.members[v].role for v in node.inputs if v in self.members}
            if node in self._seeds or Role.LARGE in roles:
                self._admit(node)
            elif not (roles and self._may_join(node, roles) and self._join(node, roles) is None):
                stage = max(map(self._stage_after, node.inputs), default=0)
                self._stages.update(dict.fromkeys(node.outputs if stage else (), stage))
                continue
            last = max([last, *(r.index for v in node.outputs for r in v.readers[-1:])])

    def _admit(self, node: Node) -> None:
        if (objection := self._join(node, {Role.LARGE})) is not None:
            raise self._refusal(node, objection)
        for value in node.outputs:
            if value.is_output and self.members[value].role is Role.LARGE:
                raise CannotTile(
                    f"the {self._noun} are returned, or leave a loop, a branch or a call"
                )
            if self.stage(self.members[value].term) >= _MOST_STAGES:
                raise self._refusal(node, "would be computed too many times to reach")

    def _stage_after(self, value: Value) -> int:
        if value in self.members and value not in self._stages:
            self._stages[value] = self.stage(self.members[value].term) + 1
        return self._stages.get(value, 0)

    def _may_join(self, node: Node, roles: set[Role]) -> bool:
        """Whether an operation on small members is best run on each block too."""
        name = node.op.primitive.name
        inside = [v for v in node.inputs if v in self.members]
        stage = max(map(self._stage_after, inside))
        if any(self._stage_after(v) >= stage for v in node.inputs if v not in inside):
            return False
        largest = max(element_count(v.type) for v in inside)
        if node.op.effects or any(
            element_count(v.type) > largest for v in (*node.inputs, *node.outputs)
        ):
            return False
        if roles == {Role.ROW}:
            return name != "dot_general"
        if roles == {Role.SUMMED}:
            return _is_linear(node, inside)
        if roles == {Role.MIXED}:
            return name in MOVES
        return roles == {Role.MIXED, Role.ROW} and name in ("div", "mul")

    def _join(self, node: Node, roles: set[Role]) -> str | None:
        """Make a node's results members, or else say what the large arrays do there."""
        name, is_optional = node.op.primitive.name, Role.LARGE not in roles
        if (lifted := self.lift(node)) is None:
            return "go into"
        if node in self._seeds:
            unify_layouts(lifted.outputs[0], self._seeds[node])
        inside = {
            i: self.members[v]
            for i, v in enumerate(node.inputs)
            if v in self.members and (is_optional or self.members[v].role in (Role.LARGE, Role.ROW))
        }
        if len({self.rows_of(m.term) for m in inside.values()}) > 1 and roles == {Role.SUMMED}:
            return "go into"
        if name == "dot_general":
            summed = node.op.params["dimension_numbers"][0]
            inside = {i: self._relabelled(m, summed[i]) for i, m in inside.items()}
        if not all(unify_layouts(lifted.inputs[i], m.layout) for i, m in inside.items()):
            return "are reshaped across their axes by"
        if name in ("concatenate", "pad", "slice", "split") or node.op.kind:
            self.widen_families(lifted)
        inputs = [
            inside[i].term if i in inside else self.pull(*pair)
            for i, pair in enumerate(zip(node.inputs, lifted.inputs, strict=True))
        ]
        narrowed = self._narrowed(node, lifted, inputs[0]) if name == "slice" else None
        members = []
        for x, layout in zip(
            narrowed or self.build(node, lifted, inputs), lifted.outputs, strict=True
        ):
            is_new = not narrowed and name not in MOVES | HINTS and x not in inputs
            role = self._role(x, layout, roles, is_new)
            if role is None or len(set(leaves(*layout))) != len(leaves(*layout)):
                return "are mixed along their rows by"
            members.append(Member(x, layout, role))
        self.members.update(zip(node.outputs, members, strict=True))
        self.nodes.add(node)
        return None

    def _relabelled(self, member: Member, summed: Sequence[int]) -> Member:
        """With new axes for the heads that a matmul sums over, as its result may have the old."""
        main = set(leaves(self.rows, self.columns))
        dims = [i for i in summed if member.layout[i] and main.isdisjoint(leaves(member.layout[i]))]
        if not dims:
            return member
        new = tuple(
            fresh([size(axes)])[0] if i in dims else axes for i, axes in enumerate(member.layout)
        )
        over = leaves(*(layout[i] for layout in (member.layout, new) for i in dims))
        x = terms.positional(
            jnp.asarray, [member.term], [member.layout, new], member.term.dtype, over
        )
        return Member(x, new, member.role)

    def _role(self, x: Term, layout: Layout, roles: set[Role], is_new: bool) -> Role | None:
        if is_new and self.mixes_rows(x):
            if x.is_sum:
                return Role.SUMMED
            rest = [leaves(x.axes), self.rows]
            is_finished_outside = x.kind is Kind.REDUCE and not self.is_large(rest)
            return Role.FINAL if is_finished_outside and Role.LARGE in roles else None
        if self.is_large(layout):
            return Role.LARGE
        if Role.SUMMED in roles:
            return Role.SUMMED
        if set(leaves(*layout)).isdisjoint(leaves(self.rows)):
            return Role.FINAL
        return Role.MIXED if Role.MIXED in roles or (is_new and x.kind is Kind.MATMUL) else Role.ROW

    def _narrowed(self, node: Node, lifted: lifting.Lifted, x: Term) -> list[Term] | None:
        """A slice of the rows, or of one piece of a concatenation, moved up to the operands."""
        if any(step != 1 for step in node.op.params["strides"] or ()):
            return None
        (old,), (new,), cut = lifted.inputs, lifted.outputs, lifting.sliced_dimensions(node.op)
        joined = [y for y in terms.in_order([x]) if y.name == "concatenate"]
        dims = [leaves(old[i]) for i in cut]
        is_wanted = any(axes == leaves([row]) for axes in dims for row in self.rows) or any(
            narrowing.is_joined_along(y, axes[0]) for axes in dims for y in joined
        )
        if not is_wanted or any(len(axes) != 1 for axes in dims):
            return None
        for i, (axis,) in zip(cut, dims, strict=True):
            start = node.op.params["start_indices"][i]
            unify(new[i], self._slices.setdefault((axis, start, size(new[i])), new[i]))
            if (part := narrowing.narrow(x, axis, start, leaves(new[i]))) is None:
                return None
            x = part
            self.rows += new[i] if axis in leaves(self.rows) else ()
        return [x]

    def _refusal(self, node: Node, verb: str) -> CannotTile:
        op = node.op
        return CannotTile(
            f"the {self._noun} {verb} {op.name or op.primitive.name} at {place(op.source)}"
        )


def _is_linear(node: Node, summed: Sequence[Value]) -> bool:
    """Whether the shares of some sums give the shares of a node's result."""
    name, type_ = node.op.primitive.name, node.outputs[0].type
    if not jnp.issubdtype(type_.dtype, jnp.floating):
        return False
    if name in ("add", "sub"):
        return len(summed) == 2 and not type_.shape
    if name in ("mul", "div"):
        return len(summed) == 1 and (name == "mul" or summed[0] is node.inputs[0])
    return name in MOVES or name in ("neg", "reduce_sum")


def per_row(x: Term, rows: Axes) -> Term:
    """What to compute on blocks for a result. A maximum over rows is finished outside."""
    if x.kind is not Kind.REDUCE or x.is_sum or set(leaves(x.over)).isdisjoint(rows):
        return x
    others = tuple(axis for axis in leaves(x.over) if axis not in rows)
    return lifting.reduce(cast(Equation, x.detail), x.inputs[0], others)
