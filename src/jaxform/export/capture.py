"""Tracing a function for export, with its weights apart from its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import keystr

from jaxform import Program, UnsupportedError, stage
from jaxform._common import trees
from jaxform._common.trees import PyTree

from . import settings


class Captured(NamedTuple):
    """The program takes `weights`, then one input for each of `names`.

    `args` and `results` are the user's pytrees, with a `ShapeDtypeStruct` for each array.
    """

    program: Program
    weights: list[Any]
    parameters: Sequence[str]
    names: list[str]
    args: tuple[PyTree, ...]
    results: PyTree


def is_spec(x: object) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def capture(
    fn: Callable[..., PyTree], args: Sequence[PyTree], batch_axes: PyTree, *, has_values: bool
) -> Captured:
    """`has_values` says whether the format can hold a Python number or string as a result."""
    if not callable(fn):
        raise TypeError(f"Expected a function to export, but got {fn!r}.")
    if any(isinstance(x, jax.Ref) for x in jax.tree.leaves((fn, args))):
        raise TypeError("A function that takes a Ref cannot be exported. Take and return arrays.")
    _refuse_hidden_arrays(args, "args")
    specs = _with_batch(jax.tree.map(_as_spec, tuple(args)), batch_axes)
    (weights, module), (inputs, arguments) = trees.partition(fn), trees.partition(specs, is_spec)
    returned = []

    def flat(*arrays: Array) -> list[Any]:
        passed = module(arrays[: len(weights)]), *arguments(arrays[len(weights) :])
        results = jax.tree.map(_size_as_array, passed[0](*passed[1:]))
        if not has_values:
            results = jax.tree.map(_number_as_array, results)
        _refuse_hidden_arrays(results, "result")
        _refuse_lost_results(results, args, (*settings.PLAIN, complex) if has_values else ())
        outputs = trees.partition(results)[0]
        _refuse_lost_updates(passed, {*map(id, (*arrays, *outputs))})
        returned.append(jax.tree.map(_as_spec, results))
        return outputs

    program = stage(flat, *(_as_spec(x).update(sharding=None) for x in weights), *inputs)
    paths = (path for path, x in jax.tree.leaves_with_path(specs) if is_spec(x))
    parameters = _parameter_names(fn, len(args))
    names = [parameters[path[0].idx] + keystr(path[1:]) for path in paths]
    return Captured(program, weights, parameters, names, specs, returned[0])


def _size_as_array(x: PyTree) -> PyTree:
    return jax.numpy.asarray(x) if jax.export.is_symbolic_dim(x) else x


def _number_as_array(x: PyTree) -> PyTree:
    return jax.numpy.asarray(x) if type(x) in (bool, int, float, complex) else x


def _refuse_lost_results(results: PyTree, args: PyTree, kept: Sequence[type]) -> None:
    """A static leaf of an argument is not lost, since the caller has it."""
    argument_ids = set(map(id, jax.tree.leaves(args)))
    for path, leaf in jax.tree.leaves_with_path(results):
        if not (trees.is_array(leaf) or type(leaf) in kept or id(leaf) in argument_ids):
            raise TypeError(
                f"result{keystr(path)} is a {type(leaf).__name__}, which cannot be exported. "
                "Return an array in its place, or leave it out."
            )


def _refuse_hidden_arrays(tree: PyTree, name: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if callable(leaf) or trees.is_array(leaf):
            continue
        slots = (getattr(leaf, slot, None) for slot in getattr(leaf, "__slots__", ()))
        if trees.partition([*getattr(leaf, "__dict__", {}).values(), *slots])[0]:
            raise TypeError(
                f"{name}{keystr(path)} is a {type(leaf).__name__}, which holds arrays but is not "
                "a pytree. Register it with jax.tree_util.register_dataclass, or use a dict."
            )


def _refuse_lost_updates(arguments: tuple[Any, ...], seen_ids: set[int]) -> None:
    for path, leaf in jax.tree.leaves_with_path(arguments):
        if trees.is_array(leaf) and id(leaf) not in seen_ids:
            owner = f"args[{path[0].idx - 1}]" if path[0].idx else "self"
            raise UnsupportedError(
                f"The function changes {owner}{keystr(path[1:])} in place, and an exported one "
                "cannot. Put the module in evaluation mode, or take it and return it."
            )


def _parameter_names(fn: Callable[..., PyTree], count: int) -> Sequence[str]:
    """As the engine names them, by staging a function that only has the signature of `fn`."""
    hollow = functools.wraps(fn, (), ())(lambda *_: None)
    return stage(hollow, *[jax.ShapeDtypeStruct((), bool)] * count).paths


def _as_spec(x: PyTree) -> Any:
    if not trees.is_array(x):
        return x
    type_ = jax.typeof(x)
    sharding = type_.sharding if any(type_.sharding.spec) else None
    return jax.ShapeDtypeStruct(
        type_.shape, type_.dtype, sharding=sharding, weak_type=type_.weak_type
    )


def _with_batch(specs: tuple[Any, ...], batch_axes: Any) -> tuple[Any, ...]:
    if batch_axes is None:
        return specs
    sizes = (size for spec in filter(is_spec, jax.tree.leaves(specs)) for size in spec.shape)
    scope = next((size.scope for size in sizes if jax.export.is_symbolic_dim(size)), None)
    (batch,) = jax.export.symbolic_shape("batch", scope=scope)
    prefix = tuple(batch_axes) if isinstance(batch_axes, list) else batch_axes
    try:
        axes = jax.tree.broadcast(prefix, specs, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(
            f"batch_axes must fit the arguments, as vmap's in_axes does. {error}"
        ) from None

    def symbolic(path: Any, spec: Any, axis: Any) -> Any:
        if axis is None or not is_spec(spec):
            return spec
        if type(axis) is not int or not -spec.ndim <= axis < spec.ndim:
            raise ValueError(
                f"args{keystr(path)} has shape {spec.shape}, so no batch axis {axis!r}."
            )
        shape = list(spec.shape)
        shape[axis] = batch
        return spec.update(shape=tuple(shape), sharding=None)

    return jax.tree.map_with_path(symbolic, specs, axes)
