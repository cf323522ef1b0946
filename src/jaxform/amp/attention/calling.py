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
# How many evenly spaced scores a modifier is tried on, to bound what it gives. They include 0.
_SAMPLES = 65
_VALUES = 2  # The index of `v` among the operands.


@dataclasses.dataclass(frozen=True, eq=False)
class Caller:
    """Calls the kernels of a `Route`. The first three of `args` have been padded."""

    operands: Operands
    route: Route
    args: Sequence[Array]
    highest: Highest

    def is_exact(self) -> Array | None:
        """Whether the kernel gives what the user's code does. None if it always does."""
        masks = self.operands.call.masks
        limit = masks.largest_score
        if self.args[0].dtype == jnp.float16 and self.route.masked:
            # A hidden key's bias is finite, and must outweigh any difference between two scores.
            limit = min(limit, -masking.floor(jnp.float16) / 4)
        tests = []
        if limit < math.inf:
            tests.append(self._largest_score < limit)
        if masks.arrays and not self.route.masked:
            tests.append(functools.reduce(operator.or_, self._fits))
        return functools.reduce(operator.and_, tests) if tests else None

    def forward(self) -> tuple[Attended, Array]:
        """With what the user's code gives in a row that sees no key, and the true log-sum-exp."""
        masks = self.operands.call.masks
        result = self._first_that_fits(lambda way: way.forward(self._padded))
        if not masks.arrays:
            return result, result.lse
        _, keys = self.operands.grid
        lse_if_empty = masks.fill + math.log(keys.size)  # Every score of the row is the fill.
        lse = jnp.where(result.top == -jnp.inf, lse_if_empty, result.top + result.lse)
        out = self._with_empty_rows(result, self._padded)
        if self._needed is not None:  # A row that is not needed is empty, but must not be NaN.
            out = jnp.where(self._needed[..., None, None, None], out, 0)
            lse = jnp.where(self._needed[..., None, None, :], lse, 0)
        return result._replace(out=out), lse

    def backward(
        self, varied: Sequence[int], saved: Attended, cotangent: Array, d_lse: Array | None
    ) -> list[Array]:
        """The cotangents of the operands with the indices `varied`."""
        args, masks = self._padded, self.operands.call.masks
        dv_of_empty_rows = None
        if masks.arrays:
            if masks.empty == 1 and _VALUES in varied:
                dv_of_empty_rows = self._dv_of_empty_rows(saved, cotangent)
            # The kernel has no part in an empty row's result.
            saved = saved._replace(out=jnp.where(saved.is_empty, 0, saved.out))
            cotangent = jnp.where(saved.is_empty, 0, cotangent)
        if d_lse is not None:
            saved = saved._replace(out=_result_carrying_d_lse(saved.out, cotangent, d_lse))
        grads = self._first_that_fits(lambda way: way.backward(args, varied, saved, cotangent))
        if dv_of_empty_rows is not None:
            grads[varied.index(_VALUES)] += dv_of_empty_rows
        return [dense.resized(x, self.args[i].shape) for i, x in zip(varied, grads, strict=True)]

    @functools.cached_property
    def _padded(self) -> list[Array]:
        return self.operands.padded(self.args)

    @functools.cached_property
    def _needed(self) -> Array | None:
        return self.operands.needed_rows(self._padded)

    @functools.cached_property
    def _largest_score(self) -> Array:
        """A bound on their magnitude before any mask or bias, by the Cauchy-Schwarz inequality."""
        call = self.operands.call
        q, k, _ = self.operands.qkv(self._padded, self.operands.whole)
        q_squared, k_squared = (
            jnp.sum(jnp.square(x.astype(jnp.float32)), -1).max() for x in (q, k)
        )
        bound = call.scale * jnp.sqrt(q_squared) * jnp.sqrt(k_squared)
        if call.modifier is None:
            return bound
        samples = bound * jnp.linspace(-1, 1, _SAMPLES, dtype=jnp.float32)
        return jnp.abs(call.modifier(samples)).max()

    @functools.cached_property
    def _natives(self) -> list[Native]:
        """The calls that need no mask array, in the order in which they are tested."""
        operands, masks = self.operands, self.operands.call.masks
        spans = None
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
                native = Native(operands, kernel, spans.of_only(self._needed))
                natives.append(native)
                queries, keys = operands.lengths.values()
                if queries == keys:  # The padding may be at the start.
                    natives.append(native.shifted())
        return natives

    @functools.cached_property
    def _fits(self) -> list[Array]:
        return [way.fits() for way in self._natives]

    def _first_that_fits(self, run: Callable[[_Way], R]) -> R:
        """`run(way)`, for a way that is chosen when the program runs. The last is not tested."""
        ways: list[_Way] = list(self._natives)
        if self.route.masked:
            masked = Masked(self.operands, self.route.masked)
            if self.route.side:
                ways.append(InBlocks(masked, self.route.side, self.highest))
            else:
                ways.append(masked)

        def branch(way: _Way) -> R:
            # In a `shard_map`, the results of all branches must vary along the same axes.
            return jax.tree.map(lambda x: vary(x, self.args[0]), run(way))

        if len(ways) == 1:
            return branch(ways[0])
        fits = [*self._fits[: len(ways) - 1], jnp.bool(True)]
        first = jnp.argmax(jnp.stack(fits))
        return lax.switch(first, [functools.partial(branch, way) for way in ways])

    def _with_empty_rows(self, result: Attended, args: Sequence[Array]) -> Array:
        """The result with zero, NaN or the mean of the values in each row that sees no key."""
        empty = self.operands.call.masks.empty
        if empty == 0:
            return result.out
        _, _, v = self.operands.qkv(args, self.operands.whole)
        _, keys = self.operands.grid
        unpadded = lax.slice_in_dim(v, 0, keys.size, axis=-3)
        mean = jnp.mean(unpadded, -3, keepdims=True)
        is_empty = result.is_empty
        fill = jnp.nan if math.isnan(empty) else mean[..., None, :]
        return jnp.where(is_empty, fill, result.out)

    def _dv_of_empty_rows(self, saved: Attended, cotangent: Array) -> Array:
        """What the values' cotangent gets from the empty rows, whose result is their mean."""
        q, k, v, *others = self._padded
        _, backward = jax.vjp(lambda v: self._with_empty_rows(saved, [q, k, v, *others]), v)
        return backward(cotangent)[0]


def _result_carrying_d_lse(out: Array, cotangent: Array, d_lse: Array) -> Array:
    """A stand-in for the result that makes the backward kernel apply `d_lse` too.

    The kernel reads the result only to subtract `dot(out, cotangent)` from each weight's cotangent,
    and the log-sum-exp's own cotangent is added in that same place. So the result is moved along
    the cotangent, until that product is smaller by `d_lse`.
    """
    d_out = cotangent.astype(jnp.float32)
    size = jnp.abs(d_out).max(-1, keepdims=True)
    unit = d_out / jnp.where(size == 0, 1, size)  # The square of `d_out` itself could underflow.
    along = dense.by_query(d_lse[..., None]) / jnp.sum(d_out * unit, -1, keepdims=True)
    return (out.astype(jnp.float32) - jnp.where(size == 0, 0, along * unit)).astype(out.dtype)
