"""The dataflow analysis behind autocast: `origins` runs forwards, and `needs` backwards."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import Literal
from jax.typing import ArrayLike

from jaxform import Body, Op

from . import needs, origins
from .bits import Bits, Demands, Facts, union


class _Origins(Facts):
    def of_literal(self, atom: Literal) -> int:
        return origins.of_literal(atom)

    def of_constant(self, value: ArrayLike) -> int:
        return origins.VARIES | origins.of_constant(value)

    def of_unwired(self, body: Body, operands: Bits) -> int:
        # A rule's residuals are taken to come from the same arguments as the call's operands.
        facts = origins.VARIES | (union(operands) & (origins.PATTERNS | origins.TANGENT))
        if operands and body.role == "jvp":
            facts |= origins.TANGENT
        return facts

    def transfer(self, op: Op, operands: Bits) -> Sequence[int]:
        return origins.of_results(op, operands)


class _Needs(Demands):
    def of_unwired(self, body: Body) -> int:
        return 0 if body.role == "fwd" else needs.LOGIT

    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        return needs.of_operands(body, index, facts, union(results))


ORIGINS = _Origins()
NEEDS = _Needs(ORIGINS)
