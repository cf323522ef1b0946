"""The whole batch's loss and gradient, computed on tiles of its examples."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jaxform import UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.trees import PyTree
from jaxform._tiling.examples.analysis import Facts
from jaxform._tiling.examples.grid import Grid, Position
from jaxform._tiling.examples.passes import Flat, Passes, Wrappers

from . import batches
from .loss import Inputs, Loss, Outcome
from .parameters import Role

# Devices that each need an array of examples larger than this are better left to the compiler.
_LARGEST_GATHERED = 2**20
_WAY_OUT = (
    "So microbatches cannot give the whole batch's answer. Use microbatches=1, or pass "
    "independent=True to treat each microbatch as a batch of its own, and average their losses."
)


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """`count` microbatches, each of which `spread` devices share as the compiler sees fit."""

    count: int
    spread: int = 1

    def __call__(self, loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
        def run(inputs: Inputs) -> Outcome:
            grid = Grid(self.count, math.lcm(self.spread, batches.typed_shards(inputs.batch)))
            passes, structure = _passes(loss, inputs, grid, _tiles(inputs, grid), ())
            return _outcome(passes, structure, inputs, differentiate)

        try:
            return loss.setting.run(run, inputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"{str(error).splitlines()[0]} {_WAY_OUT}") from error


@dataclasses.dataclass(frozen=True)
class OnEachDevice:
    """Each device along `axes` has `count` tiles of its own, and gradients are reduced once."""

    count: int
    axes: batches.Axes

    def __call__(self, loss: Loss, inputs: Inputs, differentiate: bool) -> Outcome:
        """Raises `UnsupportedError` also if the compiler would do better with the whole batch."""
        mesh = jax.sharding.get_abstract_mesh()
        grid = Grid(self.count * math.prod(mesh.shape[axis] for axis in self.axes))
        loss = dataclasses.replace(loss, names=mesh.axis_names)

        def run(inputs: Inputs, tiles: dict[int, Array]) -> Outcome:
            passes, structure = _passes(loss, inputs, grid, tiles, self.axes)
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
        )(inputs, _tiles(inputs, grid))


def _positions(inputs: Inputs) -> dict[int, Position]:
    """Where the examples are, for some of the inputs' leaves."""
    leaves, flags = jax.tree.leaves(inputs.batch), batches.have_examples(inputs.batch)
    return {
        len(inputs.arrays) + i: Position.along(x.shape, 0)
        for i, (x, has_examples) in enumerate(zip(leaves, flags, strict=True))
        if has_examples and x.shape[0] > 1
    }


def _tiles(inputs: Inputs, grid: Grid) -> dict[int, Array]:
    leaves = jax.tree.leaves(inputs)
    return {i: grid.split(leaves[i], position) for i, position in _positions(inputs).items()}


def _passes(
    loss: Loss, inputs: Inputs, grid: Grid, tiles: dict[int, Array], axes: batches.Axes
) -> tuple[Passes, jax.tree_util.PyTreeDef]:
    """The passes, and the structure of their outputs."""
    (leaves, structure), structures = jax.tree.flatten(inputs), []

    def flat(*leaves: Array) -> list[Array]:
        outputs, of_outputs = jax.tree.flatten(loss(structure.unflatten(leaves), cast=False))
        structures.append(of_outputs)
        return outputs

    def cast(fn: Flat, origins: Sequence[int | None]) -> Flat:
        return loss.cast(fn, inputs.scale, tuple("" if i is None else paths[i] for i in origins))

    paths, positions = loss.paths(inputs), _positions(inputs)
    program = loss.autocast.marked(stage(flat, *leaves), leaves, paths).pruned()
    trained = set(loss.layout.pick(Role.TRAINED, range(len(inputs.arrays))))
    facts = [
        Facts(positions[i], is_tiled=True, is_data=True)
        if i in positions
        else Facts(is_weight=not trees.is_key(x) and x is not inputs.key, is_trained=i in trained)
        for i, x in enumerate(leaves)
    ]
    wrappers = Wrappers(cast, loss.setting.settle)
    return Passes(program, facts, grid, leaves, tiles, axes, wrappers), structures[-1]


def _outcome(passes: Passes, structure: PyTree, inputs: Inputs, differentiate: bool) -> Outcome:
    outputs, grads = (
        passes.outputs_and_gradients(inputs.scaled) if differentiate else (passes.outputs(), [])
    )
    return structure.unflatten(outputs), grads
