"""The parts of a `Graph`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from jaxform._compat import values

from ..model.program import Body, Op


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Value:
    """One array of a `Graph`. It is the same object inside and outside a call.

    Attributes:
        type: Its type, with `shape` and `dtype`.
        producer: The node that computes it, or None for an input or a constant.
        readers: The nodes that take it, each once, in order.
        constant: The array itself, if it is a literal or the code closes over it. That may be
            a tracer of an outer transformation.
        is_output: Whether the body returns it.
    """

    type: jax.core.ShapedArray
    producer: Node | None = None
    constant: ArrayLike | None = None
    readers: list[Node] = dataclasses.field(default_factory=list)
    is_output: bool = False

    def __repr__(self) -> str:
        return f"Value({values.format_types([self.type])})"


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operation of a `Graph`. A function that is called twice has two nodes for each.

    Attributes:
        op: The operation.
        inputs: Its operands.
        outputs: Its results.
        calls: The calls around it that the graph sees through, outermost first.
        index: Its place in the order of execution.
    """

    op: Op
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    calls: tuple[Node, ...]
    index: int

    def __repr__(self) -> str:
        return f"Node({self.op!r})"


class Replacement(NamedTuple):
    """Another way to compute some values of a `Graph`.

    Attributes:
        results: The values to replace.
        operands: The values that `fn` takes.
        fn: Gives an array for each of `results`, of the same type.
        at: The node whose source line and scopes the new code gets. By default, the producer of
            the first result.
    """

    results: Sequence[Value]
    operands: Sequence[Value]
    fn: Callable[..., ArrayLike | Sequence[ArrayLike]]
    at: Node | None = None


class Wired(Protocol):
    """A `Graph`. `_all` has calls before their contents, and dead code too."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    _all: list[Node]
    _body: Body
