"""The pools and ReLUs that make a convolutional net's residual stream.

A half convolution reads each one, and the skip connection gets the same half copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax.extend.core import Var

from jaxform import Body, Op
from jaxform._analysis import families

from . import summary
from .bits import read
from .needs import LOGIT, NEEDS_FLOAT32
from .origins import ACTIVATION, TANGENT
from .uses import Uses


def find(
    body: Body, matmuls: Sequence[int], facts: dict[Var, int], demands: Mapping[Var, int]
) -> set[int]:
    """The indices of those operations. `matmuls` has the indices of the half matmuls."""
    ops = body.ops
    convolutions = (ops[i] for i in matmuls if ops[i].primitive.name == "conv_general_dilated")
    read_in_half = {op.inputs[0] for op in convolutions if type(op.inputs[0]) is Var}
    if not read_in_half:
        return set()
    uses = Uses(body)

    def may_round(var: Var) -> bool:
        if var.aval.dtype != "float32" or not facts[var] & ACTIVATION or facts[var] & TANGENT:
            return False
        return not demands.get(var, 0) & (LOGIT | NEEDS_FLOAT32)

    return {
        i
        for i, op in enumerate(ops)
        if any(var in read_in_half and may_round(var) for var in op.outputs)
        and (op.primitive.name in families.POOLS or _ends_a_block(op, uses, facts))
    }


def _ends_a_block(op: Op, uses: Uses, facts: dict[Var, int]) -> bool:
    """Whether it is `relu(x + f(x))`. Rounding would lose the small steps of `x + h * f(x)`."""
    total = uses.maker(op.inputs[0]) if summary.is_relu(op) else None
    if total is None or total.primitive.name != "add":
        return False
    is_step = any(
        term.primitive.name in families.SCALINGS and any(t.size == 1 for t in term.in_types)
        for term in filter(None, map(uses.maker, total.inputs))
    )
    is_residual = all(bits & ACTIVATION for bits in read(facts, total.inputs))
    return is_residual and not is_step and total.in_types[0].shape == total.in_types[1].shape
