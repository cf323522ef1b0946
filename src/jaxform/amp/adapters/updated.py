"""A weight that is held apart from its low-rank updates, and the operations that keep it so.

Each rule gives the same value as its operation. If it cannot follow the parts, it gives a plain
array.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Box, Op, materialize
from jaxform._analysis import families

from ..policy import Reason
from . import factors
from .factors import Factors

Operand = Array | Box


class Updated(Box):
    """`value` is `scale * (base + sum(updates))`, computed as it was written.

    What nothing reads is pruned.

    Attributes:
        base: None if there are only updates.
        scale: A compact array, or None for 1. It stays apart, and scales a matmul's result, because
            a scale that follows the update, as DoRA's does, would change how the base is rounded.
    """

    slices_by_leaf: ClassVar[bool] = True

    value: Array
    base: Array | None
    updates: tuple[Factors, ...]
    scale: Array | None

    def materialize(self) -> Array:
        return self.value

    def stackable(self) -> Updated:
        """With every leaf whole along the first axis, so that a scan can slice it."""
        whole = lambda x: jnp.broadcast_to(x, (len(self.value), *x.shape[1:]))
        return jax.tree.map(whole, self)


def low_rank(request: Reason | None, op: Op, *args: Operand) -> Operand:
    x, y = op.unbox(*args)
    if not _is_plain_matmul(op):
        return op(x, y)
    return Updated(op(x, y), None, (Factors.of(op, x, y, request),), None)


def add(op: Op, *args: Operand) -> Operand:
    """An addition or a subtraction."""
    value, (type_,) = op(*args), op.out_types
    boxes = [x for x in args if isinstance(x, Updated)]
    if not boxes or any(x.value.shape != type_.shape or x.scale is not None for x in boxes):
        return value
    left, right = (x.base if isinstance(x, Updated) else materialize(x) for x in args)
    first, second = (x.updates if isinstance(x, Updated) else () for x in args)
    is_difference = op.primitive.name == "sub"
    if is_difference:
        second = tuple(x.negated() for x in second)
    if right is None:
        base = left
    elif left is None:
        base = -right if is_difference else right
    else:
        base = op(left, right)
    whole = None if base is None else jnp.broadcast_to(base, type_.shape)
    return Updated(value, whole, (*first, *second), None)


def linear(op: Op, *args: Operand) -> Operand | Sequence[Operand]:
    """Any other operation, whose parts are followed if it scales or rearranges one operand."""
    is_scaling = op.primitive.name in families.SCALINGS
    side = int(op.primitive.name == "mul" and not isinstance(args[0], Updated))
    box, arrays = args[side], op.unbox(*args)
    values = op.bind(*arrays)
    if not isinstance(box, Updated) or any(x.dtype != jnp.float32 for x in values):
        return values
    if is_scaling:
        return _scaled(op, box, values[0], arrays[1 - side]) or values
    if op.primitive.name == "neg":
        base = None if box.base is None else -box.base
        return Updated(values[0], base, tuple(x.negated() for x in box.updates), box.scale)
    return _moved(op, box, values, arrays[1:]) or values


def multiply(op: Op, side: int, args: Sequence[Operand]) -> Array | None:
    """A matmul of each part of the operand on `side`, added up. None if it cannot be split."""
    box = args[side]
    if not isinstance(box, Updated) or box.base is None or not _is_plain_matmul(op):
        return None
    scale = None if box.scale is None else factors.on_result(box.scale, op, side)
    if scale is None and box.scale is not None:
        return None
    other = materialize(args[1 - side])
    result = op(other, box.base) if side else op(box.base, other)
    result = sum((x.multiplied(op, side, other) for x in box.updates), result)
    return result if scale is None else result * scale


def _is_plain_matmul(op: Op) -> bool:
    """Whether it is a sum of products in float32, which can be regrouped."""
    types = *op.in_types, *op.out_types
    are_narrow = all(jnp.issubdtype(t.dtype, jnp.floating) and t.dtype.itemsize <= 4 for t in types)
    # With Explicit axes, each new matmul would have to be told its result's sharding.
    is_typed = any(any(t.sharding.spec) for t in types)
    is_dot = op.primitive.name == "dot_general" and op.out_types[0].dtype == jnp.float32
    return is_dot and are_narrow and not is_typed


def _scaled(op: Op, box: Updated, value: Array, by: Array) -> Updated | None:
    if box.value.shape != value.shape or jnp.result_type(by) != jnp.float32:
        return None
    apply = operator.mul if op.primitive.name == "mul" else operator.truediv
    scale = factors.compact(by, value.ndim)
    if box.base is not None and scale.size > 1:
        earlier = jnp.float32(1) if box.scale is None else box.scale
        return Updated(value, box.base, box.updates, apply(earlier, scale))
    updates = _all(x.scaled(apply, scale) for x in box.updates)
    base = None if box.base is None else apply(box.base, by)
    return Updated(value, base, updates, box.scale) if updates else None


def _moved(
    op: Op, box: Updated, values: Sequence[Array], indices: Sequence[Array]
) -> list[Updated]:
    """A box for each result, or none at all."""
    parts = []
    for i in range(len(values)):
        updates = _all(x.moved(op, indices, i) for x in box.updates)
        scale = None if box.scale is None else factors.moved(box.scale, op, indices, i)
        if not updates or (scale is None and box.scale is not None):
            return []
        parts.append((updates, scale))
    bases = [None] * len(values) if box.base is None else op.bind(box.base, *indices)
    return [Updated(x, base, *rest) for x, base, rest in zip(values, bases, parts, strict=True)]


def _all(each: Iterable[Factors | None]) -> tuple[Factors, ...]:
    """All of them, or none if one is missing."""
    found = tuple(each)
    return () if any(x is None for x in found) else tuple(filter(None, found))
