"""Running a user's function without changing or consuming its arguments."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxform._common import trees
from jaxform._common.trees import PyTree

# For each function, the hashes of the kinds of call that have left their arguments intact.
_NOT_DONATING: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _flatten(tree: PyTree) -> tuple[list[Any], Any, Callable[[Sequence[Any]], Any]]:
    """The leaves, the structure, and a way to build a copy. Shared NNX variables stay shared."""
    nodes, with_nodes = trees.partition(tree, trees.is_nnx, is_leaf=trees.is_nnx)
    if not nodes:
        leaves, structure = jax.tree.flatten(tree)
        return leaves, structure, structure.unflatten
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(dict(enumerate(nodes)), graph=True)
    leaves, structure = jax.tree.flatten((with_nodes(range(len(nodes))), state))

    def build(new: Sequence[Any]) -> Any:
        rest, state = structure.unflatten(new)
        merged = nnx.merge(graph, state, copy=True)
        places = jax.tree.leaves(tree, trees.is_nnx)
        pairs = zip(places, jax.tree.leaves(rest), strict=True)
        filled = [merged[x] if trees.is_nnx(old) else x for old, x in pairs]
        return jax.tree.structure(rest).unflatten(filled)

    return leaves, (structure, graph), build


def _own(leaf: object) -> Any:
    return jax.new_ref(leaf[...]) if isinstance(leaf, jax.Ref) else leaf


def independent(tree: PyTree, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A copy of a pytree that changing its containers, modules or Refs leaves as it is."""
    leaves, _, build = _flatten(tree)
    return build([convert(_own(leaf)) for leaf in leaves])


def exposed(fn: Any) -> Any:
    """A method of an NNX module as a pytree, so that the module is copied too."""
    is_bound = inspect.ismethod(fn) and trees.is_nnx(fn.__self__)
    return jax.tree_util.Partial(fn.__func__, fn.__self__) if is_bound else fn


def call(fn: Callable[..., PyTree], args: Sequence[Array]) -> Any:
    """Call `fn` on copies. Arrays are copied until such a call has been seen to donate none."""
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        fn, args, keywords = exposed(fn.func), (*fn.args, *args), fn.keywords | keywords
    leaves, structure, build = _flatten((fn, args, keywords))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise TypeError("This tool needs real values. Call it outside jit, grad and vmap.")
    try:
        cached = _NOT_DONATING.setdefault(fn if leaves and leaves[0] is fn else type(fn), set())
        kind = hash((structure, *map(_kind, leaves)))
    except TypeError:  # Something has no hash, or cannot be referred to weakly.
        cached, kind = set(), 0
    copied = [] if kind in cached else [i for i, x in enumerate(leaves) if isinstance(x, jax.Array)]
    leaves = [*map(_own, leaves)]
    for i in copied:
        leaves[i] = jnp.copy(leaves[i])
    fn, args, keywords = build(leaves)
    results = fn(*args, **keywords)
    if not any(leaves[i].is_deleted() for i in copied):
        cached.add(kind)
    return results


def _kind(leaf: Any) -> Any:
    if trees.is_array(leaf) or isinstance(leaf, jax.Ref):
        return leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)
    return float if isinstance(leaf, float) else leaf
