"""Naming each matmul of a program, so that `keep` can hold any single one.

A *unit* is a matmul, or a call with a derivative rule or the like that holds some. A function that
is called twice has two sets of units, and the body of a loop has one.
"""

from __future__ import annotations

import collections
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar

import jax
from jax import Array

from jaxform import Body, Box, Op, Transform, stage
from jaxform._common import primitives
from jaxform._common.functions import unchanged
from jaxform._common.products import is_product

from . import contents

_NAME = re.compile(r".+:.+#\d+", re.S)


def is_unit(op: Op) -> bool:
    if is_product(op) or op.kind in primitives.OPEN | {"solver", "kernel"}:
        return is_product(op)
    return any(contents.of_body(body).products for body in contents.code_of(op))


def bodies(op: Op) -> list[Body]:
    """Those that have units of their own."""
    inner = op.bodies if op.kind in primitives.OPEN else ()
    return [body for body in inner if contents.of_body(body).products]


def by_name(program: Body) -> dict[str, list[Op]]:
    """A name is such as `model.py:attention#3`. It has no line number, which edits change.

    Two branches with the same code share their names.
    """
    named = collections.defaultdict(list)
    for name, op in _named(program, collections.Counter()):
        named[name].append(op)
    return dict(named)


def _named(body: Body, counts: collections.Counter[str]) -> Iterator[tuple[str, Op]]:
    for op in body.ops:
        if is_unit(op):
            function = f"{os.path.basename(op.source.file)}:{op.source.function}"
            function = function.replace("<locals>.", "")
            yield f"{function}#{counts[function]}", op
            counts[function] += 1
        starts: dict[object, collections.Counter[str]] = {}
        for inner in bodies(op):
            is_new = inner.jaxpr not in starts
            start = starts.setdefault(inner.jaxpr, counts.copy())
            yield from _named(inner, counts if is_new else start.copy())


def named(program: Body, patterns: Sequence[object]) -> dict[str, list[Op]]:
    """The units that some of the patterns name."""
    wanted = {p for p in patterns if isinstance(p, str) and _NAME.fullmatch(p)}
    return {name: ops for name, ops in by_name(program).items() if name in wanted} if wanted else {}


def in_scope(program: Body, keys: Collection[str], scope: str, args: Sequence[Array | Box]) -> Body:
    """The program with the operations that have these keys in a named scope."""
    run = functools.partial(_InScope(frozenset(keys), scope).evaluate, program)
    return stage(run, *args) if keys else program


class _InScope(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    keys: frozenset[str]
    scope: str

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        rules: dict[Op, Callable[..., Array | Sequence[Array]]] = {}
        for op in body.ops:
            if op.key in self.keys:
                rules[op] = self._scoped
            elif op.bodies or op.has_lazy_rules:
                prefixes = f"{op.key}/", f"{op.key}."
                is_entered = any(key.startswith(prefixes) for key in self.keys)
                rules[op] = self._enter if is_entered else unchanged
        return body.run(*args, rules=rules)

    def _scoped(self, op: Op, *args: Array) -> Array | Sequence[Array]:
        with jax.named_scope(self.scope):
            return unchanged(op, *args)

    def _enter(self, op: Op, *args: Array) -> Array | Sequence[Array]:
        return op.using(self)(*args)
