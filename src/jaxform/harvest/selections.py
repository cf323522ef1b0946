"""What `vmap` leaves of a `cond` whose lanes take different branches.

JAX runs every branch in line, each after a comparison `index == i`, and then selects by `index`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxform import Op


@dataclasses.dataclass
class BranchSelection:
    """`starts` has each branch's comparison. `end` is None if the cond has no result."""

    starts: list[Op]
    branches: list[list[Op | BranchSelection]]
    end: Op | None


def _compared(op: Op) -> tuple[Any, int] | None:
    if op.primitive.name == "eq" and op.in_types[0].dtype == jnp.int32:
        index, number = op.inputs
        if index.aval.shape and type(number) is Literal and not number.aval.shape:
            return index, int(number.val)
    return None


def _bounds(ops: Sequence[Op], first: int) -> tuple[list[int], int | None] | None:
    """Where each branch starts and where the last one ends, if the first starts at `first`."""
    index = ops[first].inputs[0]
    starts, selectors, is_guarded = [first], {id(index)}, False
    for i in range(first + 1, len(ops)):
        op, name, compared = ops[i], ops[i].primitive.name, _compared(ops[i])
        if compared and compared[0] is index and compared[1] == len(starts):
            starts.append(i)
        elif name == "broadcast_in_dim" and op.inputs[0] is index:
            selectors.add(id(op.outputs[0]))
        elif name == "select_n" and id(op.inputs[0]) in selectors:
            return (starts, i) if len(op.inputs) == len(starts) + 1 else None
        elif name == "stop_gradient" and i == first + 1:  # JAX guards each branch's operands so.
            is_guarded = op.source == ops[first].source
    return (starts, None) if is_guarded and len(starts) > 1 else None


def group(ops: Sequence[Op]) -> list[Op | BranchSelection]:
    """The operations, with those of each such cond gathered."""
    items: list[Op | BranchSelection] = []
    i = 0
    while i < len(ops):
        compared = _compared(ops[i])
        if not (compared and compared[1] == 0 and (bounds := _bounds(ops, i))):
            items.append(ops[i])
            i += 1
            continue
        starts, end = bounds
        i = starts[-1] + 1 if end is None else end
        branches = [group(ops[a + 1 : b]) for a, b in zip(starts, (*starts[1:], i), strict=True)]
        items.append(
            BranchSelection([ops[k] for k in starts], branches, None if end is None else ops[i])
        )
    return items
