"""Counting the steps of `while` loops, and ending those that would go on for too long."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Body, Op, Transform
from jaxform._analysis import primitives
from jaxform._common.functions import unchanged


class Trips(Transform):
    """Its state is the number of steps that are left. At none, every loop's test fails."""

    traces_floats: ClassVar[bool] = False

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        higher_order = [op for op in body.ops if op.bodies or op.has_lazy_rules]
        rules = {op: unchanged for op in higher_order if not _has_loop(op)}
        results = body.run(*args, rules=rules)
        if body.role != "test":
            return results
        goes_on = results[0] & (body.state > 0)
        body.state = body.state - jnp.any(goes_on).astype(jnp.int32)
        return [goes_on]

    def merge_shards(self, before: Array, after: Array, axes: tuple[str, ...]) -> Array:
        return lax.pmin(after, axes)


def _has_loop(op: Op) -> bool:
    if op.kind not in primitives.OPEN | primitives.CUSTOM_DERIVATIVES:  # No state can pass.
        return False
    is_while = op.bodies[0].trips is None
    return is_while or any(_has_loop(inner) for body in op.bodies for inner in body.ops)
