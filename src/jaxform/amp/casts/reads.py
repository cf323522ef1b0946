"""Finding the float32 values that a program rounds, and those that it reads in no other way."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis import primitives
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

    def join(self, other: Reads) -> Reads:
        return Reads(self.rounded + other.rounded, self.in_float32 or other.in_float32)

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


_SOLVED: weakref.WeakKeyDictionary[object, dict[Hashable, dict[Var, Reads]]]
_SOLVED = weakref.WeakKeyDictionary()


def of_body(body: Body, dtype: np.dtype, outputs: Sequence[Reads] = ()) -> dict[Var, Reads]:
    """The reads of each variable. By default the outputs are read exactly."""
    outputs = tuple(outputs) or (EXACTLY,) * len(body.outputs)
    solved = _SOLVED.setdefault(body.jaxpr, {})
    if (dtype, outputs) not in solved:
        table: dict[Var, Reads] = {}
        _add(table, body.outputs, outputs)
        for op in reversed(body.ops):
            _add(table, op.inputs, of_operands(op, dtype, lookup(table, op.outputs)))
        solved[dtype, outputs] = table
    return solved[dtype, outputs]


def lookup(table: dict[Var, Reads], variables: Sequence[Var]) -> list[Reads]:
    return [table.get(v, Reads()) for v in variables]


def of_operands(op: Op, dtype: np.dtype, results: Sequence[Reads]) -> list[Reads]:
    if is_cast(op, dtype):
        return [Reads(rounded=size(op.in_types[0]))]
    if is_selection(op):
        total = Reads(sum(x.rounded for x in results), any(x.in_float32 for x in results))
        # A mask or an index chooses the elements, and is not among them.
        return [total if type_.dtype == np.float32 else EXACTLY for type_ in op.in_types]
    if op.kind not in primitives.OPEN | primitives.CUSTOM_DERIVATIVES:
        return [EXACTLY] * len(op.inputs)
    carries = [
        (b.operands[i], j) for b in op.bodies for j, i in enumerate(b.carries) if i is not None
    ]
    results = list(results)
    while True:
        operands = _through_bodies(op, dtype, results)
        spoilt = [j for i, j in carries if operands[i or 0].in_float32 > results[j].in_float32]
        if not spoilt:
            break
        for j in spoilt:
            results[j] = results[j].join(EXACTLY)
    for i, j in carries:  # With no step at all, the first carry is the last.
        operands[i or 0] = operands[i or 0].join(results[j]._replace(rounded=0))
    return operands


def _through_bodies(op: Op, dtype: np.dtype, results: Sequence[Reads]) -> list[Reads]:
    operands = [Reads()] * len(op.inputs)
    for body in op.bodies:
        trips = _TRIPS if body.trips is None or not isinstance(body.trips, int) else body.trips
        outputs = [EXACTLY if j is None else results[j] for j in body.results]
        if op.kind == "loop":  # What is rounded after the loop is not rounded in each step.
            outputs = [x._replace(rounded=0) for x in outputs]
        inputs = lookup(of_body(body, dtype, outputs), body.inputs)
        for i, reads in zip(body.operands, inputs, strict=True):
            if i is not None:
                operands[i] = operands[i].join(reads._replace(rounded=trips * reads.rounded))
    return operands


def _add(table: dict[Var, Reads], atoms: Sequence[Var | Literal], reads: Sequence[Reads]) -> None:
    for atom, new in zip(atoms, reads, strict=True):
        if isinstance(atom, Var):
            table[atom] = table.get(atom, Reads()).join(new)
