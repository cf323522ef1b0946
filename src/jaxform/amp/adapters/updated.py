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
    """A matmul that makes an update. Its operands are kept as the update's factors."""
    x, y = op.unbox(*args)
    if not _is_plain_matmul(op):
        return op(x, y)
    return Updated(op(x, y), None, (Factors.of(op, x, y, request),), None)


def add(op: Op, *args: Operand) -> Operand:
    """An addition or a subtraction."""
    value = op(*args)
    shape = op.out_types[0].shape
    boxes = [x for x in args if isinstance(x, Updated)]
    if not boxes or any(x.value.shape != shape or x.scale is not None for x in boxes):
        return value
    (left_base, left_updates), (right_base, right_updates) = map(_base_and_updates, args)
    is_difference = op.primitive.name == "sub"
    if is_difference:
        right_updates = tuple(x.negated() for x in right_updates)
    if right_base is None:
        base = left_base
    elif left_base is None:
        base = -right_base if is_difference else right_base
    else:
        base = op(left_base, right_base)
    if base is not None:
        base = jnp.broadcast_to(base, shape)
    return Updated(value, base, (*left_updates, *right_updates), None)


def linear(op: Op, *args: Operand) -> Operand | Sequence[Operand]:
    """Any other operation, whose parts are followed if it scales or rearranges one operand."""
    name = op.primitive.name
    # Only a product may have the weight as its second operand.
    side = 1 if name == "mul" and not isinstance(args[0], Updated) else 0
    box, arrays = args[side], op.unbox(*args)
    values = op.bind(*arrays)
    if not isinstance(box, Updated) or any(x.dtype != jnp.float32 for x in values):
        return values
    if name in families.SCALINGS:
        return _scaled(op, box, values[0], by=arrays[1 - side]) or values
    if name == "neg":
        base = None if box.base is None else -box.base
        return Updated(values[0], base, tuple(x.negated() for x in box.updates), box.scale)
    return _moved(op, box, values, indices=arrays[1:]) or values


def multiply(op: Op, side: int, args: Sequence[Operand]) -> Array | None:
    """A matmul of each part of the operand on `side`, added up. None if it cannot be split."""
    box = args[side]
    if not isinstance(box, Updated) or box.base is None or not _is_plain_matmul(op):
        return None
    scale = None
    if box.scale is not None:
        scale = factors.on_result(box.scale, op, side)
        if scale is None:
            return None
    other = materialize(args[1 - side])
    result = op(box.base, other) if side == 0 else op(other, box.base)
    for update in box.updates:
        result = result + update.multiplied(op, side, other)
    return result if scale is None else result * scale


def _base_and_updates(x: Operand) -> tuple[Array | None, tuple[Factors, ...]]:
    if isinstance(x, Updated):
        return x.base, x.updates
    return materialize(x), ()


def _is_plain_matmul(op: Op) -> bool:
    """Whether it is a sum of products in float32, which can be regrouped."""
    types = *op.in_types, *op.out_types
    are_narrow = all(jnp.issubdtype(t.dtype, jnp.floating) and t.dtype.itemsize <= 4 for t in types)
    # With Explicit axes, each new matmul would have to be told its result's sharding.
    is_sharded = any(any(t.sharding.spec) for t in types)
    is_dot = op.primitive.name == "dot_general" and op.out_types[0].dtype == jnp.float32
    return is_dot and are_narrow and not is_sharded


def _scaled(op: Op, box: Updated, value: Array, by: Array) -> Updated | None:
    """A box for `value`, which is `box` multiplied or divided by an array."""
    if box.value.shape != value.shape or jnp.result_type(by) != jnp.float32:
        return None
    apply = operator.mul if op.primitive.name == "mul" else operator.truediv
    scale = factors.compact(by, value.ndim)
    if box.base is not None and scale.size > 1:  # It stays apart. See `Updated.scale`.
        earlier = jnp.float32(1) if box.scale is None else box.scale
        return Updated(value, box.base, box.updates, apply(earlier, scale))
    updates = _all_or_none(x.scaled(apply, scale) for x in box.updates)
    base = None if box.base is None else apply(box.base, by)
    return Updated(value, base, updates, box.scale) if updates else None


def _moved(
    op: Op, box: Updated, values: Sequence[Array], indices: Sequence[Array]
) -> list[Updated]:
    """A box for each result of a rearrangement, or none at all."""
    parts = []
    for result in range(len(values)):
        updates = _all_or_none(x.moved(op, indices, result) for x in box.updates)
        scale = None if box.scale is None else factors.moved(box.scale, op, indices, result)
        is_scale_lost = scale is None and box.scale is not None
        if not updates or is_scale_lost:
            return []
        parts.append((updates, scale))
    bases = [None] * len(values) if box.base is None else op.bind(box.base, *indices)
    return [
        Updated(value, base, updates, scale)
        for value, base, (updates, scale) in zip(values, bases, parts, strict=True)
    ]


def _all_or_none(updates: Iterable[Factors | None]) -> tuple[Factors, ...]:
    """All of them, or none if one is missing."""
    wanted = tuple(updates)
    found = tuple(x for x in wanted if x is not None)
    return found if len(found) == len(wanted) else ()
