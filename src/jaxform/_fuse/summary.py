"""A quick test of whether a body may hold anything to tile, so that most are never searched."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from jaxform import Body, Op
from jaxform._analysis.families import COMPARISONS, EXPONENTIALS, RANKINGS

from . import policies
from .operation import Tiled
from .regions import seeds

# One of these chooses a token's experts.
_CHOICES = COMPARISONS | RANKINGS | {"gather", "logistic", "scatter", "scatter-add"}


class _Contents(NamedTuple):
    has_matmul: bool = False
    has_exponential: bool = False
    has_seed: bool = False
    has_choice: bool = False


_SUMMARIES: weakref.WeakKeyDictionary[object, _Contents] = weakref.WeakKeyDictionary()


def is_tiled(op: Op) -> bool:
    """Whether an operation is one that takes the place of a region, or a derivative of one."""
    return isinstance(op.params.get("operation"), (Tiled, *policies.TILED))


def may_fuse(body: Body) -> bool:
    """False if a body holds nothing to tile, at any depth."""
    summary = _of_body(body)
    return summary.has_seed or (
        summary.has_matmul and (summary.has_exponential or summary.has_choice)
    )


def _of_body(body: Body) -> _Contents:
    if body.jaxpr not in _SUMMARIES:
        _SUMMARIES[body.jaxpr] = _joined([*map(_of_op, body.ops)])
    return _SUMMARIES[body.jaxpr]


def _of_op(op: Op) -> _Contents:
    if is_tiled(op):
        return _Contents(has_seed=True)
    if op.primitive.name == "dot_general":
        return _Contents(has_matmul=True, has_seed=seeds.expands(op))
    name = op.primitive.name
    has_seed = name == "ragged_dot_general" or seeds.outgrows(op)
    own = _Contents(False, name in EXPONENTIALS, has_seed, name in _CHOICES)
    return _joined([own, *map(_of_body, op.bodies)])


def _joined(parts: list[_Contents]) -> _Contents:
    return _Contents(*map(any, zip(_Contents(), *parts, strict=True)))
