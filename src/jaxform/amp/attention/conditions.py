"""Reading a mask: the conditions that it joins, and the band of keys that each allows.

    mask = (key <= query) & (query - key < 128) & is_real[key]

This has three conditions. The first is causal and the second is a window, so a kernel takes them as
settings. The third depends on data, and stays an array.
"""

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
    pending = [condition]
    seen: set[Term] = set()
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
    tests_for_nonzero = x.name in ("gt", "ne") and affine.constant(x.inputs[1]) == 0
    if x.name in ("and", "min", "mul") and is_flag(x):
        return x.inputs
    if (x.name == "convert_element_type" or tests_for_nonzero) and is_flag(x.inputs[0]):
        return x.inputs[:1]
    if x.name != "not" or x.dtype != jnp.bool:
        return ()
    (negated,) = x.inputs
    if negated.name == "or":  # De Morgan's law.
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
        (self._row,) = roles.queries
        (self._column,) = roles.keys
        self._roles = roles

    def triangle(self, x: Term) -> tuple[float | None, float | None]:
        """A term's value where the key is at most the query, and its value elsewhere.

        Each is None unless it is provably one constant.
        """
        if self._row.size > self._column.size:
            return None, None
        below = self._between(x, 0, self._row.size - 1)
        above = self._between(x, 1 - self._column.size, -1)
        return below, above

    def is_causal(self, condition: Term) -> bool:
        return self.triangle(condition) == (1, 0)

    def window(self, x: Term, inside: float = 1) -> int | None:
        """How many of the keys up to the query a condition allows, if just the last ones.

        `inside` is the condition's value at those keys.
        """
        length = self._row.size
        is_beyond = lambda distance: self._between(x, 0, distance) != inside
        width = bisect.bisect(range(length), False, key=is_beyond)
        hides_the_rest = width == length or self._between(x, width, length - 1) == 1 - inside
        return width if width and hides_the_rest else None

    def candidates(self, masks: Masks) -> tuple[Candidate, ...]:
        """The forms that the comparisons in a mask or a bias suggest. None need be right."""
        row, column = self._row, self._column
        terms = graphs.in_order(masks.arrays)
        if not self._may_need_no_array(masks, terms):
            return ()
        pairwise = [x for x in terms if x.has([row]) and x.has([column])]
        tests = [x for x in pairwise if x.dtype == jnp.bool and x.inputs]
        is_causal = masks.causal or any(self.triangle(x) in ((1, 0), (0, 1)) for x in tests)
        if not is_causal and all(map(_is_static, masks.arrays)):
            return ()

        widths = [self.window(x, inside) for x in tests for inside in (0, 1)]
        window = min((n for n in (masks.window, *widths) if n and 1 < n < row.size), default=None)
        # These compare the data of a query with that of a key, such as their documents' ids.
        comparisons = {
            x.name for x in tests if not any(y in pairwise for y in x.inputs) and not _is_static(x)
        }
        is_packed = row.size == column.size and bool(comparisons & {"eq", "ne"})
        causal = Candidate(causal=True, window=window, is_packed=is_packed)
        bidirectional = Candidate(causal=False, window=None, is_packed=is_packed)
        if is_causal:
            return (causal,)
        # An array, or positions that are data, may hold a causal mask too.
        is_array = any(isinstance(x, Operand) for x in pairwise)
        compares_positions = bool(comparisons & {"ge", "gt", "le", "lt"})
        if (is_array or compares_positions) and row.size <= column.size:
            return causal, bidirectional
        return (bidirectional,)

    def _may_need_no_array(self, masks: Masks, terms: Sequence[Term]) -> bool:
        """Whether the mask and the bias, which are made of `terms`, could be a kernel's band."""
        heads = self._roles.heads + self._roles.groups
        if not terms or any(x.has(heads) for x in masks.arrays):
            return False
        if any(has_given_positions(x) and self._row in x.axes for x in terms):
            return False  # A device has only some of the queries, so they are in no kernel's band.
        # A bias that is pure arithmetic on positions is no mask.
        return masks.bias is None or any(
            isinstance(x, Operand) or x.dtype == jnp.bool for x in terms
        )

    def _between(self, x: Term, low: int, high: int) -> float | None:
        """Its one value where the key is from `low` to `high` behind the query, if it has one."""
        return affine.constant(x, Diagonals(self._row, self._column, low, high))


def _is_static(x: Term) -> bool:
    """Whether it depends on positions and constants alone."""
    return all(not isinstance(y, Operand) for y in graphs.in_order([x]))
