"""Finding the weights that have an update, and the matmuls that read them.

A forward analysis, `UPDATES`, gives each value the facts below. For a LoRA layer:

    a, b, w                 STORED
    update = 2 * (a @ b)    LOW_RANK        It contracts fewer elements than either side has.
    merged = w + update     UPDATED
    y = x @ merged          ACTIVATION

A backward analysis, `READERS`, then marks `merged` and `update` as `MULTIPLIED`, since a matmul
reads them. Only such values are worth holding in parts.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal
from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._analysis import families, linearity, matmuls, primitives
from jaxform._analysis.matmuls import contracted_size, is_matmul, size

from ..analysis import summary
from ..analysis.bits import Bits, Demands, Facts, union

ACTIVATION = 1  # The result of a matmul that is not low-rank has gone into it.
LOW_RANK = 2  # It is a low-rank matmul, moved and scaled at most.
DERIVED = 4  # It is any other function of those and of weights, as LoHa's update is.
UPDATED = 8  # It is a weight plus some low-rank matmuls, moved and scaled at most.
# It is an array with an update of any other form. So is `tokens + positions`, so this counts only
# where a matmul has its weight.
ADJUSTED = 16
STORED = 32  # It is an argument or a closed-over array, moved and scaled by a smaller one at most.
VARIES = 64  # It is not a constant.
QUANTISED = 128  # Its author has rounded it, or something that has gone into it.
NEAR_ONE = 256  # It is 1 plus a weight, moved at most.
ZERO = 512  # With no other fact, it is the constant 0.
ONE = 1024  # With no other fact, it is the constant 1.
EMBEDDED = 2048  # Rows of a table have gone into it, with no matmul since.

MULTIPLIED = 1  # The only demand: a matmul reads it as part of an updated weight.

HAS_UPDATE = UPDATED | ADJUSTED
IS_FOLLOWED = LOW_RANK | HAS_UPDATE
_FROM_MATMUL = ACTIVATION | LOW_RANK | DERIVED | UPDATED
_WEIGHT = STORED | VARIES

# These put the elements of several arrays into one.
_JOINS = primitives.names("concatenate dynamic_update_slice pad scatter scatter-add select_n stack")
# An update stays one through these, which have a single term.
_OF_ONE_TERM = (primitives.EXACT_MOVES - _JOINS) | {"convert_element_type", "neg", "reduce_sum"}
ADD_OR_SUB = primitives.names("add sub")
_QUANTISERS = families.ROUNDINGS | primitives.names("reduce_precision sign")
# A factor may be an activation only at a rank this much below the sides. A layer's width is not.
_VERY_LOW = 8


class _Updates(Facts):
    def of_literal(self, atom: Literal) -> int:
        if atom.aval.shape:
            return _WEIGHT
        if atom.val == 0:
            return ZERO
        return ONE if atom.val == 1 else 0

    def of_constant(self, value: ArrayLike) -> int:
        return _WEIGHT

    def of_unwired(self, body: Body, operands: Bits) -> int:
        return _WEIGHT

    def transfer(self, op: Op, operands: Bits) -> Sequence[int]:
        if summary.factors(op):
            kind = LOW_RANK if _is_low_rank(op, operands) else ACTIVATION
            return [VARIES | kind] * len(op.outputs)
        facts = union(operands)
        kind = _kind(op, operands) if op.inputs and op.outputs else 0
        if not kind and facts & _FROM_MATMUL:
            kind = ACTIVATION if facts & ACTIVATION else DERIVED
        inherited = facts & (VARIES | QUANTISED | EMBEDDED)
        if op.primitive.name == "gather" and op.in_types[0].ndim == 2:
            inherited |= EMBEDDED
        if _quantises(op):
            inherited |= QUANTISED
        return [kind | inherited] * len(op.outputs)


class _Readers(Demands):
    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        op, demand = body.ops[index], union(results)
        if is_matmul(op):
            sides = updated_sides(op, facts)
            return [MULTIPLIED if i in sides else 0 for i in range(len(facts))]
        if not demand or summary.code_of(op):
            return ()
        return [demand if bits & IS_FOLLOWED else 0 for bits in facts]


UPDATES = _Updates()
READERS = _Readers(UPDATES)


def of_arguments(body: Body) -> Bits:
    """The facts of a whole function's inputs."""
    return (_WEIGHT,) * len(body.inputs)


