"""The forward analysis: *facts*, which are bits that say what each value is made from.

    x                   VARIES
    h = x @ w + b       VARIES, ACTIVATION, LAYER, LINEAR_SINCE_MATMUL
    g = sigmoid(h)      VARIES, ACTIVATION, LAYER, GATE
    y = g * h           VARIES, ACTIVATION, LAYER

From the facts of `g` and `h`, `is_activation` can tell that the last line ends a gated unit.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.extend.core import Literal

from jaxform import Op
from jaxform._analysis import families, linearity
from jaxform._analysis.matmuls import is_matmul, size

from . import gains, summary
from .bits import Bits, union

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
LAYER = 1 << 10  # It is an activation, and a nearest matmul behind it is shaped like a layer.
SOLVED = 1 << 11  # It comes from linear algebra, by linear steps and cheap matmuls.
SPARSE = 1 << 12  # It is mostly zeros, as a one-hot vector or a banded matrix is.
MAGNIFIED = 1 << 13  # It has been multiplied by a constant above 1, and moved and scaled at most.
SQUARE = 1 << 14  # It is a square, moved and scaled at most.
NORM = 1 << 15  # It is a sum of squares or its root, moved, scaled and added to at most.
# The higher bits are the patterns that match the path of the argument that supplies it.
PATTERNS_SHIFT = 16
PATTERNS = -1 << PATTERNS_SHIFT

# A constant is sparse if at most this share of it is not zero. Half of a pruned weight is.
_SPARSE_SHARE = 1 / 4
# A larger constant is taken for a weight, and is not copied from its device to count its zeros.
_LARGEST_INSPECTED = 2**20
# The taps of a stencil that is five points wide, in three dimensions.
_MOST_TAPS = 125


def has_kind(type_: ShapedArray | Array, kind: type) -> bool:
    return hasattr(type_, "dtype") and jnp.issubdtype(type_.dtype, kind)


def of_literal(atom: Literal) -> int:
    if atom.aval.shape:
        return of_constant(atom.val)
    return ZERO if has_kind(atom.aval, jnp.number) and atom.val == 0 else 0


def of_constant(x: Array) -> int:
    facts = TRIANGULAR if _is_triangular(x) else 0
    if _is_mostly_zeros(x):
        facts |= SPARSE
    return facts


def _is_mostly_zeros(x: Array) -> bool:
    if isinstance(x, Tracer) or not isinstance(x, Array | np.ndarray):
        return False
    is_numeric = has_kind(x, jnp.number) or x.dtype == bool
    is_at_hand = getattr(x, "is_fully_addressable", True) and x.size <= _LARGEST_INSPECTED
    if not (is_numeric and is_at_hand and x.ndim > 1):
        return False
    return 0 < int(np.count_nonzero(jax.device_get(x))) <= _SPARSE_SHARE * x.size


def _is_triangular(x: Array) -> bool:
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if isinstance(x, Tracer) or len(shape) != 2 or shape[0] != shape[1] or shape[0] < 2:
        return False
    is_numeric = has_kind(x, jnp.number) or x.dtype == bool
    if not (is_numeric and getattr(x, "is_fully_addressable", True)):
        return False
    with jax.ensure_compile_time_eval():  # Two corners rule out a weight, without copying it.
        if (x[0, -1] != 0) == (x[-1, 0] != 0):
            return False
    is_nonzero = np.asarray(x) != 0
    return not np.triu(is_nonzero, 1).any() or not np.tril(is_nonzero, -1).any()


def of_results(op: Op, operands: Bits) -> Sequence[int]:
    """The facts of a first-order operation's results."""
    inherited = union(operands)
    if summary.factors(op):
        facts = VARIES | ACTIVATION | LINEAR_SINCE_MATMUL | (inherited & TANGENT)
        facts |= _of_matmul(op, inherited) if is_matmul(op) else LAYER
    else:
        facts = inherited & (VARIES | ACTIVATION | LAYER | TANGENT)
        facts |= _roles(op, operands)
        facts |= _solved(op, operands)
        facts |= _magnified(op, inherited)
        facts |= _squares(op, operands)
        if _is_sparse(op, operands):
            facts |= SPARSE
        if inherited & LINEAR_SINCE_MATMUL and _stays_linear(op.primitive.name, operands):
            facts |= LINEAR_SINCE_MATMUL
        if inherited & PATTERNS:
            facts |= _patterns_passed(op, operands)
        if summary.code_of(op) or op.effects:
            facts |= VARIES
    # An index is no activation: a mask made of sampled tokens is still a mask.
    of_integers = facts & (VARIES | ZERO | SPARSE)
    return [of_integers if has_kind(t, jnp.integer) else facts for t in op.out_types]


def is_activation(op: Op, facts: Bits) -> bool:
    """Whether it is the last step of a ReLU, of a leaky one, or of a gated unit such as GELU."""
    name = op.primitive.name
    if name in ("max", "min"):
        return ZERO in facts
    if name == "select_n":
        return bool(facts[0] & SIGN) and all(bits & ACTIVATION or bits == ZERO for bits in facts)
    is_gated = name == "mul" and any(bits & GATE for bits in facts)
    return is_gated and all(bits & ACTIVATION for bits in facts)


