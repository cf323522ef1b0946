"""Flax NNX objects as arguments: they are mutable, and may share variables.

Flax is never imported here. If the user has not imported it, no argument can be its object.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from jaxform._compat.values import PyTree


def _is_node(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def as_pytree(fn: Callable[..., PyTree]) -> Callable[..., Any]:
    """Expose the module behind a bound method, so that updates to it are followed."""
    if inspect.ismethod(fn) and _is_node(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in a pytree for the NNX object with this number."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Static:
    """Carries an object as one leaf."""

    value: Any


@dataclasses.dataclass(frozen=True)
class _Argument:
    """Stands among the results for the caller's own object, which need not be written to."""

    path: tuple[Hashable, ...]


def _extract(tree: PyTree) -> tuple[Any, dict[int, Any], list[Any]]:
    """Replace NNX objects by slots. Also returns the objects, and the path of each."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_node)
    modules = [(path, x) for path, x in leaves if _is_node(x)]
    slots = map(_Slot, range(len(modules)))
    skeleton = structure.unflatten([next(slots) if _is_node(x) else x for _, x in leaves])
    return skeleton, dict(enumerate(x for _, x in modules)), [path for path, _ in modules]


def _has_slots(skeleton: PyTree) -> bool:
    return any(isinstance(x, _Slot) for x in jax.tree.leaves(skeleton))


def _insert(skeleton: PyTree, nodes: dict[int, Any]) -> Any:
    def filled(x: object) -> object:
        return nodes[x.index] if isinstance(x, _Slot) else x.value if isinstance(x, _Static) else x

    return jax.tree.map(filled, skeleton)


class NoGraphs:
    """Arguments that hold no NNX object, and so need no care."""

    def __init__(self, arguments: list[Any]) -> None:
        self.pure: PyTree = arguments

    def name(self, path: Sequence[Any], names: Sequence[str]) -> str:
        """Spell the path of a leaf of `pure`, given the names of the arguments."""
        return names[path[0].idx] + keystr(tuple(path[1:]))

    def run(self, fn: Callable[[Any], Any], pure: PyTree) -> Any:
        return fn(pure)

    def finish(self, returned: PyTree) -> PyTree:
        return returned

    def results_only(self, returned: PyTree) -> PyTree:
        return returned


class Graphs(NoGraphs):
    """Arguments whose NNX objects are copied into the trace, and updated afterwards.

    Flax matches the copies with the caller's objects in an update context. That writes to every
    variable, which it forbids for a module from an outer trace, so it is the last resort: if
    only values changed, only those are written.
    """

    def __init__(self, arguments: list[Any], stack: contextlib.ExitStack, *, is_call: bool) -> None:
        self._is_call = is_call
        self._nnx = nnx = sys.modules["flax.nnx"]
        skeleton, self._nodes, self._paths = _extract(arguments)
        stack.enter_context(nnx.update_context(self))
        with nnx.split_context(self) as context:
            self._graphdef, state = context.split(self._nodes)
        self.pure = skeleton, state

    def name(self, path: Sequence[Any], names: Sequence[str]) -> str:
        if path[0].idx == 0:
            return super().name(path[1:], names)
        keys = [key.key for key in path[2:] if isinstance(key, jax.tree_util.DictKey)]
        inner = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return super().name(self._paths[path[1].key], names) + inner

    def run(self, fn: Callable[[Any], Any], pure: PyTree) -> Any:
        nnx = self._nnx
        skeleton, state = pure
        with nnx.merge_context(self, True) as context:
            nodes = context.merge(self._graphdef, state)
        graphdef, before = self._snapshot(nodes)
        skeleton, returned, _ = _extract(fn(_insert(skeleton, nodes)))
        new_graphdef, after = self._snapshot(nodes)
        if returned and self._is_call and new_graphdef == graphdef:
            paths = {id(x): path for path, x in nnx.iter_graph(nodes, graph=True) if _is_node(x)}
            placeholders = {
                i: _Argument(paths[id(x)]) for i, x in returned.items() if id(x) in paths
            }
            skeleton = _insert(skeleton, {i: placeholders.get(i, _Slot(i)) for i in returned})
            returned = {i: x for i, x in returned.items() if i not in placeholders}
        if new_graphdef != graphdef or (returned and self._ids(returned) & self._ids(nodes)):
            with nnx.split_context(self) as context:
                graphdef, state = context.split({0: nodes, 1: returned})
            return skeleton, None, _Static(graphdef), state
        changed = [
            (path, value)
            for path, (value, leaves) in after.items()
            if [*map(id, leaves)] != [*map(id, before[path][1])]
        ]
        graphdef, state = nnx.split(returned, graph=True)
        return skeleton, nnx.from_flat_state(changed), _Static(graphdef), state

    def finish(self, returned: PyTree) -> PyTree:
        nnx = self._nnx
        skeleton, changed, graphdef, state = returned
        if any(isinstance(x, _Argument) for x in jax.tree.leaves(skeleton)):
            by_path = dict(nnx.iter_graph(self._nodes, graph=True))
            skeleton = jax.tree.map(
                lambda x: _Static(by_path[x.path]) if isinstance(x, _Argument) else x, skeleton
            )
        if changed is None:
            with nnx.merge_context(self, False) as context:
                return _insert(skeleton, context.merge(graphdef.value, state)[1])
        if changed:
            nnx.update(self._nodes, changed)
        return _insert(skeleton, nnx.merge(graphdef.value, state, copy=True))

    def results_only(self, returned: PyTree) -> PyTree:
        skeleton, changed, graphdef, state = returned
        nodes = self._nnx.merge(graphdef.value, state, copy=True) if _has_slots(skeleton) else {}
        return _insert(skeleton, nodes[1] if nodes and changed is None else nodes)

    def _ids(self, nodes: dict[int, Any]) -> set[int]:
        return {id(x) for _, x in self._nnx.iter_graph(nodes, graph=True) if _is_node(x)}

    def _snapshot(self, nodes: dict[int, Any]) -> tuple[Any, dict[Any, tuple[Any, list[Any]]]]:
        graphdef, state = self._nnx.split(nodes, graph=True)
        flat = self._nnx.to_flat_state(state)
        return graphdef, {path: (value, jax.tree.leaves(value)) for path, value in flat}


def graphs_in(arguments: list[Any], stack: contextlib.ExitStack, *, is_call: bool) -> NoGraphs:
    if "flax.nnx" in sys.modules and any(
        map(_is_node, jax.tree.leaves(arguments, is_leaf=_is_node))
    ):
        return Graphs(arguments, stack, is_call=is_call)
    return NoGraphs(arguments)
