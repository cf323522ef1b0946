"""Seeing any model as arrays, of which some are trained."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax

from jaxform._common import trees


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a model. A *view* is the model's arrays, as a pytree.

    Attributes:
        trained: For each array, whether the optimiser updates it.
    """

    view: Any
    trained: tuple[bool, ...]
    # Stands for what is not an array, and compares as it does.
    static: Any

    def build(self, arrays: Sequence[Any]) -> Any:
        """The model as the user gave it, with these arrays."""
        structure, leaves = self.static
        given = iter(arrays)
        return structure.unflatten([next(given) if x is None else x for x in leaves])

    def for_shard(self, arrays: Sequence[Any], index: Any) -> list[Any]:
        """The arrays that one device should call the model with."""
        return list(arrays)

    def after_call(self, model: Any, arrays: Sequence[Any]) -> list[Any]:
        """`arrays`, with the changes that a call has made to the model in place."""
        return list(arrays)

    def trainable(self, arrays: Sequence[Any]) -> Any:
        """The view that the optimiser gets, with None for the other arrays."""
        return self.view.unflatten(
            [x if t else None for x, t in zip(arrays, self.trained, strict=True)]
        )

    def split(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        rest = [x for x, trained in zip(arrays, self.trained, strict=True) if not trained]
        return self.trainable(arrays), rest

    def join(self, trainable: Any, rest: Sequence[Any]) -> list[Any]:
        parts = iter(rest), iter(jax.tree.leaves(trainable))
        return [next(parts[trained]) for trained in self.trained]


@dataclasses.dataclass(frozen=True)
class _Nnx(Layout):
    """Only an `nnx.Param` is trained. A call may change the other variables in place."""

    paths: tuple[Any, ...]
    is_key: tuple[bool, ...]

    def build(self, arrays: Sequence[Any]) -> Any:
        return sys.modules["flax.nnx"].merge(self.static, self.view.unflatten(arrays), copy=True)

    def for_shard(self, arrays: Sequence[Any], index: Any) -> list[Any]:
        def vary(keys: Any) -> Any:
            return jax.vmap(vary)(keys) if keys.ndim else jax.random.fold_in(keys, index)

        return [vary(x) if key else x for x, key in zip(arrays, self.is_key, strict=True)]

    def after_call(self, model: Any, arrays: Sequence[Any]) -> list[Any]:
        nnx = sys.modules["flax.nnx"]
        variables = dict(nnx.to_flat_state(nnx.state(model)))
        new = jax.tree.leaves([variables[path] for path in self.paths])
        return [old if key else x for old, x, key in zip(arrays, new, self.is_key, strict=True)]


def of(model: Any) -> tuple[Layout, list[Any]]:
    """A model's layout and its arrays."""
    nnx = sys.modules.get("flax.nnx")
    is_module = lambda x: nnx is not None and isinstance(x, nnx.Pytree)
    if nnx is not None and any(map(is_module, jax.tree.leaves(model, is_leaf=is_module))):
        graph, state = nnx.split(model)
        flat = list(nnx.to_flat_state(state))
        owners = [(variable, x) for _, variable in flat for x in jax.tree.leaves(variable)]
        trained = tuple(isinstance(v, nnx.Param) and trees.is_inexact(x) for v, x in owners)
        is_key = tuple(isinstance(v, nnx.RngKey) for v, _ in owners)
        arrays, view = jax.tree.flatten(state)
        return _Nnx(view, trained, graph, tuple(path for path, _ in flat), is_key), arrays
    leaves, structure = jax.tree.flatten(model)
    arrays, view = jax.tree.flatten(jax.tree.map(lambda x: x if trees.is_array(x) else None, model))
    static = structure, tuple(None if trees.is_array(x) else x for x in leaves)
    return Layout(view, tuple(map(trees.is_inexact, arrays)), static), arrays
