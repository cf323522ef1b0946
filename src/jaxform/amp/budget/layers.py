"""Cutting a body into layers, at the points where the fewest bytes are live.

The body is first cut into *blocks*, wherever the live bytes dip between two matmuls. Neighbouring
blocks are then joined into layers. In a transformer, only the residual stream is live at a dip:

    blocks:  | attention | MLP | attention | MLP | loss |
    layers:  | attention   MLP | attention   MLP | loss |

A cut at index `i` lies just before operation `i`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from jaxform import Body, Op
from jaxform._analysis import primitives
from jaxform._fuse.regions.seeds import CROSS_ENTROPY

from ..analysis import summary
from ..fusion import fused_ops
from . import costs

# The backward pass rebuilds a layer's residuals all at once, so this bounds its working memory.
_MOST_MATMULS = 12
# A layer sees into a call, but would keep or repeat any other construct whole. So a branch or a
# `shard_map` may have only this many before it gets layers of its own.
_MOST_MATMULS_IN_A_CONSTRUCT = 2


def spans(body: Body) -> list[range]:
    """The range of operations in each layer. Together they cover the body."""
    ops = body.ops
    live = _live_bytes(body)
    matmul_counts = [each.matmuls for each in summary.of_ops(body)[:-1]]

    fixed_cuts = {0, len(ops)}
    for i, op in enumerate(ops):
        if stands_alone(op):
            fixed_cuts |= {i, i + 1}

    cuts = set(fixed_cuts)
    for span in _between(fixed_cuts):
        cuts |= _block_cuts(ops, span, matmul_counts, live)
    blocks = _between(cuts)

    fixed_cuts.update(block.start for block in blocks if any(_is_loss(ops[i]) for i in block))
    cuts -= _joins(ops, blocks, fixed_cuts, matmul_counts, live)
    cuts |= _costly_joins(ops, blocks, cuts, live, body.trips or 1)
    return _between(cuts)


def _between(cuts: set[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]


def _block_cuts(
    ops: Sequence[Op], span: range, matmul_counts: Sequence[int], live: Sequence[int]
) -> set[int]:
    """The cuts in a span: at each dip in the live bytes, and wherever a block grows too long."""
    matmuls = [i for i in span if matmul_counts[i]]
    gaps = [_gap(live, a, b, _is_loss(ops[b])) for a, b in itertools.pairwise(matmuls)]
    levels = [math.inf, *(live[gap] for gap in gaps), math.inf]
    cuts = set()
    count = 0
    for k, gap in enumerate(gaps):
        count += matmul_counts[matmuls[k]]
        before, here, after = levels[k : k + 3]
        if here <= min(before, after) or count >= _MOST_MATMULS:
            cuts.add(gap)
            count = 0
    return cuts


def _joins(
    ops: Sequence[Op],
    blocks: Sequence[range],
    fixed_cuts: set[int],
    matmul_counts: Sequence[int],
    live: Sequence[int],
) -> set[int]:
    """The cuts to remove, so that blocks are joined in pairs, such as attention and an MLP.

    A layer then need not keep the stream between them. Rebuilding the stream repeats the matmul
    before it, so the cheapest joins go first.
    """

    def work_per_byte_saved(k: int) -> float:
        last_matmul = max(i for i in blocks[k] if matmul_counts[i])
        return costs.work(ops[last_matmul]) / max(live[blocks[k].stop], 1)

    candidates = [k for k, block in enumerate(blocks) if block.stop not in fixed_cuts]
    candidates.sort(key=work_per_byte_saved)
    matmuls_in = [sum(matmul_counts[block.start : block.stop]) for block in blocks]
    joined: set[int] = set()
    removed = set()
    # The first pass makes pairs. In the second, a block that is left over joins a pair.
    for most_already_joined in (0, 1):
        for k in candidates:
            pair = {k, k + 1}
            total = matmuls_in[k] + matmuls_in[k + 1]
            if len(joined & pair) <= most_already_joined and total <= _MOST_MATMULS:
                joined |= pair
                matmuls_in[k] = matmuls_in[k + 1] = total
                removed.add(blocks[k].stop)
    return removed


def _costly_joins(
    ops: Sequence[Op], blocks: Sequence[range], cuts: set[int], live: Sequence[int], trips: int
) -> set[int]:
    """The places where two blocks were joined, and must be cut apart or the peak would rise.

    A layer that drops the stream between two blocks rebuilds the first one's residuals early, and
    holds them during the second one's backward pass. That is free only if they fit in the memory
    that the backward pass has released by then: the inputs of the later layers, and of the later
    trips of a loop. Near the end of a network, they do not.
    """
    costly = set()
    released = 0
    for end in reversed(blocks[:-1]):
        stream = live[end.stop]
        if end.stop not in cuts:
            start = max(cut for cut in cuts if cut < end.stop)
            # The last matmul's result becomes the stream, which is held with a cut too.
            held = sum(map(_matmul_bytes, ops[start : end.stop])) - stream
            if held <= released + (trips - 1) * stream:
                continue
            costly.add(end.stop)
        released += stream
    return costly


def _matmul_bytes(op: Op) -> int:
    """The size of its matmuls' results, which are most of what a backward pass needs."""
    if op.kind in primitives.CALLS:
        return sum(map(_matmul_bytes, op.bodies[0].ops))
    has_matmul = any(map(summary.factors, costs.with_nested(op)))
    return sum(map(costs.nbytes, op.outputs)) if has_matmul else 0


def _gap(live: Sequence[int], first: int, second: int, before_loss: bool) -> int:
    """The place between two matmuls where least is live.

    Before a loss it is the first dip. The final norm then goes with the loss, and the last layer
    does not have to be run to its end again.
    """
    if before_loss:
        return next((i for i in range(first + 2, second) if live[i] < live[i - 1]), second)
    return min(range(second, first, -1), key=live.__getitem__)


def _is_loss(op: Op) -> bool:
    signature = fused_ops.signature(op)
    return signature is not None and signature.kind == CROSS_ENTROPY


def stands_alone(op: Op) -> bool:
    return is_planned_inside(op) or not costs.is_repeatable(op)


def is_planned_inside(op: Op) -> bool:
    """Whether its bodies have layers of their own."""
    if op.kind not in primitives.OPEN - {"checkpoint"} or op.bodies[0].trips is None:
        return False
    most = _MOST_MATMULS if op.kind == "call" else _MOST_MATMULS_IN_A_CONSTRUCT
    return (
        sum(summary.of_body(body).matmuls for body in op.bodies) > most
        or any(each.kind == "loop" for each in costs.with_nested(op))
        or not costs.is_repeatable(op)
    )


def _live_bytes(body: Body) -> list[int]:
    """For each index, the bytes that the operations before it pass to the others.

    An input counts only if it has the type of a sum or an output, as a residual stream has.
    """
    readers = enumerate([*(op.inputs for op in body.ops), body.outputs])
    last_use = {v: i for i, atoms in readers for v in costs.variables(atoms)}
    sums = (op.outputs[0] for op in body.ops if op.primitive.name == "add")
    stream_types = {v.aval for v in (*sums, *body.outputs)}
    inputs = [v for v in body.inputs if v.aval in stream_types]

    changes = [0] * (len(body.ops) + 2)
    for i, made in enumerate([inputs, *(op.outputs for op in body.ops)]):
        for var in filter(last_use.__contains__, made):
            changes[i] += costs.nbytes(var)
            changes[last_use[var] + 1] -= costs.nbytes(var)
    return list(itertools.accumulate(changes))
