"""Seeing any model as arrays, of which some are trained, some frozen, and the rest its state."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxform import stage
from jaxform._common.trees import PyTree, is_array_or_type


class Role(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a model. A *view* is the model's arrays, as a pytree.

    Attributes:
        static: Stands for what is not an array, and compares as it does.
    """

    view: PyTreeDef
    roles: tuple[Role, ...]
    static: Hashable

    def build(self, arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> PyTree:
        """The model as the user gave it, with these arrays."""
        structure, leaves = self.static  # type: ignore[misc]
        given = iter(arrays)
        return structure.unflatten([next(given) if x is None else x for x in leaves])  # type: ignore[has-type]

    def for_shard(self, arrays: Sequence[Array], index: Array) -> list[Array]:
        """The arrays that one device should call the model with."""
        return list(arrays)

    def after_call(self, model: PyTree, arrays: Sequence[Array]) -> list[Array]:
        """`arrays`, with the changes that a call has made to the model in place."""
        return list(arrays)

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
        found = dict(zip(map(id, program.arguments), program.paths, strict=True))
        return [found[id(x)] for x in stand_ins]

    def training_only(self, chosen: Sequence[bool]) -> Self:
        pairs = zip(self.roles, chosen, strict=True)
        roles = (
            Role.FROZEN if r is Role.TRAINED and not is_chosen else r for r, is_chosen in pairs
        )
        return dataclasses.replace(self, roles=tuple(roles))

    def pick(self, role: Role, items: Sequence[PyTree]) -> list[PyTree]:
        return [x for x, own in zip(items, self.roles, strict=True) if own is role]

    def put(self, role: Role, new: Sequence[PyTree], items: Sequence[PyTree]) -> list[PyTree]:
        given = iter(new)
        return [next(given) if own is role else x for x, own in zip(items, self.roles, strict=True)]

    def _flags(self) -> PyTree:
        return self.view.unflatten([role is Role.TRAINED or None for role in self.roles])


@dataclasses.dataclass(frozen=True)
class _Nnx(Layout):
    """Only an `nnx.Param` is trained. A call may change the other variables in place."""

    variables: tuple[tuple[Hashable, ...], ...]
    is_key: tuple[bool, ...]

    def build(self, arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> PyTree:
        return sys.modules["flax.nnx"].merge(self.static, self.view.unflatten(arrays), copy=True)

    def for_shard(self, arrays: Sequence[Array], index: Array) -> list[Array]:
        def vary(keys: Array) -> Array:
            return jax.vmap(vary)(keys) if keys.ndim else jax.random.fold_in(keys, index)

        return [vary(x) if key else x for x, key in zip(arrays, self.is_key, strict=True)]

    def after_call(self, model: PyTree, arrays: Sequence[Array]) -> list[Array]:
        nnx = sys.modules["flax.nnx"]
        variables = dict(nnx.to_flat_state(nnx.state(model)))
        new = jax.tree.leaves([variables[path] for path in self.variables])
        return [old if key else x for old, x, key in zip(arrays, new, self.is_key, strict=True)]

    def declared(self, arrays: Sequence[Array]) -> list[PartitionSpec]:
        specs = sys.modules["flax.nnx"].get_partition_spec(self.view.unflatten(arrays))
        return [spec or PartitionSpec() for spec in self.view.flatten_up_to(specs)]

    def shapes_for_optimiser(self) -> Iterator[PyTreeDef]:
        yield from super().shapes_for_optimiser()
        nnx = sys.modules["flax.nnx"]
        for is_shown in (nnx.Param, lambda _, variable: bool(jax.tree.leaves(variable))):
            shown = nnx.filter_state(self._flags(), is_shown)
            yield from map(jax.tree.structure, (shown, nnx.as_pure(shown)))


def _role(x: Array, is_weight: bool = True) -> Role:
    return Role.TRAINED if is_weight and jnp.issubdtype(x.dtype, jnp.inexact) else Role.STATE


def of(model: PyTree) -> tuple[Layout, list[Array]]:
    """A model's layout and its arrays."""
    nnx = sys.modules.get("flax.nnx")
    is_module = lambda x: nnx is not None and isinstance(x, nnx.Pytree)
    if nnx is not None and any(map(is_module, jax.tree.leaves(model, is_leaf=is_module))):
        graph, state = nnx.split(model)
        flat = list(nnx.to_flat_state(state))
        owners = [(variable, x) for _, variable in flat for x in jax.tree.leaves(variable)]
        roles = tuple(_role(x, isinstance(v, nnx.Param)) for v, x in owners)
        is_key = tuple(isinstance(v, nnx.RngKey) for v, _ in owners)
        arrays, view = jax.tree.flatten(state)
        return _Nnx(view, roles, graph, tuple(path for path, _ in flat), is_key), arrays
    leaves, structure = jax.tree.flatten(model)
    only_arrays = jax.tree.map(lambda x: x if is_array_or_type(x) else None, model)
    arrays, view = jax.tree.flatten(only_arrays)
    static = structure, tuple(None if is_array_or_type(x) else x for x in leaves)
    return Layout(view, tuple(map(_role, arrays)), static), arrays
