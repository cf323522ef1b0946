"""Running a piece of a program so that its backward pass keeps only some chosen values.

`jax.linearize` gives the forward pass as plain operations that end in the residuals. A custom
derivative keeps a cut of that graph, and a checkpoint computes the residuals from it just before
the linear part needs them. The linear part is unchanged, and so are the gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, cast

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Transform, stage
from jaxform._common import primitives
from jaxform._common.functions import Flat, of_some, unchanged
from jaxform._common.trees import structs

from ..kernels.batching import axis_first
from . import costs
from .mincut import Cut, Dataflow

Tangents = Sequence[Array | SymbolicZero]
Indices = tuple[int, ...]


class Linearized:
    """A function of arrays, linearized in the inputs with the indices `varied`.

    Attributes:
        varied_outputs: The indices of the outputs that then have a tangent.
        kept_inputs: The indices of the inputs that are residuals.
    """

    def __init__(self, fn: Flat, types: Sequence[jax.core.ShapedArray], varied: Indices) -> None:
        self._varied = varied

        def forward(*args: Array) -> tuple[Sequence[Array], list[Array]]:
            point = [args[i] for i in varied]
            outputs, linear = jax.linearize(of_some(fn, args, varied), *point)
            residuals, self._linear = jax.tree.flatten(linear)
            self._count = len(outputs)
            self.varied_outputs = _dependent_outputs(stage(lambda *xs: linear(*xs), *point))
            return outputs, residuals

        self._forward = stage(forward, *structs(types))
        self._inlined = stage(_Inline()(lambda *xs: self._forward(*xs)), *structs(types)).pruned()
        self._residuals = self._inlined.outputs[self._count :]
        self.ops, self.dataflow = self._inlined.ops, Dataflow(self._inlined.ops, self._residuals)
        kept = set(costs.variables(self._residuals))
        self.kept_inputs = frozenset(i for i, v in enumerate(self._inlined.inputs) if v in kept)

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        return self.dataflow.cuts()

    def jvp(
        self, cut: Cut, primals: Sequence[Array], tangents: Tangents
    ) -> tuple[list[Array], Tangents]:
        values = self._run(self.ops, primals, {})
        outputs = _read(values, self._inlined.outputs[: self._count])
        outputs = _standing_for(lambda *xs: self._forward(*xs)[: self._count], outputs, primals)

        @jax.checkpoint
        def linear(primals: list[Array], kept: list[Array], tangents: list[Array]) -> list[Array]:
            results = self._linear.unflatten(self._rebuilt(cut, primals, kept))(*tangents)
            return [results[i] for i in self.varied_outputs]

        results = linear(primals, _read(values, cut.kept), [tangents[i] for i in self._varied])
        changes = dict(zip(self.varied_outputs, results, strict=True))
        return outputs, [
            axis_first(changes[i]) if i in changes else zero_from_primal(x, symbolic_zeros=True)
            for i, x in enumerate(outputs)
        ]

    def _rebuilt(self, cut: Cut, primals: Sequence[Array], kept: Sequence[Array]) -> list[Array]:
        """The residuals."""
        values = self._run(cut.repeated, primals, dict(zip(cut.kept, kept, strict=True)))
        inputs = dict(zip(self._inlined.inputs, primals, strict=True))
        made = [i for i, v in enumerate(self._residuals) if type(v) is Var and v not in inputs]
        residuals = _read(values | inputs, self._residuals)

        def from_inputs(*xs: Array) -> list[Array]:
            outputs = self._forward(*xs)
            return [outputs[self._count + i] for i in made]

        rebuilt = _standing_for(from_inputs, [residuals[i] for i in made], primals)
        return of_some(lambda *xs: [*xs], residuals, made)(*rebuilt)

    def _run(
        self, ops: Iterable[Op], primals: Sequence[Array], kept: dict[Var, Array]
    ) -> dict[Var, Array]:
        """Inlining has dropped the derivative rules, so these values have no derivative."""
        values = dict(zip(self._inlined.inputs, map(lax.stop_gradient, primals), strict=True))
        values |= {**self._inlined.constants, **kept}
        for op in ops:
            values.update(zip(op.outputs, op.run(*_read(values, op.inputs)), strict=True))
        return values


def with_cut(fn: Flat, choose: Callable[[Indices], tuple[Linearized, Cut]]) -> Flat:
    """`fn`, keeping the cut that `choose` gives for the inputs that are differentiated."""

    @jax.custom_jvp
    def within_budget(*args: Array) -> list[Array]:
        return [*map(axis_first, fn(*args))]

    def jvp(primals: Sequence[Array], tangents: Tangents) -> tuple[list[Array], Tangents]:
        linearized, cut = choose(_varied(tangents))
        return linearized.jvp(cut, primals, tangents)

    within_budget.defjvp(jvp, symbolic_zeros=True)
    return within_budget


def _standing_for(fn: Flat, values: list[Array], args: Sequence[Array]) -> list[Array]:
    """`values`, which equal `fn(*args)`, with the derivatives of that."""

    @jax.custom_jvp
    def computed(values: list[Array], *args: Array) -> list[Array]:
        return [*map(axis_first, values)]

    def jvp(primals: Sequence[Array], tangents: Tangents) -> tuple[list[Array], Tangents]:
        args, varied = primals[1:], _varied(tangents[1:])
        point, direction = ([xs[1 + i] for i in varied] for xs in (primals, tangents))
        return jax.tree.map(axis_first, jax.jvp(of_some(fn, args, varied), point, direction))

    computed.defjvp(jvp, symbolic_zeros=True)
    return computed(values, *args)


def _varied(tangents: Tangents) -> Indices:
    is_zero = lambda t: isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0
    return tuple(i for i, tangent in enumerate(tangents) if not is_zero(tangent))


def _read(values: dict[Var, Array], atoms: Iterable[Var | Literal]) -> list[Array]:
    return [cast(Array, v.val) if isinstance(v, Literal) else values[v] for v in atoms]


def _dependent_outputs(body: Body) -> Indices:
    reached = set(body.inputs)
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
