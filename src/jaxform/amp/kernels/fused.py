"""What the passes after fusion need to know about the fused operations."""

from __future__ import annotations

from typing import NamedTuple

from jaxform import Op

from . import attention, cross_entropy


class Signature(NamedTuple):
    """A fused operation's first `factors` operands are multiplied, in `products` matmuls."""

    name: str
    factors: int
    products: int


ATTENTION, CROSS_ENTROPY = Signature("attention", 3, 2), Signature("cross-entropy", 2, 1)
_FORWARD = {attention.Attention: ATTENTION, cross_entropy.CrossEntropy: CROSS_ENTROPY}
_DERIVATIVES = (
    *(attention.AttentionTangent, attention.AttentionBackward),
    *(cross_entropy.CrossEntropyTangent, cross_entropy.CrossEntropyBackward),
)


def signature(op: Op) -> Signature | None:
    """None unless `op` is the forward pass of one of autocast's fused operations."""
    return _FORWARD.get(type(op.params.get("operation")))


def is_fused(op: Op) -> bool:
    return isinstance(op.params.get("operation"), (*_FORWARD, *_DERIVATIVES))
