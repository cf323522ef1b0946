"""What a training step takes and returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from jaxform import LossScale

from . import layout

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

    opt_state: Any
    loss_scale: LossScale | None
    model_state: Any
    key: jax.Array | None
    step: jax.Array
    stalled: jax.Array
    _layout: layout.Layout
    _view: Any

    @property
    def params(self) -> Any:
        return self._layout.build(self._layout.view.flatten_up_to(self._view))

    def replace(self, **changes: Any) -> TrainState:
        """A state with some attributes changed. The next step donates the new arrays too."""
        if unknown := sorted(changes.keys() - _FIELDS):
            raise TypeError(f"A TrainState has no {unknown[0]!r}. It has {', '.join(_FIELDS)}.")
        if "params" in changes:
            new, arrays = layout.of(changes.pop("params"))
            changes.update(_layout=new, _view=new.view.unflatten(arrays))
        state = TrainState.__new__(TrainState)
        vars(state).update(vars(self), **changes)
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A TrainState is immutable. Use state.replace(...).")

    def __repr__(self) -> str:
        return f"TrainState(step={self.step}, loss_scale={self.loss_scale}, ...)"

    def tree_flatten_with_keys(self) -> tuple[Any, layout.Layout]:
        children = [self._view, *(getattr(self, name) for name in _FIELDS[1:])]
        return [*zip(map(jax.tree_util.GetAttrKey, _FIELDS), children, strict=True)], self._layout

    @classmethod
    def tree_unflatten(cls, static: layout.Layout, children: Any) -> TrainState:
        state = cls.__new__(cls)
        vars(state).update(zip(("_view", *_FIELDS[1:]), children, strict=True), _layout=static)
        return state


class Metrics(NamedTuple):
    """What one step saw, the same on every device.

    Attributes:
        loss: The mean over the whole batch, unscaled.
        aux: The loss function's second result, for the whole batch, or None.
        skipped: Whether nothing was updated, because a gradient was not finite or the model state
            gained a NaN.
        grad_norm: The L2 norm of the unscaled gradients, before the optimiser.
        stalled: As `TrainState.stalled`, after this step.
        loss_scale: The value that this step's loss was multiplied by, or None.
    """

    loss: jax.Array
    aux: Any
    skipped: jax.Array
    grad_norm: jax.Array
    stalled: jax.Array
    loss_scale: jax.Array | None
