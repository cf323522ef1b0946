"""All that the store pass has to say about one body."""

from __future__ import annotations

import functools

from jax.extend.core import Var

from ..decide.decisions import Decisions
from . import quantised, regions, rounding, softmax, storage
from .quantised import Mark


class Plan:
    """Operations are given by their indices.

    Attributes:
        regions: The ranges of operations to checkpoint, each with its kind of checkpoint.
        checkpointed: The operations that are in a checkpoint of autocast's, here or further out.
        marks: What to apply to some variables, once they are computed.
        stored_operands: For some products, the operands whose narrow copies are to be stored.
        early: The operations to run on a rounded operand.
        streams: For some additions, the operand that must have been written to memory.
        upcasts: The casts to float32 whose half operands the backward pass is to keep.
        copies: What makes the FP8 copies of some variables. It applies their marks too.
        norms: Rules that help it.
    """

    def __init__(self, decided: Decisions) -> None:
        own, ops = regions.find(decided), decided.body.ops
        spans = [range(len(ops))] if decided.place.checkpointed else own
        self.regions = {
            span: storage.checkpoint_signs
            if regions.only_gates(decided, span)
            else storage.checkpoint
            for span in own
        }
        self.checkpointed = {i for span in spans for i in span}
        self.early, self.streams = rounding.early(decided), rounding.streams(decided)
        self.upcasts = rounding.upcasts(decided, own) if decided.policy.recompute else set()
        self.marks: dict[Var, Mark] = {}
        self.stored_operands: dict[int, list[int]] = {}
        for span in spans:
            self._mark(decided, span, is_own=bool(own))
        self.copies, self.norms = quantised.marks(decided, self.marks), quantised.norms(decided)
        for span in own:
            inputs = regions.narrow_inputs(decided, span)
            for i in filter(decided.products.__contains__, span if inputs else ()):
                operands = enumerate(ops[i].inputs)
                self.stored_operands[i] = [k for k, v in operands if type(v) is Var and v in inputs]

    def _mark(self, decided: Decisions, span: range, *, is_own: bool) -> None:
        """Where a variable is named twice, the later mark holds."""
        dtype, marks = decided.policy.dtype, self.marks
        for var in rounding.leaving(decided, span) if is_own else ():
            marks[var] = functools.partial(storage.narrowed, dtype)
        for var in rounding.biased(decided, span):
            marks[var] = functools.partial(storage.with_half_cotangent, dtype)
        marks |= dict.fromkeys(regions.kept_whole(decided, span), storage.stored)
        for var, axes in softmax.find(decided, span).items():
            marks[var] = functools.partial(storage.softmax_logits, axes, dtype)
