"""`jax.custom_jvp` and `jax.custom_vjp`.

The function and its rules are each transformed, the rules only when JAX asks for them. A rule is
written for arrays, so boxes are materialised on the way in and out, unless the transform has
claimed every primitive: see `boxed_derivatives.py`. State is `ambient.py`'s work.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxform._compat import derivatives, jaxprs, values
from jaxform._compat.derivatives import CustomCall, Flat

from ..model.box import Box, Operand
from ..model.construct import Builtin
from ..model.program import Body, Op
from ..run.deferred import Deferred
from . import boxed_derivatives
from .ambient import Primal
from .calls import called

# Given the ambient values and the operands, the leaves of the state that the function writes.
NewState = Callable[..., list[Array]]


class _CustomDerivative(Builtin):
    lazy = True

    def name(self, op: Op) -> str:
        if "subfuns" in op.params:
            return op.params["subfuns"][0].debug_info.func_name
        return jaxprs.debug_info(op.params["call_jaxpr"]).func_name

    def bodies(self, op: Op) -> Sequence[Body]:
        if "subfuns" not in op.params:
            return [called(op, op.params["call_jaxpr"])]
        info = op.params["subfuns"][0].debug_info  # The eager front end has not traced it yet.
        with op._frame.site.restored():
            traced = jaxprs.trace(CustomCall(op.primitive, op.params).primal, op.in_types, info)
        return [called(op, jaxprs.attach(*traced))]

    def apply(self, op: Op, *args: Operand) -> Sequence[Operand]:
        is_asked = op._claimed and not any(isinstance(x, Box) for x in args)
        if op._frame.transform._rules.fallback and not is_asked and "subfuns" not in op.params:
            return boxed_derivatives.apply(op, args, self._on_arrays)
        return self._on_arrays(op, op.unbox(*args))

    def _on_arrays(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        call = CustomCall(op.primitive, op.params)
        if "subfuns" in op.params:  # From the eager front end, untraced and with no state.
            later = Deferred(op)
            rules = self.rules(call, later, 0, lambda *_: [])
            return call.bind([lambda *xs: later.call(call.primal, xs, "body"), *rules], arrays)
        primal = Primal(op)
        count = sum(primal.passed)
        rules = self.rules(call, Deferred(op, primal.passed), count, primal.new_state)
        return primal.apply(op, arrays, lambda *xs: call.bind([primal.run, *rules], xs, count))

    @abc.abstractmethod
    def rules(self, call: CustomCall, later: Deferred, count: int, state: NewState) -> list[Flat]:
        """The rules, for `count` more leading operands, and the new state as leading results."""


class CustomJvp(_CustomDerivative):
    kind = "custom_jvp"
    params = ("call_jaxpr", "jvp_jaxpr_fun", "num_consts", "symbolic_zeros")

    def rules(self, call: CustomCall, later: Deferred, count: int, state: NewState) -> list[Flat]:
        def jvp(*args: Array) -> list[Array]:
            primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
            size = len(primals) - count
            outputs = later.call(
                call.rules[0],
                [*primals[count:], *tangents[count:]],
                "jvp",
                passed=primals[:count],
                operands=[*range(size), *[None] * size],
                results=lambda total: [*range(total // 2)] * 2,
            )
            leaves, half = state(*primals), len(outputs) // 2
            zero = SymbolicZero if call.params["symbolic_zeros"] else values.zeros
            zeros = [zero(values.type_of(x).to_tangent_aval()) for x in leaves]
            return [*leaves, *outputs[:half], *zeros, *outputs[half:]]

        return [jvp]


class CustomVjp(_CustomDerivative):
    kind = "custom_vjp"
    params = ("call_jaxpr", "fwd_jaxpr_thunk", "bwd", "out_trees", "num_consts", "symbolic_zeros")

    def rules(self, call: CustomCall, later: Deferred, count: int, state: NewState) -> list[Flat]:
        written = 0

        def results(total: int) -> list[int | None]:
            residuals = call.residuals().returned
            return [*[None] * residuals, *range(total - residuals)]

        def fwd(*args: Array) -> list[Array]:
            """Each operand is followed by whether it is perturbed."""
            nonlocal written
            primals, operands = args[::2], args[2 * count :]
            outputs = later.call(
                call.rules[0],
                operands,
                "fwd",
                passed=primals[:count],
                operands=[i // 2 for i in range(len(operands))],
                results=results,
            )
            leaves, residuals = state(*primals), call.residuals().returned
            written = len(leaves)
            return [*outputs[:residuals], *leaves, *outputs[residuals:]]

        def bwd(*args: Array) -> Any:
            passed, stop = args[:count], count + len(call.residuals().operands)
            operands = [*args[count:stop], *args[stop + written :]]
            zeros = [derivatives.zero_cotangent(values.type_of(x)) for x in passed]
            result = later.call(call.rules[1], operands, "bwd", passed=passed)
            return derivatives.with_cotangents(result, lambda cotangents: zeros + cotangents)

        return [fwd, bwd]
