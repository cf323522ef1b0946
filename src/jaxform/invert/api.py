"""`inverse`, `ildj` and `inverse_and_ildj`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxform import Program, stage
from jaxform._common import trees
from jaxform._common.functions import wrapping

from . import rules
from .cells import Cell, NonInvertibleError, is_whole, mask
from .custom import as_arrays
from .propagation import Node, Step

Function = Callable[..., Any]


def inverse(f: Function, *trace_args: Any) -> Function:
    """The function that takes the results of `f` back to its arguments.

    Args:
        f: A function of arrays or pytrees. What it closes over is known, and so are its own
            arrays if it is a module, and any keywords that are passed to the inverse.
        *trace_args: Example arguments, needed if they differ in shape from the results.

    Returns:
        A function of the results. It returns the argument, or a tuple if there are several.

    Raises:
        NonInvertibleError: When that is called, if an argument cannot be recovered.
    """
    return _inverting(f, trace_args, False, lambda values, shares: values)


def ildj(f: Function, *trace_args: Any, reduce_ildj: bool = True) -> Function:
    """The function that gives `log |det J|` of the inverse of `f`, at the results of `f`.

    With `reduce_ildj=False` it gives arrays shaped like the arguments, which add up to that.
    """
    return _inverting(f, trace_args, True, lambda values, shares: _reduced(shares, reduce_ildj))


def inverse_and_ildj(f: Function, *trace_args: Any, reduce_ildj: bool = True) -> Function:
    """`inverse` and `ildj` together, in one pass."""
    return _inverting(f, trace_args, True, lambda xs, shares: (xs, _reduced(shares, reduce_ildj)))


def _reduced(shares: Any, reduce: bool) -> Any:
    return sum(map(jnp.sum, trees.partition(shares)[0]), jnp.float32(0)) if reduce else shares


def _is_traced(x: Any) -> bool:
    return trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def _inverting(f: Function, examples: Sequence[Any], with_ildj: bool, finish: Function) -> Function:
    def run(f: Function, /, *given: Any, **kwargs: Any) -> Any:
        args = as_arrays(tuple(examples) or given)
        # A plain function, so that the arrays of a module are constants and not inputs.
        program = stage(functools.wraps(f, (), ())(lambda *xs: f(*xs, **kwargs)), *args)
        types = [v.aval for v in (*program.inputs, *program.outputs)]
        if with_ildj and any(jnp.issubdtype(t.dtype, jnp.complexfloating) for t in types):
            raise NonInvertibleError("A log-determinant needs real arguments and results.")
        outputs = [*map(Cell, _results(program, given))]
        found = rules.solve(program, [None] * len(program.inputs), outputs, ildj=with_ildj).inputs
        for node, path, var in zip(found, program.paths, program.inputs, strict=True):
            if not is_whole(node.cell) and var.aval.size:
                raise NonInvertibleError(_explain(f, node, path, var.aval))
        cells = [
            n.cell or Cell(jnp.zeros(t.shape, t.dtype)) for n, t in zip(found, types, strict=False)
        ]
        combine = trees.partition(args, _is_traced)[1]
        parts = ([c.value for c in cells], [c.shares if with_ildj else None for c in cells])
        return finish(*(combine(part)[0] if len(args) == 1 else combine(part) for part in parts))

    return wrapping(f, run, same_signature=False)


def _results(program: Program, given: Sequence[Any]) -> list[jax.Array]:
    arrays = trees.partition(as_arrays(given))[0]
    types = [v.aval for v in program.outputs]
    if [x.shape for x in arrays] != [type_.shape for type_ in types]:
        raise ValueError(
            f"The function's results have the shapes {[type_.shape for type_ in types]}, but its "
            f"inverse was given {[x.shape for x in arrays]}. If its arguments are shaped otherwise "
            "than its results, pass examples of them: inverse(f, *example_args)."
        )
    return [jnp.asarray(x, type_.dtype) for x, type_ in zip(arrays, types, strict=True)]


def _explain(f: Function, node: Node, path: str, type_: Any) -> str:
    missing = int((~mask(node.cell, type_.shape)).sum())
    what = path if missing == type_.size else f"{missing} of the {type_.size} elements of {path}"
    start = f"Cannot invert {getattr(f, '__name__', type(f).__name__)}: {what} stayed unknown."
    step = _blocker(node)
    if step is None or step.op is None:
        return f"{start} No result depends on it."
    op, unknown = step.op, sum(not is_whole(n.cell) for n in step.operands)
    why = f"{unknown} of its operands are unknown" if unknown > 1 else "it cannot be undone"
    types = ", ".join(type_.str_short(short_dtypes=True) for type_ in op.in_types)
    return (
        f"{start} It is blocked by {op.primitive.name}({types}), as {why}\n  at {op.source}\n"
        "If that part has an inverse, give it with jaxform.invert.custom_inverse."
    )


def _blocker(start: Node) -> Step | None:
    """The first operation after `start` whose results are all known, or else the last with any."""
    frontier, seen, partial = [start], {start}, None
    for node in frontier:
        for step in node.steps:
            if node not in step.operands or (step.is_entered and not step.is_taken):
                continue
            if step.op and step.results and all(is_whole(n.cell) for n in step.results):
                return step
            if step.op and any(n.cell for n in step.results):
                partial = step
            frontier += [n for n in step.results if n not in seen and not is_whole(n.cell)]
            seen.update(step.results)
    return partial
