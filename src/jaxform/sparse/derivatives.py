"""Custom derivatives with sparse operands.

Their rules are written for dense arrays, as the function is. So the dense derivative is traced,
and is then run on the sparse operands too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.experimental import sparse

from jaxform import Box, Op, Transform, simplify
from jaxform._common.trees import PyTree

from .box import Sparse, values_at

Function = Callable[..., PyTree]


def _dense(op: Op) -> Function:
    unchanged = op.using(Transform())
    return lambda *args: list(unchanged.run(*args))


def _part(
    dense: Function, args: Sequence[Array | Box], varied: Sequence[int], wanted: Sequence[int]
) -> Function:
    """The `wanted` results as a function of the `varied` operands."""

    def part(*changed: Any) -> list[Any]:
        by_index = dict(zip(varied, changed, strict=True))
        results = dense(*(by_index.get(i, x) for i, x in enumerate(args)))
        return [results[i] for i in wanted]

    return part


def _values(x: Array | Box) -> Any:
    return x.data if isinstance(x, Sparse) else x


def _like(x: Array | Box, values: Any) -> Any:
    return x.with_data(values) if isinstance(x, Sparse) else values


def _in_form(derivative: Any, x: Array | Box) -> Any:
    """The derivative of `x` as that of its values: for a sparse `x`, at its stored entries."""
    if not isinstance(x, Sparse):
        return derivative.materialize() if isinstance(derivative, Sparse) else derivative
    if not isinstance(derivative, Sparse):
        return sparse.bcoo_extract(x.bcoo, derivative, assume_unique=True).data
    if derivative.indices is x.indices and x.is_unique:
        return derivative.data
    layout = {"n_batch": x.bcoo.n_batch, "n_dense": x.bcoo.n_dense, "on_inefficient": None}
    return values_at(sparse.bcoo_update_layout(derivative.bcoo, **layout), x.bcoo)  # type: ignore[arg-type]


def _blank(x: Array | Box) -> Any:
    return x.with_data(None) if isinstance(x, Sparse) else None  # type: ignore[arg-type]


def apply(transform: Transform, op: Op, args: Sequence[Any]) -> list[Any]:
    dense = _dense(op)

    def primal(args: Sequence[Array | Box]) -> list[Any]:
        """With no entry repeated, a derivative of the values is one of the array."""
        results = transform(lambda *args: op.using(Transform()).bodies[0](*args))(*args)
        return [y.summed() if isinstance(y, Sparse) else y for y in results]

    def perturbed(flags: Sequence[Any]) -> list[int]:
        return [
            i
            for i, x in enumerate(args)
            if flags[i] and jnp.issubdtype(op.in_types[i].dtype, jnp.inexact)
        ]

    wanted = [i for i, t in enumerate(op.out_types) if jnp.issubdtype(t.dtype, jnp.inexact)]

    if op.kind == "custom_jvp":

        def jvp(primals: Any, tangents: Any) -> Any:
            (xs,), d_values = primals, [*map(_values, tangents[0])]
            varied = perturbed([not isinstance(t, SymbolicZero) for t in d_values])

            def push(xs: Sequence[Array | Box], ts: Any) -> Any:
                return jax.jvp(_part(dense, xs, varied, wanted), [xs[i] for i in varied], ts)[1]

            pushed = transform(simplify(push))(xs, [_like(xs[i], d_values[i]) for i in varied])
            ys = with_jvp(xs)
            out = jax.custom_derivatives.zero_from_primal(ys)
            for i, t in zip(wanted, pushed, strict=True):
                out[i] = _like(out[i], _in_form(t, ys[i]))
            return ys, out

        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp(list(args))

    def fwd(marked: Any) -> Any:
        xs = jax.custom_derivatives.custom_vjp_primal_tree_values(marked)
        ys = with_vjp(xs)
        # The positions are static, so they go in as the structure of the residuals.
        varied = dict.fromkeys(perturbed([_values(x).perturbed for x in marked]))
        return ys, (xs, [*map(_blank, ys)], varied)

    def bwd(residuals: Any, cotangents: Sequence[Array | Box]) -> Any:
        xs, patterns, varied = residuals

        def pull(xs: Sequence[Array | Box], cts: Any) -> Any:
            return jax.vjp(_part(dense, xs, [*varied], wanted), *(xs[i] for i in varied))[1](cts)

        d_values = [_values(cotangents[i]) for i in wanted]
        d_values = [
            jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c for c in d_values
        ]
        pulled = transform(simplify(pull))(
            xs, [_like(patterns[i], c) for i, c in zip(wanted, d_values, strict=True)]
        )
        out = jax.custom_derivatives.zero_from_primal(xs)
        for i, ct in zip(varied, pulled, strict=True):
            out[i] = _like(out[i], _in_form(ct, xs[i]))
        return (out,)

    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(fwd, bwd, symbolic_zeros=True)
    return with_vjp(list(args))
