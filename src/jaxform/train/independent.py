"""`independent=True`: each share of a batch is a batch of its own, and the losses are averaged."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxform import Body, Op, UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.functions import mended, values_of
from jaxform._common.meshes import MeshAxes
from jaxform._common.trees import PyTree, widened
from jaxform.axes import Location

from . import auxiliary, batches
from .loss import Loss, LossInputs, Outcome, Outputs, UnsuitableError
from .microbatches.dealing import Deal
from .parameters import LeafRole

# The model's arrays that are its state, and the model state.
_Mutable = tuple[list[Array], PyTree]


@dataclasses.dataclass(frozen=True)
class Independent:
    """How a batch is shared out.

    Attributes:
        weight: The user's function of a share.
        axes: The mesh's axes that split the batch.
        devices: How a device gets a share of its own: in a `"shard_map"`, which binds the mesh's
            axes, or in a `"vmap"`, which leaves the compiler to split the weights. With None,
            each microbatch is one share, on all the devices.
    """

    microbatches: int
    weight: Callable[[PyTree], Array] | None
    axes: MeshAxes = ()
    devices: str | None = None

    def __call__(self, loss: Loss, inputs: LossInputs, differentiate: bool) -> Outcome:
        run = lambda inputs: _Shares(self, loss, inputs).outcome(differentiate)
        if self.devices != "shard_map":
            return run(inputs)
        whole, mesh = PartitionSpec(), jax.sharding.get_abstract_mesh()
        split = jax.tree.map(lambda x: PartitionSpec(self.axes) if x.shape else whole, inputs.batch)
        specs = LossInputs(whole, split, whole, whole, whole)  # type: ignore[arg-type]
        # Varying types are off, or a model's own loops would have to declare theirs.
        return jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=whole, check_vma=False)(
            inputs
        )


class _BatchShare(NamedTuple):
    """Its number among all the shares, its leaves that hold examples, and its weight."""

    number: Array
    examples: list[Array]
    weight: Array


class _Shares:
    """The work on one batch. A *share* is one device's shard of one microbatch.

    Shares are stacked by microbatch, and then along the axis of the `vmap` over devices.
    """

    def __init__(self, how: Independent, loss: Loss, inputs: LossInputs) -> None:
        self._how, self._loss, self._inputs = how, loss, inputs
        shards = math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in how.axes)
        self._manual = how.axes if how.devices == "shard_map" else ()
        self._lanes = lanes = shards if how.devices == "vmap" else 1
        self._deal = deal = Deal(how.microbatches, 1 if self._manual else shards)
        self._has_siblings = shards > 1 and how.devices is not None
        self._count = how.microbatches * (shards if how.devices else 1)
        self._trained = loss.layout.pick(LeafRole.TRAINED, inputs.arrays)
        self._before = loss.layout.pick(LeafRole.STATE, inputs.arrays), inputs.model_state
        examples, self._rebuild = trees.partition(inputs.batch, batches.is_split)
        pieces = (deal.split(x, Location.along(x.shape, 0)) for x in examples)
        examples = [
            x.reshape(deal.count, lanes, -1, *x.shape[2:]) if lanes > 1 else x[:, None]
            for x in pieces
        ]
        first = lax.axis_index(self._manual) * deal.count if self._manual else 0
        numbers = first + lax.iota(jnp.int32, lanes * deal.count).reshape(lanes, -1).T
        weights = (
            jnp.ones(numbers.shape)
            if how.weight is None
            else lax.map(functools.partial(self._each_lane, self._weight), examples)
        )
        total = self._count if how.weight is None else self._total(weights.sum())
        self._all = _BatchShare(numbers, examples, weights / total)

    def outcome(self, differentiate: bool) -> Outcome:
        first = jax.tree.map(lambda x: x[0, 0], self._all)
        place_gradients = self._loss.context.place_gradients

        def loss_and_aux(*examples: Array) -> list[Array]:
            share = first._replace(examples=[*examples])
            outputs = self._outputs(self._trained, self._before, share, cast=False)
            return [outputs.loss, *jax.tree.leaves(outputs.aux)]

        program = stage(loss_and_aux, *first.examples)
        self._refuse_tables(program, first)
        if self._lanes > 1:
            self._check_lanes(program)
        example_dims = auxiliary.example_dims(program, lambda *xs: loss_and_aux(*xs)[1:])

        def step(carry: tuple[list[Array], _Mutable], shares: _BatchShare) -> tuple[PyTree, PyTree]:
            sums, mutable = carry
            if differentiate:
                grads, each = self._gradients(mutable, shares)
                sums = jax.tree.map(jnp.add, sums, place_gradients(grads))
            else:
                each = self._scaled(self._trained, mutable, shares)[1]
            mutable = jax.tree.map(_merge_copies, mutable, (each.changed, each.model_state))
            return (sums, mutable), (widened(each.loss), each.aux)

        def agreed(old: Array, new: Array) -> Array:
            return (
                new if trees.is_key(new) else _merge_copies(old, lax.all_gather(new, self._manual))
            )

        zeros = (
            place_gradients([widened(jnp.zeros_like(x)) for x in self._trained])
            if differentiate
            else []
        )
        (grads, mutable), (losses, auxes) = lax.scan(step, (zeros, self._before), self._all)
        mutable = jax.tree.map(agreed, self._before, mutable) if self._manual else mutable
        leaves, structure = jax.tree.flatten(auxes)
        aux = structure.unflatten(map(self._combine_shares, leaves, example_dims))
        return Outputs(self._combine_shares(losses, None), aux, *mutable), self._total(grads)

    def _scaled(
        self, trained: list[Array], mutable: _Mutable, shares: _BatchShare
    ) -> tuple[Array, Outputs]:
        each = self._each_lane(functools.partial(self._outputs, trained, mutable), shares)
        return self._inputs.scaled(jnp.sum(widened(each.loss) * shares.weight)), each

    def _gradients(self, mutable: _Mutable, shares: _BatchShare) -> tuple[list[Array], Outputs]:
        """A share of no weight adds nothing, though its mean over nothing is NaN."""
        is_empty, filled = shares.weight == 0, shares
        if self._lanes > 1 and self._how.weight:  # The lanes' gradients are added inside matmuls.
            fullest = jnp.argmax(shares.weight)
            fill = lambda x: jnp.where(
                lax.expand_dims(is_empty, range(1, x.ndim)), x[fullest][None], x
            )
            filled = shares._replace(examples=[*map(fill, shares.examples)])
        grads, each = jax.grad(self._scaled, has_aux=True)(self._trained, mutable, filled)
        if filled is not shares:
            again = lambda _: self._scaled(self._trained, mutable, shares)[1]
            each = mended(is_empty.any(), again, each)
        return [jnp.where(is_empty.all(), 0, widened(g)) for g in grads], each

    def _each_lane(self, fn: Callable[[PyTree], PyTree], lanes: PyTree) -> PyTree:
        if self._lanes > 1:
            return jax.vmap(fn, spmd_axis_name=self._how.axes)(lanes)
        return jax.tree.map(lambda x: x[None], fn(jax.tree.map(lambda x: x[0], lanes)))

    def _total(self, tree: PyTree) -> PyTree:
        return lax.psum(tree, self._manual) if self._manual else tree

    def _weight(self, examples: list[Array]) -> Array:
        weight = self._how.weight and self._how.weight(self._rebuild(examples))
        if weight is None or jnp.ndim(weight):
            raise TypeError(f"weight must give one number for a batch, not {weight!r}.")
        return jnp.asarray(weight, jnp.float32)

    def _outputs(
        self, trained: list[Array], mutable: _Mutable, share: _BatchShare, cast: bool = True
    ) -> Outputs:
        layout, inputs = self._loss.layout, self._loss.with_trained(self._inputs, trained)
        arrays = layout.put(LeafRole.STATE, mutable[0], inputs.arrays)
        key = None if inputs.key is None else jax.random.fold_in(inputs.key, share.number)
        for_share = (
            layout.for_device(arrays, share.number // self._deal.count)
            if self._has_siblings
            else arrays
        )
        inputs = LossInputs(for_share, self._rebuild(share.examples), mutable[1], key, inputs.scale)
        call = functools.partial(self._loss, cast=cast)
        outputs = call(inputs) if self._lanes > 1 else self._loss.context.run(call, inputs)
        # A stream's key was changed only for this call.
        kept = zip(outputs.changed, mutable[0], layout.pick(LeafRole.STATE, for_share), strict=True)
        return outputs._replace(
            changed=[new if varied is old else old for new, old, varied in kept]
        )

    def _check_lanes(self, program: Body) -> None:
        """Raise `UnsuitableError` unless a share's program can be mapped over the devices.

        It cannot if it splits its own arrays along the batch's axes, or a primitive has no rule.
        """
        lanes = [x[0] for x in self._all.examples]
        try:
            stage(lambda: self._each_lane(lambda examples: program(*examples), lanes))
        except (ValueError, NotImplementedError) as error:
            raise UnsuitableError(str(error)) from error

    def _refuse_tables(self, program: Body, share: _BatchShare) -> None:
        """An array that the batch's other arrays index is a table, or links examples together."""
        graph = values_of(stage(lambda *xs: program(*xs)[0], *share.examples))
        positions = {value: i for i, value in enumerate(graph.inputs)}
        from_batch = set(graph.inputs)
        for node in graph.nodes:
            if from_batch.isdisjoint(node.inputs):
                continue
            from_batch.update(node.outputs)
            position = positions.get(node.inputs[0])
            if position is None:
                continue
            if node.op.primitive.name == "sharding_constraint":
                positions[node.outputs[0]] = position
            elif _looks_up_rows(node.op) and node.inputs[1] in from_batch:
                named = jax.tree.leaves_with_path(self._inputs.batch)
                paths = [path for path, x in named if batches.is_split(x)]
                raise UnsupportedError(
                    f"batch{jax.tree_util.keystr(paths[position])} is used as a table at "
                    f"{node.op.source}, but independent=True would cut it into shares. Close over "
                    "it, or put it in the model state."
                )

    def _combine_shares(self, each: Array, axis: int | None) -> Array:
        """The value for the whole batch, from those of this device's shares."""
        if axis is not None:
            pieces = lax.collapse(jnp.moveaxis(each, 1, axis + 1), axis + 1, axis + 3)
            length = pieces.shape[axis + 1] * self._deal.count
            rows = self._deal.join(pieces, Location(axis + 1 - pieces.ndim, 1, length, 1))
            return (
                lax.all_gather(rows, self._manual, axis=axis, tiled=True) if self._manual else rows
            )
        if trees.is_key(each):
            raise TypeError("Random keys in aux cannot be combined. Return jax.random.key_data.")
        if not trees.is_inexact(each):
            return self._total(each.sum((0, 1), dtype=jnp.result_type(int))).astype(each.dtype)
        weights = lax.expand_dims(self._all.weight, range(2, each.ndim)).astype(widened(each).dtype)
        terms = jnp.where(weights != 0, widened(each) * weights, 0)
        return self._total(terms.sum((0, 1))).astype(each.dtype)


def _looks_up_rows(op: Op) -> bool:
    """Whether it is `table[indices]`. With two indices, it may be `logits[arange(n), labels]`."""
    if op.primitive.name != "gather":
        return False
    return tuple(op.params["dimension_numbers"].start_index_map) == (0,)


def _merge_copies(old: Array, copies: Array) -> Array:
    """One value for the devices' copies of some state. One that none has changed keeps its bits."""
    if len(copies) == 1 or trees.is_key(copies):
        return copies[0]
    if not trees.is_inexact(copies):
        return copies.max(0)
    return jnp.where((copies != old[None]).any(), widened(copies).mean(0).astype(old.dtype), old)
