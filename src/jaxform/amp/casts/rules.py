"""The rules that rewrite each operation of a body, as the analysis and the residual plan say.

Three boxes pass between them. `HeldInHalf` is a value that the program declares as float32, but
that is held in half. `HeldInFloat32` is the reverse. `Upcast` is a half array together with the
float32 copy that the user's code made of it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var
from jax.typing import DTypeLike

from jaxform import Box, Op, Transform, materialize
from jaxform._analysis import families
from jaxform._analysis.primitives import SCATTERS, names
from jaxform._analysis.softmax import is_jaxs_softmax
from jaxform._common.functions import is_jaxs, listed, unchanged

from ..analysis import summary
from ..analysis.decisions import Context, Decision, Decisions
from ..fusion import fused_ops
from ..matmul import fp8, half_matmul
from ..policy import REQUESTS
from ..residuals import fp8_copies, storage
from ..residuals.fp8_copies import Mark
from ..residuals.plan import ResidualPlan
from . import widening
from .widening import HeldInFloat32

Operand = Array | Box
Results = Operand | Sequence[Operand]
Rule = Callable[..., Results]

# The cheap operations that can be promoted. Scatters and bit-level ones depend on their dtype.
_RUN_IN_FLOAT32 = (
    families.CHEAP - SCATTERS - names("bitcast_convert_type nextafter reduce_precision scatter")
)


class CastRules:
    """Chooses a rule for each operation.

    Args:
        decisions: The decisions about the body.
        plan: What to store.
        nested: Gives the transform for the nested bodies in a `Context`.
        may_promote: Whether some half values may be held in float32.
    """

    def __init__(
        self,
        decisions: Decisions,
        plan: ResidualPlan,
        nested: Callable[[Context], Transform],
        may_promote: bool,
    ) -> None:
        self._decisions = decisions
        self._plan = plan
        self._nested = nested
        self._may_promote = may_promote

    def all(self) -> dict[Op, Rule]:
        """The rule of each operation that needs one."""
        marks: dict[Var, Callable[[Operand], Operand]] = {
            var: functools.partial(_on_array, mark) for var, mark in self._plan.marks.items()
        }
        marks |= self._plan.copies
        rules = {}
        for i, op in enumerate(self._decisions.body.ops):
            rule = self._rule(i, op)
            if self._may_promote and i not in self._decisions.matmuls:
                rule = functools.partial(self._perhaps_in_float32, rule, i)
            if marks and any(v in marks for v in op.outputs):
                rule = functools.partial(_with_marks, rule, [marks.get(v) for v in op.outputs])
            if rule is not None:
                rules[op] = rule
        return rules

    def _rule(self, index: int, op: Op) -> Rule | None:
        decisions, plan = self._decisions, self._plan
        decision = decisions.matmuls.get(index)
        if decision:
            rule = self._matmul_rule(index, op, decision)
            if rule is not None:
                return rule
        dtype = decisions.policy.dtype
        if index in plan.cast_first:
            return functools.partial(_run_on_half_input, dtype)
        if index in decisions.activations:
            return functools.partial(_activation, dtype)
        if index in plan.residual_adds:
            return functools.partial(_residual_add, plan.residual_adds[index])
        if op in plan.norms:
            return plan.norms[op]
        if index in plan.upcasts:
            return _upcast
        inner_summary = decisions.summaries[index]
        if not decision and (inner_summary.has_undecided_matmul or inner_summary.has_lazy_rules):
            return functools.partial(self._enter, index)
        # With no rule at all, the engine would apply this transform to the bodies again.
        return unchanged if op.bodies or op.has_lazy_rules else None

    def _matmul_rule(self, index: int, op: Op, decision: Decision) -> Rule | None:
        """None for a matmul that was written in half, and stays as it is."""
        checkpointed = index in self._plan.checkpointed
        if decision.reason is not None:
            return functools.partial(float32_matmul, decision)
        if summary.is_mixture(op):
            return functools.partial(self._mixture, decision, checkpointed)
        if fused_ops.is_opaque(op):
            return functools.partial(_fused_in_half, decision, checkpointed)
        if decision.fp8:
            return functools.partial(_in_fp8, decision.fp8)
        if decision.is_written_in_half:
            return None
        stored = self._plan.stored_operands.get(index, ())
        rule = functools.partial(_matmul, decision, checkpointed, stored)
        if decision.why_not_fp8:
            return functools.partial(_in_scope, decision.why_not_fp8.mark, rule)
        return rule

    def _mixture(self, decision: Decision, checkpointed: bool, op: Op, *args: Operand) -> Results:
        """Its first round is cast as any other layer is."""
        context = dataclasses.replace(self._decisions.context_of(op), may_checkpoint=True)
        with_autocast = fused_ops.with_inside(op, self._nested(context))
        return _fused_in_half(decision, checkpointed, with_autocast, *args)

    def _inside(self, index: int, op: Op) -> Op:
        """The operation, with autocast applied to its bodies."""
        checkpointed = index in self._plan.checkpointed and op.kind == "call"
        context = self._decisions.context_of(op, checkpointed=checkpointed)
        return op.using(self._nested(context))

    def _enter(self, index: int, op: Op, *args: Operand) -> Results:
        operands = [_operand_for_body(op, position, x) for position, x in enumerate(args)]
        return self._inside(index, op)(*operands)

    def _perhaps_in_float32(self, rule: Rule | None, index: int, op: Op, *args: Operand) -> Results:
        """Cheap work on a promoted value stays in float32. Anything else follows `rule`."""
        if not any(isinstance(x, HeldInFloat32) for x in args):
            return _apply(rule, op, args)
        if op.primitive.name in _RUN_IN_FLOAT32:
            return widening.in_float32(op, *args)
        if op.kind == "call":
            return self._enter(index, op, *args)
        if op.kind == "custom_jvp" and is_jaxs(op):
            if op.name == "relu":
                return widening.boxed(op, [jax.nn.relu(*map(widening.widened, args))])
            if is_jaxs_softmax(op):
                context = dataclasses.replace(self._decisions.context_of(op), is_call=True)
                return op.using(self._nested(context)).bodies[0](*args)
        return _apply(rule, op, args)


def _apply(rule: Rule | None, op: Op, args: Sequence[Operand]) -> Results:
    return rule(op, *args) if rule else op(*args)


def _operand_for_body(op: Op, position: int, x: Operand) -> Operand:
    """An operand for a construct. A box is materialised unless it still saves work inside."""
    if isinstance(x, storage.Upcast):
        if op.kind == "loop" and op.bodies[0].trips is not None:
            (body,) = op.bodies
            step_input = body.inputs[body.operands.index(position)]
            is_sliced = step_input.aval.ndim < x.half.ndim
            return storage.HeldInHalf(x.half) if is_sliced else x
        if op.kind in ("branch", "call", "checkpoint"):
            return x
    if isinstance(x, HeldInFloat32) and op.kind == "call":
        return x
    return materialize(x)


def _with_marks(
    rule: Rule | None, marks: Sequence[Callable[[Operand], Operand] | None], op: Op, *args: Operand
) -> list[Operand]:
    """Run an operation, and apply to each result its mark, if it has one."""
    results = listed(_apply(rule, op, args))
    return [
        mark(x) if mark and not isinstance(x, HeldInFloat32) else x
        for mark, x in zip(marks, results, strict=True)
    ]


def _on_array(mark: Mark, x: Operand) -> Operand:
    return mark(materialize(x))


def float32_matmul(decision: Decision, op: Op, *args: Operand) -> Results:
    """Run a matmul in float32, in a named scope that records the reason."""
    widens = decision.reason in REQUESTS and any(t.dtype in widening.HALVES for t in op.in_types)
    with jax.named_scope(decision.reason.mark if decision.reason else ""):
        if not fused_ops.is_opaque(op):
            return widening.in_float32(op, *args) if widens else op(*args)
        arrays = map(widening.widened, args)
        return widening.boxed(op, fused_ops.decided(op).bind(*arrays))


def _matmul(
    decision: Decision, checkpointed: bool, stored: Sequence[int], op: Op, *args: Operand
) -> Operand:
    """Run a matmul in half. `stored` has the positions of the operands to keep in half."""
    dtype = decision.dtype
    arrays = op.unbox(*args)
    if decision.is_tangent:
        return half_matmul.transposable(op, dtype, *arrays)
    for k in stored:
        arrays[k] = storage.stored_operand(arrays[k].astype(dtype))
    if not decision.is_stored_in_half:
        name = half_matmul.LOGITS if decision.is_logit else half_matmul.TOTAL
        return half_matmul.accumulating(op, dtype, name, *arrays)
    half = half_matmul.accumulating(op, dtype, half_matmul.IN_HALF, *arrays)
    return _as_declared(half, op.out_types[0], checkpointed)


def _in_scope(name: str, rule: Rule, op: Op, *args: Operand) -> Results:
    with jax.named_scope(name):
        return rule(op, *args)


def _in_fp8(form: fp8.Fp8Matmul, op: Op, *args: Operand) -> Operand:
    arrays = op.unbox(*args)
    weight = args[1 - form.activation]
    form = form._replace(is_gathered=isinstance(weight, storage.HeldInHalf))

    def copy(side: int) -> fp8.Quantised:
        x, axes = args[side], form.rows(side)
        if isinstance(x, fp8_copies.WithFp8Copy) and x.axes == axes:
            return x.copy
        quantised = fp8.quantise(arrays[side], axes)
        return quantised if axes is None and form.is_gathered else fp8_copies.kept(quantised)

    result = fp8_copies.Scaled(*fp8.matmul(form, arrays, [copy(0), copy(1)]))
    (type_,) = op.out_types
    is_boxed = type_.dtype == jnp.float32 and not type_.weak_type
    return result if is_boxed else materialize(result).astype(type_.dtype)


def _fused_in_half(decision: Decision, checkpointed: bool, op: Op, *args: Operand) -> list[Operand]:
    arrays = op.unbox(*args)
    for k in range(summary.factors(op)):
        arrays[k] = arrays[k].astype(decision.dtype)
        if checkpointed:  # The kernel's backward pass reads them as they are.
            arrays[k] = storage.stored_operand(arrays[k])
    pairs = zip(fused_ops.decided(op).bind(*arrays), op.out_types, strict=True)
    return [x if x.dtype == t.dtype else _as_declared(x, t, checkpointed) for x, t in pairs]


def _as_declared(half: Array, type_: jax.core.ShapedArray, checkpointed: bool) -> Operand:
    """A half result, as the float32 value that the program expects."""
    is_boxed = checkpointed and not type_.weak_type
    return storage.HeldInHalf(half) if is_boxed else half.astype(type_.dtype)


def _run_on_half_input(dtype: DTypeLike, op: Op, x: Operand) -> list[Box]:
    """Cast first, and then pool or send the half array. The result is the same."""
    results = listed(op(storage.cast(materialize(x), dtype)))
    return [storage.HeldInHalf(materialize(y)) for y in results]


def _activation(dtype: DTypeLike, op: Op, *args: Operand) -> list[Box]:
    """A ReLU or a pool in a convolutional net, whose result is stored in half."""
    if op.name == "relu":
        return [storage.HeldInHalf(storage.half_relu(dtype, *op.unbox(*args)))]
    return [storage.HeldInHalf(storage.rounded(op(*args), dtype))]


def _residual_add(stream: int, op: Op, *args: Operand) -> Array:
    """Add to a residual stream, which XLA must read from memory and not recompute."""
    arrays = op.unbox(*args)
    arrays[stream] = storage.written(arrays[stream])
    return op(*arrays)


def _upcast(op: Op, x: Operand, *indices: Operand) -> Operand:
    """The user's cast from half to float32, or a slice of it, with the half array kept beside."""
    if isinstance(x, storage.Upcast):
        return storage.Upcast(op(x.half, *indices), op(x.exact, *indices))
    is_cast = op.primitive.name == "convert_element_type"
    return storage.Upcast(materialize(x), op(x)) if is_cast else op(x, *indices)
