"""Listing the operations of a program without running it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxform._compat import version
from jaxform._compat.values import PyTree

from ..model.box import Operand
from ..model.frame import Frame
from ..model.program import Body, Op
from ..model.state import StateCell
from ..run import interpreter
from . import front_ends
from .boundary import UserCall
from .depth import headroom
from .transform import Transform


class Program(Body):
    """The body of a whole function, with what was flattened to make it. `stage` returns one.

    Attributes:
        arguments: The value that was given for each input.
    """

    arguments: Sequence[Any]
    _rebuild: Callable[[Sequence[Any]], Any]

    def unflatten(self, outputs: Sequence[PyTree]) -> Any:
        """The function's results, with these leaves for the outputs.

        If the function changes a Flax NNX argument, the new values are outputs too, after
        those of the results. They are left out here.
        """
        return self._rebuild(outputs)


def stage(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """The program of `fn(*args)`, for a tool that analyses or translates it.

    Nothing runs, and arguments may be `jax.ShapeDtypeStruct`s. The inputs are the arrays in `fn`
    and `args`, in the order of their leaves. Every other leaf is static.
    """
    return _stage(fn, args, floats=False)


def walk(fn: Callable[..., PyTree], *args: PyTree) -> Iterator[Op]:
    """Yield every operation of `fn(*args)`, each followed by those nested in it.

    Nothing runs, and arguments may be `jax.ShapeDtypeStruct`s. A function that is called twice
    is listed twice, and the body of a loop once. Derivative and batching rules are listed only
    where `fn` itself applies them.
    """
    return _descend(_stage(fn, args, floats=True))


def _stage(fn: Callable[..., PyTree], args: Sequence[Operand], *, floats: bool) -> Program:
    version.warn_if_unsupported()
    with headroom(), UserCall(fn, args, {}, floats=floats, boxes=floats, abstract=True) as call:
        body = front_ends.stage_call(Frame.start(interpreter, Transform(), StateCell()), call)
    program = Program.__new__(Program)
    vars(program).update(vars(body), arguments=call.inputs, _rebuild=call.results_only)
    return program


def _descend(body: Body) -> Iterator[Op]:
    pending = list(reversed(body.ops))
    while pending:
        op = pending.pop()
        yield op
        for inner in reversed(op.bodies):
            pending.extend(reversed(inner.ops))
