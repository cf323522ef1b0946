"""What can be told about positions and constants while tracing, in time that no length affects.

A term is read as an integer combination of positions plus a constant. That settles comparisons
without making any array. For example, `j <= i` is `j - i <= 0`. On the diagonals where `i - j`
lies between 0 and 99, the left side lies between -99 and 0, so the comparison is always true.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxform._analysis import constants

from . import graphs
from .model import Elementwise, Iota, Scalar, Term
from .named_axes import Axis


class Affine(NamedTuple):
    """`constant + sum(weight * position along axis)`."""

    constant: np.ndarray
    weights: Mapping[Axis, int]


class Diagonals(NamedTuple):
    """The assumption that `low <= row - column <= high`."""

    row: Axis
    column: Axis
    low: int
    high: int


def constant(x: Term, within: Diagonals | None = None) -> float | None:
    """The real number that every element is, if that can be proved."""
    number = _number(_read(x, within))
    return None if number is None or np.iscomplexobj(number) else float(number)


def start_of_range(x: Term) -> int | None:
    """The first element of a vector that provably goes up in steps of one."""
    form = _read(x, None)
    return int(form.constant) if form and [*form.weights.values()] == [1] else None


def _read(result: Term, within: Diagonals | None) -> Affine | None:
    """The term as an affine function of positions, if it provably is one."""
    forms: dict[Term, Affine | None] = {}
    for x in graphs.in_order([result], stop=lambda x: not isinstance(x, Elementwise)):
        form = None
        match x:
            case Scalar():
                form = Affine(x.value, {})
            case Iota():
                form = _position(x)
            case Elementwise():
                with np.errstate(all="ignore"):
                    form = _elementwise(x, [forms[y] for y in x.inputs], within)
        forms[x] = form if form and _fits(form, x.dtype) else None
    return forms[result]


def _number(form: Affine | None) -> np.ndarray | None:
    return form.constant if form and not form.weights else None


def _position(x: Iota) -> Affine | None:
    weights = dict(x.ramp.of_each_axis())
    is_static = all(
        isinstance(n, int) for axis, stride in weights.items() for n in (axis.size, stride)
    )
    return Affine(np.asarray(x.ramp.offset), weights) if is_static else None


def _elementwise(
    x: Elementwise, inputs: Sequence[Affine | None], within: Diagonals | None
) -> Affine | None:
    numbers = [*map(_number, inputs)]
    # These two may be settled by one operand, whatever the others are.
    if x.name == "select_n" and numbers[0] is not None:
        is_in_range = 0 <= numbers[0] < len(inputs) - 1
        return inputs[1 + int(numbers[0])] if is_in_range else None
    if x.name in ("and", "or") and x.dtype == bool:
        decisive = x.name == "or"
        if any(number == decisive for number in numbers):
            return Affine(np.asarray(decisive), {})
    forms = [form for form in inputs if form is not None]
    if len(forms) < len(inputs):
        return None
    if not any(form.weights for form in forms):
        operands = [form.constant for form in forms]
        value = constants.fold_scalars(x.name, x.equation.params, operands, x.dtype)
        return None if value is None else Affine(value, {})
    return _linear(x.name, forms, within)


def _linear(name: str, inputs: Sequence[Affine], within: Diagonals | None) -> Affine | None:
    first, last = inputs[0], inputs[-1]
    if name in ("convert_element_type", "stop_gradient"):
        return first
    if name == "neg":
        return _scaled(first, -1)
    if name == "mul" and not (first.weights and last.weights):
        form, factor = (first, last) if first.weights else (last, first)
        is_whole = float(factor.constant).is_integer()
        return _scaled(form, int(factor.constant)) if is_whole else None
    if name == "add":
        return _sum(first, last)
    if name == "sub":
        return _sum(first, _scaled(last, -1))
    if name in constants.COMPARE:
        low, high = _range(_sum(first, _scaled(last, -1)), within)
        nearest_to_zero = min(max(0, low), high)
        outcomes = {constants.COMPARE[name](gap, 0) for gap in (low, high, nearest_to_zero)}
        return Affine(np.asarray(outcomes.pop()), {}) if len(outcomes) == 1 else None
    return None


def _scaled(form: Affine, factor: int) -> Affine:
    weights = {axis: factor * weight for axis, weight in form.weights.items() if factor}
    return Affine(np.asarray(factor * float(form.constant)), weights)


def _sum(a: Affine, b: Affine) -> Affine:
    weights = {k: a.weights.get(k, 0) + b.weights.get(k, 0) for k in {*a.weights, *b.weights}}
    total = np.asarray(float(a.constant) + float(b.constant))
    return Affine(total, {axis: weight for axis, weight in weights.items() if weight})


def _range(form: Affine, within: Diagonals | None = None) -> tuple[float, float]:
    spans = [(0, weight * (axis.size - 1)) for axis, weight in form.weights.items()]
    if within and set(form.weights) == {within.row, within.column}:
        weight = form.weights[within.row]
        if form.weights[within.column] == -weight:
            spans = [(weight * within.low, weight * within.high)]
    offset = float(form.constant)
    return offset + sum(map(min, spans)), offset + sum(map(max, spans))


def _fits(form: Affine, dtype: np.dtype) -> bool:
    """Whether a dtype holds all of its values exactly, so that it neither wraps nor rounds."""
    if not form.weights:
        return True
    if not float(form.constant).is_integer():
        return False
    low, high = _range(form)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min <= low and high <= jnp.iinfo(dtype).max
    return jnp.issubdtype(dtype, jnp.floating) and max(-low, high) <= 2 ** jnp.finfo(dtype).nmant