def updated_sides(op: Op, operands: Bits) -> list[int]:
    """Which operands of a matmul are updated weights."""
    sides = []
    for side, bits in enumerate(operands[:2]):
        # A loop's carry may start as a sum of embeddings, and go on as an activation.
        if bits & ACTIVATION:
            continue
        if bits & UPDATED or (bits & ADJUSTED and side == _weight_side(op, operands)):
            sides.append(side)
    return sides


def _weight_side(op: Op, operands: Bits) -> int | None:
    """Which operand of a matmul is its weight. In a first layer, only their layouts can tell."""
    if op.primitive.name != "dot_general":
        return 1
    if union(operands) & ACTIVATION:
        return 1 if operands[0] & ACTIVATION else 0
    (_, contracted), (batch, _) = op.params["dimension_numbers"]
    if batch:  # Both have a value for each example, as queries and keys do.
        return None
    left, right = op.in_types
    # `w @ x` contracts the last axis of `x`, also under `vmap`. `x @ w` contracts the first of `w`.
    is_on_the_left = left.ndim == 2 and tuple(contracted) == (right.ndim - 1,)
    return 0 if is_on_the_left else 1


def _is_low_rank(op: Op, operands: Bits) -> bool:
    if op.primitive.name != "dot_general":
        return False
    rank = contracted_size(op)
    sides = [math.prod(matmuls.free_lengths(op, side)) for side in (0, 1)]
    is_real = jnp.issubdtype(op.out_types[0].dtype, jnp.floating)
    if not is_real or not all(isinstance(n, int) for n in (rank, *sides)):
        return False
    if union(operands) & (_FROM_MATMUL | EMBEDDED):
        return rank * _VERY_LOW <= min(sides)
    return rank < min(sides)


def _kind(op: Op, operands: Bits) -> int:
    """What an operation's results are, or 0 if they are nothing in particular."""
    name = op.primitive.name
    if name in _OF_ONE_TERM:
        return _of_move(op, operands[0])
    if name in families.SCALINGS:
        return _of_scaling(op, operands)
    is_float32 = getattr(op.out_types[0], "dtype", None) == jnp.float32
    if not is_float32:
        return 0
    if name in ADD_OR_SUB:
        return _of_sum(op, operands)
    return _of_join(op, operands) if name in _JOINS else 0


def _quantises(op: Op) -> bool:
    if op.primitive.name != "convert_element_type":
        return op.primitive.name in _QUANTISERS
    old, new = op.in_types[0].dtype, op.out_types[0].dtype
    is_fp8 = jnp.issubdtype(new, jnp.floating) and new.itemsize == 1
    return jnp.issubdtype(old, jnp.floating) and (is_fp8 or jnp.issubdtype(new, jnp.integer))


def _of_move(op: Op, bits: int) -> int:
    """The facts of its first operand that survive an operation with a single term."""
    if len(op.outputs) > 1 and len(op.inputs) > 1:  # Each result is another operand.
        return 0
    name, old, new = op.primitive.name, op.in_types[0], op.out_types[0]
    kept = ACTIVATION | DERIVED | ZERO
    if name not in ("neg", "reduce_sum"):
        kept |= ONE | NEAR_ONE
    if name not in ("gather", "reduce_sum") and size(new) <= size(old):
        kept |= STORED
    dtype = getattr(new, "dtype", bool)
    if jnp.issubdtype(dtype, jnp.floating):
        kept |= LOW_RANK
    # A weight that its author rounds is theirs to round. The rows of a table are activations.
    is_lookup = name == "gather" and old.ndim == 2
    is_summed_to_vector = name == "reduce_sum" and not _is_matrix(new)
    if dtype == jnp.float32 and not is_lookup and not is_summed_to_vector:
        kept |= HAS_UPDATE
    return bits & kept


