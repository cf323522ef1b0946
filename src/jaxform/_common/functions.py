"""The functions that transformations are given, and those that they return."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jaxform import Box, Op, Transform
from jaxform._common.trees import PyTree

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
