"""The options for one layer, and for a construct that has layers inside."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxform import Body, Op, Transform
from jaxform._common.functions import Flat
from jaxform._common.trees import structs

from . import costs, layers, loops
from .chain import Chain
from .linearized import Indices, Linearized, with_cut
from .mincut import MinCut
from .options import Option, Piece, frontier, steps


class LayerPlanner:
    """Plans each distinct layer once, so a deep model takes little longer than a shallow one."""

    def __init__(self) -> None:
        self._pieces: dict[Hashable, tuple[Body, Piece]] = {}

    def chain(self, body: Body, varied: Indices) -> Chain:
        return Chain(body, varied, self._piece)

    def _piece(self, part: Body, varied: Indices) -> Piece:
        key = part.fingerprint, varied
        if key not in self._pieces:
            is_construct = layers.is_planned_inside(part.ops[0])
            piece = NestedLayers(part, varied, self) if is_construct else Layer(part, varied)
            self._pieces[key] = part, piece
        return self._pieces[key][1]


class Layer:
    """Its options are the cuts of its forward pass."""

    def __init__(self, part: Body, varied: Indices) -> None:
        types = [v.aval for v in part.inputs]
        self._linearized = functools.cache(functools.partial(Linearized, part, types))
        self.options = [Option(0, 0, frozenset(), part)]
        self.varied_outputs = _inexact(part.outputs) if varied else ()
        is_repeatable = all(map(costs.is_repeatable, part.ops))
        if not (varied and all(hasattr(v.aval, "dtype") for v in (*part.inputs, *part.outputs))):
            return
        try:
            linearized = self._linearized(varied)
        except (ValueError, TypeError, NotImplementedError):
            return  # It has no derivative in some input, which the caller may never ask for.
        self.varied_outputs = linearized.varied_outputs
        default, *others = linearized.cuts
        # Equal layers share these options, so with `jit` JAX differentiates each only once.
        options = [Option(default.size, 0, linearized.kept_inputs, _jitted(part))]
        for cut in others if is_repeatable else ():
            run = _jitted(with_cut(part, functools.partial(self._cheapest, cut.size)))
            options.append(Option(cut.size, cut.work, frozenset(range(len(types))), run))
        self.options = frontier(options)

    def _cheapest(self, size: int, varied: Indices) -> tuple[Linearized, MinCut]:
        """With frozen weights, fewer inputs are varied than were planned for."""
        linearized = self._linearized(varied)
        return linearized, min((x for x in linearized.cuts if x.size <= size), key=lambda x: x.work)


class NestedLayers:
    """A scan, branch, `shard_map` or long call. `part` is that one operation."""

    def __init__(self, part: Body, varied: Indices, planner: LayerPlanner) -> None:
        (self._op,), self._part = part.ops, part
        op, reached = self._op, {part.inputs[i] for i in varied}
        operands = {i for i, v in enumerate(op.inputs) if type(v) is Var and v in reached}
        if op.kind == "loop" and operands:
            operands |= {*loops.carries(op)} & {*_inexact(op.inputs)}

        def plan(body: Body) -> Chain:
            inputs = tuple(i for i, operand in enumerate(body.operands) if operand in operands)
            return planner.chain(body, inputs)

        self._chains = [*map(plan, op.bodies)] if op.kind != "shard" else _in_shard_map(op, plan)
        results = {
            op.outputs[result]
            for body, chain in zip(op.bodies, self._chains, strict=True)
            for i, result in enumerate(body.results)
            if result is not None and i in chain.varied_outputs
        }
        self.varied_outputs = tuple(i for i, v in enumerate(part.outputs) if v in results)
        self.options = frontier([*self._in_steps(), *self._in_groups()])

    def _in_steps(self) -> Iterator[Option]:
        chosen = [chain.options[0] for chain in self._chains]
        yield self._with(chosen)._replace(run=self._part)
        for index, k in steps([chain.options for chain in self._chains]):
            chosen[index] = self._chains[index].options[k]
            yield self._with(chosen)

    def _with(self, chosen: Sequence[Option]) -> Option:
        op, size, work, kept = self._op, 0, 0, set[int | None]()
        carries = loops.carries(op)
        for body, option in zip(op.bodies, chosen, strict=True):
            carried = sum(costs.nbytes(body.inputs[i]) for i in carries if i in option.kept_inputs)
            size += self._copies * (option.size + carried)
            work += self._copies * option.work
            kept.update(body.operands[i] for i in option.kept_inputs if i not in carries)
        runs = tuple((id(body.jaxpr), x.run) for body, x in zip(op.bodies, chosen, strict=True))
        inputs = {v for i, v in enumerate(op.inputs) if i in kept and type(v) is Var}
        kept_inputs = frozenset(i for i, v in enumerate(self._part.inputs) if v in inputs)
        return Option(size, work, kept_inputs, self._applying(op.using(_Replace(runs))))

    def _in_groups(self) -> Iterator[Option]:
        op, (body, *_), least = self._op, self._op.bodies, self._chains[0].options[-1]
        if not (loops.carries(op) and costs.is_repeatable(op)):
            return
        carried = sum(costs.nbytes(body.inputs[i]) for i in loops.carries(op))
        inputs = frozenset(range(len(self._part.inputs)))
        rows = sum(map(costs.nbytes, body.inputs[loops.carries(op)[-1] + 1 :]))
        for length in loops.group_lengths(self._copies):
            count = -(-self._copies // length)
            # XLA copies a group's rows of the scanned inputs, and those of their gradient.
            if count * carried + 2 * length * rows >= self._copies * carried:
                continue
            # The work hardly differs, so the shortest groups that fit come first.
            work = self._copies * (least.work + costs.total_work(body)) + length
            run = self._applying(loops.in_groups(op, least.run, length))
            yield Option(count * carried, work, inputs, run)

    @property
    def _copies(self) -> int:
        """How many times a body's residuals are kept: once for each step, or for each shard."""
        if self._op.kind != "shard":
            return self._op.bodies[0].trips or 0
        return math.prod(self._op.params["mesh"].shape.values())

    def _applying(self, fn: Flat) -> Flat:
        """A function of the part's inputs, from one of the operation's operands."""
        return functools.partial(self._part.run, rules={self._op: lambda _, *args: fn(*args)})


class _Replace(Transform):
    """Runs other code in the place of each body, which is given by the `id` of its jaxpr."""

    traces_floats: ClassVar[bool] = False

    runs: tuple[tuple[int, Flat], ...]

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        return dict(self.runs)[id(body.jaxpr)](*args)


def _jitted(run: Flat) -> Flat:
    def layer(*args: Array) -> Sequence[Array]:
        return run(*args)

    return jax.jit(layer)


def _in_shard_map(op: Op, plan: Callable[[Body], Chain]) -> list[Chain]:
    """Planning traces the body, which needs the mesh's axes to be bound."""
    (body,), chains = op.bodies, []

    def run(*args: Array) -> Sequence[Array]:
        chains.append(plan(body))
        return body(*args)

    visiting = op.using(_Replace(((id(body.jaxpr), run),)))
    jax.eval_shape(lambda *args: visiting(*args), *structs(op.in_types))
    return chains[:1]


def _inexact(variables: Sequence[Var]) -> Indices:
    dtypes = (getattr(v.aval, "dtype", bool) for v in variables)
    return tuple(i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.inexact))
