"""A program on tiles, and the custom derivatives in it.

A custom rule was written for the whole batch's shapes. So it is traced at those shapes, when JAX
asks for it, and is then cut into tiles as any other program is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jaxform import Body, Op, UnsupportedError, stage
from jaxform._analysis.linearity import Degree, degrees
from jaxform._common.functions import is_jaxs
from jaxform._common.trees import structs

from .alignment import Alignment
from .analysis import Analysis, Facts
from .evaluation import OnTile, Tiled, Value
from .grid import Grid, Position, Tile
from .schedule import Exchange, Scheduler

Totals = Mapping[int, Array]
# From a tile's index and its operands to its results.
_Flat = Callable[[Array, Sequence[Array]], list[Array]]
# The tile's index, the operands, and as keys the positions of those that are differentiated.
_Residuals = tuple[Array, list[Array], dict[int, None]]


def analysis_for(inputs: Sequence[Facts], grid: Grid) -> Analysis:
    has_local_rule = lambda op, alignment, varied: _CustomCall(op, alignment, grid).has_local_rule(
        varied
    )
    return Analysis([x.position for x in inputs if x.position], has_local_rule)


class TiledProgram:
    """One tile's share of a body.

    Args:
        body: The whole batch's program.
        inputs: The facts of its inputs.
        outputs: The position of each output that is wanted in tiles, and None for the others.
        grid: The tiles.
        has_whole_inputs: Whether the tiled inputs will also be given whole.
    """

    def __init__(
        self,
        body: Body,
        inputs: Sequence[Facts],
        outputs: Sequence[Position | None],
        grid: Grid,
        *,
        has_whole_inputs: bool = False,
    ) -> None:
        self._body, self._outputs, self._grid = body, outputs, grid
        self.analysis = analysis_for(inputs, grid)
        scheduler, forms = Scheduler(grid), [frozenset([position]) for position in outputs]
        plan = self.analysis.plan(body, inputs)
        self._schedule = scheduler.schedule(plan, forms, has_whole_inputs=has_whole_inputs)
        self.exchanges: Sequence[Exchange] = scheduler.exchanges
        self.largest_whole = scheduler.largest_whole

    def zero_totals(self) -> dict[int, Array]:
        stacked = lambda x: (self._grid.count,) * (not x.is_summed) + x.part.shape
        return {x.number: jnp.zeros(stacked(x), x.dtype) for x in self.exchanges}

    def __call__(
        self, index: Array, totals: Totals, args: Sequence[Value], *, effects: bool = False
    ) -> tuple[dict[int, Array], list[Array]]:
        """This tile's part in each exchange, and the outputs."""
        transform = OnTile((self._schedule,), self._grid, index, totals, effects, _CustomCall.run)
        state = {x.number: (jnp.int32(0), jnp.zeros_like(x.part)) for x in self.exchanges}
        body = self._body.using(transform, state)
        pairs = zip(body(*args), self._outputs, strict=True)
        outputs = [x.tiles[position] if position else x for x, position in pairs]
        return {number: part for number, (_, part) in body.state.items()}, outputs


