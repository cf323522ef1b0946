"""The staged front end: trace a function to a jaxpr, then interpret it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxform._compat import jaxprs, values

from . import errors, reach
from .body import Body, Wiring
from .boundary import Call
from .box import type_of
from .frame import Frame

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def stage(
    frame: Frame,
    fn: Callable[..., Sequence[Any]],
    types: Sequence[values.Type],
    info: Any,
    role: str,
    wiring: Callable[[], tuple[Wiring | None, Wiring | None]] = lambda: (None, None),
) -> Body:
    """Trace a flat function. `wiring` is asked afterwards for its operands and results."""
    jaxpr, consts = jaxprs.trace(fn, types, info)
    return Body._of_function(frame, jaxprs.attach(jaxpr, consts), role, *wiring())


def stage_call(frame: Frame, call: Call) -> Body:
    info = jaxprs.describe_function(call.name, call.paths())
    try:
        return stage(frame, call, [*map(type_of, call.inputs)], info, "function")
    except _NEEDS_VALUES as error:
        errors.locate(
            error,
            lambda: (
                "A staged transform traces its function, as jax.jit does. Branch with "
                "jax.lax.cond, or use Transform.eager, under which Python sees real values."
            ),
        )
        raise


def run(frame: Frame, call: Call) -> list[Any]:
    body = stage_call(frame, call)
    if frame.transform._rules.by_name:
        frame.matched.update(reach.matched_names(body.ops))
    return body(*call.inputs)
