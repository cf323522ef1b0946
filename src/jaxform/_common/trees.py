"""Separating the arrays in a pytree from its other leaves."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any


def is_array(x: object) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm" and x.dtype != jax.dtypes.float0
    return isinstance(x, jax.Array)


def is_array_or_type(x: object) -> bool:
    return is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def is_inexact(x: Any) -> bool:
    """Whether `x` is a floating-point or complex array."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def has_inexact_dtype(type_: jax.core.AbstractValue) -> bool:
    """Whether a value of this type can have a derivative."""
    return isinstance(type_, jax.core.ShapedArray) and jnp.issubdtype(type_.dtype, jnp.inexact)


def inexact_positions(types: Iterable[jax.core.AbstractValue]) -> list[int]:
    return [i for i, type_ in enumerate(types) if has_inexact_dtype(type_)]


def is_key(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_nnx(x: object) -> bool:
    """Whether `x` is a Flax NNX object. Mapping over one unties it and loses its updates."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def widened(x: jax.Array) -> jax.Array:
    """A half array in float32. Any other stays as it is."""
    is_half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_half else x


def spoilt_unless(fits: jax.Array, result: jax.Array) -> jax.Array:
    """NaN, or the integer that stands for it where `jnp.take` reads out of bounds."""
    if is_inexact(result):
        # A factor reaches the gradients too, where a `where` would not.
        return result * jnp.where(fits, 1, jnp.nan).astype(result.dtype)
    if jnp.issubdtype(result.dtype, jnp.signedinteger):
        return jnp.where(fits, result, jnp.iinfo(result.dtype).min)
    return result


def structs(types: Iterable[jax.core.ShapedArray]) -> list[jax.ShapeDtypeStruct]:
    """Arguments for `stage` that have exactly these types."""
    return [
        jax.ShapeDtypeStruct(
            t.shape,
            t.dtype,
            weak_type=t.weak_type,
            sharding=None if t.sharding.mesh.empty else t.sharding,
            manual_axis_type=t.mat,
        )
        for t in types
    ]


def partition(
    tree: PyTree,
    is_chosen: Callable[[Any], bool] = is_array,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The chosen leaves, and a function that rebuilds the tree with others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    positions = [i for i, leaf in enumerate(leaves) if is_chosen(leaf)]
    chosen = [leaves[i] for i in positions]
    for i in positions:
        leaves[i] = None

    def combine(new: Sequence[Any]) -> PyTree:
        filled = dict(zip(positions, new, strict=True))
        return structure.unflatten([filled.get(i, leaf) for i, leaf in enumerate(leaves)])

    return chosen, combine
