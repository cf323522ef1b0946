"""Primitives that return their leading operands, and so cost nothing once they are compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval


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

    def transpose(cotangents: Sequence[Array], *args: Array, count: int, **_: object) -> list[Any]:
        padded = [*cotangents, *[None] * (len(args) - count)]
        return [
            ct if ad.is_undefined_primal(x) else None for ct, x in zip(padded, args, strict=True)
        ]

    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch
    return primitive


def lanes_first(args: Sequence[Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """For a batching rule: every operand with the lanes as its leading axis."""
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    return [
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]


def stand_in(exact: jax.Array, rebuilt: jax.Array) -> jax.Array:
    """`exact`, except where a checkpoint computes it a second time."""
    return stand_in_p.bind(exact, rebuilt)


stand_in_p = Primitive("stand_in")
stand_in_p.def_impl(lambda exact, rebuilt: exact)
stand_in_p.def_abstract_eval(lambda exact, rebuilt: exact)
mlir.register_lowering(stand_in_p, lambda context, exact, rebuilt: [exact])


def _stand_in_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
    return stand_in_p.bind(*primals), tangents[0]


def _stand_in_batch(args: Sequence[Array], axes: Any) -> tuple[Any, Any]:
    """Both operands come from the same logits, so both are batched."""
    return stand_in_p.bind(args[0], jnp.moveaxis(args[1], axes[1], axes[0])), axes[0]


def _stand_in_split(
    saveable: Any, unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn
) -> tuple[Any, ...]:
    """Split into an equation for the forward pass and one for the backward pass."""
    pairs = zip(eqn.invars, available, strict=True)
    missing = [v for v, has in pairs if not has and type(v) is not Literal]
    if any(unknown):
        return None, eqn, [True], [True], missing
    forward, backward = (eqn.replace(primitive=lax.copy_p, invars=[v]) for v in eqn.invars)
    return forward, backward, [False], [True], [v for v in missing if v is eqn.invars[1]]


ad.primitive_jvps[stand_in_p] = _stand_in_jvp
batching.primitive_batchers[stand_in_p] = _stand_in_batch
partial_eval.partial_eval_jaxpr_custom_rules[stand_in_p] = _stand_in_split
