"""Everything that this pass decides about one body."""

from __future__ import annotations

import functools
from collections.abc import Callable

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
        new_spans, ops = regions.find(decisions), decisions.body.ops
        spans = [range(len(ops))] if decisions.context.checkpointed else new_spans
        self.regions: dict[range, Callable[[Flat], Flat]] = {
            span: storage.checkpoint_signs
            if regions.needs_only_signs(decisions, span)
            else storage.checkpoint
            for span in new_spans
        }
        # As regions, equal mixtures are differentiated once. They have checkpoints of their own.
        mixtures = (i for i, op in enumerate(ops) if summary.is_mixture(op))
        self.regions |= {range(i, i + 1): storage.as_it_is for i in mixtures}
        self.checkpointed = {i for span in spans for i in span}
        self.cast_first, self.residual_adds = (
            rounding.cast_first(decisions),
            rounding.residual_adds(decisions),
        )
        self.upcasts = (
            rounding.upcasts(decisions, new_spans) if decisions.policy.recompute else set()
        )
        self.marks: dict[Var, Mark] = {}
        self.stored_operands: dict[int, list[int]] = {}
        for span in spans:
            self._mark(decisions, span, is_new=bool(new_spans))
        self.copies, self.norms = (
            fp8_copies.marks(decisions, self.marks),
            fp8_copies.norms(decisions),
        )
        for span in new_spans:
            inputs = regions.half_inputs(decisions, span)
            for i in filter(decisions.matmuls.__contains__, span if inputs else ()):
                operands = enumerate(ops[i].inputs)
                self.stored_operands[i] = [k for k, v in operands if type(v) is Var and v in inputs]

    def _mark(self, decisions: Decisions, span: range, *, is_new: bool) -> None:
        """Fill in `marks` for one checkpoint. Of two marks for a variable, the later holds."""
        dtype, marks = decisions.policy.dtype, self.marks
        for var in rounding.leaving(decisions, span) if is_new else ():
            marks[var] = functools.partial(storage.held_in_half, dtype)
        for var in rounding.biased(decisions, span):
            marks[var] = functools.partial(storage.with_half_cotangent, dtype)
        marks |= dict.fromkeys(regions.always_saved(decisions, span), storage.stored)
        for var, axes in logits.find(decisions, span).items():
            marks[var] = functools.partial(storage.softmax_logits, axes, dtype)
