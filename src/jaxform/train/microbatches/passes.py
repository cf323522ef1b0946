"""The passes over the microbatches that give a whole batch's outputs and gradient.

Wherever an operation mixes the examples, each microbatch gives a *part*, and the program goes on
with the *total* of all the parts. A *pass* is one loop over the microbatches. Take this loss:

    errors = (network(params, x) - y) ** 2      a piece for each microbatch
    a = (errors * mask).sum()                   a part for each, and one total
    b = mask.sum()                              the same
    loss = a / b                                the *tail*, which reads only totals

    pass 1   Add up b. The program is pruned to that part, so the network does not run.
             The cotangent of a is then known: it is 1 / b.
    pass 2   Run the network, pull that cotangent back to params, and add up a on the way.
    tail     loss = a / b

With `sqrt(a / b)`, the cotangent of a would read a itself. Pass 1 would then add up both, and the
network would run twice. So the order of the passes follows from which totals each pruned program
reads. If a part reads a total that has a gradient, as in `(h - h.mean()).var()`, pulling back gives
that total a cotangent too, and another pass takes it on to params.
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


class MicrobatchArguments(NamedTuple):
    """What the program takes on one microbatch.

    Attributes:
        whole: Every input of the whole batch's program.
        pieces: This microbatch's piece of each input that may hold examples.
        totals: The total of each exchange, or zeros until a pass has computed it.
        number: Which microbatch it is, among those of all the devices.
    """

    whole: list[Array]
    pieces: Numbered
    totals: Numbered
    number: Array

    def with_totals(self, totals: Numbered) -> MicrobatchArguments:
        return self._replace(totals=self.totals | totals)


# A pass's work on one microbatch. It gives terms to add up, and the microbatch's parts.
_Step = Callable[[MicrobatchArguments], tuple[PyTree, Numbered]]


class Wrappers(NamedTuple):
    """What the caller puts around the passes.

    Attributes:
        transform: Transforms a function of the leaves of `MicrobatchArguments`, given the input
            of the whole batch's program that each leaf comes from.
        place_gradients: Is applied to each microbatch's gradients, and to their running sums.
    """

    transform: Callable[[Flat, Sequence[int | None]], Flat]
    place_gradients: Callable[[list[Array]], list[Array]]


class Passes:
    """A program's passes on this device. It remembers the totals that they have computed.

    Args:
        body: The whole batch's program. Its first output is the loss.
        facts: Those of its inputs.
        deal: All the devices' microbatches.
        args: The inputs.
        pieces: For some inputs, this device's pieces along their first dimension, stacked.
        axes: The manual axes of the mesh, along which the devices have different microbatches.
        wrappers: What is put around each pass.
    """

    def __init__(
        self,
        body: Body,
        facts: Sequence[Fact],
        deal: Deal,
        args: Sequence[Array],
        pieces: Mapping[int, Array],
        axes: tuple[str, ...],
        wrappers: Wrappers,
    ) -> None:
        self._axes, self._wrappers, self._pieces = axes, wrappers, dict(pieces)
        device_count = lax.axis_size(axes) if axes else 1
        self._count = deal.count // device_count
        self._trained = [i for i, fact in enumerate(facts) if fact.is_differentiated]
        self._program = MicrobatchProgram(body, facts, deal)
        self._all = frozenset(exchange.number for exchange in self._program.exchanges)
        self._known: set[int] = set()
        # The tail reads no piece, so the first microbatch stands for any.
        first = {i: stacked[0] for i, stacked in pieces.items()}
        self._arguments = MicrobatchArguments(
            list(args), first, self._program.zero_totals(), jnp.int32(0)
        )
        # Both give every part, and then the outputs. Side effects happen once, in the tail.
        self._without_effects = self._with_effects = self._stage(effects=False)
        if any(op.effects for op in body.ops):
            self._with_effects = self._stage(effects=True)
        self._parts_programs: dict[frozenset[int], Body] = {}

    @property
    def largest_whole(self) -> int:
        """The size of the largest array of examples that each device needs whole."""
        return self._program.largest_whole

    @property
    def repeats_network(self) -> bool:
        """Whether the gradient takes a second forward pass."""
        facts = (self._program.exchanges[number].fact for number in self._before_gradient)
        return any(fact.notes.is_activation or fact.is_differentiated for fact in facts)

    def outputs(self) -> list[Array]:
        self._compute_totals(self._all)
        return self._run(self._tail, self._arguments)

    def outputs_and_gradients(
        self, scale: Callable[[Array], Array]
    ) -> tuple[list[Array], list[Array]]:
        """The gradients are those of `scale(loss)`, in float32 at least."""

        def scaled_loss(totals: Numbered) -> Array:
            (loss,) = self._run(self._loss, self._arguments.with_totals(totals))
            return scale(loss)

        def scaled_tail(trained: list[Array]) -> tuple[Array, list[Array]]:
            outputs = self._run(self._tail, self._with_trained(self._arguments, trained))
            return scale(outputs[0]), outputs

        trained = [self._arguments.whole[i] for i in self._trained]
        self._compute_totals(self._before_gradient)
        cotangents = jax.grad(scaled_loss)(self._differentiated_totals(self._loss))
        through_totals = self._pull_back(trained, cotangents)
        self._compute_totals(self._all)
        # The tail may read the weights itself, as a penalty on their norm does.
        direct, outputs = jax.grad(scaled_tail, has_aux=True)(trained)
        grads = [*map(widened, direct)]
        if through_totals is not None:
            grads = jax.tree.map(jnp.add, self._over_devices(through_totals), grads)
        return outputs, grads

    # The pruned programs. Each is a function of the leaves of `MicrobatchArguments`.

    def _stage(self, *, effects: bool) -> Body:
        def on_microbatch(arguments: MicrobatchArguments) -> tuple[Numbered, list[Array]]:
            args: list[Array | Pieces] = list(arguments.whole)
            for i, piece in arguments.pieces.items():
                whole = arguments.whole[i]
                args[i] = Pieces({Location.along(whole.shape, 0): piece}, whole)
            return self._program(arguments.number, arguments.totals, args, effects=effects)

        return stage(on_microbatch, self._arguments)

    def _pruned(self, program: Body, outputs: Sequence[int]) -> Body:
        def chosen(*leaves: Array) -> list[Array]:
            results = program(*leaves)
            return [results[i] for i in outputs]

        return stage(chosen, *jax.tree.leaves(self._arguments)).pruned()

    def _parts(self, numbers: Collection[int]) -> Body:
        """The program that gives a microbatch's part in these exchanges, in rising order."""
        key = frozenset(numbers)
        if key not in self._parts_programs:
            self._parts_programs[key] = self._pruned(self._without_effects, sorted(key))
        return self._parts_programs[key]

    @functools.cached_property
    def _loss(self) -> Body:
        return self._pruned(self._without_effects, [len(self._all)])

    @functools.cached_property
    def _tail(self) -> Body:
        program = self._with_effects
        return self._pruned(program, range(len(self._all), len(program.outputs)))

    def _run(self, program: Body, arguments: MicrobatchArguments) -> list[Array]:
        of_inputs = [*range(len(arguments.whole)), *sorted(arguments.pieces)]
        leaves = jax.tree.leaves(arguments)
        origins = [*of_inputs, *[None] * (len(leaves) - len(of_inputs))]
        transformed = self._wrappers.transform(lambda *leaves: program(*leaves), origins)
        return list(transformed(*leaves))

    def _with_trained(
        self, arguments: MicrobatchArguments, trained: Sequence[Array]
    ) -> MicrobatchArguments:
        whole = list(arguments.whole)
        for i, array in zip(self._trained, trained, strict=True):
            whole[i] = array
        return arguments._replace(whole=whole)

    # What they read.

    def _totals_read(self, program: Body) -> frozenset[int]:
        """The totals that a pruned program depends on."""
        atoms = (*program.outputs, *(v for op in program.ops for v in op.inputs))
        read = {v for v in atoms if type(v) is not Literal}
        variables = jax.tree.structure(self._arguments).unflatten(program.inputs)
        return frozenset(number for number, v in variables.totals.items() if v in read)

    def _differentiated_totals(self, program: Body) -> Numbered:
        """Those of them that depend on the trained arrays, with their values so far."""
        exchanges, totals = self._program.exchanges, self._arguments.totals
        read = sorted(self._totals_read(program))
        return {n: totals[n] for n in read if exchanges[n].fact.is_differentiated}

    @functools.cached_property
    def _before_gradient(self) -> frozenset[int]:
        """The totals that the loss's cotangents or the microbatches' parts read."""
        varied = self._differentiated_totals(self._loss)

        def cotangents(arguments: MicrobatchArguments) -> Numbered:
            def loss(totals: Numbered) -> Array:
                return self._loss(*jax.tree.leaves(arguments.with_totals(totals)))[0]

            return jax.grad(loss)({n: arguments.totals[n] for n in varied})

        for_cotangents = self._totals_read(stage(cotangents, self._arguments).pruned())
        return for_cotangents | self._totals_read(self._parts(self._all))

    # The passes.

    def _compute_totals(self, numbers: Collection[int], depth: int = 0) -> None:
        """Compute these totals, after those that they depend on."""
        missing = set(numbers) - self._known
        if not missing:
            return
        if depth > MOST_MIXINGS:  # A total depends on itself.
            raise UnsupportedError("The examples are mixed in each step of a loop.")
        self._compute_totals(self._totals_read(self._parts(missing)), depth + 1)
        still_missing = sorted(missing - self._known)

        def step(arguments: MicrobatchArguments) -> tuple[PyTree, Numbered]:
            parts = self._run(self._parts(still_missing), arguments)
            return (), dict(zip(still_missing, parts, strict=True))

        self._run_pass(step, (), still_missing)

    def _pull_back(self, trained: list[Array], cotangents: Numbered) -> list[Array] | None:
        """This device's gradients, given the totals' cotangents. None if no total has one."""
        sums, pass_count = None, 0
        if cotangents:
            sums = self._wrappers.place_gradients([widened(jnp.zeros_like(x)) for x in trained])
            while cotangents:
                sums, cotangents = self._backward_pass(trained, cotangents, sums)
                pass_count += 1
        # In either case, a backward rule may get its cotangent in several parts.
        if pass_count > 1 or self._program.has_pieces_after_mixing:
            for op in self._program.backward_rules:
                check_linear(op)
        return sums

    def _backward_pass(
        self, trained: list[Array], cotangents: Numbered, sums: list[Array]
    ) -> tuple[list[Array], Numbered]:
        """Add each microbatch's gradients to `sums`, and give the earlier totals' cotangents.

        The network runs here anyway, so the totals that are still missing are computed too.
        """
        missing = sorted(self._all - self._known)
        numbers = sorted({*cotangents, *missing})
        program = self._parts(numbers)
        earlier = self._differentiated_totals(self._parts(cotangents))

        def step(arguments: MicrobatchArguments) -> tuple[PyTree, Numbered]:
            def parts_of(trained: list[Array], totals: Numbered) -> tuple[Numbered, Numbered]:
                varied = self._with_trained(arguments, trained).with_totals(totals)
                parts = dict(zip(numbers, self._run(program, varied), strict=True))
                return {n: parts[n] for n in cotangents}, {n: parts[n] for n in missing}

            _, pull_back, missing_parts = jax.vjp(parts_of, trained, earlier, has_aux=True)
            # Each term of a sum has the sum's cotangent. Each row of a stack has its own.
            of_parts = {
                n: cotangent if self._is_sum(n) else cotangent[arguments.number]
                for n, cotangent in cotangents.items()
            }
            grads, of_earlier = pull_back(of_parts)
            placed = self._wrappers.place_gradients([*map(widened, grads)])
            return (placed, of_earlier), missing_parts

        start = sums, jax.tree.map(jnp.zeros_like, earlier)
        sums, of_earlier = self._run_pass(step, start, missing)
        return sums, self._over_devices(of_earlier)

    def _run_pass(self, step: _Step, start: PyTree, numbers: Sequence[int]) -> PyTree:
        """Add each microbatch's terms to `start`, and make the totals `numbers` of its parts."""
        summed = [n for n in numbers if self._is_sum(n)]
        first = lax.axis_index(self._axes) * self._count if self._axes else 0

        def on_microbatch(carry: PyTree, row: tuple[Numbered, Array]) -> tuple[PyTree, Numbered]:
            pieces, index = row
            terms, parts = step(self._arguments._replace(pieces=pieces, number=first + index))
            to_add = {n: parts[n] for n in summed}
            to_stack = {n: part for n, part in parts.items() if n not in summed}
            return jax.tree.map(jnp.add, carry, (terms, to_add)), to_stack

        zeros = {n: self._arguments.totals[n] for n in summed}
        rows = self._pieces, lax.iota(jnp.int32, self._count)
        (result, sums), stacks = _scan(on_microbatch, (start, zeros), rows, self._count)
        if self._axes:
            stacks = {n: _gathered(stack, self._axes) for n, stack in stacks.items()}
        self._arguments = self._arguments.with_totals(self._over_devices(sums) | stacks)
        self._known.update(numbers)
        return result

    def _is_sum(self, number: int) -> bool:
        """Whether an exchange adds its parts up. Any other stacks them."""
        return self._program.exchanges[number].kind == "sum"

    def _over_devices(self, tree: PyTree) -> PyTree:
        return lax.psum(tree, self._axes) if self._axes else tree


def _scan(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, rows: PyTree, count: int
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, with no loop for a single step."""
    if count > 1:
        return lax.scan(step, carry, rows)
    carry, results = step(carry, jax.tree.map(lambda x: x[0], rows))
    return carry, jax.tree.map(lambda x: x[None], results)


def _gathered(x: Array, axes: tuple[str, ...]) -> Array:
    if is_key(x):  # JAX cannot lower a gather of typed keys.
        data = _gathered(jax.random.key_data(x), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return lax.all_gather(x, axes, tiled=True)
