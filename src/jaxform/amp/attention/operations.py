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


class _Saved(NamedTuple):
    """The `Results` that the derivatives take."""

    out: Array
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
        """The reverse of `pad`."""
        lengths = {axis: axis.size for axis in axes} | self.lengths
        order = axes if layout is None else tuple(axis for group in layout for axis in group)

        def one(x: Array) -> Array:
            x = arrange(x.reshape([lengths[a] for a in order]), order, separate(axes), lengths)
            return lax.slice(x, [0] * len(axes), [axis.size for axis in axes])

        return mapped(one, self.depth)(x)

    def in_tiles(self, *args: Array) -> Results:
        """The forward pass without a kernel."""
        tiles, parts = self._tiles(args)
        (stand_in,) = parts.means
        dtype, out_axes, row_axes = args[0].dtype, stand_in.raw.axes, parts.softmax.row_axes
        operands = self._operands(args)
        totals = tiles.totals(*operands)
        row_max, total, (mean,) = tiles.filled(totals, operands)

        # Without the barrier, XLA may skip the pair of casts, and lose the remainder.
        rounded = lax.optimization_barrier(lax.stop_gradient(mean).astype(dtype))
        empty = 0.0 if self.call.needs_lse else stand_in.empty
        out = jnp.where(tiles.spread(total == 0, mean, out_axes), empty, mean)
        remainder = mean - rounded.astype(mean.dtype)
        lse = row_max + jnp.log(jnp.where(total == 0, 1, total))
        return Results(
            out=self.pad(out.astype(dtype), out_axes, self.result_layout),
            remainder=self.pad(remainder.astype(dtype), out_axes, self.result_layout),
            lse=self.pad(lse, row_axes, self.row_layout),
            row_max=self.pad(totals.row_max, row_axes, self.row_layout),
            total=self.pad(totals.total, row_axes, self.row_layout),
        )

    def smooth(self, results: Sequence[R]) -> list[R]:
        """Those of the results that have a derivative: `out`, and `lse` if the call needs it."""
        count = 2 if self.call.needs_lse else 1
        return list(results[:count])

    def smooth_in_tiles(self, *args: Array) -> list[Array]:
        return self.smooth(self.in_tiles(*args))

    def tangents_in_tiles(
        self, args: Sequence[Array], saved: _Saved, tangents: Some
    ) -> list[Array]:
        """Those of the smooth results. `saved` is from `in_tiles`."""
        tiles, parts = self._tiles(args)
        out_axes, row_axes = parts.means[0].raw.axes, parts.softmax.row_axes
        row_max = self.unpad(saved.row_max, row_axes, self.row_layout)
        total = self.unpad(saved.total, row_axes, self.row_layout)
        out = self.unpad(saved.out, out_axes, self.result_layout).astype(total.dtype)
        remainder = self.unpad(saved.remainder, out_axes, self.result_layout).astype(total.dtype)
        mean = out + remainder
        mean = jnp.where(tiles.spread(total == 0, mean, out_axes), 0, mean)

        totals = Totals(row_max, total, [mean])
        d_total, d_mean = tiles.tangents(self._operands(args), totals, self._operands(tangents))
        d_lse = self.pad(d_total / jnp.where(total == 0, 1, total), row_axes, self.row_layout)
        d_out = self.pad(d_mean.astype(args[0].dtype), out_axes, self.result_layout)
        return self.smooth([d_out, d_lse])

    def caller(
        self, platform: str, args: Sequence[Array], varied: Sequence[int] = ()
    ) -> Caller | None:
        """The kernel to call, if there is one. `varied` are the operands that need a gradient."""
        bias = self.call.masks.bias
        sources = [self.plan.operands[i] for i in varied]
        is_learned = bias is not None and bias in graphs.dependents([bias], sources, smooth=True)
        route = routes.choose(platform, self, args, is_learned=is_learned)

        def highest(cuts: Sequence[Cut]) -> Array:
            _, parts = self._tiles(args)
            of_all_examples = TiledSoftmax(parts.softmax, depth=self.depth)
            return of_all_examples.highest_scores(cuts, self._operands(args))

        return Caller(self, route, args, highest) if route.has_kernel else None

    def deeper(self) -> Problem:
        """Under one more `vmap`."""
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
        """The operands or their tangents as the plan has them, with `q`, `k` and `v` unpadded."""
        operands = list(arrays)
        for i, (x, term) in enumerate(zip(arrays[:3], self.plan.operands[:3], strict=True)):
            if x is not None:
                operands[i] = self.unpad(x, term.axes)
        return operands


