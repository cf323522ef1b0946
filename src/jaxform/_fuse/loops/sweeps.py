"""`Sweep`: a sum over the cells of a grid, of a function of each cell's tiles.

Its tangent, its transpose and its `vmap` are sweeps too, so it has derivatives of every order, in
both modes, and none of them keeps more than the operands. `tanh(x @ y.T).sum(1)` is this sweep,
over blocks i of the rows of x and blocks j of the rows of y:

    the sweep         out[i] += tanh(x[i] @ y[j].T).sum(1)
    its tangent       d_out[i] += the tangent of that, from x[i], y[j], dx[i] and dy[j]
    the transpose     dx[i], dy[j] += the cotangents of that, from x[i], y[j] and d_out[i]

Each of them makes its own tile of `x @ y.T`, so that array is never whole.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Fused, stage
from jaxform._common.meshes import full, vary
from jaxform.axes.selections import Block

from ..terms.cuts import Cut
from .blocks import Blocks, Dims, put, resized, shifted, take
from .tile_functions import (
    LinearOperand,
    Tangent,
    TileFunction,
    Transposed,
    Vmapped,
    at_least_float32,
)

# Arrays, with None for one that is absent, as a tangent that is zero is.
Some = Sequence[Array | None]


class Cutter(Protocol):
    """Gives the cut of each axis on a platform, which is None in an exported program."""

    def __call__(self, platform: str | None, /) -> Sequence[Cut]: ...


class CellLiveness(Protocol):
    """Gives a Boolean for each cell. A cell that is not *live* adds only zeros, and is skipped."""

    @property
    def reads(self) -> int:
        """How many of the first operands it reads. A derivative of the sweep keeps those first."""

    def __call__(self, cuts: Sequence[Cut], /, *operands: Array) -> Array: ...


class Sweep(Fused):
    """Each result is the sum of the tiles that `function` gives, each put in its cell's place.

    Attributes:
        operands: For each operand, the dimension that runs along each axis that is cut.
        results: The same for each result. It is summed over an axis that it lacks.
        live: Which cells to visit, or None for all.
        dtypes: Those of the results, if they differ from those of their tiles.
    """

    function: TileFunction
    cutter: Cutter
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    live: CellLiveness | None = None
    dtypes: tuple[np.dtype, ...] | None = None

    def formula(self, *args: Array) -> list[Array]:
        # JAX may have to differentiate this, which needs a loop of a known length.
        return self._run(self.cutter(None), args, live=None)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        # On a mesh, the devices would exchange the first cell's sums as well as the loop's.
        is_on_one_device = all(jax.typeof(x).sharding.mesh.size <= 1 for x in args)
        may_peel = is_on_one_device and platform != "cpu"
        return self._run(self.cutter(platform), args, self.live, may_peel=may_peel)

    def _run(
        self,
        cuts: Sequence[Cut],
        args: Sequence[Array],
        live: CellLiveness | None,
        *,
        may_peel: bool = False,
    ) -> list[Array]:
        """With `may_peel`, the first cell may run before the loop, so that no zeros are written."""

        def tiles_of(cell: Array, *arrays: Array) -> Sequence[Array]:
            blocks = blocks_of(cell, cuts)
            pairs = zip(arrays, self.operands, strict=True)
            return self.function(blocks, *(take(x, dims, blocks) for x, dims in pairs))

        first_cell = vary(jnp.int32(0), *args)
        # A tangent or a transpose leaves some of the original function's work unused.
        program = stage(tiles_of, first_cell, *args).pruned()
        tile_types = [v.aval for v in program.outputs]
        dtypes = self.dtypes or [type_.dtype for type_ in tile_types]
        cell_count = math.prod(cut.blocks for cut in cuts)
        if cell_count == 1:
            pairs = zip(program(first_cell, *args), dtypes, strict=True)
            return [vary(x.astype(dtype), *args) for x, dtype in pairs]

        run_cell: Callable[..., Sequence[Array]] = program
        if live is None:
            # If JAX differentiates the loop, it must not keep every cell's intermediates.
            run_cell = jax.checkpoint(lambda *xs: program(*xs), prevent_cse=False)

        def add_cell(cell: Array, sums: list[Array]) -> list[Array]:
            cell = cell.astype(jnp.int32)
            blocks = blocks_of(cell, cuts)
            tiles = run_cell(vary(cell, *args), *args)
            triples = zip(sums, tiles, self.results, strict=True)
            return [_added(sum_, tile, dims, blocks) for sum_, tile, dims in triples]

        sums = [
            _zeros(x, dims, cuts, args[0]) for x, dims in zip(tile_types, self.results, strict=True)
        ]
        if live is not None:
            cells, count = _true_indices(live(cuts, *args[: live.reads]))
            sums = lax.fori_loop(first_cell, count, lambda i, sums: add_cell(cells[i], sums), sums)
        elif may_peel and len(cuts) == 1:
            sums = add_cell(first_cell, sums)
            sums = lax.fori_loop(np.int32(1), np.int32(cell_count), add_cell, sums)
        else:
            sums = lax.fori_loop(np.int32(0), np.int32(cell_count), add_cell, sums)
        return [x.astype(dtype) for x, dtype in zip(sums, dtypes, strict=True)]

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        floats = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        by_index = dict(zip(floats, self.tangents(primals, tangents, floats), strict=True))
        return results, [by_index.get(i) for i in range(len(results))]

    def tangents(self, primals: Some, tangents: Some, wanted: Sequence[int]) -> list[Array]:
        """The tangents of the `wanted` results, without computing the results."""
        if not wanted:
            return []
        varied = [i for i, tangent in enumerate(tangents) if tangent is not None]
        return self.differentiated(varied, wanted)(*primals, *(tangents[i] for i in varied))

    def differentiated(self, varied: Sequence[int], wanted: Sequence[int]) -> Self:
        """The sweep from the operands and the `varied` ones' tangents to the `wanted` tangents."""
        return dataclasses.replace(
            self,
            function=Tangent(self.function, tuple(varied), tuple(wanted)),
            operands=(*self.operands, *(self.operands[i] for i in varied)),
            results=tuple(self.results[i] for i in wanted),
            dtypes=self.dtypes and tuple(self.dtypes[i] for i in wanted),
        )

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        sweep, arrays = self.transposed(cotangents, args)
        grads = iter(sweep(*arrays))
        return [next(grads) if isinstance(x, jax.ShapeDtypeStruct) else None for x in args]

    def transposed(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> tuple[Self, Some]:
        """The sweep that gives the cotangents of the linear operands, and its own operands."""
        # Of an operand in which the sweep is linear, only the type is given.
        types = {i: x for i, x in enumerate(args) if isinstance(x, jax.ShapeDtypeStruct)}
        others = [i for i in range(len(args)) if i not in types]
        present = tuple(i for i, cotangent in enumerate(cotangents) if cotangent is not None)
        linear = tuple(
            LinearOperand(i, type_.shape, at_least_float32(type_.dtype), self.operands[i])
            for i, type_ in types.items()
        )
        sweep = dataclasses.replace(
            self,
            function=Transposed(self.function, linear, present),
            operands=(*(self.operands[i] for i in others), *(self.results[i] for i in present)),
            results=tuple(self.operands[i] for i in types),
            dtypes=tuple(type_.dtype for type_ in types.values()),
        )
        return sweep, cast(Some, [*(args[i] for i in others), *(cotangents[i] for i in present)])

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        arrays, operands = list(args), list(self.operands)
        in_axes: list[int | None] = [None] * len(args)
        for i, (x, axis) in enumerate(zip(args, axes, strict=True)):
            if x is not None and axis is not None:
                arrays[i] = jnp.moveaxis(x, axis, 0)
                operands[i] = shifted(operands[i])
                in_axes[i] = 0
        sweep = dataclasses.replace(
            self,
            function=Vmapped(self.function, tuple(in_axes)),
            operands=tuple(operands),
            results=tuple(map(shifted, self.results)),
            live=self.live and _LiveInAny(self.live, tuple(in_axes)),
        )
        return sweep(*arrays)


def jvp_of(
    fn: Callable[..., Sequence[Array]], primals: Some, tangents: Some
) -> tuple[Sequence[Array], Some]:
    """`jax.jvp`, where a tangent that is zero is None."""

    def of_varied(point: dict[int, Array]) -> list[Array]:
        return list(fn(*(point.get(i, x) for i, x in enumerate(primals))))

    varied = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    point = {i: primals[i] for i in varied}
    return jax.jvp(of_varied, (point,), (varied,))


def blocks_of(cell: Array, cuts: Sequence[Cut]) -> list[Block]:
    """The block of each axis in a cell. Cells are numbered with the last axis fastest."""
    later_blocks = []
    for cut in reversed(cuts[1:]):
        count = vary(jnp.int32(cut.blocks), cell)
        later_blocks.append(cut.block(lax.rem(cell, count)))
        cell = lax.div(cell, count)
    return [cuts[0].block(cell), *reversed(later_blocks)]


def _true_indices(mask: Array) -> tuple[Array, Array]:
    """The flat indices at which a mask is true, padded to its size, and how many they are."""
    mask = mask.ravel()
    (indices,) = jnp.nonzero(mask, size=mask.size)
    count = mask.sum(dtype=jnp.int32)
    return indices.astype(jnp.int32), count


def _is_summed(dims: Dims) -> bool:
    """Whether a result lacks an axis that is cut, so that several cells add to each element."""
    return None in dims


def _zeros(tile: jax.core.ShapedArray, dims: Dims, cuts: Sequence[Cut], like: Array) -> Array:
    """A whole result, before any cell has added its tile."""
    shape = resized(tile.shape, dims, [cut.length for cut in cuts])
    dtype = at_least_float32(tile.dtype) if _is_summed(dims) else tile.dtype
    return full(shape, 0, dtype, like)


def _added(sum_: Array, tile: Array, dims: Dims, blocks: Blocks) -> Array:
    tile = vary(tile.astype(sum_.dtype), sum_)
    may_overlap = any(block.overlap is not None for block in blocks)
    if _is_summed(dims) or may_overlap:  # Otherwise its place holds zeros, and need not be read.
        tile = take(sum_, dims, blocks) + tile
    return put(sum_, tile, dims, blocks)


@dataclasses.dataclass(frozen=True)
class _LiveInAny:
    """Under `vmap` the examples share one loop, which visits a cell if any of them needs it."""

    live: CellLiveness
    in_axes: tuple[int | None, ...]

    @property
    def reads(self) -> int:
        return self.live.reads

    def __call__(self, cuts: Sequence[Cut], *operands: Array) -> Array:
        in_axes = self.in_axes[: self.reads]
        if all(axis is None for axis in in_axes):
            return self.live(cuts, *operands)
        in_each = jax.vmap(lambda *xs: self.live(cuts, *xs), in_axes)(*operands)
        return in_each.any(0)
