"""Reading each way of writing a mixture as a sum over pairs of a token and an expert.

    gated       (gates[..., None] * outputs).sum(1)     a sum over the experts, or an einsum
    single      gates[:, e, None] * expert(x)           one step of a Python loop
    picked      take_along_axis(outputs, ids, 1)        each index counts as a token
    gathered    einsum("td,tdf->tf", x, w[ids])         so does each here
    ragged      ragged_dot(x, w, sizes)                 a row's expert follows from its position

Each reader gives None if the code is not of its form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._zeros.masks import Mask
from jaxform.graph import Node, Value

from ..regions.lifting import Lifted
from ..terms import build
from ..terms.model import Dot, Matmul, Reduce, Term
from ..terms.named_axes import Axes, Layout, fresh, leaves, size
from . import gates
from .gates import Gates
from .pulling import Experts, are_same

DotOf = Callable[[Op], Dot]


class Choice(NamedTuple):
    """How the pairs are chosen.

    Attributes:
        sources: The values that the choice is computed from.
        chosen: From their arrays to a Boolean array of shape (experts, tokens).
        share: The share of the pairs that is expected to be chosen, if that can be told.
        fill: The result for a token that has no expert, if it is not zero.
    """

    sources: Sequence[Value]
    chosen: Callable[..., Array]
    share: float | None
    fill: float | None = None


class SpelledMixture(NamedTuple):
    """A value, as the sum of a term over the chosen experts and then over any tokens it lacks.

    Attributes:
        layout: That of the value.
        is_dense: Whether the user's code runs every expert on every token.
    """

    value: Value
    layout: Layout
    summand: Term
    region: Experts
    choice: Choice
    is_dense: bool = True


def gated(root: Node, dot: DotOf) -> SpelledMixture | None:
    """A sum or a matmul whose operand is zero for the experts that a token did not choose."""
    known = Gates(_stand_in)
    for side, operand in enumerate(root.inputs):
        views, masked = _reshapes_behind(operand), _before_reshapes(operand)
        mask = known.support(masked)
        for expert_dim in mask.dims if mask and len(mask.dims) > 1 else ():
            assert mask is not None and isinstance(expert_dim, int)
            choice = _by_mask(masked, mask, expert_dim, known)
            region = Experts(root, choice.sources, dot)
            lifted = region.lift(root)
            layout = lifted and _through(region, views, lifted.inputs[side])
            if lifted is None or layout is None:
                continue
            region.expert = layout[expert_dim]
            region.tokens = leaves(*(layout[dim] for dim in _token_dims(mask, expert_dim)))
            if not set(leaves(region.expert)) <= set(leaves(lifted.over)):
                continue
            total = _pulled(region, root, lifted)
            if not _weighs_vectors(total, region):
                summand = _unsummed(total, region)
                return SpelledMixture(root.outputs[0], lifted.outputs[0], summand, region, choice)
    return None


def with_zeros(roots: Sequence[Node]) -> Iterator[Node]:
    """Those of some nodes, in order, that may have a gated operand.

    They share what they learn, so each layer of a deep network is read only once.
    """
    known = Gates(_stand_in)
    for root in roots:
        is_gated = [_sums_a_mask(root, side, known) for side in range(len(root.inputs))]
        if known.unsure or any(is_gated):
            yield root
        while known.unsure:
            known.answers.pop(known.unsure.pop(), None)


def _sums_a_mask(root: Node, side: int, known: Gates) -> bool:
    """Whether an operand's zeros may vary along a dimension that is summed, and along another."""
    operand, params = root.inputs[side], root.op.params
    mask = known.support(_before_reshapes(operand))
    if mask is None or len(mask.dims) < 2:
        return False
    summed = params["axes"] if "axes" in params else params["dimension_numbers"][0][side]
    return bool(_reshapes_behind(operand)) or any(dim in summed for dim in mask.dims)


