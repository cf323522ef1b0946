"""A body as a graph of values, seen through its calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform._compat import constructs

from ..model.program import Body, Op
from ..model.protocols import Handler
from . import replacing
from .nodes import Node, Replacement, Value

# Calls that share their bodies can stand for exponentially many operations.
_LARGEST_CALL = 4096


class Graph:
    """The dataflow of one body, in which `jit` boundaries do not count.

    Loops, branches, checkpoints, custom derivatives and other constructs are single nodes, and
    their bodies have graphs of their own. So are a `jit` that sets shardings or layouts, and a call
    of more than 4,096 operations.

    Args:
        body: The code.
        through: Says which calls of `jit` and `custom_jvp` to see through, in place of each `jit`.
            A replacement that reaches into a `custom_jvp` loses its rule. One that returns an
            argument as it is always stays a node.

    Attributes:
        nodes: The operations that an output or an effect depends on, in order.
        calls: The calls that it sees through, which are not among `nodes`.
        inputs: The body's arguments.
        outputs: Its results.
    """

    def __init__(self, body: Body, *, through: Callable[[Op], bool] | None = None) -> None:
        self._body, self._through = body, through
        self._all: list[Node] = []
        self._seen_through: set[Node] = set()
        self.inputs: Sequence[Value] = [Value(v.aval) for v in body.inputs]
        self.outputs: Sequence[Value] = self._add(body, self.inputs, ())
        self.calls: Sequence[Node] = [node for node in self._all if node in self._seen_through]
        for value in self.outputs:
            value.is_output = True
        needed, nodes = set(self.outputs), []
        for node in reversed(self._all):
            is_needed = node.op.effects or not needed.isdisjoint(node.outputs)
            if is_needed and node not in self._seen_through:
                nodes.append(node)
                needed.update(node.inputs)
        self.nodes: Sequence[Node] = nodes[::-1]
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                value.readers.append(node)

    def run(
        self,
        *args: ArrayLike,
        replace: Sequence[Replacement] = (),
        rules: Mapping[Node, Handler] | None = None,
    ) -> list[jax.Array]:
        """For `Transform.evaluate`: run the body, with some of its values replaced.

        What is then no longer needed is left out, and effects keep their order. A call stays whole
        unless a replacement reaches into it. If one does, the rest of the call runs in line.

        Args:
            *args: One array for each input.
            replace: The replacements. No two may have a result in common.
            rules: Rules for members of `nodes` and `calls`, as in `Body.run`. A rule does not
                apply to a node whose call stays whole.

        Raises:
            ValueError: If a replacement needs a value that is computed from its own results.
        """
        return replacing.run(self, args, replace, rules or {})

    def can_run(self, replace: Sequence[Replacement]) -> bool:
        """False if, through values or the order of effects, a replacement would wait for itself."""
        return not replacing.schedule(self, replace)[1]

    def _add(self, body: Body, inputs: Sequence[Value], calls: tuple[Node, ...]) -> list[Value]:
        by_var = {v: Value(v.aval, constant=x) for v, x in body.constants.items()}
        by_var.update(zip(body.inputs, inputs, strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[Value]:
            return [
                Value(v.aval, constant=v.val) if type(v) is Literal else by_var[v] for v in atoms
            ]

        for op in body.ops:
            node = Node(op, read(op.inputs), (), calls, len(self._all))
            self._all.append(node)
            if not self._see_through(node):
                node.outputs = [Value(v.aval, node) for v in op.outputs]
            by_var.update(zip(op.outputs, node.outputs, strict=True))
        return read(body.outputs)

    def _see_through(self, node: Node) -> bool:
        op = node.op
        if not _is_call(op) or _size(op) > _LARGEST_CALL:
            return False
        if not (self._through(op) if self._through else op.primitive.name == "jit"):
            return False
        node.outputs = self._add(op.bodies[0], node.inputs, (*node.calls, node))
        is_own = all(v.producer and v.producer.index > node.index for v in node.outputs)
        if op.primitive.name != "jit" and not is_own:  # Its rule is all that it does.
            del self._all[node.index + 1 :]
            return False
        self._seen_through.add(node)
        return True


def _is_call(op: Op) -> bool:
    if op.primitive.name == "jit":
        return constructs.is_plain_jit(op.params)
    return op.primitive.name == "custom_jvp_call"


_SIZES: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _size(call: Op) -> int:
    (body,) = call.bodies
    if body.jaxpr not in _SIZES:
        _SIZES[body.jaxpr] = sum(_size(op) if _is_call(op) else 1 for op in body.ops)
    return _SIZES[body.jaxpr]
