"""Where an equation came from: Python frames and named scopes."""

import os
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.source_info_util import SourceInfo
from jax.extend.core import Jaxpr, JaxprEqn

_CACHED_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def hide_from_sources(directory: str) -> None:
    """Keep JAX from attributing operations to the files in `directory`."""
    source_info_util.register_exclusion(directory)


def frames(traceback: Any) -> Iterator[tuple[str, int, str]]:
    """File, line and function of each frame outside JAX and jaxform, innermost first."""
    for frame in source_info_util.user_frames(traceback):
        yield frame.file_name, frame.start_line, frame.function_name


def stale_traceback(eqn: JaxprEqn) -> Any:
    """The traceback that the equations in a call to one of JAX's functions share, if they do.

    A function that is first traced by a rule gets the line of the rule's operation, and JAX's
    cache then gives that jaxpr to every later caller.
    """
    name = eqn.primitive.name
    jaxpr: Jaxpr = eqn.params.get(_CACHED_BODIES[name]) if name in _CACHED_BODIES else None
    if not getattr(jaxpr, "eqns", None):
        return None
    first, last = (jaxpr.eqns[i].source_info.traceback for i in (0, -1))
    origin = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info or ""
    return first if first is last and f" at {jax.__path__[0]}{os.sep}" in origin else None


def scopes(source_info: SourceInfo) -> tuple[str, ...]:
    """The `jax.named_scope`s, without the marks that `grad` and `vmap` leave among them."""
    stack = source_info.name_stack.stack
    return tuple(entry.name for entry in stack if isinstance(entry, source_info_util.Scope))


def attributed_to(source_info: SourceInfo) -> Any:
    return source_info_util.user_context(source_info.traceback)


def current_traceback() -> Any:
    return source_info_util.current().traceback


def is_differentiated(source_info: SourceInfo) -> bool:
    """Whether JAX made an equation while it was differentiating."""
    stack = source_info.name_stack.stack
    return any(e.name == "jvp" and not isinstance(e, source_info_util.Scope) for e in stack)


def is_backward(source_info: SourceInfo, around: bool) -> bool:
    """Whether JAX made an equation by transposing, given whether it made the enclosing one so.

    What a checkpoint repeats in the backward pass is forward computation.
    """
    for entry in source_info.name_stack.stack:
        if isinstance(entry, source_info_util.Scope):
            around = around and entry.name != "rematted_computation"
        else:
            around = around or entry.name == "transpose"
    return around
