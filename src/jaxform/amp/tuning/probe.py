"""A program in which each unit's rounding has a switch, so one compilation serves every `keep`."""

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
from jaxform._common.functions import listed, unchanged
from jaxform._common.primitives import CUSTOM_DERIVATIVES

from .. import contents, units
from ..decide.decisions import Decision, Decisions, Place
from ..kernels import eight
from ..kernels.widening import Wide, widened
from ..policy import Policy, Reason
from ..rules import Operand, Results, Rule, Rules, kept
from ..store import storage
from ..store.plan import Plan


class Probe(Transform):
    """Every product runs in float32, on numbers that are rounded if its switch is on.

    The derivative by a switch is the first-order effect of that rounding.

    Attributes:
        switches: A 0 or a 1 for each unit.
        numbers: The number of each unit, by its key.
        is_differentiated: Whether cotangents are to be rounded too.
        paths: The names of the program's inputs.
        owner: The unit that holds this body, if one does.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: Policy
    switches: Array
    numbers: tuple[tuple[str, int], ...]
    is_differentiated: bool
    paths: tuple[str, ...]
    place: Place | None = None
    owner: int | None = None

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        paths = self.paths if self.place is None else ()
        decided = Decisions(body, self.policy, self.place, paths)
        results = body.run(*args, rules=_Rules(self, decided).all())
        is_call = decided.place.is_call
        return [x if is_call and isinstance(x, Wide) else materialize(x) for x in results]


class _Rules(Rules):
    def __init__(self, probe: Probe, decided: Decisions) -> None:
        nested = lambda place: dataclasses.replace(probe, place=place)
        super().__init__(decided, Plan(decided), nested, may_widen=True)
        self._probe, self._numbers = probe, dict(probe.numbers)

    def _unit(self, index: int) -> int | None:
        op = self._decided.body.ops[index]
        is_new = self._probe.owner is None and units.is_unit(op)
        return self._numbers[op.key] if is_new else self._probe.owner

    def _rule(self, index: int, op: Op) -> Rule | None:
        decision, unit = self._decided.products.get(index), self._unit(index)
        if decision and decision.reason is None and unit is not None:
            return functools.partial(_switched, self._probe, unit, decision)
        if decision:
            return functools.partial(kept, decision)
        if not self._decided.contents[index].undecided:
            return unchanged if op.bodies or op.has_lazy_rules else None
        is_opened = op.kind in CUSTOM_DERIVATIVES
        return functools.partial(self._open if is_opened else self._enter, index)

    def _inside(self, index: int, op: Op) -> Op:
        place, owner = self._decided.place_of(op), self._unit(index)
        return op.using(dataclasses.replace(self._probe, place=place, owner=owner))

    def _open(self, index: int, op: Op, *args: Operand) -> Results:
        """A custom rule would know nothing of the switches, so JAX differentiates the body."""
        body = self._inside(index, op).bodies[0]
        return body(*(materialize(args[i]) for i in body.operands if i is not None))


def _switched(probe: Probe, unit: int, decision: Decision, op: Op, *args: Operand) -> Results:
    switch = probe.switches[unit]

    def rounded(side: int | None, x: Operand) -> Array | Box:
        wide = widened(x)
        if wide.dtype != jnp.float32:
            return x
        half = storage.rounded(lax.stop_gradient(wide), decision.dtype).astype(wide.dtype)
        if decision.fp8 and side is not None:
            half = lax.optimization_barrier(
                eight.quantise(wide, decision.fp8.rows(side))
            ).restored()
        chosen = _either(switch, wide, half) if side is not None or decision.is_narrow else wide
        if probe.is_differentiated and not decision.is_tangent:
            chosen = _rounding_cotangent(decision.dtype, switch, chosen)
        return Wide(chosen, x.dtype) if isinstance(x, Wide) else chosen

    count = contents.factors(op)
    operands = *map(rounded, range(count), args), *args[count:]
    results = listed(kept(decision._replace(reason=Reason.KEEP), op, *operands))
    return [rounded(None, x) for x in results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounding_cotangent(dtype: np.dtype, switch: Array, x: Array) -> Array:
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
    error = jnp.where(jnp.isfinite(exact), rounded - exact, 0)
    return _either(*primals), tangents[1] + tangents[0] * error
