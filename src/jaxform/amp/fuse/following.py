"""Following a product's result through everything that reads it."""

from __future__ import annotations

import abc
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxform import Op
from jaxform._common.tables import place
from jaxform.graph import Node, Replacement, Value

from . import axes
from .constants import Constants

State = TypeVar("State")
# Gives the array for each of a replacement's operands.
Lookup = Callable[[Value], Array]
# Says why a product must stay as it is, if it must.
Objection = Callable[[Op], str | None]


class Miss(Exception):
    """The code is not provably the function that would replace it. The message says why."""


class Match(NamedTuple):
    """The operations that a fused one stands for, and the values between them that it skips."""

    kind: str
    nodes: Sequence[Node]
    skipped: Sequence[Value]
    replacements: Sequence[Replacement]


def is_float(value: Value) -> bool:
    return value.type.dtype in (jnp.float32, jnp.bfloat16, jnp.float16)


def is_idle(node: Node) -> bool:
    """Whether it gives its operand back, rounded at most."""
    name = node.op.primitive.name
    return name in axes.HINTS or (name == "convert_element_type" and is_float(node.outputs[0]))


def replacement(
    result: Value, operands: Iterable[Value], fn: Callable[[Lookup], Array], at: Node
) -> Replacement:
    distinct = list(dict.fromkeys(operands))

    def replace(*arrays: Array) -> Array:
        return fn(dict(zip(distinct, arrays, strict=True)).__getitem__).astype(result.type.dtype)

    return Replacement([result], distinct, replace, at)


class Follower(abc.ABC, Generic[State]):
    """Gives a state to each value that comes of a product, or raises `Miss`."""

    def __init__(self, product: Node, constants: Constants, objection: Objection) -> None:
        self.product, self.constants, self._objection = product, constants, objection
        self.nodes: list[Node] = []
        self.states: dict[Value, State] = {}

    @abc.abstractmethod
    def step(self, node: Node, given: Sequence[State | None]) -> State | None:
        """The state of a node's result, or None if a replacement gives that result."""

    @abc.abstractmethod
    def noun(self, state: State) -> str:
        """What a value is, in the plural."""

    def follow(self, start: State) -> None:
        pending, seen = [(self.product.index, self.product)], {self.product}
        while pending:
            _, node = heapq.heappop(pending)
            self.nodes.append(node)
            given = [self.states.get(v) for v in node.inputs]
            state = start if node is self.product else self.step(node, given)
            if state is None:
                continue
            (result,) = node.outputs
            if result.is_output:
                raise Miss(f"the {self.noun(state)} are returned, or leave a loop or a checkpoint")
            self.states[result] = state
            for reader in result.readers:
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(pending, (reader.index, reader))

    def check_product(self, node: Node) -> None:
        if reason := self._objection(node.op):
            raise Miss(reason)

    def refusal(self, node: Node) -> Miss:
        state = next(self.states[v] for v in node.inputs if v in self.states)
        name = node.op.name or node.op.primitive.name
        return Miss(f"the {self.noun(state)} go into {name} at {place(node.op.source)}")
