"""The passes over the tiles that give a whole batch's outputs and gradient.

Each pass is the program on one tile, pruned to the parts that it gives. The *tail* is the same
program pruned to its outputs, and so needs only totals. Which totals a pruned program reads decides
the order of the passes. If the loss is linear in what the network gives, its cotangents read none
of that, and the network runs once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxform import Body, UnsupportedError, stage
from jaxform._common.trees import PyTree, is_key, widened
from jaxform.axes import Location
from jaxform.axes.running import Pieces

from .dealing import Deal
from .exchanging import MicrobatchProgram
from .policy import MOST_MIXINGS, Fact, check_linear

# Arrays by the numbers of their exchanges, or by their positions among the program's inputs.
Numbered = dict[int, Array]
Flat = Callable[..., Sequence[Array]]


class Point(NamedTuple):
    """The arguments of the program on one tile. `args` has every input whole."""

    args: list[Array]
    tiles: Numbered
    totals: Numbered
    number: Array


class Wrappers(NamedTuple):
    """What the caller puts around the passes.

    Attributes:
        transform: Transforms a function of a `Point`'s leaves, given the input that each is from.
        settle: Is applied to the gradients of each tile, and to their running sums.
    """

    transform: Callable[[Flat, Sequence[int | None]], Flat] = lambda fn, origins: fn
    settle: Callable[[list[Array]], list[Array]] = list


class Passes:
    """A program's passes on this device.

    Args:
        body: The whole batch's program. Its first output is the loss.
        facts: Those of its inputs.
        deal: All the devices' microbatches.
        args: The inputs.
        tiles: For some inputs, this device's tiles along their first dimension, stacked.
        axes: The manual axes of the mesh, along which the devices have different tiles.
    """

    def __init__(
        self,
        body: Body,
        facts: Sequence[Fact],
        deal: Deal,
        args: Sequence[Array],
        tiles: Mapping[int, Array],
        axes: tuple[str, ...],
        wrappers: Wrappers,
    ) -> None:
        self._axes, self._wrappers, self._tiles = axes, wrappers, dict(tiles)
        self._count = deal.count // (lax.axis_size(axes) if axes else 1)
        self._trained = [i for i, x in enumerate(facts) if x.is_differentiated]
        self._program = program = MicrobatchProgram(body, facts, deal)
        self._all = frozenset(x.number for x in program.exchanges)
        self._known: set[int] = set()
        first = {i: x[0] for i, x in tiles.items()}
        self._point = Point(list(args), first, program.zero_totals(), jnp.int32(0))
        self._silent = stage(self._on_tile, self._point)
        has_effects = any(op.effects for op in body.ops)
        self._tail = (
            stage(functools.partial(self._on_tile, effects=True), self._point)
            if has_effects
            else self._silent
        )
        self._pieces: dict[object, Body] = {}

    @property
    def largest_whole(self) -> int:
        """The size of the largest array of examples that each device needs whole."""
        return self._program.largest_whole

    @property
    def repeats_network(self) -> bool:
        """Whether the gradient takes a second forward pass."""
        facts = (self._program.exchanges[number].fact for number in self._before_gradient)
        return any(x.notes.is_activation or x.is_differentiated for x in facts)

    def outputs(self) -> list[Array]:
        self._forward(self._all)
        return self._run(self._piece(outputs=True), self._point)

    def outputs_and_gradients(
        self, scale: Callable[[Array], Array]
    ) -> tuple[list[Array], list[Array]]:
        """The gradients are those of `scale(loss)`, in float32 at least."""
        self._forward(self._before_gradient)
        loss = lambda totals: scale(self._run(self._loss, self._with(totals=totals))[0])
        cotangents = jax.grad(loss)(self._totals(self._differentiable(self._loss)))
        trained, sums = [self._point.args[i] for i in self._trained], None
        program, depth = self._program, 0
        while cotangents:
            sums, cotangents = self._backward(trained, cotangents, sums)
            depth += 1
        # Then a backward rule may get its cotangent in several parts.
        for op in program.backward_rules if depth > 1 or program.has_pieces_after_mixing else ():
            check_linear(op)
        self._forward(self._all)

        def tail(trained: list[Array]) -> tuple[Array, list[Array]]:
            outputs = self._run(self._piece(outputs=True), self._with(trained))
            return scale(outputs[0]), outputs

        direct, outputs = jax.grad(tail, has_aux=True)(trained)
        grads = [*map(widened, direct)]
        return outputs, grads if sums is None else jax.tree.map(jnp.add, self._summed(sums), grads)

    def _on_tile(self, point: Point, *, effects: bool = False) -> tuple[Numbered, list[Array]]:
        args: list[Array | Pieces] = list(point.args)
        for i, tile in point.tiles.items():
            args[i] = Pieces({Location.along(point.args[i].shape, 0): tile}, point.args[i])
        return self._program(point.number, point.totals, args, effects=effects)

    def _piece(
        self, parts: Collection[int] = (), *, outputs: bool = False, loss: bool = False
    ) -> Body:
        """The program that gives only some parts, in order, or the outputs, or the loss."""

        def chosen(*leaves: Array) -> list[Array]:
            flat, count = (self._tail if outputs else self._silent)(*leaves), len(self._all)
            return (
                flat[count:]
                if outputs
                else [flat[count]]
                if loss
                else [flat[n] for n in sorted(parts)]
            )

        if (key := (frozenset(parts), outputs, loss)) not in self._pieces:
            self._pieces[key] = stage(chosen, *jax.tree.leaves(self._point)).pruned()
        return self._pieces[key]

    @property
    def _loss(self) -> Body:
        return self._piece(loss=True)

    def _reads(self, piece: Body) -> frozenset[int]:
        """The totals that a pruned function of a `Point`'s leaves depends on."""
        atoms = (*piece.outputs, *(v for op in piece.ops for v in op.inputs))
        read = {v for v in atoms if type(v) is not Literal}
        totals = jax.tree.structure(self._point).unflatten(piece.inputs).totals
        return frozenset(number for number, v in totals.items() if v in read)

    def _differentiable(self, piece: Body) -> list[int]:
        return [
            n
            for n in sorted(self._reads(piece))
            if self._program.exchanges[n].fact.is_differentiated
        ]

    @functools.cached_property
    def _before_gradient(self) -> frozenset[int]:
        """The totals that the tiles or the loss's cotangents read."""
        varied = self._differentiable(self._loss)

        def cotangents(point: Point) -> Numbered:
            at = lambda totals: point._replace(totals=point.totals | totals)
            loss = lambda totals: self._loss(*jax.tree.leaves(at(totals)))[0]
            return jax.grad(loss)({n: point.totals[n] for n in varied})

        return self._reads(stage(cotangents, self._point).pruned()) | self._reads(
            self._piece(self._all)
        )

    def _totals(self, numbers: Collection[int]) -> Numbered:
        return {n: self._point.totals[n] for n in numbers}

    def _with(self, trained: Sequence[Array] = (), totals: Numbered | None = None) -> Point:
        new = dict(zip(self._trained, trained, strict=False))
        args = [new.get(i, x) for i, x in enumerate(self._point.args)]
        return self._point._replace(args=args, totals=self._point.totals | (totals or {}))

    def _run(self, piece: Body, point: Point) -> list[Array]:
        origins = [*range(len(point.args)), *sorted(point.tiles), *[None] * (len(point.totals) + 1)]
        return list(
            self._wrappers.transform(lambda *leaves: piece(*leaves), origins)(
                *jax.tree.leaves(point)
            )
        )

    def _forward(self, numbers: Collection[int], depth: int = 0) -> None:
        """Compute these totals, after those that they depend on."""
        if not set(numbers) - self._known:
            return
        if depth > MOST_MIXINGS:
            raise UnsupportedError("The examples are mixed in each step of a loop.")
        self._forward(self._reads(self._piece(set(numbers) - self._known)), depth + 1)
        wanted = sorted(set(numbers) - self._known)

        def step(tile: Callable[[Point], Point]) -> tuple[PyTree, Numbered]:
            parts = self._run(self._piece(wanted), tile(self._point))
            return (), dict(zip(wanted, parts, strict=True))

        self._sweep(step, (), wanted)

    def _backward(
        self, trained: list[Array], cotangents: Numbered, sums: list[Array] | None
    ) -> tuple[list[Array], Numbered]:
        """Add the tiles' gradients to `sums`, and give the cotangents of the totals they read."""
        missing = sorted(self._all - self._known)
        numbers = sorted({*cotangents, *missing})
        piece, earlier = (
            self._piece(numbers),
            self._totals(self._differentiable(self._piece(cotangents))),
        )

        def step(tile: Callable[[Point], Point]) -> tuple[PyTree, Numbered]:
            def parts_of(trained: list[Array], totals: Numbered) -> tuple[Numbered, Numbered]:
                flat = self._run(piece, tile(self._with(trained, totals)))
                parts = dict(zip(numbers, flat, strict=True))
                return {n: parts[n] for n in cotangents}, {n: parts[n] for n in missing}

            _, vjp, parts = jax.vjp(parts_of, trained, earlier, has_aux=True)
            number, exchanges = tile(self._point).number, self._program.exchanges
            grads, of_totals = vjp(
                {n: x if exchanges[n].kind == "sum" else x[number] for n, x in cotangents.items()}
            )
            return (self._wrappers.settle([*map(widened, grads)]), of_totals), parts

        if sums is None:
            sums = self._wrappers.settle([widened(jnp.zeros_like(x)) for x in trained])
        sums, of_totals = self._sweep(step, (sums, jax.tree.map(jnp.zeros_like, earlier)), missing)
        return sums, self._summed(of_totals)

    def _sweep(
        self,
        step: Callable[[Callable[[Point], Point]], tuple[PyTree, Numbered]],
        start: PyTree,
        numbers: Sequence[int],
    ) -> PyTree:
        """Add each tile's first result to `start`, and make totals of the parts that it gives."""
        summed = [n for n in numbers if self._program.exchanges[n].kind == "sum"]
        first = lax.axis_index(self._axes) * self._count if self._axes else 0

        def one(carry: PyTree, row: tuple[Numbered, Array]) -> tuple[PyTree, Numbered]:
            terms, parts = step(lambda point: point._replace(tiles=row[0], number=first + row[1]))
            carry = jax.tree.map(jnp.add, carry, (terms, {n: parts[n] for n in summed}))
            return carry, {n: x for n, x in parts.items() if n not in summed}

        carry, rows = (start, self._totals(summed)), (self._tiles, lax.iota(jnp.int32, self._count))
        if self._count == 1:
            carry, stacked = one(carry, jax.tree.map(lambda x: x[0], rows))
            stacked = jax.tree.map(lambda x: x[None], stacked)
        else:
            carry, stacked = lax.scan(one, carry, rows)
        if self._axes:
            stacked = {n: _gathered(x, self._axes) for n, x in stacked.items()}
        self._point = self._with(totals=self._summed(carry[1]) | stacked)
        self._known.update(numbers)
        return carry[0]

    def _summed(self, tree: PyTree) -> PyTree:
        return lax.psum(tree, self._axes) if self._axes else tree


def _gathered(x: Array, axes: tuple[str, ...]) -> Array:
    if is_key(x):  # JAX cannot lower a gather of typed keys.
        return jax.random.wrap_key_data(
            _gathered(jax.random.key_data(x), axes), impl=jax.random.key_impl(x)
        )
    return lax.all_gather(x, axes, tiled=True)