@dataclasses.dataclass(frozen=True)
class _CustomCall:
    """A call with a custom derivative, all of whose results are tiled."""

    op: Op
    alignment: Alignment
    grid: Grid

    @classmethod
    def run(cls, op: Op, alignment: Alignment, tile: Tile, args: Sequence[Array]) -> list[Array]:
        if op.name == "relu" and is_jaxs(op):  # Autocast knows it by its one operand.
            return [jax.nn.relu(*args)]
        call, index = cls(op, alignment, tile.grid), tile.number
        primal = op.bodies[0].namesake(lambda index, *args: call._primal(index, args))
        if op.kind == "custom_jvp":
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(call._jvp, symbolic_zeros=True)
            return with_jvp(index, *args)

        def forward(*operands: CustomVJPPrimal) -> tuple[list[Array], _Residuals]:
            index, *args = custom_vjp_primal_tree_values(operands)
            varied = {i: None for i, x in enumerate(operands[1:]) if x.perturbed}
            return with_vjp(index, *args), (index, args, varied)

        with_vjp = jax.custom_vjp(primal)
        with_vjp.defvjp(forward, call._backward, symbolic_zeros=True)
        return with_vjp(index, *args)

    @property
    def _operands(self) -> Alignment:
        return self.alignment[: len(self.op.inputs)]

    @property
    def _results(self) -> Alignment:
        return self.alignment[len(self.op.inputs) :]

    @property
    def _floats(self) -> list[int]:
        return [i for i, t in enumerate(self.op.out_types) if jnp.issubdtype(t.dtype, jnp.inexact)]

    def _bound(self, args: Sequence[Array]) -> Callable[[dict[int, Array]], list[Array]]:
        """The whole batch's call, as a function of some of its operands."""
        return lambda some: self.op.bind(*(some.get(i, x) for i, x in enumerate(args)))

    def has_local_rule(self, varied: Sequence[int]) -> bool:
        if self.op.name == "relu" and is_jaxs(self.op):
            return True
        try:
            (self._tangents if self.op.kind == "custom_jvp" else self._cotangents)(varied)
        except UnsupportedError:
            return False
        except Exception:  # A rule may raise. It does so again if a gradient needs it.
            return True
        return True

    def _program(
        self, body: Body, inputs: Alignment, outputs: Alignment, *, may_add: bool = False
    ) -> _Flat:
        """A program on this tile. With `may_add`, it gives its parts of the whole outputs."""
        program = TiledProgram(
            body, [Facts(p, is_tiled=bool(p)) for p in inputs], outputs, self.grid
        )
        if (program.exchanges or not all(outputs)) and not (
            may_add and _adds_up(program, body, inputs, outputs, self.grid)
        ):
            raise UnsupportedError(
                f"The examples meet in the derivative rule of {self.op.name} at {self.op.source}."
            )

        def run(index: Array, args: Sequence[Array]) -> list[Array]:
            totals, boxed = program.zero_totals(), _boxed(args, inputs)
            return program(index, totals and program(index, totals, boxed)[0], boxed)[1]

        return run

    def _tangents(self, varied: Sequence[int]) -> _Flat:
        """From the operands and some tangents to the results and those of the floats."""
        types, floats = structs(self.op.in_types), self._floats

        def jvp(args: list[Array], tangents: dict[int, Array]) -> list[Array]:
            point = {i: args[i] for i in tangents}
            results, changes = jax.jvp(self._bound(args), (point,), (tangents,))
            return [*results, *(changes[i] for i in floats)]

        body = stage(jvp, types, {i: types[i] for i in varied}).pruned()
        inputs = *self._operands, *(self._operands[i] for i in varied)
        return self._program(body, inputs, (*self._results, *(self._results[i] for i in floats)))

    def _cotangents(self, varied: Sequence[int]) -> _Flat:
        """From the operands and the cotangents of the floats to those of some operands."""
        floats = self._floats

        def vjp(args: list[Array], cotangents: list[Array]) -> dict[int, Array]:
            of_floats = lambda some: [
                x for i, x in enumerate(self._bound(args)(some)) if i in floats
            ]
            return jax.vjp(of_floats, {i: args[i] for i in varied})[1](cotangents)[0]

        body = stage(
            vjp, structs(self.op.in_types), structs(self.op.out_types[i] for i in floats)
        ).pruned()
        inputs = *self._operands, *(self._results[i] for i in floats)
        return self._program(body, inputs, tuple(self._operands[i] for i in varied), may_add=True)

    def _primal(self, index: Array, args: Sequence[Array]) -> list[Array]:
        return self._program(self.op.bodies[0], self._operands, self._results)(index, args)

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array | SymbolicZero]]:
        (index, *args), count = primals, len(self._results)
        varied = {i: t for i, t in enumerate(tangents[1:]) if not isinstance(t, SymbolicZero)}
        flat = self._tangents([*varied])(index, [*args, *varied.values()])
        results, changes = flat[:count], dict(zip(self._floats, flat[count:], strict=True))
        zero = lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval())
        return results, [changes[i] if i in changes else zero(x) for i, x in enumerate(results)]

    def _backward(
        self, residuals: _Residuals, cotangents: Sequence[Array]
    ) -> tuple[Array | None, ...]:
        (index, args, varied), dense = (
            residuals,
            lambda x: jnp.zeros_like(x) if isinstance(x, SymbolicZero) else x,
        )
        grads = self._cotangents([*varied])(
            index, [*args, *(dense(cotangents[i]) for i in self._floats)]
        )
        tile = Tile(self.grid, index)
        masked = {
            i: tile.masked(x, self._operands[i], 0) for i, x in zip(varied, grads, strict=True)
        }
        return None, *map(masked.get, range(len(args)))


def _adds_up(
    program: TiledProgram, body: Body, inputs: Alignment, outputs: Alignment, grid: Grid
) -> bool:
    """Whether the whole outputs are linear in sums over the examples, which nothing else reads."""
    types = zip(structs(v.aval for v in body.inputs), inputs, strict=True)
    args = [x.update(shape=grid.shape(x.shape, position)) for x, position in types]
    totals, index = jax.eval_shape(program.zero_totals), jax.ShapeDtypeStruct((), jnp.int32)
    staged = stage(
        lambda totals, index, args: program(index, totals, _boxed(args, inputs)),
        totals,
        index,
        args,
    )
    results = degrees(staged, [Degree.LINEAR] * len(totals) + [Degree.CONSTANT] * (1 + len(args)))
    is_whole = [False] * len(totals) + [position is None for position in outputs]
    return all(x.is_summed for x in program.exchanges) and all(
        degree.is_linear if whole else degree.is_constant
        for degree, whole in zip(results, is_whole, strict=True)
    )


def _boxed(args: Sequence[Array], positions: Alignment) -> list[Value]:
    return [Tiled({p: x}) if p else x for x, p in zip(args, positions, strict=True)]
