"""The gradient of a whole batch, from its microbatches on each device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxform._common import trees

from .state import TrainState


class Outcome(NamedTuple):
    """`mutable` is the model's arrays that are not trained, and the model state."""

    loss: jax.Array
    grads: Any
    aux: Any
    mutable: tuple[list[Any], Any]


def _wide(x: Any) -> Any:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if trees.is_inexact(x) else x


@dataclasses.dataclass(frozen=True)
class Gradients:
    """It runs on each device's shard, with `axes` bound. No value has a varying type."""

    loss_fn: Callable[..., Any]
    has_aux: bool
    axes: tuple[Any, ...]
    shards: int
    microbatches: int

    def __call__(self, state: TrainState, trainable: Any, batch: Any, key: Any) -> Outcome:
        before = state._layout.split(jax.tree.leaves(state._view))[1], state.model_state
        one = jax.grad(functools.partial(self._scaled_loss, state, key), has_aux=True)

        def accumulate(carry: Any, item: Any) -> tuple[Any, Any]:
            grads, (mutable, outputs) = one(trainable, carry[1], *item)
            return (jax.tree.map(lambda t, g: t + _wide(g), carry[0], grads), mutable), outputs

        if self.microbatches == 1:
            grads, (mutable, outputs) = one(trainable, before, batch, 0)
            grads, outputs = jax.tree.map(_wide, grads), jax.tree.map(lambda x: x[None], outputs)
        else:
            parts = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, *x.shape[1:]), batch)
            zeros = jax.tree.map(lambda x: _wide(jnp.zeros_like(x)), trainable)
            items = parts, jnp.arange(self.microbatches)
            (grads, mutable), outputs = lax.scan(accumulate, (zeros, before), items)

        def aux_of(batch: Any) -> Any:
            return self._scaled_loss(state, key, trainable, before, batch, 0)[1][1][1]

        losses, auxes = outputs
        leaves, structure = jax.tree.flatten(auxes)
        aux = structure.unflatten(
            map(self._combine, leaves, self._example_axes(auxes, batch, aux_of))
        )
        if self.shards > 1:
            grads = lax.psum(grads, self.axes)
            mutable = jax.tree.map(self._agree, before, mutable)
        if state.loss_scale is not None:
            grads = state.loss_scale.unscale(grads)
        return Outcome(self._combine(losses, None), grads, aux, mutable)

    def _scaled_loss(
        self, state: TrainState, key: Any, trainable: Any, mutable: Any, batch: Any, part: Any
    ) -> tuple[jax.Array, Any]:
        layout, (rest, model_state) = state._layout, mutable
        shard = lax.axis_index(self.axes) if self.shards > 1 else 0
        arrays = layout.join(trainable, rest)
        model = layout.build(layout.for_shard(arrays, shard) if self.shards > 1 else arrays)
        options = {}
        if key is not None:
            options["key"] = jax.random.fold_in(key, shard * self.microbatches + part)
        if model_state is not None:
            options["model_state"] = model_state
        result = self.loss_fn(model, batch, **options)
        if model_state is not None:
            result, new = _pair(result, "(result, new_model_state), since init had a model_state")
            model_state = _like(model_state, new)
        loss, aux = (
            _pair(result, "(loss, aux), since has_aux=True") if self.has_aux else (result, None)
        )
        if not trees.is_inexact(loss) or loss.shape:
            got = jax.tree.map(lambda x: jax.typeof(x) if trees.is_array(x) else x, loss)
            raise TypeError(
                f"The loss must be a floating-point scalar, the mean over the batch, not {got}. "
                "To return more, pass has_aux=True."
            )
        # Each part adds its share of the mean, so a scale means the same however a batch is cut.
        share = _wide(loss) / (self.shards * self.microbatches)
        scaled = share if state.loss_scale is None else state.loss_scale.scale(share)
        mutable = layout.split(layout.after_call(model, arrays))[1], model_state
        return scaled, (mutable, (_wide(loss), jax.tree.map(jnp.asarray, aux)))

    def _example_axes(self, auxes: Any, batch: Any, aux_of: Callable[[Any], Any]) -> list[Any]:
        """For each auxiliary output, the axis that grows with the batch, or None."""
        shapes = [x.shape[1:] for x in jax.tree.leaves(auxes)]
        if self.shards * self.microbatches == 1 or not any(shapes):
            return [None] * len(shapes)
        size = jax.tree.leaves(batch)[0].shape[0] // self.microbatches
        larger = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((2 * size, *x.shape[1:]), x.dtype), batch
        )
        try:
            grown = jax.tree.leaves(jax.eval_shape(aux_of, larger))
        except Exception:  # The loss is written for one size of batch, so go by that size.
            return [shape.index(size) if size in shape else None for shape in shapes]
        return [
            next((i for i, d in enumerate(shape) if d != x.shape[i]), None)
            for shape, x in zip(shapes, grown, strict=True)
        ]

    def _combine(self, parts: jax.Array, axis: int | None) -> jax.Array:
        """The value for the whole batch, from those of this shard's microbatches."""
        if self.shards * self.microbatches == 1:
            return parts[0]
        if axis is not None:
            rows = lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)
            return (
                lax.all_gather(rows, self.axes, axis=axis, tiled=True) if self.shards > 1 else rows
            )
        if trees.is_key(parts):
            raise TypeError("Random keys in aux cannot be combined. Return jax.random.key_data.")
        total = _wide(parts).sum(0)
        total = lax.psum(total, self.axes) if self.shards > 1 else total
        if trees.is_inexact(parts):
            total = total / (self.shards * self.microbatches)
        return total.astype(parts.dtype)

    def _agree(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """One value for all the devices' copies. One that none has changed keeps its bits."""
        if new is old:
            return old
        if trees.is_key(new):
            data = lax.pmax(jax.random.key_data(new), self.axes)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        if not trees.is_inexact(new):
            return lax.pmax(new, self.axes)
        total, changed = lax.psum((_wide(new), jnp.float32(jnp.any(new != old))), self.axes)
        return jnp.where(changed > 0, (total / self.shards).astype(old.dtype), old)


def _pair(result: Any, expected: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The loss function must return {expected}, not {jax.tree.structure(result)}."
        )
    return result


def _like(old: Any, new: Any) -> Any:
    """A new model state, checked against the old one and in its dtypes."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        raise TypeError(
            f"The loss function was given a model_state like {jax.tree.structure(old)}, "
            f"but returned one like {jax.tree.structure(new)}. It must return "
            "(loss, new_model_state), or ((loss, aux), new_model_state) with has_aux."
        )

    def conform(path: Any, before: Any, after: Any) -> Any:
        if jnp.shape(after) != before.shape:
            raise TypeError(
                f"The loss function changed the shape of model_state{jax.tree_util.keystr(path)} "
                f"from {before.shape} to {jnp.shape(after)}."
            )
        return after if trees.is_key(before) else jnp.asarray(after, before.dtype)

    return jax.tree.map_with_path(conform, old, new)
