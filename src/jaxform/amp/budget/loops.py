"""Keeping a scan's carry only at every few steps.

A scan of 12 steps keeps 12 carries. As a scan over 3 checkpoints of 4 steps each, it keeps 3, and
rebuilds 4 at a time in the backward pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import families
from jaxform._common.functions import Flat

from .linearized import Indices, Linearized, with_cut
from .mincut import MinCut

Arrays = list[Array]
ScanBody = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def group_lengths(trips: int) -> list[int]:
    """The numbers of steps that are worth putting under one checkpoint.

    Divisors are preferred, because a remainder makes XLA copy the scanned weights. Powers of two
    fill the gaps between them.
    """
    divisors = [n for n in range(2, trips // 2 + 1) if trips % n == 0]
    powers = [2**k for k in range(1, trips.bit_length()) if 2**k < trips]
    fillers = [n for n in powers if not any(n <= divisor < 2 * n for divisor in divisors)]
    return sorted({*divisors, *fillers})


def _best_length(trips: int) -> int:
    """The longest groups with the lowest peak: a carry for each group, and for each step of one."""
    longest_first = reversed(group_lengths(trips))
    return min(longest_first, key=lambda length: math.ceil(trips / length) + length)


def carries(op: Op) -> list[int]:
    """The indices of a scan's operands that are its first carry."""
    return [i for i in op.bodies[0].carries if i is not None]


def in_groups(op: Op, body: Flat, length: int) -> Flat:
    """The scan with this body, as a scan over checkpoints that each take `length` steps."""
    trips, reverse = op.params["length"], op.params["reverse"]
    carried = carries(op)

    def run(*args: Array) -> Arrays:
        start, stop = carried[0], carried[-1] + 1
        constants, first_carry, scanned = args[:start], args[start:stop], args[stop:]

        def step(carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            outputs = list(body(*constants, *carry, *xs))
            return outputs[: len(carry)], outputs[len(carry) :]

        def plain_scan(carry: Arrays, xs: Arrays, count: int) -> tuple[Arrays, Arrays]:
            return lax.scan(step, carry, xs, count, reverse)

        def group(carry: Arrays, xs: Arrays, count: int) -> tuple[Arrays, Arrays]:
            # In a longer group, the carries of its steps would raise the peak again.
            inner = math.isqrt(count) if count > _best_length(trips) else 1
            if inner > 1:
                return _grouped(plain_scan, inner, reverse, carry, xs, count)
            return plain_scan(carry, xs, count)

        carry, ys = _grouped(group, length, reverse, list(first_carry), list(scanned), trips)
        return [*carry, *ys]

    @functools.cache
    def choose(varied: Indices) -> tuple[Linearized, MinCut]:
        """The regrouped inputs are only views, and are made again."""
        linearized = Linearized(run, op.in_types, varied)
        costly = (x for x in linearized.ops if x.primitive.name not in families.MOVES)
        return linearized, linearized.graph.keeping({v for x in costly for v in x.outputs})

    return with_cut(run, choose)


def _grouped(
    group: Callable[[Arrays, Arrays, int], tuple[Arrays, Arrays]],
    length: int,
    reverse: bool,
    carry: Arrays,
    xs: Arrays,
    trips: int,
) -> tuple[Arrays, Arrays]:
    """`group(carry, xs, count)` takes `count` steps. Any steps left over come last."""
    count, extra = divmod(trips, length)
    if reverse:
        main, rest = slice(extra, trips), slice(0, extra)
    else:
        main, rest = slice(0, trips - extra), slice(trips - extra, trips)

    def rows(part: slice) -> Arrays:
        if not extra:
            return xs
        return [lax.slice_in_dim(x, part.start, part.stop) for x in xs]

    def checkpointed(steps: int) -> ScanBody:
        return jax.checkpoint(lambda carry, xs: group(carry, xs, steps))

    grouped = [x.reshape(count, length, *x.shape[1:]) for x in rows(main)]
    carry, ys = lax.scan(checkpointed(length), carry, grouped, count, reverse)
    ys = [y.reshape(count * length, *y.shape[2:]) for y in ys]
    if not extra:
        return carry, ys
    carry, last = checkpointed(extra)(carry, rows(rest))
    pairs: Sequence[Arrays] = (last, ys) if reverse else (ys, last)
    return carry, [*map(jnp.concatenate, zip(*pairs, strict=True))]
