"""What the passes after fusion need to know about the fused operations."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jaxform import Op

from . import attention, cross_entropy, cudnn


class Signature(NamedTuple):
    """A fused operation's first `factors` operands are multiplied, in `products` matmuls."""

    name: str
    factors: int
    products: int


ATTENTION, CROSS_ENTROPY = Signature("attention", 3, 2), Signature("cross-entropy", 2, 1)
_FORWARD: dict[type, Signature] = {
    attention.Attention: ATTENTION,
    cross_entropy.CrossEntropy: CROSS_ENTROPY,
}
_DERIVATIVES = (
    *(attention.AttentionTangent, attention.AttentionBackward),
    *(cross_entropy.CrossEntropyTangent, cross_entropy.CrossEntropyBackward),
)


def signature(op: Op) -> Signature | None:
    """None unless `op` is the forward pass of one of autocast's fused operations."""
    return _FORWARD.get(type(op.params.get("operation")))


def decided(op: Op) -> Op:
    """A forward operation, marked so that an outer autocast leaves it as it is."""
    return op.replace(operation=dataclasses.replace(op.params["operation"], is_decided=True))


def is_decided(op: Op) -> bool:
    return signature(op) is not None and op.params["operation"].is_decided


def describe(op: Op) -> str:
    """What a forward operation does, in a few words."""
    operation, given, types = op.params["operation"], op.params["given"], op.in_types
    if isinstance(operation, cross_entropy.CrossEntropy):
        return f"{types[1].shape[0]} classes" + ", a bias" * given[2]
    if given[5]:  # Its masks have become offsets.
        return "no cuDNN kernel for dropout"
    size, value_size = types[0].shape[-1], types[2].shape[-1]
    features = {
        "causal": operation.scores.causal,
        "a mask array": given[3],
        "a bias": given[4],
        "grouped keys": types[0].shape[-2] != 1,
        f"no cuDNN kernel for heads of {size}": not cudnn.takes_heads(size, value_size),
    }
    return ", ".join(text for text, is_so in features.items() if is_so) or "no mask"


def is_fused(op: Op) -> bool:
    return isinstance(op.params.get("operation"), (*_FORWARD, *_DERIVATIVES))
