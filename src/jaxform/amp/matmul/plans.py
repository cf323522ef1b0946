"""Choosing the precision of each matmul in a tiled region."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from jaxform._fuse.terms import build, graphs
from jaxform._fuse.terms.model import Dot, Function, Matmul, Positional, Scalar, Term
from jaxform._fuse.terms.plans import Plan

from ..policy import HALVES, Reason, marked_reason
from .in_tiles import HalfMultiply

_ROUNDABLE = (*HALVES, jnp.dtype(jnp.float32))


def may_round(x: Term) -> bool:
    """Whether a term is a matmul that autocast may give half operands."""
    if not isinstance(x, Matmul) or marked_reason(x.dot.scope):
        return False
    return all(y.dtype in _ROUNDABLE for y in (x, *x.inputs))


def marked(dot: Dot, reason: Reason) -> Dot:
    return dot._replace(scope="/".join(filter(None, (dot.scope, reason.mark))))


def factors(plan: Plan) -> list[Term]:
    """The operands that nothing reads but matmuls that round them."""
    others: set[Term | None] = {y for x in plan.terms if not may_round(x) for y in x.inputs}
    others.update([*plan.results, plan.needed])
    return [x for x in plan.operands if x not in others]


@functools.lru_cache(256)
def in_precision(plan: Plan, dtype: np.dtype) -> Plan:
    """The plan for factors that arrive in `dtype`. In float32, it has nothing left in half."""
    if dtype not in HALVES:
        operands = tuple(_widened(x, x) for x in plan.operands)
        return dataclasses.replace(
            plan, results=tuple(graphs.rewrite(plan.results, _widened)), operands=operands
        )

    def rounding(old: Term, x: Term) -> Term:
        if not isinstance(x, Matmul) or not may_round(x):
            return x
        is_large = plan.is_large(x)
        multiply = HalfMultiply(
            dtype, is_large, is_split=not is_large and any(map(is_scaled, x.inputs))
        )
        return x.but(dot=x.dot._replace(multiply=multiply))

    def is_scaled(x: Term) -> bool:
        """Whether weights have been multiplied by something that differs between keys."""
        after_exp = graphs.in_order([x], stop=lambda y: y.name == "exp" or not plan.is_large(y))
        scalings = (y for y in after_exp if y.name in ("mul", "div") and plan.is_large(y))
        return any(all(z.has(plan.columns) for z in y.inputs) for y in scalings)

    return plan.with_results(graphs.rewrite(plan.results, rounding))


def _has_fixed_dtypes(x: Term) -> bool:
    """Whether it may hold code or parameters that were made for its operands' dtypes."""
    return isinstance(x, Function | Positional) or x.name == "bitcast_convert_type"


def _widened(old: Term, x: Term) -> Term:
    if _has_fixed_dtypes(x) and x.inputs != old.inputs:
        x = x.but(
            inputs=[build.cast(y, z.dtype) for y, z in zip(x.inputs, old.inputs, strict=True)]
        )
    if x.dtype not in HALVES:
        return x
    if isinstance(x, Scalar):
        return build.scalar(x.value, jnp.float32)
    if _has_fixed_dtypes(x):
        return build.cast(x, jnp.float32)
    if x.name == "convert_element_type":
        return build.cast(x.inputs[0], jnp.float32)
    return x.but(dtype=jnp.float32)
