"""Primitives that run one body once: `jit`, `checkpoint` and plain calls."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding

from jaxform._compat import constructs, jaxprs

from ..model.box import Box, Operand
from ..model.construct import Builtin
from ..model.program import Body, Op

BODY = constructs.CALL_BODY_PARAM


def called(op: Op, jaxpr: Jaxpr) -> Body:
    """A body that takes the operation's operands and gives its results."""
    parts = jaxprs.parts(jaxpr)
    return Body(op, jaxpr, operands=range(len(parts.inputs)), results=range(len(parts.outputs)))


class CallConstruct(Builtin):
    kind = "call"

    def __init__(self, body: str) -> None:
        self.params = (body,)

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params[self.params[0]])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        traced = op.bodies[0].trace(*args)
        return traced.results(op.bind(*traced.operands, **{self.params[0]: traced.jaxpr}))


class Jit(Builtin):
    kind = "call"
    params = (
        *("jaxpr", "name", "donated_invars"),
        *("in_shardings", "out_shardings", "in_layouts", "out_layouts"),
    )

    def name(self, op: Op) -> str:
        return op.params["name"]

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["jaxpr"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        params, unspecified = op.params, constructs.UNSPECIFIED_SHARDING
        traced = op.bodies[0].trace(*map(_placed, args, op.in_types, params["in_shardings"]))
        # The leaves of a box may be shared with other boxes, so they are not donated.
        donated = [
            is_donated and not isinstance(x, Box)
            for x, is_donated in zip(args, params["donated_invars"], strict=True)
        ]
        outputs = op.bind(
            *traced.operands,
            jaxpr=traced.jaxpr,
            donated_invars=traced.per_operand(donated, False),
            in_shardings=traced.per_operand(params["in_shardings"], unspecified),
            in_layouts=traced.per_operand(params["in_layouts"], None),
            out_shardings=traced.per_result(params["out_shardings"], unspecified),
            out_layouts=traced.per_result(params["out_layouts"], None),
        )
        return traced.results(outputs)


def _placed(x: Operand, type_: ShapedArray, sharding: object) -> Operand:
    """`jit` refuses an array that is elsewhere, and the user does not place a box's leaves."""
    is_concrete = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    if not (is_concrete and isinstance(x, Box)):
        return x
    place = lambda leaf: jax.device_put(leaf, sharding) if np.shape(leaf) == type_.shape else leaf
    return jax.tree.map(place, x)


class Remat(Builtin):
    kind = "checkpoint"
    params = ("jaxpr", "policy", "prevent_cse")

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["jaxpr"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        traced, barrier = op.bodies[0].trace(*args), op.params["prevent_cse"]
        if isinstance(barrier, tuple):
            barrier = traced.per_operand(barrier, any(barrier))
        return traced.results(op.bind(*traced.operands, jaxpr=traced.jaxpr, prevent_cse=barrier))


class Composite(Builtin):
    """A backend may put its own kernel in a composite's place, so the signature is fixed."""

    params = (BODY,)

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params[BODY])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        return op.bind(*op.unbox(*args), **{BODY: op.bodies[0].rewrite()})
