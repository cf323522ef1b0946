"""The two ways to get a whole batch's loss and gradient from microbatches of its examples.

`Microbatches` runs them in turn, and leaves any mesh to the compiler. `OnEachDevice` gives each
device microbatches of its own. Both trace the loss once, on the whole batch, and hand that program
to `Passes`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxform import Body, Op, UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.meshes import MeshAxes
from jaxform.axes import Location

from .. import batches
from ..loss import Loss, LossInputs, Outcome, UnsuitableError
from ..parameters import LeafRole
from .dealing import Deal
from .passes import Flat, Numbered, Passes, Wrappers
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

    def __call__(self, loss: Loss, inputs: LossInputs, differentiate: bool) -> Outcome:
        def run(inputs: LossInputs) -> Outcome:
            spread = math.lcm(self.spread, batches.typed_shards(inputs.batch))
            deal = Deal(self.count, spread)
            traced = _TracedLoss(loss, inputs)
            passes = traced.passes(deal, _pieces(inputs, deal), axes=())
            return traced.outcome(passes, differentiate)

        try:
            return loss.context.run(run, inputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"{str(error).splitlines()[0]} {_WAY_OUT}") from error


@dataclasses.dataclass(frozen=True)
class OnEachDevice:
    """Each device along `axes` has `count` microbatches, and gradients are reduced once."""

    count: int
    axes: MeshAxes

    def __call__(self, loss: Loss, inputs: LossInputs, differentiate: bool) -> Outcome:
        """Raises `UnsuitableError` if the program shows that the compiler must split the work."""
        mesh = jax.sharding.get_abstract_mesh()
        device_count = math.prod(mesh.shape[axis] for axis in self.axes)
        deal = Deal(self.count * device_count)
        # In the `shard_map`, a collective in the loss would otherwise span the devices.
        loss = dataclasses.replace(loss, names=mesh.axis_names)

        def run(inputs: LossInputs, pieces: Numbered) -> Outcome:
            traced = _TracedLoss(loss, inputs)
            if _names_shardings(traced.program):
                raise UnsuitableError("The loss says itself how its arrays are split.")
            try:
                passes = traced.passes(deal, pieces, self.axes)
                if self.count == 1 and _is_wasteful(passes):
                    raise UnsuitableError("The devices need too much of one another's examples.")
                return traced.outcome(passes, differentiate)
            except (UnsupportedError, NotImplementedError) as error:
                # The policy refuses how the examples are mixed, or JAX lacks a rule for a piece.
                raise UnsuitableError(str(error)) from error

        whole, split = PartitionSpec(), PartitionSpec(self.axes)
        # Varying types are off, or a model's own loops would have to declare theirs.
        on_each_device = jax.shard_map(
            run, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False
        )
        return on_each_device(inputs, _pieces(inputs, deal))


class _TracedLoss:
    """The loss on the whole batch, in the dtypes that it was written in.

    Attributes:
        program: From the leaves of the `LossInputs` to those of the `Outputs`, with the loss first.
    """

    def __init__(self, loss: Loss, inputs: LossInputs) -> None:
        leaves, structure = jax.tree.flatten(inputs)

        def flat(*leaves: Array) -> list[Array]:
            outputs = loss(structure.unflatten(leaves), cast=False)
            self._output_structure = jax.tree.structure(outputs)
            return jax.tree.leaves(outputs)

        self._loss, self._inputs, self._paths = loss, inputs, loss.paths(inputs)
        # A pass has only a part of the program, so matmuls are judged while it is still whole.
        tagged = loss.autocast.tag_matmuls(stage(flat, *leaves), leaves, self._paths)
        self.program = tagged.pruned()

    def passes(self, deal: Deal, pieces: Numbered, axes: MeshAxes) -> Passes:
        inputs, of_batch = self._inputs, _batch_positions(self._inputs)

        def cast(fn: Flat, origins: Sequence[int | None]) -> Flat:
            def data(*leaves: Array) -> list[Array]:
                """The batch and its pieces, and the microbatch's number, which comes last."""
                pairs = zip(leaves, origins, strict=True)
                return [*(x for x, origin in pairs if origin in of_batch), leaves[-1]]

            paths = tuple("" if i is None else self._paths[i] for i in origins)
            return self._loss.cast(fn, data, inputs.scale, paths)

        facts = seeded(self.program, self._facts(), of_batch, deal)
        wrappers = Wrappers(cast, self._loss.context.place_gradients)
        return Passes(self.program, facts, deal, jax.tree.leaves(inputs), pieces, axes, wrappers)

    def outcome(self, passes: Passes, differentiate: bool) -> Outcome:
        if differentiate:
            outputs, grads = passes.outputs_and_gradients(self._inputs.scaled)
        else:
            outputs, grads = passes.outputs(), []
        return self._output_structure.unflatten(outputs), grads

    def _facts(self) -> list[Fact]:
        """Those of the program's inputs, before `seeded` finds which of them hold examples."""
        inputs = self._inputs
        trained = set(self._loss.layout.pick(LeafRole.TRAINED, range(len(inputs.arrays))))
        facts = []
        for i, leaf in enumerate(jax.tree.leaves(inputs)):
            is_key = trees.is_key(leaf) or leaf is inputs.key
            facts.append(Fact(Notes(is_weight=not is_key), is_differentiated=i in trained))
        return facts


def _is_wasteful(passes: Passes) -> bool:
    """Whether the compiler, given the whole batch, would need less work or memory."""
    return passes.repeats_network or passes.largest_whole > _LARGEST_GATHERED


def _batch_positions(inputs: LossInputs) -> range:
    """The positions of the batch's leaves among those of all the inputs."""
    first = len(inputs.arrays)
    return range(first, first + len(jax.tree.leaves(inputs.batch)))


def _pieces(inputs: LossInputs, deal: Deal) -> Numbered:
    """Each array of the batch, cut into microbatches. XLA drops any that is not read."""
    leaves, pieces = jax.tree.leaves(inputs), {}
    for i in _batch_positions(inputs):
        array = leaves[i]
        if array.ndim and len(array) > 1:
            pieces[i] = deal.split(array, Location.along(array.shape, 0))
    return pieces


def _names_shardings(body: Body) -> bool:
    """Whether the loss places its own arrays on the mesh, which a `shard_map` forbids."""
    return any(_places_arrays(op) or any(map(_names_shardings, op.bodies)) for op in body.ops)


def _places_arrays(op: Op) -> bool:
    if op.primitive.name in ("sharding_constraint", "shard_map"):
        return True
    # These are parameters of `device_put` and of `jit`.
    listed = (op.params.get(name, ()) for name in ("devices", "in_shardings", "out_shardings"))
    return any(isinstance(x, NamedSharding) for shardings in listed for x in shardings)
