"""Choosing what to recompute: where checkpoints begin and end, and what they keep besides.

One checkpoint around everything would store least, but would then recompute it all at once. So
a body is cut after a matmul wherever that stores nothing more, and wherever little is live,
which in a residual network is the stream between two blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxform._analysis import families
from jaxform._analysis.matmuls import size

from ..analysis.bits import read, union
from ..analysis.decisions import Decisions
from ..analysis.origins import ACTIVATION, LINEAR_SINCE_MATMUL, has_kind

# A jitted call with more matmuls than this gets checkpoints of its own.
_MATMULS_IN_A_LAYER = 8
# A cut is free if what else it stores is this much smaller than the matmul's result.
_NEGLIGIBLE = 8


def find(decisions: Decisions) -> list[range]:
    """The ranges of operations to checkpoint."""
    op_summaries = decisions.summaries[:-1]
    has_half = any(
        decisions.matmuls[i].reason is None
        if i in decisions.matmuls
        else inner.has_undecided_matmul
        for i, inner in enumerate(op_summaries)
    )
    policy = decisions.policy
    if policy.dtype == jnp.float32 or not (
        has_half and policy.recompute and decisions.context.may_checkpoint
    ):
        return []
    barriers = {
        i for i, c in enumerate(op_summaries) if c.is_barrier or c.matmuls > _MATMULS_IN_A_LAYER
    }
    edges = {0, len(op_summaries), *barriers, *(i + 1 for i in barriers)}
    spans = itertools.pairwise(
        sorted(_split_long_spans(decisions, edges | _cuts(decisions, barriers)))
    )
    return [_trim_span(decisions, range(a, b)) for a, b in spans if a not in barriers]


def _trim_span(decisions: Decisions, span: range) -> range:
    """A checkpoint's span, without the additions and weight all-gathers at its end.

    XLA fuses nothing across the end of a checkpoint in the backward pass. If the span ends at a
    matmul, the cotangent that crosses it is half, and its cast fuses with the kernel that makes it.
    If the span ended with the all-gather of a sharded weight, XLA would sum that weight's whole
    gradient on every device.
    """
    while len(span) > 1 and _is_weight_move_or_index(decisions, span[-1]):
        span = span[:-1]
    for i in reversed(span):
        if decisions.summaries[i].matmuls:
            is_stored_in_half = not decisions.in_half.isdisjoint(decisions.body.ops[i].outputs)
            return range(span.start, i + 1) if is_stored_in_half else span
        if decisions.body.ops[i].primitive.name not in families.ADDITIONS | families.MOVES:
            break
    return span


def _is_weight_move_or_index(decisions: Decisions, index: int) -> bool:
    op = decisions.body.ops[index]
    if decisions.summaries[index].matmuls or union(decisions.facts_of(op.inputs)) & ACTIVATION:
        return False
    return op.primitive.name in families.MOVES or not any(
        has_kind(t, jnp.inexact) for t in op.out_types
    )


def _cuts(decisions: Decisions, barriers: set[int]) -> set[int]:
    """The indices at which one checkpoint should end and the next begin."""
    ops = decisions.body.ops
    in_half = decisions.in_half
    readers = enumerate([*(op.inputs for op in ops), decisions.body.outputs])
    last_use = {v: i for i, atoms in readers for v in atoms if type(v) is not Literal}

    def stored_bytes(v: Var) -> int:
        width = 2 if v in in_half else getattr(getattr(v.aval, "dtype", None), "itemsize", 0)
        return size(v.aval) * width

    # `live[i]` is the bytes that the operations before `i` pass to the others.
    changes = [0] * (len(ops) + 2)
    dying: list[list[tuple[Any, int]]] = [[] for _ in range(len(ops) + 1)]
    for i, op in enumerate(ops):
        for v in filter(last_use.__contains__, op.outputs):
            changes[i + 1] += stored_bytes(v)
            changes[last_use[v] + 1] -= stored_bytes(v)
            dying[last_use[v]].append((v, i))
    live = list(itertools.accumulate(changes))

    result_bytes_by_cut = {
        min(_linear_run(decisions, i, barriers), key=live.__getitem__): sum(
            map(stored_bytes, op.outputs)
        )
        for i, op in enumerate(ops)
        if decisions.summaries[i].matmuls
        and i not in barriers
        and not any(map(decisions.is_logit, op.outputs))
    }
    levels = [0, *(live[i] for i in result_bytes_by_cut), math.inf]
    local_minima = {
        i for k, i in enumerate(result_bytes_by_cut) if levels[k] >= live[i] <= levels[k + 2]
    }

    cuts, start, extra = set(), 0, 0  # `extra` is what a cut would add to the stored values.
    for i, op in enumerate(ops):
        extra += sum(stored_bytes(v) for v in op.outputs if v in last_use and v not in in_half)
        extra -= sum(stored_bytes(v) for v, born in dying[i] if born >= start and v not in in_half)
        is_free = extra * _NEGLIGIBLE <= result_bytes_by_cut.get(i + 1, -1)
        if is_free or i + 1 in local_minima or i in barriers:
            cuts.add(i + 1)
            start, extra = i + 1, 0
    return cuts


def _split_long_spans(decisions: Decisions, edges: set[int]) -> set[int]:
    """The edges, with a cut before a matmul wherever a checkpoint would have too many.

    A chain of matmuls that all give logits offers no other place for a cut.
    """
    count, cuts = 0, set(edges)
    for i, inner_summary in enumerate(decisions.summaries[:-1]):
        count = 0 if i in edges else count
        if inner_summary.matmuls and count >= _MATMULS_IN_A_LAYER:
            cuts.add(i)
            count = 0
        count += inner_summary.matmuls
    return cuts


def _linear_run(decisions: Decisions, matmul: int, barriers: set[int]) -> Iterator[int]:
    """The indices after a matmul, up to the first operation whose derivative needs its result."""
    ops = decisions.body.ops
    for i in range(matmul + 1, len(ops)):
        yield i
        if i in barriers or not _is_linear(decisions, i):
            return
    yield len(ops)


def _is_linear(decisions: Decisions, index: int) -> bool:
    """Whether an operation's derivative needs no activation."""
    facts = union(read(decisions.facts, decisions.body.ops[index].outputs))
    is_shallow = facts & LINEAR_SINCE_MATMUL or not facts & ACTIVATION
    return bool(is_shallow) and not decisions.summaries[index].matmuls


