"""Recognising a softmax by what it computes: an exponential, and then a sum over it."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterator, Sequence

from jaxform import Op
from jaxform._common.functions import is_jaxs
from jaxform.graph import Node, Value

from .families import EXPONENTIALS
from .matmuls import free_lengths, is_matmul, size
from .primitives import CUSTOM_DERIVATIVES

# A search for a softmax gives up after this many operations.
_FARTHEST = 128
# A matrix that mixes attention heads has sides of at most this, and the scores at least this.
_MOST_HEADS = 64


def is_jaxs_softmax(op: Op) -> bool:
    """Whether it is a softmax or log-sum-exp of JAX's own that has a custom derivative.

    That derivative gives what the equations inside would, so the call may be opened.
    """
    is_custom = op.kind in CUSTOM_DERIVATIVES and is_jaxs(op)
    return is_custom and _holds(op, EXPONENTIALS) and _holds(op, {"reduce_sum"})


def after_exponentials(nodes: Sequence[Node]) -> list[Node]:
    """The exponentials among some nodes, and all that is `downstream` of each."""
    exponentials = (node for node in nodes if _holds(node.op, EXPONENTIALS))
    return [node for exp in exponentials for node in (exp, *downstream(exp.outputs))]


def summed_lengths(nodes: Sequence[Node]) -> set[int]:
    """The number of terms in each sum among some nodes."""
    inner = (x for node in nodes if node.op.kind != "call" for x in _within(node.op))
    sums = (op for op in inner if op.primitive.name == "reduce_sum")
    return {math.prod(op.in_types[0].shape[axis] for axis in op.params["axes"]) for op in sums}


def meets_softmax(value: Value) -> bool:
    return bool(summed_lengths(after_exponentials(downstream([value]))))


def downstream(values: Sequence[Value]) -> list[Node]:
    """The nodes that read some values, directly or not, up to the next layer's matmul."""
    pending, seen = collections.deque([values]), dict[Node, None]()
    while pending and len(seen) < _FARTHEST:
        for node in (r for v in pending.popleft() for r in v.readers if r not in seen):
            seen[node] = None
            op = node.op
            is_end = op.kind not in (None, *CUSTOM_DERIVATIVES) or (
                is_matmul(op) and not _mixes_heads(op)
            )
            if not is_end and any(size(type_) > 1 for type_ in op.out_types):
                pending.append(node.outputs)
    return list(seen)


def _within(op: Op) -> Iterator[Op]:
    """An operation, and if it has a custom derivative, the equations of its function."""
    yield op
    for body in op.bodies if op.kind in CUSTOM_DERIVATIVES | {"call"} else ():
        for inner in body.ops:
            yield from _within(inner)


def _holds(op: Op, wanted: Container[str]) -> bool:
    return op.kind != "call" and any(x.primitive.name in wanted for x in _within(op))


def _mixes_heads(op: Op) -> bool:
    """Whether a matmul applies a small matrix to an array with two long axes, as of scores."""
    if op.primitive.name != "dot_general":
        return False
    small, large = sorted((0, 1), key=lambda side: size(op.in_types[side]))
    long = [n for n in free_lengths(op, large) if isinstance(n, int) and n >= _MOST_HEADS]
    is_kept = op.out_types[0].size == op.in_types[large].size
    return is_kept and len(long) >= 2 and size(op.in_types[small]) <= _MOST_HEADS**2
