"""Pytrees as JSON, so that a file can be called without the classes that it was saved with.

A node is `{"array": [shape, dtype]}`, `{"value": x}` for a number, a string or None, `{"other":
name}` for any other static leaf, or a container: `{"tuple" | "list": [nodes]}` or `{"dict": [[key,
node], ...]}`. A class is written as a dict of its fields. Any node may have `"settings"`. A
result that is the n-th "other" leaf of the arguments has `"argument": n`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import FlattenedIndexKey, GetAttrKey, SequenceKey

from jaxform._common import trees
from jaxform._common.trees import PyTree

from . import settings
from .capture import is_spec

Description = dict[str, Any]


def _children(tree: PyTree) -> tuple[bool, dict[Any, Any]] | None:
    """Whether a container is a sequence, and its children by key. None for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    if tree is None or structure.node_data() is None:
        return None
    keys = [key for (key,), _ in pairs]
    is_sequence = type(tree) in (tuple, list) or (
        bool(keys) and all(isinstance(key, SequenceKey | FlattenedIndexKey) for key in keys)
    )

    def plain(key: Any) -> Any:
        return key.name if isinstance(key, GetAttrKey) else getattr(key, "key", str(key))

    names = range(len(keys)) if is_sequence else [*map(plain, keys)]
    if len(set(names)) < len(names):
        raise TypeError(f"A {type(tree).__name__} has two children with one key, in {names}.")
    return is_sequence, dict(zip(names, (child for _, child in pairs), strict=True))


def describe(tree: PyTree, path: str) -> Description:
    if is_spec(tree):
        shape = [size if isinstance(size, int) else str(size) for size in tree.shape]
        return {"array": [shape, str(tree.dtype)]}
    if (parts := _children(tree)) is None:
        if type(tree) in settings.PLAIN:
            return {"value": tree}
        return {"other": settings.name(tree), "settings": settings.of_leaf(tree)}
    is_sequence, children = parts
    nodes = {key: describe(child, f"{path}[{key!r}]") for key, child in children.items()}
    extra = {"settings": fixed} if (fixed := settings.of_node(tree, nodes)) else {}
    if is_sequence:
        return {"list" if isinstance(tree, list) else "tuple": list(nodes.values())} | extra
    if odd := [key for key in nodes if not isinstance(key, settings.PLAIN)]:
        raise TypeError(
            f"{path} has the key {odd[0]!r}, but only strings and numbers can be saved."
        )
    return {"dict": list(nodes.items())} | extra


def _fixed(path: str, saved: str, actual: str) -> ValueError:
    return ValueError(
        f"{path} was not an array when the program was saved, so it is fixed at {saved}, and "
        f"cannot be {actual}."
    )


def _check_settings(node: Description, actual: dict[str, str], path: str) -> None:
    for key, value in actual.items():
        if (saved := node.get("settings", {}).get(key, value)) != value:
            raise _fixed(path if key.startswith("<") else f"{path}.{key}", saved, value)


def _entries(node: Description) -> dict[Any, Description]:
    if "dict" in node:
        return dict(node["dict"])
    return dict(enumerate(node.get("tuple") or node.get("list") or ()))


def count_arrays(node: Description) -> int:
    return ("array" in node) + sum(map(count_arrays, _entries(node).values()))


def _others(node: Description, tree: PyTree) -> Iterator[tuple[Description, PyTree]]:
    """Each node of a static leaf that JSON cannot hold, with what the tree has there."""
    if "other" in node:
        yield node, tree
    children = (_children(tree) or (False, {}))[1]
    for key, entry in _entries(node).items():
        yield from _others(entry, children.get(key))


def other_leaves(node: Description, tree: PyTree) -> list[PyTree]:
    return [leaf for _, leaf in _others(node, tree)]


def link(node: Description, results: PyTree, of_args: Description, args: PyTree) -> None:
    """Note in each result that is a static leaf of an argument which one it is."""
    places = {id(leaf): i for i, leaf in enumerate(other_leaves(of_args, args))}
    for other, leaf in _others(node, results):
        other.update({"argument": places[id(leaf)]} if id(leaf) in places else {})


