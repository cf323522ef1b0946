"""Running attention in a `shard_map`, with each device on its own examples, heads or queries.

A device that has only some of the queries gathers the keys and values. Under a window it fetches
just those of its neighbours. Under any other mask, devices first swap half of their queries, so
that each has as many early ones as late ones. For four devices and eight halves:

    before    0 1 | 2 3 | 4 5 | 6 7
    after     0 7 | 2 5 | 4 3 | 6 1
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxform._common import meshes
from jaxform._common.meshes import MeshAxes

from ..terms import affine, bounds, build, graphs, softmax
from ..terms.affine import Diagonals
from ..terms.model import Matmul, Term
from ..terms.named_axes import Axes, Axis, Layout, arrange, leaves, separate
from ..terms.plans import MeshShare, Plan, Runner
from . import local, runs
from .shares import parts_of

# A key under a fill this low has no weight beside one that has none.
_HIDDEN = -1e8


class Spread:
    """A plan that has `shares`.

    Attributes:
        local: What each device runs.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        axes = dict.fromkeys(share.axis for share in plan.shares)
        self._lengths = {axis: -(-axis.size // parts_of(axis, plan.shares)) for axis in axes}
        self._of_heads = [share for share in plan.shares if share.axis is not plan.row]
        names = tuple(share.name for share in plan.shares if share.axis is plan.row)
        self._ring = _Ring(names, parts_of(plan.row, plan.shares))

        parts = softmax.split(plan) if self._ring.names else None
        self._column = parts.softmax.column if parts else None
        if self._column is not None and self._column.size % self._ring.count:
            self._column = None  # The compiler then gathers the keys.
        self._neighbours = parts and _neighbours(parts.softmax, self._ring.count)
        has_mask = parts is not None and bool(bounds.hiders(parts.softmax))
        self._swaps = has_mask and not self._neighbours

        lengths = dict(self._lengths)
        if self._column is not None and self._neighbours:
            lengths[self._column] = len(self._neighbours) * lengths[plan.row]
        self.local, self._positioned = local.shortened(plan, lengths)

    def run(self, runner: Runner, args: Sequence[Array]) -> list[Array]:
        """`runner` runs the local plan."""
        plan, row = self._plan, self._plan.row
        mesh = meshes.mesh_of([*map(jax.typeof, args)])
        arrays = [*args, *(lax.iota(jnp.int32, axis.size) for axis in self._positioned)]
        axes = [*(x.axes for x in plan.operands), *((axis,) for axis in self._positioned)]
        length = self._lengths.get(row, row.size) * self._ring.count

        def on_a_device(*shards: Array) -> list[Array]:
            # Each shard leads with a dimension of 1 for each mesh axis of its heads.
            own = (x.reshape(x.shape[x.ndim - len(y) :]) for x, y in zip(shards, axes, strict=True))
            operands = map(self._as_needed, own, axes)
            results = runner(*map(_reshaped, operands, self.local.operands))
            return [*map(self._as_shard, results, (x.axes for x in plan.results))]

        on_each = jax.shard_map(
            on_a_device,
            mesh=mesh,
            in_specs=tuple(map(self._spec, axes)),
            out_specs=[self._spec(x.axes) for x in plan.results],
            axis_names=set(mesh.auto_axes),
        )
        padded = (runs.padded(x, y, row, length) for x, y in zip(arrays, axes, strict=True))
        pairs = zip(on_each(*map(self._by_device, padded, axes)), plan.results, strict=True)
        return [runs.unpadded(self._from_devices(x, y.axes), y.axes, row) for x, y in pairs]

    def _shares_of(self, axes: Axes) -> list[MeshShare]:
        """Those of each mesh axis that splits an array's heads or examples."""
        names = {share.name for share in self._of_heads if share.axis in axes}
        return [share for share in self._of_heads if share.name in names]

    def _layouts(self, axes: Axes, length: int) -> tuple[Layout, Layout, dict[Axis, int]]:
        """An array's own layout, that with a first dimension for each mesh axis, and sizes."""
        shares = self._shares_of(axes)
        parts = {share: Axis(share.parts) for share in shares}
        own = tuple((*(x for share, x in parts.items() if share.axis is a), a) for a in axes)
        names = dict.fromkeys(share.name for share in shares)
        first = (tuple(x for share, x in parts.items() if share.name == name) for name in names)
        lengths = {x: self._lengths.get(x, x.size) for x in (*parts.values(), *axes)}
        return own, (*first, *separate(axes)), lengths | {self._plan.row: length}

    def _by_device(self, x: Array, axes: Axes) -> Array:
        """Keys that several heads share are repeated for each device that has one of those."""
        length = x.shape[axes.index(self._plan.row)] if self._plan.row in axes else 0
        own, spread, lengths = self._layouts(axes, length)
        return self._before_exchange(_rearranged(x, own, spread, lengths), axes)

    def _from_devices(self, x: Array, axes: Axes) -> Array:
        own, spread, lengths = self._layouts(axes, x.shape[axes.index(self._plan.row) - len(axes)])
        return _rearranged(self._before_exchange(x, axes), spread, own, lengths)

    def _before_exchange(self, x: Array, axes: Axes) -> Array:
        """XLA would gather an array to merge its heads, unless the sequence is still split then."""
        names = [share.name for share in self._shares_of(axes)]
        merging = tuple(name for name in dict.fromkeys(names) if names.count(name) > 1)
        along = [axis for axis in (self._plan.row, *self._plan.columns) if axis in axes]
        if not merging or not along:
            return x
        spec = [None if entry in merging else entry for entry in self._spec(axes)]
        dim = axes.index(along[0]) - len(axes)
        spec[dim] = *merging, *meshes.axes_of(spec[dim])
        mesh = meshes.mesh_of([jax.typeof(x)])
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))

    def _spec(self, axes: Axes) -> PartitionSpec:
        cut = self._column if self._has_own_keys(axes) else self._plan.row
        names = dict.fromkeys(share.name for share in self._shares_of(axes))
        return PartitionSpec(
            *names, *(self._ring.names or None if a is cut else None for a in axes)
        )

    def _has_own_keys(self, axes: Axes) -> bool:
        return self._column in axes and self._plan.row not in axes

    def _as_shard(self, result: Array, axes: Axes) -> Array:
        result = result.reshape([self._lengths.get(axis, axis.size) for axis in axes])
        return lax.expand_dims(
            self._swapped(result, axes), range(len(self._spec(axes)) - len(axes))
        )

    def _as_needed(self, x: Array, axes: Axes) -> Array:
        """From a device's own shard to the part that its queries need."""
        if self._column not in axes:
            return self._swapped(x, axes)
        dim = axes.index(self._column)
        if not self._has_own_keys(axes):  # It is an array of pairs, and has all the keys.
            keys = self._key_positions() if self._neighbours else None
            return self._swapped(x, axes) if keys is None else jnp.take(x, keys, dim)
        if self._neighbours:
            return jnp.concatenate([self._ring.fetched(x, by) for by in self._neighbours], dim)
        return lax.all_gather(x, self._ring.names, axis=dim, tiled=True)

    def _swapped(self, x: Array, axes: Axes) -> Array:
        """Swapping twice gives the array back."""
        if not self._swaps or self._plan.row not in axes:
            return x
        dim = axes.index(self._plan.row)
        kept, given = jnp.split(x, [x.shape[dim] // 2], dim)
        return jnp.concatenate([kept, self._ring.permuted(given, lambda i: -1 - i)], dim)

    def _key_positions(self) -> Array:
        length = self._lengths[self._plan.row]
        own = lax.axis_index(self._ring.names) * length + lax.iota(jnp.int32, length)
        return jnp.concatenate([self._ring.fetched(own, by) for by in self._neighbours or ()])


class _Ring(NamedTuple):
    """The devices that share the queries."""

    names: MeshAxes
    count: int  # type: ignore[assignment]

    def permuted(self, x: Array, source: Callable[[int], int]) -> Array:
        pairs = [(source(i) % self.count, i) for i in range(self.count)]
        return lax.ppermute(x, self.names, pairs)

    def fetched(self, x: Array, by: int) -> Array:
        """The shard of a device that is so many places on. The keys that wrap round are hidden."""
        return self.permuted(x, lambda i: i + by) if by else x


def _neighbours(parts: softmax.Softmax, count: int) -> range | None:
    """The devices whose keys a query may see, by their distance. None if it may see all."""
    row, column = parts.row, parts.column
    if row.size != column.size or row.size % count:
        return None
    matmuls = [x for x in graphs.in_order([parts.scores]) if isinstance(x, Matmul)]
    (offsets,) = graphs.substitute([parts.scores], {x: build.scalar(0, x.dtype) for x in matmuls})
    # A query that sees no key averages all the values, unless the fill makes that NaN.
    own = affine.constant(offsets, Diagonals(row, column, 0, 0))
    enough = -math.inf if own is None or own <= _HIDDEN / 2 else _HIDDEN

    def reach(sign: int) -> int:
        for devices in range(count - 1):
            ends = sign * (devices * row.size // count + 1), sign * (row.size - 1)
            fill = affine.constant(offsets, Diagonals(row, column, *sorted(ends)))
            if fill is not None and fill <= enough:
                return devices
        return count

    neighbours = range(-reach(1), reach(-1) + 1)
    return neighbours if len(neighbours) < count else None


def _rearranged(x: Array, old: Layout, new: Layout, lengths: Mapping[Axis, int]) -> Array:
    axes = leaves(*old)
    return arrange(x.reshape([lengths[axis] for axis in axes]), axes, new, lengths)


def _reshaped(x: Array, like: Term) -> Array:
    return x.reshape([axis.size for axis in like.axes])
