"""Finding the float32 values that a program rounds, and those that it reads in no other way."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jaxform import Body, Op
from jaxform._analysis import dataflow, primitives
from jaxform._analysis.matmuls import size

# These only choose among their operands' elements, so rounding before is the same as after.
SELECTIONS = (
    primitives.REARRANGEMENTS
    | primitives.EXCHANGES
    | primitives.names("copy name pvary select_n sharding_constraint stop_gradient")
)
# A guess at the steps of a `while` loop.
_TRIPS = 16


class Reads(NamedTuple):
    """How a value is read.

    Attributes:
        rounded: How many of its elements are rounded, counting each repetition.
        in_float32: Whether anything reads it without rounding it.
    """

    rounded: int = 0
    in_float32: bool = False

    @property
    def only_rounded(self) -> bool:
        return self.rounded > 0 and not self.in_float32


EXACTLY = Reads(in_float32=True)


def is_cast(op: Op, dtype: np.dtype) -> bool:
    is_conversion = op.primitive.name == "convert_element_type"
    return is_conversion and op.in_types[0].dtype == np.float32 and op.out_types[0].dtype == dtype


def is_selection(op: Op) -> bool:
    is_float32 = all(getattr(type_, "dtype", None) == np.float32 for type_ in op.out_types)
    return op.primitive.name in SELECTIONS and is_float32 and not op.bodies


class _ReadDtypes(dataflow.Backward[Reads, None]):
    """How each value is read, if only a cast to `dtype` counts as rounding."""

    nothing = Reads()

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def transfer(
        self, body: Body, index: int, results: tuple[Reads, ...], facts: tuple[None, ...]
    ) -> Sequence[Reads]:
        op = body.ops[index]
        if is_cast(op, self._dtype):
            return [Reads(rounded=size(op.in_types[0]))]
        if is_selection(op):
            total = functools.reduce(self.join, results, self.nothing)
            # A mask or an index chooses the elements, and is not among them.
            return [total if type_.dtype == np.float32 else EXACTLY for type_ in op.in_types]
        return () if self.bodies(op) else [EXACTLY] * len(op.inputs)

    def join(self, first: Reads, second: Reads) -> Reads:
        return Reads(first.rounded + second.rounded, first.in_float32 or second.in_float32)

    def of_unwired(self, body: Body) -> Reads:
        return EXACTLY

    def across_steps(self, demand: Reads) -> Reads:
        """What is rounded later is counted there, and not again in each step."""
        return demand._replace(rounded=0)

    def leave(self, body: Body, demand: Reads) -> Reads:
        trips = body.trips if isinstance(body.trips, int) else _TRIPS
        return demand._replace(rounded=trips * demand.rounded)


_reading = functools.cache(_ReadDtypes)


def of_body(body: Body, dtype: np.dtype) -> dict[Var, Reads]:
    """The reads of each variable that has any, if the outputs are read exactly."""
    return _reading(dtype).solve(body, [EXACTLY] * len(body.outputs))


def of_operands(around: Body, loop: Op, dtype: np.dtype) -> Sequence[Reads]:
    """How a loop in the body `around` reads each of its operands."""
    reading = _reading(dtype)
    results = reading.read(of_body(around, dtype), loop.outputs)
    return reading.through(loop, results)
