"""Which of the matmuls that run in half should run in FP8."""

from __future__ import annotations

from jaxform import Op
from jaxform._analysis.matmuls import contracted_size, size
from jaxform._analysis.primitives import REARRANGEMENTS

from ..policy import Half
from .bits import Bits
from .origins import ACTIVATION
from .uses import Uses

# Quantising costs time in proportion to each operand and the result, and FP8 saves it in proportion
# to the work. On an H100 they balance where 1/rows + 1/columns + 1/terms is about 1 / this.
_BALANCE = 800


def objection(op: Op, facts: Bits, uses: Uses, *, is_logit: bool, is_forced: bool) -> Half | None:
    """Why a half matmul should not run in FP8, or None if it should."""
    if op.primitive.name != "dot_general":
        return Half.KIND
    if is_forced:
        return None
    if is_logit:
        return Half.LOGITS
    if all(bits & ACTIVATION for bits in facts):
        return Half.NO_WEIGHT
    terms = contracted_size(op)
    result_size = size(op.out_types[0])
    work = result_size * (terms if isinstance(terms, int) else 1)
    # Matmuls that share an operand share the cost of quantising it.
    operand_size = sum(size(v.aval) / max(uses.matmuls(v), 1) for v in op.inputs)
    return None if work > _BALANCE * (result_size + operand_size) else Half.SMALL


def activation(op: Op, facts: Bits, uses: Uses) -> tuple[int, bool]:
    """The operand that is not the weight, and whether that is only a guess.

    Before the first matmul, it is known if it has the higher rank and is not just an argument.
    """
    side = max((0, 1), key=lambda k: (facts[k] & ACTIVATION, op.in_types[k].ndim))
    if not facts[1 - side] & ACTIVATION and facts[side] & ACTIVATION:
        return side, False
    maker = uses.maker(op.inputs[side])
    is_made = maker is not None and maker.primitive.name not in REARRANGEMENTS - {"gather"}
    has_higher_rank = op.in_types[side].ndim > op.in_types[1 - side].ndim
    return side, not (is_made and has_higher_rank)
