"""Which experts each token has chosen: the support of the gates, as `_zeros` derives it.

A router's indices and Booleans have no derivative, so all of them count as known. The support of

    (one_hot(ids, count) * weights[..., None]).sum(1)

is then `(ids[..., None] == arange(count)).any(1)`. A straight-through gate adds
`soft - stop_gradient(soft)` to that, which has no support, and so neither has the sum.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array

from jaxform._analysis.matmuls import free_lengths, is_matmul
from jaxform._analysis.primitives import HINTS, VIEWS, names
from jaxform._common.functions import is_jaxs
from jaxform._common.trees import has_inexact_dtype
from jaxform._zeros.known import Knowledge, Known, Traits, is_numeric, remembered
from jaxform._zeros.masks import Mask, either
from jaxform._zeros.shapes import moved_dims, on_compact
from jaxform.axes import calls
from jaxform.graph import Node, Value

from .stacks import is_zero, pairs_activations

# Each of these gives zero for zero.
_KEEP_ZERO = names("abs erf expm1 log1p sin square tanh") | HINTS
# Each element of a result of these is a sum of some elements of their float operands.
_ADD_UP = names("concatenate dynamic_slice gather pad scatter scatter-add split stack unstack")
# A search for how the experts are chosen gives up after this many operations.
_FARTHEST = 64


class _AnyGraph:
    """Any value may be a router's scores, and any dimension may hold experts."""

    def __init__(self) -> None:
        self.signature = functools.cache(calls.of_node)

    def traits(self, value: Value) -> Traits:
        return Traits(is_scores=value.constant is None)

    def row_dims(self, value: Value) -> list[int]:
        return [dim for dim, length in enumerate(value.type.shape) if length != 1]


