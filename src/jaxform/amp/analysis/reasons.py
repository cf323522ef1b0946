"""Why a float32 matmul stays in float32: it would gain little, or its result needs precision."""

from __future__ import annotations

from jaxform import Op
from jaxform._analysis.matmuls import contracted_size, is_matmul

from ..policy import Reason, has_precision, tagged_reason
from . import gains, needs
from .bits import Bits, union
from .needs import DIFFERENCED, DISTANCE, EXACT, EXPONENT, INTEGER, LOGARITHM, PHASE, UPSTREAM
from .origins import (
    ACTIVATION,
    FACTORED,
    LAYER,
    LINEAR_SINCE_MATMUL,
    SOLVED,
    SPARSE,
    TRIANGULAR,
    VARIES,
)

# A one-hot vector that is longer than this picks from a vocabulary, at the cost of a model's head.
_LONGEST_LOOKUP = 1024


def of(op: Op, operands: Bits, demand: int) -> Reason | None:
    """The reason for a matmul or a fused operation, or None if it should be rounded.

    `operands` has the facts of each operand, and `demand` the demands on the results.
    """
    if not is_matmul(op):  # Each of its matmuls was judged before it was fused.
        return _used_exactly(operands, demand)
    if has_precision(op):
        return Reason.PRECISION
    return (
        tagged_reason(op.local_scope)
        or _gains_nothing(op, operands)
        or _needs_precision(op, operands, demand)
        or _lookup(op, operands)
    )


def _gains_nothing(op: Op, operands: Bits) -> Reason | None:
    reason = gains.why_none(op, follows_a_layer=bool(union(operands) & LAYER))
    if reason is Reason.FEW_TERMS and _ends_an_adapter(op, operands):
        return None
    if reason is None and _ends_at_coordinates(op, operands):
        return Reason.THIN
    return reason


def _ends_an_adapter(op: Op, operands: Bits) -> bool:
    """Whether it is the second matmul of `x @ a @ b`, with a low rank.

    Its operand has been rounded already, and its result is as large as a layer's, so storing that
    in half matters.
    """
    shape = gains.sides(op)
    if shape.terms <= 1:
        return False
    for weight, activation in ((0, 1), (1, 0)):
        is_projected = operands[activation] & LAYER and operands[activation] & LINEAR_SINCE_MATMUL
        is_wide_weight = not operands[weight] & ACTIVATION and shape.free[weight] >= gains.TILE
        if is_projected and is_wide_weight:
            return True
    return False


def _ends_at_coordinates(op: Op, operands: Bits) -> bool:
    """Whether it sums a wide result of float32 matmuls into a few columns.

    That is how forces come of a function of all pairs of points.
    """
    free = gains.sides(op).free
    for wide, narrow in ((0, 1), (1, 0)):
        is_from_float32 = operands[wide] & ACTIVATION and not operands[wide] & LAYER
        if is_from_float32 and free[narrow] < gains.TILE <= free[wide]:
            return True
    return False


def _needs_precision(op: Op, operands: Bits, demand: int) -> Reason | None:
    if demand & EXPONENT and (demand & DIFFERENCED or _sums_by_matrix(op, operands)):
        return Reason.RUNNING_SUM
    if reason := _used_exactly(operands, demand):
        return reason
    if needs.is_phase(operands, demand):
        return Reason.PHASE
    if demand & LOGARITHM:
        return Reason.LOGARITHM
    if demand & DISTANCE:
        return Reason.DISTANCE
    if demand & UPSTREAM:
        return Reason.UPSTREAM
    return Reason.FACTOR if union(operands) & SOLVED and gains.is_cheap(op) else None


def _used_exactly(operands: Bits, demand: int) -> Reason | None:
    if demand & (EXACT | INTEGER):
        return Reason.EXACT
    if demand & PHASE:
        return Reason.PHASE
    return Reason.FACTOR if union(operands) & FACTORED else None


def _lookup(op: Op, operands: Bits) -> Reason | None:
    """A one-hot or banded operand leaves few terms in each sum, however many are written."""
    if union(operands) & LAYER:  # Such as tokens on their way to experts, which are half already.
        return None
    shape = gains.sides(op)
    is_lookup = any(
        operands[1 - table] & SPARSE
        and (shape.terms <= _LONGEST_LOOKUP or shape.free[table] < gains.TILE)
        for table in (0, 1)
    )
    return Reason.LOOKUP if is_lookup else None


def _sums_by_matrix(op: Op, operands: Bits) -> bool:
    """Whether an operand is square, and is a constant or is triangular."""
    terms = contracted_size(op)
    return any(
        type_.shape.count(terms) > 1 and (bits & TRIANGULAR or not bits & VARIES)
        for type_, bits in zip(op.in_types, operands, strict=True)
    )
