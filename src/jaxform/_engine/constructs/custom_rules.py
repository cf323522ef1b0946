"""Primitives that hold one of the user's rules as a Python function."""

from collections.abc import Sequence
from typing import Any

from jaxform._compat import derivatives, jaxprs

from ..model.box import Box, Operand
from ..model.construct import Builtin
from ..model.program import Body, Op
from ..run.deferred import Deferred
from .calls import called


class CustomLin(Builtin):
    """What `jax.jvp` leaves of a `custom_vjp`: a linear map that can only be transposed."""

    params = ("bwd", "num_res")
    lazy = True

    def bodies(self, op: Op) -> Sequence[Body]:
        return []

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        bwd = op.params["bwd"]
        transformed = op.defer(derivatives.rerunnable(bwd), "bwd")
        return op.bind(*op.unbox(*args), bwd=derivatives.like_thunk(bwd, transformed))


class RematOpt(Builtin):
    """A forward rule, with the function to use in its place if its residuals go unused."""

    kind = "custom_vjp"
    params = ("fwd_jaxpr", "fun_jaxpr_thunk", "num_consts")
    lazy = True

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["fwd_jaxpr"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        if op._frame.ambient()[0] or any(isinstance(x, Box) for x in args):
            return op.bodies[0](*args)  # The same values, without the optimisation.
        thunk = Deferred(op).thunk(op.params["fun_jaxpr_thunk"], "fwd", lifted=False)
        return op.bind(*args, fwd_jaxpr=op.bodies[0].rewrite(), fun_jaxpr_thunk=thunk)


class CustomVmap(Builtin):
    params = ("call", "rule", "in_tree", "out_tree")
    lazy = True

    def name(self, op: Op) -> str:
        return jaxprs.debug_info(op.params["call"]).func_name

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["call"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        rule = op.defer(op.params["rule"], "vmap")
        return op.bind(*op.unbox(*args), call=op.bodies[0].rewrite(), rule=rule)


class CustomPartitioning(Builtin):
    params = ("call", "partition")
    optional = ("sharding_rule", "infer_sharding_from_operands", "propagate_user_sharding")
    lazy = True

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["call"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        original, later = op.params["partition"], Deferred(op)

        def partition(*args: Operand) -> tuple[Any, ...]:
            mesh, per_shard, *shardings = original(*args)
            return mesh, later.sealed(per_shard, "partition"), *shardings

        call = op.bodies[0].rewrite()
        return op.bind(*op.unbox(*args), call=call, partition=original and partition)
