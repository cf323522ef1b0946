"""For reports: where each matmul's operands come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jaxform import Body, Op
from jaxform._analysis.matmuls import is_matmul

from ..analysis.bits import Bits
from ..analysis.origins import ACTIVATION, PATTERNS_SHIFT, VARIES
from ..analysis.precision import ORIGINS


def suppliers(
    body: Body,
    is_wanted: Callable[[Op], bool] = is_matmul,
    facts: Bits | None = None,
) -> Iterator[tuple[Op, list[int]]]:
    """Each wanted operation at any depth, and the arguments that supply its operands.

    The likeliest weight is first: it is no activation, and few arguments have gone into it.
    """
    if facts is None:
        facts = tuple(VARIES | 1 << (PATTERNS_SHIFT + i) for i in range(len(body.inputs)))
    table = ORIGINS.solve(body, facts)
    for op in body.ops:
        operands = ORIGINS.read(table, op.inputs)
        if is_wanted(op):
            ranked = sorted(
                operands, key=lambda b: (b & ACTIVATION, (b >> PATTERNS_SHIFT).bit_count())
            )
            each = (bits >> PATTERNS_SHIFT for bits in ranked)
            yield op, [i for bits in each for i in range(bits.bit_length()) if bits >> i & 1]
        for inner in op.bodies:
            inputs = ORIGINS.of_inputs(inner, ORIGINS.at_any_step(op, operands))
            yield from suppliers(inner, is_wanted, inputs)