class Attention(Attends):
    """From the operands to the `Results`."""

    problem: Problem
    is_decided: bool = False

    def formula(self, *args: Array) -> Sequence[Array]:
        results = self.problem.in_tiles(*args)
        smooth = self.problem.smooth(results)
        return [*smooth, *map(lax.stop_gradient, results[len(smooth) :])]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        problem = self.problem
        caller = problem.caller(platform, args)
        if caller is None:
            return self.formula(*args)
        attended, lse = caller.forward()
        smooth = _unless_inexact(
            caller.is_exact(),
            fast=problem.smooth([attended.out, lse]),
            exact=lambda: problem.smooth(self.formula(*args)),
        )
        out = smooth[0]
        if problem.call.needs_lse:
            lse = smooth[1]
        return Results(out, lse, remainder=out, row_max=attended.top, total=attended.lse)

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        out, _, remainder, row_max, total = results
        saved = map(lax.stop_gradient, _Saved(out, remainder, row_max, total))
        d_smooth = AttentionTangent(self.problem)(*primals, *saved, *tangents)
        d_others = [None] * (len(results) - len(d_smooth))
        return results, [*d_smooth, *d_others]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return dataclasses.replace(self, problem=self.problem.deeper())(*all_mapped(args, axes))


class AttentionTangent(Attends):
    """From the operands, the `_Saved` arrays and the operands' tangents to the smooth results'."""

    problem: Problem

    def formula(self, *args: Array) -> Sequence[Array]:
        count = len(self.problem.plan.operands)
        operands, tangents = args[:count], args[-count:]
        _, d_smooth = jvp_of(self.problem.smooth_in_tiles, operands, tangents)
        return cast(list[Array], d_smooth)

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        count = len(self.problem.plan.operands)
        primals, tangents = cast(Sequence[Array], args[:-count]), args[-count:]
        varied = tuple(i for i, x in enumerate(tangents) if isinstance(x, jax.ShapeDtypeStruct))
        saved = _Saved(*primals[count:])
        # `total` has the type of `lse`, which is not saved.
        pairs = zip(cotangents, (saved.out, saved.total), strict=False)
        filled = [jnp.zeros_like(like) if x is None else x for x, like in pairs]
        grads = AttentionBackward(self.problem, varied)(*primals, *filled)
        by_index = dict(zip(varied, grads, strict=True))
        return [None] * len(primals) + [by_index.get(i) for i in range(count)]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionTangent(self.problem.deeper())(*all_mapped(args, axes))


class AttentionBackward(Attends):
    """From the operands, the `_Saved` arrays and cotangents to those of the `varied` operands."""

    problem: Problem
    varied: tuple[int, ...]

    def formula(self, *args: Array) -> Sequence[Array]:
        operands, _, cotangents = self._parts(args)
        fn = of_some(self.problem.smooth_in_tiles, operands, self.varied)
        _, backward = jax.vjp(fn, *(operands[i] for i in self.varied))
        return list(backward(cotangents))

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        problem = self.problem
        operands, saved, cotangents = self._parts(args)
        ran_in_tiles = problem.caller(platform, operands) is None
        if ran_in_tiles:
            tangents = lambda *ts: problem.tangents_in_tiles(operands, saved, ts)
            linear = of_some(tangents, [None] * len(operands), self.varied)
            return jax.linear_transpose(linear, *(operands[i] for i in self.varied))(cotangents)
        caller = problem.caller(platform, operands, self.varied)
        if caller is None:  # A kernel ran the forward pass, but none gives the bias's gradient.
            return self.formula(*args)
        attended = Attended(saved.out, top=saved.row_max, lse=saved.total)
        d_lse = cotangents[1] if problem.call.needs_lse else None
        grads = caller.backward(self.varied, attended, cotangents[0], d_lse)
        return _unless_inexact(caller.is_exact(), grads, lambda: self.formula(*args))

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionBackward(self.problem.deeper(), self.varied)(*all_mapped(args, axes))

    def _parts(self, args: Sequence[Array]) -> tuple[Sequence[Array], _Saved, list[Array]]:
        count = len(self.problem.plan.operands)
        out, remainder, row_max, total, *cotangents = args[count:]
        return args[:count], _Saved(out, remainder, row_max, total), cotangents


def _unless_inexact(is_exact: Array | None, fast: R, exact: Callable[[], R]) -> R:
    """What the kernel gave, unless a huge or NaN key may have leaked through its mask."""
    return fast if is_exact is None else mended(~is_exact, lambda _: exact(), fast)
