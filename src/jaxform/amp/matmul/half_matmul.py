"""A matmul with half operands, whose derivatives of every order have them too.

JAX transposes a matmul into ones whose operand has the dtype of its result. So the matmul
itself returns float32, and a custom rule gives it tangent matmuls that return half.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Final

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
    """A function `bind(dtype, *operands)` that runs the matmul with a result in that dtype.

    Derivative rules outlive the trace, so it keeps the primitive and not the `Op`.
    """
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


def _halves(dtype: DTypeLike, x: Array, y: Array, *rest: Array) -> tuple[Array, ...]:
    """The operands with the two factors rounded. The rest, such as group sizes, are unchanged."""
    return lax.convert_element_type(x, dtype), lax.convert_element_type(y, dtype), *rest


def transposable(op: Op, dtype: np.dtype, *args: Array) -> jax.Array:
    """The matmul of a tangent, which must be a plain linear operation."""
    bind = _binder(op, is_tangent=True)
    return bind(dtype, *_halves(dtype, *args)).astype(jnp.float32)


def accumulating(op: Op, dtype: np.dtype, name: str, *args: Array) -> jax.Array:
    """The matmul of half operands, summed in float32. If `IN_HALF`, it is then rounded."""
    float32 = jnp.dtype(jnp.float32)
    bind = _binder(op)
    bind_tangent = _binder(op, is_tangent=True)
    out = dtype if name == IN_HALF else float32
    # Asked for a float32 result, XLA runs a whole convolution in float32.
    asked = out if op.primitive.name == "conv_general_dilated" else float32
    is_fenced = _is_fenced(op) and dtype == jnp.bfloat16

    def tangent(primals: Sequence[Array], tangents: Sequence[Array]) -> jax.Array:
        x, y, *rest = primals
        dx, dy, *_ = tangents
        terms = []
        if not isinstance(dx, SymbolicZero):
            terms.append(bind_tangent(dtype, dx, y, *rest).astype(out))
        if not isinstance(dy, SymbolicZero):
            terms.append(bind_tangent(dtype, x, dy, *rest).astype(out))
        return functools.reduce(operator.add, terms)

    def matmul(*halves: Array) -> jax.Array:
        return bind(asked, *halves).astype(out)

    def matmul_jvp(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[jax.Array, jax.Array]:
        # The bare primitive, unlike a call of `matmul`, is seen by checkpoint policies, so it
        # gives what they should save. XLA sums in float32 whichever it gives.
        result = bind(out, *map(lax.stop_gradient, primals))
        if is_fenced:
            result = axis_first(result)
        return computed(result, *primals), tangent(primals, tangents)

    # This gives the result its derivative back, so that a second derivative is in half too.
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
