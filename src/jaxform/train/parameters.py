"""Seeing any model as arrays, of which some are trained, some frozen, and the rest its state."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxform import stage
from jaxform._common import globs
from jaxform._common.trees import PyTree, is_array_or_type


class LeafRole(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass(frozen=True)
class ModelLayout:
    """The static part of a model. Its `view` is the structure of the model's arrays alone.

    Attributes:
        static: Stands for what is not an array, and compares as it does.
        is_weight: Whether each array is one that a call does not change.
        copies: For each copy of a trained array that the optimiser starts with, its position
            among the leaves of that state, and the array's among the trained ones.
    """

    view: PyTreeDef
    roles: tuple[LeafRole, ...]
    static: Hashable
    is_weight: tuple[bool, ...]
    copies: tuple[tuple[int, int], ...] = dataclasses.field(default=(), kw_only=True)

    def build(self, arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> PyTree:
        """The model as the user gave it, with these arrays."""
        structure, leaves = self.static  # type: ignore[misc]
        remaining = iter(arrays)
        return structure.unflatten([next(remaining) if x is None else x for x in leaves])  # type: ignore[has-type]

    def for_device(self, arrays: Sequence[Array], index: Array) -> list[Array]:
        """The arrays for one of several independent devices, with its own random streams."""
        return list(arrays)

    def after_call(self, model: PyTree, arrays: Sequence[Array]) -> list[Array]:
        """`arrays`, with the changes that a call has made to the model in place."""
        return list(arrays)

    def matching(self, arrays: Sequence[Array], chooser: object) -> list[bool] | None:
        """Which arrays a filter of the model's own framework chooses, if `chooser` is one."""
        return None

    def declared(self, arrays: Sequence[Array]) -> list[PartitionSpec]:
        """How the model itself says that each array is split."""
        return [PartitionSpec()] * len(arrays)

    def shapes_for_optimiser(self) -> Iterator[PyTreeDef]:
        """Trees whose leaves are the trained arrays. An optimiser's masks may fit only one."""
        yield jax.tree.structure(self._flags())

    def paths(self, arrays: Sequence[Array], loss_fn: Callable[..., PyTree]) -> list[str]:
        """The name of each array, as `keep` matches it."""
        stand_ins = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        named_alike = functools.wraps(loss_fn, updated=())(lambda params: None)
        program = stage(named_alike, self.build(stand_ins))
        by_id = dict(zip(map(id, program.arguments), program.paths, strict=True))
        return [by_id[id(x)] for x in stand_ins]

    def training_only(
        self, trainable: globs.Selection, arrays: Sequence[Array], paths: Sequence[str]
    ) -> Self:
        """With the other weights frozen. A type of variable makes its floats weights."""
        roles = [LeafRole.FROZEN if is_weight else LeafRole.STATE for is_weight in self.is_weight]
        for chooser in globs.choosers("trainable", trainable):
            chosen, is_type = self.matching(arrays, chooser), isinstance(chooser, type)
            if chosen is None and not is_type:
                chosen = globs.selected("trainable", chooser, paths, arrays)
            if not chosen or not any(chosen):
                raise ValueError(
                    f"trainable's {chooser!r} matches none of the model's NNX variables."
                )
            for i in itertools.compress(range(len(roles)), chosen):
                if jnp.issubdtype(arrays[i].dtype, jnp.inexact) and (is_type or self.is_weight[i]):
                    roles[i] = LeafRole.TRAINED
        return dataclasses.replace(self, roles=tuple(roles))

    def pick(self, role: LeafRole, items: Sequence[PyTree]) -> list[PyTree]:
        return [x for x, its_role in zip(items, self.roles, strict=True) if its_role is role]

    def put(self, role: LeafRole, new: Sequence[PyTree], items: Sequence[PyTree]) -> list[PyTree]:
        remaining = iter(new)
        return [
            next(remaining) if its_role is role else x
            for x, its_role in zip(items, self.roles, strict=True)
        ]

    def _flags(self) -> PyTree:
        return self.view.unflatten([role is LeafRole.TRAINED or None for role in self.roles])


