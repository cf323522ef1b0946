"""Where each array of the state lives on a mesh."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxform._common import trees
from jaxform._common.meshes import MeshAxes, MeshRoles, axes_of
from jaxform._common.trees import PyTree

from ..parameters import LeafRole, ModelLayout

Sharding: TypeAlias = Literal["fsdp", "given"] | Callable[[str, Array], PartitionSpec]
_VALUE = jax.tree_util.GetAttrKey("value")
# FSDP leaves whole the matrices and the vectors that have fewer elements than these.
_SMALL_MATRIX, _SMALL_VECTOR = 256, 2**16
# A matrix with this many times more rows than columns is taken for a table.
_TALL = 8


@dataclasses.dataclass(frozen=True)
class Placement:
    """With `sharding=None`, every device has a copy of everything."""

    mesh: Mesh
    roles: MeshRoles
    sharding: Sharding | None

    @property
    def batch_axes(self) -> MeshAxes:
        return self.roles.batch

    @property
    def data_axes(self) -> MeshAxes:
        """Those along which devices have different tokens. FSDP splits the weights over them."""
        return self.roles.batch + self.roles.sequence

    @property
    def shards(self) -> int:
        return self._size(self.batch_axes)

    def of_params(
        self, layout: ModelLayout, arrays: Sequence[Array], paths: Sequence[str]
    ) -> list[PartitionSpec]:
        declared = layout.declared(arrays)
        specs = [self.of_array(x, spec) for x, spec in zip(arrays, declared, strict=True)]
        for i, (path, x) in enumerate(zip(paths, arrays, strict=True)):
            if (
                callable(self.sharding)
                and x.ndim
                and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            ):
                specs[i] = self.sharding(path, x)
            self._check(specs[i], path, x)
        return specs

    def of_array(self, x: Array, declared: PartitionSpec | None = None) -> PartitionSpec:
        current = spec_of(x)
        spec = current if any(current) or declared is None else declared
        return self._split(spec, x) if self.sharding == "fsdp" else spec

    def of_optimiser(
        self,
        state: PyTree,
        layout: ModelLayout,
        arrays: Sequence[Array],
        specs: Sequence[PartitionSpec],
    ) -> PyTree:
        """An array that is stored under a parameter's path, and ends in its shape, follows it."""
        paths = [path for path, _ in jax.tree.leaves_with_path(layout.view.unflatten(arrays))]
        by_path = dict(
            layout.pick(
                LeafRole.TRAINED, [*zip(paths, zip(arrays, specs, strict=True), strict=True)]
            )
        )

        # NNX's own optimiser leaves out the last key, which is that of a variable's value.
        by_path |= {
            path[:-1]: parameter for path, parameter in by_path.items() if path[-1:] == (_VALUE,)
        }

        def place(path: tuple, x: Array) -> PartitionSpec:
            for parameter in (
                by_path[path[i:]] for i in range(len(path) + 1) if path[i:] in by_path
            ):
                extra = x.ndim - parameter[0].ndim
                if extra >= 0 and x.shape[extra:] == parameter[0].shape:
                    return PartitionSpec(*[None] * extra, *parameter[1])
            return self._split(PartitionSpec(), x) if self.sharding == "fsdp" else PartitionSpec()

        return jax.tree.map_with_path(place, state)

    def put(self, x: Array, spec: PartitionSpec, *, copy: bool) -> Array:
        """`x` on the mesh. No device gets more than its own part."""
        sharding = NamedSharding(self.mesh, spec)
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        if isinstance(x, jax.core.Tracer):
            x = jax.device_put(x, sharding)
            return x if self.mesh.explicit_axes else jax.lax.with_sharding_constraint(x, sharding)
        if trees.is_key(x):
            data = self.put(jax.random.key_data(x), spec, copy=copy)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if getattr(x, "sharding", None) != sharding:
            if self.mesh.is_multi_process and getattr(x, "is_fully_addressable", False):
                x = jax.device_get(x)  # From the host, JAX checks that the processes agree.
            x = jax.device_put(x, sharding)
        return jax.device_put(jnp.copy(x), sharding) if copy else x

    def _size(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _split(self, spec: PartitionSpec, x: Array) -> PartitionSpec:
        """Also over the batch's axes, along the longest dimension that they divide."""
        entries = [*map(axes_of, spec), *[()] * (x.ndim - len(spec))]
        free = tuple(a for a in self.data_axes if not any(a in entry for entry in entries))
        if not free or x.size < (_SMALL_MATRIX if x.ndim > 1 else _SMALL_VECTOR):
            return spec
        dims = [d for d, n in enumerate(x.shape) if n % self._size(entries[d] + free) == 0]
        # A loop takes its layers from the first dimension of a stack, as a lookup does its rows.
        is_indexed = x.ndim > 2 or (x.ndim == 2 and x.shape[0] > _TALL * x.shape[1])
        if dims:
            rank = lambda d: (d > 0 or not is_indexed, not entries[d], x.shape[d])
            entries[max(dims, key=rank)] += free
        return PartitionSpec(*(entry or None for entry in entries))

    def _check(self, spec: PartitionSpec, path: str, x: Array) -> None:
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"sharding must give a PartitionSpec, but for {path} it gave {spec!r}.")
        entries = [*map(axes_of, spec)]
        is_known = all(axis in self.mesh.shape for entry in entries for axis in entry)
        if (
            not is_known
            or len(spec) > x.ndim
            or any(n % self._size(entry) for n, entry in zip(x.shape, entries, strict=False))
        ):
            raise ValueError(
                f"{path} has shape {x.shape}, which {spec} cannot split evenly on a mesh of "
                f"{dict(self.mesh.shape)}."
            )


def without(axes: Collection[str], spec: PartitionSpec) -> PartitionSpec:
    kept = (tuple(a for a in axes_of(entry) if a not in axes) for entry in spec)
    return PartitionSpec(*(entry or None for entry in kept))


def spec_of(x: Array) -> PartitionSpec:
    """How an array is split now, as far as is known."""
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = getattr(jax.typeof(x) if is_traced else x, "sharding", None)
    return getattr(sharding, "spec", PartitionSpec())