class Gates(Knowledge):
    """A mask's `arguments` are the positions in `sources` of the values that it comes from.

    Args:
        read: Gives the array of a value in the current trace, or None if it is not at hand.
    """

    def __init__(self, read: Callable[[Value], Array | None]) -> None:
        super().__init__(_AnyGraph(), (), lambda i: None, frozenset(), [])
        self._read = read
        self.sources: list[Value] = []

    def sources_of(self, mask: Mask) -> list[Value]:
        return [self.sources[i] for i in sorted(mask.arguments)]

    @remembered
    def known(self, value: Value) -> Known | None:
        node, is_float = value.producer, has_inexact_dtype(value.type)
        if value.constant is not None or not is_numeric(value):
            return super().known(value)
        # A view is followed, so that a mask which was broadcast is held along fewer dimensions.
        if node is None or not (is_float or node.op.primitive.name in VIEWS):
            return None if is_float else self._source(value)
        if node.op.primitive.name == "bitcast_convert_type" or node.op.bodies or is_matmul(node.op):
            return None
        floats_first = sorted(node.inputs, key=lambda x: not has_inexact_dtype(x.type))
        return (
            self._applied(node, value, [*map(self.known, node.inputs)])
            if all(map(self.known, floats_first))
            else None
        )

    def _source(self, value: Value) -> Known | None:
        array = self._read(value)
        if array is None:
            return None
        self.sources.append(value)
        return Known(jnp.asarray(array), frozenset([len(self.sources) - 1]))

    def of_product(self, first: Mask | None, second: Mask | None) -> Mask | None:
        """An expert's own ReLU or dropout has zeros too, but those would only blur its gate's."""
        if first is None or second is None:
            return first or second
        coarse, fine = sorted((first, second), key=lambda mask: len(mask.dims))
        is_finer = {*coarse.dims} < {*fine.dims} and chosen_share(self.sources_of(fine)) is None
        return coarse if is_finer and is_routed(self.sources_of(coarse)) else first & second

    def of_other(self, node: Node, value: Value) -> Mask | None:
        op, name, inputs = node.op, node.op.primitive.name, node.inputs
        if not has_inexact_dtype(value.type):
            return None
        if name in _KEEP_ZERO or (name == "integer_pow" and op.params["y"] > 0):
            return self.support(inputs[node.outputs.index(value)])
        if name in ("add", "sub"):
            first = self.support(inputs[0])
            return first and either(first, self.support(inputs[1]))
        if name == "max" or (op.name == "relu" and is_jaxs(op)):
            return self._of_threshold(node)
        if name == "reduce_sum":
            return self._of_total(node)
        if name == "dot_general":
            return None if pairs_activations(node) else self._of_matmul(node)
        return self._of_sums(node, value) if name in _ADD_UP else None

    def _of_threshold(self, node: Node) -> Mask | None:
        """`relu(x)` or `maximum(x, 0)`. At zero itself, the second has a derivative."""
        x, *bound = node.inputs
        if bound and not is_zero(bound[0]):
            return None
        inherited = self.support(x)
        if inherited is not None:
            return inherited
        scores = self._source(x)
        return None if scores is None else Mask.of(~(scores.array < 0), scores.arguments)

    def _of_matmul(self, node: Node) -> Mask | None:
        """A layer keeps the zeros of its rows. An einsum of gates may also sum over a mask."""
        for side, operand in enumerate(node.inputs):
            mask = self.support(operand)
            signature = self.site.signature(node) if mask else None
            if mask is None or signature is None:
                continue
            moved = moved_dims(signature, side, 2)
            if {*mask.dims} <= moved.keys() or not free_lengths(node.op, 1 - side):
                return mask.renamed(moved)
        return None

    def _of_sums(self, node: Node, value: Value) -> Mask | None:
        """The operation itself, on ones where its operands may be other than zero."""
        name, operands = node.op.primitive.name, []
        for i, x in enumerate(node.inputs):
            rank = x.type.ndim
            if not has_inexact_dtype(x.type):
                operand = self.known(x)
            elif i and name.startswith(
                "scatter"
            ):  # Most of the result is the zeros that it updates.
                operand = Known(jnp.ones((1,) * rank, x.type.dtype))
            else:
                mask = self.support(x)
                if mask is None:
                    return None
                operand = Known(mask.along(range(rank)).astype(x.type.dtype), mask.arguments)
            if operand is None:
                return None
            operands.append(operand)
        signature = self.site.signature(node)
        if signature is None:
            return None
        counts = on_compact(signature, [x.array for x in operands])[node.outputs.index(value)]
        return Mask.of(counts != 0, frozenset().union(*(x.arguments for x in operands)))

    def _of_total(self, node: Node) -> Mask | None:
        mask = self.support(node.inputs[0])
        kept = (d for d in range(node.inputs[0].type.ndim) if d not in node.op.params["axes"])
        return mask and mask.renamed({old: new for new, old in enumerate(kept)})

    def of_view(self, node: Node, value: Value) -> Mask | None:
        """A reshape that merges or splits the tokens keeps their mask."""
        is_reshape = node.op.primitive.name == "reshape"
        return self._of_sums(node, value) if is_reshape else super().of_view(node, value)


def chosen_share(sources: Iterable[Value]) -> float | None:
    """The share of its options that the nearest ranking chooses. It is a guess, for sizes alone."""
    # With each value goes the share of it that a slice has kept, as of a sort's indices.
    pending = collections.deque[tuple[Value, float | None]]((value, None) for value in sources)
    seen: set[Node] = set()
    while pending and len(seen) < _FARTHEST:
        value, kept = pending.popleft()
        node = value.producer
        if node is None or node in seen or is_matmul(node.op):
            continue
        seen.add(node)
        name, operand = node.op.primitive.name, node.inputs[:1]
        if name in ("approx_top_k", "argmax", "argmin", "reduce_max", "top_k"):
            return value.type.size / operand[0].type.size
        if name == "sort" and kept is not None:
            return kept
        if name == "slice":
            kept = value.type.size / operand[0].type.size
        # A softmax before a threshold has a maximum, which chooses nothing.
        pending += [(x, kept) for x in node.inputs if name not in ("exp", "stop_gradient")]
    return None


def is_routed(sources: Iterable[Value]) -> bool:
    """Whether a matmul's result decides a mask. One that comes of data alone is padding."""
    pending, seen = [*sources], set[Node]()
    while pending and len(seen) < _FARTHEST:
        node = pending.pop().producer
        if node is not None and node not in seen:
            if is_matmul(node.op):
                return True
            seen.add(node)
            pending += node.inputs
    return False
