"""Hijax primitives, which hold no jaxpr: their expansion and their rules are methods."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxform._compat import hijax, jaxprs

from ..model.box import Operand
from ..model.construct import Builtin, Construct
from ..model.errors import UnsupportedError
from ..model.program import Body, Op
from ..run.deferred import Deferred
from .calls import called


def _wrap(op: Op, expanded: Any) -> Any:
    later = Deferred(op)
    return hijax.TransformedPrimitive(
        op.params["_prim"], expanded, lambda role, fn: later.sealed(fn, role)
    )


class Hijax(Builtin):
    params = ("_prim",)
    lazy = True

    def select(self, params: Mapping[str, object]) -> Construct | None:
        if hijax.is_checkpoint_name(params["_prim"]):
            return None
        return _Checkpoint() if hijax.is_checkpoint(params["_prim"]) else self

    def name(self, op: Op) -> str:
        return hijax.function_name(op.params["_prim"])

    def bodies(self, op: Op) -> Sequence[Body]:
        prim = op.params["_prim"]
        if hijax.has_mutable_types(prim):
            raise UnsupportedError(
                f"The hijax primitive {self.name(op)} works on a mutable hijax type, so it cannot "
                "be expanded by itself. Use arrays or jax.Ref in the transformed function."
            )
        with op._frame.site.restored(), op._eqn.ctx.manager:
            jaxpr = hijax.trace_expansion(prim)
        return [called(op, jaxpr) if hijax.has_plain_types(prim) else Body(op, jaxpr)]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        expanded = functools.partial(jaxprs.evaluate, op.bodies[0].rewrite())
        return op.bind(*op.unbox(*args), _prim=_wrap(op, expanded))


class _Checkpoint(Construct):
    """`jax.checkpoint` under `jax_remat3`. All its rules are derived from its jaxpr."""

    kind = "checkpoint"

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["_prim"].jaxpr)]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        prim, traced = op.params["_prim"], op.bodies[0].trace(*args)
        changes = {"jaxpr": traced.jaxpr}
        if isinstance(barrier := prim.params.get("prevent_cse"), tuple):
            changes["prevent_cse"] = traced.per_operand(barrier, any(barrier))
        return traced.results(
            op.bind(*traced.operands, _prim=hijax.replace_params(prim, **changes))
        )


class HijaxDerivative(Builtin):
    """A hijax primitive's derivative, which can only be transposed."""

    params = ("_prim",)
    optional = ("residuals_tree",)
    lazy = True

    def bodies(self, op: Op) -> Sequence[Body]:
        return []

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        return op.bind(*op.unbox(*args), _prim=_wrap(op, None))
