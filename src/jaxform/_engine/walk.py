"""Listing the operations of a program without running it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxform._compat import version

from . import staged
from .body import Body
from .boundary import Call
from .frame import Frame
from .op import Op
from .state import Cell
from .transform import Transform


def stage(fn: Callable[..., Any], *args: Any) -> Body:
    """The program of `fn(*args)`, for a tool that analyses or translates it.

    Nothing runs, and arguments may be `jax.ShapeDtypeStruct`s. The body's inputs are the arrays
    in `fn` and `args`, in the order of their leaves. Every other leaf is static.
    """
    return _stage(fn, args, floats=False)


def walk(fn: Callable[..., Any], *args: Any) -> Iterator[Op]:
    """Yield every operation of `fn(*args)`, each followed by those nested in it.

    Nothing runs, and arguments may be `jax.ShapeDtypeStruct`s. A function that is called twice
    is listed twice, and the body of a loop once. Derivative and batching rules are listed only
    where `fn` itself applies them.
    """
    return _descend(_stage(fn, args, floats=True))


def _stage(fn: Callable[..., Any], args: Sequence[Any], *, floats: bool) -> Body:
    version.warn_if_untested()
    with Call(fn, args, {}, floats=floats, boxes=floats, abstract=True) as call:
        return staged.stage_call(Frame.start(Transform(), Cell()), call)


def _descend(body: Body) -> Iterator[Op]:
    pending = list(reversed(body.ops))
    while pending:
        op = pending.pop()
        yield op
        for inner in reversed(op.bodies):
            pending.extend(reversed(inner.ops))
