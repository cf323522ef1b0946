"""The report that `explain` returns, and how it is printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxform import Source
from jaxform._common.tables import Printable, Table, place, quantity

from ..policy import FP8

HALF_NAMES = ("bfloat16", "float16", FP8.name)
# A table names at most this many of a matmul's weights, so that its rows stay short.
_MOST_PATHS = 3


class _ProductRow(NamedTuple):
    source: Source
    scope: str
    dtype: str
    reason: str
    calls: int
    flops: int


class Product(_ProductRow):
    """The matmuls or convolutions of one line and scope in the function itself.

    Attributes:
        weights: The paths of the arguments that supply their operands, as `keep` matches them.
    """

    weights: tuple[str, ...] = ()


class Fusion(NamedTuple):
    """An attention or a cross-entropy. `detail` says what it has, or why it was not fused."""

    source: Source
    scope: str
    kind: str
    fused: bool
    detail: str
    calls: int


class Stored(NamedTuple):
    """What the backward pass keeps of one line and scope."""

    source: Source
    scope: str
    dtype: str
    bytes: int


class Recomputed(NamedTuple):
    """The primitives of one line and scope that the backward pass runs again."""

    source: Source
    scope: str
    primitives: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Printable):
    """What `explain` returns. A `while` loop counts as one trip, and every branch counts.

    Attributes:
        flops: The work of all matmuls, by operand dtype, in the forward and backward pass.
        repeated_flops: The part of that which the backward pass repeats, under a memory budget
            or a checkpoint. What a fused operation repeats within itself does not count.
        not_differentiable: JAX's reason, if the function has no backward pass.
        loop_tests: The lines of the half matmuls that a loop's stopping test depends on.
        unbounded_tests: Those of them whose loop has no limit on its steps.
    """

    products: tuple[Product, ...]
    stored: tuple[Stored, ...]
    recomputed: tuple[Recomputed, ...]
    flops: dict[str, int]
    not_differentiable: str | None
    fusions: tuple[Fusion, ...] = ()
    loop_tests: tuple[Source, ...] = ()
    unbounded_tests: tuple[Source, ...] = ()
    repeated_flops: int = 0

    @property
    def half_share(self) -> float:
        """The share of `flops` that has half-precision or FP8 operands."""
        in_half = sum(self.flops.get(name, 0) for name in HALF_NAMES)
        return in_half / (sum(self.flops.values()) or 1)

    @property
    def stored_bytes(self) -> int:
        """All that the backward pass keeps, apart from the arguments themselves."""
        return sum(row.bytes for row in self.stored)

    def _sections(self) -> Sequence[str | Table]:
        tables = [
            _matmul_table(self.products),
            _fusion_table(self.fusions),
            _stored_table(self.stored),
            _recomputed_table(self.recomputed),
        ]
        warnings = [self._loop_warning(source) for source in self.loop_tests]
        return [*(table for table in tables if table.rows), self._totals(), *warnings]

    def _totals(self) -> str:
        total = sum(self.flops.values())
        passes = "forward pass" if self.not_differentiable else "forward and backward pass"
        sentences = [
            f"{self.half_share:.1%} of the {quantity(total, 'FLOP')} of matmuls in the {passes} "
            "has half operands."
        ]
        if in_fp8 := self.flops.get(FP8.name):
            sentences.append(f"That includes {in_fp8 / total:.1%} in FP8.")
        if self.not_differentiable:
            sentences.append(f"There is no backward pass: {self.not_differentiable}")
        else:
            sentences.append(f"The backward pass keeps {quantity(self.stored_bytes, 'B')}.")
        if self.repeated_flops:
            repeated = quantity(self.repeated_flops, "FLOP")
            share = self.repeated_flops / (total - self.repeated_flops)
            sentences.append(f"It repeats {repeated}, which adds {share:.1%}.")
        return " ".join(sentences)

    def _loop_warning(self, source: Source) -> str:
        risk = "take far more steps"
        if source in self.unbounded_tests:
            risk += ", or never end"
        return (
            f"A loop's stopping test depends on the half matmul at {place(source)}, so the loop "
            f"may {risk}. jaxform.amp.tune finds what to keep."
        )


def _matmul_table(products: Sequence[Product]) -> Table:
    headings = "Matmuls", "scope", "dtype", "why", "calls>", "FLOPs>", "operands from"
    rows = []
    for p in products:
        flops, weights = quantity(p.flops), _abridged(p.weights)
        rows.append((place(p.source), p.scope, p.dtype, p.reason, p.calls, flops, weights))
    return Table(headings, rows)


def _fusion_table(fusions: Sequence[Fusion]) -> Table:
    rows = [
        (place(f.source), f.scope, f.kind, "yes" if f.fused else "no", f.detail, f.calls)
        for f in fusions
    ]
    return Table(("Fusions", "scope", "kind", "fused", "detail", "calls>"), rows)


def _stored_table(stored: Sequence[Stored]) -> Table:
    rows = [(place(s.source), s.scope, s.dtype, quantity(s.bytes, "B")) for s in stored]
    return Table(("Stored", "scope", "dtype", "size>"), rows)


def _recomputed_table(recomputed: Sequence[Recomputed]) -> Table:
    rows = [(place(r.source), r.scope, " ".join(r.primitives)) for r in recomputed]
    return Table(("Recomputed", "scope", "primitives"), rows)


def _abridged(paths: Sequence[str]) -> str:
    if len(paths) <= _MOST_PATHS:
        return ", ".join(paths)
    first, second, *others = paths
    return f"{first}, {second} and {len(others)} more"
