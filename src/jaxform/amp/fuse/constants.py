"""Evaluating the values that do not depend on a function's arguments, such as a causal mask.

Nothing is compiled or put on a device. NumPy computes only the elements that are asked for, and
never along a dimension that is a broadcast.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxform.graph import Value

from . import axes

Index = Sequence[np.ndarray]
_LARGEST_EXPRESSION = 256
_ELEMENTS_AT_ONCE = 1 << 22


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.trunc(x / y) if x.dtype.kind in "iu" else x / y


_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys([*axes.HINTS, "convert_element_type", "stop_gradient"], np.asarray),
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "neg": np.negative},
    **{"abs": np.abs, "exp": np.exp, "log": np.log, "pow": np.power, "sqrt": np.sqrt},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
# The parameters that say what each other primitive does.
_PARAMETERS = {
    "broadcast_in_dim": ["broadcast_dimensions"],
    "concatenate": ["dimension"],
    "dynamic_slice": [],
    "integer_pow": ["y"],
    "iota": ["dimension"],
    "reshape": ["dimensions"],
    "slice": ["start_indices", "strides"],
    "squeeze": [],
    "transpose": ["permutation"],
}


@dataclasses.dataclass(frozen=True, eq=False)
class _Array:
    """An array that the function closes over. It leaves its device only if it is evaluated."""

    given: ArrayLike

    @functools.cached_property
    def data(self) -> np.ndarray:
        return np.asarray(self.given)


@dataclasses.dataclass(frozen=True)
class Expression:
    """How a constant is made. It is a primitive's name, "scalar", "array" or "triangle"."""

    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    details: tuple
    operands: tuple[Expression, ...] = ()

    @functools.cached_property
    def count(self) -> int:
        return 1 + sum(operand.count for operand in self.operands)

    @functools.cached_property
    def arrays(self) -> tuple[_Array, ...]:
        own = self.details if self.kind == "array" else ()
        return (*own, *(array for operand in self.operands for array in operand.arrays))

    def at(self, index: Index) -> np.ndarray:
        """The elements at some indices, which broadcast against each other."""
        with np.errstate(all="ignore"):
            return np.asarray(self._at(index)).astype(self.dtype, copy=False)

    def _at(self, index: Index) -> np.ndarray:
        kind, details, zero = self.kind, self.details, np.zeros((), np.int32)
        if kind == "scalar":
            return details[0]
        if kind == "array":
            return details[0].data[tuple(index)]
        if kind == "triangle":
            return np.where(index[-1] <= index[-2], *details)
        if kind == "iota":
            return index[details[0]]
        if kind in _ELEMENTWISE:
            return _ELEMENTWISE[kind](*(x.at(_within(index, x.shape)) for x in self.operands))
        first, *others = self.operands
        if kind == "integer_pow":
            return first.at(index).astype(np.float64) ** details[0]
        if kind == "concatenate":
            return self._concatenated(index, *details)
        if kind == "broadcast_in_dim":
            return first.at(_within([index[i] for i in details[0]], first.shape))
        if kind == "transpose":
            return first.at([index[details[0].index(i)] for i in range(len(index))])
        if kind == "slice":
            steps = details[1] or [1] * len(index)
            return first.at([a + i * n for a, i, n in zip(details[0], index, steps, strict=True)])
        if kind == "dynamic_slice":
            starts = np.clip([x.at(()) for x in others], 0, np.subtract(first.shape, self.shape))
            return first.at([start + i for start, i in zip(starts, index, strict=True)])
        if [n for n in first.shape if n != 1] == [n for n in self.shape if n != 1]:
            kept = (i for i, n in zip(index, self.shape, strict=True) if n != 1)
            return first.at([zero if n == 1 else next(kept) for n in first.shape])
        return first.at(np.unravel_index(np.ravel_multi_index(index, self.shape), first.shape))

    def _concatenated(self, index: Index, axis: int) -> np.ndarray:
        result, start = np.zeros((), self.dtype), 0
        for part in self.operands:
            inside = np.clip(index[axis] - start, 0, part.shape[axis] - 1)
            own = part.at([*index[:axis], inside, *index[axis + 1 :]])
            result, start = np.where(index[axis] >= start, own, result), start + part.shape[axis]
        return result


def _within(index: Index, shape: Sequence[int]) -> Index:
    """The indices into an operand that is broadcast."""
    return [np.zeros((), np.int32) if n == 1 else i for i, n in zip(index, shape, strict=False)]


