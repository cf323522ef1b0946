"""Reading `in_axes` and `out_axes`, which are prefixes of a pytree, as they are for `jax.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxform import Program, UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.trees import PyTree

from .locations import Location


class Mapped(NamedTuple):
    """An array that has the axis, as its dimension `dim`. `path` names it in messages."""

    array: Array | jax.ShapeDtypeStruct
    dim: int
    path: str

    @property
    def location(self) -> Location:
        return Location.along(self.array.shape, self.dim)

    def resized(self, length: int) -> Mapped:
        """With the type of the array that it is a piece of."""
        (type_,) = trees.structs([jax.typeof(self.array)])
        return self._replace(array=type_.update(shape=self.location.resize(type_.shape, length)))


class Arguments:
    """A function's arguments, split into the arrays that have the axis and all the rest."""

    def __init__(self, args: Sequence[PyTree], in_axes: PyTree) -> None:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._structure, parts = _up_to_prefix("in_axes", in_axes, tuple(args))
        self.mapped: list[Mapped] = []
        # The others stay whole, as a Flax NNX module must.
        self._others = [subtree if dim is None else None for _, dim, subtree in parts]
        self._rebuilds: dict[int, tuple[slice, Callable[[Sequence[Array]], PyTree]]] = {}
        for i, (path, dim, subtree) in enumerate(parts):
            if dim is not None:
                start = len(self.mapped)
                self.mapped += _arrays(f"args{path}", dim, subtree)
                _, rebuild = trees.partition(subtree, trees.is_array_or_type)
                self._rebuilds[i] = slice(start, len(self.mapped)), rebuild
        lengths = {each.location.length: each.path for each in self.mapped}
        if not lengths:
            raise ValueError("in_axes gives no array an axis, so there is nothing to follow.")
        if len(lengths) > 1:
            listed = ", ".join(f"{length} in {path}" for length, path in lengths.items())
            raise ValueError(f"The axis must have one length, but has {listed}.")
        (self.length,) = lengths

    def stage(self, fn: Callable[..., PyTree], arrays: Sequence[PyTree]) -> Program:
        """The function's program. Its first inputs are `arrays`, in place of the mapped ones."""

        def call(
            arrays: Sequence[Array], fn: Callable[..., PyTree], others: list[PyTree]
        ) -> PyTree:
            subtrees = list(others)
            for i, (span, rebuild) in self._rebuilds.items():
                subtrees[i] = rebuild(arrays[span])
            return fn(*self._structure.unflatten(subtrees))

        return stage(call, list(arrays), fn, self._others)


def of_outputs(program: Program, out_axes: PyTree) -> list[Mapped | None]:
    """For each output of a program, the axis that `out_axes` gives it."""
    types = trees.structs(v.aval for v in program.outputs)
    _, parts = _up_to_prefix("out_axes", out_axes, program.unflatten(types))
    outputs: list[Mapped | None] = []
    for path, dim, subtree in parts:
        arrays, _ = trees.partition(subtree, trees.is_array_or_type)
        outputs += [None] * len(arrays) if dim is None else _arrays(f"results{path}", dim, subtree)
    return outputs


def check_outputs(name: str, outputs: Sequence[Mapped | None], count: int, length: int) -> None:
    if len(outputs) != count:
        raise UnsupportedError(
            f"{name} cannot run a function that updates a Flax NNX module in place. Split the "
            "module, and return its new state."
        )
    for each in filter(None, outputs):
        if each.location.length != length:
            raise ValueError(
                f"{each.path} has shape {each.array.shape}, so its axis {each.dim} does not have "
                f"the length {length}. Give it None in out_axes, to have it whole."
            )


def _up_to_prefix(
    name: str, prefix: PyTree, tree: PyTree
) -> tuple[jax.tree_util.PyTreeDef, list[tuple[str, int | None, PyTree]]]:
    """The prefix's structure, and for each of its leaves a path, that leaf and a subtree."""
    leaves, structure = jax.tree.flatten_with_path(prefix, is_leaf=lambda x: x is None)
    for _, dim in leaves:
        if dim is not None and (isinstance(dim, bool) or not isinstance(dim, int | np.integer)):
            raise TypeError(f"{name} must hold integers or None, but holds {dim!r}.")
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        what = "arguments" if name == "in_axes" else "results"
        raise ValueError(f"{name}={prefix!r} is not a prefix of the {what}: {error}") from None
    pairs = zip(leaves, subtrees, strict=True)
    return structure, [(keystr(path), dim, subtree) for (path, dim), subtree in pairs]


def _arrays(path: str, dim: int, tree: PyTree) -> list[Mapped]:
    found = []
    for inner, leaf in jax.tree.leaves_with_path(tree):
        if not trees.is_array_or_type(leaf):
            continue
        name = path + keystr(inner)
        if not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(f"{name} has shape {leaf.shape}, so it has no axis {dim}.")
        found.append(Mapped(leaf, int(dim) % leaf.ndim, name))
    return found
