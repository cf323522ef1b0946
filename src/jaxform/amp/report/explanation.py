"""The report that `explain` returns, and how it is printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxform import Source
from jaxform._common.tables import Printable, Table, place, quantity

from ..policy import FP8

HALF_NAMES = ("bfloat16", "float16", FP8.name)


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
        return sum(self.flops.get(name, 0) for name in HALF_NAMES) / (sum(self.flops.values()) or 1)

    @property
    def stored_bytes(self) -> int:
        """All that the backward pass keeps, apart from the arguments themselves."""
        return sum(row.bytes for row in self.stored)

    def _sections(self) -> Sequence[str | Table]:
        passes = "forward pass" if self.not_differentiable else "forward and backward pass"
        totals = (
            f"{self.half_share:.1%} of the {quantity(sum(self.flops.values()), 'FLOP')} of "
            f"matmuls in the {passes} has half operands. "
        )
        if in_fp8 := self.flops.get(FP8.name):
            totals += f"That includes {in_fp8 / sum(self.flops.values()):.1%} in FP8. "
        if self.not_differentiable:
            totals += f"There is no backward pass: {self.not_differentiable}"
        else:
            totals += f"The backward pass keeps {quantity(self.stored_bytes, 'B')}."
        if self.repeated_flops:
            share = self.repeated_flops / (sum(self.flops.values()) - self.repeated_flops)
            totals += (
                f" It repeats {quantity(self.repeated_flops, 'FLOP')}, which adds {share:.1%}."
            )
        tables = [
            Table(
                ("Matmuls", "scope", "dtype", "why", "calls>", "FLOPs>", "operands from"),
                [
                    (place(p.source), *p[1:5], quantity(p.flops), _abridged(p.weights))
                    for p in self.products
                ],
            ),
            Table(
                ("Fusions", "scope", "kind", "fused", "detail", "calls>"),
                [
                    (place(f.source), f.scope, f.kind, "yes" if f.fused else "no", *f[4:])
                    for f in self.fusions
                ],
            ),
            Table(
                ("Stored", "scope", "dtype", "size>"),
                [(place(s.source), s.scope, s.dtype, quantity(s.bytes, "B")) for s in self.stored],
            ),
            Table(
                ("Recomputed", "scope", "primitives"),
                [(place(r.source), r.scope, " ".join(r.primitives)) for r in self.recomputed],
            ),
        ]
        advice = [
            f"A loop's stopping test depends on the half matmul at {place(source)}, so the loop "
            f"may take far more steps{', or never end' * (source in self.unbounded_tests)}. "
            "jaxform.amp.tune finds what to keep."
            for source in self.loop_tests
        ]
        return [*(table for table in tables if table.rows), totals, *advice]


def _abridged(paths: Sequence[str]) -> str:
    return (
        ", ".join(paths) if len(paths) <= 3 else f"{paths[0]}, {paths[1]} and {len(paths) - 2} more"
    )
