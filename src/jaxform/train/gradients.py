"""The loss and gradient of a whole batch, from its microbatches on each device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._common import trees
from jaxform._common.trees import PyTree

from . import batches
from .layout import Role
from .loss import Inputs, Loss, Means
from .state import TrainState

# The model's arrays that are its state, and the model state.
Mutable = tuple[list[Array], PyTree]


class Outcome(NamedTuple):
    loss: Array
    grads: list[Array]
    aux: PyTree
    mutable: Mutable


class _Part(NamedTuple):
    """A microbatch: its number, its leaves that hold examples, and its weight if it has one."""

    number: Array | int
    examples: list[Array]
    weight: Array | None = None


def wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if trees.is_inexact(x) else x


@dataclasses.dataclass(frozen=True)
class Parts:
    """How a batch is cut.

    Attributes:
        axes: The bound axes along which each device runs by itself. No value has a varying type.
        shards: How many devices that makes.
        spread: How many pieces an array of examples is in, where the loss sees it whole.
        weight: The user's function of a part.
    """

    axes: batches.Axes
    shards: int
    spread: int
    microbatches: int
    weight: Callable[[PyTree], Array] | None

    @property
    def count(self) -> int:
        return self.shards * self.microbatches

    def total(self, x: PyTree) -> PyTree:
        return lax.psum(x, self.axes) if self.shards > 1 else x


class Gradients:
    """The work on one batch. `settle` puts trained arrays' gradients where they belong."""

    def __init__(
        self,
        loss: Loss,
        parts: Parts,
        state: TrainState,
        batch: PyTree,
        key: Array | None,
        settle: Callable[[list[Array]], list[Array]],
    ) -> None:
        self._loss, self._parts, self._state, self._key = loss, parts, state, key
        self._settle, self._layout = settle, state._layout
        self._before = self._layout.pick(Role.STATE, state._arrays), state.model_state
        examples, self._rebuild = trees.partition(batch, batches.is_split)
        self._all = _Part(0, examples)
        if parts.microbatches > 1:
            cut = [batches.in_parts(x, parts.microbatches, parts.spread) for x in examples]
            self._all = _Part(jnp.arange(parts.microbatches), cut)
        self._means: Means | None = None
        if parts.count > 1 and parts.weight is not None:
            weights = self._each(self._weight)
            self._all = self._all._replace(weight=weights / self._mean(weights))
        elif parts.microbatches > 1:
            trained = self._layout.pick(Role.TRAINED, state._arrays)
            counts = self._each(lambda part: loss.counts(self._inputs(trained, self._before, part)))
            means = [*map(self._mean, counts)]
            self._means = (lambda _: means) if means else None
        elif parts.shards > 1:
            self._means = lambda own: [*map(self._mean, own())]

    def __call__(self, trained: list[Array], *, differentiate: bool = True) -> Outcome:
        def one(mutable: Mutable, part: _Part) -> tuple[list[Array], tuple[Mutable, PyTree]]:
            if not differentiate:
                return [], self._scaled(trained, mutable, part)[1]
            grads, rest = jax.grad(self._scaled, has_aux=True)(trained, mutable, part)
            return self._settle([_unless_empty(part, wide(g)) for g in grads]), rest

        def accumulate(carry: tuple[list[Array], Mutable], part: _Part) -> tuple[PyTree, PyTree]:
            grads, (mutable, outputs) = one(carry[1], part)
            return (jax.tree.map(jnp.add, carry[0], grads), mutable), outputs

        if self._parts.microbatches == 1:
            grads, (mutable, outputs) = one(self._before, self._all)
            outputs = jax.tree.map(lambda x: x[None], outputs)
        else:
            zeros = self._settle([wide(jnp.zeros_like(x)) for x in trained]) * differentiate
            (grads, mutable), outputs = lax.scan(accumulate, (zeros, self._before), self._all)
        losses, auxes = outputs
        leaves, structure = jax.tree.flatten(auxes)
        aux = structure.unflatten(map(self._combine, leaves, self._example_axes(leaves, trained)))
        grads = self._parts.total(grads)
        if self._parts.shards > 1:
            mutable = jax.tree.map(self._agree, self._before, mutable)
        if self._state.loss_scale is not None:
            grads = self._state.loss_scale.unscale(grads)
        return Outcome(self._combine(losses, None), [g.conj() for g in grads], aux, mutable)

    def _each(self, fn: Callable[[_Part], PyTree]) -> PyTree:
        return fn(self._all) if self._parts.microbatches == 1 else lax.map(fn, self._all)

    def _mean(self, each: Array) -> Array:
        own = each.astype(jnp.float32)
        return (
            self._parts.total(own.sum(0) if self._parts.microbatches > 1 else own)
            / self._parts.count
        )

    def _weight(self, part: _Part) -> Array:
        weight = self._parts.weight and self._parts.weight(self._rebuild(part.examples))
        if weight is None or jnp.ndim(weight):
            raise TypeError(f"weight must give one number for a batch, not {weight!r}.")
        return jnp.asarray(weight, jnp.float32)

    def _inputs(self, trained: list[Array], mutable: Mutable, part: _Part) -> Inputs:
        layout, parts, key = self._layout, self._parts, self._key
        arrays = layout.put(Role.TRAINED, trained, self._state._arrays)
        arrays = layout.put(Role.STATE, mutable[0], arrays)
        shard = lax.axis_index(parts.axes) if parts.shards > 1 else None
        if key is not None:
            first = 0 if shard is None else shard * parts.microbatches
            key = jax.random.fold_in(key, first + part.number)
        return Inputs(arrays, self._rebuild(part.examples), mutable[1], key, shard)

    def _scaled(
        self, trained: list[Array], mutable: Mutable, part: _Part
    ) -> tuple[Array, tuple[Mutable, PyTree]]:
        inputs, scale = self._inputs(trained, mutable, part), self._state.loss_scale
        loss, aux, changed, model_state = self._loss(inputs, self._means, self._parts.count)
        # Each part adds its share of the mean, so a scale means the same however a batch is cut.
        share = wide(loss) * (1 if part.weight is None else part.weight) / self._parts.count
        new = changed, model_state
        return share if scale is None else scale.scale(share), (new, (wide(loss), aux))

    def _example_axes(self, auxes: Sequence[Array], trained: list[Array]) -> list[int | None]:
        """For each auxiliary output, the axis that grows with the batch, or None."""
        shapes = [x.shape[1:] for x in auxes]
        if self._parts.count == 1 or not any(shapes):
            return [None] * len(shapes)
        examples, stacked = self._all.examples, self._parts.microbatches > 1
        size = examples[0].shape[stacked]
        larger = [
            jax.ShapeDtypeStruct((2 * size, *x.shape[1 + stacked :]), x.dtype) for x in examples
        ]
        aux_of = lambda xs: self._scaled(trained, self._before, _Part(0, xs))[1][1][1]
        try:
            grown = jax.tree.leaves(jax.eval_shape(aux_of, larger))
        except Exception:  # The loss is written for one size of batch, so go by that size.
            return [shape.index(size) if size in shape else None for shape in shapes]
        return [
            next((i for i, d in enumerate(shape) if d != x.shape[i]), None)
            for shape, x in zip(shapes, grown, strict=True)
        ]

    def _combine(self, each: Array, axis: int | None) -> Array:
        """The value for the whole batch, from those of this shard's microbatches."""
        parts = self._parts
        if parts.count == 1:
            return each[0]
        if axis is not None:
            rows = batches.from_parts(each, axis, parts.spread)
            is_whole = parts.shards == 1
            return rows if is_whole else lax.all_gather(rows, parts.axes, axis=axis, tiled=True)
        if trees.is_key(each):
            raise TypeError("Random keys in aux cannot be combined. Return jax.random.key_data.")
        if not trees.is_inexact(each):
            return parts.total(each.sum(0, dtype=jnp.result_type(int))).astype(each.dtype)
        terms = wide(each)
        if self._all.weight is not None:
            weights = self._all.weight.reshape(-1, *[1] * (each.ndim - 1)).astype(terms.dtype)
            terms = jnp.where(weights != 0, terms * weights, 0)
        return (parts.total(terms.sum(0)) / parts.count).astype(each.dtype)

    def _agree(self, old: Array, new: Array) -> Array:
        """One value for all the devices' copies. One that none has changed keeps its bits."""
        axes = self._parts.axes
        if new is old:
            return old
        if trees.is_key(new):
            data = lax.pmax(jax.random.key_data(new), axes)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        if not trees.is_inexact(new):
            return lax.pmax(new, axes)
        total, changed = lax.psum((wide(new), jnp.float32(jnp.any(new != old))), axes)
        return jnp.where(changed > 0, (total / self._parts.shards).astype(old.dtype), old)


def _unless_empty(part: _Part, grad: Array) -> Array:
    """The mean over nothing is NaN."""
    return grad if part.weight is None else jnp.where(part.weight != 0, grad, 0)
