"""Recognising a mean over a count that comes from the batch, such as its unmasked tokens."""

from __future__ import annotations

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Source
from jaxform._common import primitives
from jaxform._common.functions import is_jaxs
from jaxform._common.primitives import names
from jaxform.graph import Graph, Node, Value

from . import examples

_SUMS = names("dot_general psum psum_invariant reduce_sum")
_MOVES = primitives.IDENTITIES | names("broadcast_in_dim convert_element_type reshape squeeze")
_LINEAR = _MOVES | names("add add_any concatenate neg psum psum_invariant reduce_sum stack sub")
_ARITHMETIC = (primitives.ELEMENTWISE | _MOVES) - names("rsqrt sqrt")


class Counts:
    """The analysis of a loss function's body.

    Args:
        body: Its first output is the loss.
        split: The positions of the inputs that hold examples.
        shared: Those of the other inputs that are known before any part has run.

    Attributes:
        size: The number of examples.
        varies: What comes of the examples, or is drawn for each.
        made_of: The values that are functions of counts alone, each with those counts.
        quotients: The same for the values that are linear in a division by one of those.
        means: The outputs among them.
        counts: The sums over the examples that the means divide by.
        doubt: A line at which the parts' losses may be mis-weighted, if there is one.
        aux_doubt: One at which another output is made from a mean, and is not linear in it.
    """

    def __init__(self, body: Body, split: Collection[int], shared: Collection[int]) -> None:
        self.graph = graph = Graph(body, through=lambda op: op.kind == "call" or is_jaxs(op))
        self.varies = {graph.inputs[i] for i in split}
        self.size: int = next((v.type.shape[0] for v in self.varies), 1)
        self.made_of: dict[Value, frozenset[Value]] = {}
        self.quotients: dict[Value, frozenset[Value]] = {}
        self._axes = dict.fromkeys(self.varies, 0)
        self._shared = {graph.inputs[i] for i in shared}
        self._unknown = set(graph.inputs) - self.varies - self._shared
        self._totals: set[Value] = set()  # The scalars that come of several examples.
        self._doubts: dict[Value, Source] = {}
        self._bent: dict[Value, Source] = {}
        for node in graph.nodes:
            if node.outputs:
                self._follow(node)
        scalars = [v for v in dict.fromkeys(graph.outputs) if not v.type.shape]
        self.means = [v for v in scalars if v in self.quotients and v not in self._doubts]
        used = frozenset().union(*map(self.quotients.__getitem__, self.means))
        self.counts = [v for node in graph.nodes for v in node.outputs if v in used]
        self.doubt = self._doubts.get(graph.outputs[0])
        self.aux_doubt = next((self._bent[v] for v in scalars if v in self._bent), None)

    def _follow(self, node: Node) -> None:
        name, inputs, outputs = node.op.primitive.name, node.inputs, node.outputs
        is_impure = node.op.effects and name not in _SUMS | primitives.EXCHANGES
        if is_impure or not self._unknown.isdisjoint(inputs):
            self._unknown.update(outputs)
        if self.varies.isdisjoint(inputs):
            if any(map(_is_key, inputs)) and outputs[0].type.shape[:1] == (self.size,):
                self.varies.add(outputs[0])
                self._axes[outputs[0]] = 0
            return
        if examples.is_one(node, self._axes):
            self._unknown.update(outputs)
            return
        self.varies.update(outputs)
        is_summed = examples.is_summed(node, self._axes)
        if not is_summed and (axis := examples.axis_after(node, self._axes)) is not None:
            self._axes[outputs[0]] = axis
        is_summary = name in primitives.REDUCTIONS | _SUMS or bool(node.op.bodies)
        if is_summary or not self._totals.isdisjoint(inputs):
            is_spread = self._is_of_counts(node) and not is_summary
            self._totals.update(v for v in outputs if is_spread or not v.type.shape)
        doubt, bent = (
            next((d[v] for v in inputs if v in d), None) for d in (self._doubts, self._bent)
        )
        if not self._classify(node, is_summed and not doubt):
            doubt = doubt or node.op.source
            bent = bent or (None if self.quotients.keys().isdisjoint(inputs) else node.op.source)
        self._doubts.update(dict.fromkeys(outputs, doubt) if doubt else {})
        self._bent.update(dict.fromkeys(outputs, bent) if bent else {})

    def _classify(self, node: Node, is_summed: bool) -> bool:
        """False if it makes the examples depend on each other, in a way that is not followed."""
        inputs, result = node.inputs, node.outputs[0]
        if self._is_count(node, is_summed):
            self.made_of[result] = frozenset([result])
        elif self._is_of_counts(node):
            self.made_of[result] = frozenset().union(*(self.made_of.get(v, ()) for v in inputs))
        elif self._is_linear(node):
            found = [self.quotients[v] for v in inputs if v in self.quotients]
            found += [self.made_of[inputs[i]] for i in self.counted(node)]
            if found:
                self.quotients[result] = frozenset().union(*found)
        else:
            is_total = any(v in self._totals or v in self.quotients for v in inputs)
            is_looked_up = node.op.primitive.name == "gather" and inputs[0] in self.made_of
            return not (is_total or is_looked_up or _divides_by_a_sum(node.op))
        return True

    def _is_of_counts(self, node: Node) -> bool:
        """Whether it is arithmetic on counts and constants, other than a ratio of counts."""
        name, varying = node.op.primitive.name, [v for v in node.inputs if v in self.varies]
        return (
            name in _ARITHMETIC
            and node.outputs[0] not in self._unknown
            and all(v in self.made_of for v in varying)
            and not (len(varying) == 2 and self.counted(node) and name != "select_n")
        )

    def _is_count(self, node: Node, is_summed: bool) -> bool:
        name, (result, *others) = node.op.primitive.name, node.outputs
        if others or result in self._unknown or not self.quotients.keys().isdisjoint(node.inputs):
            return False
        if name.startswith("psum"):
            return not result.type.shape or node.inputs[0] in self.made_of
        is_whole = is_summed or (name in _SUMS and not result.type.shape)
        return is_whole and self._totals.isdisjoint(node.inputs)

    def counted(self, node: Node) -> list[int]:
        """The operands that must be the whole batch's: a divisor, or the test that guards one."""
        name, found = node.op.primitive.name, []
        if name == "div":
            found = [1]
        elif name == "mul":
            found = [i for i, v in enumerate(node.inputs) if self._is_reciprocal(v)]
        elif name == "select_n" and not self.quotients.keys().isdisjoint(node.inputs):
            found = [0]
        return [i for i in found if node.inputs[i] in self.made_of]

    def _is_reciprocal(self, value: Value) -> bool:
        if (node := _root(value).producer) is None:
            return False
        name = node.op.primitive.name
        is_power = name == "integer_pow" and node.op.params["y"] == -1
        return is_power or (name == "div" and node.inputs[0] not in self.varies)

    def _is_linear(self, node: Node) -> bool:
        """Whether its mean over the parts is its result for the whole batch."""
        name, inputs = node.op.primitive.name, node.inputs
        totals = [v for v in inputs if v in self._totals or v in self.quotients]
        if name in ("mul", "div"):
            if self.counted(node):
                is_mixed = any(v not in self.made_of and self._has_a_shared_term(v) for v in inputs)
                return self.quotients.keys().isdisjoint(inputs) and not is_mixed
            if name == "div" and _root(inputs[1]) in self._shared and _is_plain_sum(inputs[0]):
                return False  # It may be the whole batch's count, which each part would repeat.
            others = [v for v in inputs if v not in totals]
            if (name == "div" and inputs[1] in totals) or len(totals) > 1:
                return False
            is_weights = all(v.type.shape for v in totals)
            return is_weights or self.varies.isdisjoint(others)
        if name == "select_n":
            return bool(self.counted(node)) or inputs[0] not in totals
        is_spread = node.outputs[0].type.size > 1 and any(not v.type.shape for v in totals)
        return name in _LINEAR and not (is_spread and name not in ("stack", "concatenate"))

    def _has_a_shared_term(self, value: Value) -> bool:
        """Whether it is a total plus something that every part would add again."""
        node = _root(value).producer
        if node is None or value.type.shape or node.op.primitive.name not in ("add", "sub"):
            return False
        is_shared = lambda v: v not in self.varies or self._has_a_shared_term(v)
        return value in self.varies and any(map(is_shared, node.inputs))


def _is_key(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.type, "dtype", bool), jax.dtypes.prng_key)


def _root(value: Value) -> Value:
    while value.producer and value.producer.op.primitive.name in _MOVES:
        value = value.producer.inputs[0]
    return value


def _is_plain_sum(value: Value) -> bool:
    node = _root(value).producer
    return node is not None and node.op.primitive.name in _SUMS and not value.type.shape


def _divides_by_a_sum(holder: Op) -> bool:
    """Whether its code divides by a scalar that it has added up. A solver's norms do not count."""
    for body in (body for body in holder.bodies if body.trips is not None):
        sums: set[Var] = set()
        for op in body.ops:
            are_sums = [type(v) is not Literal and v in sums for v in op.inputs]
            if (op.primitive.name == "div" and are_sums[1]) or _divides_by_a_sum(op):
                return True
            if _is_sum(op) or any(are_sums):
                sums.update(v for v in op.outputs if getattr(v.aval, "shape", None) == ())
    return False


def _is_sum(op: Op) -> bool:
    inner = (each for body in op.bodies for each in body.ops)
    return op.primitive.name in _SUMS or (op.kind == "call" and any(map(_is_sum, inner)))
