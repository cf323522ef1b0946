"""Primitives that return their leading operands, and so cost nothing once they are compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def marker(name: str, batch: Callable[..., Any], effects: Callable[..., set[Any]]) -> Primitive:
    """A primitive that returns its first `count` operands, where `count` is a parameter.

    Derivatives pass by it. `batch` is its batching rule, and `effects(**params)` its effects.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, count, **_: list(args[:count]))
    primitive.def_effectful_abstract_eval(lambda *xs, **p: (list(xs[: p["count"]]), effects(**p)))
    mlir.register_lowering(primitive, lambda context, *args, count, **_: list(args[:count]))

    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        return primitive.bind(*primals, **params), list(tangents[: params["count"]])

    def transpose(cotangents: Any, *args: Any, count: int, **_: Any) -> list[Any]:
        padded = [*cotangents, *[None] * (len(args) - count)]
        return [
            ct if ad.is_undefined_primal(x) else None for ct, x in zip(padded, args, strict=True)
        ]

    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch
    return primitive


def lanes_first(args: Sequence[Any], axes: Sequence[int | None]) -> list[jax.Array]:
    """For a batching rule: every operand with the lanes as its leading axis."""
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    return [
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
