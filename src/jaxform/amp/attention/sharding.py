"""Running attention on each device's own examples and heads.

JAX's own rule for cuDNN raises an error if anything else is split, or if the operands are split in
different ways. This one gathers the sequence, and splits every operand as the queries are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Names = Sequence[str]
Types = Sequence[jax.ShapeDtypeStruct]
# The last axes of each kind of array, as in `dense`. Those before them are the batch.
QUERIES, KEYS, OUT, VALUES, ROWS, SCORES = "tkgh", "skh", "tkgd", "skd", "kgt", "kgts"


def on_shards(
    fn: Callable[..., Sequence[Array]],
    args: Sequence[Array | None],
    operands: Sequence[str],
    results: Sequence[str],
) -> Sequence[Array]:
    """`fn(*args)`, where the first argument is the queries.

    A result is shaped like the last operand of its kind, if there is one, and is summed over the
    devices that share that operand.
    """
    given = [i for i, x in enumerate(args) if x is not None]
    arrays = [x for x in args if x is not None]
    batch = [f"b{i}" for i in range(arrays[0].ndim - len(QUERIES))]
    sizes = dict(zip([*batch, *QUERIES], arrays[0].shape, strict=True)) | {"s": arrays[1].shape[-3]}

    def named(kind: str, x: Array, index: int) -> Names:
        pairs = zip([*batch, *kind], x.shape, strict=True)
        return [name if sizes.get(name, n) == n else f"{name}_of_{index}" for name, n in pairs]

    inputs = [named(operands[i], x, i) for i, x in zip(given, arrays, strict=True)]
    by_kind = {operands[i]: names for i, names in zip(given, inputs, strict=True)}
    outputs = [by_kind.get(kind, [*batch, *kind]) for kind in results]

    def call(*xs: Array) -> tuple[Array, ...]:
        spread = dict(zip(given, xs, strict=True))
        return tuple(fn(*map(spread.get, range(len(args)))))

    return _partitioned(call, inputs, outputs, [*batch, "k"])(*arrays)


def _partitioned(
    fn: Callable[..., tuple[Array, ...]], inputs: list[Names], outputs: list[Names], split: Names
) -> Callable[..., Sequence[Array]]:
    def mesh_axes(types: Types) -> dict[str, tuple[str, ...]]:
        entries = zip(inputs[0], types[0].sharding.spec, strict=False)
        return {name: tuple(jax.tree.leaves(axes)) for name, axes in entries if name in split}

    def shardings(each: list[Names], mesh: Mesh, types: Types, *_: object) -> tuple:
        axes = mesh_axes(types)
        specs = (PartitionSpec(*(axes.get(name) or None for name in names)) for names in each)
        return tuple(NamedSharding(mesh, spec) for spec in specs)

    def partition(mesh: Mesh, types: Types, _: object) -> tuple:
        def summed(x: Array, names: Names) -> Array:
            shared = [axes for name, axes in mesh_axes(types).items() if name not in names]
            return lax.psum(x, sum(shared, ())) if any(shared) else x

        shard = lambda *xs: tuple(map(summed, fn(*xs), outputs))
        return mesh, shard, shardings(outputs, mesh, types), shardings(inputs, mesh, types)

    def spelled(each: list[Names]) -> str:
        return ", ".join(" ".join(names) for names in each)

    whole = dict.fromkeys(name for names in inputs for name in names if name not in split)
    partitioned = custom_partitioning(fn)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=functools.partial(shardings, outputs),
        sharding_rule=f"{spelled(inputs)} -> {spelled(outputs)}",
        need_replication_factors=tuple(whole),
    )
    return partitioned
