"""`Mixture`: a first round for every expert, and a loop over the pairs that overflow it.

The first round has static shapes, so JAX differentiates it and keeps its activations. The loop
keeps nothing, and computes its activations again in the backward pass.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Fused, Transform
from jaxform._common.meshes import full
from jaxform.axes import Selection

from ..terms import graphs
from ..terms.cuts import Cut
from ..terms.evaluation import Evaluator
from ..terms.model import Matmul
from ..terms.named_axes import Axes, estimated_size, separate, size
from ..terms.plans import RoutedPlan
from . import rounds
from .blocks import Dims
from .routed import RoutedSweep
from .sweeps import Some, jvp_of

# The tokens that an expert takes in each later round. Each round reads its weights again.
_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR = 128, 512
# An accelerator runs small experts in groups, with about this many weights in all.
_WEIGHTS_IN_A_GROUP = 2**25


class Mixture(Fused):
    """From a plan's operands to the sum of its result over each token's chosen experts.

    Attributes:
        in_loop: The plan as the loop runs it, with the precision of its matmuls.
        transform: It is applied to the first round, as autocast is to any other layer.
    """

    plan: RoutedPlan
    in_loop: RoutedPlan
    transform: Transform | None = None

    def formula(self, *args: Array) -> list[Array]:
        terms = self._first_round(*args) if self.plan.capacity else []
        if self.plan.can_overflow:
            terms += _sweep(self.in_loop)(self._overflow(args), *args)
        return [sum(terms[1:], terms[0])]

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        if not (self.plan.capacity and self.plan.can_overflow):
            return jvp_of(self.formula, primals, tangents)
        sweep, args = (
            _sweep(self.in_loop),
            (self._overflow(cast(Sequence[Array], primals)), *primals),
        )
        (rest,) = sweep(*args)
        d_rest, *passed = _PassingTangents(sweep)(*args, None, *tangents)
        remaining = iter(passed)
        tangents = [None if x is None else next(remaining) for x in tangents]
        (first,), (d_first,) = jvp_of(self._first_round, primals, tangents)
        return [first + rest], [cast(Array, d_first) + d_rest]

    def _first_round(self, *args: Array) -> list[Array]:
        plan, sweep = self.plan, _sweep(self.plan)
        tokens = rounds.next_tokens(self._ranks(args), 0, plan.capacity)
        one_round = rounds.Round(sweep.function, sweep.operands, sweep.results, plan.runs)

        def total(*args: Array) -> list[Array]:
            arrays = one_round.by_run([self._chosen(args), *args])
            (tile,) = one_round.tiles(arrays, lax.iota(jnp.int32, size(plan.columns)), tokens)
            (dims,) = sweep.results
            zeros = full(rounds.held_shape(tile.shape, dims, 1, plan.length), 0, tile.dtype, tile)
            return [rounds.from_runs(rounds.added(tokens, zeros, tile, dims), dims)]

        return (self.transform(total) if self.transform else total)(*args)

    def _chosen(self, args: Sequence[Array]) -> Array:
        return args[self.plan.operands.index(self.plan.chosen)]

    def _ranks(self, args: Sequence[Array]) -> Array:
        return rounds.ranks(self._chosen(args).reshape(-1, self.plan.length), self.plan.runs)

    def _overflow(self, args: Sequence[Array]) -> Array:
        """The pairs that the first round has no room for."""
        chosen = self._chosen(args)
        if not self.plan.capacity:
            return chosen
        is_late = rounds.from_runs(self._ranks(args), (0, 1)) > self.plan.capacity
        return chosen & is_late.reshape(chosen.shape)


class _PassingTangents(Fused):
    """From a sweep's operands and their tangents, to its result's tangent and those same ones.

    The first round reads its tangents from here. So in the backward pass, the loop is handed that
    round's gradients and adds to them in place. It would otherwise fill arrays of its own, as large
    as all the weights, even if nothing had overflowed.
    """

    sweep: RoutedSweep

    def formula(self, *args: Array) -> list[Array]:
        primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
        return [
            *self.sweep.tangents(primals, tangents, [0]),
            *(x for x in tangents if x is not None),
        ]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
        varied = [i for i, x in enumerate(tangents) if x is not None]
        is_linear = all(isinstance(tangents[i], jax.ShapeDtypeStruct) for i in varied)
        if cotangents[0] is None or not is_linear:
            return Fused.transpose(self, cotangents, args)
        linear = self.sweep.differentiated(varied, [0])
        sweep, arrays = linear.transposed(
            cotangents[:1], [*primals, *(tangents[i] for i in varied)]
        )
        grads = dict(zip(varied, _AddingTo(sweep)(*arrays, *cotangents[1:]), strict=True))
        return [*[None] * len(primals), *map(grads.get, range(len(tangents)))]


class _AddingTo(Fused):
    """From a sweep's operands, and an array or None for each result, to their sums."""

    sweep: RoutedSweep

    def formula(self, *args: Array) -> list[Array]:
        count = len(self.sweep.operands)
        pairs = zip(self.sweep(*args[:count]), args[count:], strict=True)
        return [x if start is None else x + start for x, start in pairs]

    def lower(self, platform: str, *args: Array) -> list[Array]:
        count = len(self.sweep.operands)
        return self.sweep.added_to(args[count:], platform, args[:count])


