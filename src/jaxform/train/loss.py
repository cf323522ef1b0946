"""Calling the user's loss function on one part of a batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Body, stage
from jaxform._common import trees
from jaxform._common.functions import warn
from jaxform._common.trees import PyTree

from . import batches
from .counts import Counts
from .layout import Layout, Role
from .weighing import Weigh, own_counts

Function = Callable[..., PyTree]
# Gives the mean of each count over the parts. Its argument computes this part's counts.
Means = Callable[[Callable[[], list[Array]]], Sequence[Array]]


class Inputs(NamedTuple):
    """`shard` is the device's number, where each runs by itself."""

    arrays: list[Array]
    batch: PyTree
    model_state: PyTree
    key: Array | None
    shard: Array | None


class Outputs(NamedTuple):
    """`changed` is the model's arrays that are its state."""

    loss: Array
    aux: PyTree
    changed: list[Array]
    model_state: PyTree


class Setting:
    """What goes around the user's code. On one device, or on each by itself, nothing does."""

    def run(self, fn: Callable[[Inputs], PyTree], inputs: Inputs) -> PyTree:
        return fn(inputs)

    def call(self, fn: Function, model: PyTree, batch: PyTree, **options: PyTree) -> PyTree:
        """Call the loss function, within autocast."""
        return fn(model, batch, **options)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss as a function of arrays.

    Attributes:
        cast: Applies autocast.
    """

    fn: Function
    has_aux: bool
    cast: Callable[[Function], Function]
    layout: Layout
    setting: Setting

    def __call__(self, inputs: Inputs, means: Means | None, parts: int) -> Outputs:
        """With `means`, the part is weighted by the counts that it divides by."""

        def analyse(*given: PyTree) -> tuple[Counts, Sequence[Array]]:
            counts = _analysed(*given)
            return counts, means(lambda: own_counts(counts, given[-1])) if means else ()

        def weighed(model: PyTree, batch: PyTree, **options: PyTree) -> PyTree:
            weigh = Weigh(functools.partial(analyse, batch, options.get("key")), parts)
            return weigh(self._copied)(model, batch, **options)

        fn = weighed if means else self.fn
        if means or type(self.setting) is not Setting:  # `keep` needs the parameters' names.
            fn = functools.wraps(self.fn, updated=())(functools.partial(self.setting.call, fn))
        return self.setting.run(functools.partial(self._run, fn), inputs)

    def counts(self, inputs: Inputs) -> list[Array]:
        """What this part's loss and auxiliary outputs are means over."""
        return self.setting.run(self._counts, inputs)

    def _counts(self, inputs: Inputs) -> list[Array]:
        model, options = self._arguments(inputs)
        call = lambda model, batch, options: self._copied(model, batch, **options)
        program = stage(call, model, inputs.batch, options)
        counts = _analysed(inputs.batch, inputs.key, program, program.arguments)
        return own_counts(counts, program.arguments)

    def _copied(self, model: PyTree, batch: PyTree, **options: PyTree) -> PyTree:
        """With a value of its own for each scalar result, so that one can change alone."""
        result = self.fn(model, batch, **options)
        loss, aux, model_state = self._unpacked(result, "model_state" in options)
        is_scalar = lambda x: trees.is_inexact(x) and not x.shape
        loss, aux = jax.tree.map(lambda x: jnp.copy(x) if is_scalar(x) else x, (loss, aux))
        result = (loss, aux) if self.has_aux else loss
        return (result, model_state) if "model_state" in options else result

    def _arguments(self, inputs: Inputs) -> tuple[PyTree, dict[str, PyTree]]:
        arrays, shard = inputs.arrays, inputs.shard
        model = self.layout.build(arrays if shard is None else self.layout.for_shard(arrays, shard))
        # An NNX module can be changed only in the trace that built it.
        options = {"key": inputs.key, "model_state": jax.tree.map(lambda x: x, inputs.model_state)}
        return model, {name: x for name, x in options.items() if x is not None}

    def _run(self, fn: Function, inputs: Inputs) -> Outputs:
        model, options = self._arguments(inputs)
        result = self.cast(fn)(model, inputs.batch, **options)
        loss, aux, model_state = self._unpacked(result, "model_state" in options)
        changed = self.layout.pick(Role.STATE, self.layout.after_call(model, inputs.arrays))
        aux = jax.tree.map(jnp.asarray, aux)
        return Outputs(loss, aux, changed, _like(inputs.model_state, model_state))

    def _unpacked(self, result: PyTree, has_state: bool) -> tuple[Array, PyTree, PyTree]:
        model_state = aux = None
        if has_state:
            wanted = "(result, new_model_state), since init had a model_state"
            result, model_state = _pair(result, wanted)
        if self.has_aux:
            result, aux = _pair(result, "(loss, aux), since has_aux=True")
        if not trees.is_inexact(result) or result.shape:
            got = jax.tree.map(lambda x: jax.typeof(x) if trees.is_array(x) else x, result)
            raise TypeError(
                f"The loss must be a floating-point scalar, the mean over the batch, not {got}. "
                "To return more, pass has_aux=True."
            )
        return result, aux, model_state


def _analysed(batch: PyTree, key: Array | None, body: Body, args: Sequence[Array]) -> Counts:
    leaves = jax.tree.leaves(batch)
    split = {id(x) for x in leaves if batches.is_split(x)}
    shared = {*map(id, leaves), id(key)} - split
    positions = ([i for i, x in enumerate(args) if id(x) in ids] for ids in (split, shared))
    counts = Counts(body, *positions)
    if counts.doubt:
        warn(
            f"TrainStep averages the losses of a batch's parts, but at {counts.doubt} the loss "
            "uses a total over the examples, so that average may not be the whole batch's loss. "
            "Pass weight=, a function that gives what a batch's loss is a mean over. To accept "
            "the plain average, pass weight=lambda batch: 1."
        )
    elif counts.aux_doubt:
        warn(
            f"At {counts.aux_doubt} an output is made from a masked mean, as a perplexity is. "
            "TrainStep averages it over the parts of a batch, which does not give the whole "
            "batch's value. Return the mean itself, and apply the function after the step."
        )
    return counts


def _pair(result: PyTree, expected: str) -> Sequence[PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The loss function must return {expected}, not {jax.tree.structure(result)}."
        )
    return result


def _like(old: PyTree, new: PyTree) -> PyTree:
    """A new model state, checked against the old one and in its dtypes."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        raise TypeError(
            f"The loss function was given a model_state like {jax.tree.structure(old)}, "
            f"but returned one like {jax.tree.structure(new)}. It must return "
            "(loss, new_model_state), or ((loss, aux), new_model_state) with has_aux."
        )

    def conform(path: tuple, before: Array, after: Array) -> Array:
        if jnp.shape(after) != before.shape:
            raise TypeError(
                f"The loss function changed the shape of model_state{jax.tree_util.keystr(path)} "
                f"from {before.shape} to {jnp.shape(after)}."
            )
        return after if trees.is_key(before) else jnp.asarray(after, before.dtype)

    return jax.tree.map_with_path(conform, old, new)
