"""Running a function of an expert and some tokens on the pairs that were chosen.

A *round* gives each expert of a *group* the next few of its tokens, and runs them all in batched
matmuls. With 3 experts, 6 tokens and rounds of 2:

    chosen by expert 0:  0 1 3 4 5      round 0:  [0, 1]   [2, -]   [-, -]
                     1:  2              round 1:  [3, 4]
                     2:  none           round 2:  [5, -]

Round 0 is the *first round*, which has every expert and a fixed size. `RoutedSweep` loops over the
others. If the tokens are split among devices, each *run* of them fills rounds of its own.

An array along the tokens is held *by run*, with the dimensions (runs, experts, tokens, *others),
less the experts if it has none. Its tiles always have those three. Any other array keeps its shape.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.trees import PyTree
from jaxform.axes import Block, Indices

from .blocks import Blocks, Dims, resized
from .tile_functions import TileFunction


@dataclasses.dataclass(frozen=True)
class Round:
    """Runs a sweep's function on one round."""

    function: TileFunction
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    runs: int

    def by_run(self, args: Sequence[Array]) -> list[Array]:
        return [by_run(x, dims, self.runs) for x, dims in zip(args, self.operands, strict=True)]

    def tiles(self, arrays: Sequence[Array], experts: Array, tokens: Indices) -> list[Array]:
        """The results' tiles, from the arrays of one group. `tokens` is by run."""
        pairs = zip(arrays, self.operands, strict=True)
        run_length = next(x.shape[1 + (e is not None)] for x, (e, t) in pairs if t is not None)

        def of_expert(start: Array, expert: Array, own: Indices, *xs: Array) -> list[Array]:
            tiles = [_tile(x, dims, own) for x, dims in zip(xs, self.operands, strict=True)]
            blocks = Block(expert, 1), Indices(start + own.indices, own.real)
            return [*map(_from_tile, self.function(cast(Blocks, blocks), *tiles), self.results)]

        def of_run(start: Array, own: Indices, *xs: Array) -> list[Array]:
            in_axes = [e if t is None or e is None else 0 for e, t in self.operands]
            out_axes = [e if t is None and e is not None else 0 for e, t in self.results]
            each = _mapped(functools.partial(of_expert, start), [0, 0, *in_axes], out_axes)
            return each(experts, own, *xs)

        starts = lax.iota(jnp.int32, self.runs) * run_length
        in_axes = [None if t is None else 0 for _, t in self.operands]
        tiles = _mapped(of_run, [0, 0, *in_axes], [0] * len(self.results))(starts, tokens, *arrays)
        summed = [
            () if t is not None else (0,) if e is not None else (0, 1) for e, t in self.results
        ]
        return [x.sum(dims, x.dtype) if dims else x for x, dims in zip(tiles, summed, strict=True)]


def _mapped(
    fn: Callable[..., list[Array]], in_axes: Sequence[int | None], out_axes: Sequence[int]
) -> Callable[..., list[Array]]:
    """`vmap` over the first argument. With one element, matmuls stay those of plain matrices."""

    def run(*args: PyTree) -> list[Array]:
        if len(args[0]) > 1:
            return jax.vmap(fn, tuple(in_axes), list(out_axes))(*args)
        pairs = zip(args, in_axes, strict=True)
        only = (
            x if dim is None else jax.tree.map(functools.partial(jnp.squeeze, axis=dim), x)
            for x, dim in pairs
        )
        return [*map(jnp.expand_dims, fn(*only), out_axes)]

    return run


def _tile(x: Array, dims: Dims, tokens: Indices) -> Array:
    """From one expert's array in one run, to the tile with the function's own dimensions."""
    expert, token = dims
    if token is None:
        return x if expert is None else jnp.expand_dims(x, expert)
    rows = x.at[tokens.indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return (
        jnp.moveaxis(rows, 0, token)
        if expert is None
        else jnp.moveaxis(rows[None], (0, 1), (expert, token))
    )


def _from_tile(tile: Array, dims: Dims) -> Array:
    expert, token = dims
    if token is None:
        return tile if expert is None else tile.squeeze(expert)
    return (
        jnp.moveaxis(tile, token, 0)
        if expert is None
        else jnp.moveaxis(tile, (expert, token), (0, 1))[0]
    )


def by_run(x: Array, dims: Dims, runs: int) -> Array:
    if dims[1] is None:
        return x
    present = [dim for dim in dims if dim is not None]
    x, token = jnp.moveaxis(x, present, range(len(present))), len(present) - 1
    return jnp.moveaxis(x.reshape(*x.shape[:token], runs, -1, *x.shape[token + 1 :]), token, 0)


def from_runs(x: Array, dims: Dims) -> Array:
    if dims[1] is None:
        return x
    present = [dim for dim in dims if dim is not None]
    token = len(present) - 1
    x = lax.collapse(jnp.moveaxis(x, 0, token), token, token + 2)
    return jnp.moveaxis(x, range(len(present)), present)


def expert_dim(dims: Dims) -> int | None:
    """Where the experts are in an array as it is held."""
    expert, token = dims
    return expert if expert is None or token is None else 1


def held_shape(tile: Sequence[int], dims: Dims, experts: int, length: int) -> tuple[int, ...]:
    """The shape in which a result is held, for so many experts."""
    if dims[1] is None:
        return resized(tile, dims[:1], [experts])
    of_experts = () if dims[0] is None else (experts,)
    return tile[0], *of_experts, length // tile[0], *tile[3:]


def added(tokens: Indices, sum_: Array, tile: Array, dims: Dims) -> Array:
    tile = tile.astype(sum_.dtype)
    if dims[1] is None:
        return sum_ + tile

    def add(x: Array, indices: Array, rows: Array) -> Array:
        return x.at[indices].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    in_a_run = add if dims[0] is None else jax.vmap(add)
    return jax.vmap(in_a_run)(sum_, tokens.indices, tile)


def ranks(chosen: Array, runs: int) -> Array:
    """By run: how many tokens each expert has chosen, up to and including each."""
    return jnp.cumsum(by_run(chosen, (0, 1), runs), -1, dtype=jnp.int32)


def next_tokens(ranks: Array, taken: Array | int, count: int) -> Indices:
    """By run: each expert's next tokens, after those that it has taken."""
    tokens = jax.vmap(jax.vmap(lambda own: Indices.ranked(own, count, taken)))(ranks)
    # On a GPU, the rows that only fill a round would queue to add their zeros to one token.
    others = lax.broadcasted_iota(jnp.int32, tokens.indices.shape, 2)
    return Indices(jnp.where(jnp.asarray(tokens.real), tokens.indices, others), tokens.real)
