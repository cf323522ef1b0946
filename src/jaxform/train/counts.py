"""Recognising a mean over a count that comes from the batch, such as its unmasked tokens.

Each part of a batch then divides by its share of the whole batch's count, and not by its own. So
the mean of the parts is the whole batch's value, whatever terms it has, and no part gives 0 / 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Source, Transform
from jaxform._common import primitives
from jaxform._common.functions import is_jaxs, unchanged
from jaxform._common.primitives import names
from jaxform.graph import Graph, Node, Replacement, Value

_SUMS = names("dot_general psum psum_invariant reduce_sum")
_MOVES = primitives.IDENTITIES | names("broadcast_in_dim convert_element_type reshape squeeze")
_LINEAR = _MOVES | names("add add_any concatenate neg psum psum_invariant reduce_sum stack sub")


class Counts:
    """The analysis of a loss function's body.

    Args:
        body: Its first output is the loss.
        split: The positions of the inputs that hold examples.
        shared: Those of the other inputs that are known before any part has run.

    Attributes:
        counts: The sums over the examples that something is divided by.
        doubt: A line at which the parts may be mis-weighted, if there is one.
    """

    def __init__(self, body: Body, split: Collection[int], shared: Collection[int]) -> None:
        self.graph = graph = Graph(
            body, through=lambda op: op.primitive.name == "jit" or is_jaxs(op)
        )
        self._varies = {graph.inputs[i] for i in split}
        self._shared = {graph.inputs[i] for i in shared}
        self._unknown = set(graph.inputs) - self._varies - self._shared
        self._totals: set[Value] = set()  # The scalars that come of several examples.
        self._made_of: dict[Value, frozenset[Value]] = {}  # The functions of counts alone.
        self._quotients: dict[Value, frozenset[Value]] = {}  # What is linear in a mean.
        self._doubts: dict[Value, Source] = {}
        for node in graph.nodes:
            self._follow(node)
        self.means = [v for v in graph.outputs if v in self._quotients and not v.type.shape]
        self.means = [v for v in dict.fromkeys(self.means) if v not in self._doubts]
        used = frozenset().union(*map(self._quotients.__getitem__, self.means))
        self.counts = [v for node in graph.nodes for v in node.outputs if v in used]
        self.doubt = self._doubts.get(graph.outputs[0])

    def _follow(self, node: Node) -> None:
        name, inputs, outputs = node.op.primitive.name, node.inputs, node.outputs
        if (node.op.effects and name not in _SUMS) or not self._unknown.isdisjoint(inputs):
            self._unknown.update(outputs)
        if self._varies.isdisjoint(inputs):
            return
        self._varies.update(outputs)
        doubt = next((self._doubts[v] for v in inputs if v in self._doubts), None)
        is_pure = self._is_of_counts(node)
        is_summary = name in primitives.REDUCTIONS | _SUMS or bool(node.op.bodies)
        if is_summary or not self._totals.isdisjoint(inputs):
            self._totals.update(v for v in outputs if is_pure or not v.type.shape)
        if name in _SUMS and not doubt and self._is_count(node):
            self._made_of[outputs[0]] = frozenset(outputs)
        elif is_pure:
            self._made_of[outputs[0]] = frozenset().union(
                *(self._made_of.get(v, ()) for v in inputs)
            )
        elif self._is_linear(node):
            found = [self._quotients[v] for v in inputs if v in self._quotients]
            found += [self._made_of[inputs[i]] for i in self._counted(node)]
            if found:
                self._quotients[outputs[0]] = frozenset().union(*found)
        elif self._couples(node):
            doubt = doubt or node.op.source
        if doubt:
            self._doubts.update(dict.fromkeys(outputs, doubt))

    def _is_of_counts(self, node: Node) -> bool:
        """Whether it is arithmetic on counts and constants, other than a ratio of counts."""
        name, varying = node.op.primitive.name, [v for v in node.inputs if v in self._varies]
        return (
            name in primitives.ELEMENTWISE | _MOVES
            and node.outputs[0] not in self._unknown
            and all(v in self._made_of for v in varying)
            and not (len(varying) == 2 and self._counted(node) and name != "select_n")
        )

    def _is_count(self, node: Node) -> bool:
        (result, *others), is_shared = node.outputs, node.op.primitive.name.startswith("psum")
        is_plain = is_shared or self._totals.isdisjoint(node.inputs)
        return is_plain and not (others or result.type.shape or result in self._unknown)

    def _counted(self, node: Node) -> list[int]:
        """The operands that must be the whole batch's: a divisor, or the test that guards one."""
        name, found = node.op.primitive.name, []
        if name == "div":
            found = [1]
        elif name == "mul":
            found = [i for i, v in enumerate(node.inputs) if self._is_reciprocal(v)]
        elif name == "select_n" and not self._quotients.keys().isdisjoint(node.inputs):
            found = [0]
        return [i for i in found if node.inputs[i] in self._made_of]

    def _is_reciprocal(self, value: Value) -> bool:
        if (node := _root(value).producer) is None:
            return False
        name = node.op.primitive.name
        is_power = name == "integer_pow" and node.op.params["y"] == -1
        return is_power or (name == "div" and node.inputs[0] not in self._varies)

    def _is_linear(self, node: Node) -> bool:
        """Whether its mean over the parts is its result for the whole batch."""
        name, inputs = node.op.primitive.name, node.inputs
        totals = [v for v in inputs if v in self._totals or v in self._quotients]
        if name in ("mul", "div"):
            if self._counted(node):
                return self._quotients.keys().isdisjoint(inputs)
            if name == "div" and _root(inputs[1]) in self._shared and _is_plain_sum(inputs[0]):
                return False  # It may be the whole batch's count, which each part would repeat.
            others = [v for v in inputs if v not in totals]
            if (name == "div" and inputs[1] in totals) or len(totals) > 1:
                return False
            is_weights = all(v.type.shape for v in totals)
            return is_weights or self._varies.isdisjoint(others)
        if name == "select_n":
            return bool(self._counted(node)) or inputs[0] not in totals
        is_spread = node.outputs[0].type.size > 1 and any(not v.type.shape for v in totals)
        return name in _LINEAR and not (is_spread and name not in ("stack", "concatenate"))

    def _couples(self, node: Node) -> bool:
        """Whether an operation that is not linear reads several examples' worth."""
        is_total = any(v in self._totals or v in self._quotients for v in node.inputs)
        return is_total or any(map(_divides_by_a_sum, node.op.bodies))

    def evaluate(self, args: Sequence[Array]) -> list[Array]:
        """This part's counts. Nothing else is computed."""
        known = dict(zip(self.graph.inputs, args, strict=True))
        return _evaluated(self.counts, known, _bound)

    def replacements(self, means: Sequence[Array], parts: int) -> Iterator[Replacement]:
        """For the outputs that are means, given the mean of each count over the parts."""
        # Guards such as `maximum(count, 1)` must see the whole batch's count.
        factors = {v: 1 if _is_averaged(v) else parts for v in self.counts}
        whole = {v: _as_count(x * factors[v], v) for v, x in zip(self.counts, means, strict=True)}

        def apply(node: Node, xs: list[Array]) -> Sequence[Array]:
            factor = 1
            for i in self._counted(node):
                (xs[i],) = _evaluated([node.inputs[i]], whole, _bound)
                if node.op.primitive.name != "select_n":
                    factor = max(map(factors.__getitem__, self._made_of[node.inputs[i]]))
            return [x * factor if factor > 1 else x for x in node.op.bind(*xs)]

        def replaced(output: Value, operands: Sequence[Value], *xs: Array) -> Array:
            return _evaluated([output], dict(zip(operands, xs, strict=True)), apply)[0]

        for output in self.means:
            nodes = _ancestors([output], self._quotients.__contains__)
            operands = [*{v: 0 for node in nodes for v in node.inputs if v not in self._quotients}]
            yield Replacement([output], operands, functools.partial(replaced, output, operands))


