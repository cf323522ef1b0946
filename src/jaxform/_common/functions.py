"""The functions that transformations are given, and those that they return."""

import contextlib
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxform import Body, Box, Op, Transform
from jaxform._common.trees import PyTree
from jaxform.graph import Graph, Node

# A function from arrays to a list of them.
Flat = Callable[..., Sequence[jax.Array]]
R = TypeVar("R")

_UNCHANGED = Transform()


def of_some(
    fn: Callable[..., R], args: Sequence[jax.Array | None], indices: Sequence[int]
) -> Callable[..., R]:
    """`fn` as a function of the arguments with these indices. The others stay as they are."""

    def partial(*some: jax.Array) -> R:
        new = dict(zip(indices, some, strict=True))
        return fn(*(new.get(i, x) for i, x in enumerate(args)))

    return partial


def mended(is_needed: jax.Array, mend: Callable[[R], R], values: R) -> R:
    """`mend(values)` if that is needed, and otherwise `values`.

    XLA's GPU compiler replicates the results of a `lax.cond` on a boolean over the whole mesh. It
    keeps the shardings of a `lax.switch` whose index is not a converted boolean.
    """
    index = jax.lax.select(is_needed, np.int32(1), np.int32(0))
    return jax.lax.switch(index, [lambda same: same, mend], values)


def listed(results: jax.Array | Box | Sequence[jax.Array | Box]) -> Sequence[jax.Array | Box]:
    """An operation's results, whether it has one or several."""
    return results if isinstance(results, Sequence) else [results]


def axis_first(x: jax.Array) -> jax.Array:
    """The identity. Under `vmap`, its result has the mapped axis first, as a fused operation's has.

    Once JAX has staged a mapped function with a custom derivative, it assumes that the rule's
    results have that axis where the function's have it. If not, it silently transposes them.
    """
    type_ = jax.typeof(x)
    if not getattr(type_, "ndim", 0) or type_.dtype == jax.dtypes.float0:
        return x
    return jax.lax.transpose_p.bind(x, permutation=tuple(range(type_.ndim)))


def varied(tangents: Sequence[jax.Array | SymbolicZero]) -> tuple[int, ...]:
    """The indices of the tangents that are not known to be zero."""
    is_zero = lambda t: isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0
    return tuple(i for i, tangent in enumerate(tangents) if not is_zero(tangent))


def with_derivative_of(reference: Flat, fn: Flat) -> Flat:
    """`fn`, except that `reference`, which gives the same values, is what is differentiated."""

    @jax.custom_jvp
    def same_values(*args: jax.Array) -> list[jax.Array]:
        return [*map(axis_first, fn(*args))]

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
        indices = varied(tangents)
        point, direction = ([xs[i] for i in indices] for xs in (primals, tangents))
        flat = of_some(lambda *args: list(reference(*args)), primals, indices)
        return jax.tree.map(axis_first, jax.jvp(flat, point, direction))

    same_values.defjvp(jvp, symbolic_zeros=True)
    return same_values


def wrapping(fn: Any, call: Callable[..., Any], *, same_signature: bool = True) -> Any:
    """A function that does `call(fn, *args, **kwargs)`. It is a pytree if `fn` is one."""
    if not callable(fn):
        raise TypeError(f"Expected a function, but got {fn!r}.")
    if not jax.tree_util.all_leaves([fn]):
        return jax.tree_util.Partial(call, fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> Any:
        return call(fn, *args, **kwargs)

    if not same_signature:
        del wrapped.__wrapped__
    return wrapped


def unchanged(op: Op, *args: jax.Array | Box) -> jax.Array | Sequence[jax.Array]:
    """A rule that leaves an operation's bodies and lazy rules as they are."""
    return op.using(_UNCHANGED)(*op.unbox(*args))


def values_of(body: Body) -> Graph:
    """A graph that also sees through `custom_jvp`. It is for analysis, and not to be run."""
    return Graph(body, through=lambda _: True)


def in_scopes(nodes: Sequence[Node]) -> contextlib.AbstractContextManager[object]:
    """The named scopes of some nested operations, which `keep` and the reports go by."""
    scope = "/".join(filter(None, (node.op.local_scope for node in nodes)))
    return jax.named_scope(scope) if scope else contextlib.nullcontext()


def is_jaxs(op: Op) -> bool:
    """Whether a named call is to JAX's own function, and not to a user's of the same name."""
    jaxpr = op.bodies[0].jaxpr
    origin = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename or ""
    return origin.startswith(tuple(jax.__path__))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the nearest caller outside JAX and jaxform."""
    frames = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe())), 1)
    packages = (
        (level, frame.f_globals.get("__name__", "").partition(".")[0]) for level, frame in frames
    )
    level = next((level for level, name in packages if name not in ("jax", "jaxform")), 1)
    warnings.warn(message, category, stacklevel=level)
