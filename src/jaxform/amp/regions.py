"""Choosing what to recompute: where checkpoints begin and end, and what they keep besides.

One checkpoint around everything would store least, but would then recompute it all at once. So
a body is cut after a product wherever that stores nothing more, and wherever little is live,
which in a residual network is the stream between two blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxform import Op

from . import analysis, contents
from .dataflow import read, union
from .decisions import Decisions

# A jitted call with more products than this gets checkpoints of its own.
_PRODUCTS_IN_A_LAYER = 8
# A cut is free if what else it stores is this much smaller than the product's result.
_NEGLIGIBLE = 8


def find(decided: Decisions) -> list[range]:
    """The ranges of operations to checkpoint."""
    held = decided.contents[:-1]
    has_half = any(
        decided.products[i].reason is None if i in decided.products else inner.undecided
        for i, inner in enumerate(held)
    )
    policy = decided.policy
    if policy.dtype == jnp.float32 or not (
        has_half and policy.recompute and decided.place.may_checkpoint
    ):
        return []
    barriers = {i for i, c in enumerate(held) if c.barrier or c.products > _PRODUCTS_IN_A_LAYER}
    edges = {0, len(held), *barriers, *(i + 1 for i in barriers)}
    spans = itertools.pairwise(sorted(edges | _cuts(decided, barriers)))
    return [range(start, stop) for start, stop in spans if start not in barriers]


def _cuts(decided: Decisions, barriers: set[int]) -> set[int]:
    ops = decided.body.ops
    narrow = {ops[i].outputs[0] for i, d in decided.products.items() if d.is_narrow}
    readers = enumerate([*(op.inputs for op in ops), decided.body.outputs])
    last_use = {v: i for i, atoms in readers for v in atoms if type(v) is not Literal}

    def weight(v: Any) -> int:
        width = 2 if v in narrow else getattr(getattr(v.aval, "dtype", None), "itemsize", 0)
        return analysis.size(v.aval) * width

    # `live[i]` is the bytes that the operations before `i` pass to the others.
    changes = [0] * (len(ops) + 2)
    dying: list[list[tuple[Any, int]]] = [[] for _ in range(len(ops) + 1)]
    for i, op in enumerate(ops):
        for v in filter(last_use.__contains__, op.outputs):
            changes[i + 1] += weight(v)
            changes[last_use[v] + 1] -= weight(v)
            dying[last_use[v]].append((v, i))
    live = list(itertools.accumulate(changes))

    candidates = {
        min(_linear_run(decided, i, barriers), key=live.__getitem__): sum(map(weight, op.outputs))
        for i, op in enumerate(ops)
        if decided.contents[i].products
        and i not in barriers
        and not any(map(decided.is_logit, op.outputs))
    }
    levels = [0, *(live[i] for i in candidates), math.inf]
    troughs = {i for k, i in enumerate(candidates) if levels[k] >= live[i] <= levels[k + 2]}

    cuts, start, extra = set(), 0, 0  # `extra` is what a cut would add to the stored values.
    for i, op in enumerate(ops):
        extra += sum(weight(v) for v in op.outputs if v in last_use and v not in narrow)
        extra -= sum(weight(v) for v, born in dying[i] if born >= start and v not in narrow)
        is_free = extra * _NEGLIGIBLE <= candidates.get(i + 1, -1)
        if is_free or i + 1 in troughs or i in barriers:
            cuts.add(i + 1)
            start, extra = i + 1, 0
    return cuts


def _linear_run(decided: Decisions, product: int, barriers: set[int]) -> Iterator[int]:
    """The places after a product at which its result has yet to be needed for a derivative."""
    ops = decided.body.ops
    for i in range(product + 1, len(ops)):
        yield i
        facts = union(read(decided.facts, ops[i].outputs))
        is_linear = facts & analysis.FRESH or not facts & analysis.DERIVED
        if i in barriers or decided.contents[i].products or not is_linear:
            return
    yield len(ops)


def softmaxes(decided: Decisions, span: range) -> dict[Any, tuple[int, ...]]:
    """The variables in a checkpoint that hold a softmax's logits, each with its axes."""
    found: dict[Any, tuple[int, ...]] = {}
    pending: set[Any] = set()  # What has come of half logits so far.
    for i in span:
        op = decided.body.ops[i]
        mine = [k for k, v in enumerate(op.inputs) if type(v) is not Literal and v in pending]
        for k in mine:
            if axes := _peak_axes(op, k):
                found[op.inputs[k]] = axes
                pending.discard(op.inputs[k])
        decision = decided.products.get(i)
        if (decision.reason is None and not decision.is_tangent) if decision else mine:
            pending.update(
                v
                for v in op.outputs
                if decided.is_logit(v)
                and decided.facts[v] & analysis.FRESH
                and v.aval.dtype == jnp.float32
                and not any(op.inputs[k] in found for k in mine)
            )
    return found


def _peak_axes(op: Op, operand: int) -> tuple[int, ...] | None:
    """The axes along which an operation takes the maximum of an operand, before any other step."""
    if op.primitive.name == "reduce_max":
        return tuple(op.params["axes"])
    for body in op.bodies if op.primitive.name in ("jit", "custom_jvp_call") else ():
        var = body.inputs[body.operands.index(operand)]
        for inner in body.ops if contents.of_body(body).exponential else ():
            for k, v in enumerate(inner.inputs):
                if v is var and (axes := _peak_axes(inner, k)):
                    return axes
    return None


def draws(decided: Decisions, span: range) -> list[Any]:
    """The variables in a checkpoint that hold random numbers, or a mask made straight from them.

    They are stored so that the bits behind them, which take more room, are not.
    """
    drawn: dict[Any, None] = {}
    for i in span:
        op, held = decided.body.ops[i], decided.contents[i]
        is_mask = op.primitive.name in ("lt", "le", "gt", "ge") and any(
            type(v) is not Literal and v in drawn for v in op.inputs
        )
        if is_mask or (held.draws and not held.products):
            drawn.update(dict.fromkeys(op.outputs))
    return list(drawn)
