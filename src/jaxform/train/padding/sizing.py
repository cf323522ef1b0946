"""Rounding a batch's counts of live rows up to sizes that many other batches share.

Each set of sizes is a program to compile. With a ladder of its own for each group, the programs
would multiply. So only the *fullest* group climbs one, and each other group keeps a fixed ratio to
it. For a batch with 41% of the body's rows live and 25% of the head's:

    the head's ratio      25 / 41 = 0.61    ->  5/8
    the body's share      0.41              ->  (3/4) ** 3 = 0.42
    the head's share      0.42 * 5/8            = 0.26

The sizes depend on nothing but the batch. So a resumed run takes the same ones, as does every host.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from jaxform._unpad.sizes import Size

from .layers import Layers, Sizes

# Each rung has this share of the rows of the one above. That adds a sixth to the mean work.
_RUNG = 3 / 4
# They are far apart, so that a ratio which varies from batch to batch seldom changes the choice.
_RATIOS = 5 / 8, 5 / 16, 5 / 32, 5 / 64
# To save less than this share of the work, it is not worth having more programs.
_LEAST_SAVING = 0.03
# Packing must save this share of the work to repay the gathers and the compilation.
_LEAST_TOTAL_SAVING = 0.15


def sizes(counts: Mapping[Layers, int], total_work: int) -> Sizes:
    """`counts` has the most live rows in any one run, for each group that has a mask."""
    shares = {x: max(count, 1) * x.runs / x.length for x, count in counts.items()}
    weights = {x: x.work / total_work for x in counts}
    # The fullest comes last.
    groups = sorted((x for x in counts if weights[x] > _LEAST_SAVING), key=shares.__getitem__)
    chosen: dict[Layers, float] = {}
    while groups and not chosen:
        fullest = groups.pop()
        ratios = {x: _ratio(x, fullest, shares, weights) for x in groups} | {fullest: 1}
        needed = max(shares[x] / ratio for x, ratio in ratios.items())
        if needed <= _RUNG:  # Otherwise it is left whole, and the next fullest climbs the ladder.
            rung = _RUNG ** math.floor(math.log(needed, _RUNG))
            chosen = {x: rung * ratio for x, ratio in ratios.items()}
    if sum(weights[x] * (1 - share) for x, share in chosen.items()) < _LEAST_TOTAL_SAVING:
        return ()
    return tuple((x, _rows(x, chosen[x])) for x in sorted(chosen))


def _ratio(
    group: Layers, fullest: Layers, shares: Mapping[Layers, float], weights: Mapping[Layers, float]
) -> float:
    """The ratio with which the two do least work. One that is too low makes both larger."""

    def work(ratio: float) -> float:
        share = max(shares[fullest], shares[group] / ratio)
        return share * (weights[fullest] + ratio * weights[group])

    worthwhile = (ratio for ratio in _RATIOS if weights[group] * (1 - ratio) > _LEAST_SAVING)
    return min([1, *worthwhile], key=work)


def _rows(layers: Layers, share: float) -> int:
    in_a_run = math.ceil(share * layers.length / layers.runs)
    return Size.at_least(in_a_run, layers.runs, layers.length).computed
