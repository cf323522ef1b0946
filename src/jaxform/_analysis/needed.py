"""How `unpad` tells `fuse` which queries of attention a result can depend on.

It marks the scores where they go into their softmax's maximum:

    where(is_needed, scores, name(stop_gradient(scores), "not needed")).max(-1)

To JAX, and to any other transform, that is just the scores.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxform.graph import Node

_NAME = "jaxform: not needed"


def marked(scores: Array, is_needed: Array) -> Array:
    """The scores. Nothing that their softmax gives matters in the rows that are not needed."""
    others = checkpoint_name(lax.stop_gradient(scores), _NAME)
    return lax.select(jnp.broadcast_to(is_needed, scores.shape), scores, others)


def is_mark(node: Node | None) -> bool:
    """Whether `marked` made it. Its first operand is then the mask, and its last the scores."""
    if node is None or node.op.primitive.name != "select_n":
        return False
    named = node.inputs[1].producer
    return named is not None and named.op.params.get("name") == _NAME
