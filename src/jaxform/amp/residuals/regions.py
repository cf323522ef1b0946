"""Choosing what to recompute: where checkpoints begin and end, and what they keep besides.

One checkpoint around everything would store least, but would then recompute it all at once. So
a body is cut after a matmul wherever that stores nothing more, and wherever little is live,
which in a residual network is the stream between two blocks.

A cut at index `i` lies just before operation `i`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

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
_HALF_ITEMSIZE = 2


def find(decisions: Decisions) -> list[range]:
    """The ranges of operations to checkpoint."""
    policy = decisions.policy
    is_allowed = policy.recompute and decisions.context.may_checkpoint
    if policy.dtype == jnp.float32 or not is_allowed or not _may_have_half_matmul(decisions):
        return []
    op_summaries = decisions.summaries[:-1]
    barriers = {
        i
        for i, contents in enumerate(op_summaries)
        if contents.is_barrier or contents.matmuls > _MATMULS_IN_A_LAYER
    }
    edges = {0, len(op_summaries), *barriers, *(i + 1 for i in barriers)}
    edges |= _cuts(decisions, barriers)
    edges = _split_long_spans(decisions, edges)
    return [
        _trim_span(decisions, range(start, stop))
        for start, stop in itertools.pairwise(sorted(edges))
        if start not in barriers
    ]


def _may_have_half_matmul(decisions: Decisions) -> bool:
    """Whether one of the body's own matmuls is half, or one further in is yet to be decided."""
    if any(decision.reason is None for decision in decisions.matmuls.values()):
        return True
    return any(
        contents.has_undecided_matmul and i not in decisions.matmuls
        for i, contents in enumerate(decisions.summaries[:-1])
    )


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
    if op.primitive.name in families.MOVES:
        return True
    return not any(has_kind(type_, jnp.inexact) for type_ in op.out_types)


class _Liveness:
    """How long each result in a body is needed, and what it would take to store.

    Attributes:
        last_use: The index of the last reader of each variable that has one.
        live: For each index, the bytes that the operations before it pass to the others.
        dying: For each index, the variables that are last read there, with their makers' indices.
    """

    def __init__(self, decisions: Decisions) -> None:
        ops = decisions.body.ops
        self._in_half = decisions.in_half
        readers = enumerate([*(op.inputs for op in ops), decisions.body.outputs])
        self.last_use = {v: i for i, atoms in readers for v in atoms if type(v) is not Literal}

        self.dying: list[list[tuple[Var, int]]] = [[] for _ in range(len(ops) + 1)]
        changes = [0] * (len(ops) + 2)
        for i, op in enumerate(ops):
            for var in op.outputs:
                if var in self.last_use:
                    nbytes = self.stored_bytes(var)
                    changes[i + 1] += nbytes
                    changes[self.last_use[var] + 1] -= nbytes
                    self.dying[self.last_use[var]].append((var, i))
        self.live = list(itertools.accumulate(changes))

    def stored_bytes(self, var: Var) -> int:
        if var in self._in_half:
            return size(var.aval) * _HALF_ITEMSIZE
        dtype = getattr(var.aval, "dtype", None)  # A token has none.
        return size(var.aval) * getattr(dtype, "itemsize", 0)


def _cuts(decisions: Decisions, barriers: set[int]) -> set[int]:
    """The indices at which one checkpoint should end and the next begin."""
    liveness = _Liveness(decisions)
    result_bytes = _candidate_cuts(decisions, barriers, liveness)
    dips = _local_minima(list(result_bytes), liveness.live)

    cuts = set()
    start = 0
    # What a cut would add to the stored values. Half results are stored in any case.
    extra = 0
    for i, op in enumerate(decisions.body.ops):
        for var in op.outputs:
            if var in liveness.last_use and var not in decisions.in_half:
                extra += liveness.stored_bytes(var)
        for var, made_at in liveness.dying[i]:
            if made_at >= start and var not in decisions.in_half:
                extra -= liveness.stored_bytes(var)
        cut = i + 1
        is_free = extra * _NEGLIGIBLE <= result_bytes.get(cut, -1)
        if is_free or cut in dips or i in barriers:
            cuts.add(cut)
            start = cut
            extra = 0
    return cuts


def _candidate_cuts(
    decisions: Decisions, barriers: set[int], liveness: _Liveness
) -> dict[int, int]:
    """The best place for a cut after each matmul, with the bytes of that matmul's results."""
    result_bytes = {}
    for i, op in enumerate(decisions.body.ops):
        if not decisions.summaries[i].matmuls or i in barriers:
            continue
        if any(map(decisions.is_logit, op.outputs)):
            continue
        cut = min(_linear_run(decisions, i, barriers), key=liveness.live.__getitem__)
        result_bytes[cut] = sum(map(liveness.stored_bytes, op.outputs))
    return result_bytes


def _local_minima(cuts: Sequence[int], live: Sequence[int]) -> set[int]:
    """The cuts at which no more is live than at the one before and the one after."""
    levels = [0, *(live[cut] for cut in cuts), math.inf]
    return {cut for k, cut in enumerate(cuts) if live[cut] <= min(levels[k], levels[k + 2])}


def _split_long_spans(decisions: Decisions, edges: set[int]) -> set[int]:
    """The edges, with a cut before a matmul wherever a checkpoint would have too many.

    A chain of matmuls that all give logits offers no other place for a cut.
    """
    cuts = set(edges)
    count = 0
    for i, inner_summary in enumerate(decisions.summaries[:-1]):
        if i in edges:
            count = 0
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


def always_saved(decisions: Decisions, span: range) -> list[Var]:
    """The variables in a checkpoint that are saved, although they are cheap to recompute.

    Random numbers, or a mask made straight from them, are smaller than the raw random bits. A
    comparison of two activations could come out differently if one of them were recomputed.
    """
    drawn: set[Var] = set()
    kept: list[Var] = []
    for i in span:
        op, inner_summary = decisions.body.ops[i], decisions.summaries[i]
        draws = inner_summary.has_random_draws and not inner_summary.matmuls
        compares = op.primitive.name in families.COMPARISONS
        masks = compares and any(type(v) is not Literal and v in drawn for v in op.inputs)
        if draws or masks:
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
    multiplied: set[Var] = set()
    needed: set[Var] = set()  # The backward pass reads these in float32, or recomputes from them.
    for i in reversed(span):
        decision, op = decisions.matmuls.get(i), ops[i]
        inputs = {v for v in op.inputs if type(v) is not Literal}
        if decision and decision.reason is None:
            multiplied |= {v for v in inputs - made if decisions.facts[v] & ACTIVATION}
            needed |= inputs & made
        elif op.primitive.name not in families.ADDITIONS or needed.intersection(op.outputs):
            needed |= inputs
    return multiplied - needed - decisions.in_half


def needs_only_signs(decisions: Decisions, span: range) -> bool:
    """Whether a checkpoint's derivative needs only the signs at a ReLU, as at a body's end."""
    return all(_is_linear(decisions, i) or decisions.body.ops[i].name == "relu" for i in span)
