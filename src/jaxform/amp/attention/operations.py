"""Attention that runs in a vendor's kernel where it can and else in tiles, with its derivatives.

The platform is known only when a program is lowered, so one operation holds both. The derivatives
take the forward pass's results, whose meaning depends on the platform. Only `lower` reads them:
each formula starts again from the operands, so that its own derivatives are right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.functions import mended, of_some
from jaxform._common.mapping import all_mapped, mapped
from jaxform._fuse.loops.online_softmax import TiledSoftmax, Totals
from jaxform._fuse.loops.sweeps import jvp_of
from jaxform._fuse.policies import Attends
from jaxform._fuse.terms import graphs, softmax
from jaxform._fuse.terms.cuts import Cut
from jaxform._fuse.terms.named_axes import Axes, Layout, arrange, separate
from jaxform._fuse.terms.softmax import SoftmaxParts

from ..matmul.plans import in_precision
from ..policy import HALVES
from . import routes
from .calling import Caller
from .operands import Attended, Operands

Some = Sequence[Array | None]
R = TypeVar("R")


class Results(NamedTuple):
    """Attention's result and what its backward pass needs, in the kernel's layouts and padded.

    Attributes:
        lse: The logarithm of each row's denominator. It has a derivative if the call needs it.
        remainder: What `out` lost when it was rounded. A kernel has no use for it, and
            gives `out` again, which takes no memory.
        row_max: Each row's largest score. A kernel gives `Attended.top`.
        total: The sum of `exp(score - row_max)`. A kernel gives `Attended.lse`.
    """

    out: Array
    lse: Array
    remainder: Array
    row_max: Array
    total: Array


@dataclasses.dataclass(frozen=True)
class Problem(Operands):
    """A plan whose first operands are `q`, `k` and `v`. They arrive padded for the kernel."""

    @property
    def result_layout(self) -> Layout:
        return self.call.roles.of_queries(self.call.channels)

    def pad(self, x: Array, axes: Axes, layout: Layout | None = None) -> Array:
        """An array over `axes` with its queries and keys padded, and perhaps in another layout."""
        lengths = {axis: axis.size for axis in axes} | self.lengths

        def one(x: Array) -> Array:
            x = lax.pad(x, jnp.zeros((), x.dtype), [(0, lengths[a] - a.size, 0) for a in axes])
            return x if layout is None else arrange(x, axes, layout, lengths)

        return mapped(one, self.depth)(x)

    def unpad(self, x: Array, axes: Axes, layout: Layout | None = None) -> Array:
        lengths = {axis: axis.size for axis in axes} | self.lengths
        order = axes if layout is None else tuple(axis for group in layout for axis in group)

        def one(x: Array) -> Array:
            x = arrange(x.reshape([lengths[a] for a in order]), order, separate(axes), lengths)
            return lax.slice(x, [0] * len(axes), [axis.size for axis in axes])

        return mapped(one, self.depth)(x)

    def in_tiles(self, *args: Array) -> Results:
        tiles, parts = self._tiles(args)
        operands = self._operands(args)
        totals = tiles.totals(*operands)
        row_max, total, (mean,) = tiles.filled(totals, operands)
        (stand_in,), dtype, axes = parts.means, args[0].dtype, parts.means[0].raw.axes
        empty = 0.0 if self.call.needs_lse else stand_in.empty
        # Without the barrier, XLA may skip the pair of casts, and lose the remainder.
        rounded = lax.optimization_barrier(lax.stop_gradient(mean).astype(dtype))
        halves = (
            jnp.where(tiles.spread(total == 0, mean, axes), empty, mean),
            mean - rounded.astype(mean.dtype),
        )
        lse = row_max + jnp.log(jnp.where(total == 0, 1, total))
        out, remainder = (self.pad(x.astype(dtype), axes, self.result_layout) for x in halves)
        per_row = lse, totals.row_max, totals.total
        lse, *saved = (self.pad(x, parts.softmax.row_axes, self.row_layout) for x in per_row)
        return Results(out, lse, remainder, *saved)

    def smooth(self, results: Sequence[R]) -> list[R]:
        """Those of the results that have a derivative."""
        return [*results[: 1 + self.call.needs_lse]]

    def tangents_in_tiles(
        self, args: Sequence[Array], saved: Sequence[Array], tangents: Some
    ) -> list[Array]:
        """`saved` is what `in_tiles` gave, without `lse`."""
        tiles, parts = self._tiles(args)
        axes, rows = parts.means[0].raw.axes, parts.softmax.row_axes
        row_max, total = (self.unpad(x, rows, self.row_layout) for x in saved[2:])
        mean = jnp.add(
            *(self.unpad(x, axes, self.result_layout).astype(total.dtype) for x in saved[:2])
        )
        totals = Totals(row_max, total, [jnp.where(tiles.spread(total == 0, mean, axes), 0, mean)])
        d_total, d_mean = tiles.tangents(self._operands(args), totals, self._operands(tangents))
        d_lse = self.pad(d_total / jnp.where(total == 0, 1, total), rows, self.row_layout)
        return self.smooth(
            [self.pad(d_mean.astype(args[0].dtype), axes, self.result_layout), d_lse]
        )

    def caller(
        self, platform: str, args: Sequence[Array], varied: Sequence[int] = ()
    ) -> Caller | None:
        """The kernel to call, if there is one. `varied` are the operands that need a gradient."""
        bias, sources = self.call.masks.bias, (self.plan.operands[i] for i in varied)
        is_learned = bias is not None and bias in graphs.dependents([bias], sources, smooth=True)
        route = routes.choose(platform, self, args, is_learned=is_learned)

        def highest(cuts: Sequence[Cut]) -> Array:
            of_all_examples = TiledSoftmax(self._tiles(args)[1].softmax, depth=self.depth)
            return of_all_examples.highest_scores(cuts, self._operands(args))

        return Caller(self, route, args, highest) if route.has_kernel else None

    def deeper(self) -> Problem:
        return dataclasses.replace(self, depth=self.depth + 1)

    @property
    def row_layout(self) -> Layout:
        return self.call.roles.of_scores()[:-1]

    def _tiles(self, args: Sequence[Array]) -> tuple[TiledSoftmax, SoftmaxParts]:
        dtype = args[0].dtype
        parts = cast(SoftmaxParts, softmax.split(in_precision(self.plan, dtype)))
        rounding = dtype if dtype in HALVES else None
        return TiledSoftmax.of(parts.softmax, args, rounding, self.depth), parts

    def _operands(self, arrays: Some) -> list:
        pairs = enumerate(zip(arrays, self.plan.operands, strict=True))
        return [x if x is None or i >= 3 else self.unpad(x, y.axes) for i, (x, y) in pairs]


class Attention(Attends):
    """From the operands to the `Results`."""

    problem: Problem
    is_decided: bool = False

    def formula(self, *args: Array) -> Sequence[Array]:
        smooth = self.problem.smooth(results := self.problem.in_tiles(*args))
        return [*smooth, *map(lax.stop_gradient, results[len(smooth) :])]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        if (caller := self.problem.caller(platform, args)) is None:
            return self.formula(*args)
        attended, lse = caller.forward()
        fast, exact = (
            self.problem.smooth([attended.out, lse]),
            lambda: self.problem.smooth(self.formula(*args)),
        )
        out, lse, *_ = *_unless_inexact(caller.is_exact(), fast, exact), lse
        return Results(out, lse, out, attended.top, attended.lse)

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        out, _, *others = results = self(*primals)
        saved = map(lax.stop_gradient, (out, *others))
        d_results = AttentionTangent(self.problem)(*primals, *saved, *tangents)
        return results, [*d_results, *[None] * (len(results) - len(d_results))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return dataclasses.replace(self, problem=self.problem.deeper())(*all_mapped(args, axes))


class AttentionTangent(Attends):
    """From the operands, the `Results` without `lse`, and their tangents to the results'."""

    problem: Problem

    def formula(self, *args: Array) -> Sequence[Array]:
        problem, count = self.problem, len(self.problem.plan.operands)
        smooth = lambda *xs: problem.smooth(problem.in_tiles(*xs))
        return cast(list[Array], jvp_of(smooth, args[:count], args[-count:])[1])

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        count = len(self.problem.plan.operands)
        varied = tuple(
            i for i, x in enumerate(args[-count:]) if isinstance(x, jax.ShapeDtypeStruct)
        )
        primals = cast(Sequence[Array], args[:-count])
        pairs = zip(cotangents, (primals[count], primals[-1]), strict=False)
        dense = (jnp.zeros_like(like) if x is None else x for x, like in pairs)
        by_index = dict(
            zip(varied, AttentionBackward(self.problem, varied)(*primals, *dense), strict=True)
        )
        return [*[None] * len(primals), *map(by_index.get, range(count))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionTangent(self.problem.deeper())(*all_mapped(args, axes))


class AttentionBackward(Attends):
    """From the operands, the `Results` without `lse`, and cotangents to those of some operands."""

    problem: Problem
    varied: tuple[int, ...]

    def formula(self, *args: Array) -> Sequence[Array]:
        problem, (operands, _, cotangents) = self.problem, self._parts(args)
        fn = of_some(lambda *xs: problem.smooth(problem.in_tiles(*xs)), operands, self.varied)
        return [*jax.vjp(fn, *(operands[i] for i in self.varied))[1](cotangents)]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        problem, (operands, saved, cotangents) = self.problem, self._parts(args)
        if problem.caller(platform, operands) is None:
            tangents = lambda *ts: problem.tangents_in_tiles(operands, saved, ts)
            linear = of_some(tangents, [None] * len(operands), self.varied)
            return jax.linear_transpose(linear, *(operands[i] for i in self.varied))(cotangents)
        if (caller := problem.caller(platform, operands, self.varied)) is None:
            return self.formula(*args)
        d_lse = cotangents[1] if problem.call.needs_lse else None
        grads = caller.backward(self.varied, Attended(saved[0], *saved[2:]), cotangents[0], d_lse)
        return _unless_inexact(caller.is_exact(), grads, lambda: self.formula(*args))

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionBackward(self.problem.deeper(), self.varied)(*all_mapped(args, axes))

    def _parts(self, args: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array], list[Array]]:
        count = len(self.problem.plan.operands)
        return args[:count], args[count : count + 4], [*args[count + 4 :]]


def _unless_inexact(is_exact: Array | None, fast: R, exact: Callable[[], R]) -> R:
    """What the kernel gave, unless a huge or NaN key may have leaked through its mask."""
    return fast if is_exact is None else mended(~is_exact, lambda _: exact(), fast)
