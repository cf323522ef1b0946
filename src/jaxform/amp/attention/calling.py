"""Running attention in the first kernel that fits its mask, and mending rows that see no key."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.meshes import vary

from . import dense, masking
from .kernel import Takes
from .masked import Highest, InBlocks, Masked
from .native import Native, Spans
from .operands import Attended, Operands
from .routes import Route

R = TypeVar("R")
_Way = Native | Masked | InBlocks
_SAMPLES = 65


@dataclasses.dataclass(frozen=True, eq=False)
class Caller:
    """Calls the kernels of a `Route`. The first three of `args` have been padded."""

    operands: Operands
    route: Route
    args: Sequence[Array]
    highest: Highest

    def is_exact(self) -> Array | None:
        """Whether the kernel gives what the user's code does. None if it always does."""
        masks, route, tests = self.operands.call.masks, self.route, []
        limit = masks.largest_score
        if self.args[0].dtype == jnp.float16 and route.masked:
            limit = min(limit, -masking.floor(jnp.float16) / 4)
        if limit < math.inf:
            tests.append(self._largest_score < limit)
        if masks.arrays and not route.masked:
            tests.append(functools.reduce(operator.or_, self._fits))
        return functools.reduce(operator.and_, tests) if tests else None

    def forward(self) -> tuple[Attended, Array]:
        """With what the user's code gives in a row that sees no key, and the true log-sum-exp."""
        masks = self.operands.call.masks
        result = self._first_that_fits(lambda way: way.forward(self._padded))
        if not masks.arrays:
            return result, result.lse
        lse = jnp.where(
            result.top == -jnp.inf,
            masks.fill + math.log(self.operands.grid[1].size),
            result.top + result.lse,
        )
        out = self._with_empty_rows(result, self._padded)
        if self._needed is not None:  # Such a row counts as empty, but must not be NaN.
            out = jnp.where(self._needed[..., None, None, None], out, 0)
            lse = jnp.where(self._needed[..., None, None, :], lse, 0)
        return result._replace(out=out), lse

    def backward(
        self, varied: Sequence[int], saved: Attended, cotangent: Array, d_lse: Array | None
    ) -> list[Array]:
        """The cotangents of some operands."""
        args, masks, of_empty_rows = self._padded, self.operands.call.masks, None
        if masks.arrays:
            if masks.empty == 1 and 2 in varied:
                mean = lambda v: self._with_empty_rows(saved, [*args[:2], v, *args[3:]])
                (of_empty_rows,) = jax.vjp(mean, args[2])[1](cotangent)
            out, cotangent = (jnp.where(saved.is_empty, 0, x) for x in (saved.out, cotangent))
            saved = saved._replace(out=out)
        if d_lse is not None:
            saved = saved._replace(out=_result_carrying_d_lse(saved.out, cotangent, d_lse))
        grads = self._first_that_fits(lambda way: way.backward(args, varied, saved, cotangent))
        if of_empty_rows is not None:
            grads[varied.index(2)] += of_empty_rows
        return [dense.resized(x, self.args[i].shape) for i, x in zip(varied, grads, strict=True)]

    @functools.cached_property
    def _padded(self) -> list[Array]:
        return self.operands.padded(self.args)

    @functools.cached_property
    def _needed(self) -> Array | None:
        return self.operands.needed_rows(self._padded)

    @functools.cached_property
    def _largest_score(self) -> Array:
        """A bound on their magnitude before any mask or bias."""
        call, (q, k, _) = self.operands.call, self.operands.qkv(self._padded, self.operands.whole)
        a, b = (jnp.sum(jnp.square(x.astype(jnp.float32)), -1).max() for x in (q, k))
        bound = call.scale * jnp.sqrt(a) * jnp.sqrt(b)
        if call.modifier is None:
            return bound
        return jnp.abs(
            call.modifier(bound * jnp.linspace(-1, 1, _SAMPLES, dtype=jnp.float32))
        ).max()

    @functools.cached_property
    def _natives(self) -> list[Native]:
        operands, masks, spans = self.operands, self.operands.call.masks, None
        if masks.arrays and self.route.native:
            largest = self._largest_score if masks.bias else jnp.float32(0)
            spans = Spans.of(operands, self._padded, largest)
        natives = []
        for kernel in self.route.native:
            if self._needed is None or kernel.takes is not Takes.LENGTHS:
                natives.append(Native(operands, kernel, spans))
            elif spans is None:
                natives.append(Native(operands, kernel, Spans.in_band(operands, self._needed)))
            else:
                natives.append(Native(operands, kernel, spans.of_only(self._needed)))
                if len({*operands.lengths.values()}) == 1:  # The padding may be at the start.
                    natives.append(natives[-1].shifted())
        return natives

    @functools.cached_property
    def _fits(self) -> list[Array]:
        return [way.fits() for way in self._natives]

    def _first_that_fits(self, run: Callable[[_Way], R]) -> R:
        ways: list[_Way] = [*self._natives]
        if self.route.masked:
            masked = Masked(self.operands, self.route.masked)
            ways.append(
                InBlocks(masked, self.route.side, self.highest) if self.route.side else masked
            )
        branch = lambda way: jax.tree.map(lambda x: vary(x, self.args[0]), run(way))
        if len(ways) == 1:
            return branch(ways[0])
        index = jnp.argmax(jnp.stack([*self._fits[: len(ways) - 1], jnp.bool(True)]))
        return lax.switch(index, [functools.partial(branch, way) for way in ways])

    def _with_empty_rows(self, result: Attended, args: Sequence[Array]) -> Array:
        empty = self.operands.call.masks.empty
        if empty == 0:
            return result.out
        v = self.operands.qkv(args, self.operands.whole)[2]
        mean = jnp.mean(
            lax.slice_in_dim(v, 0, self.operands.grid[1].size, axis=-3), -3, keepdims=True
        )
        return jnp.where(
            result.is_empty, jnp.nan if math.isnan(empty) else mean[..., None, :], result.out
        )


def _result_carrying_d_lse(out: Array, cotangent: Array, d_lse: Array) -> Array:
    """A stand-in for the result that makes the backward kernel apply `d_lse` too.

    The kernel reads the result only to subtract `dot(out, cotangent)` from each weight's cotangent,
    and the log-sum-exp's own cotangent is added in that same place.
    """
    d_out = cotangent.astype(jnp.float32)
    size = jnp.abs(d_out).max(-1, keepdims=True)
    unit = d_out / jnp.where(size == 0, 1, size)
    along = dense.by_query(d_lse[..., None]) / jnp.sum(d_out * unit, -1, keepdims=True)
    return (out.astype(jnp.float32) - jnp.where(size == 0, 0, along * unit)).astype(out.dtype)
