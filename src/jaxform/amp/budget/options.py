"""The ways to run a piece of a program, and the order in which to give up memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from jaxform._common.functions import Flat


class Option(NamedTuple):
    """One way to run a piece of a program.

    Attributes:
        size: The bytes that it computes and keeps for the backward pass.
        work: What the backward pass repeats, in matmul FLOPs.
        kept_inputs: The indices of the inputs that it keeps too.
    """

    size: int
    work: int
    kept_inputs: frozenset[int]
    run: Flat


class Piece(Protocol):
    """A layer, or a construct with layers inside.

    Attributes:
        options: The first changes nothing. Each later one keeps less, and repeats more.
        varied_outputs: The indices of the outputs that have a tangent.
    """

    options: list[Option]
    varied_outputs: tuple[int, ...]


def frontier(options: Iterable[Option]) -> list[Option]:
    """The first option, and those that no other beats in both size and work."""
    first, *others = options
    best = [first]
    for option in sorted(others, key=lambda x: (x.work, x.size)):
        if option.size < best[-1].size:
            best.append(option)
    return best


def steps(choices: Sequence[Sequence[Option]]) -> list[tuple[int, int]]:
    """Pairs of a piece's index and its next option's, from the fewest FLOPs for each byte saved.

    This is the greedy solution of a multiple-choice knapsack. Of equal steps the earlier piece's
    comes first, since its memory would be held for longest.
    """
    priced = []
    for piece, options in enumerate(choices):
        for option, price in enumerate(_prices(options), start=1):
            priced.append((price, piece, option))
    return [(piece, option) for _, piece, option in sorted(priced)]


def _prices(options: Sequence[Option]) -> list[float]:
    """For each step, the slope of the options' lower convex hull. So prices never fall."""

    def slope(i: int, j: int) -> float:
        extra_work = options[j].work - options[i].work
        saved_bytes = options[i].size - options[j].size
        return extra_work / saved_bytes

    hull = [0]
    for k in range(1, len(options)):
        while len(hull) > 1 and slope(hull[-2], hull[-1]) >= slope(hull[-1], k):
            hull.pop()
        hull.append(k)

    prices = []
    for i, j in itertools.pairwise(hull):
        prices += [slope(i, j)] * (j - i)
    return prices
