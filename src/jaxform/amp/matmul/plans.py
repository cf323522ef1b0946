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
    """With a scope that keeps it in float32 for a reason."""
    scope = f"{dot.scope}/{reason.mark}" if dot.scope else reason.mark
    return dot._replace(scope=scope)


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
        results = tuple(graphs.rewrite(plan.results, _widened))
        return dataclasses.replace(plan, results=results, operands=operands)

    def rounding(old: Term, x: Term) -> Term:
        if not isinstance(x, Matmul) or not may_round(x):
            return x
        is_large = plan.is_large(x)
        is_split = not is_large and any(_is_scaled_by_key(plan, y) for y in x.inputs)
        multiply = HalfMultiply(dtype, is_large, is_split=is_split)
        return x.but(dot=x.dot._replace(multiply=multiply))

    return plan.with_results(graphs.rewrite(plan.results, rounding))


def _is_scaled_by_key(plan: Plan, weights: Term) -> bool:
    """Whether a softmax's weights have been multiplied by something that differs between keys."""
    after_exp = graphs.in_order([weights], stop=lambda x: x.name == "exp" or not plan.is_large(x))
    scalings = (x for x in after_exp if x.name in ("mul", "div") and plan.is_large(x))
    return any(all(factor.has(plan.columns) for factor in x.inputs) for x in scalings)


def _has_fixed_dtypes(x: Term) -> bool:
    """Whether it may hold code or parameters that were made for its operands' dtypes."""
    return isinstance(x, Function | Positional) or x.name == "bitcast_convert_type"


def _widened(old: Term, x: Term) -> Term:
    """A term in float32 if it was in half. `x` is `old`, with inputs that have been widened."""
    if _has_fixed_dtypes(x) and x.inputs != old.inputs:
        pairs = zip(x.inputs, old.inputs, strict=True)
        x = x.but(inputs=[build.cast(wide, original.dtype) for wide, original in pairs])
    if x.dtype not in HALVES:
        return x
    if isinstance(x, Scalar):
        return build.scalar(x.value, jnp.float32)
    if _has_fixed_dtypes(x):
        return build.cast(x, jnp.float32)
    if x.name == "convert_element_type":
        return build.cast(x.inputs[0], jnp.float32)
    return x.but(dtype=jnp.float32)
