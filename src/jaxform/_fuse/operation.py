"""`Tiled`: the one operation that takes the place of a region."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array

from jaxform import Fused

from .devices.spreading import Spread
from .loops import online_softmax
from .loops.mixtures import Mixture
from .loops.rows import TiledRows
from .regions.seeds import ATTENTION, PAIRS
from .terms import softmax
from .terms.named_axes import size
from .terms.plans import Plan, RoutedPlan


class Tiled(Fused):
    """A plan, run as an online softmax if it is one, and otherwise on blocks of whole rows.

    Attributes:
        kind: One of those in `seeds`. It is for reports and for later passes.
    """

    kind: str
    plan: Plan

    def formula(self, *args: Array) -> Sequence[Array]:
        if isinstance(self.plan, RoutedPlan):
            return Mixture(self.plan, self.plan)(*args)
        if self.plan.shares:
            spread = Spread(self.plan)
            return spread.run(Tiled(self.kind, spread.local), args)
        parts = softmax.split(self.plan)
        if parts is None:
            return TiledRows.of(self.plan, args)(*args)
        return online_softmax.run(parts, args)

    def describe(self) -> str:
        """What it works on, in a few words."""
        plan = self.plan
        if isinstance(plan, RoutedPlan):
            layer = f"{size(plan.columns)} experts" if plan.columns else "1 expert"
            first = f"{plan.runs * plan.capacity} each in a first round, and the rest "
            return f"{layer}, {plan.length} tokens; {first * bool(plan.capacity)}in a loop"
        first_large = next(x for x in plan.terms if plan.is_large(x))
        columns = size(axis for axis in first_large.axes if axis in plan.columns)
        if self.kind == PAIRS:
            return f"{plan.length} x {columns} pairs"
        if self.kind != ATTENTION:
            return f"{columns} classes"
        lengths = f"{plan.length} queries, {columns} keys"
        for name, axis in {share.name: share.axis for share in plan.shares}.items():
            lengths += (
                f", {'queries' if axis is plan.row else 'heads or examples'} split over {name}"
            )
        if softmax.split(plan) is None:
            return f"{lengths}, in whole rows"
        return lengths
