"""Places in the user's program."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxform._compat import sources

from .protocols import Kind

Context = Callable[[], contextlib.AbstractContextManager[Any]]

sources.hide_from_sources(f"{pathlib.Path(__file__).parents[2]}{os.sep}")


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} ({self.function})"


UNKNOWN = Source("<unknown>", 0, "<unknown>")


def is_users(source: Source) -> bool:
    """False for a line of an installed library, such as Flax."""
    return source is not UNKNOWN and not any(
        f"{os.sep}{folder}{os.sep}" in source.file for folder in ("site-packages", "dist-packages")
    )


def innermost_layer(traceback: Any) -> Source | None:
    """The innermost line of a library's layer, if that lies inside the user's innermost line."""
    for source in map(Source._make, sources.frames(traceback)):
        if is_users(source):
            break
        if _is_layer(source):
            return source
    return None


def _is_layer(source: Source) -> bool:
    return source.function.endswith((".call", ".__call__"))


def innermost(traceback: Any) -> Source:
    """The innermost line of the user's, or else of a library's layer, or else of any library."""
    layer = other = None
    for source in map(Source._make, sources.frames(traceback)):
        if is_users(source):
            return source
        if layer is None and _is_layer(source):
            layer = source
        other = other or source
    return layer or other or UNKNOWN


class Site(NamedTuple):
    """What encloses a body. It holds no jaxpr, so that lazy rules can keep it for long."""

    scope: tuple[str, ...] = ()
    inside: tuple[str, ...] = ()
    kinds: tuple[Kind, ...] = ()
    tracebacks: tuple[Any, ...] = ()
    contexts: tuple[Context, ...] = ()
    backward: bool = False
    differentiated: bool = False
    # Where the transformed function was called.
    caller: Any = None
    # A traceback in this body that is not its own. See `sources.stale_traceback`.
    stale: Any = None
    # The role of the innermost derivative rule around it.
    derivative_rule: str | None = None

    def enter(
        self, eqn: JaxprEqn, context: Context | None = None, kind: Kind | None = None
    ) -> Site:
        """The site of the bodies of an equation at this site."""
        traceback = eqn.source_info.traceback
        return Site(
            self.scope + sources.scopes(eqn.source_info),
            (*self.inside, eqn.primitive.name),
            (*self.kinds, kind or "other"),
            self.tracebacks if traceback is self.stale else (*self.tracebacks, traceback),
            self.contexts if context is None else (*self.contexts, context),
            sources.is_backward(eqn.source_info, self.backward),
            self.differentiated or sources.is_differentiated(eqn.source_info),
            self.caller,
            sources.stale_traceback(eqn) or self.stale,
            self.derivative_rule,
        )

    @property
    def source(self) -> Source:
        """The user's line that led here. JAX's tracebacks end at the nearest traced function."""
        candidates = [innermost(traceback) for traceback in reversed(self.tracebacks)]
        usable = [*filter(is_users, candidates), *(s for s in candidates if s is not UNKNOWN)]
        return usable[0] if usable else innermost(self.caller)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Bind the axis names that code here may use."""
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            yield
