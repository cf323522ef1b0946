"""Where to round, so that XLA writes no float32 copy of a wide activation.

None of this changes a result of the function.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import Literal, Var

from jaxform import Op
from jaxform._common.primitives import REDUCTIONS, TRANSCENDENTAL, names

from .. import contents, kinds
from ..decide import structure
from ..decide.dataflow import read
from ..decide.decisions import Decisions
from ..decide.facts import DERIVED, TANGENT, VARIES
from ..kernels.widening import HALVES

# These only choose among their operand's elements, so rounding before is the same as after.
_CHOICES = names("copy pvary reshape rev slice squeeze transpose")
# So do these, and XLA would not move the rounding ahead of them.
_COSTLY_CHOICES = kinds.TRANSFERS | kinds.POOLS
_PARTS = names("dynamic_slice reshape slice squeeze transpose")
_NEARBY = 6
_KINDS = DERIVED | TANGENT


def early(decided: Decisions) -> set[int]:
    """The pools and transfers that can run in half, because their results will be rounded."""
    ops, choices = decided.body.ops, set()
    for i, op in reversed(list(enumerate(ops))):
        if op.primitive.name in _CHOICES | _COSTLY_CHOICES and len(op.inputs) == 1:
            readers = decided.uses.readers(var := op.outputs[0])
            is_rounded = readers and all(r in choices or decided.rounds(r, var) for r in readers)
            if is_rounded or i in decided.activations:
                choices.add(i)
    costly = (i for i in choices if ops[i].primitive.name in _COSTLY_CHOICES)
    return {i for i in costly if ops[i].in_types[0].dtype == "float32"}


def streams(decided: Decisions) -> dict[int, int]:
    """The additions of a half product to a residual stream, each with the stream's position.

    Left alone, XLA keeps the stream's last two terms in place of their sum, which takes more room.
    """
    found, ops = {}, decided.body.ops
    for i, op in enumerate(ops if decided.narrow else ()):
        if op.primitive.name == "add" and _are_alike_in_float32(op):
            for k, var in enumerate(op.inputs):
                maker = decided.uses.maker(var)
                is_sum = maker is not None and maker.primitive.name == "add"
                is_plain = is_sum and decided.facts[var] & _KINDS == DERIVED
                if is_plain and structure.of(decided.body).has_fed_a_product(var, i):
                    found[i] = k
    return found


def leaving(decided: Decisions, span: range) -> list[Var]:
    """The activations that leave a checkpoint only to be rounded, as do their cotangents."""
    found = []
    for op in decided.body.ops[span.start : span.stop]:
        for var in op.outputs:
            readers = decided.uses.readers(var)
            is_rounded = readers and all(r not in span and decided.rounds(r, var) for r in readers)
            if is_rounded and var.aval.dtype == "float32" and decided.facts[var] & DERIVED:
                found.append(var)
    return [var for var in found if var not in decided.narrow]


def biased(decided: Decisions, span: range) -> list[Var]:
    """The sums of a half product and a bias that go into an activation such as GELU.

    Their cotangent should be written in half, and only then summed for the bias. Otherwise the
    activation has two readers, and XLA writes it in float32 so as not to compute it twice.
    """
    found = []
    for op in decided.body.ops[span.start : span.stop]:
        if op.primitive.name == "add" and _is_float32_of_variables(op):
            facts = read(decided.facts, op.inputs)
            is_bias = [bits & (VARIES | DERIVED) == VARIES for bits in facts]
            if any(v in decided.narrow and is_bias[1 - k] for k, v in enumerate(op.inputs)):
                found += [v for v in op.outputs if _is_activated(decided, v, _NEARBY)]
    return found


def upcasts(decided: Decisions, spans: Sequence[range]) -> set[int]:
    """The casts from half to float32, and slices of them, that would be stored as float32."""
    ops, span_of = decided.body.ops, {i: span for span in spans for i in span}

    def chain(index: int) -> set[int]:
        found, is_stored = set(), False
        for reader in decided.uses.readers(ops[index].outputs[0]):
            if reader < len(ops) and ops[reader].primitive.name in _PARTS:
                found |= chain(reader)
            is_call = reader < len(ops) and contents.code_of(ops[reader])
            is_stored |= bool(is_call) or (reader in span_of and index not in span_of[reader])
        return found | {index} if found or is_stored else set()

    casts = (
        i
        for i, op in enumerate(ops)
        if op.primitive.name == "convert_element_type"
        and op.in_types[0].dtype in HALVES
        and op.out_types[0].dtype == "float32"
        and op.out_types[0].ndim > 1
        and not decided.facts[op.outputs[0]] & TANGENT
    )
    return set().union(*map(chain, casts))


def _is_float32_of_variables(op: Op) -> bool:
    return op.out_types[0].dtype == "float32" and not any(type(v) is Literal for v in op.inputs)


def _are_alike_in_float32(op: Op) -> bool:
    return _is_float32_of_variables(op) and op.in_types[0] == op.in_types[1]


def _is_activated(decided: Decisions, var: Var, steps: int) -> bool:
    ops = decided.body.ops
    for i in decided.uses.readers(var):
        if i == len(ops) or decided.contents[i].products:
            continue
        if _is_costly(ops[i]):
            return True
        name = ops[i].primitive.name
        onward = ops[i].outputs if steps and name in kinds.CHEAP - REDUCTIONS else ()
        if any(_is_activated(decided, v, steps - 1) for v in onward):
            return True
    return False


def _is_costly(op: Op) -> bool:
    inner = (each for body in contents.code_of(op) for each in body.ops)
    return op.primitive.name in TRANSCENDENTAL or any(map(_is_costly, inner))
