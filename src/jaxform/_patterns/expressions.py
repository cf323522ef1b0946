"""A normal form, in which two values are equal if they differ only in their spelling.

An expression is one element of an array, at an index that has a symbol for each dimension. So
broadcasts and transposes leave no trace, and neither does the order of a product's factors.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxform import Body, Op, stage
from jaxform._analysis import primitives
from jaxform._analysis.primitives import names
from jaxform._common.trees import is_inexact, structs
from jaxform.graph import Graph, Node, Value

from . import spellings

# A dimension of size 1 has no symbol.
Symbol = tuple[int, int, Hashable] | None
Index = tuple[Symbol, ...]
# On an explicit mesh, these follow from the operands.
_PLACEMENTS = names("out_sharding sharding")
_PLAIN = bool | int | float | str | enum.Enum | np.dtype | None


class Expression(NamedTuple):
    """`head` says what is done, and `parts` numbers the expressions that it is done to."""

    head: tuple[Hashable, ...]
    parts: tuple[int, ...] = ()


class TooLarge(Exception):
    """The code has far more operations than the pattern."""


class ExpressionTable:
    """Numbers expressions, so that equal ones have one number."""

    def __init__(self) -> None:
        self.expressions: list[Expression] = []
        self._numbers: dict[Expression, int] = {}

    def number(self, head: tuple[Hashable, ...], parts: Sequence[int] = ()) -> int:
        expression = Expression(head, tuple(parts))
        if expression not in self._numbers:
            self._numbers[expression] = len(self.expressions)
            self.expressions.append(expression)
        return self._numbers[expression]


class Reader:
    """Reads values as expressions, back to some leaves.

    Args:
        table: Numbers the expressions.
        leaves: For each value at which to stop, the value or the name that it stands for.
        limit: The most nodes to read.
        reads_rules: Whether to read the derivative of a call that has a custom one.

    Attributes:
        nodes: Those that it has read.
        examples: For each expression's number, a value that gave it.
    """

    def __init__(
        self,
        table: ExpressionTable,
        leaves: Mapping[Value, Value | int],
        limit: float,
        reads_rules: bool,
    ) -> None:
        self._table, self._leaves, self._limit = table, leaves, limit
        self._reads_rules = reads_rules
        self._read: dict[tuple[Value, Index], int] = {}
        self.nodes: set[Node] = set()
        self.examples: dict[int, Value] = {}

    def whole(self, value: Value) -> int:
        shape = getattr(value.type, "shape", ())
        return self._table.number(("array", shape), [self._element(value, _fresh(shape, 0))])

    def _element(self, value: Value, index: Index) -> int:
        value, index = self._bare(value, index)
        if (value, index) not in self._read:
            self._read[value, index] = number = self._new(value, index)
            self.examples.setdefault(number, value)
        return self._read[value, index]

    def _bare(self, value: Value, index: Index) -> tuple[Value, Index]:
        """The same element of the value before any views."""
        while value not in self._leaves and (node := value.producer):
            inner = spellings.unchanged(value)
            moved = _through_view(node.op, index) if inner is None else _aligned(inner, index)
            self._visit(node)
            if moved is None:
                break
            value, index = inner or node.inputs[0], moved
        return value, index

    def _visit(self, node: Node) -> None:
        self.nodes.add(node)
        if len(self.nodes) > self._limit:
            raise TooLarge

    def _new(self, value: Value, index: Index) -> int:
        node, number = value.producer, self._table.number
        if node is None or value in self._leaves:
            return number(_leaf(self._leaves.get(value, value), index))
        op, name = node.op, node.op.primitive.name
        if op.effects or any(isinstance(t, jax.ref.AbstractRef) for t in op.out_types):
            return number(("effect", node))  # Its operands do not settle its result.
        if spellings.factors(value):
            coefficient, powers = self._product(value, index)
            each = sorted((n, power) for (n, _), power in powers.items())
            if coefficient == 1 and [power for _, power in each] == [1]:
                return each[0][0]
            mantissa, exponent = math.frexp(coefficient)  # The dtype's range must not matter.
            rounded = math.ldexp(np.asarray(mantissa, value.type.dtype).item(), exponent)
            return number(("product", rounded, *(p for _, p in each)), [n for n, _ in each])
        if name in primitives.ELEMENTWISE:
            parts = [self._element(x, _aligned(x, index)) for x in node.inputs]
            parts = sorted(parts) if name in spellings.COMMUTATIVE else parts
            return number((name, _parameters(op)), parts)
        if name in primitives.REDUCTIONS:
            (x,), axes, kept = node.inputs, op.params["axes"], iter(index)
            depth = 1 + max((symbol[0] for symbol in index if symbol), default=0)
            sizes = tuple(x.type.shape[d] for d in axes if x.type.shape[d] != 1)
            bound = iter(_fresh(sizes, depth))
            inner = tuple(
                next(kept) if d not in axes else None if n == 1 else next(bound)
                for d, n in enumerate(x.type.shape)
            )
            return number((name, sizes), [self._element(x, inner)])
        head = name, _parameters(op), node.outputs.index(value), index, self._code(op)
        return number(head, [*map(self.whole, node.inputs)])

    def _product(self, value: Value, index: Index) -> tuple[float, dict[tuple[int, bool], int]]:
        """A constant, and the power of each other factor. A quotient is never cancelled."""
        value, index = self._bare(value, index)
        leaf = self._leaves.get(value, value)
        if isinstance(leaf, Value) and (constant := spellings.scalar(leaf)):
            return constant, {}
        if value in self._leaves or not (factors := spellings.factors(value)):
            return 1, {(self._element(value, index), False): 1}
        coefficient, powers = 1.0, collections.Counter[tuple[int, bool]]()
        for (x, divides, is_root), count in collections.Counter(factors).items():
            if not is_root:
                constant, inner = self._product(x, _aligned(x, index))
            elif (spellings.scalar(x) or 0) > 0:
                constant, inner = cast(float, spellings.scalar(x)) ** 0.5, {}
            else:
                root = self._table.number(("sqrt",), [self._element(x, _aligned(x, index))])
                self.examples.setdefault(root, value)
                constant, inner = 1, {(root, False): 1}
            count = -count if divides else count
            coefficient *= constant**count
            powers.update({(n, below != divides): p * count for (n, below), p in inner.items()})
        return coefficient, powers

    def _code(self, op: Op) -> Hashable:
        code: list[Hashable] = [op.name, *(self._of_body(x, self._reads_rules) for x in op.bodies)]
        if op.kind in primitives.CUSTOM_DERIVATIVES and self._reads_rules:
            try:
                code.append(self._of_body(_derivative(op), reads_rules=False))
            except Exception:  # The rule may raise, and is then known to equal no other.
                code.append(object())
        return tuple(code)

    def _of_body(self, body: Body, reads_rules: bool) -> Hashable:
        graph = Graph(body)
        leaves = {value: i for i, value in enumerate(graph.inputs)}
        reader = Reader(self._table, leaves, float("inf"), reads_rules)
        effects = tuple(node for node in graph.nodes if node.op.effects)  # They equal no others.
        return body.operands, body.results, body.carries, effects, *map(reader.whole, graph.outputs)


def _derivative(op: Op) -> Body:
    def gradient(args: list[jax.Array], like: list[jax.Array]) -> list[jax.Array]:
        _, vjp_fn = jax.vjp(lambda *xs: [*filter(is_inexact, op.bind(*xs))], *args)
        return [*filter(is_inexact, vjp_fn([*filter(is_inexact, like)]))]

    return stage(gradient, structs(op.in_types), structs(op.out_types))


def _fresh(shape: Sequence[int], depth: int) -> Index:
    numbers = iter(range(len(shape)))
    return tuple(None if n == 1 else (depth, next(numbers), n) for n in shape)


def _aligned(operand: Value, index: Index) -> Index:
    """The index of an elementwise operation's operand, which may be a scalar, or broadcast."""
    return tuple(None if n == 1 else i for n, i in zip(operand.type.shape, index, strict=False))


