"""Three ways to write a rule: as one operator, in JAX, or in JAX around an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from jaxform import Op
from jaxform._common.trees import PyTree

from .graph import Graph, Rule

# Runtimes have few kernels for the other integer types. Casting back wraps as JAX does.
_WIDER = {**dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32"), "uint32": "int64"}


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wider(dtype: np.dtype) -> np.dtype:
    return jnp.dtype(_WIDER[dtype.name]) if dtype.name in _WIDER else dtype


def signed(x: Array) -> Array:
    """Integers in the same order, in a type that runtimes rank. `unsigned` undoes it."""
    if x.dtype not in (jnp.uint32, jnp.uint64):
        return x.astype(wider(x.dtype))
    return (x ^ np.array(2 ** (8 * x.dtype.itemsize - 1), x.dtype)).astype(x.dtype.name[1:])


def unsigned(x: Array, dtype: DTypeLike) -> Any:
    x = x.astype(dtype)
    return signed(x).astype(dtype) if dtype in (jnp.uint32, jnp.uint64) else x


def keeping_nans(extreme: Callable[..., Any], *arrays: Array) -> Any:
    """A runtime's maximum may pass over a NaN, or turn -inf into the least finite number."""
    codes = (jnp.where(x != x, 2, x > -jnp.inf).astype(x.dtype) for x in arrays)
    code, result = extreme(*codes), extreme(*arrays)
    return jnp.where(code == 2, jnp.nan, jnp.where(code == 1, result, -jnp.inf))


def cast(g: Graph, x: str, before: DTypeLike, after: DTypeLike) -> str:
    return x if before == after else g.cast(x, after)


def widened(rule: Rule, *, result: Any = None) -> Rule:
    """Run a rule on widened operands. It gives their dtype, or else `result`."""

    def run(g: Graph, op: Op, *inputs: str) -> str:
        dtypes = [type_.dtype for type_ in op.in_types]
        output = rule(
            g, op, *(cast(g, x, t, wider(t)) for x, t in zip(inputs, dtypes, strict=True))
        )
        return cast(g, str(output), result or wider(dtypes[0]), op.out_types[0].dtype)

    return run


def operator(op_type: str, *, result: Any = None) -> Rule:
    return widened(lambda g, op, *inputs: g.node(op_type, *inputs), result=result)


def in_jax(fn: Callable[..., PyTree]) -> Rule:
    """`fn(op, *arrays)` does the same with simpler primitives."""
    return lambda g, op, *inputs: g.inline(lambda *xs: fn(op, *xs), op.in_types, *inputs)


emit_p = Primitive("onnx")
emit_p.def_abstract_eval(lambda *_, result, **__: result)


def emit(
    op_type: str, *args: Array, like: Any, indices: Sequence[int] = (), **attributes: object
) -> Any:
    """Use an ONNX operator in a JAX function. The `indices` among `args` are cast to int64."""
    result = jax.core.ShapedArray(like.shape, like.dtype)
    settings = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items())
    return emit_p.bind(
        *args, op_type=op_type, result=result, indices=tuple(indices), settings=settings
    )


def emitted(g: Graph, op: Op, *inputs: str) -> str:
    params = op.params
    operands = (g.cast(x, "int64") if i in params["indices"] else x for i, x in enumerate(inputs))
    count = 2 if params["op_type"] == "TopK" else 1  # Only its positions are wanted.
    output = g.node(params["op_type"], *operands, outputs=count, **dict(params["settings"]))[-1]
    is_int64 = params["op_type"] in ("ArgMax", "ArgMin", "TopK")
    return g.cast(output, params["result"].dtype) if is_int64 else output
