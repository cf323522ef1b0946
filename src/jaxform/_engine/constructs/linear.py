"""Linear maps that come with their transpose: `linear_call` and `custom_linear_solve`."""

from collections.abc import Sequence
from typing import Any

from jaxform._compat import jaxprs

from ..model.box import Operand
from ..model.construct import Builtin
from ..model.program import Body, Op
from ..run import sealing
from ..run.deferred import Deferred
from .calls import called


class LinearCall(Builtin):
    params = ("callee", "transpose_thunk", "num_callee_consts")
    lazy = True

    def bodies(self, op: Op) -> Sequence[Body]:
        return [called(op, op.params["callee"])]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        callee, extra = sealing.rewrite_with_operands(op.bodies[0])
        thunk = Deferred(op).thunk(op.params["transpose_thunk"], "transpose", lifted=True)
        return op.bind(
            *extra,
            *op.unbox(*args),
            callee=callee,
            transpose_thunk=thunk,
            num_callee_consts=len(extra) + op.params["num_callee_consts"],
        )


class LinearSolve(Builtin):
    """The operands are the constants of each body in turn, then the right-hand side."""

    kind = "solver"
    params = ("jaxprs", "const_lengths")

    def bodies(self, op: Op) -> Sequence[Body]:
        held, lengths = op.params["jaxprs"], op.params["const_lengths"]
        bodies, start = [], 0
        for role, jaxpr, length in zip(held._fields, held, lengths, strict=True):
            if jaxpr is not None:
                operands = [*range(start, start + length), *range(sum(lengths), len(op.inputs))]
                results = range(len(jaxprs.parts(jaxpr).outputs)) if role == "solve" else None
                bodies.append(Body(op, jaxpr, role, operands=operands, results=results))
            start += length
        return bodies

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        held, lengths = op.params["jaxprs"], op.params["const_lengths"]
        rewritten = {body.role: sealing.rewrite_with_operands(body) for body in op.bodies}
        remaining = iter(op.unbox(*args))
        consts = [
            [*rewritten.get(role, (None, []))[1], *(next(remaining) for _ in range(length))]
            for role, length in zip(held._fields, lengths, strict=True)
        ]
        return op.bind(
            *(x for group in consts for x in group),
            *remaining,
            jaxprs=held._replace(**{role: jaxpr for role, (jaxpr, _) in rewritten.items()}),
            const_lengths=type(lengths)(*map(len, consts)),
        )
