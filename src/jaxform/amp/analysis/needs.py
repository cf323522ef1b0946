"""The backward analysis: *demands*, which are bits that say how much precision a value needs.

A demand passes from a result to the operands through every primitive, unless this module says that
the primitive stops it. So if the analysis cannot tell whether a value needs float32, it keeps
float32. A matmul stops most demands, and `_through_matmul` has the exceptions.

For example, read this from the bottom up. The matmul's result gets `PHASE`, and stays in float32:

    h = x @ w
    a = 30 * h      A large factor turns the ANGLE of `a` into a demand for PHASE on `h`.
    y = sin(a)      A sine demands ANGLE of `a`.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxform import Body, Op
from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul, size

from . import gains, structure, summary
from .bits import Bits, union
from .origins import ACTIVATION, IS_NAN, LAYER, MAGNIFIED, NORM, ZERO, has_kind, is_activation

EXACT = 1  # It is factorised, or is the matrix of a solve.
PHASE = 2  # It is an angle that may grow far beyond one turn.
LOGIT = 4  # It reaches a softmax, a ranking or a result, so its absolute error matters.
AMPLIFIED = 8  # It is a logit once it has been multiplied, perhaps by a large number.
SUMMED = 16  # It is added up along an axis.
ANGLE = 32  # A sine is taken of it, after linear steps at most.
INTEGER = 64  # It is used as an integer.
EXPONENT = 128  # It is exponentiated, after linear steps, bounds and roots at most.
DIFFERENCED = 256  # Its elements are subtracted from one another, and that is exponentiated.
LOGARITHM = 512  # Its logarithm is taken, so a small element needs as many digits as a large one.
DISTANCE = 1024  # It cancels against squared norms, and what is left is exponentiated or ranked.
UPSTREAM = 2048  # It goes into a cheap matmul whose result needs float32.
RANKED = 4096  # Its extremes are taken, after linear steps, bounds and roots at most.

NEEDS_FLOAT32 = EXACT | INTEGER | PHASE
_LOGITS = LOGIT | AMPLIFIED
# A factor this large takes an angle of ordinary size beyond one turn.
_TURN = 6
# A sum that is longer than any band of a spectrum, as a mean squared error is, averages out errors.
_LONGEST_BAND = 2048
# After one of these, a value is a network's activation, which was not meant to be exact.
_NONLINEARITIES = families.BOUNDED | families.EXPONENTIALS
_KEEPS_AN_EXPONENT = families.LINEAR_WITHOUT_SUMS | {"clamp", "max", "min", "sqrt"}


def of_operands(body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
    """The demands on each operand of `body.ops[index]`, or `()` if there are none.

    `demand` is the union of those on its results. `facts` has each operand's bits from `origins`.
    """
    op = body.ops[index]
    name = op.primitive.name
    if is_matmul(op):
        return [_through_matmul(body, op, facts, demand)] * 2
    if summary.is_mixture(op):  # Like any layer, it rounds what it reads.
        return ()
    if factors := summary.factors(op):  # Fused attention's other floats are biases.
        others = op.in_types[factors:]
        of_others = [LOGIT | EXPONENT if has_kind(type_, jnp.floating) else 0 for type_ in others]
        return [0] * factors + of_others
    logit = demand & LOGIT
    if exact := _exact_operands(op):
        return [logit | EXACT if i in exact else logit for i in range(len(facts))]
    if _makes_integer(body, op):
        return [logit | INTEGER] + [logit] * (len(facts) - 1)

    if name in families.BOUNDED and demand & INTEGER:
        # Rounding a tanh or the like to an integer is quantisation.
        demand = (demand & ~INTEGER) | _LOGITS
    if name in families.STOPS_DEMANDS or not (demand or name in families.CREATES_DEMANDS):
        return ()
    if _passes_operands_to_bodies(op):
        return ()
    if _tests_sign(op, facts):
        return ()  # Rounding changes no sign, and makes no NaN.
    return _through_arithmetic(body, index, facts, demand)


def _through_arithmetic(body: Body, index: int, facts: Bits, demand: int) -> list[int]:
    """The demands on the operands of an ordinary operation, which passes them on."""
    op = body.ops[index]
    name = op.primitive.name
    common = (
        (demand & NEEDS_FLOAT32)
        | _of_any_operand(body, op, demand)
        | _exponent(op, demand)
        | _ranked(op, demand)
        | _up_to_a_layer(body, index, facts, demand)
        | _distance(op, facts, demand)
    )
    logits = _logits(body, index, facts, demand) if demand & LOGIT else ()
    demands = []
    for i, type_ in enumerate(op.in_types):
        if has_kind(type_, jnp.integer):
            demands.append(0)
        elif logits:
            demands.append(common | logits[i])
        else:
            demands.append(common)
    if name == "select_n" and facts[0] & IS_NAN:  # As in softplus, the last is taken only for NaN.
        demands[2] &= ~(LOGARITHM | UPSTREAM)
    if name == "div":  # A sum that normalises an angle does not make it grow.
        demands[1] &= ~ANGLE
    return demands


def is_phase(operands: Bits, demand: int) -> bool:
    """Whether a matmul makes an angle that may be many turns.

    Fourier features of an input are, for all that can be told. A hidden layer with a sine for its
    activation function is only if its author scales it up.
    """
    facts = union(operands)
    may_be_large = facts & MAGNIFIED or not facts & LAYER
    return bool(demand & PHASE or (demand & ANGLE and may_be_large))


def _through_matmul(body: Body, op: Op, facts: Bits, demand: int) -> int:
    """The demands on both operands of a matmul."""
    # A filterbank of any size keeps the quiet parts of a spectrum apart from the loud ones.
    passed = demand & LOGARITHM
    # However `a` was rounded, `a @ a.T` is positive semidefinite, and so can be factorised.
    is_gram = op.outputs[0] in structure.of(body).grams
    needs = INTEGER | UPSTREAM | (0 if is_gram else EXACT)
    if (demand & needs or is_phase(facts, demand)) and gains.is_cheap(op):
        passed |= UPSTREAM
    return passed


def _up_to_a_layer(body: Body, index: int, facts: Bits, demand: int) -> int:
    """The `LOGARITHM` and `UPSTREAM` demands on an operation's operands.

    These cross matmuls, so they would reach a whole network if its nonlinearities did not end them.
    """
    op = body.ops[index]
    name = op.primitive.name
    passed = demand & (LOGARITHM | UPSTREAM)
    if name in families.LOGARITHMS:
        return passed | LOGARITHM
    if not passed or name in _NONLINEARITIES or is_activation(op, facts):
        return 0
    is_stream = name in families.ADDITIONS and structure.of(body).is_residual(op, index)
    if is_stream or _ignores_small_elements(op):
        passed &= UPSTREAM  # A Kalman filter's covariance is updated as a residual stream is.
    return passed


def _ignores_small_elements(op: Op) -> bool:
    if op.primitive.name == "reduce_sum":
        return size(op.in_types[0]) > _LONGEST_BAND * size(op.out_types[0])
    return op.primitive.name == "reduce_max"


def _distance(op: Op, facts: Bits, demand: int) -> int:
    """The `DISTANCE` demand, which starts at the sums in `exp(2 * x @ y - x @ x - y @ y)`."""
    name = op.primitive.name
    if name in families.ADDITIONS and demand & (EXPONENT | RANKED) and union(facts) & NORM:
        return DISTANCE
    return demand & DISTANCE if name in families.LINEAR_WITHOUT_SUMS else 0


def _tests_sign(op: Op, facts: Bits) -> bool:
    if op.primitive.name in families.COMPARISONS:
        return ZERO in facts or op.inputs[0] is op.inputs[1]
    return op.primitive.name == "convert_element_type" and op.out_types[0].dtype == bool


def _passes_operands_to_bodies(op: Op) -> bool:
    """Whether the dataflow analysis follows its operands into its bodies instead."""
    return any(i is not None for body in summary.code_of(op) for i in body.operands)


def _exact_operands(op: Op) -> Sequence[int]:
    """The operands that an operation uses as exact numbers."""
    name = op.primitive.name
    if op.kind == "solver":  # The operator, but not the right-hand side.
        return range(sum(op.params["const_lengths"]))
    if name in families.LINEAR_ALGEBRA or op.name in ("det", "_det"):
        return range(1 if name == "triangular_solve" else len(op.inputs))
    return ()


def _makes_integer(body: Body, op: Op) -> bool:
    """Whether it makes a whole number of its first operand, other than to choose a branch."""
    name = op.primitive.name
    if name in families.ROUNDINGS:
        return has_kind(op.in_types[0], jnp.floating)
    return (
        name in families.CASTS
        and has_kind(op.out_types[0], jnp.integer)
        and not has_kind(op.in_types[0], jnp.integer)
        and op.outputs[0] not in structure.of(body).branch_indices
    )


def _of_any_operand(body: Body, op: Op, demand: int) -> int:
    """The demands that an operation makes on all its operands alike."""
    name = op.primitive.name
    if name in families.RANKINGS or (name in families.EXPONENTIALS and demand & SUMMED):
        return LOGIT
    if name in families.WAVES or (name == "exp" and has_kind(op.in_types[0], jnp.complexfloating)):
        return ANGLE
    if name in families.SUMS:
        return SUMMED | PHASE if demand & ANGLE else SUMMED
    if name not in families.LINEAR_WITHOUT_SUMS:
        return 0
    passed = demand & ANGLE
    if name != "div":
        passed |= demand & SUMMED
    if demand & ANGLE and (_magnifies(op) or _accumulates(body, op)):
        passed |= PHASE
    return passed


def _exponent(op: Op, demand: int) -> int:
    """The `EXPONENT` and `DIFFERENCED` demands on an operation's operands."""
    name = op.primitive.name
    if name in families.EXPONENTIALS:
        return EXPONENT
    if not demand & EXPONENT or name not in _KEEPS_AN_EXPONENT:
        return 0
    if name == "sub" and _is_outer(op):
        return EXPONENT | DIFFERENCED
    return demand & (EXPONENT | DIFFERENCED)


