"""What a piece of code holds, whatever it is applied to."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal

from jaxform import Body, Op
from jaxform._common.functions import is_jaxs
from jaxform._common.products import is_product
from jaxform._tiling.seeds import CROSS_ENTROPY

from . import fusion, kinds, policy
from .kernels import products
from .kernels.widening import HALVES

_ORDERINGS = kinds.RANKINGS | kinds.COMPARISONS


class Contents(NamedTuple):
    products: int = 0
    # Some product is in float32 or half, and no autocast has decided about it yet.
    undecided: bool = False
    # Some derivative or batching rule has yet to be traced, and may hold products.
    lazy: bool = False
    draws: bool = False
    exponential: bool = False
    # It cannot share a checkpoint with its neighbours: see `_is_barrier`.
    barrier: bool = False
    # Some undecided product is in half already.
    halves: bool = False
    # Some undecided product is in a scope that asks for float32.
    requests: bool = False
    # It ranks or compares floats.
    ranks: bool = False
    # Some undecided product is in a loop.
    loops: bool = False


def code_of(op: Op) -> Sequence[Body]:
    """The bodies that work on arrays. A combiner or a formula is part of its operation."""
    return [] if fusion.is_opaque(op) else [body for body in op.bodies if body.role != "combiner"]


def factors(op: Op) -> int:
    """How many of the first operands are multiplied, in a product or a fused operation."""
    signature = fusion.signature(op)
    return signature.factors if signature else 2 * is_product(op)


def is_relu(op: Op) -> bool:
    """Whether it is `jax.nn.relu(x)` or `jnp.maximum(x, 0)`."""
    if op.primitive.name == "max":
        return type(bound := op.inputs[1]) is Literal and not bound.aval.shape and bound.val == 0
    return op.name == "relu" and is_jaxs(op)


def is_half(op: Op) -> bool:
    """Whether `op` multiplies numbers of one half dtype."""
    dtypes = {type_.dtype for type_ in op.in_types[: factors(op)]}
    return len(dtypes) == 1 and dtypes <= {*HALVES}


def is_undecided(op: Op) -> bool:
    """Whether `op` is a product that is autocast's to decide about."""
    if is_half(op) or (factors(op) and fusion.is_opaque(op)):
        return policy.marked_reason(op.local_scope) is None and not fusion.is_decided(op)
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


def _total(parts: Iterable[Contents]) -> Contents:
    counts, *flags = zip(Contents(), *parts, strict=True)
    return Contents(sum(counts), *map(any, flags))


def _is_barrier(op: Op, inner: Contents) -> bool:
    """A checkpoint would repeat a loop or an opaque call whole, and must not hold effects."""
    if op.effects or not all(hasattr(type_, "dtype") for type_ in (*op.in_types, *op.out_types)):
        return True
    if op.kind == "custom_jvp":
        return not all(map(_is_cheap, op.bodies))
    if op.kind == "call":
        return inner.barrier
    if (signature := fusion.signature(op)) and signature.kind == CROSS_ENTROPY:
        return True  # It makes its gradient in the forward pass, and keeps that.
    if op.primitive.name not in kinds.CHEAP and any(map(is_complex, op.out_types)):
        return True  # JAX fails where a checkpoint stores a complex result.
    return op.has_lazy_rules or bool(code_of(op))


def _is_cheap(body: Body) -> bool:
    return all(
        all(map(_is_cheap, op.bodies))
        if op.kind in ("call", "custom_jvp")
        else op.primitive.name in kinds.CHEAP
        for op in body.ops
    )


_KNOWN: weakref.WeakKeyDictionary[Any, list[Contents]] = weakref.WeakKeyDictionary()


def of_ops(body: Body) -> list[Contents]:
    """The contents of each operation of a body."""
    if body.jaxpr not in _KNOWN:
        each = [*map(_of_op, body.ops)]
        _KNOWN[body.jaxpr] = [*each, _total(each)]
    return _KNOWN[body.jaxpr]


def of_body(body: Body) -> Contents:
    return of_ops(body)[-1]


def _of_op(op: Op) -> Contents:
    name = op.primitive.name
    if op.kind == "custom_jvp" and op.name in products.NAMES:  # Another autocast has made it.
        return Contents(products=1, barrier=True)
    undecided, inner = is_undecided(op), _total(map(of_body, code_of(op)))
    signature = fusion.signature(op)
    return Contents(
        signature.matmuls if signature else inner.products + is_product(op),
        inner.undecided or undecided,
        inner.lazy or op.has_lazy_rules,
        inner.draws or name in kinds.DRAWS,
        inner.exponential or name in kinds.EXPONENTIALS,
        _is_barrier(op, inner),
        inner.halves or (undecided and is_half(op)),
        inner.requests or bool((undecided or inner.undecided) and policy.requested(op.local_scope)),
        inner.ranks or (name in _ORDERINGS and jnp.issubdtype(op.in_types[0].dtype, jnp.floating)),
        inner.loops or (op.kind == "loop" and inner.undecided),
    )
