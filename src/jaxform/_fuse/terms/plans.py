"""A region that has been found, in a form that no longer refers to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from jax import Array

from jaxform._common.meshes import MeshRoles

from . import build, graphs
from .evaluation import Evaluator
from .model import Matmul, Term
from .named_axes import Axes, Axis, estimated_size

# Runs a plan: from the operands' arrays to the results'.
Runner = Callable[..., Sequence[Array]]


class MeshShare(NamedTuple):
    """A mesh axis, or a factor of one, that splits an axis of a plan into some parts."""

    name: str
    axis: Axis
    parts: int


class Devices(NamedTuple):
    """The size of each mesh axis that the compiler may split arrays over, and its role if known."""

    sizes: tuple[tuple[str, int], ...]
    roles: MeshRoles | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Some results as a function of some operands, and the axes that make it large.

    Attributes:
        row: The axis to cut into blocks. Each result lies along it, or is a sum over it.
        columns: The other axes of the large arrays, such as the keys or the classes.
        length: How many rows the user's code has. A reshape may have made `row` a part of them.
        needed: One of the operands. A softmax may give anything in the rows where it is false.
        is_frugal: Whether to use small blocks on an accelerator too, at a little cost in time.
        is_of_pairs: Whether it compares two sets of points. It then has no weights to read for each
            block, so its blocks are small, and its gradient makes them again.
        devices: Those that it runs on, if they are several.
        shares: How they share the work, unless the compiler is to decide that.
    """

    results: tuple[Term, ...]
    operands: tuple[Term, ...]
    row: Axis
    columns: Axes
    length: int
    needed: Term | None = None
    is_frugal: bool = False
    is_of_pairs: bool = dataclasses.field(default=False, kw_only=True)
    devices: Devices | None = dataclasses.field(default=None, kw_only=True)
    shares: tuple[MeshShare, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def terms(self) -> list[Term]:
        return graphs.in_order(self.results)

    @property
    def matmuls(self) -> list[Matmul]:
        return [x for x in self.terms if isinstance(x, Matmul)]

    @property
    def largest(self) -> int:
        """The number of elements in the largest array that it would hold, if it were not tiled."""
        return max(estimated_size(x.axes) for x in self.terms if self.is_large(x))

    @property
    def has_nonlinear_derivative(self) -> bool:
        """If so, it must run once, on whole rows, and with its results' own cotangents."""
        return any(x.has_nonlinear_derivative for x in self.terms)

    def is_large(self, x: Term) -> bool:
        return self.row in x.axes and x.has(self.columns)

    def with_results(self, results: Sequence[Term]) -> Self:
        return dataclasses.replace(self, results=tuple(results))

    def rewritten(self, fn: Callable[[Term, Term], Term]) -> Plan:
        """With each term replaced as `graphs.rewrite` does it."""
        return self.with_results(graphs.rewrite(self.results, fn))

    def with_operands(self, operands: Sequence[Term]) -> Self:
        """The plan that takes these terms as its operands, in this order."""
        new: dict[Term, Term] = {
            x: build.operand(i, x.axes, x.dtype) for i, x in enumerate(operands)
        }
        results = graphs.substitute(self.results, new)
        needed = None if self.needed is None else new[self.needed]
        return dataclasses.replace(
            self, results=tuple(results), operands=tuple(new.values()), needed=needed
        )

    def whole(self, *operands: Array) -> list[Array]:
        """The results, computed without blocks."""
        return [*map(Evaluator(operands), self.results)]


@dataclasses.dataclass(frozen=True)
class RoutedPlan(Plan):
    """A mixture of experts. The rows are the tokens, and the columns are the experts, if many.

    Its one result is summed over the experts, for the pairs at which `needed` is true.

    Attributes:
        capacity: How many tokens of each run each expert takes in the first round.
        runs: Among how many devices the tokens may be split.
        may_be_split: Whether the experts may be split among devices.
    """

    capacity: int = 0
    runs: int = 1
    may_be_split: bool = False

    @property
    def can_overflow(self) -> bool:
        return self.runs * self.capacity < self.length

    @property
    def chosen(self) -> Term:
        assert self.needed is not None
        return self.needed