def _ranked(op: Op, demand: int) -> int:
    name = op.primitive.name
    if name in families.EXTREMES:
        return RANKED
    return demand & RANKED if name in _KEEPS_AN_EXPONENT else 0


def _is_outer(op: Op) -> bool:
    """Whether it broadcasts its operands against each other, as `t[:, None] - t` does."""
    return size(op.out_types[0]) > max(map(size, op.in_types))


def _magnifies(op: Op) -> bool:
    """Whether it multiplies by a large constant, or makes a table of times and frequencies."""
    if op.primitive.name != "mul":
        return False
    is_large = any(
        type(v) is Literal and not v.aval.shape and abs(v.val) >= _TURN for v in op.inputs
    )
    return is_large or _is_outer(op)


def _accumulates(body: Body, op: Op) -> bool:
    """Whether it adds to a loop's carry."""
    if op.primitive.name not in families.ADDITIONS:
        return False
    pairs = zip(body.outputs, body.carries, strict=True)
    carries = [body.inputs[i] for v, i in pairs if i is not None and v is op.outputs[0]]
    return any(v is carry for v in op.inputs for carry in carries)


def _logits(body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
    """The `LOGIT` and `AMPLIFIED` demands on each operand, given that the result is a logit."""
    op = body.ops[index]
    name = op.primitive.name
    passed = demand & _LOGITS
    if name == "select_n" and facts[0] & IS_NAN:
        return [0, passed, 0]
    if is_activation(op, facts) or (name in families.SATURATIONS and not demand & AMPLIFIED):
        return ()
    if name in families.ADDITIONS and structure.of(body).is_residual(op, index):
        return ()
    if name in families.SCALINGS:
        return [_scaled_logit(op, position, facts, passed) for position in (0, 1)]
    return [passed] * len(facts)


def _scaled_logit(op: Op, position: int, facts: Bits, passed: int) -> int:
    """The demands on one operand of a multiplication or a division whose result is a logit."""
    other = 1 - position
    # A norm or a temperature that is computed from the logits needs no more than they do.
    if size(op.in_types[position]) < size(op.in_types[other]) and facts[other] & ACTIVATION:
        return 0
    return passed | AMPLIFIED if _may_amplify(op, position) else passed


def _may_amplify(op: Op, position: int) -> bool:
    """Whether a multiplication or a division may enlarge the operand at `position`."""
    other = op.inputs[1 - position]
    if type(other) is not Literal or other.aval.shape:
        return True
    is_numerator = op.primitive.name != "mul" and position == 0
    return abs(other.val) < 1 if is_numerator else abs(other.val) > 1
