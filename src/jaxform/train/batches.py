"""Checking a batch, and sharing it out among devices."""

from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")


def check(batch: Any, devices: int, microbatches: int = 1) -> None:
    """Raise `ValueError` unless the leaves have one length, which the parts divide evenly."""
    leaves = jax.tree.leaves(batch)
    lengths = {x.shape[0] if getattr(x, "shape", ()) else 0 for x in leaves}
    if len(lengths) == 1 and 0 not in lengths and lengths.pop() % (devices * microbatches) == 0:
        return
    if not leaves:
        raise ValueError("The batch holds no arrays.")
    named = [(f"batch{jax.tree_util.keystr(p)}", x) for p, x in jax.tree.leaves_with_path(batch)]
    for name, x in named:
        if not getattr(x, "shape", ()):
            what = "has shape ()" if hasattr(x, "shape") else f"is {x!r}"
            raise ValueError(
                f"Each leaf of a batch needs a leading axis of examples, but {name} {what}. "
                "Repeat it for each example, or let the loss function close over it."
            )
    (first, length), *others = ((name, x.shape[0]) for name, x in named)
    for name, other in others:
        if other != length:
            raise ValueError(
                f"The leaves of a batch must have one length, but {first} has {length} examples "
                f"and {name} has {other}."
            )
    raise ValueError(
        f"{first} has {length} examples, which is not a positive multiple of "
        f"{devices * microbatches}: {devices} device(s) times {microbatches} microbatch(es)."
    )


def by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def global_batch(local_batch: T, mesh: Mesh) -> T:
    """Join each process's part of a batch into global arrays, moving nothing between hosts.

    Every process of a `jax.distributed` job must call it, each with the examples for its own
    devices.

    Raises:
        ValueError: If the leaves differ in length, or do not divide among the local devices.
    """
    check(local_batch, len(mesh.local_devices))
    sharding = by_example(mesh)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local_batch)
