"""`fuse`: the transform that puts a tiled operation in the place of each region."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, ParamSpec, TypeVar

import jax
from jax import Array

from jaxform import Body, Box, Op, Transform, materialize, stage
from jaxform._analysis.softmax import is_jaxs_softmax
from jaxform._common.functions import unchanged
from jaxform.graph import Graph, Node, Replacement, Value

from . import policies
from .devices import runs, shares
from .experts import scans
from .experts.finding import MixtureSearch
from .operation import Tiled
from .regions import crossing, entering, masks, notes, seeds, sharing
from .regions.finding import Miss, Region
from .regions.notes import Note
from .regions.search import RegionSearch
from .summary import is_tiled, may_fuse
from .terms import unrolling
from .terms.model import Dot
from .terms.plans import Plan, Runner

P = ParamSpec("P")
R = TypeVar("R")
Rule = Callable[..., Array | Sequence[Array]]

# Logits are brought out of checkpoints that are nested at most this deep.
_MOST_OPENINGS = 4


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Run attention, losses and other computations over all pairs on blocks, in linear memory.

    The result is the same function, in the same dtypes: only the order of some sums changes.
    Attention's scores, a head's logits and arrays such as `x[:, None] - y` are computed one block
    at a time by your own equations, and so are the masks and biases that come from positions.
    Blocks of scores that are provably hidden are skipped, and so are the experts that a token did
    not choose. `jaxform.amp.explain` lists what was fused, and why anything was not. `autocast`
    does all this itself.

    Args:
        fn: Any JAX function or callable module. Apply `jax.grad` to the result, not the reverse.

    Example:
        With equal scores, causal attention gives the running mean of the values.

        >>> import jax, jax.numpy as jnp
        >>> import jaxform as jf
        >>> def attend(q, k, v):
        ...     scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -jnp.inf)
        ...     return jax.nn.softmax(scores) @ v
        >>> x, v = jnp.ones((1024, 16)), jnp.arange(1024.0)[:, None]
        >>> bool(jnp.allclose(jf.fuse(attend)(x, x, v), v / 2))
        True
    """
    return Fuse()(fn)


