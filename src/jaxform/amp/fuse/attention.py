"""Recognising attention, and calling the fused operation in its place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxform.graph import Node

from ..kernels import dense
from ..kernels.attention import attend
from ..kernels.fused import ATTENTION
from . import axes, edits
from .axes import Axes, Axis, Placed
from .constants import Constants
from .edits import Condition
from .following import Lookup, Match, Miss, Objection, replacement
from .masks import Plan, Planner
from .softmax import Kind, Softmax, State, multiplied

# For shorter sequences XLA's own code is faster, and no kernel takes wider heads.
_SHORTEST, _WIDEST = 64, 256


class _Roles(NamedTuple):
    """The axes behind each dimension of the fused operation's arrays. See `kernels.dense`."""

    batch: Sequence[Axes]
    queries: Axes
    keys: Axes
    heads: Axes
    groups: Axes

    def of_queries(self, features: Axes) -> list[Axes]:
        return [*self.batch, self.queries, self.heads, self.groups, features]

    def of_keys(self, features: Axes) -> list[Axes]:
        return [*self.batch, self.keys, self.heads, features]

    def of_scores(self) -> list[Axes]:
        return [*self.batch, self.heads, self.groups, self.queries, self.keys]


def match(product: Node, constants: Constants, objection: Objection) -> Match:
    """The attention whose scores start as `product`.

    Raises:
        Miss: If there is none.
    """
    left = axes.fresh(product.inputs[0].type.shape)
    right, features, layout = multiplied(product, 0, left)
    softmax = Softmax(product, constants, objection)
    softmax.check_product(product)
    softmax.follow(State(Kind.SCORES, layout))
    if softmax.result is None or softmax.keys is None:
        raise Miss("the weights are not normalised and multiplied by values")
    q, k, v = *map(Placed, product.inputs, (left, right)), softmax.values
    keys, result = softmax.keys, softmax.result
    if not set(axes.leaves(keys)).isdisjoint(q.axes):
        q, k = k, q
    if not set(axes.leaves(keys)).isdisjoint(q.axes):
        raise Miss("the softmax is over an axis that the queries and the keys share")
    queries = _queries(q, k, keys)
    channels = tuple(a for a in v.axes if a not in axes.leaves(*layout))
    _check_sizes(queries, keys, features, channels)
    weights = softmax.weights
    plan = Planner(constants, queries, keys).plan(weights.edits, weights.zeroed, bool(weights.kept))
    q, k, v = (_unrepeated(x) for x in (q, k, v))
    roles = _roles(q.source(), (*k.axes, *v.axes), axes.leaves(*layout), queries, keys)

    def fused(get: Lookup) -> Array:
        query = q.arrange(get(q.value), roles.of_queries(features), full=True)
        for scale in plan.factors:
            query = scale.apply(query, lambda x: x.arrange(get(x.value), roles.of_queries(())))
        key = k.arrange(get(k.value), roles.of_keys(features), full=True)
        value = v.arrange(get(v.value), roles.of_keys(channels), full=True)
        out = _attend(plan, weights.kept, roles, get, query, key, value)
        out = out if weights.gain == 1 else out * weights.gain
        return Placed(result.value, tuple(roles.of_queries(channels))).arrange(out, result.layout)

    read = [x for edit in (*plan.factors, *plan.offsets) for x in edits.operands(edit)]
    read += [condition.of for condition in (*plan.conditions, *weights.kept)]
    operands = [x.value for x in (q, k, v, *read)]
    replaced = replacement(result.value, operands, fused, product)
    return Match(ATTENTION.name, softmax.nodes, list(softmax.states), [replaced])


def _attend(
    plan: Plan, kept: Sequence[Condition], roles: _Roles, get: Lookup, q: Array, k: Array, v: Array
) -> Array:
    def arranged(x: Placed) -> Array:
        return x.arrange(get(x.value), roles.of_scores())

    def all_of(conditions: Sequence[Condition]) -> Array | None:
        held = [condition.holds(arranged) for condition in conditions]
        return functools.reduce(operator.and_, held) if held else None

    mask, offsets = all_of(plan.conditions), None
    if plan.offsets:
        offsets = jnp.zeros((1,) * q.ndim, jnp.float32)
        for edit in plan.offsets:
            offsets = edit.apply(offsets, arranged)
    dtype = functools.reduce(jnp.promote_types, (q.dtype, k.dtype, v.dtype))
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    if mask is not None:  # A kernel adds its mask, which would not hide junk in an unused cache.
        k = jnp.where(jnp.swapaxes(mask.any((-3, -2)), -1, -2)[..., None], k, 0)
    out = attend(q, k, v, mask, offsets, all_of(kept), scale=plan.scale, causal=plan.causal)
    if plan.empty == 0:
        return out
    seen = jnp.where(mask, jnp.float32(0), -jnp.inf) if offsets is None else offsets
    seen = dense.hide(seen, (q.shape[-4], k.shape[-3]), plan.causal, None)
    is_empty = dense.by_query(jnp.max(seen, -1, keepdims=True) == -jnp.inf)
    if math.isnan(plan.empty):
        return out + jnp.where(is_empty, jnp.nan, 0).astype(out.dtype)
    return jnp.where(is_empty, jnp.mean(v, -3, keepdims=True)[..., None, :], out)


def _queries(q: Placed, k: Placed, keys: Axes) -> Axes:
    """Of the axes that only the queries have: one as long as the keys, or else the longest."""

    def family(axis: Axis) -> Iterator[Axis]:
        yield axis
        for part in axis.parts:
            yield from family(part)

    shared = {axis for each in k.layout for axis in each}
    own = [a for each in q.layout for axis in each if axis not in shared for a in family(axis)]
    rank = lambda a: (a.size == axes.size(keys), a.size if isinstance(a.size, int) else math.inf)
    return (max(reversed(own), key=rank),) if own else ()


def _check_sizes(queries: Axes, keys: Axes, features: Axes, channels: Axes) -> None:
    for noun, length in (("queries", axes.size(queries)), ("keys", axes.size(keys))):
        if isinstance(length, int) and length < _SHORTEST:
            raise Miss(f"fusing does not pay for fewer than {_SHORTEST} {noun}")
    for width in map(axes.size, (features, channels)):
        if not isinstance(width, int) or width > _WIDEST:
            raise Miss(f"a head has {width} features, and no kernel takes more than {_WIDEST}")


def _unrepeated(x: Placed) -> Placed:
    """The array before it was repeated, as grouped keys are."""
    source = x.source()
    return source if len(source.axes) < len(x.axes) else x


def _roles(q: Placed, of_keys: Axes, of_scores: Axes, queries: Axes, keys: Axes) -> _Roles:
    """Any choice of the batch and the heads is right. This one seldom needs a transpose."""
    sequence, of_keys = axes.leaves(queries), axes.leaves(of_keys)
    order = axes.leaves(dict.fromkeys([*q.axes, *axes.leaves(of_scores)]))
    order = tuple(a for a in order if a in axes.leaves(of_scores) and a not in axes.leaves(keys))
    others = [a for a in order if a not in sequence]
    leading = order[: order.index(sequence[0])]
    shared = [a for a in others if a in of_keys]
    heads = [a for a in shared if a not in leading] or shared[1:][-1:]
    first = others[:1] if leading else []
    groups = [a for a in others if a not in shared and a not in first]
    batch = [(a,) for a in others if a not in heads and a not in groups]
    return _Roles(batch, queries, keys, tuple(heads), tuple(groups))
