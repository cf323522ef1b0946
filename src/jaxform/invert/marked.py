"""The primitive that marks a call with an inverse of the user's own, and its rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxform import Op, markers
from jaxform._common.trees import PyTree

from .cells import Cell, NonInvertibleError, is_whole

Function = Callable[..., PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """`solve(inputs, outputs, shares, ildj)` gives inputs and their shares, all as flat lists."""

    name: str
    solve: Function

    def __repr__(self) -> str:
        return self.name


def _batch(
    args: Sequence[Array], axes: Sequence[Any], *, count: int, rule: Rule
) -> tuple[Any, Any]:
    def solve(*arrays: Array) -> Any:
        return jax.vmap(lambda *lane: rule.solve(*lane, arrays[-1]))(*arrays[:-1])

    lanes = markers.lanes_first(args, axes)
    return custom_inverse_p.bind(*lanes, count=count, rule=Rule(rule.name, solve)), [0] * count


# Its operands are a call's results, then its arguments. Other transforms see the call as it is.
custom_inverse_p = markers.marker("custom_inverse", _batch, lambda **_: set())


def rule(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    count = len(results)
    if not all(map(is_whole, results)) or all(map(is_whole, operands[count:])):
        return operands, operands[:count]
    inputs = [cell.value if is_whole(cell) else None for cell in operands[count:]]
    outputs, shares = [cell.value for cell in results], [cell.shares for cell in results]
    try:
        solved = op.params["rule"].solve(inputs, outputs, shares, ildj)
    except NonInvertibleError:
        return None
    except jax.errors.UnexpectedTracerError as error:
        raise TypeError(
            f"The custom inverse of {op.params['rule']}, called at {op.source}, closes over a "
            "value that was computed in the function being inverted. Pass that value to the "
            "function as a keyword: its inverse then gets it too."
        ) from error
    learnt: list[Any] = [None] * count
    for value, share, type_ in zip(*solved, op.in_types[count:], strict=True):
        if value is not None and jnp.shape(value) != type_.shape:
            raise TypeError(
                f"The custom inverse of {op.params['rule']}, called at {op.source}, gave an array "
                f"of shape {jnp.shape(value)} for an argument of shape {type_.shape}."
            )
        is_found = value is not None
        learnt.append(
            Cell(jnp.asarray(value, type_.dtype), None, _spread(share, type_)) if is_found else None
        )
    return learnt, results


def _spread(share: Any, type_: ShapedArray) -> Any:
    """Shares for each element, from those or from their total."""
    if share is None or jnp.shape(share) == type_.shape:
        return share
    return jnp.full(type_.shape, jnp.sum(share) / max(type_.size, 1))
