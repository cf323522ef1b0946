"""Setting aside the leaves of a pytree that are not traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxform._compat import values
from jaxform._compat.values import PyTree


class Split:
    """A pytree, less the leaves that are traced."""

    def __init__(self, tree: PyTree, leaves: Sequence[Any], traced: Sequence[bool]) -> None:
        self._tree = tree
        self.positions = [i for i, is_traced in enumerate(traced) if is_traced]
        self.static = [None if t else leaf for leaf, t in zip(leaves, traced, strict=True)]

    def combine(self, traced: Sequence[Any]) -> PyTree:
        leaves = list(self.static)
        for position, value in zip(self.positions, traced, strict=True):
            leaves[position] = value
        return self._tree.unflatten(leaves)


def split(
    tree: PyTree,
    is_traced: Callable[[Any], bool] = values.is_array,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[list[Any], Split]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_leaf)
    rest = Split(structure, leaves, [*map(is_traced, leaves)])
    return [leaves[i] for i in rest.positions], rest
