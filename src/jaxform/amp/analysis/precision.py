"""The dataflow analysis behind autocast: `origins` runs forwards, and `needs` backwards."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array
from jax.extend.core import Literal

from jaxform import Body, Op

from . import needs, origins
from .dataflow import Bits, Dataflow, union


class Analysis(Dataflow):
    def literal_fact(self, atom: Literal) -> int:
        return origins.of_literal(atom)

    def constant_fact(self, value: Array) -> int:
        return origins.of_constant(value)

    def unknown_fact(self, body: Body, operands: Bits) -> int:
        # A rule's residuals are taken to come from the same arguments as the call's operands.
        inherited = union(operands) & (origins.PATTERNS | origins.TANGENT)
        return (
            origins.VARIES | inherited | (origins.TANGENT if operands and body.role == "jvp" else 0)
        )

    def unknown_demand(self, body: Body) -> int:
        return 0 if body.role == "fwd" else needs.LOGIT

    def forward(self, op: Op, operands: Bits) -> Sequence[int]:
        return origins.of_results(op, operands)

    def backward(self, body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
        return needs.of_operands(body, index, facts, demand)


ANALYSIS = Analysis()
