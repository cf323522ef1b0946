"""Reducing the edits of attention's scores to a scale, a causal flag, a mask and offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.masking import ABSORBING
from . import axes
from .axes import Axes, Placed
from .constants import Constants, Triangle
from .edits import Condition, Edit, Mask, Offset, Scale
from .following import Miss

# A score that is this far below another has no weight. Half precision is no use at such scores.
_HIDING = -1e3


class Plan(NamedTuple):
    """The operands of `kernels.attention.attend`, and what goes around it.

    Attributes:
        scale: The product of the constant scales.
        factors: The other scales, which go onto the queries.
        causal: Whether the kernel's flag stands for a mask.
        conditions: Together they are the Boolean mask.
        offsets: Applied to zero, they give the offsets. Empty if there are none.
        empty: A row that sees no key gives the mean of the values times this.
    """

    scale: float
    factors: list[Scale]
    causal: bool
    conditions: list[Condition]
    offsets: list[Edit]
    empty: float


class Planner:
    def __init__(self, constants: Constants, queries: Axes, keys: Axes) -> None:
        self._constants, self._queries, self._keys = constants, queries, keys

    def plan(self, edits: Sequence[Edit], zeroed: tuple[Condition, ...], has_dropout: bool) -> Plan:
        """With dropout, a row that sees no key has no simple result, so the fills are offsets."""
        scale, factors = self._scales(edits)
        masks, triangles, has_bias = self._classify(edits)
        conditions = [c for mask in masks for c in mask.conditions]
        arrays = [c for c in conditions if not self._is_causal(c)]
        fills = {mask.fill for mask in masks}
        if weak := [fill for fill in fills if not fill <= _HIDING]:
            raise Miss(f"a mask puts {weak[0]:g} in the scores, which does not hide a key")
        is_zeroed = bool(zeroed) and all(c.is_among(zeroed) for c in conditions)
        if not has_bias and not arrays:  # Each query sees the first key.
            return Plan(scale, factors, bool(conditions or triangles), [], [], 0.0)
        is_uniform = fills == {-math.inf} if has_dropout else len(fills) == 1
        if not has_bias and not triangles and (is_zeroed or (is_uniform and not zeroed)):
            empty = 0.0 if is_zeroed else math.nan if fills == {-math.inf} else 1.0
            return Plan(scale, factors, len(arrays) < len(conditions), arrays, [], empty)
        if zeroed and not (is_zeroed and fills == {-math.inf}):
            raise Miss("the weights are masked again after the softmax")
        if max(fills, default=-math.inf) > -2 * ABSORBING and not has_dropout:
            raise Miss(f"a mask puts {max(fills):g} in the scores, which the bias might undo")
        causal, offsets = self._without_causal(edits)
        kept = [c for edit in offsets if isinstance(edit, Mask) for c in edit.conditions]
        return Plan(scale, factors, causal, kept, offsets, 0.0 if zeroed else math.nan)

    def _scales(self, edits: Sequence[Edit]) -> tuple[float, list[Scale]]:
        scale, factors, is_masked = 1.0, [], False
        for edit in edits:
            is_masked |= isinstance(edit, Mask)
            if isinstance(edit, Scale) and edit.factor is not None:
                scale *= edit.factor
            elif isinstance(edit, Scale):
                if is_masked:
                    raise Miss("masked scores are multiplied by what may not be positive")
                if set(edit.by.axes) & set(axes.leaves(self._keys)):
                    raise Miss("the scores are multiplied by an array that varies with the key")
                factors.append(edit)
        return scale, factors

    def _classify(self, edits: Sequence[Edit]) -> tuple[list[Mask], int, bool]:
        """The masks with their final fills, how many offsets are causal, and if others are not."""
        masks: list[Mask] = []
        triangles, has_bias, later = 0, False, 1.0
        for edit in reversed(edits):
            if isinstance(edit, Scale):
                later *= edit.factor or math.nan
            elif isinstance(edit, Mask):
                masks += [edit._replace(fill=edit.fill * later)] if edit.conditions else []
            elif self._hidden_by(edit) * later <= _HIDING:
                triangles += 1
            else:
                has_bias = True
        return masks, triangles, has_bias

    def _without_causal(self, edits: Sequence[Edit]) -> tuple[bool, list[Edit]]:
        """Beside offsets, only minus infinity is sure to hide a key, if nothing replaces it."""
        causal, is_final, kept = False, True, []
        for edit in reversed(edits):
            if isinstance(edit, Scale):
                is_final &= edit.factor is not None
            elif isinstance(edit, Mask):
                is_final &= edit.fill == -math.inf
                others = tuple(c for c in edit.conditions if not (is_final and self._is_causal(c)))
                causal |= len(others) < len(edit.conditions)
                edit = edit._replace(conditions=others)
            elif is_final and self._hidden_by(edit) == -math.inf:
                causal = True
                continue
            kept.append(edit)
        return causal, kept[::-1]

    def _is_causal(self, condition: Condition) -> bool:
        found = self._triangle(condition.of)
        return found is not None and bool(found.below) != condition.is_negated == bool(found.above)

    def _hidden_by(self, offset: Offset) -> float:
        """What it adds to the scores of later keys, if it leaves the others alone. Otherwise 0."""
        found = self._triangle(offset.by)
        return found.above * offset.sign if found and found.below == 0 else 0.0

    def _triangle(self, placed: Placed) -> Triangle | None:
        dims = [axes.leaves(each) for each in placed.layout]
        rows, columns = axes.leaves(self._queries), axes.leaves(self._keys)
        if rows not in dims or columns not in dims:
            return None
        found = self._constants.triangle(placed.value, dims.index(rows), dims.index(columns))
        return found if found and axes.size(rows) <= axes.size(columns) else None
