"""All that a value can tell a rule, as a key. A cache may outlive a call only if there is one."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jax.extend.core import Primitive

_PLAIN = bool, int, float, complex, str, bytes, range, type(None), np.generic, np.dtype, enum.Enum
_LIBRARIES = "builtins", "jax", "jaxlib", "math", "ml_dtypes", "numpy", "operator", "_operator"
_DEPTH = 24


class Identity:
    """Compares an object by identity, and keeps it alive so that its identity stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


class _Changeable(Exception):
    pass


def of(value: object) -> Hashable | None:
    """None if it holds something that can change unseen, such as a list or a plain object."""
    try:
        return tuple(_read(value, _DEPTH, set()))
    except _Changeable:
        return None


def _read(x: object, depth: int, seen: set[int]) -> Iterator[Hashable]:
    """What a function reads from outside itself. All else is in the value's own hash."""
    if isinstance(x, (*_PLAIN, type, Primitive)) or id(x) in seen:
        return
    if not depth:
        raise _Changeable
    if isinstance(x, types.FunctionType) and not _is_of_a_library(x):
        seen.add(id(x))
        for outer in _outer_values(x):
            yield f"{type(outer)} {outer!r}" if isinstance(outer, _PLAIN) else Identity(outer)
            yield from _read(outer, depth - 1, seen)
        return
    for part in _parts(x, is_given=depth == _DEPTH):
        yield from _read(part, depth - 1, seen)


def _parts(x: object, *, is_given: bool) -> list[object]:
    if isinstance(x, tuple | frozenset) or (is_given and isinstance(x, list)):
        return list(x)
    if dataclasses.is_dataclass(x) and x.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, jax.core.Tracer | jax.Ref) or (type(x).__module__ == "builtins" and _holds(x)):
        raise _Changeable
    if isinstance(x, jax.Array) or (_is_of_a_library(x) and not isinstance(x, np.ndarray)):
        return []
    raise _Changeable


def _holds(x: object) -> bool:
    """Whether a built-in object is a container, or the method of one."""
    owner = getattr(x, "__self__", None)
    if isinstance(x, types.BuiltinFunctionType):
        return not isinstance(owner, types.ModuleType | None)
    return not isinstance(x, types.FunctionType | types.ModuleType)


def _is_of_a_library(x: object) -> bool:
    name = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return (name or type(x).__module__).partition(".")[0] in (*_LIBRARIES, "jaxform")


def _outer_values(fn: types.FunctionType) -> Iterator[object]:
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has yet to be assigned.
            yield cell.cell_contents
    yield from (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    codes = [fn.__code__]
    for code in codes:
        codes += [c for c in code.co_consts if isinstance(c, types.CodeType)]
        yield from (fn.__globals__[name] for name in code.co_names if name in fn.__globals__)