@dataclasses.dataclass(frozen=True)
class _Nnx(ModelLayout):
    """Only an `nnx.Param` is trained. A call may change the other variables in place."""

    variables: tuple[tuple[Hashable, ...], ...]
    is_key: tuple[bool, ...]

    def build(self, arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> PyTree:
        return sys.modules["flax.nnx"].merge(self.static, self.view.unflatten(arrays), copy=True)

    def for_device(self, arrays: Sequence[Array], index: Array) -> list[Array]:
        def vary(keys: Array) -> Array:
            return jax.vmap(vary)(keys) if keys.ndim else jax.random.fold_in(keys, index)

        return [vary(x) if key else x for x, key in zip(arrays, self.is_key, strict=True)]

    def after_call(self, model: PyTree, arrays: Sequence[Array]) -> list[Array]:
        nnx = sys.modules["flax.nnx"]
        variables = dict(nnx.to_flat_state(nnx.state(model)))
        return jax.tree.leaves([variables[path] for path in self.variables])

    def matching(self, arrays: Sequence[Array], chooser: object) -> list[bool] | None:
        nnx = sys.modules["flax.nnx"]
        if not (isinstance(chooser, type) or type(chooser).__module__ == nnx.filterlib.__name__):
            return None
        matches, state = nnx.filterlib.to_predicate(chooser), self.view.unflatten(arrays)
        return [
            matches(path, v) for path, v in nnx.to_flat_state(state) for _ in jax.tree.leaves(v)
        ]

    def declared(self, arrays: Sequence[Array]) -> list[PartitionSpec]:
        specs = sys.modules["flax.nnx"].get_partition_spec(self.view.unflatten(arrays))
        return [spec or PartitionSpec() for spec in self.view.flatten_up_to(specs)]

    def shapes_for_optimiser(self) -> Iterator[PyTreeDef]:
        yield from super().shapes_for_optimiser()
        nnx = sys.modules["flax.nnx"]
        for is_shown in (nnx.Param, lambda _, variable: bool(jax.tree.leaves(variable))):
            shown = nnx.filter_state(self._flags(), is_shown)
            yield from map(jax.tree.structure, (shown, nnx.as_pure(shown)))


def _role(x: Array, is_weight: bool = True) -> LeafRole:
    return (
        LeafRole.TRAINED if is_weight and jnp.issubdtype(x.dtype, jnp.inexact) else LeafRole.STATE
    )


def of(model: PyTree) -> tuple[ModelLayout, list[Array]]:
    """A model's layout and its arrays."""
    nnx = sys.modules.get("flax.nnx")
    is_module = lambda x: nnx is not None and isinstance(x, nnx.Pytree)
    if nnx is not None and any(map(is_module, jax.tree.leaves(model, is_leaf=is_module))):
        graph, state = nnx.split(model)
        flat = list(nnx.to_flat_state(state))
        owners = [(variable, x) for _, variable in flat for x in jax.tree.leaves(variable)]
        is_weight = tuple(isinstance(v, nnx.Param) for v, _ in owners)
        roles = tuple(map(_role, (x for _, x in owners), is_weight))
        is_key = tuple(isinstance(v, nnx.RngKey) for v, _ in owners)
        arrays, view = jax.tree.flatten(state)
        return _Nnx(view, roles, graph, is_weight, tuple(path for path, _ in flat), is_key), arrays
    leaves, structure = jax.tree.flatten(model)
    only_arrays = jax.tree.map(lambda x: x if is_array_or_type(x) else None, model)
    arrays, view = jax.tree.flatten(only_arrays)
    static = structure, tuple(None if is_array_or_type(x) else x for x in leaves)
    return ModelLayout(view, tuple(map(_role, arrays)), static, (True,) * len(arrays)), arrays
