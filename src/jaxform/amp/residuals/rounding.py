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
_ANY_CHOICES = _CHOICES | _COSTLY_CHOICES
_CHEAP_STEPS = families.CHEAP - REDUCTIONS
# How many cheap steps may lie between an activation function's input and its costly operation.
_STEPS_IN_AN_ACTIVATION = 6


def cast_first(decisions: Decisions) -> set[int]:
    """The pools and transfers that can run in half, because their results will be rounded."""
    ops = decisions.body.ops
    rounded_later: set[int] = set()
    for i, op in reversed(list(enumerate(ops))):
        if op.primitive.name not in _ANY_CHOICES or len(op.inputs) != 1:
            continue
        var = op.outputs[0]
        readers = decisions.uses.readers(var)
        all_round = all(r in rounded_later or decisions.rounds(r, var) for r in readers)
        if (readers and all_round) or i in decisions.activations:
            rounded_later.add(i)
    costly = (i for i in rounded_later if ops[i].primitive.name in _COSTLY_CHOICES)
    return {i for i in costly if ops[i].in_types[0].dtype == "float32"}


def residual_adds(decisions: Decisions) -> dict[int, int]:
    """The additions of a half matmul to a residual stream, each with the stream's position.

    Left alone, XLA keeps the stream's last two terms in place of their sum, which takes more room.
    """
    if not decisions.in_half:
        return {}
    positions = {}
    for i, op in enumerate(decisions.body.ops):
        if op.primitive.name == "add" and _are_alike_in_float32(op):
            for position, var in enumerate(op.inputs):
                if _is_stream(decisions, var, i):
                    positions[i] = position
    return positions


def _is_stream(decisions: Decisions, var: Var, index: int) -> bool:
    """Whether it is a sum of activations that has fed a matmul before the operation at `index`."""
    maker = decisions.uses.maker(var)
    if maker is None or maker.primitive.name != "add":
        return False
    facts = decisions.facts[var]
    if not facts & ACTIVATION or facts & TANGENT:
        return False
    return structure.of(decisions.body).has_fed_a_matmul(var, index)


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
                (total,) = op.outputs
                if _is_activated(decisions, total, _STEPS_IN_AN_ACTIVATION):
                    sums.append(total)
    return sums


def upcasts(decisions: Decisions, spans: Sequence[range]) -> set[int]:
    """The casts from half to float32, and slices of them, that would be stored as float32."""
    ops = decisions.body.ops
    span_of = {i: span for span in spans for i in span}

    def steps_to_storage(index: int) -> set[int]:
        """This operation and the slices after it, as far as they lead to a stored value."""
        steps: set[int] = set()
        is_stored = False
        for reader in decisions.uses.readers(ops[index].outputs[0]):
            if reader == len(ops):  # It is a result of the body.
                continue
            if ops[reader].primitive.name in _PARTS:
                steps |= steps_to_storage(reader)
            enters_checkpoint = reader in span_of and index not in span_of[reader]
            if enters_checkpoint or summary.code_of(ops[reader]):
                is_stored = True
        if steps or is_stored:
            steps.add(index)
        return steps

    indices: set[int] = set()
    for i, op in enumerate(ops):
        if _widens_a_matrix(op) and not decisions.facts[op.outputs[0]] & TANGENT:
            indices |= steps_to_storage(i)
    return indices


def _widens_a_matrix(op: Op) -> bool:
    return (
        op.primitive.name == "convert_element_type"
        and op.in_types[0].dtype in HALVES
        and op.out_types[0].dtype == "float32"
        and op.out_types[0].ndim > 1
    )


def _is_float32_of_variables(op: Op) -> bool:
    return op.out_types[0].dtype == "float32" and not any(type(v) is Literal for v in op.inputs)


def _are_alike_in_float32(op: Op) -> bool:
    return _is_float32_of_variables(op) and op.in_types[0] == op.in_types[1]


def _is_activated(decisions: Decisions, var: Var, steps: int) -> bool:
    """Whether it reaches a transcendental function within this many cheap steps."""
    ops = decisions.body.ops
    for i in decisions.uses.readers(var):
        if i == len(ops) or decisions.summaries[i].matmuls:
            continue
        if _is_costly(ops[i]):
            return True
        may_go_on = steps > 0 and ops[i].primitive.name in _CHEAP_STEPS
        if may_go_on and any(_is_activated(decisions, v, steps - 1) for v in ops[i].outputs):
            return True
    return False


def _is_costly(op: Op) -> bool:
    inner = (each for body in summary.code_of(op) for each in body.ops)
    return op.primitive.name in TRANSCENDENTAL or any(map(_is_costly, inner))
