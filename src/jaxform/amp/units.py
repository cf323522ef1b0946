"""Numbering and naming each product of a program, so that `keep` can hold any single one.

A *unit* is a product, or a call with a derivative rule or the like that holds some. A function that
is called twice has two sets of units, and the body of a loop has one.
"""

from __future__ import annotations

import collections
import functools
import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax
from jax import Array

from jaxform import Body, Box, Op, Transform, stage
from jaxform._common import primitives
from jaxform._common.functions import unchanged
from jaxform._common.products import is_product

from . import contents

# For each body of a construct, its jaxpr's `id` and the number of its first unit.
Starts = tuple[tuple[int, int], ...]

_NAME = re.compile(r".+:.+#\d+", re.S)
_COUNTS: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def is_unit(op: Op) -> bool:
    if is_product(op) or op.kind in primitives.OPEN | {"solver", "kernel"}:
        return is_product(op)
    return any(contents.of_body(body).products for body in contents.code_of(op))


def bodies(op: Op) -> list[Body]:
    """Those whose units are numbered. Two branches with the same code count as one."""
    distinct = {body.jaxpr: body for body in op.bodies} if op.kind in primitives.OPEN else {}
    return list(distinct.values())


def count(body: Body) -> int:
    if body.jaxpr not in _COUNTS:
        _COUNTS[body.jaxpr] = sum(is_unit(op) + sum(map(count, bodies(op))) for op in body.ops)
    return _COUNTS[body.jaxpr]


def each(body: Body) -> Iterator[Op]:
    for op in body.ops:
        if is_unit(op):
            yield op
        for inner in filter(count, bodies(op)):
            yield from each(inner)


def names(body: Body) -> list[str]:
    """For each unit, such as `model.py:attention#3`. It has no line number, which edits change."""
    seen: collections.Counter[str] = collections.Counter()
    found = []
    for op in each(body):
        function = f"{os.path.basename(op.source.file)}:{op.source.function}"
        function = function.replace("<locals>.", "")
        found.append(f"{function}#{seen[function]}")
        seen[function] += 1
    return found


def named(body: Body, patterns: Sequence[object]) -> dict[object, int]:
    """The numbers of the units that some of the patterns name."""
    wanted = {p for p in patterns if isinstance(p, str) and _NAME.fullmatch(p)}
    return {name: i for i, name in enumerate(names(body) if wanted else ()) if name in wanted}


def numbered(body: Body, starts: Starts) -> Iterator[tuple[Op, range, Starts]]:
    """Each operation, the units that it is or holds, and the `Starts` of its bodies."""
    number = dict(starts)[id(body.jaxpr)] if starts else 0
    for op in body.ops:
        first, own = number, []
        for inner in bodies(op):
            own.append((id(inner.jaxpr), number))
            number += count(inner)
        number += is_unit(op)
        yield op, range(first, number), tuple(own)


def in_scope(
    program: Body, chosen: frozenset[int], scope: str, args: Sequence[Array | Box]
) -> Body:
    """The program with some units in a named scope."""
    run = functools.partial(Choose(chosen, scope).evaluate, program)
    return stage(run, *args) if chosen else program


class Choose(Transform):
    """Puts some units in a named scope."""

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    chosen: frozenset[int]
    scope: str
    starts: Starts = ()

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        rules: dict[Op, Callable[..., Array | Sequence[Array]]] = {}
        for op, numbers, starts in numbered(body, self.starts):
            if not any(n in numbers for n in self.chosen):
                rules |= {op: unchanged} if op.bodies or op.has_lazy_rules else {}
            elif is_unit(op):
                rules[op] = functools.partial(_in_scope, self.scope)
            else:
                rules[op] = functools.partial(_call, Choose(self.chosen, self.scope, starts))
        return body.run(*args, rules=rules)


def _in_scope(scope: str, op: Op, *args: Array) -> Array | Sequence[Array]:
    with jax.named_scope(scope):
        return unchanged(op, *args)


def _call(transform: Transform, op: Op, *args: Array) -> Array | Sequence[Array]:
    return op.using(transform)(*args)
