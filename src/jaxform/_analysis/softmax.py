"""Recognising a softmax by what it computes: an exponential, and then a sum over it.

Users write a softmax in many ways, so no pattern is matched. From the scores in

    e = exp(scores - scores.max(-1));  out = (e / e.sum(-1)) @ v

`downstream` gives every step as far as the matmul. `after_exponentials` keeps those from `exp` on,
and `summed_lengths` finds the sum among them, whose length is the number of keys. That is a hint
for where to look, and proves nothing.
"""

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
    if op.kind not in CUSTOM_DERIVATIVES or not is_jaxs(op):
        return False
    return _computes(op, EXPONENTIALS) and _computes(op, {"reduce_sum"})


def meets_softmax(value: Value) -> bool:
    """Whether an exponential and then a sum follow a value, before the next layer."""
    after_exp = after_exponentials(downstream([value]))
    return bool(summed_lengths(after_exp))


def downstream(values: Sequence[Value]) -> list[Node]:
    """The nodes that read some values, directly or not, up to the next layer's matmul."""
    seen: dict[Node, None] = {}
    pending = collections.deque([values])
    while pending and len(seen) < _FARTHEST:
        readers = [node for value in pending.popleft() for node in value.readers]
        for node in readers:
            if node in seen:
                continue
            seen[node] = None
            if not _ends_search(node.op):
                pending.append(node.outputs)
    return list(seen)


def after_exponentials(nodes: Sequence[Node]) -> list[Node]:
    """The exponentials among some nodes, and all that is `downstream` of each."""
    found = []
    for node in nodes:
        if _computes(node.op, EXPONENTIALS):
            found += [node, *downstream(node.outputs)]
    return found


def summed_lengths(nodes: Sequence[Node]) -> set[int]:
    """How many elements each sum among some nodes adds up."""
    lengths = set()
    for node in nodes:
        for op in _equations(node.op):
            if op.primitive.name == "reduce_sum":
                shape = op.in_types[0].shape
                lengths.add(math.prod(shape[dim] for dim in op.params["axes"]))
    return lengths


def _ends_search(op: Op) -> bool:
    """Whether what comes of an operation no longer belongs to the softmax of its operand."""
    has_code = any(body.role != "combiner" for body in op.bodies)
    is_construct = has_code and op.kind not in CUSTOM_DERIVATIVES
    is_next_layer = is_matmul(op) and not _mixes_heads(op)
    gives_scalars = all(size(type_) <= 1 for type_ in op.out_types)
    return is_construct or is_next_layer or gives_scalars


def _computes(op: Op, primitives: Container[str]) -> bool:
    return any(inner.primitive.name in primitives for inner in _equations(op))


def _equations(op: Op) -> Iterator[Op]:
    """An operation, and if it has a custom derivative, the equations of its function.

    A call that a graph has not seen through may hold whole layers, so it gives none.
    """
    if op.kind != "call":
        yield from _with_inner(op)


def _with_inner(op: Op) -> Iterator[Op]:
    yield op
    if op.kind in CUSTOM_DERIVATIVES | {"call"}:
        for body in op.bodies:
            for inner in body.ops:
                yield from _with_inner(inner)


def _mixes_heads(matmul: Op) -> bool:
    """Whether it applies a small square matrix to scores, as talking-heads attention does."""
    if matmul.primitive.name != "dot_general":
        return False
    small, large = sorted((0, 1), key=lambda side: size(matmul.in_types[side]))
    lengths = [length for length in free_lengths(matmul, large) if isinstance(length, int)]
    has_queries_and_keys = sum(length >= _MOST_HEADS for length in lengths) >= 2
    keeps_size = matmul.out_types[0].size == matmul.in_types[large].size
    return has_queries_and_keys and keeps_size and size(matmul.in_types[small]) <= _MOST_HEADS**2
