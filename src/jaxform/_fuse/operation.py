"""`Tiled`: the one operation that takes the place of a region."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array

from jaxform import Fused

from .loops import running
from .loops.rows import TiledRows
from .regions.seeds import ATTENTION
from .terms import softmax
from .terms.named_axes import size
from .terms.plans import Plan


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
