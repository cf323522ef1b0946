"""Rounding a loop's weights before it starts, and holding its caches in half. No value changes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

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
                rules[op] = lambda op, x: _half(x) if isinstance(x, Rounded) else op(x)
            elif reads.is_selection(op):
                rules[op] = self._select
            elif op.kind == "loop" and _has_cast(op, self.dtype):
                rules[op] = functools.partial(self._loop, body)
            elif op.bodies or op.has_lazy_rules:
                rules[op] = self._enter
        return body.run(*args, rules=rules)

    def _select(self, op: Op, *args: Operand) -> Results:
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
        return [*map(Rounded, on_each(lambda x: x.half), on_each(materialize))]

    def _enter(self, op: Op, *args: Operand) -> Results:
        has_work = any(isinstance(x, Box) for x in args) or _has_loop_with_cast(op, self.dtype)
        is_entered = op.kind in primitives.OPEN and has_work
        return op.using(self)(*args) if is_entered else unchanged(op, *args)

    def _loop(self, around: Body, op: Op, *args: Operand) -> Results:
        operands, step = reads.of_operands(around, op, self.dtype), op.bodies[-1]
        carries = {step.operands[i] for i in step.carries if i is not None}
        plain = [i for i, x in enumerate(args) if not isinstance(x, Box) and size(x) > 1]
        pairs = zip(step.operands, step.inputs, strict=True)
        sliced = {i for i, v in pairs if i in plain and v.aval.ndim < op.in_types[i or 0].ndim}
        fixed = (i for i in plain if i not in carries and i not in sliced)
        weights = [i for i in fixed if operands[i].rounded > size(args[i])]
        caches = [i for i in plain if i in carries and operands[i].only_rounded]
        leaves, structure = jax.tree.flatten(
            [_rounded(self.dtype, x) if i in weights else x for i, x in enumerate(args)]
        )

        def run(halves: Sequence[int], *leaves: Array) -> list[Operand]:
            operands = enumerate(structure.unflatten(leaves))
            each = (Rounded(x.astype(self.dtype), None) if i in halves else x for i, x in operands)
            return [*listed(op.using(self)(*each))]

        if not caches or step.trips is None:
            return run(caches, *leaves)
        if op.has_side_effects:  # A custom derivative could not hold it.
            return run((), *leaves)
        # In a half carry, the backward pass would add up each step's cotangent in half.
        arrays = lambda halves: lambda *leaves: [*map(materialize, run(halves, *leaves))]
        in_half: Flat = with_derivative_of(arrays(()), arrays(caches))
        return in_half(*leaves)


def _as_box(dtype: np.dtype, x: Operand, type_: jax.core.ShapedArray) -> Operand:
    return x if isinstance(x, Rounded) or type_.dtype != jnp.float32 else _rounded(dtype, x)


_FLAGS: weakref.WeakKeyDictionary[object, dict[np.dtype, tuple[bool, bool]]]
_FLAGS = weakref.WeakKeyDictionary()


def _flags(body: Body, dtype: np.dtype) -> tuple[bool, bool]:
    """Whether it has a cast, and whether it has a loop with one."""
    flags = _FLAGS.setdefault(body.jaxpr, {})
    if dtype not in flags:
        flags[dtype] = (
            any(_has_cast(op, dtype) for op in body.ops),
            any(_has_loop_with_cast(op, dtype) for op in body.ops),
        )
    return flags[dtype]


def _has_cast(op: Op, dtype: np.dtype) -> bool:
    bodies = op.bodies if op.kind in primitives.OPEN else ()
    return reads.is_cast(op, dtype) or any(_flags(body, dtype)[0] for body in bodies)


def _has_loop_with_cast(op: Op, dtype: np.dtype) -> bool:
    bodies = op.bodies if op.kind in primitives.OPEN else ()
    return any(_flags(body, dtype)[op.kind != "loop"] for body in bodies)
