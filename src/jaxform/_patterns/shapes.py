"""Whether the operands of a match relate to one another as the pattern's examples do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

Shape = tuple[int, ...]


def relate_alike(examples: Sequence[Shape], shapes: Sequence[Shape]) -> bool:
    """Equal shapes stay equal, a lower rank stays as it is, and the same dimensions broadcast."""
    highest = max(map(len, examples))
    pairs = list(zip(examples, shapes, strict=True))
    if any(len(example) < highest and len(shape) != len(example) for example, shape in pairs):
        return False
    return all(_pair_is_alike(*a, *b) for a, b in itertools.combinations(pairs, 2))


def _pair_is_alike(first: Shape, new_first: Shape, second: Shape, new_second: Shape) -> bool:
    if first == second:
        return new_first == new_second
    for d in range(-min(len(first), len(second)), 0):
        a, b = (shape[d] if len(shape) >= -d else 1 for shape in (new_first, new_second))
        if first[d] == second[d] and a != b and 1 in (a, b):
            return False
        if first[d] != second[d] and ((first[d] == 1 != a) or (second[d] == 1 != b)):
            return False
    return True
