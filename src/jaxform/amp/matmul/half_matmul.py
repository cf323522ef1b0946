"""A matmul with half operands, whose derivatives of every order have them too.

JAX transposes a matmul into ones whose operand has the dtype of its result. So the matmul
itself returns float32, and a custom rule gives it tangent matmuls that return half.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxform import Op
from jaxform._common.functions import axis_first
from jaxform._compat.kernels import CPU_TRANSPOSES_BFLOAT16

from . import fences, fp8
from .transposing import TangentMatmul

# The names of the calls, which tell a report how the result is stored.
IN_HALF: Final = "half_matmul"
LOGITS: Final = "half_logits"
TOTAL: Final = "half_total"
NAMES: Final = IN_HALF, LOGITS, TOTAL, fp8.NAME


def _is_fenced(op: Op) -> bool:
    return op.primitive is lax.dot_general_p and fences.are_needed(op.params["dimension_numbers"])


def _binder(op: Op, *, is_tangent: bool = False) -> Callable[..., jax.Array]:
    """Rules outlive the trace, so they keep the primitive and not the `Op`."""
    primitive, params = op.primitive, op.params

    def bind(dtype: DTypeLike, *args: jax.Array, **changes: object) -> jax.Array:
        changes |= {"precision": None, "preferred_element_type": dtype}
        return primitive.bind(*args, **{**params, **changes})

    def fenced(dtype: DTypeLike, x: jax.Array, y: jax.Array) -> jax.Array:
        if x.dtype != jnp.bfloat16 or (dtype == jnp.bfloat16 and CPU_TRANSPOSES_BFLOAT16):
            return bind(dtype, x, y)
        if is_tangent:
            return TangentMatmul(params["dimension_numbers"], params["out_sharding"])(x, y)[0]
        matmul = lambda x, y, numbers: bind(dtype, x, y, dimension_numbers=numbers)
        return fences.dot(matmul, x, y, params["dimension_numbers"])

    return fenced if _is_fenced(op) else bind


def _halves(dtype: DTypeLike, x: Array, y: Array, *rest: Any) -> tuple[Any, ...]:
    return lax.convert_element_type(x, dtype), lax.convert_element_type(y, dtype), *rest


def transposable(op: Op, dtype: np.dtype, *args: Any) -> jax.Array:
    """The matmul of a tangent, which must be a plain linear operation."""
    return _binder(op, is_tangent=True)(dtype, *_halves(dtype, *args)).astype(jnp.float32)


def accumulating(op: Op, dtype: np.dtype, name: str, *args: Any) -> jax.Array:
    """The matmul of half operands, summed in float32. If `IN_HALF`, it is then rounded."""
    bind, float32 = _binder(op), jnp.dtype(jnp.float32)
    bind_tangent = _binder(op, is_tangent=True)
    out = dtype if name == IN_HALF else float32
    # Asked for a float32 result, XLA runs a whole convolution in float32.
    asked = out if op.primitive.name == "conv_general_dilated" else float32
    is_fenced = _is_fenced(op) and dtype == jnp.bfloat16

    def tangent(primals: Sequence[Array], tangents: Sequence[Array]) -> jax.Array:
        (x, y, *rest), (dx, dy, *_) = primals, tangents
        first, *second = (
            bind_tangent(dtype, a, b, *rest).astype(out)
            for a, b in ((dx, y), (x, dy))
            if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
        )
        return sum(second, first)

    def matmul(*halves: Any) -> jax.Array:
        return bind(asked, *halves).astype(out)

    def matmul_jvp(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[jax.Array, jax.Array]:
        # The bare primitive, unlike a call of `matmul`, is seen by checkpoint policies, so it
        # gives what they should save. XLA sums in float32 whichever it gives.
        result = bind(out, *map(lax.stop_gradient, primals))
        result = axis_first(result) if is_fenced else result
        return computed(result, *primals), tangent(primals, tangents)

    @jax.custom_jvp
    def computed(result: jax.Array, *halves: Array) -> jax.Array:
        return result

    def computed_jvp(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[jax.Array, jax.Array]:
        return computed(*primals), tangent(primals[1:], tangents[1:])

    computed.defjvp(computed_jvp, symbolic_zeros=True)
    matmul.__name__ = matmul.__qualname__ = name
    call = jax.custom_jvp(matmul)
    call.defjvp(matmul_jvp, symbolic_zeros=True)
    return call(*_halves(dtype, *args))
