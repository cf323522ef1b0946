"""An id for each matmul of a program, with which `keep` can name any single one.

A call with a custom derivative has one id for all the matmuls inside it. A function that is called
twice has two sets of ids, and the body of a loop has one.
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
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import unchanged

from . import summary

_NAME = re.compile(r".+:.+#\d+", re.S)


def has_id(op: Op) -> bool:
    """Whether `op` is a matmul, or holds matmuls that cannot be named separately."""
    if is_matmul(op):
        return True
    if op.kind in primitives.OPEN or op.kind in ("solver", "kernel"):
        return False
    return any(summary.of_body(body).matmuls for body in summary.code_of(op))


def bodies(op: Op) -> list[Body]:
    """The bodies of `op` in which matmuls have ids of their own."""
    inner = op.bodies if op.kind in primitives.OPEN else ()
    return [body for body in inner if summary.of_body(body).matmuls]


def by_name(program: Body) -> dict[str, list[Op]]:
    """The operations with each id, such as `model.py:attention#3`.

    An id has no line number, which edits would change. Two branches with the same code share their
    ids.
    """
    named = collections.defaultdict(list)
    for name, op in _named(program, collections.Counter()):
        named[name].append(op)
    return dict(named)


def _named(body: Body, counts: collections.Counter[str]) -> Iterator[tuple[str, Op]]:
    """Each operation with its id. `counts` says how many ids each function has had so far."""
    for op in body.ops:
        if has_id(op):
            function = f"{os.path.basename(op.source.file)}:{op.source.function}"
            function = function.replace("<locals>.", "")
            yield f"{function}#{counts[function]}", op
            counts[function] += 1
        # A branch that repeats an earlier one's code counts from where that one started.
        starts: dict[object, collections.Counter[str]] = {}
        for inner in bodies(op):
            if inner.jaxpr in starts:
                yield from _named(inner, starts[inner.jaxpr].copy())
            else:
                starts[inner.jaxpr] = counts.copy()
                yield from _named(inner, counts)


def named(program: Body, patterns: Sequence[object]) -> dict[str, list[Op]]:
    """The operations with each id that is among the patterns."""
    wanted = {p for p in patterns if isinstance(p, str) and _NAME.fullmatch(p)}
    if not wanted:
        return {}
    return {name: ops for name, ops in by_name(program).items() if name in wanted}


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
