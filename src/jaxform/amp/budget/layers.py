"""Cutting a body into layers, at the points where the fewest bytes are live."""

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


def spans(body: Body) -> list[range]:
    """The range of operations in each layer. Together they cover the body."""
    ops, live = body.ops, _live_bytes(body)
    counts = [each.matmuls for each in summary.of_ops(body)[:-1]]
    alone = {i for i, op in enumerate(ops) if stands_alone(op)}
    edges = {0, len(ops), *alone, *(i + 1 for i in alone)}
    cuts = set(edges)
    for start, stop in itertools.pairwise(sorted(edges)):
        matmuls = [i for i in range(start, stop) if counts[i]]
        gaps = [_gap(live, a, b, _is_loss(ops[b])) for a, b in itertools.pairwise(matmuls)]
        levels = [math.inf, *(live[i] for i in gaps), math.inf]
        troughs = {i for k, i in enumerate(gaps) if levels[k] >= live[i] <= levels[k + 2]}
        count = 0
        for matmul, gap in zip(matmuls, gaps, strict=False):
            count += counts[matmul]
            if gap in troughs or count >= _MOST_MATMULS:
                cuts.add(gap)
                count = 0
    blocks = [range(*pair) for pair in itertools.pairwise(sorted(cuts))]

    # Blocks are joined in pairs, such as attention and an MLP, so that a layer need not keep the
    # stream between them. Rebuilding it repeats the matmul before it, so the cheapest go first.
    def price(k: int) -> float:
        last = max(i for i in blocks[k] if counts[i])
        return costs.work(ops[last]) / max(live[blocks[k].stop], 1)

    edges.update(x.start for x in blocks if any(_is_loss(ops[i]) for i in x))
    inner = sorted((k for k, x in enumerate(blocks) if x.stop not in edges), key=price)
    matmuls_in = [sum(counts[x.start : x.stop]) for x in blocks]
    joined: set[int] = set()
    for allowed in (0, 1):  # A block that is left over then joins a pair.
        for k in inner:
            total = matmuls_in[k] + matmuls_in[k + 1]
            if len(joined & {k, k + 1}) <= allowed and total <= _MOST_MATMULS:
                joined |= {k, k + 1}
                matmuls_in[k] = matmuls_in[k + 1] = total
                cuts.remove(blocks[k].stop)
    cuts |= _costly_joins(ops, blocks, cuts, live, body.trips or 1)
    return [range(*pair) for pair in itertools.pairwise(sorted(cuts))]


def _costly_joins(
    ops: Sequence[Op], blocks: Sequence[range], cuts: set[int], live: Sequence[int], trips: int
) -> set[int]:
    """The places where two blocks were joined, and must be cut apart or the peak would rise.

    A layer that drops the stream between two blocks rebuilds the first one's residuals early, and
    holds them during the second one's backward pass. That is free only if they fit in the memory
    that the backward pass has released by then: the inputs of the later layers, and of the later
    trips of a loop. Near the end of a network, they do not.
    """
    costly, released = set(), 0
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
    # A layer sees into a call, but would keep or repeat any other construct whole.
    most = _MOST_MATMULS if op.kind == "call" else 2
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
    changes = [0] * (len(body.ops) + 2)
    sums = (op.outputs[0] for op in body.ops if op.primitive.name == "add")
    streams = {v.aval for v in (*sums, *body.outputs)}
    inputs = [v for v in body.inputs if v.aval in streams]
    for i, made in enumerate([inputs, *(op.outputs for op in body.ops)]):
        for var in filter(last_use.__contains__, made):
            changes[i] += costs.nbytes(var)
            changes[last_use[var] + 1] -= costs.nbytes(var)
    return list(itertools.accumulate(changes))