def _of_scaling(op: Op, operands: Bits) -> int:
    """What a product or a quotient is. Each factor is tried as the one that the other scales."""
    shape = op.out_types[0].shape
    kinds = 0
    for side in linearity.FACTORS[op.primitive.name]:
        scaled, scale = operands[side], operands[1 - side]
        if scaled & ACTIVATION or (scale & ACTIVATION and not scaled & IS_FOLLOWED):
            continue
        if op.in_types[side].shape == shape and not scale & IS_FOLLOWED:
            kinds |= scaled & IS_FOLLOWED
            is_scale_smaller = op.in_types[1 - side].shape != shape
            if is_scale_smaller:
                kinds |= scaled & STORED
        if scaled & UPDATED and scale & DERIVED:  # It is normalised, by DoRA or by a layer norm.
            kinds = (kinds & ~UPDATED) | ADJUSTED
        if scaled & HAS_UPDATE and not kinds & HAS_UPDATE:  # As in a Kronecker product.
            kinds |= ADJUSTED
        if scale & NEAR_ONE and scaled & VARIES and op.primitive.name == "mul":  # w * (1 + small)
            kinds |= ADJUSTED
    if op.out_types[0].dtype != jnp.float32:
        kinds &= ~HAS_UPDATE
    return kinds


def _of_sum(op: Op, operands: Bits) -> int:
    facts = union(operands)
    if facts & ACTIVATION:
        return 0
    if ONE in operands and facts & VARIES and op.primitive.name == "add":
        return NEAR_ONE | DERIVED if facts & _FROM_MATMUL else NEAR_ONE
    terms = []
    for type_, bits in zip(op.in_types, operands, strict=True):
        if bits == ZERO:
            continue
        # A batch of updates may share one weight, or the reverse.
        is_whole_update = bits & IS_FOLLOWED and type_.shape == op.out_types[0].shape
        if not (_is_matrix(type_) or is_whole_update):
            return 0
        terms.append(bits)
    return _of_terms(terms)


def _of_terms(terms: Sequence[int]) -> int:
    """What a sum of matrices is."""
    facts = union(terms)
    if len(terms) < 2:
        return facts & (IS_FOLLOWED | STORED)
    if all(bits & LOW_RANK for bits in terms):
        return LOW_RANK
    if facts & (LOW_RANK | UPDATED) and not facts & DERIVED:
        return UPDATED
    # `w + stop_gradient(round(w) - w)` updates nothing, and nor do a graph's self-loops.
    is_update = all(bits & VARIES for bits in terms) and not facts & QUANTISED
    return ADJUSTED if is_update and facts & (STORED | HAS_UPDATE) else 0


def _of_join(op: Op, operands: Bits) -> int:
    """Writing a bare low-rank matmul over part of an array fills a cache, and updates no weight."""
    pairs = zip(op.in_types, operands, strict=True)
    parts = [bits for type_, bits in pairs if type_.dtype == jnp.float32 and bits != ZERO]
    facts = union(parts)
    if not parts or facts & ACTIVATION:
        return 0
    if op.primitive.name == "scatter-add":
        return _of_terms(parts)
    if facts & HAS_UPDATE:
        return facts & HAS_UPDATE
    return union(kind for kind in (LOW_RANK, STORED) if all(bits & kind for bits in parts))


def _is_matrix(type_: ShapedArray) -> bool:
    """A weight, unlike a bias, has two axes."""
    return sum(n != 1 for n in type_.shape) > 1


def has_update(body: Body, inputs: Bits, seen: set[Hashable]) -> bool:
    """Whether a matmul here or further in reads an updated weight. `seen` is what was searched."""
    key = body.jaxpr, inputs
    if key in seen:
        return False
    seen.add(key)
    facts = UPDATES.solve(body, inputs)
    return any(reads_update(op, UPDATES.read(facts, op.inputs), seen) for op in body.ops)


def reads_update(op: Op, operands: Bits, seen: set[Hashable]) -> bool:
    """The same for one operation."""
    if is_matmul(op):
        return bool(updated_sides(op, operands))
    if op.kind not in primitives.OPEN | primitives.CUSTOM_DERIVATIVES:
        return False
    bodies = [body for body in op.bodies if summary.of_body(body).matmuls]
    if not bodies:
        return False
    settled = UPDATES.at_any_step(op, operands)
    return any(has_update(body, UPDATES.of_inputs(body, settled), seen) for body in bodies)
