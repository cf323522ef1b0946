"""Recognising the cross-entropy of a linear layer, and calling the fused operation in its place.

The operation gives the largest logit of each token, the sum of the exponentials, and the label's
logit. The user's own arithmetic then runs on those, so the loss may be any function of them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxform.graph import Node

from ..kernels.cross_entropy import CrossEntropy, Summary
from ..kernels.fused import CROSS_ENTROPY
from . import axes, edits, rows
from .axes import Placed
from .constants import Constants
from .edits import Offset, Scale
from .following import Lookup, Match, Miss, Objection, replacement
from .labels import Choice
from .logits import Kind, Logits, Reading, State, depends_on
from .softmax import multiplied

# With fewer classes the logits take no more room than the features.
_FEWEST = 256


def match(product: Node, side: int, constants: Constants, objection: Objection) -> Match:
    """The loss whose logits start as `product`, with the weights as its operand `side`.

    Raises:
        Miss: If there is none.
    """
    layer = _Layer(product, side)
    logits = Logits(product, constants, objection)
    logits.check_product(product)
    logits.follow(State(Kind.LOGITS, layer.axis))
    if logits.choice is None:
        raise Miss("no label chooses one of each token's logits")
    choice, chosen = logits.choice
    if depends_on(choice.operand, product):
        raise Miss("the labels come from the logits")
    for node, state in logits.readings:
        is_rank = node.op.primitive.name == "argmax"
        if _for_ranking(state.edits, is_rank) != _for_ranking(chosen.edits, is_rank):
            raise Miss("the logits are used with more than one temperature or bias")
    fusion = _Fusion(layer, choice, chosen)
    shared = [layer.x.value, layer.w.value, choice.operand]
    shared += [x.value for edit in chosen.edits for x in edits.operands(edit)]
    replacements = [
        replacement(
            reading.node.outputs[0],
            [*shared, *(v for step in reading.state.steps for v in step.operands)],
            functools.partial(fusion.read, reading),
            product,
        )
        for reading in logits.readings
    ]
    return Match(CROSS_ENTROPY.name, logits.nodes, list(logits.states), replacements)


def _for_ranking(found: Sequence[Scale | Offset], is_rank: bool) -> Sequence[Scale | Offset]:
    """A final positive scale does not change which logit is largest."""
    while is_rank and found and isinstance(found[-1], Scale) and found[-1].factor:
        found = found[:-1]
    return found


class _Layer:
    """A product of features and weights, whose result has the classes in dimension `axis`."""

    def __init__(self, product: Node, side: int) -> None:
        own = axes.fresh(product.inputs[side].type.shape)
        other, self.features, layout = multiplied(product, side, own)
        self.w, self.x = Placed(product.inputs[side], own), Placed(product.inputs[1 - side], other)
        self.classes = tuple(axis for axis in self.w.axes if axis not in self.features)
        if len(self.classes) != 1 or self.classes[0] in self.x.axes:
            raise Miss("the logits do not come from one matrix of weights")
        self.count = axes.size(self.classes)
        if not isinstance(self.count, int) or self.count < _FEWEST:
            raise Miss(f"fusing does not pay for fewer than {_FEWEST} classes")
        self.axis = layout.index(self.classes)
        self.tokens = [each for each in layout if each != self.classes]
        self.w = self.w.source()  # Tied weights come transposed.


class _Fusion:
    """The one call of the fused operation that all the replacements of a loss share."""

    def __init__(self, layer: _Layer, choice: Choice, chosen: State) -> None:
        self._layer, self._choice, self._chosen = layer, choice, chosen
        self._summary: Summary | None = None

    def read(self, reading: Reading, get: Lookup) -> Array:
        if self._summary is None:
            self._summary = self._summarise(get)
        (node, state), summary, name = reading, self._summary, reading.node.op.primitive.name
        moves = [step for step in state.steps if step.undo]

        def after(steps: Sequence[rows.Step], x: Array) -> Array:
            return _apply(steps, jnp.expand_dims(x, self._layer.axis), get)

        if name == "gather" or state.kind is Kind.CHOSEN:
            before = len(self._chosen.steps)
            picked = self._outside(after(state.steps[:before], summary.picked), get)
            picked = self._choice.finish(_apply(state.steps[before:], picked, get))
            return picked if name == "gather" else jnp.sum(picked, node.op.params["axes"])
        if name == "reduce_sum":
            row = after(moves, summary.total) * after(state.steps, lax.stop_gradient(summary.top))
        else:
            row = (
                after(moves, summary.best) if name == "argmax" else after(state.steps, summary.top)
            )
        return jnp.squeeze(row, state.axis)

    def _outside(self, picked: Array, get: Lookup) -> Array:
        if self._choice.outside is None:
            return picked
        labels = self._choice.labels(get)
        return jnp.where(labels == self._nearest(labels), picked, self._choice.outside)

    def _nearest(self, labels: Array) -> Array:
        return jnp.clip(labels, 0, min(self._layer.count - 1, jnp.iinfo(labels.dtype).max))

    def _summarise(self, get: Lookup) -> Summary:
        layer, bias = self._layer, None
        x = layer.x.arrange(get(layer.x.value), [*layer.tokens, layer.features])
        w = layer.w.arrange(get(layer.w.value), [layer.classes, layer.features], full=True)
        for edit in self._chosen.edits:
            if isinstance(edit, Offset):
                bias = jnp.zeros(layer.count, jnp.float32) if bias is None else bias
                bias = edit.apply(bias, lambda b: get(b.value).ravel())
            else:
                scalar = lambda s: get(s.value).reshape(())
                x, bias = edit.apply(x, scalar), None if bias is None else edit.apply(bias, scalar)
        labels = self._nearest(self._choice.labels(get)).astype(jnp.int32)
        for step in reversed(self._chosen.steps):
            labels = step.undo(labels) if step.undo else labels
        dtype = jnp.promote_types(x.dtype, w.dtype)
        operands = x.astype(dtype), w.astype(dtype), bias, jnp.squeeze(labels, layer.axis)
        return Summary(*CrossEntropy()(*operands))


def _apply(steps: Sequence[rows.Step], x: Array, get: Lookup) -> Array:
    return functools.reduce(lambda x, step: step.apply(x, get), steps, x)
