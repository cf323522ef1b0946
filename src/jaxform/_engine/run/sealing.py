"""Transforming a body that cannot take extra operands or results."""

from __future__ import annotations

from typing import Any

from jaxform._compat import jaxprs, values

from ..model.errors import UnsupportedError
from ..model.frame import Frame
from ..model.program import Body
from . import reach, tracing


def refuse_changes(changes: list[str], construct: str) -> None:
    if changes:
        raise UnsupportedError(
            f"A rule changed {', '.join(changes)} inside {construct}, which cannot take extra "
            "operands or results. Have the rule leave op.state alone when "
            f"{construct!r} is in op.inside, or write a rule for {construct} as a whole."
        )


def closure(body: Body) -> tuple[jaxprs.Jaxpr, list[Any]]:
    """Transform a body to a plain jaxpr, and give the traced values that it came to need.

    The jaxpr takes those values, then the body's own constants, then its inputs.
    """
    ambient, form = body._frame.ambient()
    constvars = body._parts.constvars

    def build(frame: Frame) -> tuple[jaxprs.Jaxpr, list[Any]]:
        inner = frame.with_ambient(ambient, form).but(sealed=True)
        before, _ = inner.state.flatten()

        def flat(*args: Any) -> list[Any]:
            under = body._under(inner, args[: len(constvars)])
            results = tracing.run_unboxed(under, *args[len(constvars) :])
            refuse_changes(inner.state.changes(before, form), body._holder.primitive.name)
            return results

        types = [v.aval for v in (*constvars, *body.inputs)]
        with frame.site.restored():
            jaxpr, consts = jaxprs.trace(flat, types, jaxprs.debug_info(body.jaxpr))
        traced = [isinstance(x, values.Tracer) for x in consts]
        if not all(traced):
            order = sorted(range(len(consts)), key=traced.__getitem__)
            rest = range(len(consts), len(consts) + len(types))
            jaxpr = jaxprs.rewire(jaxpr, [*order, *rest], range(len(body.outputs)))
            jaxpr = jaxprs.embed(jaxpr, [consts[i] for i in order if not traced[i]])
        return jaxpr, tracing.select(consts, traced)

    if ambient:  # The result depends on their values.
        return build(body._frame)
    return tracing.memoised(body, "sealed", build, lambda result: not result[1])


def rewrite(body: Body) -> jaxprs.Jaxpr:
    if not reach.reaches(body):
        return body.jaxpr
    if body.kind == "function":
        raise UnsupportedError(
            "Body.rewrite is for the bodies of a Construct, and no operation holds this one: it is "
            "a whole function. Call body.run(*args) to run it, or jaxform.stage for a program."
        )
    jaxpr, tracers = closure(body)
    if tracers:
        construct = body._holder.primitive.name
        raise UnsupportedError(
            f"A rule inside {construct} uses a traced value from outside it "
            f"({values.format_types([x.aval for x in tracers])}), such as op.state or a field of "
            f"the transform, and {construct} cannot take extra operands. Use a constant "
            f"there, or write a rule for {construct} as a whole."
        )
    return jaxprs.same_binders(body.jaxpr, jaxpr)


def rewrite_with_operands(body: Body) -> tuple[jaxprs.Jaxpr, list[Any]]:
    """Like `rewrite`, for a construct that can take more leading operands. Returns those too."""
    if not reach.reaches(body):
        return body.jaxpr, []
    jaxpr, tracers = closure(body)
    if not tracers:
        return jaxprs.same_binders(body.jaxpr, jaxpr), []
    return jaxprs.same_class(body.jaxpr, jaxpr), [*tracers, *body._parts.consts]