def _of_matmul(op: Op, inherited: int) -> int:
    follows_a_layer = bool(inherited & LAYER)
    # What a lookup gives, such as a field's patches, is still the data that it was.
    is_lookup = inherited & SPARSE and not follows_a_layer
    gains_nothing = is_lookup or gains.why_none(op, follows_a_layer=follows_a_layer)
    facts = 0 if gains_nothing else LAYER
    if inherited & SOLVED and gains.is_cheap(op):
        facts |= SOLVED
    if op.inputs[0] is op.inputs[1] and gains.sides(op).free == (1, 1):
        facts |= NORM
    return facts


def _solved(op: Op, operands: Bits) -> int:
    name = op.primitive.name
    if name in families.LINEAR_ALGEBRA:
        return SOLVED
    is_linear = name in families.LINEAR_WITHOUT_SUMS and not is_activation(op, operands)
    return union(operands) & SOLVED if is_linear else 0


def _magnified(op: Op, inherited: int) -> int:
    name = op.primitive.name
    scalars = (v.val for v in op.inputs if type(v) is Literal and not v.aval.shape)
    if name == "mul" and any(abs(factor) > 1 for factor in scalars):
        return MAGNIFIED
    return inherited & MAGNIFIED if name in families.MOVES or name in families.SCALINGS else 0


def _squares(op: Op, operands: Bits) -> int:
    """The `SQUARE` and `NORM` facts of an operation's results."""
    name, inherited = op.primitive.name, union(operands)
    is_power = name == "square" or (name == "integer_pow" and op.params["y"] == 2)
    if is_power or (name == "mul" and op.inputs[0] is op.inputs[1]):
        return SQUARE | (inherited & NORM)
    if name == "reduce_sum":
        return NORM if inherited & SQUARE else 0
    if name in families.SCALINGS:
        return _scaled(op, operands) & (SQUARE | NORM)
    if name in families.MOVES:
        return inherited & (SQUARE | NORM)
    return inherited & NORM if name in families.ADDITIONS or name == "sqrt" else 0


def _is_sparse(op: Op, operands: Bits) -> bool:
    name = op.primitive.name
    if name == "eq":  # `one_hot` and `eye` compare with a range, which is a constant array.
        pairs = zip(op.in_types, operands, strict=True)
        return any(size(type_) > 1 and not bits & VARIES for type_, bits in pairs)
    if not union(operands) & SPARSE:
        return False
    if name == "mul":  # By a number or a stencil. Data times a mask is still data.
        return any(operands[i] & SPARSE and size(op.in_types[1 - i]) <= _MOST_TAPS for i in (0, 1))
    if name == "div":
        return bool(_scaled(op, operands) & SPARSE)
    if name == "select_n":  # As in `diag`.
        return bool(operands[0] & SPARSE) and operands[1] == ZERO
    if name == "gather":
        return bool(operands[0] & SPARSE)
    keeps_zeros = name in families.MOVES or name in families.ADDITIONS
    return keeps_zeros and all(bits & SPARSE or bits == ZERO for bits in operands)


def _scaled(op: Op, operands: Bits) -> int:
    """The facts of the operand that is multiplied or divided by one number, or 0 if none is."""
    for i in linearity.FACTORS[op.primitive.name]:
        if size(op.in_types[1 - i]) == 1:
            return operands[i]
    return 0


def _roles(op: Op, operands: Bits) -> int:
    """The facts that mark a result as a gate, a sign, a factorisation or the like."""
    name, inherited = op.primitive.name, union(operands)
    if name in families.SATURATIONS:
        return GATE
    if name in families.LINEAR_ALGEBRA:
        return FACTORED
    if name in families.COMPARISONS:
        if name == "ne" and op.inputs[0] is op.inputs[1]:
            return IS_NAN
        return SIGN if ZERO in operands else 0
    if name in families.MOVES and len(operands) == 1:
        return inherited & (ZERO | GATE | SIGN | IS_NAN | FACTORED | TRIANGULAR)
    activations = [bits for bits in operands if bits & ACTIVATION]
    if len(activations) > 1 and name != "select_n":
        return 0
    if name in families.SCALINGS or name in families.MOVES or name == "select_n":
        return inherited & (GATE | FACTORED | TRIANGULAR)
    return inherited & GATE if name in families.ADDITIONS else 0


def _stays_linear(name: str, operands: Bits) -> bool:
    if name in families.SCALINGS:
        return any(not operands[1 - i] & VARIES for i in linearity.FACTORS[name])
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
    if name in families.MOVES:
        return inherited & PATTERNS
    # A matrix may have a matmul added to it, as a low-rank update.
    shape = op.out_types[0].shape
    is_matrix = sum(length != 1 for length in shape) > 1
    if not is_matrix:
        return 0
    pairs = zip(operands, op.in_types, strict=True)
    return union(facts for facts, type_ in pairs if type_.shape == shape) & PATTERNS
