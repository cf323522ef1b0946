"""A program with a switch for each matmul's rounding, so one compilation serves every `keep`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Body, Box, Op, Transform, materialize
from jaxform._analysis.primitives import CUSTOM_DERIVATIVES
from jaxform._common.functions import listed, unchanged

from ..analysis import matmul_ids, summary
from ..analysis.decisions import Context, Decision, Decisions
from ..casts.rules import CastRules, Operand, Results, Rule, float32_matmul
from ..casts.widening import HeldInFloat32, widened
from ..matmul import fp8
from ..policy import CastPolicy, Reason
from ..residuals import storage
from ..residuals.plan import ResidualPlan


class Probe(Transform):
    """Every matmul runs in float32, on numbers that are rounded if its switch is on.

    The derivative by a switch is the first-order effect of that rounding.

    Attributes:
        switches: A 0 or a 1 for each matmul id.
        numbers: The index of each matmul's switch, by its `Op.key`.
        is_differentiated: Whether cotangents are to be rounded too.
        paths: The names of the program's inputs.
        owner: The switch of the call that holds this body, if all its matmuls share one.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: CastPolicy
    switches: Array
    numbers: tuple[tuple[str, int], ...]
    is_differentiated: bool
    paths: tuple[str, ...]
    context: Context | None = None
    owner: int | None = None

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        paths = self.paths if self.context is None else ()
        decisions = Decisions(body, self.policy, self.context, paths)
        results = body.run(*args, rules=_SwitchedRules(self, decisions).all())
        is_call = decisions.context.is_call
        return [x if is_call and isinstance(x, HeldInFloat32) else materialize(x) for x in results]


class _SwitchedRules(CastRules):
    def __init__(self, probe: Probe, decisions: Decisions) -> None:
        nested = lambda context: dataclasses.replace(probe, context=context)
        super().__init__(decisions, ResidualPlan(decisions), nested, may_promote=True)
        self._probe, self._numbers = probe, dict(probe.numbers)

    def _switch_index(self, index: int) -> int | None:
        """The switch of the body's operation at `index`. A call's own covers all that it holds."""
        op = self._decisions.body.ops[index]
        if self._probe.owner is None and matmul_ids.has_id(op):
            return self._numbers[op.key]
        return self._probe.owner

    def _rule(self, index: int, op: Op) -> Rule | None:
        decision, number = self._decisions.matmuls.get(index), self._switch_index(index)
        if decision and decision.reason is None and number is not None:
            return functools.partial(_switched, self._probe, number, decision)
        if decision:
            return functools.partial(float32_matmul, decision)
        if not self._decisions.summaries[index].has_undecided_matmul:
            return unchanged if op.bodies or op.has_lazy_rules else None
        if op.kind in CUSTOM_DERIVATIVES:
            return functools.partial(self._open, index)
        return functools.partial(self._enter, index)

    def _inside(self, index: int, op: Op) -> Op:
        context, owner = self._decisions.context_of(op), self._switch_index(index)
        return op.using(dataclasses.replace(self._probe, context=context, owner=owner))

    def _open(self, index: int, op: Op, *args: Operand) -> Results:
        """A custom rule would know nothing of the switches, so JAX differentiates the body."""
        body = self._inside(index, op).bodies[0]
        return body(*(materialize(args[i]) for i in body.operands if i is not None))


def _switched(probe: Probe, number: int, decision: Decision, op: Op, *args: Operand) -> Results:
    """A float32 matmul that, if its switch is on, rounds all that autocast would round."""
    switch = probe.switches[number]

    def rounded(side: int | None, x: Operand) -> Array | Box:
        """`side` says which operand `x` is. It is None for a result."""
        exact = widened(x)
        if exact.dtype != jnp.float32:
            return x
        is_operand = side is not None
        half = storage.rounded(lax.stop_gradient(exact), decision.dtype).astype(exact.dtype)
        if decision.fp8 and side is not None:
            quantised = fp8.quantise(exact, decision.fp8.rows(side))
            half = lax.optimization_barrier(quantised).restored()
        chosen = exact
        if is_operand or decision.is_stored_in_half:
            chosen = _either(switch, exact, half)
        if probe.is_differentiated and not decision.is_tangent:
            chosen = _rounding_cotangent(decision.dtype, switch, chosen)
        return HeldInFloat32(chosen, x.dtype) if isinstance(x, HeldInFloat32) else chosen

    count = summary.factors(op)
    factors = [rounded(side, x) for side, x in enumerate(args[:count])]
    in_float32 = decision._replace(reason=Reason.KEEP)
    results = float32_matmul(in_float32, op, *factors, *args[count:])
    return [rounded(None, x) for x in listed(results)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounding_cotangent(dtype: np.dtype, switch: Array, x: Array) -> Array:
    """The identity. If the switch is on, the backward pass rounds its cotangent."""
    return x


def _rounded_cotangent(dtype: np.dtype, switch: Array, cotangent: Array) -> tuple[None, Array]:
    half = storage.rounded(lax.stop_gradient(cotangent), dtype).astype(cotangent.dtype)
    return None, _either(switch, cotangent, half)


_rounding_cotangent.defvjp(lambda _, switch, x: (x, switch), _rounded_cotangent)


@jax.custom_jvp
def _either(switch: Array, exact: Array, rounded: Array) -> Array:
    return jnp.where(switch > 0, rounded, exact)


@_either.defjvp
def _either_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """An overflow makes the derivative by its own switch infinite, and spoils no other."""
    _, exact, rounded = primals
    d_switch, d_exact, _ = tangents
    error = jnp.where(jnp.isfinite(exact), rounded - exact, 0)
    return _either(*primals), d_exact + d_switch * error
