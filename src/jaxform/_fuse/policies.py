"""Letting a user's checkpoint policy decide about a tiled operation.

A policy is asked about each primitive, and has never heard of the ones that `fuse` puts in. Under
`dots_saveable`, plain attention runs once. Fused, it would run again in the backward pass, as it
no longer looks like a matmul. So the policy is asked about a matmul in its place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Primitive

from jaxform import Fused, Op
from jaxform._analysis.primitives import HINTS, VIEWS
from jaxform._common.functions import values_of
from jaxform.graph import Value

from .loops.online_softmax import TiledSoftmax
from .loops.rows import TiledRows
from .loops.sweeps import Sweep

Policy = Callable[..., object]

# The dimension numbers to ask about. Some policies save only a matmul that has no batch dimension.
# Attention's matmuls have one, for the heads, and that of a head of logits has none.
_BATCHED = ((1,), (1,)), ((0,), (0,))
_UNBATCHED = ((1,), (0,)), ((), ())
# The operations that may lie between attention's second matmul and the name of its result.
_REARRANGING = VIEWS | HINTS | {"convert_element_type"}
# Enough steps for a division, a cast, dropout and a few views between a softmax's exponential and
# the matmul that reads its weights.
_FARTHEST_EXP = 8


class Attends(Fused):
    """An operation that computes attention by other means. A policy treats it as `TiledSoftmax`."""


TILED = Attends, Sweep, TiledRows, TiledSoftmax


@dataclasses.dataclass(frozen=True)
class AskAboutMatmuls:
    """Saves a tiled operation's results, all small, if `policy` would save its matmuls' results.

    Attributes:
        save_attention: Whether the policy saves attention's result by its name. The backward pass
            then needs each row's total too, or it would run the forward pass again.
    """

    policy: Policy
    save_attention: bool

    def __call__(
        self, primitive: Primitive, *types: jax.core.ShapedArray, **params: object
    ) -> object:
        operation = params.get("operation")
        if not isinstance(operation, TILED):
            return self.policy(primitive, *types, **params)
        is_attention = isinstance(operation, TiledSoftmax | Attends)
        if is_attention and self.save_attention:
            return True
        return self.policy(
            lax.dot_general_p,
            *types[:2],
            dimension_numbers=_BATCHED if is_attention else _UNBATCHED,
            precision=None,
            preferred_element_type=None,
            out_sharding=None,
        )


def with_policy(checkpoint: Op) -> Op:
    """The checkpoint, with a policy that knows of tiled operations."""
    policy = checkpoint.params["policy"]
    if policy is None or isinstance(policy, AskAboutMatmuls):
        return checkpoint

    def is_saved(op: Op) -> bool:
        # A policy may also answer that a value is to be offloaded.
        return policy(op.primitive, *op.in_types, **op.params) is True

    graph = values_of(checkpoint.bodies[0])
    named = (node for node in graph.nodes if node.op.primitive.name == "name")
    save_attention = any(is_saved(node.op) and _is_attended(node.inputs[0]) for node in named)
    return checkpoint.replace(policy=AskAboutMatmuls(policy, save_attention))


def _is_attended(value: Value) -> bool:
    """Whether a value looks like attention's result: a matmul of exponentials, rearranged."""
    node = value.producer
    while node is not None and node.op.primitive.name in _REARRANGING:
        node = node.inputs[0].producer
    if node is None or node.op.primitive is not lax.dot_general_p:
        return False
    return any(_follows_exp(operand, _FARTHEST_EXP) for operand in node.inputs)


def _follows_exp(value: Value, steps_left: int) -> bool:
    """Whether a value comes of an exponential, with no matmul between the two."""
    node = value.producer
    if node is None or steps_left == 0 or node.op.primitive is lax.dot_general_p:
        return False
    if node.op.primitive is lax.exp_p:
        return True
    return any(_follows_exp(operand, steps_left - 1) for operand in node.inputs)
