"""Tracing a flat function to a body, for a transform to interpret."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxform._compat import jaxprs, values

from ..model.frame import Frame
from ..model.position import Paths, Position
from ..model.program import Body, Wiring


def stage(
    frame: Frame,
    fn: Callable[..., Sequence[Any]],
    types: Sequence[values.Type],
    info: Any,
    role: str,
    prefix: str | None = "",
    wiring: Callable[[], tuple[Wiring | None, Wiring | None]] = lambda: (None, None),
    paths: Paths | None = None,
) -> Body:
    """Trace a flat function. `wiring` is asked afterwards for its operands and results.

    `prefix` starts the keys of its operations. `paths` names its inputs, unless `info` does.
    """
    jaxpr = jaxprs.attach(*jaxprs.trace(fn, types, info))
    names = info.arg_names
    if paths is None:
        paths = tuple(names) if names and len(names) == len(types) else (None,) * len(types)
    frame = frame.but(position=Position(jaxpr, lambda: prefix, lambda: paths))
    return Body._of_function(frame, jaxpr, role, *wiring())