def _weighs_vectors(total: Term, region: Experts) -> bool:
    """Whether a matmul only weighs one vector for each expert, as attention weighs its values."""
    if not isinstance(total, Matmul) or set(leaves(total.over)) != set(leaves(region.expert)):
        return False
    tokens = set(leaves(region.tokens))
    return not all(tokens <= set(leaves(x.axes)) for x in total.inputs)


def single(root: Node, dot: DotOf) -> SpelledMixture | None:
    """One expert's result, which is zero for the tokens that a router did not give it."""
    (value,), known = root.outputs, Gates(_stand_in)
    mask = known.support(value)
    if mask is None or not mask.dims:
        return None
    choice = _by_mask(value, mask, None, known)
    region = Experts(root, choice.sources, dot)
    lifted = region.lift(root)
    if lifted is None or not gates.is_routed(choice.sources):
        return None
    region.tokens = leaves(*(lifted.outputs[0][dim] for dim in _token_dims(mask, None)))
    return SpelledMixture(value, lifted.outputs[0], _pulled(region, root, lifted), region, choice)


def picked(root: Node, dot: DotOf) -> SpelledMixture | None:
    """A gather of some experts' results for each token."""
    (outputs, indices), region = root.inputs, Experts(root, root.inputs[1:], dot)
    lifted = region.lift(root)
    lookup = lifted and _lookup(root, lifted)
    if lifted is None or lookup is None:
        return None
    region.tokens, region.expert = leaves(*lifted.inputs[1][:-1]), lookup.expert
    choice = _by_indices(root, indices, lookup)
    summand = region.pull(outputs, lifted.inputs[0])
    return SpelledMixture(root.outputs[0], lifted.outputs[0], summand, region, choice)


def gathered(gather: Node, root: Node, dot: DotOf) -> SpelledMixture | None:
    """The last matmul of weights that are gathered for each token."""
    region = _Gathered(root, gather, dot)
    lifted = region.lift(root)
    if lifted is None:
        return None
    summand = _unsummed(_pulled(region, root, lifted), region)
    if region.lookup is None:
        return None
    choice = _by_indices(gather, gather.inputs[1], region.lookup)
    # A weight that is filled with NaN makes the result NaN. Any other fill makes it nothing simple.
    if choice.fill is not None and not math.isnan(choice.fill):
        return None
    return SpelledMixture(
        root.outputs[0], lifted.outputs[0], summand, region, choice, is_dense=False
    )


def ragged(root: Node, dot: DotOf) -> SpelledMixture | None:
    """The last of some ragged matmuls with the same groups."""
    if not _is_plain_ragged(root):
        return None
    region, layout = _Ragged(root, dot), fresh(root.outputs[0].type.shape)
    rows, count = _length(root.outputs[0]), _length(root.inputs[2])
    region.tokens, region.expert = layout[0], fresh([count])[0]
    summand = region.follow(root.outputs[0], layout, 0)

    def chosen(sizes: Array) -> Array:
        ends, positions = jnp.cumsum(sizes)[:, None], jnp.arange(rows, dtype=sizes.dtype)[None]
        return (ends - sizes[:, None] <= positions) & (positions < ends)

    if summand is None or not region.expert:
        return None
    choice = Choice(root.inputs[2:], chosen, 1 / count)
    return SpelledMixture(root.outputs[0], layout, summand, region, choice, is_dense=False)


def _length(value: Value) -> int:
    return value.type.shape[0]


def _stand_in(value: Value) -> Array:
    """While searching, masks are traced only to learn along which dimensions they vary."""
    return jnp.zeros(value.type.shape, value.type.dtype)


def _pulled(region: Experts, root: Node, lifted: Lifted) -> Term:
    inputs = [region.pull(*pair) for pair in zip(root.inputs, lifted.inputs, strict=True)]
    region.absorbed[root] = None
    return region.build(root, lifted, inputs)[0]


