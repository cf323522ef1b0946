"""The plan that one device runs, in which some axes are shorter.

An `iota` along such an axis no longer counts from zero, so the positions become operands.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform.axes import random_bits

from ..terms import build
from ..terms.model import Function, Indexed, Iota, Term
from ..terms.named_axes import Axes, Axis, numbered
from ..terms.plans import Plan

# Numbers from this one down are those of no axis of a frozen region, or of a mixture.
_FIRST_NEW = -2


class Local(NamedTuple):
    """A plan whose last operands are the positions along each of `positioned`."""

    plan: Plan
    positioned: Axes


def shortened(plan: Plan, lengths: Mapping[Axis, int]) -> Local:
    """An axis whose length becomes 1 is dropped."""
    indexed = [x for x in plan.terms if isinstance(x, Indexed)]
    positioned = tuple(axis for axis in lengths if any(axis in _ramp(x) for x in indexed))
    count = len(plan.operands)
    positions = {a: build.operand(count + i, [a], jnp.int32) for i, a in enumerate(positioned)}
    plan = plan.rewritten(lambda _, x: _at(x, positions) if isinstance(x, Indexed) else x)
    plan = dataclasses.replace(plan, operands=(*plan.operands, *positions.values()))
    return Local(renamed(plan, {axis: [n] for axis, n in lengths.items()}), positioned)


def renamed(plan: Plan, factors: Mapping[Axis, Sequence[int]]) -> Plan:
    """With new axes of these lengths in the place of some. The last of the row's is the row."""
    numbers = iter(range(_FIRST_NEW, -(2**31), -1))
    new = {
        axis: tuple(
            numbered(next(numbers), n, may_be_split=len(lengths) > 1 and not i)
            for i, n in enumerate(lengths)
            if n > 1
        )
        for axis, lengths in factors.items()
    }

    def rename(axes: Axes) -> Axes:
        return tuple(part for axis in axes for part in new.get(axis, (axis,)))

    return dataclasses.replace(
        plan.rewritten(lambda _, x: x.renamed(rename)),
        operands=tuple(x.renamed(rename) for x in plan.operands),
        row=rename((plan.row,))[-1],
        columns=rename(plan.columns),
        needed=plan.needed and plan.needed.renamed(rename),
        devices=None,
        shares=(),
    )


def has_given_positions(x: Term) -> bool:
    return isinstance(x, Function) and isinstance(x.fn, _Index)


def _ramp(x: Indexed) -> dict[Axis, int]:
    return dict(x.ramp.of_each_axis())


def _at(x: Indexed, positions: Mapping[Axis, Term]) -> Term:
    ramp = _ramp(x)
    if ramp.keys().isdisjoint(positions):
        return x
    along = [positions.get(axis) or build.position((axis,)) for axis in ramp]
    kind = _Index if isinstance(x, Iota) else _Bits
    fn = kind(tuple(ramp.values()), x.ramp.offset, x.dtype)
    return Function((*x.inputs, *along), x.axes, x.dtype, fn)


@dataclasses.dataclass(frozen=True)
class _Index:
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype

    def __call__(self, *positions: Array) -> Array:
        steps = [x * stride for x, stride in zip(positions, self.strides, strict=True)]
        return sum(steps[1:], steps[0] + self.offset).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class _Bits:
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype

    def __call__(self, *arrays: Array) -> Array:
        ramp = [*zip(arrays[2:], self.strides, strict=True)]
        return random_bits.at(arrays[:2], ramp, self.offset, self.dtype)
