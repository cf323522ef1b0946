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
        _, planned = self._pieces[key]
        return planned


class Layer:
    """Its options are the cuts of its forward pass."""

    def __init__(self, part: Body, varied: Indices) -> None:
        types = [v.aval for v in part.inputs]
        self._linearized = functools.cache(functools.partial(Linearized, part, types))
        self.options = [Option(0, 0, frozenset(), part)]
        self.varied_outputs = _inexact(part.outputs) if varied else ()
        has_only_arrays = all(hasattr(v.aval, "dtype") for v in (*part.inputs, *part.outputs))
        if not (varied and has_only_arrays):
            return
        try:
            linearized = self._linearized(varied)
        except (ValueError, TypeError, NotImplementedError):
            return  # It has no derivative in some input, which the caller may never ask for.
        self.varied_outputs = linearized.varied_outputs

        default, *others = linearized.cuts
        # Equal layers share these options, so with `jit` JAX differentiates each only once.
        options = [Option(default.size, 0, linearized.kept_inputs, _jitted(part))]
        if all(map(costs.is_repeatable, part.ops)):
            all_inputs = frozenset(range(len(types)))
            for cut in others:
                run = _jitted(with_cut(part, functools.partial(self._cheapest, cut.size)))
                options.append(Option(cut.size, cut.work, all_inputs, run))
        self.options = frontier(options)

    def _cheapest(self, size: int, varied: Indices) -> tuple[Linearized, MinCut]:
        """With frozen weights, fewer inputs are varied than were planned for."""
        linearized = self._linearized(varied)
        fitting = [cut for cut in linearized.cuts if cut.size <= size]
        return linearized, min(fitting, key=lambda cut: cut.work)


class NestedLayers:
    """A scan, branch, `shard_map` or long call. `part` is that one operation."""

    def __init__(self, part: Body, varied: Indices, planner: LayerPlanner) -> None:
        (op,) = part.ops
        self._op = op
        self._part = part
        has_tangent = {part.inputs[i] for i in varied}
        operands = {i for i, v in enumerate(op.inputs) if type(v) is Var and v in has_tangent}
        if op.kind == "loop" and operands:  # Any float carry may gain a tangent at a later step.
            operands |= set(loops.carries(op)) & set(_inexact(op.inputs))

        def plan(body: Body) -> Chain:
            inputs = tuple(i for i, operand in enumerate(body.operands) if operand in operands)
            return planner.chain(body, inputs)

        if op.kind == "shard":
            self._chains = _in_shard_map(op, plan)
        else:
            self._chains = [plan(body) for body in op.bodies]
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
        """The construct's option that runs each of its bodies in the chosen way."""
        op = self._op
        carries = loops.carries(op)
        size = work = 0
        kept: set[int | None] = set()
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
        """For a scan, the options that keep its carry only at every few steps."""
        op = self._op
        carries = loops.carries(op)
        if not (carries and costs.is_repeatable(op)):
            return
        body = op.bodies[0]
        trips = self._copies
        least = self._chains[0].options[-1]
        all_inputs = frozenset(range(len(self._part.inputs)))
        carry_bytes = sum(costs.nbytes(body.inputs[i]) for i in carries)
        row_bytes = sum(map(costs.nbytes, body.inputs[carries[-1] + 1 :]))
        for length in loops.group_lengths(trips):
            size = math.ceil(trips / length) * carry_bytes
            # XLA copies a group's rows of the scanned inputs, and those of their gradient.
            copied = 2 * length * row_bytes
            if size + copied >= trips * carry_bytes:
                continue
            # The work hardly differs, so adding `length` puts the shortest groups that fit first.
            work = trips * (least.work + costs.total_work(body)) + length
            run = self._applying(loops.in_groups(op, least.run, length))
            yield Option(size, work, all_inputs, run)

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
    (body,) = op.bodies
    chains = []

    def run(*args: Array) -> Sequence[Array]:
        chains.append(plan(body))
        return body(*args)

    visiting = op.using(_Replace(((id(body.jaxpr), run),)))
    jax.eval_shape(lambda *args: visiting(*args), *structs(op.in_types))
    return chains[:1]


def _inexact(variables: Sequence[Var]) -> Indices:
    dtypes = (getattr(v.aval, "dtype", bool) for v in variables)
    return tuple(i for i, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.inexact))
