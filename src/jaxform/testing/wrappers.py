"""Ways to put a function inside a construct, so that it runs once and gives the same results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

# Takes a list of arrays, and returns one.
Flat = Callable[[list[Array]], list[Array]]


def _blank(fn: Flat, xs: list[Array]) -> list[Any]:
    return [jnp.zeros(y.shape, y.dtype) for y in jax.eval_shape(fn, xs)]


def _scan_outputs(fn: Flat, xs: list[Array]) -> list[Any]:
    return [ys[0] for ys in lax.scan(lambda carry, _: (carry, fn(carry)), xs, length=1)[1]]


def _scan_carry(fn: Flat, xs: list[Array]) -> list[Any]:
    return lax.scan(lambda *_: (fn(xs), None), _blank(fn, xs), length=1)[0]


def _while(fn: Flat, xs: list[Array]) -> list[Any]:
    return lax.while_loop(lambda c: c[0], lambda _: (False, fn(xs)), (True, _blank(fn, xs)))[1]


def _cond(fn: Flat, xs: list[Array]) -> list[Any]:
    return lax.cond(True, fn, lambda xs: _blank(fn, xs), xs)


# A rule that differentiated `fn` would show the transform other primitives, so these do not.
def _custom_jvp(fn: Flat, xs: list[Array]) -> list[Any]:
    call = jax.custom_jvp(fn)
    call.defjvp(lambda primals, _: _with_zero_tangents(call(*primals)))
    return call(xs)


def _custom_jvp_with_derivative(fn: Flat, xs: list[Array]) -> list[Array]:
    call = jax.custom_jvp(fn)
    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(fn, primals, tangents)[1]))
    return call(xs)


def _custom_vjp_with_derivative(fn: Flat, xs: list[Array]) -> list[Array]:
    call = jax.custom_vjp(fn)
    call.defvjp(lambda xs: (fn(xs), xs), lambda xs, cotangents: jax.vjp(fn, xs)[1](cotangents))
    return call(xs)


def _with_zero_tangents(ys: list[Array]) -> tuple[Any, Any]:
    return ys, jax.custom_derivatives.zero_from_primal(ys)


def _custom_vjp(fn: Flat, xs: list[Array]) -> list[Any]:
    call = jax.custom_vjp(fn)
    call.defvjp(lambda xs: (fn(xs), None), lambda *_: (None,))
    return call(xs)


def _cond_of_arrays(fn: Flat, xs: list[Array]) -> list[Any]:
    """Boxes end at a custom derivative, so here arrays are joined with boxes."""
    return lax.cond(False, fn, lambda xs: _custom_vjp(fn, xs), xs)


def _shard_map(fn: Flat, xs: list[Array]) -> list[Any]:
    mesh = jax.make_mesh((1,), ("checked",), (AxisType.Auto,), devices=jax.local_devices()[:1])
    return jax.shard_map(fn, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())(xs)


WRAPPERS: dict[str, Callable[[Flat, list[Any]], list[Any]]] = {
    "nothing": lambda fn, xs: fn(xs),
    "jit": lambda fn, xs: jax.jit(fn)(xs),
    "checkpoint": lambda fn, xs: jax.checkpoint(fn)(xs),
    "scan outputs": _scan_outputs,
    "scan carry": _scan_carry,
    "while": _while,
    "cond": _cond,
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
    "cond of custom_vjp": _cond_of_arrays,
    "shard_map": _shard_map,
}
# For a transform that takes derivatives itself, and so reads the rules.
WITH_DERIVATIVE = {
    "custom_jvp": _custom_jvp_with_derivative,
    "custom_vjp": _custom_vjp_with_derivative,
}
OWN_DERIVATIVE = ("custom_jvp", "custom_vjp", "cond of custom_vjp")
