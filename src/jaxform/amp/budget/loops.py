"""Keeping a scan's carry only at every few steps."""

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

    Divisors are preferred, because a remainder makes XLA copy the scanned weights.
    """
    divisors = [n for n in range(2, trips // 2 + 1) if trips % n == 0]
    doubling = [2**k for k in range(1, trips.bit_length()) if 2**k < trips]
    return sorted({*divisors, *(n for n in doubling if not any(n <= d < 2 * n for d in divisors))})


def _best_length(trips: int) -> int:
    """The longest groups with the lowest peak: a carry for each group, and for each step of one."""
    return min(reversed(group_lengths(trips)), key=lambda length: -(-trips // length) + length)


def carries(op: Op) -> list[int]:
    """The indices of a scan's operands that are its first carry."""
    return [i for i in op.bodies[0].carries if i is not None]


def in_groups(op: Op, body: Flat, length: int) -> Flat:
    """The scan with this body, as a scan over checkpoints that each take `length` steps."""
    trips, reverse, carried = op.params["length"], op.params["reverse"], carries(op)

    def run(*args: Array) -> Arrays:
        start, stop = carried[0], carried[-1] + 1

        def step(carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            outputs = list(body(*args[:start], *carry, *xs))
            return outputs[: len(carry)], outputs[len(carry) :]

        def group(carry: Arrays, xs: Arrays, count: int) -> tuple[Arrays, Arrays]:
            # In a longer group, the carries of its steps would raise the peak again.
            inner = math.isqrt(count) if count > _best_length(trips) else 1
            plain = lambda carry, xs, count: lax.scan(step, carry, xs, count, reverse)
            scan = functools.partial(_grouped, plain, inner, reverse) if inner > 1 else plain
            return scan(carry, xs, count)

        carry, ys = _grouped(group, length, reverse, [*args[start:stop]], [*args[stop:]], trips)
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
    main, rest = slice(0, trips - extra), slice(trips - extra, trips)
    if reverse:
        main, rest = slice(extra, trips), slice(0, extra)
    rows = lambda part: [lax.slice_in_dim(x, part.start, part.stop) if extra else x for x in xs]
    checkpointed = lambda steps: jax.checkpoint(lambda carry, xs: group(carry, xs, steps))
    grouped = [x.reshape(count, length, *x.shape[1:]) for x in rows(main)]
    carry, ys = lax.scan(checkpointed(length), carry, grouped, count, reverse)
    ys = [y.reshape(count * length, *y.shape[2:]) for y in ys]
    if not extra:
        return carry, ys
    carry, last = checkpointed(extra)(carry, rows(rest))
    pairs: Sequence[Arrays] = (last, ys) if reverse else (ys, last)
    return carry, [*map(jnp.concatenate, zip(*pairs, strict=True))]
