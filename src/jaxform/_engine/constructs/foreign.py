"""Primitives that hold jaxprs, but have no construct of their own.

They are other libraries' primitives, and those of JAX that need nothing special, such as
`reduce_window` and `run_state`.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxform._compat import constructs, jaxprs

from ..model.construct import Builtin, Construct
from ..model.errors import UnsupportedError
from ..model.program import Body, Op
from ..run import lookup, reach


def _map_jaxprs(edit: Callable[[Any], Any], value: Any) -> Any:
    """Replace the jaxprs in a parameter, as far as it is made of containers and dataclasses."""
    if isinstance(value, jaxprs.JAXPR_TYPES):
        return edit(value)
    if not lookup.holds_code(value):
        return value
    inside = functools.partial(_map_jaxprs, edit)
    if type(value) is dict:
        return {key: inside(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(inside, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(inside, value))
    if isinstance(value, jax.tree_util.PyTreeDef):
        parts = inside(value.node_data()), inside(value.children())
        return value.from_node_data_and_children(jax.tree_util.default_registry, *parts)
    if dataclasses.is_dataclass(value):
        new = copy.copy(value)
        for field in dataclasses.fields(value):
            if lookup.holds_code(item := getattr(value, field.name, None)):
                object.__setattr__(new, field.name, inside(item))
        return new
    return value


def _code(params: Mapping[str, object]) -> Iterator[Any]:
    for value in params.values():
        yield from lookup.find_code(value)


class Foreign(Builtin):
    """Each jaxpr is replaced by one of the same type, whatever the primitive does with it."""

    def __init__(self, *, lazy: bool = False) -> None:
        self.lazy = lazy

    def select(self, params: Mapping[str, object]) -> Construct:
        # Nothing says what one of JAX's lazily traced functions takes, so it cannot be looked at.
        has_thunks = any(isinstance(code, constructs.Thunk) for code in _code(params))
        return Unrecognised(lazy=True) if has_thunks else self

    def bodies(self, op: Op) -> Sequence[Body]:
        bodies = dict.fromkeys(c for c in _code(op.params) if isinstance(c, jaxprs.JAXPR_TYPES))
        return [Body(op, jaxpr) for jaxpr in bodies]

    def apply(self, op: Op, *args: Any) -> Sequence[Any]:
        reached = {body.jaxpr: body for body in op.bodies if reach.reaches(body)}
        for name, value in op.params.items():
            if any(code in reached for code in lookup.find_code(_map_jaxprs(id, value))):
                raise UnsupportedError(
                    f"A rule applies to code that {op.primitive.name} keeps inside an object, in "
                    f"its parameter {name!r}, where it cannot be replaced. Teach the engine this "
                    "primitive with jaxform.register_construct, or write a rule for it."
                )
        new = {jaxpr: body.rewrite() for jaxpr, body in reached.items()}
        params = _map_jaxprs(lambda jaxpr: new.get(jaxpr, jaxpr), dict(op.params))
        return op.bind(*op.unbox(*args), **params)


class Unrecognised(Foreign):
    """A construct whose parameters are not those of any JAX release that jaxform knows."""

    def select(self, params: Mapping[str, object]) -> Construct:
        has_functions = any(map(callable, params.values()))
        return Unrecognised(lazy=True) if has_functions else super().select(params)

    def apply(self, op: Op, *args: Any) -> Sequence[Any]:
        if not reach.enters(op):
            return op.bind(*op.unbox(*args))
        raise UnsupportedError(
            f"A rule may apply inside {op.primitive.name}, but jaxform does not recognise it with "
            f"the parameters {sorted(op.params)}, on JAX {jax.__version__}. Use a JAX release that "
            "jaxform is tested on, or teach it the primitive with jaxform.register_construct."
        )
