"""`fuse`: the transform that puts a tiled operation in the place of each region."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxform import Body, Box, Op, Transform, materialize, stage
from jaxform._analysis.families import EXPONENTIALS
from jaxform._analysis.primitives import CALLS
from jaxform._analysis.softmax import downstream, is_jaxs_softmax
from jaxform._common.functions import unchanged
from jaxform.graph import Graph, Node, Replacement, Value

from . import crossing, policies, regions, seeds
from .operation import Tiled
from .plans import Plan, Runner
from .regions import Miss, Region
from .seeds import Seed
from .terms import Dot

P = ParamSpec("P")
R = TypeVar("R")
Rule = Callable[..., Array | Sequence[Array]]

# A value with a name that starts so, and that nothing reads, tells `explain` what was left whole.
LEFT_WHOLE = "not fused: "
_MOST_OPENINGS = 4


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Run the attention and the losses of a function on blocks, in memory linear in their length.

    The result is the same function, in the same dtypes: only the order of some sums changes.
    Attention's scores and a head's logits are computed one block at a time by your own equations,
    and so are the masks and biases that come from positions. Blocks of scores that are provably
    hidden are skipped. `jaxform.amp.explain` lists what was fused, and why anything was not.
    `autocast` does all this itself.

    Args:
        fn: Any JAX function or callable module. Apply `jax.grad` to the result, not the reverse.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> import jaxform as jf
        >>> def attend(q, k, v):
        ...     scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -jnp.inf)
        ...     return jax.nn.softmax(scores) @ v
        >>> x = jnp.ones((1024, 16))
        >>> bool(jnp.allclose(jf.fuse(attend)(x, x, x), attend(x, x, x)))
        True
    """
    return Fuse()(fn)


class Fuse(Transform):
    """A subclass may change how matmuls run, and what takes the place of a region."""

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    def dot(self, seed: Op, op: Op) -> Dot:
        """How a matmul of the region around `seed` runs. It may raise `CannotTile`."""
        shared = zip(seed.scope.split("/"), parts := op.scope.split("/"), strict=False)
        common = next((i for i, (a, b) in enumerate(shared) if a != b), len(seed.scope.split("/")))
        return Dot(op.params["precision"], scope="/".join(parts[common:]))

    def runner(self, kind: str, plan: Plan) -> Runner:
        return Tiled(kind, plan)

    def enter(self, op: Op, *args: Array | Box) -> Array | Sequence[Array]:
        """The rule for an operation that holds code."""
        if not _is_worth_entering(op) or is_tiled(op):
            return unchanged(op, *args)
        return (policies.with_policy(op) if op.kind == "checkpoint" else op).using(self)(*args)

    def evaluate(self, body: Body, *args: Array | Box) -> Sequence[Array]:
        if not may_fuse(body):
            return _on_arrays(body, *args)
        arrays: list[Array] = jax.tree.leaves(args)
        if any(isinstance(x, Box) for x in args):
            body = stage(functools.partial(_on_arrays, body), *args)
        elif body.kind == "function":  # A call may return attention weights that nothing reads.
            body = body.pruned()
        graph = Graph(body, through=_is_transparent)
        for _ in range(_MOST_OPENINGS):
            if not (openings := crossing.openings(graph)):
                break
            as_written = dict.fromkeys(_with_code(graph), unchanged)
            body = stage(functools.partial(graph.run, replace=openings, rules=as_written), *arrays)
            graph = Graph(body, through=_is_transparent)
        tangents = [v for v, i in zip(graph.inputs, body.operands, strict=True) if i is None]
        return self._run(graph, arrays, _readers(graph, tangents) if body.role == "jvp" else set())

    def _run(self, graph: Graph, args: Sequence[Array], linear: set[Node]) -> Sequence[Array]:
        """`linear` reads the tangents of a derivative rule, so it must stay out of regions."""
        tiled_regions, notes = self._regions(graph)
        mixed = [region for region in tiled_regions if not linear.isdisjoint(region.nodes)]
        tiled_regions = [region for region in tiled_regions if linear.isdisjoint(region.nodes)]
        notes += [_Note(x.seed, "a custom derivative rule reads them") for x in mixed]
        constructs = [n for n in graph.nodes if n not in linear and _is_worth_entering(n.op)]
        entries = [entry for node in constructs if (entry := self._with_deferred_masks(node))]
        direct, entered = _share_out(tiled_regions, entries, [note.seed for note in notes])
        entered.update(call for node in constructs for call in node.calls)
        replacements = [*entries, *(each for region in direct for each in region.replacements)]
        if not graph.can_run(replacements):
            replacements, candidates, direct = [*entries], direct, []
            for region in candidates:
                if graph.can_run([*replacements, *region.replacements]):
                    replacements += region.replacements
                    direct.append(region)
                else:
                    notes.append(_Note(region.seed, "an operand has to wait for a result"))
        opened = _opened_by(replacements)
        for note in notes:
            if (entered - opened).isdisjoint(note.seed.node.calls):
                note.write()
        for region in direct:
            for node, reason in region.left_whole.items():
                _Note(region.seed._replace(node=node), reason).write()
        entered = entered.union(constructs) - linear
        rules: dict[Node, Rule] = {
            node: self.enter if node in entered else unchanged for node in _with_code(graph)
        }
        return graph.run(*args, replace=replacements, rules=rules)

    def _regions(self, graph: Graph) -> tuple[list[Region], list[_Note]]:
        tiled, misses, taken = list[Region](), list[Miss](), set[Node]()
        for seed in seeds.find(graph):
            if seed.node in taken:
                continue
            dot = functools.partial(self.dot, seed.node.op)
            outcome = regions.find(graph, seed, dot, self.runner)
            if isinstance(outcome, Miss):
                is_new = all(seed.node not in miss.members for miss in misses)
                misses += [outcome] if outcome.reason and is_new else []
            elif taken.isdisjoint(outcome.members):
                tiled.append(outcome)
                taken.update(outcome.members)
            else:
                misses.append(Miss(seed, "they meet the large arrays of another fusion", set()))
        taken.update(node for region in tiled for node in region.matmuls)
        return tiled, [_Note(x.seed, x.reason) for x in misses if x.seed.node not in taken]

    def _with_deferred_masks(self, node: Node) -> Replacement | None:
        """A construct that takes the recipe for each mask among its operands."""
        op = node.op
        if op.effects or op.kind not in CALLS | {"branch", "loop"}:
            return None
        recipes = {i: crossing.recipe(node.inputs[i], node) for i in crossing.steady_operands(op)}
        if not any(recipes.values()):
            return None
        sources = [(recipes.get(i) or (None, [v]))[1] for i, v in enumerate(node.inputs)]

        def replace(*arrays: Array) -> Array | Sequence[Array]:
            rest = iter(arrays)
            args: list[Array | Box] = []
            for i, values in enumerate(sources):
                parts, recipe = tuple(next(rest) for _ in values), recipes.get(i)
                args.append(crossing.Deferred(parts, recipe[0]) if recipe else parts[0])
            return self.enter(op, *args)

        return Replacement(node.outputs, [v for values in sources for v in values], replace, node)


