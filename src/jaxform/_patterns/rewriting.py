"""`rewrite`: replacing the matches of patterns, inside every construct."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, ParamSpec, TypeVar

import jax

from jaxform import Body, Transform
from jaxform._common.functions import warn
from jaxform.graph import Graph

from .misses import Misses
from .pattern import Pattern, everywhere, select

P = ParamSpec("P")
R = TypeVar("R")


class Rewrite(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    patterns: tuple[Pattern, ...]

    def evaluate(self, body: Body, *args: jax.Array) -> Sequence[jax.Array]:
        if body.role == "function":
            self._warn_of_unused_patterns(body)
        graph = Graph(body)
        matches, _ = select(graph, self.patterns)
        if not matches:
            return body.run(*args)
        return graph.run(*args, replace=[placed.replacement for placed in matches])

    def _warn_of_unused_patterns(self, body: Body) -> None:
        misses = {pattern: Misses() for pattern in self.patterns}
        unused = dict(misses)
        for placed in everywhere(body, self.patterns, misses):
            unused.pop(placed.pattern, None)
            if not unused:
                return
        for pattern, nearest in unused.items():
            warn(f"{pattern} matches nothing. {str(nearest) or 'No operation is its last one.'}")


def rewrite(fn: Callable[P, R], *patterns: Pattern) -> Callable[P, R]:
    """Replace each match of the patterns in `fn`, inside every construct and derivative rule.

    Of two matches that overlap, the earlier pattern's wins. An intermediate value that has another
    reader is still computed for it. A replacement is not searched again, and a pattern that
    matches nothing warns, and names its nearest miss.

    Raises:
        TypeError: When the function is called, if a replacement's results have other types.
    """
    if not patterns:
        raise TypeError("rewrite needs a function and at least one jaxform.Pattern.")
    for pattern in patterns:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"rewrite takes each jaxform.Pattern as an argument, not {pattern!r}.")
        if pattern._replace is None:
            raise TypeError(f"{pattern} can only find: it was given no replace=.")
    return Rewrite(patterns)(fn)
