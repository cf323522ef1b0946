"""`check_axes`: everything that is wrong with `vmap`'s `in_axes`, at once."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

from jaxform._common.trees import PyTree


class _BatchedArgument(NamedTuple):
    path: str
    shape: tuple[int, ...]
    axis: int

    @property
    def size(self) -> int:
        return self.shape[self.axis]


def check_axes(in_axes: PyTree, *args: Any) -> None:
    """Check that `jax.vmap(fn, in_axes)(*args)` can map these arguments.

    Raises:
        ValueError: If it cannot. The message lists every mismatch, by the argument's path, with
            a way to fix it.
    """
    try:
        jax.vmap(lambda *_: None, in_axes)(*args)
    except (TypeError, ValueError, IndexError) as error:
        problems = list(_problems(in_axes, args)) or [str(error)]
    else:
        return
    count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
    raise ValueError("\n  - ".join([f"in_axes does not fit the arguments ({count}):", *problems]))


def _problems(in_axes: PyTree, args: tuple[Any, ...]) -> Iterator[str]:
    if type(in_axes) is list:
        in_axes = tuple(in_axes)
    if not isinstance(in_axes, np.generic) and type(in_axes) not in (int, tuple, type(None)):
        yield (
            f"in_axes is {_named(in_axes)}, but must be an int, None, or a tuple with an "
            "entry for each argument. For one argument, write (in_axes,)."
        )
        if len(args) != 1 or jax.tree_util.all_leaves([in_axes]):
            return
        in_axes = (in_axes,)
    mapped: list[_BatchedArgument] = []
    structural = list(_compare(in_axes, args, "", mapped))
    yield from structural
    if not mapped and not structural:
        yield "No array is mapped. Give at least one an axis, or pass axis_size to vmap."
    sizes = collections.Counter(leaf.size for leaf in mapped)
    if len(sizes) > 1:
        usual = sizes.most_common(1)[0][0]
        model = next(leaf for leaf in mapped if leaf.size == usual)
        for leaf in mapped:
            if leaf.size != usual:
                fits = [axis for axis, size in enumerate(leaf.shape) if size == usual]
                yield (
                    f"args{leaf.path} has shape {leaf.shape}, so its axis {leaf.axis} has size "
                    f"{leaf.size}, but args{model.path} has size {usual}. "
                    + (f"Map its axis {fits[0]}, or use None." if fits else "Use None to share it.")
                )


def _children(node: Any) -> tuple[Any, dict[str, Any]]:
    """What a node is, and its children by key."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return structure.node_data(), {keystr(path): child for path, child in pairs}


def _compare(axes: Any, value: object, path: str, mapped: list[_BatchedArgument]) -> Iterator[str]:
    if axes is None:
        return
    kind, wanted = _children(axes)
    if kind is None:
        if type(axes) is not int:
            yield f"in_axes{path} is {axes!r}. Use a Python int or None."
        for below, leaf in jax.tree.leaves_with_path(value) if type(axes) is int else ():
            yield from _check_leaf(axes, leaf, path + keystr(below), mapped)
        return
    actual, present = _children(value)
    if actual is None or value is None or actual[0] is not kind[0]:
        what = f"an array of shape {value.shape}" if hasattr(value, "shape") else _named(value)
        yield (
            f"in_axes{path} is {_named(axes)}, but args{path} is {what}. "
            "Use one int or None for all of it, or the same container."
        )
        if actual is None or wanted.keys() != present.keys():
            return
    elif wanted.keys() == present.keys() and actual != kind:
        yield (
            f"in_axes{path} and args{path} differ in their static fields or the order of their "
            "keys. Build in_axes from the argument, with jax.tree.map."
        )
    for key in wanted | present:
        if key not in wanted:
            shape = f" (shape {present[key].shape})" if hasattr(present[key], "shape") else ""
            yield f"args{path}{key}{shape} is missing from in_axes. Add an axis for it, or None."
        elif key not in present:
            yield f"in_axes{path}{key} has no match in the arguments. Remove it, or rename it."
        else:
            yield from _compare(wanted[key], present[key], path + key, mapped)


def _named(value: object) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


def _check_leaf(
    axis: int, leaf: object, path: str, mapped: list[_BatchedArgument]
) -> Iterator[str]:
    if isinstance(leaf, type) or not (
        hasattr(leaf, "shape") or isinstance(leaf, int | float | complex)
    ):
        yield f"args{path} is {_named(leaf)}, not an array, so it has no axis {axis}. Use None."
    elif not (shape := np.shape(leaf)):
        yield f"args{path} is a scalar, of shape (), so it has no axis {axis}. Use None."
    elif not -len(shape) <= axis < len(shape):
        yield f"args{path} has shape {shape}, so no axis {axis}. Use one up to {len(shape) - 1}."
    else:
        mapped.append(_BatchedArgument(path, shape, axis))