def _unsummed(x: Term, region: Experts) -> Term:
    """What a sum or a matmul adds up for one pair of a token and an expert."""
    of_pairs = [axis for axis in leaves(region.tokens, region.expert) if axis in leaves(x.over)]
    if not of_pairs or not isinstance(x, Matmul | Reduce):
        return x
    over = tuple(axis for axis in leaves(x.over) if axis not in of_pairs)
    if over:
        return x.but(axes=[*of_pairs, *x.axes], over=over)
    # So the gates are applied in their own precision, and not rounded as a matmul's operand is.
    return functools.reduce(build.multiply, (build.cast(y, x.dtype) for y in x.inputs))


def _reshapes_behind(value: Value) -> list[Node]:
    """They may have merged the experts with their features, which would blur the mask."""
    views = []
    while value.producer and value.producer.op.primitive.name == "reshape":
        views.append(value.producer)
        (value,) = value.producer.inputs
    return views


def _before_reshapes(value: Value) -> Value:
    views = _reshapes_behind(value)
    return views[-1].inputs[0] if views else value


def _through(region: Experts, views: Sequence[Node], layout: Layout) -> Layout | None:
    for view in views:
        lifted = region.lift(view)
        if lifted is None or not region.unifier.unify_layouts(lifted.outputs[0], layout):
            return None
        (layout,) = lifted.inputs
    return layout


def _token_dims(mask: Mask, expert_dim: int | None) -> list[int]:
    return sorted(dim for dim in mask.dims if isinstance(dim, int) and dim != expert_dim)


def _by_mask(value: Value, mask: Mask, expert_dim: int | None, known: Gates) -> Choice:
    sources = known.sources_of(mask)
    dims = [expert_dim, *_token_dims(mask, expert_dim)]

    def chosen(*arrays: Array) -> Array:
        # The search is repeated on the true arrays. Whatever mask it finds with those is right.
        support = Gates(dict(zip(sources, arrays, strict=True)).get).support(value)
        array, shape = jnp.ones([1] * len(dims), bool), value.type.shape
        if support is not None:
            array = support.within(dims).along(dims)
        array = jnp.broadcast_to(array, [1 if dim is None else shape[dim] for dim in dims])
        return array.reshape(len(array), -1)

    return Choice(sources, chosen, gates.chosen_share(sources))


class _ExpertIndex(NamedTuple):
    """The component of a gather's indices that names an expert, and the axis that it indexes."""

    component: int
    expert: Axes


def _lookup(gather: Node, lifted: Lifted) -> _ExpertIndex | None:
    """None unless the gather takes one position along one axis, and keeps all the others."""
    params, (operand, _) = gather.op.params, lifted.inputs
    mixed = [dim for dim, axes in enumerate(operand) if axes and {*axes} <= {*lifted.over}]
    indexed = params["dimension_numbers"].start_index_map
    if len(mixed) != 1 or mixed[0] not in indexed or params["slice_sizes"][mixed[0]] != 1:
        return None
    return _ExpertIndex(indexed.index(mixed[0]), operand[mixed[0]])


def _by_indices(gather: Node, indices: Value, lookup: _ExpertIndex) -> Choice:
    count, params = size(lookup.expert), gather.op.params
    fills = params["mode"] is lax.GatherScatterMode.FILL_OR_DROP

    def chosen(indices: Array) -> Array:
        ids = indices[..., lookup.component].reshape(1, -1).astype(jnp.int32)
        return (ids if fills else ids.clip(0, count - 1)) == jnp.arange(count)[:, None]

    return Choice([indices], chosen, 1 / count, params["fill_value"] if fills else None)


