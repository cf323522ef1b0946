"""Rounding a loop's weights before it starts, and holding its caches in half. No value changes.

    before:  for x in xs: y = x @ w.astype(half)
    after:   w_half = w.astype(half)
             for x in xs: y = x @ w_half

The weight enters the loop in a `Rounded` box, and the cast inside takes the half copy out of it. A
*cache* is a carry that is only ever read rounded, such as a decoder's keys and values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Body, Box, Op, Transform, materialize
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import size
from jaxform._common.functions import Flat, listed, unchanged, with_derivative_of

from . import reads

Operand = Array | Box
Results = Operand | Sequence[Operand]


class Rounded(Box):
    """A float32 value beside its half copy. If nothing reads it in float32, `exact` is None."""

    slices_by_leaf: ClassVar[bool] = True

    half: Array
    exact: Array | None

    def materialize(self) -> Array:
        return self.half.astype(jnp.float32) if self.exact is None else self.exact

    def join(self, other: Operand) -> tuple[Box, Box]:
        partner = other if isinstance(other, Rounded) else _rounded(self.half.dtype, other)
        if self.exact is None or partner.exact is None:
            return Rounded(_half(self), None), Rounded(_half(partner), None)
        return self, partner


def _rounded(dtype: np.dtype, x: Operand) -> Rounded:
    return Rounded(lax.stop_gradient(materialize(x)).astype(dtype), materialize(x))


def _half(x: Rounded) -> Array:
    return x.half if x.exact is None else _copy_of(x.half, x.exact)


@jax.custom_jvp
def _copy_of(half: Array, exact: Array) -> Array:
    """Its tangent comes from `exact`, so a loop adds up the gradient in float32."""
    return half


_copy_of.defjvp(lambda xs, tangents: (_copy_of(*xs), tangents[1].astype(xs[0].dtype)))


class RoundOnce(Transform):
    """Applies to a program that already has its casts to `dtype`."""

    traces_floats: ClassVar[bool] = False

    dtype: np.dtype

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        rules: dict[Op, Callable[..., Results]] = {}
        for op in body.ops:
            if reads.is_cast(op, self.dtype):
                rules[op] = _cast
            elif reads.is_selection(op):
                rules[op] = self._select
            elif op.kind == "loop" and _has_cast(op, self.dtype):
                rules[op] = functools.partial(self._loop, body)
            elif op.bodies or op.has_lazy_rules:
                rules[op] = self._enter
        return body.run(*args, rules=rules)

    def _select(self, op: Op, *args: Operand) -> Results:
        """Apply a slice, a transpose or the like to each copy that the boxes hold."""
        boxes = [x for x in args if isinstance(x, Rounded)]
        if not boxes:
            return op(*args)

        def on_each(part: Callable[[Rounded], Array]) -> list[Array]:
            floats = (
                _as_box(self.dtype, x, type_) for x, type_ in zip(args, op.in_types, strict=True)
            )
            return op.bind(*(part(x) if isinstance(x, Rounded) else x for x in floats))

        if any(x.exact is None for x in boxes):
            return [Rounded(half, None) for half in on_each(_half)]
        halves = on_each(lambda x: x.half)
        exacts = on_each(materialize)
        return [Rounded(half, exact) for half, exact in zip(halves, exacts, strict=True)]

    def _enter(self, op: Op, *args: Operand) -> Results:
        has_work = any(isinstance(x, Box) for x in args) or _has_loop_with_cast(op, self.dtype)
        is_entered = op.kind in primitives.OPEN and has_work
        return op.using(self)(*args) if is_entered else unchanged(op, *args)

    def _loop(self, around: Body, op: Op, *args: Operand) -> Results:
        weights, caches = _weights_and_caches(around, op, args, self.dtype)
        leaves, structure = jax.tree.flatten(
            [_rounded(self.dtype, x) if i in weights else x for i, x in enumerate(args)]
        )

        def run(in_half: Sequence[int], *leaves: Array) -> list[Operand]:
            """Run the loop, with the carries at these indices held in half."""
            operands = structure.unflatten(leaves)
            for i in in_half:
                operands[i] = Rounded(operands[i].astype(self.dtype), None)
            return list(listed(op.using(self)(*operands)))

        if not caches or op.bodies[-1].trips is None:
            return run(caches, *leaves)
        if op.has_side_effects:  # A custom derivative could not hold it.
            return run((), *leaves)

        def on_arrays(in_half: Sequence[int]) -> Flat:
            return lambda *leaves: [materialize(x) for x in run(in_half, *leaves)]

        # In a half carry, the backward pass would add up each step's cotangent in half.
        return with_derivative_of(on_arrays(()), on_arrays(caches))(*leaves)


def _weights_and_caches(
    around: Body, loop: Op, args: Sequence[Operand], dtype: np.dtype
) -> tuple[list[int], list[int]]:
    """The indices of the operands to round before a loop, and of the carries to hold in half."""
    how_read = reads.of_operands(around, loop, dtype)
    step = loop.bodies[-1]
    carries = {step.operands[i] for i in step.carries if i is not None}
    step_inputs = dict(zip(step.operands, step.inputs, strict=True))
    weights, caches = [], []
    for i, x in enumerate(args):
        if isinstance(x, Box) or size(x) <= 1:
            continue
        is_sliced = i in step_inputs and step_inputs[i].aval.ndim < loop.in_types[i].ndim
        if i in carries:
            if how_read[i].only_rounded:
                caches.append(i)
        elif not is_sliced and how_read[i].rounded > size(x):  # The loop rounds it more than once.
            weights.append(i)
    return weights, caches


def _cast(op: Op, x: Operand) -> Results:
    return _half(x) if isinstance(x, Rounded) else op(x)


def _as_box(dtype: np.dtype, x: Operand, type_: jax.core.ShapedArray) -> Operand:
    return x if isinstance(x, Rounded) or type_.dtype != jnp.float32 else _rounded(dtype, x)


class _Contents(NamedTuple):
    """What a body has at any depth, for one dtype."""

    has_cast: bool
    has_loop_with_cast: bool


_CONTENTS: weakref.WeakKeyDictionary[object, dict[np.dtype, _Contents]]
_CONTENTS = weakref.WeakKeyDictionary()


def _contents(body: Body, dtype: np.dtype) -> _Contents:
    known = _CONTENTS.setdefault(body.jaxpr, {})
    if dtype not in known:
        known[dtype] = _Contents(
            has_cast=any(_has_cast(op, dtype) for op in body.ops),
            has_loop_with_cast=any(_has_loop_with_cast(op, dtype) for op in body.ops),
        )
    return known[dtype]


def _has_cast(op: Op, dtype: np.dtype) -> bool:
    bodies = op.bodies if op.kind in primitives.OPEN else ()
    return reads.is_cast(op, dtype) or any(_contents(body, dtype).has_cast for body in bodies)


def _has_loop_with_cast(op: Op, dtype: np.dtype) -> bool:
    if op.kind == "loop":
        return _has_cast(op, dtype)
    bodies = op.bodies if op.kind in primitives.OPEN else ()
    return any(_contents(body, dtype).has_loop_with_cast for body in bodies)