class Weigh(Transform):
    """Makes each part's means add up to the whole batch's. Each output must be a copy.

    Attributes:
        analyse: Gives a body's analysis, and the mean of each of its counts over the parts.
    """

    traces_floats: ClassVar[bool] = False

    analyse: Callable[[Body, Sequence[Array]], tuple[Counts, Sequence[Array]]]
    parts: int

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        counts, means = self.analyse(body, args)
        nodes = (*counts.graph.nodes, *counts.graph.calls)
        rules = {node: unchanged for node in nodes if node.op.bodies or node.op.has_lazy_rules}
        replace = list(counts.replacements(means, self.parts))
        return counts.graph.run(*args, replace=replace, rules=rules)


def _bound(node: Node, xs: list[Array]) -> Sequence[Array]:
    return node.op.bind(*xs)


def _as_count(x: Array, count: Value) -> Array:
    dtype = count.type.dtype
    return (jnp.round(x) if jnp.issubdtype(dtype, jnp.integer) else x).astype(dtype)


def _root(value: Value) -> Value:
    while value.producer and value.producer.op.primitive.name in _MOVES:
        value = value.producer.inputs[0]
    return value


def _is_plain_sum(value: Value) -> bool:
    node = _root(value).producer
    return node is not None and node.op.primitive.name in _SUMS and not value.type.shape


def _is_averaged(count: Value) -> bool:
    """Whether it is the sum in a `mean`, which does not grow with the batch."""
    terms = math.prod(count.producer.inputs[0].type.shape) if count.producer else 1
    constants = (n.inputs[1].constant for n in count.readers if n.op.primitive.name == "div")
    return any(x is not None and not jnp.ndim(x) and x == terms for x in constants)


def _divides_by_a_sum(body: Body) -> bool:
    """Whether the body, at any depth, divides by a scalar that it has added up."""
    sums: set[Var] = set()
    for op in body.ops:
        inputs = [v for v in op.inputs if type(v) is not Literal]
        if (
            op.primitive.name == "div"
            and inputs
            and op.inputs[1] is inputs[-1]
            and inputs[-1] in sums
        ):
            return True
        if _is_sum(op) or sums.intersection(inputs):
            sums.update(v for v in op.outputs if getattr(v.aval, "shape", None) == ())
    return any(_divides_by_a_sum(inner) for op in body.ops for inner in op.bodies)


def _is_sum(op: Op) -> bool:
    return op.primitive.name in _SUMS or any(_is_sum(x) for body in op.bodies for x in body.ops)


def _ancestors(values: Sequence[Value], is_followed: Callable[[Value], bool]) -> list[Node]:
    pending, found = list(values), set()
    while pending:
        value = pending.pop()
        if value.producer and value.producer not in found and is_followed(value):
            found.add(value.producer)
            pending += value.producer.inputs
    return sorted(found, key=lambda node: node.index)


def _evaluated(
    values: Sequence[Value],
    known: dict[Value, Array],
    apply: Callable[[Node, list[Array]], Sequence[Array]],
) -> list[Array]:
    for node in _ancestors(values, lambda v: v not in known):
        operands = [
            known[v] if v in known else jnp.asarray(v.constant, v.type.dtype) for v in node.inputs
        ]
        known.update(zip(node.outputs, apply(node, operands), strict=True))
    return [known[v] for v in values]
