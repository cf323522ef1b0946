"""What a training step takes and returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxform import LossScale
from jaxform._common.trees import PyTree

from . import parameters
from .parameters import LeafRole, ModelLayout

_FIELDS = ("params", "opt_state", "loss_scale", "model_state", "key", "step", "stalled")


@jax.tree_util.register_pytree_with_keys_class
class TrainState:
    """All that changes in training. `TrainStep.init` makes one.

    It is an immutable pytree whose leaves are all arrays, even if the model's are not, so it
    can be saved with Orbax or carried through a `scan`.

    Attributes:
        params: The model, of the type that `init` was given. An NNX model is a new copy each time.
        opt_state: The optimiser's state.
        loss_scale: A `LossScale`, or None if the loss is not scaled.
        model_state: What `init` was given, as the loss function has updated it.
        key: The source of the next step's random keys, or None.
        step: How many steps have been taken, skipped ones included.
        stalled: How many steps in a row were skipped although the scale could go no lower.
    """

    opt_state: PyTree
    loss_scale: LossScale | None
    model_state: PyTree
    key: jax.Array | None
    step: jax.Array
    stalled: jax.Array
    _layout: ModelLayout
    _view: PyTree

    @property
    def params(self) -> PyTree:
        return self._layout.build(self._arrays)

    @property
    def _arrays(self) -> list[jax.Array]:
        return self._layout.view.flatten_up_to(self._view)

    def _with_arrays(self, arrays: Sequence[PyTree]) -> TrainState:
        return self._but(_view=self._layout.view.unflatten(arrays))

    def _with_frozen(self, frozen: Sequence[jax.Array | None]) -> TrainState:
        arrays = self._layout.put(LeafRole.FROZEN, frozen, self._arrays) if frozen else None
        return self if arrays is None else self._with_arrays(arrays)

    def _without_frozen(self) -> tuple[TrainState, list[jax.Array]]:
        """What a step donates, and what it only reads."""
        if LeafRole.FROZEN not in self._layout.roles:
            return self, []
        frozen = self._layout.pick(LeafRole.FROZEN, self._arrays)
        return self._with_frozen([None] * len(frozen)), frozen

    def replace(self, **changes: PyTree) -> TrainState:
        """A state with some attributes changed. The next step donates the new arrays too.

        The optimiser's own copies of the parameters, such as Lookahead's slow weights, take the
        new value of each element that changes.
        """
        if unknown := sorted(changes.keys() - _FIELDS):
            raise TypeError(f"A TrainState has no {unknown[0]!r}. It has {', '.join(_FIELDS)}.")
        if "params" in changes:
            new, arrays = parameters.of(changes.pop("params"))
            if new.view == self._layout.view:
                new = dataclasses.replace(new, roles=self._layout.roles, copies=self._layout.copies)
                changes.setdefault(
                    "opt_state", self._optimiser_state_for(new.pick(LeafRole.TRAINED, arrays))
                )
            elif LeafRole.FROZEN in self._layout.roles:
                raise ValueError("Some parameters are frozen, so new ones need the same tree.")
            changes.update(_layout=new, _view=new.view.unflatten(arrays))
        return self._but(**changes)

    def _optimiser_state_for(self, trained: Sequence[jax.Array]) -> PyTree:
        """The optimiser's state, for these trained arrays."""
        (leaves, structure), before = (
            jax.tree.flatten(self.opt_state),
            self._layout.pick(LeafRole.TRAINED, self._arrays),
        )
        for position, i in self._layout.copies:
            copy, old, new = leaves[position], before[i], trained[i]
            if (
                new is not old
                and isinstance(copy, jax.Array | np.ndarray)
                and new.shape == old.shape
            ):
                new = jax.device_put(new, getattr(old, "sharding", None))
                leaves[position] = jnp.where(new == old, copy, new.astype(copy.dtype))
        return structure.unflatten(leaves)

    def _but(self, **changes: PyTree) -> TrainState:
        state = TrainState.__new__(TrainState)
        vars(state).update(vars(self), **changes)
        return state

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A TrainState is immutable. Use state.replace(...).")

    def __repr__(self) -> str:
        return f"TrainState(step={self.step}, loss_scale={self.loss_scale}, ...)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], ModelLayout]:
        children = [self._view, *(getattr(self, name) for name in _FIELDS[1:])]
        return [*zip(map(jax.tree_util.GetAttrKey, _FIELDS), children, strict=True)], self._layout

    @classmethod
    def tree_unflatten(cls, static: ModelLayout, children: Iterable[PyTree]) -> TrainState:
        state = cls.__new__(cls)
        vars(state).update(zip(("_view", *_FIELDS[1:]), children, strict=True), _layout=static)
        return state


class Metrics(NamedTuple):
    """What one step saw, the same on every device.

    Attributes:
        loss: The whole batch's, unscaled.
        aux: The loss function's second result, for the whole batch, or None.
        skipped: Whether nothing was updated, because a gradient or an update was not finite, or
            the model's or the optimiser's state gained a NaN.
        grad_norm: The L2 norm of the trained parameters' unscaled gradients, before the optimiser.
        stalled: As `TrainState.stalled`, after this step.
        loss_scale: The value that this step's loss was multiplied by, or None.
    """

    loss: jax.Array
    aux: PyTree
    skipped: jax.Array
    grad_norm: jax.Array
    stalled: jax.Array
    loss_scale: jax.Array | None


class Evaluation(NamedTuple):
    """What `TrainStep.evaluate` gives, as in `Metrics`."""

    loss: jax.Array
    aux: PyTree
