"""Protecting the gradients that a loss scale would change, or would fail to reach."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Body, Op, Transform, all_finite, full_precision
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import is_matmul
from jaxform._common import trees
from jaxform._common.functions import unchanged
from jaxform.axes.derivatives import has_linear_rule

Results = Array | Sequence[Array]


class ProtectGradients(Transform):
    """A transform that is applied to the loss before autocast.

    A custom backward rule that is not linear, such as one that clips, would give another result for
    scaled cotangents, so it gets them unscaled. A gradient that the loss itself takes is never
    scaled, and could underflow in float16. Both therefore run in float32.

    Attributes:
        scale: What the loss is multiplied by, or None.
        is_float16: Whether autocast's dtype is.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    scale: Array | None
    is_float16: bool

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        return body.run(*args, rules={op: rule for op in body.ops if (rule := self._rule(op))})

    def _rule(self, op: Op) -> Callable[..., Results] | None:
        if self.scale is not None and op.kind == "custom_vjp" and not has_linear_rule(op):
            return functools.partial(_unscaled, self.scale)
        if self.is_float16 and (op.bodies or is_matmul(op)) and op.backward:
            return full_precision(unchanged)
        if op.kind in primitives.OPEN and any(map(self._may_apply, op.bodies)):
            return None
        return unchanged if op.bodies or op.has_lazy_rules else None

    def _may_apply(self, body: Body) -> bool:
        return any(
            op.kind == "custom_vjp"
            or (is_matmul(op) and op.backward)
            or any(map(self._may_apply, op.bodies))
            for op in body.ops
        )


def _unscaled(scale: Array, op: Op, *args: Array) -> list[Array]:
    floats, with_floats = trees.partition(args, trees.is_inexact)
    floats, link = _before(floats, scale)
    with full_precision():
        results = op.bind(*with_floats(floats))
    floats, with_floats = trees.partition(results, trees.is_inexact)
    return with_floats(_after(floats, link))


@jax.custom_vjp
def _before(xs: list[Array], scale: Array) -> tuple[list[Array], Array]:
    """Multiplies the cotangents by the factor that `_after` sends back as that of `scale`."""
    return xs, scale


@jax.custom_vjp
def _after(ys: list[Array], scale: Array) -> list[Array]:
    """Divides the cotangents by the scale."""
    return ys


def _times(xs: list[Array], factor: Array) -> list[Array]:
    return [(trees.widened(x) * factor.astype(trees.widened(x).dtype)).astype(x.dtype) for x in xs]


def _after_backward(scale: Array, cotangents: list[Array]) -> tuple[list[Array], Array]:
    # The rule might clip an overflow away, and the step would then not be skipped.
    axes = {axis for x in cotangents for axis in jax.typeof(x).mat.varying}
    factor = jnp.where(all_finite(cotangents, tuple(axes) or None) | (scale <= 1), scale, jnp.nan)
    return _times(cotangents, 1 / scale), factor


_before.defvjp(lambda xs, scale: ((xs, scale), None), lambda _, cts: (_times(*cts), None))
_after.defvjp(lambda ys, scale: (ys, scale), _after_backward)
