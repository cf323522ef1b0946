"""Running only what a plan needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeVar

from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Transform

from .plan import Simplification

P = ParamSpec("P")
R = TypeVar("R")


def _as_it_is(op: Op, *args: Array) -> Any:
    return op.using(Transform())(*args)


class Simplify(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    def evaluate(self, body: Body, *args: Array) -> Sequence[Any]:
        if body.role == "formula":  # To change it would be to lose its faster forms.
            return body.run(*args, rules=dict.fromkeys(body.ops, _as_it_is))
        body = body.pruned()
        plan = Simplification(body)
        values = plan.values | dict(zip(body.inputs, args, strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Array]:
            return [v.val if type(v) is Literal else values[v] for v in map(plan.resolve, atoms)]

        for op in plan.ops:
            values.update(zip(op.outputs, op.run(*read(op.inputs)), strict=True))
        return read(body.outputs)


def simplify(fn: Callable[P, R]) -> Callable[P, R]:
    """Remove dead code, repeated work, operations on small constants and lossless cast pairs.

    It works inside every body and derivative rule, and changes no bit of the results. Effects
    and Refs stay, and nothing is merged across a `jax.checkpoint`. XLA does much the same when it
    compiles, so the gain is in what comes before: other transforms, lowering and export.
    """
    return Simplify()(fn)
