"""What can be told about positions and constants while tracing, in time that no length affects.

A term is read as an integer combination of positions plus a constant. That settles comparisons such
as `j <= i` wherever the range of `i - j` is known, without making any array.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxform._analysis import constants
from jaxform._analysis.axes import Axes, Axis, leaves

from . import terms
from .terms import Equation, Kind, Ramp, Term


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


def read(x: Term, within: Diagonals | None = None) -> Affine | None:
    """The term as an affine function of positions, if it provably is one."""
    forms: dict[Term, Affine | None] = {}
    for y in terms.in_order([x], stop=lambda y: y.kind is not Kind.ELEMENTWISE):
        with np.errstate(all="ignore"):
            form = _step(y, [forms.get(z) for z in y.inputs], within)
        forms[y] = form if form and _fits(form, y.dtype) else None
    return forms[x]


def constant(x: Term, within: Diagonals | None = None) -> float | None:
    """The number that every element is, if that can be proved."""
    form = read(x, within)
    return float(form.constant) if form and not form.weights else None


def plain_position(x: Term) -> Axes | None:
    """The axes along which a term counts 0, 1, 2 and so on, if that is all that it does."""
    form = read(x)
    if form is None or form.constant != 0 or not form.weights:
        return None
    axes, stride = sorted(form.weights, key=form.weights.__getitem__), 1
    for axis in axes:
        if form.weights[axis] != stride:
            return None
        stride *= axis.size
    return tuple(reversed(axes))


def _step(x: Term, inputs: list[Affine | None], within: Diagonals | None) -> Affine | None:
    if x.kind is Kind.SCALAR:
        return Affine(terms.scalar_value(x), {})
    if x.kind is Kind.POSITION:
        return _position(x)
    name = x.name if x.kind is Kind.ELEMENTWISE else ""
    numbers = [form.constant if form and not form.weights else None for form in inputs]
    if name == "select_n" and numbers[0] is not None:
        return inputs[1 + int(numbers[0])]
    if name in ("and", "or") and x.dtype == bool and any(k == (name == "or") for k in numbers):
        return Affine(np.asarray(name == "or"), {})
    if not name or any(form is None for form in inputs):
        return None
    if all(k is not None for k in numbers):
        params = dict(cast(Equation, x.detail).params)
        value = constants.fold_scalars(name, params, cast(list[np.ndarray], numbers), x.dtype)
        return None if value is None else Affine(value, {})
    return _linear(name, cast(list[Affine], inputs), within)


def _position(x: Term) -> Affine | None:
    ramp, weights = cast(Ramp, x.detail), {}
    for axes, stride in zip(x.dims, ramp.strides, strict=True):
        for axis in reversed(leaves(axes)):
            weights[axis], stride = stride, stride * axis.size
    is_static = all(isinstance(n, int) for axis in weights for n in (axis.size, weights[axis]))
    return Affine(np.asarray(ramp.offset), weights) if is_static else None


def _linear(name: str, inputs: list[Affine], within: Diagonals | None) -> Affine | None:
    a, b = inputs[0], inputs[-1]
    if name in ("convert_element_type", "stop_gradient"):
        return a
    if name == "neg":
        return _combined(a, a, -2)
    if name == "mul" and not (a.weights and b.weights):
        form, factor = (a, float(b.constant)) if a.weights else (b, float(a.constant))
        return _combined(form, form, int(factor) - 1) if factor.is_integer() else None
    if name in ("add", "sub"):
        return _combined(a, b, 1 if name == "add" else -1)
    if name in constants.COMPARE:
        low, high = _range(_combined(a, b, -1), within)
        outcomes = {constants.COMPARE[name](d, 0) for d in (low, high, min(max(0, low), high))}
        return Affine(np.asarray(outcomes.pop()), {}) if len(outcomes) == 1 else None
    return None


def _combined(a: Affine, b: Affine, factor: int) -> Affine:
    weights = {
        k: a.weights.get(k, 0) + factor * b.weights.get(k, 0) for k in {*a.weights, *b.weights}
    }
    total = np.asarray(float(a.constant) + factor * float(b.constant))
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
    low, high = _range(form)
    if jnp.issubdtype(dtype, jnp.integer):
        is_held = jnp.iinfo(dtype).min <= low and high <= jnp.iinfo(dtype).max
    else:
        is_held = (
            jnp.issubdtype(dtype, jnp.floating) and max(-low, high) <= 2 ** jnp.finfo(dtype).nmant
        )
    return is_held and float(form.constant).is_integer()
