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
from jax.extend.core import Literal, Var

from jaxform._common.products import size

from .. import kinds
from ..decide.dataflow import read, union
from ..decide.decisions import Decisions
from ..decide.facts import DERIVED, FRESH, has_kind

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
    spans = itertools.pairwise(sorted(_shortened(decided, edges | _cuts(decided, barriers))))
    return [_trimmed(decided, range(a, b)) for a, b in spans if a not in barriers]


def _trimmed(decided: Decisions, span: range) -> range:
    """Without the additions after its last product, such as that to a residual stream.

    XLA fuses nothing across the end of a checkpoint in the backward pass. This way the cotangent
    that crosses it is the product's, which is half, and is rounded by the kernel that makes it.
    Nor does it end by gathering a weight, or XLA would sum its whole gradient on every device.
    """
    while len(span) > 1 and _only_prepares(decided, span[-1]):
        span = span[:-1]
    for i in reversed(span):
        if decided.contents[i].products:
            is_narrow = not decided.narrow.isdisjoint(decided.body.ops[i].outputs)
            return range(span.start, i + 1) if is_narrow else span
        if decided.body.ops[i].primitive.name not in kinds.ADDITIONS | kinds.MOVES:
            break
    return span


def _only_prepares(decided: Decisions, index: int) -> bool:
    op = decided.body.ops[index]
    if decided.contents[index].products or union(decided.facts_of(op.inputs)) & DERIVED:
        return False
    return op.primitive.name in kinds.MOVES or not any(
        has_kind(t, jnp.inexact) for t in op.out_types
    )


def _cuts(decided: Decisions, barriers: set[int]) -> set[int]:
    ops = decided.body.ops
    narrow = decided.narrow
    readers = enumerate([*(op.inputs for op in ops), decided.body.outputs])
    last_use = {v: i for i, atoms in readers for v in atoms if type(v) is not Literal}

    def weight(v: Var) -> int:
        width = 2 if v in narrow else getattr(getattr(v.aval, "dtype", None), "itemsize", 0)
        return size(v.aval) * width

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


def _shortened(decided: Decisions, edges: set[int]) -> set[int]:
    """Logits offer no cut, but a long chain of them needs some: before a product is the place."""
    count, found = 0, set(edges)
    for i, held in enumerate(decided.contents[:-1]):
        count = 0 if i in edges else count
        if held.products and count >= _PRODUCTS_IN_A_LAYER:
            found.add(i)
            count = 0
        count += held.products
    return found


def _linear_run(decided: Decisions, product: int, barriers: set[int]) -> Iterator[int]:
    """The places after a product at which its result has yet to be needed for a derivative."""
    ops = decided.body.ops
    for i in range(product + 1, len(ops)):
        yield i
        if i in barriers or not _is_linear(decided, i):
            return
    yield len(ops)


def _is_linear(decided: Decisions, index: int) -> bool:
    """Whether an operation's derivative needs no activation."""
    facts = union(read(decided.facts, decided.body.ops[index].outputs))
    is_shallow = facts & FRESH or not facts & DERIVED
    return bool(is_shallow) and not decided.contents[index].products


def kept_whole(decided: Decisions, span: range) -> list[Any]:
    """The variables in a checkpoint that are stored as they are, although they are cheap.

    Random numbers, or a mask made straight from them, take less room than the bits behind them.
    A comparison of two activations could come out differently if one of them were recomputed.
    """
    drawn: set[Var] = set()
    kept: list[Any] = []
    for i in span:
        op, held = decided.body.ops[i], decided.contents[i]
        name, inputs = op.primitive.name, [v for v in op.inputs if type(v) is not Literal]
        compares = name in kinds.COMPARISONS
        if (held.draws and not held.products) or (compares and drawn.intersection(inputs)):
            drawn.update(op.outputs)
            kept += op.outputs
        elif compares and all(bits & DERIVED for bits in read(decided.facts, op.inputs)):
            kept += op.outputs
    return kept


def narrow_inputs(decided: Decisions, span: range) -> set[Var]:
    """The activations that come into a checkpoint only to be multiplied in half, or added to.

    Their half copies are stored, so that they are not. A loop's carry is often one.
    """
    ops = decided.body.ops
    made = {v for i in span for v in ops[i].outputs}
    wanted: set[Var] = set()
    needed: set[Var] = set()
    for i in reversed(span):
        decision, op = decided.products.get(i), ops[i]
        inputs = {v for v in op.inputs if type(v) is not Literal}
        if decision and decision.reason is None:
            wanted |= {v for v in inputs - made if decided.facts[v] & DERIVED}
            needed |= inputs & made
        elif op.primitive.name not in kinds.ADDITIONS or needed.intersection(op.outputs):
            needed |= inputs
    return wanted - needed - decided.narrow


def only_gates(decided: Decisions, span: range) -> bool:
    """Whether a checkpoint's derivative needs only the signs at a ReLU, as at a body's end."""
    return all(_is_linear(decided, i) or decided.body.ops[i].name == "relu" for i in span)
