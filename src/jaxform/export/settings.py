"""The static values in a pytree's nodes and leaves, as text that is the same in any process."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import zlib
from collections.abc import Container, Mapping
from types import MemberDescriptorType

import jax
import numpy as np

from jaxform._common import trees
from jaxform._common.trees import PyTree

PLAIN = (bool, int, float, str, type(None))
_DEPTH = 8
# Their private attributes hold caches and counters.
_FRAMEWORKS = "equinox", "flax", "haiku", "jax", "jaxlib", "keras"


def name(leaf: object) -> str:
    """What tells a function or a member of an enum from others."""
    is_enum = isinstance(leaf, enum.Enum)
    return str(leaf) if is_enum else getattr(leaf, "__name__", type(leaf).__name__)


def of_node(tree: PyTree, children: Container[object]) -> dict[str, str]:
    """By the path from the node. Flax's and Equinox's own private state is left out."""
    if dataclasses.is_dataclass(tree) or trees.is_nnx(tree):
        attributes = (
            _attributes(tree)
            if dataclasses.is_dataclass(tree) or hasattr(tree, "_pytree__state")
            else {}
        )
        settings = {
            k: x
            for k, x in attributes.items()
            if k not in children and not k.startswith("_pytree__")
        }
        return {key: _text(x, _DEPTH) for key, x in settings.items()}
    if isinstance(tree, tuple | list | Mapping):
        return {}
    node = jax.tree.structure(tree, is_leaf=lambda x: x is not tree).node_data()
    return {"<auxiliary data>": _text(node[1], _DEPTH)} if node else {}


def of_leaf(leaf: object) -> dict[str, str]:
    return {"<value>": _text(leaf, _DEPTH)}


def _attributes(x: object) -> dict[str, object]:
    if dataclasses.is_dataclass(x):
        return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
    slots = (
        n for c in type(x).__mro__ for n, d in vars(c).items() if type(d) is MemberDescriptorType
    )
    return {name: getattr(x, name, None) for name in slots} | getattr(x, "__dict__", {})


def _closed_over(fn: object) -> dict[str, object]:
    """The numbers and strings that tell a function from others with the same code."""
    held = inspect.getclosurevars(fn).nonlocals if inspect.isfunction(fn) else {}
    return {key: x for key, x in held.items() if type(x) in PLAIN}


def _is_frameworks(x: object) -> bool:
    return any(c.__module__.partition(".")[0] in _FRAMEWORKS for c in type(x).__mro__)


def _text(x: object, depth: int) -> str:
    if all(type(leaf) in PLAIN for leaf in jax.tree.leaves(x)) and " at 0x" not in repr(x):
        return repr(x)
    if isinstance(x, complex | bytes | range | slice | np.generic | np.dtype):
        return repr(x)
    if isinstance(x, np.ndarray):
        return f"{x.dtype}{list(x.shape)} with checksum {zlib.crc32(x.tobytes())}"
    inner = functools.partial(_text, depth=depth - 1)
    if not depth or isinstance(x, enum.Enum) or hasattr(x, "__name__"):
        return name(x) + str(_closed_over(x) or "")
    if isinstance(x, functools.partial):
        return inner((x.func, x.args, x.keywords))
    if isinstance(x, tuple | list | set | frozenset):
        parts = [*map(inner, x)]
        return f"[{', '.join(sorted(parts) if isinstance(x, set | frozenset) else parts)}]"
    items = x if isinstance(x, Mapping) else _attributes(x)
    hidden = "_" if _is_frameworks(x) else "__"
    parts = [f"{key}={inner(v)}" for key, v in items.items() if not str(key).startswith(hidden)]
    return f"{name(x)}({', '.join(sorted(parts))})"
