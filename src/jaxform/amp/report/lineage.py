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

    Arguments are given by their indices, with the likeliest weight first.
    """
    if facts is None:
        # The analysis follows each `keep` pattern from a weight to its matmuls. With a pattern's
        # bit for each argument, it follows the arguments in the same way.
        facts = tuple(VARIES | (1 << (PATTERNS_SHIFT + i)) for i in range(len(body.inputs)))
    table = ORIGINS.solve(body, facts)
    for op in body.ops:
        operands = ORIGINS.read(table, op.inputs)
        if is_wanted(op):
            ranked = sorted(operands, key=_weights_first)
            yield op, [index for bits in ranked for index in _arguments(bits)]
        for inner in op.bodies:
            inputs = ORIGINS.of_inputs(inner, ORIGINS.at_any_step(op, operands))
            yield from suppliers(inner, is_wanted, inputs)


def _weights_first(bits: int) -> tuple[bool, int]:
    """A key for sorting. A weight is no activation, and few arguments have gone into it."""
    return bool(bits & ACTIVATION), (bits >> PATTERNS_SHIFT).bit_count()


def _arguments(bits: int) -> list[int]:
    """The indices of the arguments that have gone into a value with these facts."""
    mask = bits >> PATTERNS_SHIFT
    return [i for i in range(mask.bit_length()) if (mask >> i) & 1]