class Fuse(Transform):
    """A subclass may change how matmuls run, and what takes the place of a region."""

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    def dot(self, seed: Op, op: Op) -> Dot:
        """How a matmul of the region around `seed` runs. It may raise `CannotTile`."""
        # The new code has the seed's scope, so the matmul keeps what its own adds to that.
        parts = op.scope.split("/")
        for part in seed.scope.split("/"):
            if parts[:1] != [part]:
                break
            del parts[0]
        return Dot(op.params["precision"], scope="/".join(parts))

    def runner(self, kind: str, plan: Plan) -> Runner:
        return Tiled(kind, plan)

    def enter(self, op: Op, *args: Array | Box) -> Array | Sequence[Array]:
        """The rule for an operation that holds code."""
        has_recipes = any(isinstance(x, masks.DeferredArray) for x in args)
        if not (has_recipes or _is_worth_entering(op)) or is_tiled(op):
            return unchanged(op, *args)
        if op.kind == "checkpoint":
            op = policies.with_policy(op)
        return op.using(self)(*args)

    def evaluate(self, body: Body, *args: Array | Box) -> Sequence[Array]:
        has_recipes = any(isinstance(x, Box) for x in args)
        if not (has_recipes or may_fuse(body)):
            return _on_arrays(body, *args)
        arrays: list[Array] = jax.tree.leaves(args)
        if has_recipes:  # Their arrays are then made in this body.
            body = stage(functools.partial(_on_arrays, body), *args)
        elif body.kind == "function":  # A call may return attention weights that nothing reads.
            body = body.pruned()
        graph = Graph(body, through=_is_transparent)
        for _ in range(_MOST_OPENINGS):
            openings = crossing.openings(graph)
            if not openings:
                break
            graph = _rewritten(graph, arrays, openings)
        if body.role != "jvp":
            graph = self._with_experts(graph, arrays)
        # JAX must be able to transpose what reads the tangents of a derivative rule.
        wired = zip(graph.inputs, body.operands, strict=True)
        tangents = [value for value, i in wired if i is None and body.role == "jvp"]
        return self._run(graph, arrays, _readers(graph, tangents))

    def _with_experts(self, graph: Graph, args: Sequence[Array]) -> Graph:
        """The graph with each mixture of experts replaced, and a note on any that is not."""
        graph = self._with_mapped_scans(graph, args)
        search = MixtureSearch(graph, self.dot, self.runner)
        for note in search.notes:
            note.write()
        replacements = [each.replacement for each in search.found]
        return _rewritten(graph, args, replacements) if replacements else graph

    def _with_mapped_scans(self, graph: Graph, args: Sequence[Array]) -> Graph:
        """The graph with a `vmap` for each scan that then turns out to be over experts."""
        candidates = {node: scans.as_vmap(node) for node in graph.nodes}
        mapped = {node: each for node, each in candidates.items() if each}
        if not mapped:
            return graph
        trial = _rewritten(graph, args, [*mapped.values()])
        found = MixtureSearch(trial, self.dot, self.runner).found
        kept = [each for node, each in mapped.items() if scans.is_among(node, found)]
        if len(kept) == len(mapped):
            return trial
        return _rewritten(graph, args, kept) if kept else graph

    def _run(self, graph: Graph, args: Sequence[Array], untouched: set[Node]) -> Sequence[Array]:
        """Run a graph with its regions replaced. The nodes in `untouched` stay as they are."""
        with_code = [node for node in graph.nodes if node.op.kind and node not in untouched]
        constructs = {node for node in with_code if _is_worth_entering(node.op)}
        deferrals = {n: entering.deferrals(n, has_regions=n in constructs) for n in with_code}
        entries = [self._with_recipes(node, each) for node, each in deferrals.items() if each]
        search = RegionSearch(graph, entries, untouched, self.dot, self._on_devices)
        regions, misses = search.regions, search.misses
        regions, entered = sharing.share_out(regions, entries, [miss.seed for miss in misses])
        entered.update(call for node in constructs for call in node.calls)
        regions, stuck = _runnable(graph, regions, entries)
        replacements = [*entries, *(each for region in regions for each in region.replacements)]

        makers = {node for region in regions for node in region.makers}
        makers.update(
            node for each in deferrals.values() for x in each.values() for node in x.nodes
        )
        taken = untouched.union(*(region.members for region in regions))
        replacements += masks.tiled_reductions(makers, taken)

        # A miss in a call that is entered will be found, and noted, again there.
        searched_again = entered - sharing.opened_by(replacements)
        for miss in (*misses, *stuck):
            if searched_again.isdisjoint(miss.seed.node.calls):
                Note(miss.seed.node, miss.seed.kind, miss.reason).write()
        for note in notes.of_operands(graph, regions, replacements):
            note.write()
        explained = constructs.union(*(region.left_whole for region in search.regions), makers)
        explained.update(node for miss in misses for node in (miss.seed.node, *miss.members))
        for note in notes.of_other_sources(graph, replacements, explained):
            if searched_again.isdisjoint(note.node.calls):
                note.write()

        entered = entered.union(constructs) - untouched
        rules: dict[Node, Rule] = {
            node: self.enter if node in entered else unchanged for node in _with_code(graph)
        }
        return graph.run(*args, replace=replacements, rules=rules)

    def _on_devices(self, kind: str, plan: Plan) -> Runner:
        """The runner of a plan whose rows a mesh may split."""
        if kind == seeds.ATTENTION:
            return self.runner(kind, dataclasses.replace(plan, shares=shares.choose(plan)))
        in_runs = functools.partial(runs.in_runs, runner=functools.partial(self.runner, kind))
        return unrolling.unrolled(plan, in_runs) if plan.is_of_pairs else in_runs(plan)

    def _with_recipes(self, node: Node, deferrals: Mapping[int, masks.Deferral]) -> Replacement:
        """A construct that takes a recipe in place of each of some operands."""
        sources = [
            deferrals[i].values if i in deferrals else [v] for i, v in enumerate(node.inputs)
        ]

        def replace(*arrays: Array) -> Array | Sequence[Array]:
            remaining = iter(arrays)
            args: list[Array | Box] = []
            for i, values in enumerate(sources):
                parts = tuple(next(remaining) for _ in values)
                args.append(
                    masks.DeferredArray(parts, deferrals[i].recipe) if i in deferrals else parts[0]
                )
            return self.enter(node.op, *args)

        return Replacement(node.outputs, [v for values in sources for v in values], replace, node)


def _rewritten(graph: Graph, args: Sequence[Array], replacements: Sequence[Replacement]) -> Graph:
    """The graph of the program in which some values are replaced, and no other code changes."""
    as_written = dict.fromkeys(_with_code(graph), unchanged)
    run = functools.partial(graph.run, replace=replacements, rules=as_written)
    return Graph(stage(run, *args), through=_is_transparent)


def _runnable(
    graph: Graph, regions: list[Region], others: Sequence[Replacement]
) -> tuple[list[Region], list[Miss]]:
    """The regions that can be replaced together, and those that would wait for themselves."""
    if graph.can_run([*others, *(each for region in regions for each in region.replacements)]):
        return regions, []
    replacements, runnable, stuck = list(others), [], []
    for region in regions:
        if graph.can_run([*replacements, *region.replacements]):
            replacements += region.replacements
            runnable.append(region)
        else:
            stuck.append(Miss(region.seed, "an operand has to wait for a result", set()))
    return runnable, stuck


def _readers(graph: Graph, values: Sequence[Value]) -> set[Node]:
    """The nodes that depend on some values, and the calls around them."""
    reached, nodes = set(values), set[Node]()
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.update((node, *node.calls))
    return nodes


def _on_arrays(body: Body, *args: Array | Box) -> Sequence[Array]:
    rules = {op: unchanged for op in body.ops if op.kind is not None}
    return body.run(*map(materialize, args), rules=rules)


def _is_transparent(op: Op) -> bool:
    return op.kind == "call" or is_jaxs_softmax(op)


def _with_code(graph: Graph) -> list[Node]:
    return [node for node in (*graph.nodes, *graph.calls) if node.op.kind is not None]


def _is_worth_entering(op: Op) -> bool:
    if op.kind in (None, "kernel", "solver"):
        return False
    return is_tiled(op) or any(map(may_fuse, op.bodies))
