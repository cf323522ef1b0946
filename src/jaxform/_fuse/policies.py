"""Letting a user's checkpoint policy decide about a tiled operation."""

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

from .loops.rows import TiledRows
from .loops.running import TiledSoftmax
from .loops.sweeps import Sweep

Policy = Callable[..., object]
_BATCHED, _UNBATCHED = (((1,), (1,)), ((0,), (0,))), (((1,), (0,)), ((), ()))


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
        is_attention = isinstance(operation, TiledSoftmax | Attends)
        if is_attention and self.save_attention:
            return True
        if not (is_attention or isinstance(operation, TiledRows | Sweep)):
            return self.policy(primitive, *types, **params)
        numbers = _BATCHED if is_attention else _UNBATCHED
        options = {"precision": None, "preferred_element_type": None, "out_sharding": None}
        return self.policy(lax.dot_general_p, *types[:2], dimension_numbers=numbers, **options)


class Attends(Fused):
    """An operation that computes attention by other means. A policy treats it as it does tiles."""


TILED = Attends, Sweep, TiledRows, TiledSoftmax


def with_policy(op: Op) -> Op:
    """A checkpoint whose policy knows of tiled operations."""
    policy = op.params["policy"]
    if policy is None or isinstance(policy, AskAboutMatmuls):
        return op
    graph = values_of(op.bodies[0])
    names = (node for node in graph.nodes if node.op.primitive.name == "name")
    is_saved = lambda op: policy(op.primitive, *op.in_types, **op.params) is True
    save_attention = any(is_saved(node.op) and _is_attended(node.inputs[0]) for node in names)
    return op.replace(policy=AskAboutMatmuls(policy, save_attention))


def _is_attended(value: Value) -> bool:
    """Whether a value is a rearrangement of a matmul's result, as that of attention is."""
    node = value.producer
    while node and node.op.primitive.name in VIEWS | HINTS | {"convert_element_type"}:
        node = node.inputs[0].producer
    return (
        node is not None
        and node.op.primitive is lax.dot_general_p
        and any(map(_follows_exp, node.inputs))
    )


def _follows_exp(value: Value, depth: int = 8) -> bool:
    node = value.producer
    if node is None or not depth or node.op.primitive is lax.dot_general_p:
        return False
    return node.op.primitive is lax.exp_p or any(_follows_exp(v, depth - 1) for v in node.inputs)
