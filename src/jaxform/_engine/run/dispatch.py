"""Handing one operation to its rule, and holding the rule to the operation's types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxform._compat import jaxprs, values

from ..model import errors
from ..model.box import Box, Operand, type_of
from ..model.program import Op
from ..model.protocols import Handler
from . import reach


def dispatch(op: Op, args: Sequence[Any], handler: Handler | None = None) -> list[Any]:
    """Apply `handler`, or else the transform's rule, or else the operation itself."""
    try:
        if handler is None and (method := reach.rule_for(op)) is not None:
            transform = op._frame.transform
            handler = getattr(transform, method)
            if op._construct is not None:
                op = op._but()
                op._claimed, op._unwraps = True, op.name in transform._rules.by_name
                if op._unwraps:
                    _refuse_if_derivative(op)
        if handler is None:
            results = op(*args)
            return results if op.primitive.multiple_results else [results]
        operands = [x if isinstance(x, Box) else values.as_array(x) for x in args]
        return _conform(op, handler, handler(op, *operands))
    except Exception as error:
        errors.locate(error, lambda: describe(op))
        raise


def describe(op: Op) -> str:
    name, site = f" {op.name!r}" if op.name else "", op._frame.site
    lines = [
        f"While applying {type(op._frame.transform).__name__} to "
        f"{op.primitive.name}{name}({values.format_types(op.in_types)})",
        f"  at {op.source}",
    ]
    if site.inside:
        lines.append(f"  inside {' > '.join(site.inside)}")
    if op.scope:
        lines.append(f"  in scope {op.scope}")
    return "\n".join(lines)


def check_operands(op: Op, args: Sequence[Operand]) -> None:
    got = [*map(type_of, args)]
    if len(got) != len(op.inputs) or not all(map(values.same_shape_and_dtype, got, op.in_types)):
        raise TypeError(
            f"The body of {op.primitive.name} takes ({values.format_types(op.in_types)}), "
            f"but op was called with ({values.format_types(got)})."
        )


def _refuse_if_derivative(op: Op) -> None:
    """JAX keeps a jitted function's name on its derivatives, but forgets its arguments' names."""
    if op.primitive.name != "jit" or not op._frame.site.enter(op._eqn).differentiated:
        return
    info = jaxprs.debug_info(op.params["jaxpr"])
    if info.arg_names is None or info.result_paths is None or op.backward:
        raise errors.UnsupportedError(
            f"There is a rule for named({op.name!r}), but JAX has already differentiated this "
            "call, so it is no longer that function. Apply the transform first: "
            "jax.grad(transform(fn))."
        )


def _conform(op: Op, handler: Handler, returned: Any) -> list[Operand]:
    outputs = op.outputs
    if outputs and len(outputs) == 1 and getattr(returned, "aval", None) is outputs[0].aval:
        return [returned]  # The usual case, by far.
    name = getattr(handler, "__qualname__", "").rpartition("<locals>.")[2]
    if outputs is None:  # Only the eager front end runs primitives that cannot infer types.
        return list(returned) if op.primitive.multiple_results else [returned]
    return conform(returned, op.out_types, f"The rule {name}")


def conform(returned: Any, types: Sequence[values.Type], who: str) -> list[Any]:
    """Check results against their types, and mend differences that are not the author's concern.

    Those are weak types, varying mesh axes and explicit shardings.
    """
    if returned is None:
        results = []
    else:
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(results) != len(types):
        got = "None" if returned is None else f"{len(results)} result(s)"
        raise TypeError(
            f"{who} returned {got}, but must return {len(types)}: ({values.format_types(types)})."
        )
    for index, (x, type_) in enumerate(zip(results, types, strict=True)):
        if isinstance(x, values.Tracer) and x.aval == type_:
            continue
        which = f" as result {index}" if len(types) > 1 else ""
        if not (isinstance(x, Box | bool | int | float | complex) or _has_type(x, type_)):
            raise TypeError(f"{who} returned {x!r}{which}, which is not an array or a Box.")
        got = type_of(x)
        if not values.same_shape_and_dtype(got, type_) and (
            isinstance(x, Box) or not _adapts(got, type_)
        ):
            raise TypeError(
                f"{who} returned {values.format_types([got])}{which}, but must return "
                f"{values.format_types([type_])}. Reshape or cast it to op.out_types, or return "
                "a Box that stands for an array of that type."
            )
        if not isinstance(x, Box):
            results[index] = values.coerce(values.as_array(x), type_)
    return results


def _has_type(x: object, type_: values.Type) -> bool:
    """True for arrays, and for the tokens and `float0` values that only JAX makes."""
    return values.is_array(x) or not values.is_array_type(type_) or hasattr(x, "dtype")


def _adapts(got: values.Type, wanted: values.Type) -> bool:
    """Whether a weakly typed value, such as `0.0`, would take the wanted dtype in JAX."""
    unified = values.unify(got, wanted) if getattr(got, "weak_type", False) else None
    return unified is not None and unified.dtype == wanted.dtype
