"""Giving new arrays the types that a mesh asks for. Without a mesh, these do nothing."""

import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike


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
