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
from jax.sharding import Mesh, PartitionSpec

from jaxform._common import meshes
from jaxform._common.meshes import vary
from jaxform._compat import partitioning

from .kernel import Inputs, Kernel, Takes

Names = Sequence[str]
Types = Sequence[jax.ShapeDtypeStruct]
Flat = Callable[..., Sequence[Array]]
# The last axes of each kind of array, as in `dense`. Those before them are the batch.
_QUERIES, _KEYS, _VALUES, _SCORES, _OUT, _ROWS = "tkgh", "skh", "skd", "kgts", "tkgd", "kgt"
_INPUTS = _QUERIES, _KEYS, _VALUES, _SCORES, "n", "t"


def forward(kernel: Kernel, x: Inputs) -> Sequence[Array]:
    run = lambda *arrays: kernel.forward(Inputs(*arrays))
    return _Partitioning.of(x, _INPUTS, [_OUT, _ROWS]).run(kernel, run, x)


def backward(kernel: Kernel, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
    run = lambda *arrays: kernel.backward(Inputs(*arrays[:-3]), *arrays[-3:])
    args, count = (*x, out, lse, cotangent), 3 + (kernel.takes is Takes.LEARNED_BIAS)
    return list(
        _Partitioning.of(args, (*_INPUTS, _OUT, _ROWS, _OUT), _INPUTS[:count]).run(
            kernel, run, args
        )
    )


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
        """A result is shaped like the operand of its kind, if there is one."""
        present = [(kind, x) for kind, x in zip(operands, args, strict=True) if x is not None]
        shape = present[0][1].shape
        batch = [f"b{i}" for i in range(len(shape) - len(_QUERIES))]
        sizes = {
            name: n for name, n in zip([*batch, *_QUERIES], shape, strict=True) if name not in "th"
        }
        inputs: list[Names] = [
            [
                name if sizes.get(name, n) == n else f"{name}_of_{i}"
                for name, n in zip([*batch, *kind], x.shape, strict=True)
            ]
            for i, (kind, x) in enumerate(present)
        ]
        by_kind = {kind: names for (kind, _), names in zip(present, inputs, strict=True)}
        return cls(inputs, [by_kind.get(kind, [*batch, *kind]) for kind in results], sizes)

    def run(self, kernel: Kernel, fn: Flat, args: Sequence[Array | None]) -> Sequence[Array]:
        def flat(*arrays: Array) -> list[Array]:
            remaining = iter(arrays)
            return [
                vary(y, *arrays) for y in fn(*(x if x is None else next(remaining) for x in args))
            ]

        arrays = [vary(x, args[0]) for x in args if x is not None]
        mesh = meshes.mesh_of([*map(jax.typeof, arrays)])
        if mesh.manual_axes or not (kernel.has_custom_partitioning or mesh.empty):
            run = self._in_shard_map(flat, mesh) if mesh.auto_axes else flat
            return [vary(x, *arrays) for x in run(*arrays)]
        if not kernel.has_custom_partitioning:
            on_mesh = functools.partial(self._in_shard_map, flat)
            return partitioning.on_a_line(flat, on_mesh, arrays)
        spelled = lambda each: ", ".join(" ".join(names) for names in each)
        whole = dict.fromkeys(n for names in self.inputs for n in names if n not in self.sizes)
        return partitioning.call(
            flat,
            arrays,
            f"{_source()} {kernel}",
            partition=functools.partial(self._partition, flat),
            infer_sharding_from_operands=lambda _, types, __: [
                *self._shardings(self.outputs, types)
            ],
            decode_shardings=False,
            sharding_rule=f"{spelled(self.inputs)} -> {spelled(self.outputs)}",
            need_replication_factors=tuple(whole),
        )

    def _in_shard_map(self, fn: Flat, mesh: jax.sharding.AbstractMesh) -> Flat:
        """On a TPU, or inside a `shard_map`, XLA cannot say how the operands are split.

        The mesh's axes go to the examples if they split those, and otherwise to the heads.
        """
        left = dict(self.sizes)
        axes: dict[str, tuple[str, ...]] = dict.fromkeys(self.sizes, ())
        examples = 1 if mesh.manual_axes else left.get("b0", 1)
        guessed = meshes.dividing({axis: mesh.shape[axis] for axis in mesh.auto_axes}, examples)
        of_batch = meshes.ROLES.value.batch if meshes.ROLES.value else guessed
        for axis in mesh.auto_axes:
            order = sorted(left, key=lambda name: (name in "kg") == (axis in of_batch))
            if name := next((n for n in order if left[n] % mesh.shape[axis] == 0), None):
                left[name], axes[name] = left[name] // mesh.shape[axis], (*axes[name], axis)

        def summed(x: Array, names: Names) -> Array:
            shared = tuple(a for name, each in axes.items() if name not in names for a in each)
            return lax.psum(x.astype(jnp.float32), shared).astype(x.dtype) if shared else x

        specs = lambda each: tuple(
            PartitionSpec(*(axes.get(n) or None for n in names)) for names in each
        )
        shard = lambda *xs: tuple(map(summed, fn(*xs), self.outputs))
        options = {
            "in_specs": specs(self.inputs),
            "out_specs": specs(self.outputs),
            "check_vma": False,
        }
        return jax.shard_map(shard, mesh=mesh, axis_names=set(mesh.auto_axes), **options)

    def _devices(self, types: Types) -> np.ndarray:
        """Their numbers, with a dimension for each of `sizes`, and a last one for copies."""
        tiles = partitioning.tiles(types[0])
        dims = [self.inputs[0].index(name) for name in self.sizes]
        return np.moveaxis(tiles, dims, range(len(dims))).reshape(
            *(tiles.shape[d] for d in dims), -1
        )

    def _arranged(self, devices: np.ndarray, names: Names) -> np.ndarray:
        """The same for an array, with a dimension for each of its own."""
        order = [[*self.sizes].index(name) for name in names if name in self.sizes]
        counts = dict(zip(self.sizes, devices.shape, strict=False))
        return np.moveaxis(devices, order, range(len(order))).reshape(
            *(counts.get(n, 1) for n in names), -1
        )

    def _shardings(self, each: Sequence[Names], types: Types) -> tuple[jax.sharding.Sharding, ...]:
        devices = self._devices(types)
        return tuple(
            partitioning.sharding(types[0], self._arranged(devices, names)) for names in each
        )

    def _partition(self, fn: Flat, _: Mesh, types: Types, __: object) -> tuple:
        devices = self._devices(types)

        def cleaned(x: Array, names: Names) -> Array:
            """XLA pads an uneven shard with junk, which must not reach a shared gradient."""
            for dim, name in enumerate(names):
                if (
                    name in self.sizes
                    and self.sizes[name] % devices.shape[i := [*self.sizes].index(name)]
                ):
                    shard = np.unravel_index(np.argsort(devices, None), devices.shape)[i]
                    start = jnp.asarray(shard * x.shape[dim], jnp.int32)[lax.axis_index("devices")]
                    is_real = (
                        start + lax.broadcasted_iota(jnp.int32, x.shape, dim) < self.sizes[name]
                    )
                    x = jnp.where(is_real, x, _harmless(x))
            return x

        def summed(x: Array, names: Names) -> Array:
            shared = [i for i, name in enumerate(self.sizes) if name not in names]
            count = math.prod(devices.shape[i] for i in shared)
            groups = (
                np.moveaxis(devices, shared, range(-len(shared), 0)).reshape(-1, count).tolist()
            )
            if count == 1:
                return x
            return lax.psum(x.astype(jnp.float32), "devices", axis_index_groups=groups).astype(
                x.dtype
            )

        shard = lambda *xs: [*map(summed, fn(*map(cleaned, xs, self.inputs)), self.outputs)]
        shardings = [*self._shardings(self.outputs, types)], self._shardings(self.inputs, types)
        return partitioning.line_of_devices(types[0], "devices"), shard, *shardings


def _harmless(x: Array) -> Array:
    """An example that a kernel accepts: zeros, lengths of one, or a single document."""
    if x.dtype == jnp.bool:
        return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == 0
    return jnp.full_like(x, int(x.dtype == jnp.int32))


@functools.cache
def _source() -> str:
    """The partitioned code is not in the program, so the compilation cache's key needs this."""
    files = sorted(pathlib.Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
