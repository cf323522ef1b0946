"""Running a kernel on each device's own examples and heads.

Every operand is split as the queries are. The split is read from XLA's own array of devices, so it
need not follow the axes of any mesh. A split sequence is dealt with earlier, in `_fuse.devices`.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import pathlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from jaxform._common import meshes
from jaxform._common.meshes import vary
from jaxform._compat import partitioning

from .kernel import Inputs, Kernel, Takes

Names = Sequence[str]
Types = Sequence[jax.ShapeDtypeStruct]
Flat = Callable[..., Sequence[Array]]
# The last axes of each kind of array, as in `dense`. Those before them are the batch.
_QUERIES = "tkgh"
_KEYS = "skh"
_VALUES = "skd"
_SCORES = "kgts"
_OUT = "tkgd"
_ROWS = "kgt"
_LENGTHS = "n"
_STARTS = "t"
_INPUTS = _QUERIES, _KEYS, _VALUES, _SCORES, _LENGTHS, _STARTS
# A device needs the whole of the queries' sequence and features. It may have only some heads.
_NEVER_SPLIT = "t", "h"
_HEADS = "k", "g"
# The one axis of the mesh in which XLA runs a partitioned call.
_DEVICES = "devices"


def forward(kernel: Kernel, x: Inputs) -> Sequence[Array]:
    run = lambda *arrays: kernel.forward(Inputs(*arrays))
    return _Partitioning.of(x, _INPUTS, [_OUT, _ROWS]).run(kernel, run, x)


def backward(kernel: Kernel, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
    run = lambda *arrays: kernel.backward(Inputs(*arrays[:-3]), *arrays[-3:])
    args, kinds = (*x, out, lse, cotangent), (*_INPUTS, _OUT, _ROWS, _OUT)
    grads = [_QUERIES, _KEYS, _VALUES]
    if kernel.takes is Takes.LEARNED_BIAS:
        grads.append(_SCORES)
    return list(_Partitioning.of(args, kinds, grads).run(kernel, run, args))


@dataclasses.dataclass(frozen=True)
class _Partitioning:
    """A name for each dimension of the operands that are present, and of the results.

    Attributes:
        sizes: The length of each dimension that may be split.
    """

    inputs: list[Names]
    outputs: list[Names]
    sizes: dict[str, int]

    @classmethod
    def of(
        cls, args: Sequence[Array | None], operands: Sequence[str], results: Sequence[str]
    ) -> _Partitioning:
        """From the kind of each operand and result. The first operand is the queries."""
        present = [(kind, x) for kind, x in zip(operands, args, strict=True) if x is not None]
        _, q = present[0]
        batch = [f"b{i}" for i in range(q.ndim - len(_QUERIES))]
        of_queries = zip([*batch, *_QUERIES], q.shape, strict=True)
        sizes = {name: n for name, n in of_queries if name not in _NEVER_SPLIT}

        by_kind: dict[str, Names] = {}
        inputs: list[Names] = []
        for i, (kind, x) in enumerate(present):
            # A dimension along which the array is broadcast gets a name of its own, to stay whole.
            dims = zip([*batch, *kind], x.shape, strict=True)
            names = [name if sizes.get(name, n) == n else f"{name}_of_{i}" for name, n in dims]
            inputs.append(names)
            by_kind[kind] = names
        # A result is shaped like the operand of its kind, if there is one.
        outputs = [by_kind.get(kind, [*batch, *kind]) for kind in results]
        return cls(inputs, outputs, sizes)

    def run(self, kernel: Kernel, fn: Flat, args: Sequence[Array | None]) -> Sequence[Array]:
        """`fn(*args)`, of which each device computes its own part."""

        def flat(*arrays: Array) -> list[Array]:
            """`fn` of just the operands that are present."""
            remaining = iter(arrays)
            operands = [None if x is None else next(remaining) for x in args]
            return [vary(y, *arrays) for y in fn(*operands)]

        arrays = [vary(x, args[0]) for x in args if x is not None]
        mesh = meshes.mesh_of([jax.typeof(x) for x in arrays])
        if kernel.has_custom_partitioning and not mesh.manual_axes:
            return self._as_xla_splits(kernel, flat, arrays)
        if mesh.empty:
            on_mesh = functools.partial(self._in_shard_map, flat)
            return partitioning.on_a_line(flat, on_mesh, arrays)
        run = self._in_shard_map(flat, mesh) if mesh.auto_axes else flat
        return [vary(x, *arrays) for x in run(*arrays)]

    def _as_xla_splits(self, kernel: Kernel, fn: Flat, arrays: Sequence[Array]) -> Sequence[Array]:
        """Call `fn` with a custom partitioning, which XLA consults while it compiles."""

        def result_shardings(_mesh: Mesh, types: Types, _results: object) -> list[Sharding]:
            return self._shardings(self.outputs, types)

        whole = dict.fromkeys(n for names in self.inputs for n in names if n not in self.sizes)
        return partitioning.call(
            fn,
            arrays,
            f"{_source()} {kernel}",
            partition=functools.partial(self._partition, fn),
            infer_sharding_from_operands=result_shardings,
            decode_shardings=False,
            sharding_rule=f"{_spelled(self.inputs)} -> {_spelled(self.outputs)}",
            need_replication_factors=tuple(whole),
        )

    def _in_shard_map(self, fn: Flat, mesh: AbstractMesh) -> Flat:
        """On a TPU, or inside a `shard_map`, XLA cannot say how the operands are split."""
        mesh_axes = self._guess_mesh_axes(mesh)

        def summed(x: Array, names: Names) -> Array:
            """A result that lacks a split dimension has only this device's part of a sum."""
            shared = tuple(a for name, axes in mesh_axes.items() if name not in names for a in axes)
            return lax.psum(x.astype(jnp.float32), shared).astype(x.dtype) if shared else x

        def on_shards(*xs: Array) -> tuple[Array, ...]:
            return tuple(map(summed, fn(*xs), self.outputs))

        def spec(names: Names) -> PartitionSpec:
            return PartitionSpec(*(mesh_axes.get(name) or None for name in names))

        return jax.shard_map(
            on_shards,
            mesh=mesh,
            axis_names=set(mesh.auto_axes),
            in_specs=tuple(map(spec, self.inputs)),
            out_specs=tuple(map(spec, self.outputs)),
            check_vma=False,
        )

    def _guess_mesh_axes(self, mesh: AbstractMesh) -> dict[str, tuple[str, ...]]:
        """The axes of the mesh that split each dimension.

        An axis goes to the examples if it splits the batch, and otherwise to the heads. If it
        divides none of those, the others are tried.
        """
        if meshes.ROLES.value:
            batch_axes = meshes.ROLES.value.batch
        else:
            examples = 1 if mesh.manual_axes else self.sizes.get("b0", 1)
            batch_axes = meshes.dividing({a: mesh.shape[a] for a in mesh.auto_axes}, examples)
        heads = [name for name in self.sizes if name in _HEADS]
        batch = [name for name in self.sizes if name not in _HEADS]

        per_device = dict(self.sizes)
        mesh_axes: dict[str, tuple[str, ...]] = dict.fromkeys(self.sizes, ())
        for axis in mesh.auto_axes:
            preferred = batch + heads if axis in batch_axes else heads + batch
            for name in preferred:
                if per_device[name] % mesh.shape[axis] == 0:
                    per_device[name] //= mesh.shape[axis]
                    mesh_axes[name] += (axis,)
                    break
        return mesh_axes

    def _devices(self, types: Types) -> np.ndarray:
        """Their numbers, with a dimension for each of `sizes`, and a last one for copies."""
        tiles = partitioning.tiles(types[0])
        dims = [self.inputs[0].index(name) for name in self.sizes]
        counts = [tiles.shape[d] for d in dims]
        return np.moveaxis(tiles, dims, range(len(dims))).reshape(*counts, -1)

    def _arranged(self, devices: np.ndarray, names: Names) -> np.ndarray:
        """The same for an array, with a dimension for each of its own."""
        order = [list(self.sizes).index(name) for name in names if name in self.sizes]
        counts = dict(zip(self.sizes, devices.shape, strict=False))
        shape = [counts.get(name, 1) for name in names]
        return np.moveaxis(devices, order, range(len(order))).reshape(*shape, -1)

    def _shardings(self, arrays: Sequence[Names], types: Types) -> list[Sharding]:
        devices = self._devices(types)
        return [partitioning.sharding(types[0], self._arranged(devices, names)) for names in arrays]

    def _partition(
        self, fn: Flat, _mesh: Mesh, types: Types, _results: object
    ) -> tuple[Mesh, Flat, list[Sharding], tuple[Sharding, ...]]:
        """Answer XLA: a mesh, what a device runs, and the shardings of the results and operands."""
        devices = self._devices(types)

        def on_shards(*xs: Array) -> list[Array]:
            results = fn(*map(functools.partial(self._without_junk, devices), xs, self.inputs))
            return list(map(functools.partial(self._summed, devices), results, self.outputs))

        of_results = self._shardings(self.outputs, types)
        of_operands = tuple(self._shardings(self.inputs, types))
        return partitioning.line_of_devices(types[0], _DEVICES), on_shards, of_results, of_operands

    def _without_junk(self, devices: np.ndarray, x: Array, names: Names) -> Array:
        """XLA pads an uneven shard with junk, which must not reach a shared gradient."""
        for dim, name in enumerate(names):
            if name not in self.sizes:
                continue
            size, axis = self.sizes[name], list(self.sizes).index(name)
            if size % devices.shape[axis] == 0:
                continue
            shard_of_device = np.unravel_index(np.argsort(devices, None), devices.shape)[axis]
            starts = jnp.asarray(shard_of_device * x.shape[dim], jnp.int32)
            position = starts[lax.axis_index(_DEVICES)] + lax.broadcasted_iota(
                jnp.int32, x.shape, dim
            )
            x = jnp.where(position < size, x, _harmless(x))
        return x

    def _summed(self, devices: np.ndarray, x: Array, names: Names) -> Array:
        """A result that lacks a split dimension, added up over the devices along that."""
        shared = [i for i, name in enumerate(self.sizes) if name not in names]
        count = math.prod(devices.shape[i] for i in shared)
        if count == 1:
            return x
        groups = np.moveaxis(devices, shared, range(-len(shared), 0)).reshape(-1, count).tolist()
        total = lax.psum(x.astype(jnp.float32), _DEVICES, axis_index_groups=groups)
        return total.astype(x.dtype)


def _spelled(arrays: Sequence[Names]) -> str:
    """One side of a sharding rule, such as "b0 t k g h, b0 s k h"."""
    return ", ".join(" ".join(names) for names in arrays)


def _harmless(x: Array) -> Array:
    """An example that a kernel accepts: zeros, lengths of one, or a single document."""
    if x.dtype == jnp.bool:
        return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == 0
    return jnp.full_like(x, 1 if x.dtype == jnp.int32 else 0)


@functools.cache
def _source() -> str:
    """The partitioned code is not in the program, so the compilation cache's key needs this."""
    files = sorted(pathlib.Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
