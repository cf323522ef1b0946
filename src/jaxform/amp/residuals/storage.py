"""The checkpoint policy, and the boxes and identities that control what is written to memory."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.typing import DTypeLike

from jaxform import Box, markers
from jaxform._analysis import families
from jaxform._analysis.matmuls import MATMULS
from jaxform._common.functions import Flat

_STORED = "autocast"
# The totals of rows this long take little room beside their terms.
_LONG_ROW = 16


def stored(x: jax.Array) -> jax.Array:
    """Mark a value that the backward pass keeps, if it needs it, and never computes again."""
    return x if jnp.iscomplexobj(x) else checkpoint_name(x, _STORED)


def stored_operand(half: jax.Array) -> jax.Array:
    """`stored`, for a matmul's operand. Unlike a name, a copy can be transposed. It is free."""
    return lax.copy_p.bind(half)


def is_long_sum(operand: jax.core.ShapedArray, axes: Sequence[int]) -> bool:
    terms = math.prod(operand.shape[axis] for axis in axes)
    return not isinstance(terms, int) or terms >= _LONG_ROW


def _is_saved(primitive: Primitive, *types: ShapedArray, **params: object) -> bool:
    """The checkpoint policy: whether the backward pass keeps an operation's results."""
    if any(jnp.issubdtype(type_.dtype, jnp.complexfloating) for type_ in types):
        return False  # JAX fails where a checkpoint stores a complex result.
    if primitive.name == "name":
        return params["name"] == _STORED
    if primitive.name == "reduce_sum":
        # A row's total takes little room, and with it the rest fuses into its readers. Not so a
        # maximum: its derivative needs it to equal an element that may have been recomputed.
        return is_long_sum(types[0], typing.cast(Sequence[int], params["axes"]))
    if primitive.name == "stop_gradient":  # The peak of a softmax, which has no such derivative.
        return types[0].shape[-1:] == (1,)
    if primitive.name == "copy":
        return types[0].dtype in (jnp.bfloat16, jnp.float16)
    if primitive.name == "custom_jvp_call":  # In a checkpoint, it is cheap or a half matmul.
        function = typing.cast(ClosedJaxpr, params["call_jaxpr"])
        return any(eqn.primitive.name in MATMULS for eqn in function.eqns)
    return primitive.name not in families.CHEAP


def _is_saved_or_sign(primitive: Primitive, *types: ShapedArray, **params: object) -> bool:
    return primitive.name == "gt" or _is_saved(primitive, *types, **params)


POLICIES = _is_saved, _is_saved_or_sign
checkpoint = functools.partial(jax.checkpoint, policy=_is_saved)
# For a region whose derivative needs only signs, which take less room than its half input.
checkpoint_signs = functools.partial(jax.checkpoint, policy=_is_saved_or_sign)


def as_it_is(region: Flat) -> Flat:
    """For a region that needs no checkpoint, and is one only to be shared with its equals."""
    return region


def cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`astype`, also for the operand of a `reshard` that is taking it to another kind of mesh."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or jax.sharding.get_abstract_mesh().empty:
        return x.astype(dtype)
    with jax.sharding.use_abstract_mesh(mesh):
        return x.astype(dtype)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A cast that XLA cannot skip for readers that widen the result again."""
    return lax.optimization_barrier(x.astype(dtype))


class HeldInHalf(Box):
    """A float32 value that is held in half, so that it is half where a checkpoint takes it in."""

    half: jax.Array

    @property
    def type(self) -> ShapedArray:
        return jax.typeof(self.half).update(dtype=jnp.dtype(jnp.float32))

    @functools.cached_property
    def _in_float32(self) -> jax.Array:
        """One cast serves all the readers in a trace, so their cotangents add up in float32."""
        return cast(self.half, jnp.float32)

    def materialize(self) -> jax.Array:
        return self._in_float32


class Upcast(Box):
    """A float32 copy of a half array. Its value is read from `half`, and its tangent from `exact`.

    So the backward pass keeps only `half`, and cotangents still add up in float32.
    """

    half: jax.Array
    exact: jax.Array

    @property
    def type(self) -> jax.core.ShapedArray:
        return jax.typeof(self.exact)

    def materialize(self) -> jax.Array:
        return _upcast(self.half, self.exact)


@jax.custom_jvp
def _upcast(half: jax.Array, exact: jax.Array) -> jax.Array:
    return cast(half, jnp.float32)


_upcast.defjvp(lambda primals, tangents: (cast(primals[0], jnp.float32), tangents[1]))


def held_in_half(dtype: DTypeLike, x: jax.Array) -> HeldInHalf:
    return HeldInHalf(cast(x, dtype))


@jax.custom_jvp
def written(x: jax.Array) -> jax.Array:
    """The identity. Unless it is differentiated, XLA must read `x` from memory."""
    return lax.optimization_barrier(x)


written.defjvp(lambda primals, tangents: (*primals, *tangents))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def half_relu(dtype: DTypeLike, x: jax.Array) -> jax.Array:
    """A rounded ReLU. The backward pass keeps its result, and has no need of its operand."""
    return rounded(jnp.maximum(x, 0), dtype)


@half_relu.defjvp
def _half_relu_jvp(
    dtype: DTypeLike, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    half = stored(half_relu(dtype, *primals))
    tangent = tangents[0].astype(dtype)
    return half, lax.select(half > 0, tangent, jnp.zeros_like(tangent))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_half_cotangent(dtype: DTypeLike, x: jax.Array) -> jax.Array:
    """The identity. Its cotangent is written to memory in half."""
    return x


@with_half_cotangent.defjvp
def _with_half_cotangent_jvp(
    dtype: DTypeLike, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    return x, rounded(tangent, dtype).astype(tangent.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def softmax_logits(axes: tuple[int, ...], dtype: DTypeLike, logits: jax.Array) -> jax.Array:
    """The identity. The backward pass keeps each row's peak, and the offsets from it in half.

    An offset is precise where it is small, which is where the probability is large.
    """
    return logits


@softmax_logits.defjvp
def _softmax_logits_jvp(
    axes: tuple[int, ...], dtype: DTypeLike, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    (logits,), (tangent,) = primals, tangents
    peak = jnp.max(lax.stop_gradient(logits), axes, keepdims=True, initial=-jnp.inf)
    peak = stored(jnp.where(jnp.isfinite(peak), peak, 0.0))
    lowest = float(jnp.finfo(dtype).min)  # An offset must stay finite in half, even under a mask.
    offsets = stored(jnp.maximum(logits - peak, lowest).astype(dtype))
    rebuilt = peak + offsets.astype(logits.dtype)
    return markers.stand_in(logits, rebuilt), tangent