def always_saved(decisions: Decisions, span: range) -> list[Any]:
    """The variables in a checkpoint that are saved, although they are cheap to recompute.

    Random numbers, or a mask made straight from them, are smaller than the raw random bits. A
    comparison of two activations could come out differently if one of them were recomputed.
    """
    drawn: set[Var] = set()
    kept: list[Any] = []
    for i in span:
        op, inner_summary = decisions.body.ops[i], decisions.summaries[i]
        name, inputs = op.primitive.name, [v for v in op.inputs if type(v) is not Literal]
        compares = name in families.COMPARISONS
        if (inner_summary.has_random_draws and not inner_summary.matmuls) or (
            compares and drawn.intersection(inputs)
        ):
            drawn.update(op.outputs)
            kept += op.outputs
        elif compares and all(bits & ACTIVATION for bits in read(decisions.facts, op.inputs)):
            kept += op.outputs
    return kept


def half_inputs(decisions: Decisions, span: range) -> set[Var]:
    """The activations that come into a checkpoint only to be multiplied in half, or added to.

    Their half copies are stored in place of the float32 originals. A loop's carry is often one.
    """
    ops = decisions.body.ops
    made = {v for i in span for v in ops[i].outputs}
    wanted: set[Var] = set()
    needed: set[Var] = set()
    for i in reversed(span):
        decision, op = decisions.matmuls.get(i), ops[i]
        inputs = {v for v in op.inputs if type(v) is not Literal}
        if decision and decision.reason is None:
            wanted |= {v for v in inputs - made if decisions.facts[v] & ACTIVATION}
            needed |= inputs & made
        elif op.primitive.name not in families.ADDITIONS or needed.intersection(op.outputs):
            needed |= inputs
    return wanted - needed - decisions.in_half


def needs_only_signs(decisions: Decisions, span: range) -> bool:
    """Whether a checkpoint's derivative needs only the signs at a ReLU, as at a body's end."""
    return all(_is_linear(decisions, i) or decisions.body.ops[i].name == "relu" for i in span)