def grid(shape: Sequence[int]) -> list[np.ndarray]:
    return list(np.ix_(*(np.arange(n, dtype=np.int32) for n in shape)))


class Triangle(NamedTuple):
    """An array with one value where the column is at most the row, and another elsewhere."""

    below: float
    above: float


class Constants:
    """What is known about the values of one graph, given what is known about its inputs."""

    def __init__(self, inputs: Mapping[Value, Expression | None]) -> None:
        self._known = dict(inputs)
        self._arrays: dict[int, _Array] = {}
        self._triangles: dict[tuple[Expression, int, int], Triangle | None] = {}

    def expression(self, value: Value, depth: int = 0) -> Expression | None:
        if value not in self._known:
            if depth > 64:
                return None
            found = self._build(value, depth)
            self._known[value] = found if found and found.count <= _LARGEST_EXPRESSION else None
        return self._known[value]

    def scalar(self, value: Value) -> float | None:
        """The number that every element is, if the value is a broadcast constant."""
        source = axes.Placed(value, axes.fresh(value.type.shape)).source().value
        found = self.expression(source)
        if found is None or (math.prod(found.shape) != 1 and _has_variety(found)):
            return None
        return float(found.at([np.zeros((), np.int32)] * len(found.shape)))

    def triangle(self, value: Value, rows: int, columns: int) -> Triangle | None:
        """Its two numbers, if it is triangular in these dimensions and varies in no other."""
        found = self.expression(value)
        if found is None:
            return None
        if (found, rows, columns) not in self._triangles:
            self._triangles[found, rows, columns] = _triangle(found, rows, columns)
        return self._triangles[found, rows, columns]

    def portable(self, value: Value) -> Expression | None:
        """What to tell a nested body about an operand. It holds no array, so it can be a key."""
        found = self.expression(value)
        if found is None or not found.arrays:
            return found
        # A weight is left on its device. A mask of floats has leading dimensions of size 1.
        may_be_weights = any(
            isinstance(x := array.given, jax.Array)
            and x.dtype.kind not in "biu"
            and (x.ndim < 3 or math.prod(x.shape[:-2]) > 1)
            for array in found.arrays
        )
        rank = len(found.shape)
        if may_be_weights or rank < 2 or not (two := self.triangle(value, rank - 2, rank - 1)):
            return None
        return Expression("triangle", found.shape, found.dtype, tuple(two))

    def _build(self, value: Value, depth: int) -> Expression | None:
        shape, dtype = getattr(value.type, "shape", None), getattr(value.type, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.kind == "c" or shape is None:
            return None
        if not all(isinstance(n, int) and n for n in shape):
            return None
        if value.producer is None:
            given = value.constant
            if given is None or isinstance(given, jax.core.Tracer):
                return None
            if not shape:
                return Expression("scalar", (), dtype, (np.asarray(given, dtype).item(),))
            array = self._arrays.setdefault(id(given), _Array(given))
            return Expression("array", shape, dtype, (array,))
        op, operands = value.producer.op, []
        name = op.primitive.name
        if name not in _ELEMENTWISE and name not in _PARAMETERS:
            return None
        for operand in value.producer.inputs:
            if (found := self.expression(operand, depth + 1)) is None:
                return None
            operands.append(found)
        details = tuple(op.params[key] for key in _PARAMETERS.get(name, ()))
        if name == "reshape" and details[0] is not None:
            return None
        return Expression(name, shape, dtype, details, tuple(operands))


def _has_variety(expression: Expression) -> bool:
    """Whether elements may differ."""
    sources = ("array", "concatenate", "iota", "triangle")
    return expression.kind in sources or any(map(_has_variety, expression.operands))


def _triangle(expression: Expression, rows: int, columns: int) -> Triangle | None:
    shape = expression.shape
    corner = [np.zeros((), np.int32)] * len(shape)
    below = expression.at(corner)
    corner[columns] = np.array(shape[columns] - 1, np.int32)
    above = expression.at(corner)
    index = grid(shape)
    everything, start, step = index[rows], 0, 1
    while start < shape[rows]:  # Most arrays that are not triangles show it in their first rows.
        index[rows] = np.take(everything, range(start, min(start + step, shape[rows])), rows)
        block = expression.at(index)
        if not np.all(block == np.where(index[columns] <= index[rows], below, above)):
            return None
        start += step
        step = max(1, min(8 * step, _ELEMENTS_AT_ONCE * step // max(block.size, shape[columns])))
    return Triangle(float(below), float(above))