def by_token(plan: RoutedPlan, flags: Array) -> Array:
    """A vector along the tokens, as it broadcasts against their sums."""
    axes = _result_axes(plan)
    return lax.expand_dims(flags, [dim for dim, axis in enumerate(axes) if axis is not plan.row])


def _result_axes(plan: RoutedPlan) -> Axes:
    return tuple(axis for axis in plan.results[0].axes if axis not in plan.columns)


def _sweep(plan: RoutedPlan) -> RoutedSweep:
    """Its first operand is the mask, which the plan's own follow."""

    def dims(axes: Axes) -> Dims:
        expert = next((dim for dim, axis in enumerate(axes) if axis in plan.columns), None)
        return expert, axes.index(plan.row) if plan.row in axes else None

    operands = tuple(dims(x.axes) for x in (plan.chosen, *plan.operands))
    results = (dims(_result_axes(plan)),)
    return RoutedSweep(
        _Summand(plan), RoundCutter(plan), operands, results, _Chosen(), runs=plan.runs
    )


@dataclasses.dataclass(frozen=True)
class _Summand:
    """One expert's terms of the sum, for some tokens."""

    plan: RoutedPlan

    def __call__(self, blocks: Sequence[Selection], *arrays: Array) -> list[Array]:
        plan, (expert, tokens), (chosen, *tiles) = self.plan, blocks, arrays
        evaluate = Evaluator(tiles, {**dict.fromkeys(plan.columns, expert), plan.row: tokens})
        (summand,), axes = plan.results, _result_axes(plan)
        # Each matmul runs as early as it can. Autocast then has only their results to keep.
        for x in graphs.in_order([summand]):
            if isinstance(x, Matmul):
                evaluate(x)
        # The experts' axis has a length of 1, so it can be merged with any other.
        first, *others = separate(axes)
        terms = evaluate.arranged(summand, ((*plan.columns, *first), *others))
        is_counted = chosen.ravel() & jnp.asarray(tokens.is_real(plan.length))
        return [jnp.where(by_token(plan, is_counted), terms, jnp.zeros((), terms.dtype))]


@dataclasses.dataclass(frozen=True)
class _Chosen:
    """The live cells of a routed sweep are single pairs."""

    reads: int = 1

    def __call__(self, cuts: Sequence[Cut], /, *operands: Array) -> Array:
        return operands[0].reshape([cut.length for cut in cuts])


@dataclasses.dataclass(frozen=True)
class RoundCutter:
    """Chooses how many experts a group has, and how many tokens each takes in a round."""

    plan: RoutedPlan

    def __call__(self, platform: str | None) -> list[Cut]:
        plan, count = self.plan, size(self.plan.columns)
        is_accelerator = platform not in (None, "cpu")
        tokens = _TOKENS_ON_ACCELERATOR if is_accelerator else _TOKENS_ON_CPU
        # What overflows is seldom much more than the first round held.
        tokens = min(tokens, plan.capacity or tokens, plan.length // plan.runs)
        group = 1
        if plan.may_be_split:  # To pick out some experts, a device would gather them all.
            group = count
        elif is_accelerator and plan.capacity:
            weights = (x for x in plan.operands if plan.row not in x.axes)
            each = sum(estimated_size(x.axes) for x in weights) // count
            most = max(_WEIGHTS_IN_A_GROUP // max(each, 1), 1)
            group = max(n for n in range(1, min(most, count) + 1) if count % n == 0)
        return [Cut(count, group), Cut(plan.length, tokens)]
