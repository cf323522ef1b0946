"""Intercepting operations while a flat function runs.

Arrays flow through the function as they are. Only a box needs a tracer, to pass for an array.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import jit_p

from jaxform._compat import derivatives, interception, values

from ..model.box import Box, Operand, materialize, type_of
from ..model.frame import Frame
from ..model.program import Body, Op
from . import lookup, reach
from .dispatch import dispatch


class _EagerInterpreter:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.rules = frame, frame.transform._rules
        self.trace = interception.Interceptor(self.handle)

    def hold(self, x: Operand) -> Any:
        if not isinstance(x, Box):
            return x
        return interception.Holder(self.trace, type_of(x), x, materialize)

    def release(self, x: Operand) -> Any:
        return x.held if isinstance(x, interception.Holder) and x._trace is self.trace else x

    def run(self, fn: Callable[..., Sequence[Operand]], args: Sequence[Operand]) -> list[Any]:
        inputs = [self.hold(x) for x in args]
        with interception.current(self.trace):
            return [self.release(x) for x in fn(*inputs)]

    def handle(self, primitive: Primitive, held: Sequence[Any], params: dict[str, Any]) -> Any:
        if self.is_untouched(primitive, held, params):
            return primitive.bind(*held, **params)
        types = [values.type_of(x) for x in held]
        eqn = interception.Intercepted(primitive, types, params, self.trace.source_info())
        op = Op(eqn, self.frame, lookup.construct_for(eqn))
        args = [self.release(x) for x in held]
        if "subfuns" in params:
            results = self.untraced(op, args)
        elif interception.is_inlined(primitive, params) and self.is_inlined(op, args):
            results = self.inline(eqn, params["jaxpr"], args)
        else:
            if self.rules.by_name:
                self.frame.matched.update(reach.matched_names([op]))
            results = dispatch(op, args)
        results = [self.hold(x) for x in results]
        return results if primitive.multiple_results else results[0]

    def is_untouched(
        self, primitive: Primitive, held: Sequence[Any], params: dict[str, Any]
    ) -> bool:
        """A quick test that passes most of the operations to which no rule applies."""
        rules = self.rules
        if rules.fallback or primitive in rules.by_primitive:
            return False
        if interception.Holder in map(type, held):
            return False
        if primitive is jit_p:
            return not rules.by_name and rules.reached.get(params["jaxpr"]) is False
        return lookup.construct_of(primitive, params) is None

    def is_inlined(self, op: Op, args: Sequence[Operand]) -> bool:
        """Rules see the values in `jnp.add` and its like. If none applies, it stays compiled."""
        return (
            op.primitive in self.rules.by_primitive
            or op.name in self.rules.by_name
            or any(isinstance(x, Box) for x in args)
            or reach.enters(op)
        )

    def inline(self, eqn: JaxprEqn, jaxpr: Jaxpr, args: Sequence[Operand]) -> list[Operand]:
        """Run a jaxpr as if its operations had been written where `eqn` is."""
        site = self.frame.site
        site = site.enter(eqn)._replace(inside=site.inside, kinds=site.kinds)
        body = Body._of_function(self.frame.but(site=site), jaxpr, "function", None, None)
        if self.rules.by_name:
            self.frame.matched.update(reach.matched_names(body.ops))
        return [x if isinstance(x, Box) else values.as_array(x) for x in body(*args)]

    def untraced(self, op: Op, args: Sequence[Operand]) -> list[Operand]:
        """Apply a primitive whose code is still Python, leaving it so wherever that can be."""
        is_custom = op.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        if is_custom and reach.rule_for(op) is None:
            if self.trace.is_outermost:  # Nothing will ask for the derivative.
                return self.call_directly(op, args)
            has_boxes = self.rules.fallback and any(isinstance(x, Box) for x in args)
            if not (has_boxes or self.frame.ambient()[0]):
                return dispatch(op, args)
        jaxpr, consts = interception.to_equation(op._eqn)
        return self.inline(op._eqn, jaxpr, [*map(self.release, consts), *args])

    def call_directly(self, op: Op, args: Sequence[Operand]) -> list[Operand]:
        outer, unbox = self.frame, (lambda *xs: [*xs]) if self.rules.fallback else op.unbox
        args = unbox(*args)
        self.frame = outer.but(
            site=outer.site.enter(op._eqn, None, op.kind)._replace(scope=outer.site.scope)
        )
        try:
            primal = derivatives.CustomCall(op.primitive, op.params).primal
            return [*unbox(*self.run(primal, args))]
        finally:
            self.frame = outer


def intercept(
    frame: Frame, fn: Callable[..., Sequence[Operand]], args: Sequence[Operand]
) -> list[Operand]:
    """Run a flat function under a transform."""
    return _EagerInterpreter(frame).run(fn, args)
