"""What the backward pass of one body keeps, and in which dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jax.extend.core import Var

from jaxform._common.functions import Flat

from ..analysis import summary
from ..analysis.decisions import Decisions
from . import fp8_copies, logits, regions, rounding, storage
from .fp8_copies import Mark


class ResidualPlan:
    """The checkpoints and the storage of one body. Operations are identified by index.

    Attributes:
        regions: Ranges of operations, each with its kind of checkpoint, if it has one.
        checkpointed: The operations that are in a checkpoint of autocast's, here or further out.
        marks: For some variables, a function that says how they are stored.
        stored_operands: For some matmuls, the operands whose half copies are to be stored.
        cast_first: The pools and transfers whose operand is cast first, as their result would be.
        residual_adds: For some additions, the operand that must have been written to memory.
        upcasts: The casts to float32 whose half operands the backward pass is to keep.
        copies: What makes the FP8 copies of some variables. It applies their marks too.
        norms: Rules for the norms before FP8 matmuls, which make row maxima cheap to find.
    """

    def __init__(self, decisions: Decisions) -> None:
        new_spans = regions.find(decisions)
        # A checkpoint further out covers the whole body.
        spans = [range(len(decisions.body.ops))] if decisions.context.checkpointed else new_spans
        self.regions = _regions(decisions, new_spans)
        self.checkpointed = {i for span in spans for i in span}
        self.stored_operands = _stored_operands(decisions, new_spans)
        self.marks: dict[Var, Mark] = {}
        for span in spans:
            self.marks |= _marks(decisions, span, is_new=bool(new_spans))

        self.cast_first = rounding.cast_first(decisions)
        self.residual_adds = rounding.residual_adds(decisions)
        self.upcasts: set[int] = set()
        if decisions.policy.recompute:
            self.upcasts = rounding.upcasts(decisions, new_spans)

        self.copies = fp8_copies.marks(decisions, self.marks)
        self.norms = fp8_copies.norms(decisions)


def _regions(decisions: Decisions, spans: Sequence[range]) -> dict[range, Callable[[Flat], Flat]]:
    wrappers: dict[range, Callable[[Flat], Flat]] = {}
    for span in spans:
        needs_only_signs = regions.needs_only_signs(decisions, span)
        wrappers[span] = storage.checkpoint_signs if needs_only_signs else storage.checkpoint
    # As regions, equal mixtures are differentiated once. They have checkpoints of their own.
    for i, op in enumerate(decisions.body.ops):
        if summary.is_mixture(op):
            wrappers[range(i, i + 1)] = storage.as_it_is
    return wrappers


def _stored_operands(decisions: Decisions, spans: Sequence[range]) -> dict[int, list[int]]:
    positions = {}
    for span in spans:
        inputs = regions.half_inputs(decisions, span)
        if not inputs:
            continue
        for i in span:
            if i in decisions.matmuls:
                operands = enumerate(decisions.body.ops[i].inputs)
                positions[i] = [k for k, v in operands if type(v) is Var and v in inputs]
    return positions


def _marks(decisions: Decisions, span: range, *, is_new: bool) -> dict[Var, Mark]:
    """The marks in one checkpoint. Of two marks for a variable, the later holds."""
    dtype = decisions.policy.dtype
    marks: dict[Var, Mark] = {}
    if is_new:
        for var in rounding.leaving(decisions, span):
            marks[var] = functools.partial(storage.held_in_half, dtype)
    for var in rounding.biased(decisions, span):
        marks[var] = functools.partial(storage.with_half_cotangent, dtype)
    for var in regions.always_saved(decisions, span):
        marks[var] = storage.stored
    for var, axes in logits.find(decisions, span).items():
        marks[var] = functools.partial(storage.softmax_logits, axes, dtype)
    return marks