class _Note(NamedTuple):
    seed: Seed
    reason: str

    def write(self) -> None:
        node = self.seed.node
        scope = "/".join(filter(None, (each.op.local_scope for each in (*node.calls, node))))
        user = next(each.op for each in (*node.calls, node) if each.op.source == node.op.source)
        with user.at_source(), jax.named_scope(scope) if scope else contextlib.nullcontext():
            checkpoint_name(
                jnp.zeros((), jnp.float32), f"{LEFT_WHOLE}{self.seed.kind}: {self.reason}"
            )


def _share_out(
    tiled_regions: Sequence[Region], entries: Sequence[Replacement], missed: Sequence[Seed]
) -> tuple[list[Region], set[Node]]:
    """The regions to replace here, and the calls in which the others will be found again.

    A `jit` that holds whole regions stays a call, so a layer that is used often is traced once.
    """
    opened = _opened_by(entries)
    for seed in missed:  # Inside the call, the reason would be that the array is returned.
        after = downstream(seed.node.outputs)
        opened.update(call for call in seed.node.calls if any(call not in n.calls for n in after))
    direct: list[Region] = []
    left = list(tiled_regions)
    while True:
        around = [set.intersection(*({*n.calls} for n in x.nodes)) - opened for x in left]
        if all(around):
            return direct, {call for region in left for call in region.seed.node.calls}
        here = [region for region, calls in zip(left, around, strict=True) if not calls]
        left = [region for region, calls in zip(left, around, strict=True) if calls]
        opened |= _opened_by(each for region in here for each in region.replacements)
        opened.update(call for region in here for node in region.nodes for call in node.calls)
        direct += here


def _readers(graph: Graph, values: Sequence[Value]) -> set[Node]:
    """The nodes that depend on some values, and the calls around them."""
    reached, nodes = set(values), set[Node]()
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.update((node, *node.calls))
    return nodes


def _opened_by(replacements: Iterable[Replacement]) -> set[Node]:
    opened: set[Node] = set()
    for replacement in replacements:
        opened.update(call for v in replacement.results if v.producer for call in v.producer.calls)
        for value in replacement.operands:
            calls = value.producer.calls if value.producer else ()
            opened.update(call for call in calls if value not in call.outputs)
    return opened


def _on_arrays(body: Body, *args: Array | Box) -> Sequence[Array]:
    rules = {op: unchanged for op in body.ops if _has_code(op)}
    return body.run(*map(materialize, args), rules=rules)


def _is_transparent(op: Op) -> bool:
    return op.kind == "call" or is_jaxs_softmax(op)


def _has_code(op: Op) -> bool:
    return op.kind is not None


def _with_code(graph: Graph) -> list[Node]:
    return [node for node in (*graph.nodes, *graph.calls) if _has_code(node.op)]


def is_tiled(op: Op) -> bool:
    """Whether an operation is one that takes the place of a region, or a derivative of one."""
    return isinstance(op.params.get("operation"), (Tiled, *policies.TILED))


def _is_worth_entering(op: Op) -> bool:
    if op.kind in (None, "kernel", "solver"):
        return False
    return is_tiled(op) or any(map(may_fuse, op.bodies))


class _Summary(NamedTuple):
    has_matmul: bool = False
    has_exp: bool = False
    has_seed: bool = False


_SUMMARIES: weakref.WeakKeyDictionary[object, _Summary] = weakref.WeakKeyDictionary()


def may_fuse(body: Body) -> bool:
    """False if a body holds nothing to tile, at any depth."""
    summary = _summary(body)
    return summary.has_seed or (summary.has_matmul and summary.has_exp)


def _summary(body: Body) -> _Summary:
    if body.jaxpr not in _SUMMARIES:
        parts = [_Summary()]
        for op in body.ops:
            is_matmul = op.primitive.name == "dot_general"
            is_seed = is_tiled(op) or (is_matmul and seeds.expands(op))
            parts.append(_Summary(is_matmul, op.primitive.name in EXPONENTIALS, is_seed))
            parts += [] if is_tiled(op) else map(_summary, op.bodies)
        _SUMMARIES[body.jaxpr] = _Summary(*map(any, zip(*parts, strict=True)))
    return _SUMMARIES[body.jaxpr]
