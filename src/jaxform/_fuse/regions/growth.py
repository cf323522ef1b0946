"""Growing a region forwards from its seed, until only small values leave it.

Every reader of a large value must join the region. A reader of small values joins if it is cheap
to run on each block. For attention, with queries as rows and keys as columns:

    scores = q @ k.T                   LARGE        the seed
    top = scores.max(-1)               ROW
    weights = exp(scores - top)        LARGE
    out = weights @ v                  CONTRACTED
    out / weights.sum(-1)              CONTRACTED   the region's result

If a large value reads a statistic of all the rows, the region runs in *stages*. One computes the
statistic, and the next makes the large arrays again, with it as an operand. A region may
also have *transposed* members, for which the rows and the columns swap parts: see `directions`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from jaxform._analysis import needed
from jaxform._analysis.matmuls import size as element_count
from jaxform._analysis.primitives import HINTS, REDUCTIONS, VIEWS
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Value

from ..terms import build, graphs
from ..terms.model import Matmul, Outside, Reduce, Slice, Term
from ..terms.named_axes import (
    Axes,
    Layout,
    estimated_size,
    fresh,
    has_repeats,
    leaves,
    share_any,
    size,
)
from . import diagonals, finishing, lifting, narrowing, pairs
from .choices import CannotTile, Choices, NeedsColumns, Surroundings
from .directions import Directions
from .lifting import Lifted
from .roles import IN_BLOCK, Member, Role, before_views, suits_blocks
from .seeds import PAIRS, Seed
from .upstream import Upstream

# Each stage computes the large arrays again.
_MOST_STAGES, _MOST_STAGES_OF_PAIRS = 4, 1024
_MIXED = "are mixed along their rows by"


class _AnotherSeed(Exception):
    """An earlier matmul has turned out to make a large array too, so growth starts again."""


class _Objection(Exception):
    """An operation cannot join. The message is what the large arrays do there, as a verb."""


class Growth(Upstream):
    """The region around one seed.

    Attributes:
        members: The values that depend on the seeds and belong to the region.
        nodes: The operations that make the members.
        order: The layout of the seed's result.
        needed: For each of `unpad`'s marks among the nodes, the rows that it says are needed.
    """

    def __init__(self, graph: Graph, seed: Seed, choices: Choices, around: Surroundings) -> None:
        super().__init__(seed.node.op.settings, unflattens=choices.unflattens)
        self._graph, self._choices, self._around, self.seed = graph, choices, around, seed.node
        self._is_broadcast, self._repeated = seed.kind == PAIRS, seed.repeated
        self.members: dict[Value, Member] = {}
        self.nodes: set[Node] = set()
        self.needed: dict[Node, Term] = {}
        # The first stage that can read each value as an operand, and the one that makes each term.
        self._stages: dict[Value, int] = {}
        self._term_stages: dict[Term, int] = {}
        lifted = self.lift(self.seed)
        if lifted is None:
            raise CannotTile
        # The views behind the operands may split their axes, as a flattened batch is split.
        inputs = [self.pull(*pair) for pair in zip(self.seed.inputs, lifted.inputs, strict=True)]
        self.order = lifted.outputs[0]
        if self._is_broadcast:
            rows, columns = pairs.sides(inputs, lifted)
        else:
            rows, columns = _free_axes(lifted, choices.side)
        if not rows or not columns:
            raise CannotTile(f"the {choices.noun} are no larger than an operand of their matmul")
        self.rows, self.columns = [choices.choose_row(rows, columns)], list(columns)
        self.row_count = estimated_size(rows)
        self._seeds = {self.seed: self.order}

    def grow(self) -> None:
        """Find the members, with any other matmul whose result meets the seed's as a seed too."""
        while True:
            for found in (self.members, self.nodes, self._stages, self._term_stages, self._pulled):
                found.clear()
            self._directions = Directions(self.rows, self.columns, self.stage)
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
            is_read = value in operands or value in self._around.kept
            return value.is_output or is_read or any(map(remains, value.readers))

        def remains(node: Node) -> bool:
            if node in self.nodes or node in self._around.gone:
                return False
            return node not in self.absorbed or any(map(is_needed, node.outputs))

        small = (value for value, member in self.members.items() if member.role is not Role.LARGE)
        return list(dict.fromkeys(map(before_views, filter(is_needed, small))))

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
        """The row axes along which a term's large arrays lie. A slice makes a new one."""
        is_seed = lambda y: y.has(self.columns) if self._is_broadcast else isinstance(y, Matmul)
        seeds = [*filter(is_seed, graphs.in_order([x]))]
        return frozenset(leaves([row]) for row in self.rows if any(y.has([row]) for y in seeds))

    def lifted(self, node: Node) -> Lifted | None:
        return diagonals.lift(node) or super().lifted(node)

    def is_worth_following(self, value: Value, layout: Layout, depth: int) -> bool:
        return value in self._repeated or super().is_worth_following(value, layout, depth)

    def member(self, value: Value, layout: Layout) -> Term | None:
        member = self.members.get(value)
        if member is None or member.role not in IN_BLOCK or value.producer is None:
            return None
        if self._is_crosswise(member, layout):
            return None
        if not self.unifier.unify_layouts(layout, member.layout):
            raise self._refusal(value.producer, "are reshaped in two ways after")
        return member.term

    def _is_crosswise(self, member: Member, layout: Layout) -> bool:
        """Whether a statistic of each row is read for each column, so that it is an operand."""
        other = self.rows if member.is_transposed else self.columns
        dims = zip(layout, member.layout, strict=True)
        return member.role is Role.ROW and any(
            share_any(new, other) and not share_any(old, other) for new, old in dims
        )

    def build(self, node: Node, lifted: Lifted, inputs: Sequence[Term]) -> Sequence[Term]:
        if needed.is_mark(node):
            self.needed[node] = inputs[0]
            return inputs[-1:]
        results = lifted.build(*inputs)
        x, name = results[0], node.op.primitive.name
        if isinstance(x, Matmul) and name == "dot_general":
            if self._is_broadcast:
                self._check_matmul(node, x, lifted)
            elif node not in self._seeds and self._is_seed(node, lifted):
                self._seeds[node] = lifted.outputs[0]
                raise _AnotherSeed
            return [x.but(dot=self._choices.dot(node.op))]
        if isinstance(x, Reduce) and name in REDUCTIONS:
            return [self.attempt(lambda: narrowing.reduce_segments(x, self.unifier)) or x]
        return results

    def _check_matmul(self, node: Node, x: Matmul, lifted: Lifted) -> None:
        """A region that begins at a broadcast takes only the matmuls that are cheap to repeat."""
        if self._is_seed(node, lifted):
            raise CannotTile  # That matmul has had its own turn.
        is_wide = estimated_size(x.over) > pairs.MOST_COORDINATES
        has_weights = not all(y.has(self.rows) or y.has(self.columns) for y in x.inputs)
        if is_wide and has_weights and self.is_large([x.axes]):
            raise self._refusal(node, "would have to be computed twice by a layer's")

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
            if node in self._around.gone and not self._gives_whole(node):
                pass
            elif node in self._seeds or Role.LARGE in roles:
                self._admit(node)
            elif roles and self._may_join(node, roles):
                self.attempt(functools.partial(self._try_to_join, node, roles))
            if node in self.nodes:
                last = max([last, *(r.index for v in node.outputs for r in v.readers[-1:])])
            else:
                stage = max(map(self._stage_after, node.inputs), default=0)
                self._stages.update(dict.fromkeys(node.outputs, stage))

    def _gives_whole(self, node: Node) -> bool:
        """Whether what takes the place of a node still reads one of its large operands."""
        kept = (self.members.get(v) for v in node.inputs if v in self._around.kept)
        return any(member and member.role is Role.LARGE for member in kept)

    def _check(self) -> None:
        """Axes that were distinct when an operation joined may have been unified since."""
        noun = self._choices.noun
        if self.has_repeated_axis:
            raise CannotTile("an array is combined with its own transpose")
        in_blocks = [m for m in self.members.values() if m.role in (*IN_BLOCK, Role.CONTRACTED)]
        for is_transposed, cut in enumerate((self.rows, self.columns)):
            terms = (m.term for m in in_blocks if m.is_transposed == is_transposed)
            # A slice of an operand is taken before the loop.
            every = graphs.in_order(terms, stop=lambda x: isinstance(x, Slice))
            if any(x.mixes(cut) and not isinstance(x, Slice) for x in every):
                raise CannotTile(f"the {noun} meet an array whose rows have been mixed")

    def _admit(self, node: Node) -> None:
        """Join a reader of a large value, or else give up."""
        try:
            self._join(node, {Role.LARGE})
        except _Objection as objection:
            refusal = self._refusal(node, str(objection))
            raise NeedsColumns(*refusal.args) if str(objection) == _MIXED else refusal from None
        for value in node.outputs:
            member = self.members[value]
            if value.is_output and member.role is Role.LARGE:
                noun = self._choices.noun
                raise CannotTile(f"the {noun} are returned, or leave a loop, a branch or a call")
            if self.stage(member.term) >= self._most_stages:
                raise self._refusal(node, "would be computed too many times to reach")

    @property
    def _most_stages(self) -> int:
        return _MOST_STAGES_OF_PAIRS if self._choices.may_transpose else _MOST_STAGES

    def _stage_after(self, value: Value) -> int:
        """The first stage in which a value can be an operand."""
        if value in self.members and value not in self._stages:
            self._stages[value] = self.stage(self.members[value].term) + 1
        return self._stages.get(value, 0)

    def _may_join(self, node: Node, roles: set[Role]) -> bool:
        """Whether an operation on small members is best run on each block too."""
        inside = [v for v in node.inputs if v in self.members]
        outside = [v for v in node.inputs if v not in self.members]
        stage = max(map(self._stage_after, inside))
        if node.op.effects or node in self._around.taken:
            return False
        if any(self._stage_after(v) >= stage for v in outside):
            return False
        return suits_blocks(node, inside, roles)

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
        is_transposed = False
        if self._choices.may_transpose:
            inputs, is_transposed = self._directed(node, lifted, inputs, roles)
        narrowed = None
        if name == "slice" and not is_transposed:
            narrowed = self.attempt(functools.partial(self._narrowed, node, lifted, inputs[0]))
        results = [narrowed] if narrowed else self.build(node, lifted, inputs)
        members = []
        for x, layout in zip(results, lifted.outputs, strict=True):
            is_new = not narrowed and name not in VIEWS | HINTS and x not in inputs
            if is_new and x.has_nonlinear_derivative and Role.LARGE not in roles:
                raise _Objection("go into")  # It is small, and safest left as it is.
            if has_repeats(leaves(*layout)):
                raise _Objection("are combined with their own transpose by")
            role = self._role(x, layout, roles, is_new, is_transposed)
            members.append(Member(x, layout, role, is_transposed))
        for value, member in zip(node.outputs, members, strict=True):
            self.members[value] = member
            if member.role is Role.ROW and self._choices.may_transpose:
                self._directions.add(member.term, value, member.layout, is_transposed=is_transposed)
        self.nodes.add(node)

    def _directed(
        self, node: Node, lifted: Lifted, inputs: Sequence[Term], roles: set[Role]
    ) -> tuple[list[Term], bool]:
        """An operation's operands for the direction in which it runs, and if that is transposed."""
        if Role.LARGE not in roles:
            directions = {self.members[v].is_transposed for v in node.inputs if v in self.members}
            if len(directions) > 1:
                raise _Objection("go into")  # They come from different loops.
            return [*inputs], directions.pop()
        name = node.op.primitive.name
        is_sum = name in ("dot_general", "reduce_sum") or diagonals.lift(node) is not None
        mixed = [a for a in leaves(lifted.over) if a in leaves(self.rows, self.columns)]
        if name in finishing.RANKINGS:  # Of a flattened array, it ranks along the faster axis.
            mixed = mixed[-1:]
        is_transposed = self._directions.is_transposed(inputs, () if is_sum else mixed)
        detached = self._directions.detached(inputs, is_transposed=is_transposed)
        if detached is None:
            raise _Objection("are mixed along both of their axes by the time that they reach")
        return detached, is_transposed

    def _inputs(self, node: Node, lifted: Lifted, roles: set[Role]) -> list[Term]:
        """The term of each operand, with its axes unified with the operation's."""
        readable = IN_BLOCK if Role.LARGE in roles else roles
        members = ((i, self.members.get(v)) for i, v in enumerate(node.inputs))
        inside = {i: member for i, member in members if member and member.role in readable}
        if roles == {Role.SUMMED} and len({self.rows_of(m.term) for m in inside.values()}) > 1:
            raise _Objection("go into")  # Their shares come from different loops.
        is_matmul = node.op.primitive.name == "dot_general"
        if is_matmul:
            summed = node.op.params["dimension_numbers"][0]
            inside = {i: self._relabelled(member, summed[i]) for i, member in inside.items()}
        # The large operands come first, to settle which of the operation's axes are the rows.
        for i in sorted(inside, key=lambda i: inside[i].role is not Role.LARGE):
            if self._is_crosswise(inside[i], lifted.inputs[i]):
                del inside[i]
            elif not self.unifier.unify_layouts(lifted.inputs[i], inside[i].layout):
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
        term = build.positional(jnp.asarray, member.term, old, new, over)
        return member._replace(term=term, layout=new)

    def _role(
        self, x: Term, layout: Layout, roles: set[Role], is_new: bool, is_transposed: bool
    ) -> Role:
        """That of a result. It is not new if the operation has only renamed or narrowed a term."""
        rows, columns = (self.columns, self.rows) if is_transposed else (self.rows, self.columns)
        if is_new and x.mixes(rows):
            if x.is_sum:
                return Role.SUMMED
            is_small = Role.LARGE in roles and not x.has(columns)
            if is_small and finishing.can_finish(x, leaves(rows)):
                return Role.FINAL
            raise _Objection(_MIXED)
        if self.is_large(layout):
            return Role.LARGE
        if Role.SUMMED in roles:
            return Role.SUMMED
        if not share_any(leaves(*layout), rows):
            return Role.FINAL
        # No kernel will take the matmuls of pairs, so what follows them stays in the block.
        if self._is_broadcast:
            return Role.ROW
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
        reason = f"the {self._choices.noun} {verb} {operation} at {place(op.source)}"
        if op.kind == "loop" and self._is_broadcast:
            reason += ", which needs them whole or would be slower if each step made them again"
        return CannotTile(reason)


def _free_axes(matmul: Lifted, side: int) -> tuple[Axes, Axes]:
    """The rows and the columns, if the operand on this side brings the columns."""
    with_columns, with_rows = leaves(*matmul.inputs[side]), leaves(*matmul.inputs[1 - side])
    rows = tuple(axis for axis in with_rows if axis not in with_columns)
    return rows, tuple(axis for axis in with_columns if axis not in with_rows)
