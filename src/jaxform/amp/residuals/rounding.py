"""Where to round, so that XLA writes no float32 copy of a large activation.

None of this changes a result of the function.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import Literal, Var

from jaxform import Op
from jaxform._analysis import families
from jaxform._analysis.primitives import REDUCTIONS, TRANSCENDENTAL, names

from ..analysis import structure, summary
from ..analysis.bits import read
from ..analysis.decisions import Decisions
from ..analysis.origins import ACTIVATION, TANGENT, VARIES
from ..policy import HALVES

# These only choose among their operand's elements, so rounding before is the same as after.
_CHOICES = names("copy pvary reshape rev slice squeeze transpose")
# So do these, and XLA would not move the rounding ahead of them.
_COSTLY_CHOICES = families.TRANSFERS | families.POOLS
_PARTS = names("dynamic_slice reshape slice squeeze transpose")
_VIEWS = names("reshape squeeze transpose")
_NEARBY = 6
_KINDS = ACTIVATION | TANGENT


def cast_first(decisions: Decisions) -> set[int]:
    """The pools and transfers that can run in half, because their results will be rounded."""
    ops, choices = decisions.body.ops, set()
    for i, op in reversed(list(enumerate(ops))):
        if op.primitive.name in _CHOICES | _COSTLY_CHOICES and len(op.inputs) == 1:
            readers = decisions.uses.readers(var := op.outputs[0])
            is_rounded = readers and all(r in choices or decisions.rounds(r, var) for r in readers)
            if is_rounded or i in decisions.activations:
                choices.add(i)
    costly = (i for i in choices if ops[i].primitive.name in _COSTLY_CHOICES)
    return {i for i in costly if ops[i].in_types[0].dtype == "float32"}


def residual_adds(decisions: Decisions) -> dict[int, int]:
    """The additions of a half matmul to a residual stream, each with the stream's position.

    Left alone, XLA keeps the stream's last two terms in place of their sum, which takes more room.
    """
    positions, ops = {}, decisions.body.ops
    for i, op in enumerate(ops if decisions.in_half else ()):
        if op.primitive.name == "add" and _are_alike_in_float32(op):
            for k, var in enumerate(op.inputs):
                maker = decisions.uses.maker(var)
                is_sum = maker is not None and maker.primitive.name == "add"
                is_plain = is_sum and decisions.facts[var] & _KINDS == ACTIVATION
                if is_plain and structure.of(decisions.body).has_fed_a_matmul(var, i):
                    positions[i] = k
    return positions


def leaving(decisions: Decisions, span: range) -> list[Var]:
    """The activations that leave a checkpoint, and can do so in half, as can their cotangents.

    Each has been rounded already, or is about to be.
    """
    variables = []
    for op in decisions.body.ops[span.start : span.stop]:
        for var in op.outputs:
            readers = decisions.uses.readers(var)
            if not readers or any(r in span for r in readers) or var in decisions.in_half:
                continue
            will_be_rounded = all(decisions.rounds(r, var) for r in readers)
            is_rounded = will_be_rounded or _is_view_of_half(decisions, op)
            if is_rounded and var.aval.dtype == "float32" and decisions.facts[var] & ACTIVATION:
                variables.append(var)
    return variables


def _is_view_of_half(decisions: Decisions, op: Op | None) -> bool:
    """Whether it only rearranges a value that is stored in half, and that nothing else reads."""
    while op is not None and op.primitive.name in _VIEWS and type(op.inputs[0]) is not Literal:
        (var,) = op.inputs
        if len(decisions.uses.readers(var)) > 1:
            return False
        if var in decisions.in_half:
            return True
        op = decisions.uses.maker(var)
    return False


def biased(decisions: Decisions, span: range) -> list[Var]:
    """The sums of a half matmul and a bias that go into an activation such as GELU.

    Their cotangent should be written in half, and only then summed for the bias. Otherwise the
    activation has two readers, and XLA writes it in float32 so as not to compute it twice.
    """
    sums = []
    for op in decisions.body.ops[span.start : span.stop]:
        if op.primitive.name == "add" and _is_float32_of_variables(op):
            facts = read(decisions.facts, op.inputs)
            is_bias = [bits & (VARIES | ACTIVATION) == VARIES for bits in facts]
            if any(v in decisions.in_half and is_bias[1 - k] for k, v in enumerate(op.inputs)):
                sums += [v for v in op.outputs if _is_activated(decisions, v, _NEARBY)]
    return sums


def upcasts(decisions: Decisions, spans: Sequence[range]) -> set[int]:
    """The casts from half to float32, and slices of them, that would be stored as float32."""
    ops, span_of = decisions.body.ops, {i: span for span in spans for i in span}

    def chain(index: int) -> set[int]:
        indices, is_stored = set(), False
        for reader in decisions.uses.readers(ops[index].outputs[0]):
            if reader < len(ops) and ops[reader].primitive.name in _PARTS:
                indices |= chain(reader)
            is_call = reader < len(ops) and summary.code_of(ops[reader])
            is_stored |= bool(is_call) or (reader in span_of and index not in span_of[reader])
        return indices | {index} if indices or is_stored else set()

    casts = (
        i
        for i, op in enumerate(ops)
        if op.primitive.name == "convert_element_type"
        and op.in_types[0].dtype in HALVES
        and op.out_types[0].dtype == "float32"
        and op.out_types[0].ndim > 1
        and not decisions.facts[op.outputs[0]] & TANGENT
    )
    return set().union(*map(chain, casts))


def _is_float32_of_variables(op: Op) -> bool:
    return op.out_types[0].dtype == "float32" and not any(type(v) is Literal for v in op.inputs)


def _are_alike_in_float32(op: Op) -> bool:
    return _is_float32_of_variables(op) and op.in_types[0] == op.in_types[1]


def _is_activated(decisions: Decisions, var: Var, steps: int) -> bool:
    ops = decisions.body.ops
    for i in decisions.uses.readers(var):
        if i == len(ops) or decisions.summaries[i].matmuls:
            continue
        if _is_costly(ops[i]):
            return True
        name = ops[i].primitive.name
        onward = ops[i].outputs if steps and name in families.CHEAP - REDUCTIONS else ()
        if any(_is_activated(decisions, v, steps - 1) for v in onward):
            return True
    return False


def _is_costly(op: Op) -> bool:
    inner = (each for body in summary.code_of(op) for each in body.ops)
    return op.primitive.name in TRANSCENDENTAL or any(map(_is_costly, inner))
