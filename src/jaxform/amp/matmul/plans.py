"""Choosing the precision of each matmul in a tiled region."""

from __future__ import annotations

import dataclasses
import functools
from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxform._tiling import terms
from jaxform._tiling.plans import Plan
from jaxform._tiling.terms import Dot, Kind, Term

from ..policy import HALVES, Reason, marked_reason
from .in_tiles import HalfMultiply

_ROUNDABLE = (*HALVES, jnp.dtype(jnp.float32))


def may_round(x: Term) -> bool:
    """Whether a term is a matmul that autocast may give half operands."""
    if x.kind is not Kind.MATMUL or marked_reason(cast(Dot, x.detail).scope):
        return False
    return all(y.dtype in _ROUNDABLE for y in (x, *x.inputs))


def marked(dot: Dot, reason: Reason) -> Dot:
    return dot._replace(scope="/".join(filter(None, (dot.scope, reason.mark))))


def factors(plan: Plan) -> list[Term]:
    """The operands that nothing reads but matmuls that round them."""
    others = {y for x in plan.terms if not may_round(x) for y in x.inputs}
    return [x for x in plan.operands if x not in others and x not in plan.results]


@functools.lru_cache(256)
def in_precision(plan: Plan, dtype: np.dtype) -> Plan:
    """The plan for factors that arrive in `dtype`. In float32, it has nothing left in half."""
    if dtype not in HALVES:
        operands = tuple(_widened(x, x) for x in plan.operands)
        return dataclasses.replace(
            plan, results=tuple(terms.rewrite(plan.results, _widened)), operands=operands
        )

    def rounding(old: Term, x: Term) -> Term:
        if not may_round(x):
            return x
        is_large = plan.is_large(x)
        multiply = HalfMultiply(
            dtype, is_large, is_split=not is_large and any(map(is_scaled, x.inputs))
        )
        return x.but(detail=cast(Dot, x.detail)._replace(multiply=multiply))

    def is_scaled(x: Term) -> bool:
        """Whether weights have been multiplied by something that differs between keys."""
        after_exp = terms.in_order([x], stop=lambda y: y.name == "exp" or not plan.is_large(y))
        scalings = (y for y in after_exp if y.name in ("mul", "div") and plan.is_large(y))
        return any(all(z.has(plan.columns) for z in y.inputs) for y in scalings)

    return plan.with_results(terms.rewrite(plan.results, rounding))


def _widened(old: Term, x: Term) -> Term:
    if x.kind is Kind.CUSTOM and x.inputs != old.inputs:  # Its rule was traced for its dtypes.
        x = x.but(
            inputs=[terms.cast(y, z.dtype) for y, z in zip(x.inputs, old.inputs, strict=True)]
        )
    if x.dtype not in HALVES:
        return x
    if x.kind is Kind.SCALAR:
        return terms.scalar(terms.scalar_value(x), jnp.float32)
    if x.kind is Kind.CUSTOM or x.name == "bitcast_convert_type":
        return terms.cast(x, jnp.float32)
    if x.name == "convert_element_type":
        return terms.cast(x.inputs[0], jnp.float32)
    return x.but(dtype=jnp.float32)
