"""`Tiled`: the one operation that takes the place of a region."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array

from jaxform import Fused
from jaxform._analysis.axes import size

from . import running, softmax
from .plans import Plan
from .rows import TiledRows
from .seeds import ATTENTION


class Tiled(Fused):
    """A plan, run on blocks in the best way that is right for it.

    Attributes:
        kind: "attention" or "cross-entropy".
    """

    kind: str
    plan: Plan

    def formula(self, *args: Array) -> Sequence[Array]:
        parts = softmax.split(self.plan)
        return running.run(parts, args) if parts else TiledRows.of(self.plan, args)(*args)

    def describe(self) -> str:
        """What it works on, in a few words."""
        plan = self.plan
        widths = (
            size(a for a in x.axes if a in plan.columns) for x in plan.terms if plan.is_large(x)
        )
        if self.kind != ATTENTION:
            return f"{next(widths)} classes"
        text = f"{plan.length} queries, {next(widths)} keys"
        return text if softmax.split(plan) else f"{text}, in whole rows"
