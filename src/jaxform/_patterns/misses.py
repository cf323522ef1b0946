"""Remembering the attempt that came nearest to a match, for the warning that there was none."""

from __future__ import annotations

from collections.abc import Callable

from jaxform._analysis import primitives
from jaxform._common.tables import place
from jaxform.graph import Value

from . import spellings
from .expressions import ExpressionTable, Reader

# How near an attempt came, beyond any number of operations that agreed.
OTHER_SHAPES, OTHER_DETAILS, REJECTED = 10**6, 10**6 + 1, 10**6 + 2


class Misses:
    """Set `root` to the value at which each attempt would end."""

    def __init__(self) -> None:
        self.root: Value | None = None
        self._score, self._nearest = 0, lambda: ""

    def add(self, score: int, reason: Callable[[], str]) -> None:
        if score > self._score and self.root and (node := self.root.producer):
            self._score = score
            self._nearest = lambda: f"The nearest miss ends at {place(node.op.source)}: {reason()}."

    def add_operation(self, agreed: int, wanted: Value, value: Value) -> None:
        """A product or a constant says less, since the search goes on to take those apart."""
        is_telling = not spellings.factors(value) and spellings.scalar(value) is None
        self.add(agreed and 2 * agreed + is_telling, lambda: _contrast(wanted, value))

    def add_difference(
        self,
        table: ExpressionTable,
        pattern: tuple[Reader, int],
        program: tuple[Reader, int],
        result: Value,
    ) -> None:
        """The innermost place where two expressions differ."""
        first, second, pair = pattern[1], program[1], (result, result)
        while True:
            pair = pattern[0].examples.get(first, pair[0]), program[0].examples.get(second, pair[1])
            ours, theirs = (table.expressions[n] for n in (first, second))
            left = [n for n in ours.parts if n not in theirs.parts]
            right = [n for n in theirs.parts if n not in ours.parts]
            is_other = ours.head[0] != theirs.head[0] or _axes(pair[0]) != _axes(pair[1])
            if is_other or not left or len(left) != len(right):
                break
            kind = lambda n: table.expressions[n].head[0]
            alike = [(a, b) for a in left for b in right if kind(a) == kind(b)]
            first, second = (alike or [(left[0], right[0])])[0]
            if kind(first) == kind(second) == "operand":  # It is read along other axes.
                break
        self.add(OTHER_DETAILS, lambda: _contrast(*pair))

    def __str__(self) -> str:
        return self._nearest()


def _contrast(wanted: Value, value: Value) -> str:
    ours, theirs = (
        _describe(wanted, "an argument that it reads elsewhere"),
        _describe(value, "an input"),
    )
    where = f" at {place(value.producer.op.source)}" if value.producer else ""
    if ours == theirs:
        return f"the {theirs}{where} has other constants, axes or code than the pattern's"
    return f"where the pattern has {ours}, the function has {theirs}{where}"


def _describe(value: Value, leaf: str) -> str:
    if (number := spellings.scalar(value)) is not None:
        return f"the constant {number:.7g}"
    if value.producer is None:
        return leaf if value.constant is None else "a constant array"
    op = value.producer.op
    if op.kind in primitives.CUSTOM_DERIVATIVES:
        return f"{op.name}, which has a custom derivative"
    return op.primitive.name + _axes(value)


def _axes(value: Value) -> str:
    params = value.producer.op.params if value.producer else {}
    return f" over axes {params['axes']}" if "axes" in params else ""
