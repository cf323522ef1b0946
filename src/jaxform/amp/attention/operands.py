"""A kernel's operands, from a region's. Shapes are as in `dense`, after any axes of `vmap`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxform._common.mapping import mapped
from jaxform._common.meshes import device_count
from jaxform._fuse.loops.blocks import Blocks, Dims, dims, shifted, take
from jaxform._fuse.terms.evaluation import Evaluator
from jaxform._fuse.terms.model import Term
from jaxform._fuse.terms.named_axes import Axes, Axis, Layout, arrange
from jaxform._fuse.terms.plans import Plan
from jaxform.axes.selections import Block

from . import dense
from .call import Call

# What an estimate of memory takes a symbolic length to be.
_ASSUMED_LENGTH = 8


class Attended(NamedTuple):
    """What every way of calling a kernel gives. Rows are `[*batch, K, G, T]`.

    Attributes:
        out: It is zero in a row that sees no key.
        top: Each row's largest bias, which is minus infinity if it sees no key.
        lse: The log-sum-exp of the scores less `top`. It is finite.
    """

    out: Array
    top: Array
    lse: Array

    @property
    def is_empty(self) -> Array:
        """It broadcasts to `out`."""
        return dense.by_query(self.top[..., None] == -jnp.inf)


def padded_length(length: int) -> int:
    """JAX refuses an odd length, and at 64 modulo 128 cuDNN's gradient can be NaN."""
    even = length + length % 2
    return even + 64 if even % 128 == 64 else even


@dataclasses.dataclass(frozen=True)
class Operands:
    """Reads the operands of a plan, of which the first three are `q`, `k` and `v`.

    Attributes:
        depth: How many leading dimensions `vmap` has added to every array.
    """

    plan: Plan
    call: Call
    depth: int = 0

    @property
    def grid(self) -> tuple[Axis, Axis]:
        """The axes of the queries and of the keys."""
        return self.call.roles.queries[0], self.call.roles.keys[0]

    @property
    def lengths(self) -> dict[Axis, int]:
        """Those of the queries and the keys, when they have been padded for a kernel."""
        row, column = self.grid
        rows, columns = padded_length(row.size), padded_length(column.size)
        may_be_causal = self.call.masks.causal or any(x.causal for x in self.call.masks.candidates)
        return {row: rows, column: max(rows, columns) if may_be_causal else columns}

    @property
    def whole(self) -> list[Block]:
        """One block of all the queries, and one of all the keys."""
        return [Block(0, length) for length in self.lengths.values()]

    @property
    def dims(self) -> list[Dims]:
        """Where the queries and the keys are in each operand."""
        return [shifted(dims(x.axes, self.grid), self.depth) for x in self.plan.operands]

    def padded(self, args: Sequence[Array]) -> list[Array]:
        """The first three arrive so. The others repeat their last element, which is real data."""

        def pad(x: Array, places: Dims) -> Array:
            lengths = dict(zip(places, self.lengths.values(), strict=True))
            widths = [(0, lengths.get(d, n) - n) for d, n in enumerate(x.shape)]
            return jnp.pad(x, widths, "edge") if any(map(any, widths)) else x

        return [*map(pad, args, self.dims)]

    def tiles(self, args: Sequence[Array], blocks: Blocks) -> list[Array]:
        return [take(x, places, blocks) for x, places in zip(args, self.dims, strict=True)]

    def qkv(self, tiles: Sequence[Array], blocks: Blocks) -> list[Array]:
        """The queries, keys and values of a pair of blocks, in the kernel's layouts."""
        call, roles = self.call, self.call.roles
        layouts = (
            roles.of_queries(call.features),
            roles.of_keys(call.features),
            roles.of_keys(call.channels),
        )
        sizes = {axis: block.size for axis, block in zip(self.grid, blocks, strict=True)}

        def arranged(array: Array, x: Term, layout: Layout) -> Array:
            lengths = {axis: sizes.get(axis, axis.size) for axes in layout for axis in axes}
            return mapped(lambda array: arrange(array, x.axes, layout, lengths), self.depth)(array)

        q, k, v = map(arranged, tiles, (call.q, call.k, call.v), layouts)
        if call.factor is not None:
            factor = self._evaluated(call.factor, roles.of_queries(()), tiles, blocks)
            q = (q * factor).astype(q.dtype)
        return [q, k, v]

    def offsets(self, tiles: Sequence[Array], blocks: Blocks) -> tuple[Array | None, Array]:
        """The mask, and what to add to each score in float32, the band and the padding included."""
        masks, layout = self.call.masks, self.call.roles.of_scores()
        mask = None if masks.mask is None else self._evaluated(masks.mask, layout, tiles, blocks)
        bias = None if masks.bias is None else self._evaluated(masks.bias, layout, tiles, blocks)

        row, column = self.grid
        row_block, column_block = blocks
        leading = (1,) * (self.depth + len(layout) - 2)
        shape = *leading, row_block.size, column_block.size
        rows_in_block, columns_in_block = dense.positions(shape)
        rows = rows_in_block + row_block.start
        columns = columns_in_block + column_block.start

        is_seen = dense.band(rows, columns, masks.causal, masks.window)
        if self.lengths[column] > column.size:
            is_seen &= columns < column.size
        if column_block.overlap is not None:  # The block before it has counted these keys.
            is_seen &= columns_in_block >= column_block.overlap
        if self.lengths[row] > row.size:
            is_seen &= rows < row.size
        if bias is None:  # A bias has the mask's fill in it already.
            bias = jnp.zeros((), jnp.float32)
            if mask is not None:
                is_seen &= mask
        offsets = jnp.where(is_seen, bias, -jnp.inf)
        return mask, jnp.broadcast_to(offsets, jnp.broadcast_shapes(offsets.shape, shape))

    def needed_rows(self, args: Sequence[Array]) -> Array | None:
        """`[*batch, T]`: whether any head of each query is needed. None if all are."""
        needed, row = self.call.masks.needed, self.grid[0]
        if needed is None:
            return None
        per_head = self._evaluated(needed, self.call.roles.of_scores(), args, self.whole)
        is_real = jnp.arange(self.lengths[row]) < row.size
        per_query = per_head.any((-4, -3, -1))
        return per_query & jnp.expand_dims(is_real, range(per_query.ndim - 1))

    def copies(self, args: Sequence[Array], *, of_scores: bool = False) -> int:
        """About how many offsets, or scores, a device has for each pair of a query and a key."""
        roles = self.call.roles
        arrays = [self.call.q] if of_scores else self.call.masks.arrays

        def count(axes: Axes) -> int:
            if not any(x.has(axes) for x in arrays):
                return 1
            return math.prod(a.size if isinstance(a.size, int) else _ASSUMED_LENGTH for a in axes)

        examples = math.prod(args[0].shape[: self.depth]) * count(roles.batch)
        return max(examples // device_count(args), 1) * count(roles.heads + roles.groups)

    def _evaluated(self, x: Term, layout: Layout, tiles: Sequence[Array], blocks: Blocks) -> Array:
        """An array that broadcasts to the layout."""
        kept = tuple(axes if x.has(axes) else () for axes in layout)

        def evaluate(*arrays: Array) -> Array:
            array = Evaluator(arrays, dict(zip(self.grid, blocks, strict=True))).arranged(x, kept)
            return array if x.dtype == jnp.bool else array.astype(jnp.float32)

        return mapped(evaluate, self.depth)(*tiles)
