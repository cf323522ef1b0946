"""Checking a batch, and sharing it out among devices and microbatches."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxform._common.meshes import MeshRoles, axes_of
from jaxform._common.trees import PyTree, is_array_or_type

T = TypeVar("T")


def is_split(leaf: Array) -> bool:
    """A scalar goes whole to every share."""
    return bool(getattr(leaf, "shape", ()))


def check(batch: PyTree, shares: int, *, evenly: bool) -> None:
    """Raise `ValueError` unless the batch can be shared out, and if asked, in equal shares."""
    named = jax.tree.leaves_with_path(batch)
    name = lambda path: f"batch{jax.tree_util.keystr(path)}"
    for path, x in named:
        if not (is_array_or_type(x) or isinstance(x, numbers.Number)):
            raise ValueError(f"A batch holds arrays, numbers and None, but {name(path)} is {x!r}.")
    if shares == 1:
        return
    lengths = [(path, x.shape[0]) for path, x in named if is_split(x)]
    if not lengths:
        raise ValueError("The batch holds no arrays with a leading axis of examples to split.")
    (first, length), *others = lengths
    if not any(n for _, n in lengths):
        raise ValueError(f"{name(first)} has 0 examples.")
    for path, other in others if evenly else ():
        if other != length:
            raise ValueError(
                f"The leaves of a batch that is cut into shares must have one length, but "
                f"{name(first)} has {length} examples and {name(path)} has {other}."
            )
    if evenly and length % shares:
        raise ValueError(
            f"{name(first)} has {length} examples, which is not a multiple of {shares}, the "
            "number of equal shares that the devices and microbatches need."
        )


def checked_roles(
    mesh: Mesh,
    batch_axes: str | Sequence[str] | None,
    sequence_axes: str | Sequence[str] | None,
    *,
    takes_all: bool,
) -> MeshRoles:
    """By default the batch takes the first of the other axes, or all of them."""
    sequence = axes_of(sequence_axes)
    others = tuple(name for name in mesh.axis_names if name not in sequence)
    default = others if takes_all else others[:1]
    batch = default if batch_axes is None else axes_of(batch_axes)
    for name, axes, given in ("batch", batch, batch_axes), ("sequence", sequence, sequence_axes):
        if not set(axes) <= set(mesh.axis_names) or len(set(axes)) < len(axes):
            raise ValueError(
                f"{name}_axes must be among the mesh's {mesh.axis_names}, not {given!r}."
            )
    if not set(batch).isdisjoint(sequence):
        raise ValueError(f"batch_axes {batch} and sequence_axes {sequence} must not share an axis.")
    return MeshRoles(batch, sequence)


def specs(batch: PyTree, roles: MeshRoles, mesh: Mesh | None = None) -> PyTree:
    """How each leaf is split. Given a mesh, a dimension that it does not divide is left whole."""

    def spec(x: Array) -> PartitionSpec:
        entries = [
            axes if axes and (mesh is None or length % size(mesh, axes) == 0) else None
            for axes, length in zip(roles, np.shape(x), strict=False)
        ]
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)

    return jax.tree.map(spec, batch)


def size(mesh: Mesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def typed_shards(batch: PyTree) -> int:
    """Into how many parts an Explicit mesh's types split the examples."""
    leaves = (
        x
        for x in jax.tree.leaves(batch)
        if is_split(x) and x.size and jax.typeof(x).sharding.spec[0]
    )
    return math.lcm(*(len(x) // jax.typeof(x).sharding.shard_shape(x.shape)[0] for x in leaves))


def global_batch(
    local_batch: T,
    mesh: Mesh,
    *,
    batch_axes: str | Sequence[str] | None = None,
    sequence_axes: str | Sequence[str] | None = None,
) -> T:
    """Join each process's part of a batch into global arrays, moving nothing between hosts.

    Every process of a `jax.distributed` job must call it, each with the examples for its own
    devices, and the same scalars.

    Args:
        local_batch: This process's examples.
        mesh: The step's mesh.
        batch_axes: The axes that split the batch. By default, all the others.
        sequence_axes: Those that split the second dimension of each array. If they span
            processes, each gives only its own part of that.

    Raises:
        ValueError: If the leaves differ in length, or do not divide among the local devices.
    """
    roles = checked_roles(mesh, batch_axes, sequence_axes, takes_all=True)
    check(local_batch, size(mesh.local_mesh, roles.batch), evenly=True)

    def joined(x: Array) -> Array:
        sharding = NamedSharding(mesh, specs(x, roles))
        return jax.make_array_from_process_local_data(sharding, x if is_split(x) else np.asarray(x))

    return jax.tree.map(joined, local_batch)
