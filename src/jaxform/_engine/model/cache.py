"""Remembering transformed bodies, within one call and across calls.

Across calls, an entry lives only as long as the jaxpr that it was made from. Without it, a
transformed function called outside `jax.jit` would compile its bodies again on every call.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxform._compat import values

from . import snapshots
from .protocols import Rules

_ENTRIES_PER_JAXPR = 64
OWN_STORE = "_jaxform_store"


class Store:
    """Entries by jaxpr, weakly, and then by key. Each jaxpr keeps its newest entries."""

    def __init__(self, limit: int | None = _ENTRIES_PER_JAXPR) -> None:
        self._entries: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]
        self._entries = weakref.WeakKeyDictionary()
        self._limit = limit
        self._lock = threading.Lock()

    def get(self, jaxpr: Jaxpr, key: Hashable) -> Any:
        return self._entries.get(jaxpr, {}).get(key)

    def put(self, jaxpr: Jaxpr, key: Hashable, value: object) -> None:
        with self._lock:
            entries = self._entries.setdefault(jaxpr, {})
            entries[key] = value
            if self._limit is not None and len(entries) > self._limit:
                del entries[next(iter(entries))]


_SHARED = Store()


def _is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _leaf_key(leaf: object) -> Any:
    if isinstance(leaf, values.Tracer):
        return values.type_of(leaf)
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # 0.0 == -0.0
    return (type(leaf), leaf) if _is_hashable(leaf) else snapshots.Identity(leaf)


class Blueprint:
    """A transform without the tracers in its fields.

    Those tracers are passed into bodies as operands, like state. A body that closed over them
    could be neither cached nor differentiated through a custom rule.
    """

    def __init__(self, transform: Rules) -> None:
        fields = {
            field.name: getattr(transform, field.name)
            for field in dataclasses.fields(transform)  # type: ignore[arg-type]
            if field.compare
        }
        leaves, self._tree = jax.tree.flatten(fields)
        self._holes = [i for i, x in enumerate(leaves) if isinstance(x, values.Tracer)]
        self.key: Any = (type(transform), self._tree, *map(_leaf_key, leaves))
        # Other attributes, such as fields that are not compared, may still change what it does.
        self._is_described = vars(transform).keys() <= {*fields, OWN_STORE}
        if not (self._is_described and _is_hashable(self._tree)):
            self.key = snapshots.Identity(transform), self.key if _is_hashable(self._tree) else None
        self._leaves = [None if isinstance(x, values.Tracer) else x for x in leaves]
        self._blank = transform
        self._blank = self.fill([None] * len(self._holes))
        self.store: Store | None = None
        snapshot = None if self._holes or not self._is_described else snapshots.of(self._leaves)
        if snapshot is not None:
            self.key = self.key, snapshot
            is_light = all(map(_is_hashable, fields.values()))  # Arrays should not outlive it.
            self.store = _SHARED if is_light else vars(transform).setdefault(OWN_STORE, Store())

    def tracers(self, transform: Rules) -> list[Any]:
        if not self._holes:
            return []
        names = self._tree.node_data()[1]
        leaves = jax.tree.leaves({name: getattr(transform, name) for name in names})
        return [leaves[i] for i in self._holes]

    def fill(self, tracers: Sequence[Any]) -> Rules:
        """The transform, with these values where it had tracers."""
        if not self._holes:
            return self._blank
        leaves = list(self._leaves)
        for i, tracer in zip(self._holes, tracers, strict=True):
            leaves[i] = tracer
        transform = copy.copy(self._blank)
        vars(transform).update(self._tree.unflatten(leaves))
        return transform
