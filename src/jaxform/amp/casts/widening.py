"""Running in float32 a matmul that was written in half, because the user asked for that.

Rounding its result at once would undo the gain, and may overflow. So the result stays in float32
through the cheap work that follows, until another matmul or a construct needs its declared type.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Box, Op, materialize

from ..policy import HALVES


class HeldInFloat32(Box):
    """A value of a half `dtype` that is held in float32."""

    exact: Array
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    def materialize(self) -> Array:
        return self.exact.astype(self.dtype)


def widened(x: Array | Box) -> Array:
    """The value as an array, in float32 if it is half."""
    array = x.exact if isinstance(x, HeldInFloat32) else materialize(x)
    return array.astype(jnp.float32) if array.dtype in HALVES else array


def boxed(op: Op, results: Sequence[Array]) -> list[Array | Box]:
    """The results of `op`, each in a box if it is wider than the program declares."""
    pairs = zip(results, op.out_types, strict=True)
    return [x if x.dtype == t.dtype else HeldInFloat32(x, t.dtype) for x, t in pairs]


def in_float32(op: Op, *args: Array | Box) -> list[Array | Box]:
    """A first-order operation, with float32 wherever it has half."""
    dtypes: dict[str, jnp.dtype | None] = {
        name: jnp.dtype(jnp.float32)
        for name in ("new_dtype", "out_dtype", "preferred_element_type")
        if op.params.get(name) is not None and op.params[name] in HALVES
    }
    if isinstance(op.params.get("precision"), jax.lax.DotAlgorithmPreset | jax.lax.DotAlgorithm):
        dtypes["precision"] = None
    return boxed(op, op.bind(*map(widened, args), **dtypes))
