"""The whole batch's loss and gradient, computed on tiles of its examples."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxform import Body, UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.trees import PyTree
from jaxform.axes import Location

from .. import batches
from ..loss import Inputs, Loss, Outcome
from ..parameters import Role
from .dealing import Deal
from .passes import Flat, Passes, Wrappers
from .policy import Fact, Notes
from .seeding import seeded

# Devices that each need an array of examples larger than this are better left to the compiler.
_LARGEST_GATHERED = 2**20
_WAY_OUT = (
    "So microbatches cannot give the whole batch's answer. Use microbatches=1, or pass "
    "independent=True to treat each microbatch as a batch of its own, and average their losses."
)


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """Runs `count` microbatches in turn. The compiler splits each among `spread` devices."""

    count: int
    spread: int = 1

    def __call__(self, loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
        def run(inputs: Inputs) -> Outcome:
            deal = Deal(self.count, math.lcm(self.spread, batches.typed_shards(inputs.batch)))
            passes, structure = _passes(loss, inputs, deal, _tiles(inputs, deal), ())
            return _outcome(passes, structure, inputs, differentiate)

        try:
            return loss.context.run(run, inputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"{str(error).splitlines()[0]} {_WAY_OUT}") from error


@dataclasses.dataclass(frozen=True)
class OnEachDevice:
    """Each device along `axes` has `count` tiles of its own, and gradients are reduced once."""

    count: int
    axes: batches.MeshAxes

    def __call__(self, loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
        """Raises `UnsupportedError` also if the compiler would do better with the whole batch."""
        mesh = jax.sharding.get_abstract_mesh()
        deal = Deal(self.count * math.prod(mesh.shape[axis] for axis in self.axes))
        loss = dataclasses.replace(loss, names=mesh.axis_names)

        def run(inputs: Inputs, tiles: dict[int, Array]) -> Outcome:
            passes, structure = _passes(loss, inputs, deal, tiles, self.axes)
            if self.count == 1 and (
                passes.repeats_network or passes.largest_whole > _LARGEST_GATHERED
            ):
                raise UnsupportedError("The devices need too much of one another's examples.")
            return _outcome(passes, structure, inputs, differentiate)

        whole = PartitionSpec()
        # Varying types are off, or a model's own loops would have to declare theirs.
        return jax.shard_map(
            run,
            mesh=mesh,
            in_specs=(whole, PartitionSpec(self.axes)),
            out_specs=whole,
            check_vma=False,
        )(inputs, _tiles(inputs, deal))


def _batch(inputs: Inputs) -> range:
    """The positions of the batch's leaves among those of all the inputs."""
    return range(len(inputs.arrays), len(inputs.arrays) + len(jax.tree.leaves(inputs.batch)))


def _tiles(inputs: Inputs, deal: Deal) -> dict[int, Array]:
    """Each array of the batch, cut into microbatches. XLA drops any that is not read."""
    leaves = jax.tree.leaves(inputs)
    arrays = {i: leaves[i] for i in _batch(inputs) if leaves[i].ndim and len(leaves[i]) > 1}
    return {i: deal.split(x, Location.along(x.shape, 0)) for i, x in arrays.items()}


def _names_shardings(body: Body) -> bool:
    """Whether the loss places its own arrays on the mesh, which a `shard_map` forbids."""
    return any(
        op.primitive.name in ("sharding_constraint", "shard_map")
        or any(
            isinstance(x, NamedSharding)
            for name in ("devices", "in_shardings", "out_shardings")
            for x in op.params.get(name, ())
        )
        or any(map(_names_shardings, op.bodies))
        for op in body.ops
    )


def _passes(
    loss: Loss, inputs: Inputs, deal: Deal, tiles: dict[int, Array], axes: batches.MeshAxes
) -> tuple[Passes, jax.tree_util.PyTreeDef]:
    """The passes, and the structure of their outputs."""
    (leaves, structure), structures = jax.tree.flatten(inputs), []

    def flat(*leaves: Array) -> list[Array]:
        outputs, of_outputs = jax.tree.flatten(loss(structure.unflatten(leaves), cast=False))
        structures.append(of_outputs)
        return outputs

    def cast(fn: Flat, origins: Sequence[int | None]) -> Flat:
        return loss.cast(fn, inputs.scale, tuple("" if i is None else paths[i] for i in origins))

    paths = loss.paths(inputs)
    program = loss.autocast.tag_matmuls(stage(flat, *leaves), leaves, paths).pruned()
    trained = set(loss.layout.pick(Role.TRAINED, range(len(inputs.arrays))))
    if axes and _names_shardings(program):
        raise UnsupportedError("The loss says itself how its arrays are split.")
    is_weight = lambda x: not trees.is_key(x) and x is not inputs.key
    facts = [
        Fact(Notes(is_weight=is_weight(x)), is_differentiated=i in trained)
        for i, x in enumerate(leaves)
    ]
    facts = seeded(program, facts, _batch(inputs), deal)
    wrappers = Wrappers(cast, loss.context.place_gradients)
    return Passes(program, facts, deal, leaves, tiles, axes, wrappers), structures[-1]


def _outcome(passes: Passes, structure: PyTree, inputs: Inputs, differentiate: bool) -> Outcome:
    outputs, grads = (
        passes.outputs_and_gradients(inputs.scaled) if differentiate else (passes.outputs(), [])
    )
    return structure.unflatten(outputs), grads
