"""What a sweep computes in each cell, and the tangent, transpose and `vmap` of that.

These are dataclasses and not closures, so that equal sweeps compare equal and are traced once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform._common.functions import of_some
from jaxform._common.meshes import full, vary

from .blocks import Blocks, Dims, resized


class TileFunction(Protocol):
    """From a cell's blocks and the operands' tiles to the results' tiles. It must be hashable.

    It gives zeros where a block overlaps the previous one, so that no position counts twice. It
    accepts float32 for an operand in half precision, so that gradients can add up in float32.
    """

    def __call__(self, blocks: Blocks, /, *tiles: Array) -> Sequence[Array]: ...


@dataclasses.dataclass(frozen=True)
class Tangent:
    """From the operands, and then the tangents of the `varied` ones, to the `wanted` tangents."""

    function: TileFunction
    varied: tuple[int, ...]
    wanted: tuple[int, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        count = len(tiles) - len(self.varied)
        primals, tangents = tiles[:count], tiles[count:]
        fn = _of_some_tiles(self.function, blocks, primals, self.varied, self.wanted)
        point = [_widened(primals[i]) for i in self.varied]
        _, result_tangents = jax.jvp(fn, point, [_widened(x) for x in tangents])
        return result_tangents


class LinearOperand(NamedTuple):
    """An operand in which a function is linear, with the shape of its whole array."""

    position: int
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: Dims


@dataclasses.dataclass(frozen=True)
class Transposed:
    """From the other operands, and then the cotangents, to the cotangents of the `linear` ones.

    Attributes:
        present: The results that have a cotangent.
    """

    function: TileFunction
    linear: tuple[LinearOperand, ...]
    present: tuple[int, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        count = len(tiles) - len(self.present)
        others, cotangents = tiles[:count], tiles[count:]
        positions = [operand.position for operand in self.linear]
        operands: list[Array | None] = list(others)
        for position in positions:
            operands.insert(position, None)
        fn = _of_some_tiles(self.function, blocks, operands, positions, self.present)

        def in_float32(*linear: Array) -> list[Array]:
            return [vary(_widened(result), tiles[0]) for result in fn(*linear)]

        # Only the types of these are read.
        sizes = [block.size for block in blocks]
        zeros = [full(resized(x.shape, x.dims, sizes), 0, x.dtype, tiles[0]) for x in self.linear]
        transpose = jax.linear_transpose(in_float32, *zeros)
        return transpose([_widened(x) for x in cotangents])


@dataclasses.dataclass(frozen=True)
class WithGradient:
    """A function's results, and then the gradient of one of them for each `varied` operand.

    Attributes:
        unsummed: The operands of which each cell has a tile of its own. Nothing is added to their
            gradients, so those may stay in half precision.
        scalar: The index of the result that is differentiated.
    """

    function: TileFunction
    varied: tuple[int, ...]
    unsummed: tuple[int, ...]
    scalar: int

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        def fn(point: dict[int, Array]) -> tuple[Array, Sequence[Array]]:
            operands = [point.get(i, tile) for i, tile in enumerate(tiles)]
            results = self.function(blocks, *operands)
            return results[self.scalar].reshape(()), results

        point = {i: tiles[i] for i in self.varied}
        for i in self.varied:
            if i not in self.unsummed:
                point[i] = _widened(tiles[i])
        grads, results = jax.grad(fn, has_aux=True)(point)
        return [*results, *(grads[i] for i in self.varied)]


@dataclasses.dataclass(frozen=True)
class Vmapped:
    function: TileFunction
    in_axes: tuple[int | None, ...]

    def __call__(self, blocks: Blocks, *tiles: Array) -> Sequence[Array]:
        return jax.vmap(lambda *xs: self.function(blocks, *xs), self.in_axes)(*tiles)


def at_least_float32(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return jnp.dtype(jnp.float32)
    return dtype


def _widened(x: Array) -> Array:
    return x.astype(at_least_float32(x.dtype))


def _of_some_tiles(
    function: TileFunction,
    blocks: Blocks,
    tiles: Sequence[Array | None],
    varied: Sequence[int],
    wanted: Sequence[int],
) -> Callable[..., list[Array]]:
    """The `wanted` results as a function of the `varied` tiles, with the other tiles fixed."""
    all_results = of_some(functools.partial(function, blocks), tiles, varied)

    def fn(*some: Array) -> list[Array]:
        results = all_results(*some)
        return [results[i] for i in wanted]

    return fn
