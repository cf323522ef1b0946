"""`Sweep`: a sum over the cells of a grid, of a function of each cell's part of some arrays.

Its tangent, its transpose and its `vmap` are sweeps too, so it has derivatives of every order, in
both modes, and none of them keeps more than the operands.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Fused, stage
from jaxform._common.functions import of_some
from jaxform._common.meshes import full, vary
from jaxform.axes.selections import Block

from ..terms.cuts import Cut
from .blocks import Dims, put, resized, take

Some = Sequence[Array | None]
Blocks = Sequence[Block]


class Kernel(Protocol):
    """From a block of each axis and the operands' tiles to the results'. It must be hashable.

    It gives zeros for what a block shares with the previous one. It takes float32 in place of half,
    so that gradients can add up in float32.
    """

    def __call__(self, blocks: Blocks, /, *tiles: Array) -> Sequence[Array]: ...


class Grid(Protocol):
    """How the axes are cut on a platform, which is None in an exported program."""

    def __call__(self, platform: str | None, /) -> Sequence[Cut]: ...


class Liveness(Protocol):
    """A Boolean for each cell, from the first operands. A false one would add only zeros."""

    @property
    def reads(self) -> int:
        """How many operands it reads. A derivative of the sweep keeps those first."""

    def __call__(self, cuts: Sequence[Cut], /, *operands: Array) -> Array: ...


class Sweep(Fused):
    """Each result is the sum of the kernel's tiles, each put in its cell's place.

    Attributes:
        operands: For each operand, the dimension that runs along each axis of the grid.
        results: The same for each result. It is summed over an axis that it lacks.
    """

    kernel: Kernel
    grid: Grid
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    live: Liveness | None = None

    def formula(self, *args: Array) -> list[Array]:
        return self._run(self.grid(None), args, None)

    def lower(self, platform: str, *args: Array) -> list[Array]:
        # On a mesh, the devices would exchange the first cell's sums as well as the loop's.
        is_alone = all(jax.typeof(x).sharding.mesh.size <= 1 for x in args)
        return self._run(self.grid(platform), args, self.live, peels=is_alone and platform != "cpu")

    def _run(
        self,
        cuts: Sequence[Cut],
        args: Sequence[Array],
        live: Liveness | None,
        *,
        peels: bool = False,
    ) -> list[Array]:
        """With `peels`, the first cell starts the sums, so no zeros are written for them."""
        counts = [cut.blocks for cut in cuts]

        def blocks_of(cell: Array) -> list[Block]:
            blocks = []
            for cut in cuts[:0:-1]:
                count = vary(jnp.int32(cut.blocks), cell)
                blocks.append(cut.block(lax.rem(cell, count)))
                cell = lax.div(cell, count)
            return [cuts[0].block(cell), *reversed(blocks)]

        def tiles_of(cell: Array, *arrays: Array) -> Sequence[Array]:
            blocks = blocks_of(cell)
            pairs = zip(arrays, self.operands, strict=True)
            return self.kernel(blocks, *(take(x, dims, blocks) for x, dims in pairs))

        first = vary(jnp.int32(0), *args)
        kernel = stage(tiles_of, first, *args).pruned()  # A derivative drops some of its work.
        if math.prod(counts) == 1:
            return [vary(x, *args) for x in kernel(first, *args)]
        types = [v.aval for v in kernel.outputs]
        run = kernel if live else jax.checkpoint(lambda *xs: kernel(*xs), prevent_cse=False)

        def step(cell: Array, totals: list[Array]) -> list[Array]:
            cell = cell.astype(jnp.int32)
            blocks, tiles = blocks_of(cell), run(vary(cell, *args), *args)
            return [_added(*each, blocks) for each in zip(totals, tiles, self.results, strict=True)]

        lengths = [cut.length for cut in cuts]
        totals = [
            full(
                resized(t.shape, dims, lengths),
                0,
                _at_least_float32(t.dtype) if None in dims else t.dtype,
                args[0],
            )
            for t, dims in zip(types, self.results, strict=True)
        ]
        if live is None:
            start = int(peels and len(cuts) == 1)
            totals = step(first, totals) if start else totals
            totals = lax.fori_loop(np.int32(start), np.int32(math.prod(counts)), step, totals)
        else:
            is_live = live(cuts, *args[: live.reads]).ravel()
            (cells,) = jnp.nonzero(is_live, size=is_live.size)
            count, cells = is_live.sum(dtype=jnp.int32), cells.astype(jnp.int32)
            totals = lax.fori_loop(first, count, lambda i, totals: step(cells[i], totals), totals)
        return [x.astype(t.dtype) for x, t in zip(totals, types, strict=True)]

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        floats = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        changes = dict(zip(floats, self.tangents(primals, tangents, floats), strict=True))
        return results, [changes.get(i) for i in range(len(results))]

    def tangents(self, primals: Some, tangents: Some, wanted: Sequence[int]) -> list[Array]:
        """Those of some results, without computing the results."""
        varied = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        sweep = dataclasses.replace(
            self,
            kernel=_Tangent(self.kernel, varied, tuple(wanted)),
            operands=(*self.operands, *(self.operands[i] for i in varied)),
            results=tuple(self.results[i] for i in wanted),
        )
        return sweep(*primals, *(tangents[i] for i in varied)) if wanted else []

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        types = {i: x for i, x in enumerate(args) if isinstance(x, jax.ShapeDtypeStruct)}
        others = [i for i in range(len(args)) if i not in types]
        present = tuple(i for i, ct in enumerate(cotangents) if ct is not None)
        linear = tuple(
            _Linear(i, t.shape, _at_least_float32(t.dtype), self.operands[i])
            for i, t in types.items()
        )
        sweep = dataclasses.replace(
            self,
            kernel=_Transposed(self.kernel, linear, present),
            operands=(*(self.operands[i] for i in others), *(self.results[i] for i in present)),
            results=tuple(self.operands[i] for i in types),
        )
        grads = sweep(*(args[i] for i in others), *(cotangents[i] for i in present))  # type: ignore[arg-type]
        by_index = {i: x.astype(types[i].dtype) for i, x in zip(types, grads, strict=True)}
        return [by_index.get(i) for i in range(len(args))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        mapped = tuple(None if axis is None else 0 for axis in axes)
        sweep = dataclasses.replace(
            self,
            kernel=_Mapped(self.kernel, mapped),
            operands=tuple(
                dims if axis is None else shifted(dims)
                for dims, axis in zip(self.operands, axes, strict=True)
            ),
            results=tuple(map(shifted, self.results)),
            live=self.live and _LiveInAny(self.live, mapped),
        )
        pairs = zip(args, axes, strict=True)
        return sweep(*(x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs))  # type: ignore[arg-type]


def jvp_of(
    fn: Callable[..., Sequence[Array]], primals: Some, tangents: Some
) -> tuple[Sequence[Array], Some]:
    """`jax.jvp`, where a tangent that is zero is None."""
    varied = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    of_some = lambda some: list(fn(*(some.get(i, x) for i, x in enumerate(primals))))
    return jax.jvp(of_some, ({i: primals[i] for i in varied},), (varied,))


def shifted(dims: Dims, by: int = 1) -> Dims:
    return tuple(None if dim is None else dim + by for dim in dims)


def _added(total: Array, tile: Array, dims: Dims, blocks: Blocks) -> Array:
    tile = vary(tile.astype(total.dtype), total)
    if None in dims or any(block.overlap is not None for block in blocks):
        tile = take(total, dims, blocks) + tile
    return put(total, tile, dims, blocks)


def _at_least_float32(dtype: np.dtype) -> np.dtype:
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_half else dtype


def _restricted(
    kernel: Kernel, blocks: Blocks, tiles: Some, varied: Sequence[int], wanted: Sequence[int]
) -> Callable[..., list[Array]]:
    """Some results of a kernel, as a function of some of its tiles."""

    def fn(*some: Array) -> list[Array]:
        results = of_some(functools.partial(kernel, blocks), tiles, varied)(*some)
        return [results[i] for i in wanted]

    return fn


def _widened(x: Array) -> Array:
    return x.astype(_at_least_float32(x.dtype))


@dataclasses.dataclass(frozen=True)
class _Tangent:
    kernel: Kernel
    varied: tuple[int, ...]
    wanted: tuple[int, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        primals, tangents = tiles[: -len(self.varied)], tiles[-len(self.varied) :]
        fn = _restricted(self.kernel, blocks, primals, self.varied, self.wanted)
        point = [_widened(primals[i]) for i in self.varied]
        return jax.jvp(fn, point, [*map(_widened, tangents)])[1]


class _Linear(NamedTuple):
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: Dims


@dataclasses.dataclass(frozen=True)
class _Transposed:
    """It takes the other operands, and then the cotangents of the results that are `present`."""

    kernel: Kernel
    linear: tuple[_Linear, ...]
    present: tuple[int, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        others, cotangents = iter(tiles[: -len(self.present)]), tiles[-len(self.present) :]
        varied, sizes = [x.position for x in self.linear], [block.size for block in blocks]
        count = len(tiles) - len(cotangents) + len(varied)
        operands = [None if i in varied else next(others) for i in range(count)]
        fn = _restricted(self.kernel, blocks, operands, varied, self.present)
        zeros = [full(resized(x.shape, x.dims, sizes), 0, x.dtype, tiles[0]) for x in self.linear]
        in_float32 = lambda *xs: [vary(_widened(y), tiles[0]) for y in fn(*xs)]
        return jax.linear_transpose(in_float32, *zeros)([*map(_widened, cotangents)])


@dataclasses.dataclass(frozen=True)
class WithGradient:
    """A kernel's results, and then the gradient of one that is a scalar.

    Attributes:
        unsummed: The operands that each block has its own part of. Their gradients may be half.
    """

    kernel: Kernel
    varied: tuple[int, ...]
    unsummed: tuple[int, ...]
    scalar: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        def fn(some: dict[int, Array]) -> tuple[Array, Sequence[Array]]:
            results = self.kernel(blocks, *(some.get(i, x) for i, x in enumerate(tiles)))
            return results[self.scalar].reshape(()), results

        point = {i: tiles[i] if i in self.unsummed else _widened(tiles[i]) for i in self.varied}
        grads, results = jax.grad(fn, has_aux=True)(point)
        return [*results, *(grads[i] for i in self.varied)]


@dataclasses.dataclass(frozen=True)
class _Mapped:
    kernel: Kernel
    axes: tuple[int | None, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        return jax.vmap(lambda *xs: self.kernel(blocks, *xs), self.axes)(*tiles)


@dataclasses.dataclass(frozen=True)
class _LiveInAny:
    live: Liveness
    axes: tuple[int | None, ...]

    def __call__(self, cuts: Sequence[Cut], *operands: Array) -> Array:
        axes = self.axes[: self.reads]
        if all(axis is None for axis in axes):
            return self.live(cuts, *operands)
        return jax.vmap(lambda *xs: self.live(cuts, *xs), axes)(*operands).any(0)

    @property
    def reads(self) -> int:
        return self.live.reads
