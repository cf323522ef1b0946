"""Growing a region forwards from a matmul, until only small values leave it.

Every reader of a large value must join the region. A reader of small values joins if it is cheap
to run on each block. For attention, with queries as rows and keys as columns:

    scores = q @ k.T                   LARGE        the seed
    top = scores.max(-1)               ROW
    weights = exp(scores - top)        LARGE
    out = weights @ v                  CONTRACTED
    out / weights.sum(-1)              CONTRACTED   the region's result

If a large value reads a statistic of all the rows, the region runs in *stages*. One computes the
statistic, and the next makes the large arrays again, with it as an operand.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxform import Op
from jaxform._analysis import needed
from jaxform._analysis.linearity import FACTORS
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import HINTS, REDUCTIONS, VIEWS
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Value

from ..terms import build, graphs
from ..terms.model import Dot, Matmul, Outside, Reduce, Slice, Term
from ..terms.named_axes import (
    Axes,
    Axis,
    Layout,
    estimated_size,
    fresh,
    has_repeats,
    leaves,
    share_any,
    size,
)
from . import lifting, narrowing
from .lifting import Lifted
from .upstream import Upstream

# Each stage computes the large arrays again.
_MOST_STAGES = 4


class CannotTile(Exception):
    """The large arrays must be held whole. The message says why, if they are worth a mention."""


class Role(enum.Enum):
    LARGE = enum.auto()
    ROW = enum.auto()  # A few numbers for each row, such as its maximum.
    CONTRACTED = enum.auto()  # The result of a matmul over the columns, such as attention's.
    SUMMED = enum.auto()  # A sum over the rows, of which a block holds only its share.
    FINAL = enum.auto()  # Any other. The region does not follow it.


# A large operation reads these from the block at hand, and any others in a later stage.
_IN_BLOCK = Role.LARGE, Role.ROW


class Member(NamedTuple):
    """A value that the region computes."""

    term: Term
    layout: Layout
    role: Role


class Choices(NamedTuple):
    """What the caller decides about a region.

    Attributes:
        side: Which operand of the seed brings the columns.
        choose_row: Picks the axis to cut, from the other operand's axes, given the columns.
        dot: Says how a matmul runs. It may raise `CannotTile`.
        unflattens: As for `Upstream`.
        taken: The nodes that other regions compute.
        noun: What to call the large arrays in a message.
    """

    side: int
    choose_row: Callable[[Axes, Axes], Axis]
    dot: Callable[[Op], Dot]
    unflattens: bool
    taken: Container[Node]
    noun: str


class _AnotherSeed(Exception):
    """An earlier matmul has turned out to make a large array too, so growth starts again."""


class _Objection(Exception):
    """An operation cannot join. The message is what the large arrays do there, as a verb."""


class Growth(Upstream):
    """The region around one matmul.

    Attributes:
        members: The values that depend on the seeds and belong to the region.
        nodes: The operations that make the members.
        order: The layout of the seed's result.
        needed: For each of `unpad`'s marks among the nodes, the rows that it says are needed.
    """

    def __init__(self, graph: Graph, seed: Node, choices: Choices) -> None:
        super().__init__(seed.op.settings, unflattens=choices.unflattens)
        self._graph, self._choices, self.seed = graph, choices, seed
        self.members: dict[Value, Member] = {}
        self.nodes: set[Node] = set()
        self.needed: dict[Node, Term] = {}
        # The first stage that can read each value as an operand, and the one that makes each term.
        self._stages: dict[Value, int] = {}
        self._term_stages: dict[Term, int] = {}
        lifted = self.lift(seed)
        if lifted is None:
            raise CannotTile
        # The views behind the operands may split their axes, as a flattened batch is split.
        for value, layout in zip(seed.inputs, lifted.inputs, strict=True):
            self.pull(value, layout)
        (self.order,) = lifted.outputs
        with_columns = leaves(*lifted.inputs[choices.side])
        with_rows = leaves(*lifted.inputs[1 - choices.side])
        rows = tuple(axis for axis in with_rows if axis not in with_columns)
        columns = tuple(axis for axis in with_columns if axis not in with_rows)
        if not rows or not columns:
            raise CannotTile(f"the {choices.noun} are no larger than an operand of their matmul")
        self.rows, self.columns = [choices.choose_row(rows, columns)], list(columns)
        self.row_count = estimated_size(rows)
        self._seeds = {seed: self.order}

    def grow(self) -> None:
        """Find the members, with any other matmul whose result meets the seed's as a seed too."""
        while True:
            for found in (self.members, self.nodes, self._stages, self._term_stages, self._pulled):
                found.clear()
            try:
                self._scan()
            except _AnotherSeed:
                continue
            return self._check()

    def results(self) -> list[Value]:
        """The members that the rest of the program needs."""
        every = graphs.in_order(member.term for member in self.members.values())
        operands = {x.value for x in every if isinstance(x, Outside)}

        @functools.cache
        def is_needed(value: Value) -> bool:
            return value.is_output or value in operands or any(map(remains, value.readers))

        def remains(node: Node) -> bool:
            if node in self.nodes:
                return False
            return node not in self.absorbed or any(map(is_needed, node.outputs))

        small = (value for value, member in self.members.items() if member.role is not Role.LARGE)
        return list(dict.fromkeys(map(_before_views, filter(is_needed, small))))

    def stage(self, result: Term) -> int:
        """How many times the region must run before the operands of a term are all known."""
        stages = self._term_stages
        for x in graphs.in_order([result], stop=stages.__contains__):
            if isinstance(x, Outside):
                stages[x] = self._stage_after(x.value)
            elif x not in stages:
                stages[x] = max((stages[y] for y in x.inputs), default=0)
        return stages[result]

    def rows_of(self, x: Term) -> frozenset[Axes]:
        """The row axes along which a term's matmuls lie. A slice makes a new one."""
        matmuls = [y for y in graphs.in_order([x]) if isinstance(y, Matmul)]
        return frozenset(leaves([row]) for row in self.rows if any(y.has([row]) for y in matmuls))

    def member(self, value: Value, layout: Layout) -> Term | None:
        member = self.members.get(value)
        if member is None or member.role not in _IN_BLOCK or value.producer is None:
            return None
        if not self.unifier.unify_layouts(layout, member.layout):
            raise self._refusal(value.producer, "are reshaped in two ways after")
        return member.term

    def build(self, node: Node, lifted: Lifted, inputs: Sequence[Term]) -> Sequence[Term]:
        if needed.is_mark(node):
            self.needed[node] = inputs[0]
            return inputs[-1:]
        results = lifted.build(*inputs)
        x, name = results[0], node.op.primitive.name
        if isinstance(x, Matmul) and name == "dot_general":
            if node not in self._seeds and self._is_seed(node, lifted):
                self._seeds[node] = lifted.outputs[0]
                raise _AnotherSeed
            return [x.but(dot=self._choices.dot(node.op))]
        if isinstance(x, Reduce) and name in REDUCTIONS:
            return [self.attempt(lambda: narrowing.reduce_segments(x, self.unifier)) or x]
        return results

    def _is_seed(self, matmul: Node, lifted: Lifted) -> bool:
        """Whether it makes a large array of small ones, and not just a bias for the seed's."""
        is_growing = self.is_large(lifted.outputs[0]) and not any(map(self.is_large, lifted.inputs))
        elements, of_seed = (element_count(node.op.out_types[0]) for node in (matmul, self.seed))
        return is_growing and 2 * elements >= of_seed

    def _scan(self) -> None:
        """Go through the nodes in order, from the first seed to the last reader of a member."""
        first = min(node.index for node in self._seeds)
        last = max(node.index for node in self._seeds)
        for node in self._graph.nodes:
            if node.index < first:
                continue
            if node.index > last:
                break
            roles = {self.members[v].role for v in node.inputs if v in self.members}
            if node in self._seeds or Role.LARGE in roles:
                self._admit(node)
            elif roles and self._may_join(node, roles):
                self.attempt(functools.partial(self._try_to_join, node, roles))
            if node in self.nodes:
                last = max([last, *(r.index for v in node.outputs for r in v.readers[-1:])])
            else:
                stage = max(map(self._stage_after, node.inputs), default=0)
                self._stages.update(dict.fromkeys(node.outputs, stage))

    def _check(self) -> None:
        """Axes that were distinct when an operation joined may have been unified since."""
        noun = self._choices.noun
        if self.has_repeated_axis:
            raise CannotTile("an array is combined with its own transpose")
        along_rows = (
            m.term for m in self.members.values() if m.role in (*_IN_BLOCK, Role.CONTRACTED)
        )
        # A slice of an operand is taken before the loop.
        every = graphs.in_order(along_rows, stop=lambda x: isinstance(x, Slice))
        if any(x.mixes(self.rows) and not isinstance(x, Slice) for x in every):
            raise CannotTile(f"the {noun} meet an array whose rows have been mixed")

    def _admit(self, node: Node) -> None:
        """Join a reader of a large value, or else give up."""
        try:
            self._join(node, {Role.LARGE})
        except _Objection as objection:
            raise self._refusal(node, str(objection)) from None
        for value in node.outputs:
            member = self.members[value]
            if value.is_output and member.role is Role.LARGE:
                noun = self._choices.noun
                raise CannotTile(f"the {noun} are returned, or leave a loop, a branch or a call")
            if self.stage(member.term) >= _MOST_STAGES:
                raise self._refusal(node, "would be computed too many times to reach")

    def _stage_after(self, value: Value) -> int:
        """The first stage in which a value can be an operand."""
        if value in self.members and value not in self._stages:
            self._stages[value] = self.stage(self.members[value].term) + 1
        return self._stages.get(value, 0)

    def _may_join(self, node: Node, roles: set[Role]) -> bool:
        """Whether an operation on small members is best run on each block too."""
        name = node.op.primitive.name
        inside = [v for v in node.inputs if v in self.members]
        outside = [v for v in node.inputs if v not in self.members]
        stage = max(map(self._stage_after, inside))
        if node.op.effects or node in self._choices.taken:
            return False
        if any(self._stage_after(v) >= stage for v in outside):
            return False
        # A frozen model's result is left for the region that is trained. That one can then make
        # its gradient in the forward pass.
        if all(map(_has_no_gradient, inside)) and any(v.producer for v in outside):
            return False
        largest = max(element_count(v.type) for v in inside)
        if any(element_count(v.type) > largest for v in (*node.inputs, *node.outputs)):
            return False
        if roles == {Role.ROW}:
            return name != "dot_general"
        if roles == {Role.SUMMED}:
            return _adds_up(node, inside)
        if roles == {Role.CONTRACTED}:
            return name in VIEWS
        return roles == {Role.CONTRACTED, Role.ROW} and name in ("div", "mul")

    def _try_to_join(self, node: Node, roles: set[Role]) -> bool | None:
        try:
            self._join(node, roles)
        except _Objection:
            return None
        return True

    def _join(self, node: Node, roles: set[Role]) -> None:
        """Make a node's results members. `roles` are those of the members that it reads."""
        name = node.op.primitive.name
        lifted = self.lift(node)
        if lifted is None:
            raise _Objection("go into")
        if node in self._seeds and not self.unifier.unify_layouts(
            lifted.outputs[0], self._seeds[node]
        ):
            raise _Objection("are reshaped across their axes by")
        inputs = self._inputs(node, lifted, roles)
        narrowed = None
        if name == "slice":
            narrowed = self.attempt(functools.partial(self._narrowed, node, lifted, inputs[0]))
        results = [narrowed] if narrowed else self.build(node, lifted, inputs)
        members = []
        for x, layout in zip(results, lifted.outputs, strict=True):
            is_new = not narrowed and name not in VIEWS | HINTS and x not in inputs
            if is_new and x.has_nonlinear_derivative and Role.LARGE not in roles:
                raise _Objection("go into")  # It is small, and safest left as it is.
            if has_repeats(leaves(*layout)):
                raise _Objection("are mixed along their rows by")
            members.append(Member(x, layout, self._role(x, layout, roles, is_new)))
        self.members.update(zip(node.outputs, members, strict=True))
        self.nodes.add(node)

    def _inputs(self, node: Node, lifted: Lifted, roles: set[Role]) -> list[Term]:
        """The term of each operand, with its axes unified with the operation's."""
        readable = _IN_BLOCK if Role.LARGE in roles else roles
        members = ((i, self.members.get(v)) for i, v in enumerate(node.inputs))
        inside = {i: member for i, member in members if member and member.role in readable}
        if roles == {Role.SUMMED} and len({self.rows_of(m.term) for m in inside.values()}) > 1:
            raise _Objection("go into")  # Their shares come from different loops.
        is_matmul = node.op.primitive.name == "dot_general"
        if is_matmul:
            summed = node.op.params["dimension_numbers"][0]
            inside = {i: self._relabelled(member, summed[i]) for i, member in inside.items()}
        layouts = [(lifted.inputs[i], member.layout) for i, member in inside.items()]
        if not all(self.unifier.unify_layouts(*pair) for pair in layouts):
            raise _Objection("are reshaped across their axes by")
        if not is_matmul and Role.LARGE in roles:
            self.add_columns(lifted)
        return [
            inside[i].term if i in inside else self.pull(value, layout)
            for i, (value, layout) in enumerate(zip(node.inputs, lifted.inputs, strict=True))
        ]

    def _relabelled(self, member: Member, summed: Sequence[int]) -> Member:
        """With new axes for the heads that a matmul sums over, as its result may have the old."""
        old, main = member.layout, leaves(self.rows, self.columns)
        dims = [dim for dim in summed if old[dim] and not share_any(old[dim], main)]
        if not dims:
            return member
        new = tuple(fresh([size(axes)])[0] if dim in dims else axes for dim, axes in enumerate(old))
        over = leaves(*(layout[dim] for layout in (old, new) for dim in dims))
        return Member(build.positional(jnp.asarray, member.term, old, new, over), new, member.role)

    def _role(self, x: Term, layout: Layout, roles: set[Role], is_new: bool) -> Role:
        """That of a result. It is not new if the operation has only renamed or narrowed a term."""
        if is_new and x.mixes(self.rows):
            if x.is_sum:
                return Role.SUMMED
            # A maximum over everything is taken for each row, and finished after the loop.
            if isinstance(x, Reduce) and not x.has(self.columns) and Role.LARGE in roles:
                return Role.FINAL
            raise _Objection("are mixed along their rows by")
        if self.is_large(layout):
            return Role.LARGE
        if Role.SUMMED in roles:
            return Role.SUMMED
        if not share_any(leaves(*layout), self.rows):
            return Role.FINAL
        is_contracted = Role.CONTRACTED in roles or (is_new and isinstance(x, Matmul))
        return Role.CONTRACTED if is_contracted else Role.ROW

    def _narrowed(self, node: Node, lifted: Lifted, x: Term) -> Term | None:
        """A slice of the rows, or of one segment of a concatenation, moved up to the operands."""
        if any(step != 1 for step in node.op.params["strides"] or ()):
            return None
        (old,), (new,) = lifted.inputs, lifted.outputs
        cut = {dim: leaves(old[dim]) for dim in lifting.sliced_dimensions(node.op)}
        if any(len(axes) != 1 for axes in cut.values()):
            return None
        rows, every = [leaves([row]) for row in self.rows], graphs.in_order([x])
        cuts_rows = any(axes in rows for axes in cut.values())
        cuts_join = any(narrowing.is_joined_along(y, a) for (a,) in cut.values() for y in every)
        if not (cuts_rows or cuts_join):
            return None
        for dim, (axis,) in cut.items():
            start = node.op.params["start_indices"][dim]
            # Equal slices of two arrays must have the same axis, or they could not be combined.
            earlier = self._slices.setdefault((axis, start, size(new[dim])), new[dim])
            if not self.unifier.unify(new[dim], earlier):
                return None
            part = narrowing.narrow(x, axis, start, leaves(new[dim]), self.unifier)
            if part is None:
                return None
            x = part
            if axis in leaves(self.rows):
                self.rows += new[dim]
        return x

    def _refusal(self, node: Node, verb: str) -> CannotTile:
        op = node.op
        operation = op.name or op.primitive.name
        return CannotTile(f"the {self._choices.noun} {verb} {operation} at {place(op.source)}")


def _before_views(value: Value) -> Value:
    """Another region may read a result from before it is rearranged, so that is replaced."""
    while value.producer and value.producer.op.primitive.name in VIEWS:
        (value,) = value.producer.inputs
    return value


def _has_no_gradient(value: Value) -> bool:
    node = _before_views(value).producer
    return node is not None and node.op.primitive.name == "stop_gradient"


def _adds_up(node: Node, summed: Sequence[Value]) -> bool:
    """Whether the shares of some sums give the shares of a node's result."""
    name, type_ = node.op.primitive.name, node.outputs[0].type
    if not jnp.issubdtype(type_.dtype, jnp.floating):
        return False
    if name in ("add", "sub"):
        return len(summed) == 2 and not type_.shape
    if name in ("mul", "div"):
        return len(summed) == 1 and any(summed[0] is node.inputs[i] for i in FACTORS[name])
    return name in VIEWS or name in ("neg", "reduce_sum")
