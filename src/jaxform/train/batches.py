"""Checking a batch, and sharing it out among devices and microbatches."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxform._common.trees import PyTree, is_array_or_type

T = TypeVar("T")
Axes = tuple[str, ...]


def is_split(leaf: Array) -> bool:
    """A scalar goes whole to every part."""
    return bool(getattr(leaf, "shape", ()))


def check(batch: PyTree, devices: int, microbatches: int = 1) -> None:
    """Raise `ValueError` unless the leaves have one length, which the parts divide evenly."""
    named = jax.tree.leaves_with_path(batch)
    name = lambda path: f"batch{jax.tree_util.keystr(path)}"
    for path, x in named:
        if not (is_array_or_type(x) or isinstance(x, numbers.Number)):
            raise ValueError(f"A batch holds arrays, numbers and None, but {name(path)} is {x!r}.")
    if devices * microbatches == 1:
        return
    lengths = [(path, x.shape[0]) for path, x in named if is_split(x)]
    if not lengths:
        raise ValueError("The batch holds no arrays with a leading axis of examples to split.")
    (first, length), *others = lengths
    for path, other in others:
        if other != length:
            raise ValueError(
                f"The leaves of a batch that is split must have one length, but {name(first)} has "
                f"{length} examples and {name(path)} has {other}."
            )
    if not length or length % (devices * microbatches):
        raise ValueError(
            f"{name(first)} has {length} examples, which is not a positive multiple of "
            f"{devices * microbatches}: {devices} device(s) times {microbatches} microbatch(es)."
        )


def checked_axes(given: str | Sequence[str] | None, mesh: Mesh, default: Axes) -> Axes:
    axes = default if given is None else (given,) if isinstance(given, str) else tuple(given)
    if not set(axes) <= set(mesh.axis_names) or len(set(axes)) < len(axes):
        raise ValueError(f"batch_axes must be among the mesh's {mesh.axis_names}, not {given!r}.")
    return axes


def spec(leaf: Array, axes: Axes) -> PartitionSpec:
    return PartitionSpec(axes) if axes and is_split(leaf) else PartitionSpec()


def global_batch(local_batch: T, mesh: Mesh, *, batch_axes: str | Sequence[str] | None = None) -> T:
    """Join each process's part of a batch into global arrays, moving nothing between hosts.

    Every process of a `jax.distributed` job must call it, each with the examples for its own
    devices, and the same scalars.

    Args:
        local_batch: This process's examples.
        mesh: The step's mesh.
        batch_axes: The axes that split the batch. By default, all.

    Raises:
        ValueError: If the leaves differ in length, or do not divide among the local devices.
    """
    axes = checked_axes(batch_axes, mesh, mesh.axis_names)
    check(local_batch, int(np.prod([mesh.local_mesh.shape[axis] for axis in axes])))

    def joined(x: Array) -> Array:
        sharding = NamedSharding(mesh, spec(x, axes))
        return jax.make_array_from_process_local_data(sharding, x if is_split(x) else np.asarray(x))

    return jax.tree.map(joined, local_batch)


def in_parts(x: Array, count: int, shards: int) -> Array:
    """With a leading axis of microbatches. Each takes some of every shard's examples."""
    own = jax.typeof(x).sharding
    parts = _untyped(x).reshape(shards, count, -1, *x.shape[1:]).swapaxes(0, 1)
    parts = parts.reshape(count, -1, *x.shape[1:])
    typed = own.update(spec=PartitionSpec(None, *own.spec))
    return jax.sharding.reshard(parts, typed) if any(own.spec) else parts


def from_parts(parts: Array, axis: int, shards: int) -> Array:
    """The inverse of `in_parts`, for parts whose examples are along `axis`."""
    count, *shape = parts.shape
    before, after = shape[:axis], shape[axis + 1 :]
    split = _untyped(parts).reshape(count, *before, shards, shape[axis] // shards, *after)
    return jax.numpy.moveaxis(split, 0, axis + 1).reshape(*before, count * shape[axis], *after)


def _untyped(x: Array) -> Array:
    """On an Explicit mesh, JAX refuses to reshape an axis that is split."""
    own = jax.typeof(x).sharding
    return jax.sharding.reshard(x, own.update(spec=PartitionSpec())) if any(own.spec) else x
