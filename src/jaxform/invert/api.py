"""`inverse`, `ildj` and `inverse_and_ildj`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxform import Program, stage
from jaxform._common import flags, promotion, trees
from jaxform._common.functions import wrapping
from jaxform._common.trees import PyTree

from . import rules
from .cells import Cell, NonInvertibleError, as_arrays, is_real, is_whole
from .failures import explain

Function = Callable[..., PyTree]


def inverse(f: Function, *trace_args: PyTree) -> Function:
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
    flags.check(reduce_ildj=reduce_ildj)
    return _inverting(f, trace_args, True, lambda values, shares: _reduced(shares, reduce_ildj))


def inverse_and_ildj(f: Function, *trace_args: PyTree, reduce_ildj: bool = True) -> Function:
    """`inverse` and `ildj` together, in one pass."""
    flags.check(reduce_ildj=reduce_ildj)
    return _inverting(f, trace_args, True, lambda xs, shares: (xs, _reduced(shares, reduce_ildj)))


@promotion.standard()
def _reduced(shares: Any, reduce: bool) -> Any:
    return sum(map(jnp.sum, trees.partition(shares)[0]), jnp.float32(0)) if reduce else shares


def _is_traced(x: object) -> bool:
    return trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def _inverting(f: Function, examples: Sequence[Any], with_ildj: bool, finish: Function) -> Function:
    def run(f: Function, /, *arguments: Any, **kwargs: PyTree) -> Any:
        arguments = jax.tree.map(
            lambda y: jnp.asarray(y) if type(y) is int else y, as_arrays(arguments)
        )
        args = as_arrays(tuple(examples)) or arguments
        # A plain function, so that the arrays of a module are constants and not inputs.
        plain = functools.wraps(f, (), ())(lambda *xs: f(*xs, **kwargs))
        program = stage(plain, *args)
        if not examples and (wider := _widened(arguments, program)):
            program = stage(plain, *(args := wider))
        types = [v.aval for v in (*program.inputs, *program.outputs)]
        if with_ildj and any(jnp.issubdtype(t.dtype, jnp.complexfloating) for t in types):
            raise NonInvertibleError("A log-determinant needs real arguments and results.")
        outputs = [*map(Cell, _results(program, arguments))]
        solved = rules.solve(program, [None] * len(program.inputs), outputs, ildj=with_ildj).inputs
        for node, path, var in zip(solved, program.paths, program.inputs, strict=True):
            if not is_whole(node.cell) and var.aval.size:
                raise NonInvertibleError(explain(f, node, path, var.aval))
        sizes = [sum(v.aval.size for v in atoms) for atoms in (program.inputs, program.outputs)]
        if with_ildj and sizes[0] != sizes[1]:
            raise NonInvertibleError(
                f"The function takes {sizes[0]} number(s) to {sizes[1]}, so it has no determinant."
            )
        cells = [
            n.cell or Cell(jnp.zeros(t.shape, t.dtype)) for n, t in zip(solved, types, strict=False)
        ]
        combine = trees.partition(args, _is_traced)[1]
        parts = ([c.value for c in cells], [c.shares if with_ildj else None for c in cells])
        return finish(*(combine(part)[0] if len(args) == 1 else combine(part) for part in parts))

    return wrapping(f, run, same_signature=False)


def _widened(arguments: Any, program: Program) -> Any:
    """Integers that stand for floating-point results, as floats. None if there are none."""
    arrays, combine = trees.partition(arguments)
    dtypes = [v.aval.dtype for v in program.outputs]
    if len(arrays) != len(dtypes):
        return None
    pairs = zip(arrays, dtypes, strict=True)
    new = [
        y.astype(t) if is_real(jnp.zeros((), t)) and y.dtype.kind in "iu" else y for y, t in pairs
    ]
    return combine(new) if any(map(operator.is_not, new, arrays)) else None


def _keys(tree: PyTree) -> list[list[Any]]:
    """The dictionary keys that lead to each array."""
    paths = (path for path, x in jax.tree.leaves_with_path(tree) if _is_traced(x))
    return [[k.key for k in path if isinstance(k, jax.tree_util.DictKey)] for path in paths]


def _results(program: Program, arguments: Sequence[Any]) -> list[jax.Array]:
    arrays = trees.partition(arguments)[0]
    types = [v.aval for v in program.outputs]
    wanted = _keys(program.unflatten([jax.ShapeDtypeStruct((), bool)] * len(types)))
    if len(arrays) == len(types) and _keys(arguments) != wanted:
        raise ValueError(
            f"The function's results have the keys {wanted}, but its inverse was given "
            f"{_keys(arguments)}. If its arguments are structured otherwise than its results, pass "
            "examples of them: inverse(f, *example_args)."
        )
    if [x.shape for x in arrays] != [type_.shape for type_ in types]:
        raise ValueError(
            f"The function's results have the shapes {[type_.shape for type_ in types]}, but its "
            f"inverse was given {[x.shape for x in arrays]}. If its arguments are shaped otherwise "
            "than its results, pass examples of them: inverse(f, *example_args)."
        )
    return [jnp.asarray(x, type_.dtype) for x, type_ in zip(arrays, types, strict=True)]
