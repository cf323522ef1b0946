"""Attention that runs in cuDNN on an NVIDIA GPU and in tiles elsewhere, with its derivatives.

The platform is known only when a program is lowered, so one operation holds both. The derivatives
take the forward pass's results, whose meaning depends on the platform. Only `lower` reads them:
each formula starts again from the operands, so that its own derivatives are right.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.axes import Axes, Layout, arrange, separate
from jaxform._tiling import softmax, terms
from jaxform._tiling.blocks import all_mapped, mapped
from jaxform._tiling.plans import Plan
from jaxform._tiling.policies import Attends
from jaxform._tiling.running import TiledSoftmax, Totals
from jaxform._tiling.softmax import Mean, Split

from ..kernels.widening import HALVES
from ..matmul.plans import in_precision
from . import calling, cudnn
from .matching import Call
from .reference import Kernel

Some = Sequence[Array | None]
R = TypeVar("R")


def kernel_for(platform: str) -> type[Kernel] | None:
    return cudnn.Cudnn if platform == "cuda" else None


class Results(NamedTuple):
    """Attention's result and what its backward pass needs, in the kernel's layouts and padded.

    Attributes:
        remainder: What `out` lost when it was rounded. A kernel gives zeros.
        row_max: Each row's largest score. A kernel gives the logarithm of its denominator.
        total: The sum of `exp(score - row_max)`. A kernel gives ones.
    """

    out: Array
    remainder: Array
    row_max: Array
    total: Array


@dataclasses.dataclass(frozen=True)
class Problem:
    """A plan whose first operands are `q`, `k` and `v`. They arrive padded for the kernel.

    Attributes:
        depth: How many leading dimensions `vmap` has added to every array.
    """

    plan: Plan
    call: Call
    depth: int = 0

    @property
    def result_layout(self) -> Layout:
        return self.call.roles.of_queries(self.call.channels)

    def padded(self, x: Array, axes: Axes, layout: Layout | None = None) -> Array:
        """An array over `axes` with its queries and keys padded, and perhaps in another layout."""
        lengths = {axis: axis.size for axis in axes} | calling.padded_lengths(self.call)

        def pad(x: Array) -> Array:
            x = lax.pad(x, jnp.zeros((), x.dtype), [(0, lengths[a] - a.size, 0) for a in axes])
            return x if layout is None else arrange(x, axes, layout, lengths)

        return mapped(pad, self.depth)(x)

    def unpadded(self, x: Array, axes: Axes, layout: Layout | None = None) -> Array:
        lengths = {axis: axis.size for axis in axes} | calling.padded_lengths(self.call)
        order = axes if layout is None else tuple(axis for group in layout for axis in group)

        def unpad(x: Array) -> Array:
            x = arrange(x.reshape([lengths[a] for a in order]), order, separate(axes), lengths)
            return lax.slice(x, [0] * len(axes), [axis.size for axis in axes])

        return mapped(unpad, self.depth)(x)

    def in_tiles(self, *args: Array) -> Results:
        tiles, parts = self._tiles(args[0].dtype)
        row_max, total, (mean,) = tiles.totals(*self._operands(args))
        stand_in, dtype = cast(Mean, parts.only_mean), args[0].dtype
        is_empty = tiles.spread(total == 0, mean, stand_in.raw.axes)
        # Without the barrier, XLA may skip the pair of casts, and lose the remainder.
        rounded = lax.optimization_barrier(lax.stop_gradient(mean).astype(dtype))
        halves = jnp.where(is_empty, stand_in.empty, mean), mean - rounded.astype(mean.dtype)
        return Results(
            *(self.padded(x.astype(dtype), stand_in.raw.axes, self.result_layout) for x in halves),
            *(self.padded(x, parts.softmax.row_axes, self._row_layout) for x in (row_max, total)),
        )

    def tangent_in_tiles(self, args: Sequence[Array], results: Results, tangents: Some) -> Array:
        """The tangent of `out`, given the results of `in_tiles`."""
        tiles, parts = self._tiles(args[0].dtype)
        axes, rows = parts.means[0].raw.axes, parts.softmax.row_axes
        row_max, total = (self.unpadded(x, rows, self._row_layout) for x in results[2:])
        mean = sum(
            self.unpadded(x, axes, self.result_layout).astype(total.dtype) for x in results[:2]
        )
        mean = jnp.where(tiles.spread(total == 0, cast(Array, mean), axes), 0, mean)
        totals = Totals(row_max, total, [mean])
        _, change = tiles.tangents(self._operands(args), totals, self._operands(tangents))
        return self.padded(change.astype(args[0].dtype), axes, self.result_layout)

    def caller(
        self, platform: str, dtype: jnp.dtype, varied: Sequence[int] = ()
    ) -> calling.Caller | None:
        """The kernel to call, if there is one. `varied` are the operands that need a gradient."""
        kernel, bias = kernel_for(platform), self.call.masks.bias
        if kernel is None or dtype not in HALVES:
            return None
        sources = (self.plan.operands[i] for i in varied)
        has_gradient = bias is not None and bias in terms.dependents([bias], sources, smooth=True)
        return calling.Caller(self.call, kernel, self.depth, has_gradient)

    def deeper(self) -> Problem:
        return dataclasses.replace(self, depth=self.depth + 1)

    @property
    def _row_layout(self) -> Layout:
        return self.call.roles.of_scores()[:-1]

    def _tiles(self, dtype: jnp.dtype) -> tuple[TiledSoftmax, Split]:
        parts = cast(Split, softmax.split(in_precision(self.plan, dtype)))
        return TiledSoftmax(parts.softmax, dtype if dtype in HALVES else None, self.depth), parts

    def _operands(self, arrays: Some) -> list:
        pairs = enumerate(zip(arrays, self.plan.operands, strict=True))
        return [x if x is None or i >= 3 else self.unpadded(x, y.axes) for i, (x, y) in pairs]


class Attention(Attends):
    """From the operands to the `Results`. Only `out` has a derivative."""

    problem: Problem
    is_decided: bool = False

    def formula(self, *args: Array) -> Sequence[Array]:
        out, *others = self.problem.in_tiles(*args)
        return [out, *map(lax.stop_gradient, others)]

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        caller = self.problem.caller(platform, args[0].dtype)
        if caller is None:
            return self.formula(*args)
        out, lse = caller.forward(*args)
        out = _unless_inexact(caller.is_exact(*args), out, lambda: self.formula(*args)[0])
        return Results(out, jnp.zeros_like(out), lse, jnp.ones_like(lse))

    def jvp(self, primals: Some, tangents: Some) -> tuple[list[Array], Some]:
        results = self(*primals)
        (change,) = AttentionTangent(self.problem)(
            *primals, *map(lax.stop_gradient, results), *tangents
        )
        return results, [change, None, None, None]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return dataclasses.replace(self, problem=self.problem.deeper())(*all_mapped(args, axes))


class AttentionTangent(Attends):
    """From the operands, the `Results` and the operands' tangents to the tangent of `out`."""

    problem: Problem

    def formula(self, *args: Array) -> list[Array]:
        count = len(self.problem.plan.operands)
        operands, tangents = args[:count], args[-count:]
        varied = [i for i, tangent in enumerate(tangents) if tangent is not None]
        fn = _of_some(lambda *xs: self.problem.in_tiles(*xs).out, operands, varied)
        return [jax.jvp(fn, [operands[i] for i in varied], [tangents[i] for i in varied])[1]]

    def transpose(
        self, cotangents: Some, args: Sequence[Array | jax.ShapeDtypeStruct | None]
    ) -> Some:
        count = len(self.problem.plan.operands)
        varied = tuple(
            i for i, x in enumerate(args[-count:]) if isinstance(x, jax.ShapeDtypeStruct)
        )
        grads = AttentionBackward(self.problem, varied)(*cast(Some, args[:-count]), *cotangents)
        by_index = dict(zip(varied, grads, strict=True))
        return [*[None] * (len(args) - count), *map(by_index.get, range(count))]

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionTangent(self.problem.deeper())(*all_mapped(args, axes))


