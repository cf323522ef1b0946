"""Warning of steps that keep being skipped."""

from __future__ import annotations

import jax
from jax import Array

from jaxform import LossScale
from jaxform._common.functions import warn

from .state import Metrics

# The first warning comes after this many stalled steps, and each later one after ten times more.
_PATIENCE = 10
# A scale that has sunk to this is worth a warning by itself.
_LOW_SCALE = 2.0**-4


class Stalls:
    def __init__(self, first: LossScale | None) -> None:
        self._first, self._has_sunk = first, False
        self._last: tuple[Array | int, Array | None] = 0, None

    def see(self, metrics: Metrics) -> None:
        if not isinstance(metrics.stalled, jax.core.Tracer):
            # Reading the step before leaves the devices this one to work on.
            before, self._last = self._last, (metrics.stalled, metrics.loss_scale)
            if warning := self._warning(int(before[0]), before[1]):
                advice = "The cause is not the scale: jaxform.debug.find_nans finds it."
                warn(f"{warning} {advice}", RuntimeWarning)

    def _warning(self, stalled: int, scale: Array | None) -> str | None:
        if stalled >= _PATIENCE and str(stalled).rstrip("0") == "1":
            return (
                f"Training has stalled: {stalled} steps in a row were skipped for non-finite "
                "gradients or updates, with the loss scale at its minimum or not in use."
            )
        if not stalled or self._has_sunk or self._first is None or scale is None:
            return None
        self._has_sunk = bool(scale <= min(float(self._first.minimum), _LOW_SCALE))
        return (
            f"Skipped steps have driven the loss scale down to its minimum, {scale:g}, where "
            "small gradients vanish in float16."
        ) * self._has_sunk
