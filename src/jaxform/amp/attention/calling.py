"""Running a `Call` through a kernel. Shapes are as in `dense`, after any axes of `vmap`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.axes import Axis, Layout, arrange
from jaxform._tiling.blocks import mapped
from jaxform._tiling.evaluation import Evaluator
from jaxform._tiling.terms import Term

from . import cudnn, dense, masking
from .matching import Call
from .reference import Kernel
from .sharding import KEYS, OUT, QUERIES, ROWS, SCORES, VALUES, on_shards

_OPERANDS = QUERIES, KEYS, VALUES, SCORES, SCORES


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array | None
    bias: Array | None


def padded_lengths(call: Call) -> dict[Axis, int]:
    """The lengths of the queries and keys that cuDNN gets right."""
    (row,), (column,) = call.roles.queries, call.roles.keys
    rows, columns = cudnn.padded_length(row.size), cudnn.padded_length(column.size)
    return {row: rows, column: max(rows, columns) if call.masks.causal else columns}


@dataclasses.dataclass(frozen=True)
class Caller:
    """Its arguments are a region's operands, of which the first three are padded `q`, `k` and `v`.

    Attributes:
        depth: How many leading dimensions `vmap` has added to every array.
        has_bias_gradient: Whether the backward kernel must give the bias's cotangent.
    """

    call: Call
    kernel: type[Kernel]
    depth: int
    has_bias_gradient: bool = False

    def forward(self, *args: Array) -> tuple[Array, Array]:
        """The result, and the logarithm of each softmax's denominator."""
        operands = self._operands(args)
        out, lse = on_shards(self._forward, operands, _OPERANDS, (OUT, ROWS))
        return self._with_empty_rows(out, operands), lse

    def resumed(self, out: Array, lse: Array, *args: Array) -> Array:
        """The result again, as a function whose derivative is the backward kernel."""

        @jax.custom_vjp
        def attend(operands: Operands, out: Array, lse: Array) -> Array:
            return out

        def backward(saved: tuple[Operands, Array, Array], cotangent: Array) -> tuple:
            operands, out, lse = saved
            kinds = [QUERIES, KEYS, VALUES, *[SCORES] * self.has_bias_gradient]
            arrays = *operands, out, lse, cotangent
            dq, dk, dv, *bias = on_shards(
                self._backward, arrays, (*_OPERANDS, OUT, ROWS, OUT), kinds
            )
            return Operands(dq, dk, dv, None, bias[0] if bias else None), None, None

        attend.defvjp(lambda *saved: (saved[1], saved), backward)
        operands = self._operands(args)
        if self.call.masks.empty != 0:
            out = jnp.where(self._empty_rows(operands), 0, out)
        return self._with_empty_rows(attend(operands, out, lse), operands)

    def is_exact(self, *args: Array) -> Array | None:
        """Whether the scores are finite and small enough for the kernel's masks. None if always."""
        limit = self.call.masks.largest_score
        if args[0].dtype == jnp.float16 and (self.call.masks.mask or self.call.masks.bias):
            limit = min(limit, -masking.floor(jnp.float16) / 4)
        if limit == math.inf:
            return None
        q, k, *_ = self._operands(args)
        a, b = (jnp.sum(jnp.square(x.astype(jnp.float32)), -1).max() for x in (q, k))
        return self.call.scale * jnp.sqrt(a) * jnp.sqrt(b) < limit

    def _operands(self, args: Sequence[Array]) -> Operands:
        q, k, v, mask, bias = mapped(self._arranged, self.depth)(*args)
        if (
            mask is not None
        ):  # A kernel adds its mask, which would not hide junk in an unused cache.
            k = jnp.where(jnp.swapaxes(mask.any((-3, -2)), -1, -2)[..., None], k, 0)
        return Operands(q, k, v, mask, bias)

    def _arranged(self, *args: Array) -> Operands:
        call, roles, evaluate = self.call, self.call.roles, Evaluator(args)
        padded = padded_lengths(call)

        def lengths(layout: Layout) -> dict[Axis, int]:
            return {axis: padded.get(axis, axis.size) for axes in layout for axis in axes}

        def broadcastable(x: Term | None, layout: Layout) -> Array | None:
            if x is None:
                return None
            kept = tuple(axes if x.has(axes) else () for axes in layout)
            widths = [(0, sum(padded.get(a, a.size) - a.size for a in axes), 0) for axes in kept]
            array = evaluate.arranged(x, kept)
            array = array if x.dtype == jnp.bool else array.astype(jnp.float32)
            return lax.pad(array, jnp.zeros((), array.dtype), widths)

        layouts = (
            roles.of_queries(call.features),
            roles.of_keys(call.features),
            roles.of_keys(call.channels),
        )
        q, k, v = (
            arrange(array, x.axes, layout, lengths(layout))
            for array, x, layout in zip(args, (call.q, call.k, call.v), layouts, strict=False)
        )
        if (factor := broadcastable(call.factor, roles.of_queries(()))) is not None:
            q = (q * factor).astype(q.dtype)
        mask, bias = (
            broadcastable(x, roles.of_scores()) for x in (call.masks.mask, call.masks.bias)
        )
        return Operands(q, k, v, mask, bias)

    @property
    def _keys(self) -> int | None:
        """How many keys there are, if the rest are padding that the causal flag does not hide."""
        (column,) = self.call.roles.keys
        is_padded = padded_lengths(self.call)[column] != column.size
        return column.size if is_padded and not self.call.masks.causal else None

    def _whole_bias(self, operands: Operands) -> Array | None:
        """What the kernel must add to each score, in float32."""
        q, k, _, mask, bias = operands
        if bias is None and mask is not None:
            bias = jnp.where(mask, jnp.float32(0), -jnp.inf)
        shape = q.shape[-4], k.shape[-3]
        return None if bias is None else dense.hide(bias, shape, self.call.masks.causal, self._keys)

    def _empty_rows(self, operands: Operands) -> Array:
        bias = self._whole_bias(operands)
        return (
            jnp.bool(False)
            if bias is None
            else dense.by_query(jnp.max(bias, -1, keepdims=True) == -jnp.inf)
        )

    def _with_empty_rows(self, out: Array, operands: Operands) -> Array:
        """The kernel gives zeros for a row that sees no key."""
        if self.call.masks.empty == 0:
            return out
        values = lax.slice_in_dim(operands.v, 0, self.call.roles.keys[0].size, axis=-3)
        mean = jnp.mean(values, -3, keepdims=True)[..., None, :]
        return jnp.where(
            self._empty_rows(operands), jnp.nan if math.isnan(self.call.masks.empty) else mean, out
        )

    def _prepare(self, operands: Operands) -> tuple[Kernel, masking.Prepared | None]:
        bias = self._whole_bias(operands)
        kernel = self.kernel(
            self.call.scale, self.call.masks.causal, self._keys if bias is None else None
        )
        may_absorb = operands.bias is not None
        return kernel, None if bias is None else masking.prepare(
            bias, operands.q.dtype, may_absorb=may_absorb
        )

    def _forward(self, *arrays: Array) -> list[Array]:
        q, k, v, *_ = operands = Operands(*arrays)
        kernel, prepared = self._prepare(operands)
        if prepared is None:
            return list(kernel.forward(q, k, v, None))
        out, lse = kernel.forward(masking.without(prepared.absorbed, q), k, v, prepared.bias)
        return [masking.without(prepared.empty, out), lse]

    def _backward(self, *arrays: Array) -> list[Array]:
        q, k, v, mask, bias, out, lse, cotangent = arrays
        kernel, prepared = self._prepare(Operands(q, k, v, mask, bias))
        if prepared is None:
            return kernel.backward((q, k, v, None), (out, lse), cotangent, of_bias=False)
        cotangent = masking.without(prepared.empty, cotangent)
        operands = masking.without(prepared.absorbed, q), k, v, prepared.bias
        dq, dk, dv, *d_bias = kernel.backward(
            operands, (out, lse), cotangent, of_bias=self.has_bias_gradient
        )
        if prepared.absorbed is not None:
            grads = masking.without(prepared.absorbed, dq), dk
            dq, dk = masking.add_absorbed_gradients(
                grads, (q, k, v), mask, prepared.bias, prepared.absorbed, cotangent, self.call.scale
            )
        return [dq, dk, dv, *(dense.sum_to(x, bias) for x in d_bias)]