class _IndexedWeights(Experts):
    """The user's arrays have no axis of experts. Only the terms get one, from the weights."""

    def is_of_pairs(self, axes: Axes) -> bool:
        return True

    def follow(self, value: Value, layout: Layout, depth: int) -> Term | None:
        """What mixes the tokens would mix their experts, so it stays an operand."""
        x = super().follow(value, layout, depth)
        return None if x and x.has(self.expert) and x.mixes(self.tokens) else x

    def build(self, node: Node, lifted: Lifted, inputs: Sequence[Term]) -> Sequence[Term]:
        results = super().build(node, lifted, inputs)
        if not any(x.has(self.expert) for x in inputs):
            return results
        # A block has one expert, so this axis has a length of 1, and changes no layout.
        return [x if x.has(self.expert) else x.but(axes=(*self.expert, *x.axes)) for x in results]


class _Gathered(_IndexedWeights):
    def __init__(self, root: Node, gather: Node, dot: DotOf) -> None:
        self._gather = gather
        super().__init__(root, gather.inputs[1:], dot)
        self._indices = fresh(gather.inputs[1].type.shape)
        self.tokens = leaves(*self._indices[:-1])
        self.lookup: _ExpertIndex | None = None

    def is_start(self, node: Node) -> bool:
        """Whether it gathers by the same indices, as the gathers of other weights and biases do."""
        op, first = node.op, self._gather
        if op.primitive.name != "gather" or not are_same(node.inputs[1], first.inputs[1]):
            return False
        return op.params["mode"] is first.op.params["mode"]

    def follow(self, value: Value, layout: Layout, depth: int) -> Term | None:
        node = value.producer
        if node is None or not self.is_start(node):
            return super().follow(value, layout, depth)
        lifted = self.lift(node)
        lookup = lifted and _lookup(node, lifted)
        if lifted is None or lookup is None or lifted.inputs[1][-1]:
            return None
        self.lookup = self.lookup or lookup
        self.expert = self.lookup.expert
        new = *lifted.outputs[0], *lifted.inputs[1], lookup.expert
        if not self.unifier.unify_layouts(new, (*layout, *self._indices, self.expert)):
            return None
        self.absorbed[node] = None
        return self.pull(node.inputs[0], lifted.inputs[0], depth + 1)


def _is_plain_ragged(node: Node) -> bool:
    """Whether it is `lax.ragged_dot`: rows of a matrix, with a matrix for each group."""
    if node.op.primitive.name != "ragged_dot_general":
        return False
    numbers = node.op.params["ragged_dot_dimension_numbers"]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    has_ranks = [value.type.ndim for value in node.inputs] == [2, 3, 1]
    is_by_rows = [*numbers.lhs_ragged_dimensions, *summed] == [0, 1] and not batch
    return has_ranks and is_by_rows and node.op.params["group_offset"] is None


class _Ragged(_IndexedWeights):
    def __init__(self, root: Node, dot: DotOf) -> None:
        self._sizes = root.inputs[2]
        super().__init__(root, [self._sizes], dot)

    def is_start(self, node: Node) -> bool:
        return _is_plain_ragged(node) and are_same(node.inputs[2], self._sizes)

    def follow(self, value: Value, layout: Layout, depth: int) -> Term | None:
        node = value.producer
        if node is None or not self.is_start(node):
            return super().follow(value, layout, depth)
        (rows, columns), (x, weights, _) = layout, node.inputs
        if not self.unifier.unify(rows, self.tokens):
            return None
        numbers, (inner,) = node.op.params["ragged_dot_dimension_numbers"], fresh(x.type.shape[1:])
        places = {numbers.rhs_group_dimensions[0]: self.expert}
        places[numbers.dot_dimension_numbers[0][1][0]] = inner
        of_weights = tuple(places.get(dim, columns) for dim in range(3))
        inputs = self.pull(x, (rows, inner), depth + 1), self.pull(weights, of_weights, depth + 1)
        self.absorbed[node] = None
        axes = leaves(self.expert, rows, columns)
        return self.layer(Matmul(inputs, axes, value.type.dtype, Dot(), over=inner), node)