def missing(node: Description) -> list[str]:
    """The names of the results that a file has no value for."""
    others = (other for other, _ in _others(node, None))
    return [x["other"] for x in others if "argument" not in x and _complex(x) is None]


def _complex(node: Description) -> complex | None:
    is_complex = node["other"] == "complex" and "settings" in node
    return complex(node["settings"]["<value>"]) if is_complex else None


def build(node: Description, arrays: Iterator[jax.Array], others: Sequence[PyTree]) -> PyTree:
    """`others` are the `other_leaves` of the arguments."""
    if "array" in node:
        return next(arrays)
    if "other" in node:
        is_given = "argument" in node and _complex(node) is None
        return others[node["argument"]] if is_given else _complex(node)
    children = {key: build(child, arrays, others) for key, child in _entries(node).items()}
    if "dict" in node:
        return children
    kind = next((kind for kind in (tuple, list) if kind.__name__ in node), None)
    return node.get("value") if kind is None else kind(children.values())


def match(
    node: Description, tree: PyTree, path: str, sizes: dict[str, tuple[Any, str]]
) -> Iterator[Any]:
    """The arrays of `tree`, in the saved order. `sizes` gathers the symbolic dimensions."""
    if "array" in node:
        shape, dtype = node["array"]
        yield _checked(tree, shape, dtype, path, sizes)
    elif "value" in node:
        saved = node["value"]
        if not (type(tree) in settings.PLAIN and (tree == saved or repr(tree) == repr(saved))):
            raise _fixed(path, repr(saved), "an array" if trees.is_array(tree) else repr(tree))
    elif "other" in node:
        if tree is not None and settings.name(tree) != node["other"]:
            raise _fixed(
                path, node["other"], "an array" if trees.is_array(tree) else settings.name(tree)
            )
        _check_settings(node, {} if tree is None else settings.of_leaf(tree), path)
    else:
        entries, parts = _entries(node), _children(tree)
        if parts is None and (tree is not None or count_arrays(node)):
            raise TypeError(
                f"{path} must be a container of {list(entries)}, not {type(tree).__name__}."
            )
        actual = parts[1] if parts else {}
        _check_settings(node, settings.of_node(tree, actual), path)
        for key, child in actual.items():
            if key not in entries and jax.tree.leaves(child):
                raise TypeError(
                    f"{path}[{key!r}] was not there when the program was saved. It had "
                    f"{list(entries)}."
                )
        for key, entry in entries.items():
            if key in actual:
                yield from match(entry, actual[key], f"{path}[{key!r}]", sizes)
            elif count_arrays(entry):
                raise TypeError(f"{path}[{key!r}] is missing.")


def _checked(x: object, shape: list[Any], dtype: str, path: str, sizes: dict[str, Any]) -> Any:
    wanted = f"{dtype}[{','.join(map(str, shape))}]"
    if not (trees.is_array(x) or isinstance(x, bool | int | float | complex)):
        raise TypeError(f"{path} must be an array, {wanted}, not {type(x).__name__}.")
    type_ = jax.typeof(x)
    if type_.weak_type and not dtype.startswith("key") and jnp.result_type(x, dtype) == dtype:
        type_ = jax.typeof(x := jnp.asarray(x, dtype))
    fixed = (isinstance(a, str) or a == b for a, b in zip(shape, type_.shape, strict=False))
    if str(type_.dtype) != dtype or len(shape) != type_.ndim or not all(fixed):
        kind = ValueError if str(type_.dtype) == dtype else TypeError
        hint = " Turn on jax_enable_x64." * (dtype.endswith("t64") and not jax.enable_x64.value)
        raise kind(f"{path} must be {wanted}, not {type_.str_short()}.{hint}")
    for name, size in zip(shape, type_.shape, strict=True):
        if isinstance(name, str) and name.isidentifier() and isinstance(size, int) and size < 1:
            raise ValueError(f"The dimension {name} must be at least 1, but is 0 in {path}.")
        if isinstance(name, str) and (first := sizes.setdefault(name, (size, path)))[0] != size:
            raise ValueError(
                f"The dimension {name} is {size} in {path}, but {first[0]} in {first[1]}."
            )
    return x
