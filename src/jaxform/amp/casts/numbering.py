"""Proving that two programs give the same results, wherever each rounds its arrays.

This is value numbering: two values get the same number only if the same operations, with the same
parameters and constants, compute them from the same inputs. Calls are seen through. A value also
has a number for what rounding it to each half dtype gives. Widening changes no number, and rounding
commutes with a rearrangement, so `w.T.astype(half)` gets the number of `w.astype(half).T`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._analysis import primitives
from jaxform._common.trees import is_key

from ..policy import HALVES
from . import reads

# The number of a value itself, and then that of its rounding to each of `HALVES`.
Numbers = tuple[int, ...]

_FLOATS = (np.dtype(np.float32), *HALVES)
# A device's array with more elements is known by its identity, so that it need not be fetched.
_MOST_FETCHED = 2**20
# What a construct's parameters hold beside its code, which is compared through its bodies.
_DATA = (int, float, str, type(None), np.dtype, jax.sharding.PartitionSpec)


class Numbering:
    """The numbers of the programs that it is shown. Only those from one numbering compare."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._identified: list[ArrayLike] = []  # Holding them keeps their `id`s apart.
        self._effects = 0  # The number of the sequence of side effects so far.
        self._depth = 0  # How many constructs are around the current operation.

    def results(self, program: Body, original: Body) -> Hashable:
        """What a program returns and does, given the inputs of `original` cast to its own types."""
        inputs = []
        for i, (new, old) in enumerate(zip(program.inputs, original.inputs, strict=True)):
            numbers = self._new(("input", i), old.aval.dtype)
            is_cast = new.aval.dtype != old.aval.dtype
            inputs.append(self._rounded(numbers, new.aval.dtype) if is_cast else numbers)
        self._effects = self._number("no effect")
        outputs = self._body(program, inputs)
        return _exact(outputs), _types(program.outputs), self._effects

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _new(self, key: Hashable, dtype: np.dtype | None) -> Numbers:
        return self._with_roundings(self._number(key), dtype)

    def _with_roundings(self, exact: int, dtype: np.dtype | None) -> Numbers:
        numbers = [exact]
        for half in HALVES:
            is_changed = dtype != half and dtype in _FLOATS
            numbers.append(self._number((half, exact)) if is_changed else exact)
        return tuple(numbers)

    def _rounded(self, numbers: Numbers, dtype: np.dtype) -> Numbers:
        return self._with_roundings(numbers[1 + HALVES.index(dtype)], dtype)

    def _constant(self, value: ArrayLike, dtype: np.dtype | None) -> Numbers:
        if isinstance(value, jax.Array):
            is_traced = isinstance(value, jax.core.Tracer)
            if is_traced or value.size > _MOST_FETCHED or not value.is_fully_addressable:
                self._identified.append(value)
                return self._new(("identity", id(value)), dtype)
        if is_key(value):
            with jax.ensure_compile_time_eval():
                array = np.asarray(jax.random.key_data(value))
        else:
            array = np.asarray(value, dtype)
        if dtype not in _FLOATS:
            return self._new((dtype, _contents(array)), dtype)
        with np.errstate(over="ignore"):
            roundings = (array.astype(x).astype(np.float32) for x in _FLOATS)
            return tuple(self._number(_contents(x)) for x in roundings)

    def _body(self, body: Body, inputs: Sequence[Numbers]) -> list[Numbers]:
        table = {v: self._constant(x, _dtype(v)) for v, x in body.constants.items()}
        table.update(zip(body.inputs, inputs, strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Numbers]:
            return [
                table[v] if isinstance(v, Var) else self._constant(v.val, _dtype(v)) for v in atoms
            ]

        for op in body.ops:
            table.update(zip(op.outputs, self._operation(op, read(op.inputs)), strict=True))
        return read(body.outputs)

    def _operation(self, op: Op, operands: list[Numbers]) -> Sequence[Numbers]:
        name = op.primitive.name
        dtypes = {_dtype(v) for v in op.outputs}
        if _is_identity(op):
            return operands
        if name == "convert_element_type" and _dtype(op.inputs[0]) in _FLOATS:
            (dtype,) = dtypes
            if dtype in _FLOATS:
                return [self._rounded(operands[0], dtype)] if dtype in HALVES else operands
        if name in reads.SELECTIONS and dtypes <= {*_FLOATS} and not op.bodies:
            return self._selection(op, operands)
        if op.kind in primitives.RUN_ONCE and None not in op.bodies[0].operands:
            body = op.bodies[0]
            return self._body(body, [operands[i] for i in body.operands if i is not None])
        if op.bodies:
            return self._construct(op, operands)
        key: Hashable = op.primitive, tuple(op.params.items()), _exact(operands), _types(op.inputs)
        # What a callback is shown comes back only through its results.
        if op.has_side_effects and (op.outputs or name not in primitives.CALLBACKS):
            self._effects = self._number((key, self._effects))
            key = self._effects
        return self._results(op, key)

    def _results(self, op: Op, key: Hashable) -> list[Numbers]:
        number = self._number((key, _types(op.outputs)))
        return [self._new((number, i), _dtype(v)) for i, v in enumerate(op.outputs)]

    def _selection(self, op: Op, operands: list[Numbers]) -> list[Numbers]:
        """It only chooses among its operands' elements, in whichever dtype they are."""
        params = dict(op.params)
        fill = params.pop("fill_value", None)
        if fill is not None:
            operands = [*operands, self._constant(fill, _dtype(op.outputs[0]))]
        key = op.primitive, tuple(params.items())
        # Each rounding of a result comes from the same rounding of the operands.
        by_dtype = [self._number((key, numbers)) for numbers in zip(*operands, strict=True)]
        return [tuple(self._number((n, i)) for n in by_dtype) for i in range(len(op.outputs))]

    def _construct(self, op: Op, operands: list[Numbers]) -> list[Numbers]:
        """A loop, a branch or another holder of code."""
        before = self._effects
        self._depth += 1
        outputs = [self._body(body, self._inputs(op, body, operands)) for body in op.bodies]
        self._depth -= 1
        key = op.primitive, _outside_bodies(op, operands), self._effects
        whole = key, tuple(map(_exact, outputs))
        if self._effects != before:
            self._effects = self._number(whole)
        if op.kind not in ("branch", "shard"):
            return self._results(op, whole)
        # Each result is chosen or put together from that output of the bodies, rounded or not.
        return [
            tuple(self._number((key, i, numbers)) for numbers in zip(*each, strict=True))
            for i, each in enumerate(zip(*outputs, strict=True))
        ]

    def _inputs(self, op: Op, body: Body, operands: list[Numbers]) -> list[Numbers]:
        """The numbers of a body's inputs, in the construct `op`."""
        step = op.bodies[-1]
        carried = [step.operands[i] for i in step.carries if i is not None]
        inputs = []
        for position, (var, i) in enumerate(zip(body.inputs, body.operands, strict=True)):
            if i is None or op.kind not in primitives.OPEN:
                inputs.append(self._new(("inner", self._depth, position), _dtype(var)))
            elif i in carried:
                key = "carry", self._depth, carried.index(i), _types([var])
                inputs.append(self._new(key, _dtype(var)))
            elif var.aval.shape == op.in_types[i].shape:
                inputs.append(operands[i])
            else:  # It is a step's row, or a device's shard.
                inputs.append(tuple(self._number(("part", self._depth, n)) for n in operands[i]))
        return inputs


def _is_identity(op: Op) -> bool:
    if op.primitive.name == "transpose":
        return list(op.params["permutation"]) == sorted(op.params["permutation"])
    return op.primitive.name in primitives.IDENTITIES and len(op.inputs) == len(op.outputs)


def _outside_bodies(op: Op, operands: Sequence[Numbers]) -> Hashable:
    """What a construct's results depend on, beside the outputs of its bodies."""
    if op.kind == "loop":
        # A hoisted cast adds an operand, so a fixed operand counts only where the body reads it.
        step = op.bodies[-1]
        carried = [operands[step.operands[i] or 0] for i in step.carries if i is not None]
        return step.trips, op.params.get("reverse"), _exact(carried)
    data = tuple((name, value) for name, value in op.params.items() if _is_data(value))
    if op.kind in ("branch", "shard"):
        wired = {i for body in op.bodies for i in body.operands}
        return data, _exact([x for i, x in enumerate(operands) if i not in wired])
    return data, _exact(operands), _types(op.inputs)


def _is_data(value: object) -> bool:
    return all(map(_is_data, value)) if isinstance(value, tuple) else isinstance(value, _DATA)


def _contents(array: np.ndarray) -> Hashable:
    return array.shape, hashlib.sha256(array.tobytes()).digest()


def _exact(values: Sequence[Numbers]) -> tuple[int, ...]:
    return tuple(numbers[0] for numbers in values)


def _dtype(atom: Var | Literal) -> np.dtype | None:
    return getattr(atom.aval, "dtype", None)


def _types(atoms: Sequence[Var | Literal]) -> Hashable:
    return tuple((getattr(v.aval, "shape", None), _dtype(v)) for v in atoms)
