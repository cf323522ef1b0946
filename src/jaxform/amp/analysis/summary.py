"""A summary of what a body or an operation contains, at any depth. It is computed once."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal

from jaxform import Body, Op
from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import is_jaxs
from jaxform._fuse.regions.seeds import ATTENTION, EXPERTS

from .. import policy
from ..fusion import fused_ops
from ..matmul import half_matmul
from ..policy import HALVES

_ORDERINGS = families.RANKINGS | families.COMPARISONS


class Summary(NamedTuple):
    matmuls: int = 0
    # Some matmul is in float32 or half, and no autocast has decided about it yet.
    has_undecided_matmul: bool = False
    # Some derivative or batching rule has yet to be traced, and may hold matmuls.
    has_lazy_rules: bool = False
    has_random_draws: bool = False
    has_exponential: bool = False
    # It cannot share a checkpoint with its neighbours: see `_is_barrier`.
    is_barrier: bool = False
    # Some undecided matmul is in half already.
    has_half_matmul: bool = False
    # Some undecided matmul is in a scope that asks for float32.
    asks_for_float32: bool = False
    # It ranks or compares floats.
    has_ranking: bool = False
    # Some undecided matmul is in a loop.
    has_matmul_in_loop: bool = False


def code_of(op: Op) -> Sequence[Body]:
    """The bodies that work on arrays. A combiner or a formula is part of its operation."""
    if fused_ops.is_opaque(op):
        return []
    return [body for body in op.bodies if body.role != "combiner"]


def factors(op: Op) -> int:
    """How many leading operands are multiplied: 2 for a matmul, and 0 for most operations."""
    signature = fused_ops.signature(op)
    if signature:
        return signature.factors
    return 2 if is_matmul(op) else 0


def is_mixture(op: Op) -> bool:
    signature = fused_ops.signature(op)
    return signature is not None and signature.kind == EXPERTS


def is_relu(op: Op) -> bool:
    """Whether it is `jax.nn.relu(x)` or `jnp.maximum(x, 0)`."""
    if op.primitive.name == "max":
        bound = op.inputs[1]
        return type(bound) is Literal and not bound.aval.shape and bound.val == 0
    return op.name == "relu" and is_jaxs(op)


def is_half(op: Op) -> bool:
    """Whether `op` multiplies numbers of one half dtype."""
    dtypes = {type_.dtype for type_ in op.in_types[: factors(op)]}
    return len(dtypes) == 1 and dtypes <= {*HALVES}


def is_undecided(op: Op) -> bool:
    """Whether `op` is a float32 or half matmul whose precision no autocast has chosen yet."""
    if is_half(op) or (factors(op) and fused_ops.is_opaque(op)):
        return policy.marked_reason(op.local_scope) is None and not fused_ops.is_decided(op)
    if not factors(op) or op.out_types[0].dtype != jnp.float32:
        return False
    dtypes = [type_.dtype for type_ in op.in_types[:2]]
    return (
        any(dtype == jnp.float32 for dtype in dtypes)
        and all(dtype.itemsize <= 4 for dtype in dtypes)
        and policy.marked_reason(op.local_scope) is None
    )


def is_complex(type_: ShapedArray) -> bool:
    return jnp.issubdtype(type_.dtype, jnp.complexfloating)


def _total(parts: Iterable[Summary]) -> Summary:
    """The sum of the counts of matmuls, with each flag that any part has."""
    counts, *flags = zip(Summary(), *parts, strict=True)
    return Summary(sum(counts), *map(any, flags))


def _is_barrier(op: Op, inner: Summary) -> bool:
    """Whether an operation must stay outside autocast's checkpoints.

    A checkpoint would repeat a loop or an opaque call whole, and must not hold side effects.
    """
    if op.effects or not all(hasattr(type_, "dtype") for type_ in (*op.in_types, *op.out_types)):
        return True
    if op.kind == "custom_jvp":
        return not all(map(_is_cheap, op.bodies))
    if op.kind == "call":
        return inner.is_barrier
    signature = fused_ops.signature(op)
    if signature and signature.kind != ATTENTION:
        # A loss makes its gradient in the forward pass, and experts have a checkpoint of their own.
        return True
    if op.primitive.name not in families.CHEAP and any(map(is_complex, op.out_types)):
        return True  # JAX fails where a checkpoint stores a complex result.
    return op.has_lazy_rules or bool(code_of(op))


def _is_cheap(body: Body) -> bool:
    for op in body.ops:
        if op.kind in ("call", "custom_jvp"):
            if not all(map(_is_cheap, op.bodies)):
                return False
        elif op.primitive.name not in families.CHEAP:
            return False
    return True


_CACHE: weakref.WeakKeyDictionary[object, list[Summary]] = weakref.WeakKeyDictionary()


def of_ops(body: Body) -> list[Summary]:
    """The summary of each operation of a body, followed by that of the whole body."""
    if body.jaxpr not in _CACHE:
        each = [*map(_of_op, body.ops)]
        _CACHE[body.jaxpr] = [*each, _total(each)]
    return _CACHE[body.jaxpr]


def of_body(body: Body) -> Summary:
    return of_ops(body)[-1]


def _of_op(op: Op) -> Summary:
    name = op.primitive.name
    if op.kind == "custom_jvp" and op.name in half_matmul.NAMES:  # Another autocast has made it.
        return Summary(matmuls=1, is_barrier=True)
    inner = _total(map(of_body, code_of(op)))
    signature = fused_ops.signature(op)
    if signature:
        matmuls = signature.matmuls
    elif is_matmul(op):
        matmuls = 1
    else:
        matmuls = inner.matmuls
    is_undecided_matmul = is_undecided(op)
    has_undecided_matmul = inner.has_undecided_matmul or is_undecided_matmul
    asks_for_float32 = has_undecided_matmul and bool(policy.requested(op.local_scope))
    ranks = name in _ORDERINGS and jnp.issubdtype(op.in_types[0].dtype, jnp.floating)
    is_loop_with_matmul = op.kind == "loop" and inner.has_undecided_matmul
    return Summary(
        matmuls=matmuls,
        has_undecided_matmul=has_undecided_matmul,
        has_lazy_rules=inner.has_lazy_rules or op.has_lazy_rules,
        has_random_draws=inner.has_random_draws or name in families.DRAWS,
        has_exponential=inner.has_exponential or name in families.EXPONENTIALS,
        is_barrier=_is_barrier(op, inner),
        has_half_matmul=inner.has_half_matmul or (is_undecided_matmul and is_half(op)),
        asks_for_float32=inner.asks_for_float32 or asks_for_float32,
        has_ranking=inner.has_ranking or ranks,
        has_matmul_in_loop=inner.has_matmul_in_loop or is_loop_with_matmul,
    )
