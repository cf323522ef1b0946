"""Finding the construct that opens an equation, and the code that hides in parameters."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from jaxform._compat import constructs, jaxprs

from ..model.construct import BUILTIN, REGISTERED, Builtin, Construct

# Keys of `BUILTIN` for the primitives that have no entry of their own.
FOREIGN, UNRECOGNISED = "<foreign>", "<unrecognised>"

# These hold a function for the host, or a compiled program: there is nothing to enter.
_OPAQUE = frozenset(
    "buffer_callback call_exported call_tf debug_callback debug_print ffi_call inspect_sharding "
    "io_callback pure_callback".split()
)
_INERT = (
    *(bool, int, float, complex, str, bytes, type(None), type, enum.Enum, types.ModuleType),
    *(np.dtype, np.ndarray, np.generic, jax.Array, jax.core.AbstractValue, types.FunctionType),
    *(jax.sharding.Sharding, jax.sharding.PartitionSpec),
    *(jax.sharding.Mesh, jax.sharding.AbstractMesh),
)
_CODE = (*jaxprs.JAXPR_TYPES, constructs.Thunk)
_SEARCH_DEPTH = 8


def _children(value: object) -> Any:
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.node_data(), value.children()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()


_is_inert: Callable[[type], bool] = functools.lru_cache(1024)(lambda kind: issubclass(kind, _INERT))


def find_code(value: object, depth: int = _SEARCH_DEPTH) -> Iterator[Any]:
    """The jaxprs, and JAX's lazily traced functions, anywhere within a parameter."""
    if isinstance(value, _CODE):
        yield value
    elif depth and not _is_inert(type(value)):
        # Containers cost no depth: only objects can lead on without end.
        deeper = depth - (not isinstance(value, tuple | jax.tree_util.PyTreeDef))
        for child in _children(value):
            if not _is_inert(type(child)):
                yield from find_code(child, deeper)


def holds_code(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return any(map(holds_code, value))
    return not _is_inert(kind) and any(True for _ in find_code(value))


def _recognises(builtin: Builtin, params: Mapping[str, object]) -> bool:
    expected = (*builtin.params, *builtin.optional)
    return all(name in params for name in builtin.params) and not any(
        isinstance(value, types.FunctionType) or holds_code(value)
        for name, value in params.items()
        if name not in expected
    )


def construct_for(eqn: JaxprEqn) -> Construct | None:
    """The construct that opens an equation, or None if it is first-order."""
    return construct_of(eqn.primitive, eqn.params)


def construct_of(primitive: Primitive, params: Mapping[str, object]) -> Construct | None:
    if primitive in REGISTERED:
        return REGISTERED[primitive]
    builtin = BUILTIN.get(primitive.name)
    if builtin is not None:
        if "subfuns" in params or _recognises(builtin, params):
            return builtin.select(params)
        if any(callable(value) or holds_code(value) for value in params.values()):
            return BUILTIN[UNRECOGNISED].select(params)
    elif params and primitive.name not in _OPAQUE and any(map(holds_code, params.values())):
        return BUILTIN[FOREIGN].select(params)
    return None