def _through_view(op: Op, index: Index) -> Index | None:
    name = op.primitive.name
    if name not in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
        return None
    shape = op.in_types[0].shape
    if name == "transpose":
        return tuple(index[d] for d in np.argsort(op.params["permutation"]))
    if name == "broadcast_in_dim":
        pairs = zip(shape, op.params["broadcast_dimensions"], strict=True)
        return tuple(None if n == 1 else index[d] for n, d in pairs)
    long = [(n, i) for n, i in zip(op.out_types[0].shape, index, strict=True) if n != 1]
    is_permuted = name == "reshape" and op.params["dimensions"] is not None
    if is_permuted or [n for n, _ in long] != [n for n in shape if n != 1]:
        return None
    symbols = (i for _, i in long)
    return tuple(None if n == 1 else next(symbols) for n in shape)


def _leaf(leaf: Value | int, index: Index) -> tuple[Hashable, ...]:
    if not isinstance(leaf, Value):
        return "input", leaf, index
    if (number := spellings.scalar(leaf)) is not None:
        return "constant", repr(number), leaf.type.dtype
    if leaf.constant is None:
        return "operand", leaf, index
    is_opaque = isinstance(leaf.constant, jax.core.Tracer)
    if is_opaque or jnp.issubdtype(leaf.type.dtype, jax.dtypes.extended):
        return "operand", id(leaf.constant), index
    return "constants", np.asarray(leaf.constant, leaf.type.dtype).tobytes(), leaf.type.dtype, index


def _may_be_code(op: Op, name: str) -> bool:
    """Whether a parameter is compared through the operation's bodies, and not by itself."""
    is_jaxpr = lambda x: isinstance(getattr(x, "jaxpr", x), Jaxpr)
    holds_jaxpr = any(map(is_jaxpr, jax.tree.leaves(op.params[name], is_leaf=is_jaxpr)))
    return holds_jaxpr or op.kind in primitives.RUN_ONCE


def _parameters(op: Op) -> Hashable:
    """Those that are not code."""
    each = []
    for name, value in op.params.items():
        is_plain = all(isinstance(x, _PLAIN) for x in jax.tree.leaves(value))
        is_code = op.bodies and not is_plain and _may_be_code(op, name)
        if name not in _PLACEMENTS | {"weak_type"} and not is_code:
            each.append((name, value if isinstance(value, Hashable) else repr(value)))
    return tuple(each)
