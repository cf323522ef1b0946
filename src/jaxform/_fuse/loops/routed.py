"""`RoutedSweep`: a loop over the chosen pairs of a token and an expert, in rounds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import stage
from jaxform._analysis import trips
from jaxform._common.meshes import vary
from jaxform.axes import Block, Indices, Selection

from ..terms.cuts import Cut
from . import rounds
from .blocks import Dims
from .sweeps import CellLiveness, Some, Sweep
from .tile_functions import at_least_float32

_Step = Callable[[Array, list[Array]], list[Array]]
# From a bound on the number of steps, that number, a step and a state, to the last state.
_Repeat = Callable[[int, Array, _Step, list[Array]], list[Array]]


class RoutedSweep(Sweep):
    """A sweep along experts and tokens, in which a cell is an expert with some of its own tokens.

    Its loops take as many steps as the data needs. The outer one goes through the groups of experts
    that have any tokens, the fullest first, and the inner one through a group's rounds.
    """

    runs: int = 1

    def formula(self, *args: Array) -> list[Array]:
        # JAX may have to differentiate this, which needs loops of a known length.
        return self._loop(self.cutter(None), args, [None] * len(self.results), _repeat_within)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        return self.added_to([None] * len(self.results), platform, args)

    def added_to(self, starts: Some, platform: str, args: Sequence[Array]) -> list[Array]:
        """As `lower`, with each result added in place to an array, unless that is None."""
        return self._loop(self.cutter(platform), args, starts, _repeat)

    def _loop(
        self, cuts: Sequence[Cut], args: Sequence[Array], starts: Some, repeat: _Repeat
    ) -> list[Array]:
        live: CellLiveness = self.live  # type: ignore[assignment]
        (count, group), (length, tokens_in_a_round) = cuts
        ranks = rounds.ranks(live(cuts, *args[: live.reads]), self.runs)
        loads = ranks[..., -1].max(0)
        order = (
            jnp.argsort(-loads).astype(jnp.int32)
            if group < count
            else jnp.arange(count, dtype=jnp.int32)
        )
        one_round = rounds.Round(self.function, self.operands, self.results, self.runs)
        arrays = one_round.by_run(args)
        expert_dims = [*map(rounds.expert_dim, self.operands)]

        def of_group(x: Array, dim: int | None, experts: Array) -> Array:
            return x if dim is None or group == count else _selection(experts).take(x, dim)

        def tiles_of(
            experts: Array, number: Array, ranks: Array, *own: Array
        ) -> tuple[list[Array], Indices]:
            tokens = rounds.next_tokens(ranks, number * tokens_in_a_round, tokens_in_a_round)
            return one_round.tiles(own, experts, tokens), tokens

        def operands_of(experts: Array) -> list[Array]:
            pairs = zip((ranks, *arrays), (1, *expert_dims), strict=True)
            return [of_group(x, dim, experts) for x, dim in pairs]

        # A tangent or a transpose leaves some of the original function's work unused.
        zero = vary(jnp.int32(0), *args)
        first = vary(order[:group], *args)
        staged = stage(tiles_of, first, zero, *operands_of(first))
        program = staged.pruned()
        tile_types, _ = staged.unflatten([v.aval for v in program.outputs])
        dtypes = self.dtypes or [type_.dtype for type_ in tile_types]

        def first_total(
            start: Array | None, tile: jax.core.ShapedArray, dims: Dims, dtype: np.dtype
        ) -> Array:
            # An expert's own result is written once, so only a group's need be held in float32.
            dtype = at_least_float32(dtype) if dims[0] is None else dtype
            if start is None:
                return vary(
                    jnp.zeros(rounds.held_shape(tile.shape, dims, count, length), dtype), *args
                )
            return vary(rounds.by_run(start, dims, self.runs).astype(dtype), *args)

        def add_group(index: Array, totals: list[Array]) -> list[Array]:
            experts = vary(lax.dynamic_slice_in_dim(order, index * group, group), *args)
            own, result_dims = operands_of(experts), [*map(rounds.expert_dim, self.results)]

            def add_round(number: Array, sums: list[Array]) -> list[Array]:
                tiles, tokens = staged.unflatten(program(experts, vary(number, *args), *own))
                return [*map(functools.partial(rounds.added, tokens), sums, tiles, self.results)]

            sums = [of_group(x, dim, experts) for x, dim in zip(totals, result_dims, strict=True)]
            sums = [x.astype(at_least_float32(x.dtype)) for x in sums]
            most = -(-length // self.runs // tokens_in_a_round)
            sums = repeat(most, -(-loads[experts].max() // tokens_in_a_round), add_round, sums)
            return [*map(functools.partial(_with_group, experts), totals, sums, result_dims)]

        totals = [*map(first_total, starts, tile_types, self.results, dtypes)]
        group_count = -(-(loads > 0).sum(dtype=jnp.int32) // group)
        totals = repeat(count // group, group_count, add_group, totals)
        triples = zip(totals, self.results, dtypes, strict=True)
        return [rounds.from_runs(x, dims).astype(dtype) for x, dims, dtype in triples]


def _repeat(most: int, count: Array, step: _Step, state: list[Array]) -> list[Array]:
    return lax.fori_loop(vary(np.int32(0), count), count, step, state)


def _repeat_within(most: int, count: Array, step: _Step, state: list[Array]) -> list[Array]:
    """`count` steps, in a loop of `most`."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def perhaps(index: Array, state: list[Array]) -> list[Array]:
        return lax.cond(index < count, step, lambda _, state: state, index, state)

    with jax.named_scope(trips.MOSTLY_SKIPPED):
        return lax.fori_loop(np.int32(0), np.int32(most), perhaps, state)


def _selection(experts: Array) -> Selection:
    return Block(experts[0], 1) if len(experts) == 1 else Indices(experts)


def _with_group(experts: Array, total: Array, sum_: Array, dim: int | None) -> Array:
    sum_ = sum_.astype(total.dtype)
    if dim is None or sum_.shape == total.shape:
        return sum_
    if len(experts) == 1:
        return lax.dynamic_update_slice_in_dim(total, sum_, experts[0], dim)
    return Indices(experts).put(total, sum_, dim)
