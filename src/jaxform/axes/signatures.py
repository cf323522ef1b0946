"""`Signature`: which dimensions of an operation's arrays run together.

Each dimension of each operand and result gets a label, as in an einsum. If the arrays are cut
alike along all the dimensions with one label, the operation on the pieces gives the pieces of its
results. A label that no result has is *reduced*: the results on the pieces must be combined. A
dimension with no label is *mixed*, and cannot be cut.

    x @ w                     (i, k), (k, j) -> (i, j)      k is reduced
    cumsum(x, axis=1)         (i, None) -> (i, None)
    x.reshape(4 * 6, 8)       (i, j, k) -> ((i, j), k)      i and j are factors of one dimension
    concatenate([x, y])       (i, j), (i, j) -> ((None, i), j)

`table` has the rule for each primitive.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from jax import Array

from .locations import Alignment, Location, Run

Shape: TypeAlias = tuple[int, ...]
Label: TypeAlias = int | str | tuple[str, int]


class Factor(NamedTuple):
    """A part of a dimension that has a label of its own."""

    label: Label
    run: Run


class Factored(NamedTuple):
    """A dimension of which only these factors can be cut, the slowest first."""

    factors: tuple[Factor, ...]


Dimension: TypeAlias = Label | Factored | None


class Resizable(Hashable, Protocol):
    """An operation that can run at other sizes."""

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        """Its results, which have `shapes`."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """What an operation does along each of its axes. `signature(op)` makes one.

    Arrays are numbered through the operands, and then on through the results.

    Attributes:
        dimensions: For each array, the label of each dimension.
        shapes: The shape of each array.
        operand_count: How many of the arrays are operands.
        on_pieces: Runs the operation, as `on_pieces(operands, shapes of the results)`.
        positional: The labels along which a piece also depends on where it was cut from, as a piece
            of an `iota` does. `on_pieces` does not know that, so it cannot cut these.
    """

    dimensions: tuple[tuple[Dimension, ...], ...]
    shapes: tuple[Shape, ...]
    operand_count: int
    on_pieces: Resizable
    positional: frozenset[Label] = frozenset()

    def labels(self, array: int) -> list[Label | None]:
        """The label of each dimension of an array, or None if it cannot be cut as a whole."""
        return [None if isinstance(each, Factored) else each for each in self.dimensions[array]]

    def factors(self, array: int, dim: int) -> tuple[Factor, ...]:
        """The parts of a dimension that can be cut."""
        dimension = self.dimensions[array][dim]
        if isinstance(dimension, Factored):
            return dimension.factors
        if dimension is None:
            return ()
        return (Factor(dimension, Run(1, self.shapes[array][dim])),)

    @functools.cached_property
    def reduced(self) -> frozenset[Label]:
        """The labels that no result has."""
        operands, results = range(self.operand_count), range(self.operand_count, len(self.shapes))
        of_operands = {factor.label for i in operands for _, factor in self._all_factors(i)}
        of_results = {factor.label for i in results for _, factor in self._all_factors(i)}
        return frozenset(of_operands - of_results)

    def align(self, array: int, location: Location) -> Alignment | None:
        """Where an axis is in every array, given where it is in one. None if it is mixed.

        If no result has the axis, the operation reduces it.
        """
        for factor in self.factors(array, location.dim):
            if factor.run.contains(location.run):
                within_factor = Run(location.inner // factor.run.stride, location.length)
                arrays = range(len(self.shapes))
                return tuple(self._locate(i, factor.label, within_factor) for i in arrays)
        return None

    def resized(self, lengths: Mapping[Label, int]) -> list[Shape]:
        """The shape of each array, if some labels had other lengths."""
        shapes = [list(shape) for shape in self.shapes]
        for array, shape in enumerate(shapes):
            for dim, factor in self._all_factors(array):
                if factor.label in lengths:
                    shape[dim] = shape[dim] // factor.run.length * lengths[factor.label]
        return [*map(tuple, shapes)]

    def _all_factors(self, array: int) -> Iterator[tuple[int, Factor]]:
        for dim in range(len(self.shapes[array])):
            for factor in self.factors(array, dim):
                yield dim, factor

    def _locate(self, array: int, label: Label, within_factor: Run) -> Location | None:
        for dim, factor in self._all_factors(array):
            if factor.label == label:
                run = Run(factor.run.stride * within_factor.stride, within_factor.length)
                return Location.within(self.shapes[array], dim, run)
        return None
