"""Reading a mask: the conditions that it joins, and the band of keys that each allows."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from jaxform._fuse.devices.local import has_given_positions
from jaxform._fuse.terms import affine, build, graphs
from jaxform._fuse.terms.affine import Diagonals
from jaxform._fuse.terms.model import Operand, Term

from .call import Candidate, Masks, Roles


def conjuncts(condition: Term) -> Iterator[Term]:
    """The simplest conditions that must all hold for a term not to be zero, each once."""
    pending, seen = [condition], set[Term]()
    while pending:
        x = pending.pop()
        if x in seen:
            continue
        seen.add(x)
        parts = _parts(x)
        pending += reversed(parts)
        if not parts and not affine.constant(x):
            yield x


def _parts(x: Term) -> Sequence[Term]:
    """The conditions that one step of a mask joins, if it does."""
    is_test = x.name in ("gt", "ne") and affine.constant(x.inputs[1]) == 0
    if x.name in ("and", "min", "mul") and is_flag(x):
        return x.inputs
    if (x.name == "convert_element_type" or is_test) and is_flag(x.inputs[0]):
        return x.inputs[:1]
    if x.name != "not" or x.dtype != jnp.bool:
        return ()
    (negated,) = x.inputs
    if negated.name == "or":
        return [build.elementwise(lax.not_p, y) for y in negated.inputs]
    return negated.inputs if negated.name == "not" else ()


def is_flag(x: Term) -> bool:
    """Whether it holds only zeros and ones."""

    def is_derived(y: Term) -> bool:
        return y.dtype != jnp.bool and y.name in ("convert_element_type", "min", "mul")

    behind = graphs.in_order([x], stop=lambda y: not is_derived(y))
    return all(y.dtype == jnp.bool or is_derived(y) for y in behind)


def conjunction(conditions: Sequence[Term]) -> Term | None:
    both = functools.partial(build.elementwise, lax.and_p)
    return functools.reduce(both, conditions) if conditions else None


class Band:
    """Reads terms as functions of how far each key lies behind the query."""

    def __init__(self, roles: Roles) -> None:
        (self._row,), (self._column,), self._roles = roles.queries, roles.keys, roles

    def triangle(self, x: Term) -> tuple[float | None, float | None]:
        """A term's value where the key is at most the query, and its value elsewhere."""
        if self._row.size > self._column.size:
            return None, None
        return self._between(x, 0, self._row.size - 1), self._between(x, 1 - self._column.size, -1)

    def is_causal(self, condition: Term) -> bool:
        return self.triangle(condition) == (1, 0)

    def window(self, x: Term, inside: float = 1) -> int | None:
        """How many of the keys up to the query a condition allows, if just the last ones."""
        length = self._row.size
        is_beyond = lambda distance: self._between(x, 0, distance) != inside
        width = bisect.bisect(range(length), False, key=is_beyond)
        is_window = width == length or self._between(x, width, length - 1) == 1 - inside
        return width if width and is_window else None

    def candidates(self, masks: Masks) -> tuple[Candidate, ...]:
        """The forms that the comparisons in a mask or a bias suggest. None need be right."""
        row, column, every = self._row, self._column, graphs.in_order(masks.arrays)
        if not every or any(x.has(self._roles.heads + self._roles.groups) for x in masks.arrays):
            return ()
        if any(has_given_positions(x) and row in x.axes for x in every):
            return ()  # A device has only some of the queries, so they are in no kernel's band.
        large = [x for x in every if x.has([row]) and x.has([column])]
        tests = [x for x in large if x.dtype == jnp.bool and x.inputs]
        if masks.bias is not None and not any(
            isinstance(x, Operand) or x.dtype == jnp.bool for x in every
        ):
            return ()
        causal = masks.causal or any(self.triangle(x) in ((1, 0), (0, 1)) for x in tests)
        if not causal and all(map(_is_static, masks.arrays)):
            return ()
        widths = [self.window(x, inside) for x in tests for inside in (0, 1)]
        window = min((n for n in (masks.window, *widths) if n and 1 < n < row.size), default=None)
        compared = [x for x in tests if not any(y in large for y in x.inputs) and not _is_static(x)]
        is_packed = row.size == column.size and any(x.name in ("eq", "ne") for x in compared)
        # An array, or positions that are data, may hold a causal mask too.
        is_opaque = any(isinstance(x, Operand) for x in large) or any(
            x.name in ("ge", "gt", "le", "lt") for x in compared
        )
        kinds = (
            [True]
            if causal
            else [True, False]
            if is_opaque and row.size <= column.size
            else [False]
        )
        return tuple(Candidate(kind, window if kind else None, is_packed) for kind in kinds)

    def _between(self, x: Term, low: int, high: int) -> float | None:
        return affine.constant(x, Diagonals(self._row, self._column, low, high))


def _is_static(x: Term) -> bool:
    return all(not isinstance(y, Operand) for y in graphs.in_order([x]))
