"""Grouping a function's layers by the rows that they need, so that each group has one size."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Body
from jaxform._common.tables import place
from jaxform._common.trees import has_inexact_dtype
from jaxform._zeros.known import Knowledge, Known, Reliance, Traits
from jaxform._zeros.masks import Mask

from .demands import Demand
from .liveness import Liveness, Use
from .sites import BodySite


class Reading(NamedTuple):
    """How a function's arguments are read. They are known by their index among its arrays.

    Attributes:
        readable: Those from which masks may be computed.
        float_masks: The floats among those whose zeros count as a mask.
        runs: Among how many devices the batch is split.
    """

    readable: frozenset[int]
    float_masks: frozenset[int]
    runs: int = 1


class Group(NamedTuple):
    """Some layers, in the order in which they run, and the rows that any of them needs.

    Attributes:
        length: How many rows each layer has.
        is_live: It has a row for each run of the batch. None if all the rows are computed.
    """

    uses: list[Use]
    length: int
    is_live: Array | None

    @property
    def layers(self) -> list[Use]:
        return [use for use in self.uses if use.work]

    @property
    def work(self) -> int:
        return sum(use.work for use in self.uses)

    @property
    def source(self) -> str:
        """The line of its first layer."""
        return place(self.layers[0].op.source)

    @property
    def arguments(self) -> frozenset[int]:
        """The indices of those that its masks come from."""
        masks = filter(None, (use.demand.rows for use in self.uses))
        return frozenset().union(*(mask.arguments for mask in masks))


class Analysis:
    """The live rows of a whole function, as arrays in the current trace."""

    def __init__(self, body: Body, args: Sequence[Array], reading: Reading) -> None:
        def of_argument(i: int) -> Known | None:
            if i not in reading.readable:
                return None
            own = frozenset([i])
            if not has_inexact_dtype(body.inputs[i].aval):
                return Known(jnp.asarray(args[i]), own)
            return Known(lax.stop_gradient(jnp.asarray(args[i])), own, smooth=own)

        self.site = BodySite(body, [Traits()] * len(args))
        self.reliances: list[Reliance] = []
        inputs = self.site.graph.inputs
        knowledge = Knowledge(self.site, inputs, of_argument, reading.float_masks, self.reliances)
        liveness = Liveness(self.site, knowledge, [Demand()] * len(body.outputs))
        self.narrowed, self.queries = liveness.narrowed, liveness.queries
        by_key: dict[Hashable, list[Use]] = collections.defaultdict(list)
        for use in reversed(liveness.uses):
            by_key[_key(use, reading.runs)].append(use)
        with_work = (uses for uses in by_key.values() if any(use.work for use in uses))
        self.groups = [_group(uses, reading.runs) for uses in with_work]


def row_lengths(use: Use) -> tuple[int, ...]:
    return tuple(use.value.type.shape[dim] for dim in use.dims)


def _mask(use: Use, runs: int) -> Mask | None:
    """Its live rows, along its row dimensions in order, or None if it cannot be packed."""
    # On an Explicit mesh, every new operation would have to be told its sharding.
    is_typed = bool(use.value.type.sharding.mesh.explicit_axes)
    if use.demand.rows is None or is_typed or row_lengths(use)[0] % runs:
        return None
    return use.demand.rows.renamed({dim: i for i, dim in enumerate(use.dims)})


def _key(use: Use, runs: int) -> Hashable:
    """Layers share their rows if those are as many, and are live for the same reasons.

    So a head has its own, as has an encoder. Any grouping is right, as a group takes the union.
    """
    length, mask, cause = math.prod(row_lengths(use)), _mask(use, runs), use.demand.cause
    if mask is None:
        return length, cause.source if cause else None
    return length, mask.arguments, mask.is_spread


def _group(uses: list[Use], runs: int) -> Group:
    # Most layers have the very same mask, so the union is taken before the rows are flattened.
    unions: dict[tuple[int, ...], Mask] = {}
    for use in uses:
        lengths, mask = row_lengths(use), _mask(use, runs)
        if mask is not None:
            unions[lengths] = unions.get(lengths, mask) | mask
    flat = [
        jnp.broadcast_to(mask.along(range(len(lengths))), lengths).reshape(runs, -1)
        for lengths, mask in unions.items()
    ]
    is_live = functools.reduce(jnp.logical_or, flat) if flat else None
    return Group(uses, math.prod(row_lengths(uses[0])), is_live)
