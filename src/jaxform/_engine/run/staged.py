"""Tracing a flat function to a body, for a transform to interpret."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxform._compat import jaxprs, values

from ..model.frame import Frame
from ..model.program import Body, Wiring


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