class AttentionBackward(Attends):
    """From the operands, the `Results` and a cotangent of `out` to those of some operands."""

    problem: Problem
    varied: tuple[int, ...]

    def formula(self, *args: Array) -> Sequence[Array]:
        return self._pulled(lambda *xs: self.problem.in_tiles(*xs).out, args)

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        operands, results = args[:-5], Results(*args[-5:-1])
        caller = self.problem.caller(platform, args[0].dtype, self.varied)
        if caller is not None:
            grads = self._pulled(
                functools.partial(caller.resumed, results.out, results.row_max), args
            )
            return _unless_inexact(caller.is_exact(*operands), grads, lambda: self.formula(*args))
        tangent = lambda *ts: self.problem.tangent_in_tiles(operands, results, ts)
        linear = _of_some(tangent, [None] * len(operands), self.varied)
        return jax.linear_transpose(linear, *(operands[i] for i in self.varied))(args[-1])

    def _pulled(self, attend: Callable[..., Array], args: Sequence[Array]) -> Sequence[Array]:
        fn = _of_some(attend, args[:-5], self.varied)
        return jax.vjp(fn, *(args[i] for i in self.varied))[1](args[-1])

    def batch(self, args: Some, axes: Sequence[int | None]) -> list[Array]:
        return AttentionBackward(self.problem.deeper(), self.varied)(*all_mapped(args, axes))


def _of_some(fn: Callable[..., Array], args: Some, varied: Sequence[int]) -> Callable[..., Array]:
    def partial(*some: Array) -> Array:
        new = dict(zip(varied, some, strict=True))
        return fn(*(new.get(i, x) for i, x in enumerate(args)))

    return partial


def _unless_inexact(is_exact: Array | None, fast: R, exact: Callable[[], R]) -> R:
    """What the kernel gave, unless a huge or NaN key may have leaked through its mask."""
    return fast if is_exact is None else lax.cond(is_exact, lambda x: x, lambda _: exact(), fast)
