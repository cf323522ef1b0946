"""Reading a mesh, and giving new arrays the types that it asks for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

MeshAxes = tuple[str, ...]


class MeshRoles(NamedTuple):
    """The axes of a mesh that split the examples, and those that split the sequence."""

    batch: MeshAxes
    sequence: MeshAxes


# `TrainStep` sets these, as an Auto mesh does not say them. JAX's caches of traces depend on it.
ROLES = jax.make_user_context(None)


def axes_of(entry: str | Sequence[str] | None) -> MeshAxes:
    """Those in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def mesh_of(types: Sequence[jax.core.ShapedArray]) -> AbstractMesh:
    """The context's, or else that of some arrays. It may be empty."""
    every = jax.sharding.get_abstract_mesh(), *(type_.sharding.mesh for type_ in types)
    return next((mesh for mesh in every if not mesh.empty), every[0])


def dividing(sizes: Mapping[str, int], length: int) -> MeshAxes:
    """The mesh axes that divide a length into the most parts, with earlier ones preferred."""
    every = (x for n in range(len(sizes) + 1) for x in itertools.combinations(sizes, n))
    parts = {names: math.prod(sizes[name] for name in names) for names in every}
    return max((names for names in parts if length % parts[names] == 0), key=parts.__getitem__)


def vary(x: ArrayLike, *others: ArrayLike | None) -> Array:
    """Inside a `shard_map`, let `x` vary along the mesh axes that any of the others does."""
    axes = {axis for y in others if y is not None for axis in jax.typeof(y).mat.varying}
    missing = axes - jax.typeof(x).mat.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x  # type: ignore[return-value]


def full(shape: Sequence[int], value: float, dtype: DTypeLike, like: ArrayLike) -> Array:
    """A constant array that varies as `like` does."""
    return vary(lax.full(shape, value, dtype), like)


def device_count(args: Sequence[Array]) -> int:
    """How many devices the compiler may split the arrays among."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in args)]
    return max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)


def replicated(x: Array) -> Array:
    """On an Explicit mesh, JAX refuses to reshape or slice a dimension that is split."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def sharded_as(x: Array, type_: jax.core.ShapedArray) -> Array:
    """On an Explicit mesh, `x` with its last dimensions split as those of the type are."""
    if not any(type_.sharding.spec):
        return x
    leading = [None] * (x.ndim - type_.ndim)
    spec = PartitionSpec(*leading, *type_.sharding.spec)
    return jax.sharding.reshard(x, type_.sharding.update(spec=spec))
