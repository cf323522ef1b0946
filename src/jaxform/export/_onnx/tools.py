"""Three ways to write a rule: as one operator, in JAX, or in JAX around an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxform import Op

from .graph import Graph, Rule

# Runtimes have few kernels for the other integer types. Casting back wraps as JAX does.
_WIDER = {**dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32"), "uint32": "int64"}


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wider(dtype: Any) -> Any:
    return jnp.dtype(_WIDER.get(dtype.name, dtype))


def cast(g: Graph, x: str, before: Any, after: Any) -> str:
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


def in_jax(fn: Callable[..., Any]) -> Rule:
    """`fn(op, *arrays)` does the same with simpler primitives."""
    return lambda g, op, *inputs: g.inline(lambda *xs: fn(op, *xs), op.in_types, *inputs)


emit_p = Primitive("onnx")
emit_p.def_abstract_eval(lambda *_, result, **__: result)


def emit(
    op_type: str, *args: Any, like: Any, indices: Sequence[int] = (), **attributes: Any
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
    output = g.node(params["op_type"], *operands, **dict(params["settings"]))
    is_int64 = params["op_type"] in ("ArgMax", "ArgMin")
    return g.cast(output, params["result"].dtype) if is_int64 else output
