"""Running a piece of a program so that its backward pass keeps only some chosen values.

`jax.linearize` gives the forward pass as plain operations that end in the residuals. A custom
derivative keeps a cut of that graph, and a checkpoint computes the residuals from it just before
the linear part needs them. The linear part is unchanged, and so are the gradients.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, cast

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Transform, stage
from jaxform._analysis import primitives
from jaxform._common.functions import (
    Flat,
    axis_first,
    of_some,
    unchanged,
    varied,
    with_derivative_of,
)
from jaxform._common.trees import structs

from . import costs
from .mincut import ForwardGraph, MinCut

Tangents = Sequence[Array | SymbolicZero]
Indices = tuple[int, ...]
Values = dict[Var, Array]


class Linearized:
    """A function of arrays, linearized in the inputs with the indices `varied`.

    Attributes:
        ops: The operations of the forward pass, with calls inlined.
        graph: Their dataflow graph.
        varied_outputs: The indices of the outputs that then have a tangent.
        kept_inputs: The indices of the inputs that are residuals.
    """

    def __init__(self, fn: Flat, types: Sequence[jax.core.ShapedArray], varied: Indices) -> None:
        self._varied = varied

        def forward(*args: Array) -> tuple[Sequence[Array], list[Array]]:
            point = [args[i] for i in varied]
            outputs, linear = jax.linearize(of_some(fn, args, varied), *point)
            residuals, structure = jax.tree.flatten(linear)
            self._output_count = len(outputs)
            # The linear part takes the residuals, and then the tangents.
            self._linear = stage(lambda xs, ts: structure.unflatten(xs)(*ts), residuals, point)
            return outputs, residuals

        self._forward = stage(forward, *structs(types))
        self._inlined = stage(_Inline()(lambda *xs: self._forward(*xs)), *structs(types)).pruned()
        self._residuals = self._inlined.outputs[self._output_count :]
        self.ops = self._inlined.ops
        self.graph = ForwardGraph(self.ops, self._residuals)

        kept = set(costs.variables(self._residuals))
        self.kept_inputs = frozenset(i for i, v in enumerate(self._inlined.inputs) if v in kept)
        self._tangent_inputs = self._linear.inputs[len(self._residuals) :]
        self.varied_outputs = _dependent_outputs(self._linear, self._tangent_inputs)

    @functools.cached_property
    def cuts(self) -> list[MinCut]:
        return self.graph.cuts()

    def jvp(
        self, cut: MinCut, primals: Sequence[Array], tangents: Tangents
    ) -> tuple[list[Array], Tangents]:
        """A derivative rule for the function, whose backward pass keeps only `cut`."""
        values = self._run(self.ops, primals, {})
        repeated = {v for op in cut.repeated for v in op.outputs}
        output_atoms = self._inlined.outputs[: self._output_count]
        stored = [v for v in costs.variables(self._residuals) if v not in repeated]
        values |= self._differentiable([*costs.variables(output_atoms), *stored], values, primals)

        varied_tangents = [tangents[i] for i in self._varied]
        d_outputs = self._apply_linear(cut, values, primals, varied_tangents)
        outputs = _read(values, output_atoms)
        return outputs, [
            axis_first(d_outputs[i]) if i in self.varied_outputs else zero_from_primal(x, True)
            for i, x in enumerate(outputs)
        ]

    def _apply_linear(
        self, cut: MinCut, values: Values, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> list[Array]:
        """Each checkpoint ends at the last reader of what it rebuilds, so that is held briefly."""
        linear = self._linear
        repeated = {v for op in cut.repeated for v in op.outputs}
        # Each input of the linear part is either at hand, or a residual that must be rebuilt.
        at_hand: Values = dict(zip(self._tangent_inputs, tangents, strict=True))
        at_hand |= linear.constants
        rebuilt: dict[Var, Var] = {}
        for var, residual in zip(linear.inputs, self._residuals, strict=False):
            if type(residual) is Var and residual in repeated:
                rebuilt[var] = residual
            else:
                (at_hand[var],) = _read(values, [residual])

        def rebuilding(
            part: Body,
            ops: Sequence[Op],
            primals: list[Array],
            kept: list[Array],
            rest: list[Array],
        ) -> list[Array]:
            """Run `ops` again, and then a stretch of the linear part."""
            values = self._run(ops, primals, dict(zip(cut.kept, kept, strict=True)))
            wanted = [rebuilt[v] for v in part.inputs if v in rebuilt]
            residuals = self._differentiable(wanted, values, primals)
            others = iter(rest)
            inputs = [residuals[rebuilt[v]] if v in rebuilt else next(others) for v in part.inputs]
            return part(*inputs)

        stages = _stages(linear, rebuilt, cut.repeated)
        stages.append((len(linear.ops), []))  # What remains needs nothing to be rebuilt.
        start = 0
        for stop, ops in stages:
            part = linear.part(range(start, stop))
            rest = [at_hand[v] for v in part.inputs if v not in rebuilt]
            if ops:
                run = jax.checkpoint(functools.partial(rebuilding, part, ops))
                results = run(primals, _read(values, cut.kept), rest)
            else:
                results = part(*rest)
            at_hand.update(zip(part.outputs, results, strict=True))
            start = stop
        return _read(at_hand, linear.outputs)

    def _differentiable(
        self, wanted: Iterable[Var], values: Values, primals: Sequence[Array]
    ) -> Values:
        """The inputs and some outputs or residuals of the forward pass, with their derivatives.

        A second derivative needs those. They come from the forward pass as it was before inlining.
        """
        inputs = dict(zip(self._inlined.inputs, primals, strict=True))
        output_index = {v: i for i, v in enumerate(self._inlined.outputs) if type(v) is Var}
        made = [v for v in dict.fromkeys(wanted) if v not in inputs]

        # Both functions take the values of `made`, and then the primals.
        def from_inputs(*xs: Array) -> list[Array]:
            outputs = self._forward(*xs[len(made) :])
            return [outputs[output_index[v]] for v in made]

        def as_given(*xs: Array) -> Sequence[Array]:
            return xs[: len(made)]

        arrays = with_derivative_of(from_inputs, as_given)(*_read(values, made), *primals)
        return inputs | dict(zip(made, arrays, strict=True))

    def _run(
        self, ops: Iterable[Op], primals: Sequence[Array], kept: dict[Var, Array]
    ) -> dict[Var, Array]:
        """Inlining has dropped the derivative rules, so these values have no derivative."""
        arrays = lax.stop_gradient([*primals, *kept.values()])
        values = dict(self._inlined.constants)
        values.update(zip((*self._inlined.inputs, *kept), arrays, strict=True))
        for op in ops:
            results = op.run(*_read(values, op.inputs))
            values.update(zip(op.outputs, results, strict=True))
        return values


def with_cut(fn: Flat, choose: Callable[[Indices], tuple[Linearized, MinCut]]) -> Flat:
    """`fn`, keeping the cut that `choose` gives for the inputs that are differentiated."""

    @jax.custom_jvp
    def within_budget(*args: Array) -> list[Array]:
        return [*map(axis_first, fn(*args))]

    def jvp(primals: Sequence[Array], tangents: Tangents) -> tuple[list[Array], Tangents]:
        linearized, cut = choose(varied(tangents))
        return linearized.jvp(cut, primals, tangents)

    within_budget.defjvp(jvp, symbolic_zeros=True)
    return within_budget


def _stages(linear: Body, rebuilt: dict[Var, Var], ops: Sequence[Op]) -> list[tuple[int, list[Op]]]:
    """Groups of `ops` that share no work, each with the index after its last reader in `linear`."""
    spans = _reader_spans(linear, rebuilt, ops)
    # Spans that overlap are merged into one stage.
    stops: list[int] = []
    for first, last in sorted(spans.values()):
        if stops and first < stops[-1]:
            stops[-1] = max(stops[-1], last + 1)
        else:
            stops.append(last + 1)

    members: list[list[Op]] = [[] for _ in stops]
    for op in ops:
        if op in spans:
            first, _ = spans[op]
            members[bisect.bisect(stops, first)].append(op)
    return list(zip(stops, members, strict=True))


def _reader_spans(
    linear: Body, rebuilt: dict[Var, Var], ops: Sequence[Op]
) -> dict[Op, tuple[int, int]]:
    """For each of `ops`, the indices of the first and last operations of `linear` that need it."""
    readers: dict[Var, set[int]] = collections.defaultdict(set)
    for i, op in enumerate(linear.ops):
        for var in rebuilt.keys() & costs.variables(op.inputs):
            readers[rebuilt[var]].add(i)
    spans: dict[Op, tuple[int, int]] = {}
    for op in reversed(ops):
        indices = set().union(*(readers[v] for v in op.outputs))
        if indices:
            spans[op] = min(indices), max(indices)
            for var in costs.variables(op.inputs):
                readers[var].update(spans[op])
    return spans


def _read(values: dict[Var, Array], atoms: Iterable[Var | Literal]) -> list[Array]:
    return [cast(Array, v.val) if isinstance(v, Literal) else values[v] for v in atoms]


def _dependent_outputs(body: Body, inputs: Iterable[Var]) -> Indices:
    reached = set(inputs)
    for op in body.ops:
        if not reached.isdisjoint(costs.variables(op.inputs)):
            reached.update(op.outputs)
    return tuple(
        i
        for i, v in enumerate(body.outputs)
        if type(v) is Var and v in reached and v.aval.dtype != jax.dtypes.float0
    )


class _Inline(Transform):
    """Opens calls, so that the graph has only the dependencies that the values really have."""

    traces_floats: ClassVar[bool] = False

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        rules = {op: _opened if _only_calls(op) else unchanged for op in body.ops if op.bodies}
        return body.run(*args, rules=rules)


def _only_calls(op: Op) -> bool:
    shardings = (*op.params.get("in_shardings", ()), *op.params.get("out_shardings", ()))
    is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    is_call = op.kind in primitives.CUSTOM_DERIVATIVES or op.primitive.name == "jit"
    return is_call and not is_placed and op.bodies[0].operands == tuple(range(len(op.inputs)))


def _opened(op: Op, *args: Array) -> Sequence[Array]:
    return op.bodies[0](*args)
