"""Dataflow analyses whose values are bit masks, which are joined by their union.

A forward analysis gives each value its *facts*, which say where it came from. A backward one then
gives it its *demands*, which say what it is used for. `_analysis.dataflow` solves both.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._analysis import dataflow

from .summary import code_of

Bits = tuple[int, ...]


def union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def read(table: dict[Var, int], atoms: Sequence[Var | Literal]) -> Bits:
    """The bits of each variable. A literal has none."""
    return tuple(0 if type(v) is Literal else table.get(v, 0) for v in atoms)


class Facts(dataflow.Forward[int]):
    """A subclass defines `transfer`."""

    def of_constant(self, value: ArrayLike) -> int:
        return 0

    def of_unwired(self, body: Body, operands: Bits) -> int:
        """The facts of an input that no operand is known to supply."""
        return 0

    def join(self, op: Op, first: int, second: int) -> int:
        return first | second

    def bodies(self, op: Op, operands: Bits) -> Sequence[Body]:
        return [body for body in code_of(op) if any(i is not None for i in body.results)]

    def enter(self, op: Op, body: Body, operands: Bits) -> Bits:
        return self.of_inputs(body, operands)

    def of_inputs(self, body: Body, operands: Bits) -> Bits:
        """`enter`, for a transform that is given a body without its operation."""
        unwired = self.of_unwired(body, operands) if None in body.operands else 0
        return tuple(unwired if i is None else operands[i] for i in body.operands)

    def outputs(self, body: Body, inputs: Sequence[int]) -> Bits:
        # A literal's bits, such as "is zero", would outlive the union with another branch's.
        return read(self.solve(body, inputs), body.outputs)


class Demands(dataflow.Backward[int, int]):
    """A subclass defines `transfer`."""

    nothing = 0

    def join(self, first: int, second: int) -> int:
        return first | second

    def bodies(self, op: Op) -> Sequence[Body]:
        return code_of(op)
