"""The forward analysis: bits that say what each value of a program is made from."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.extend.core import Literal

from jaxform import Op
from jaxform._analysis import families

from . import summary
from .dataflow import Bits, union

VARIES = 1  # It is not a constant.
ACTIVATION = 2  # It is an activation: a matmul's result has gone into it.
LINEAR_SINCE_MATMUL = 4  # It is a matmul's result after linear steps at most.
TANGENT = 8  # It is linear in the tangents of a derivative rule, so JAX may transpose it.
ZERO = 16  # With no other fact, it is the constant 0.
GATE = 32  # It is a sigmoid or the like, moved and scaled at most.
SIGN = 64  # It is a comparison with 0.
IS_NAN = 128  # It is a comparison of a value with itself.
FACTORED = 256  # It is the result of a factorisation or a solve, moved and scaled at most.
TRIANGULAR = 512  # It is a triangular matrix that the code closes over, moved and scaled at most.
# The higher bits are the patterns that match the path of the argument that supplies it.
PATTERNS_SHIFT = 10
PATTERNS = -1 << PATTERNS_SHIFT


def has_kind(type_: ShapedArray | Array, kind: type) -> bool:
    return hasattr(type_, "dtype") and jnp.issubdtype(type_.dtype, kind)


def of_literal(atom: Literal) -> int:
    if atom.aval.shape:
        return of_constant(atom.val)
    return ZERO if has_kind(atom.aval, jnp.number) and atom.val == 0 else 0


def of_constant(x: Array) -> int:
    """`TRIANGULAR` for a constant that is a triangular matrix, and otherwise 0."""
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if isinstance(x, Tracer) or len(shape) != 2 or shape[0] != shape[1] or shape[0] < 2:
        return 0
    if not has_kind(x, jnp.number) and x.dtype != bool:
        return 0
    with jax.ensure_compile_time_eval():  # Two corners rule out a weight, without copying it.
        if not getattr(x, "is_fully_addressable", True) or (x[0, -1] != 0) == (x[-1, 0] != 0):
            return 0
    matrix = np.asarray(x) != 0
    return TRIANGULAR * (not np.triu(matrix, 1).any() or not np.tril(matrix, -1).any())


def of_results(op: Op, operands: Bits) -> Sequence[int]:
    """The facts of a first-order operation's results."""
    name, inherited = op.primitive.name, union(operands)
    if summary.factors(op):
        facts = VARIES | ACTIVATION | LINEAR_SINCE_MATMUL | inherited & TANGENT
    else:
        facts = inherited & (VARIES | ACTIVATION | TANGENT) | _roles(op, operands)
        if inherited & LINEAR_SINCE_MATMUL and _stays_linear(name, operands):
            facts |= LINEAR_SINCE_MATMUL
        if inherited & PATTERNS:
            facts |= _patterns_passed(op, operands)
        if summary.code_of(op) or op.effects:
            facts |= VARIES
    # An index is no activation: a mask made of sampled tokens is still a mask.
    return [facts & (VARIES | ZERO) if has_kind(t, jnp.integer) else facts for t in op.out_types]


def _roles(op: Op, operands: Bits) -> int:
    """The facts that mark a result as a gate, a sign, a factorisation or the like."""
    name, inherited = op.primitive.name, union(operands)
    if name in families.SATURATIONS:
        return GATE
    if name in families.LINEAR_ALGEBRA:
        return FACTORED
    if name in families.COMPARISONS:
        return (
            IS_NAN if op.inputs[0] is op.inputs[1] and name == "ne" else SIGN * (ZERO in operands)
        )
    if name in families.MOVES and len(operands) == 1:
        return inherited & (ZERO | GATE | SIGN | IS_NAN | FACTORED | TRIANGULAR)
    if sum(bool(bits & ACTIVATION) for bits in operands) > 1 and name != "select_n":
        return 0
    if name in families.SCALINGS or name in families.MOVES or name == "select_n":
        return inherited & (GATE | FACTORED | TRIANGULAR)
    return inherited & GATE if name in families.ADDITIONS else 0


def _stays_linear(name: str, operands: Bits) -> bool:
    if name in families.SCALINGS:
        return not operands[1] & VARIES or (name == "mul" and not operands[0] & VARIES)
    if name == "select_n":
        return not operands[0] & ACTIVATION
    return name in families.MOVES or name in families.ADDITIONS


def _patterns_passed(op: Op, operands: Bits) -> int:
    """The `keep` and `force` patterns that a result inherits from a weight among its operands.

    A weight is followed while it is being prepared, and not into the activations.
    """
    name, inherited = op.primitive.name, union(operands)
    if name not in families.ARITHMETIC or (name == "gather" and op.in_types[0].ndim == 2):
        return 0  # Rows looked up in a table are activations.
    if not inherited & ACTIVATION:
        return inherited & PATTERNS
    # A matrix may have a matmul added to it, as a low-rank update.
    shape = op.out_types[0].shape
    matrices = (
        facts
        for facts, type_ in zip(operands, op.in_types, strict=True)
        if name in families.MOVES or (type_.shape == shape and sum(d != 1 for d in shape) > 1)
    )
    return union(matrices) & PATTERNS
