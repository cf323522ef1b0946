"""A low-rank matrix as its two factors, and what each rearrangement does to them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import dimensions

from ..policy import has_precision, requested

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Factors:
    """The array `(left * right).sum(-1)`. A factor has size 1 in each dimension that it lacks."""

    left: Array
    right: Array
    precision: lax.Precision | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, op: Op, x: Array, y: Array) -> Factors:
        """From a `dot_general` and its operands."""
        (summed, batch), shape = op.params["dimension_numbers"], op.out_types[0].shape
        start, middle = len(batch[0]), x.ndim - len(summed[0])
        pair = []
        for i, (z, absent) in enumerate(
            ((x, range(middle, len(shape))), (y, range(start, middle)))
        ):
            free = [d for d in range(z.ndim) if d not in (*summed[i], *batch[i])]
            sizes = [1 if d in absent else n for d, n in enumerate(shape)]
            pair.append(z.transpose(*batch[i], *free, *summed[i]).reshape(*sizes, -1))
        is_exact = has_precision(op) or requested(op.scope)
        return cls(pair[0], pair[1], lax.Precision.HIGHEST if is_exact else None)

    def map(self, fn: Callable[[Array], Array]) -> Factors:
        return Factors(fn(self.left), fn(self.right), self.precision)

    def scaled(self, scale: Callable[[Array, Array], Array], by: Array) -> Factors | None:
        """None if `by` varies along a dimension of each factor alone."""
        by = by.reshape(*[1] * (self.left.ndim - 1 - by.ndim), *by.shape, 1)
        for side in ("right", "left"):
            x = getattr(self, side)
            if jnp.broadcast_shapes(x.shape, by.shape) == x.shape:
                return dataclasses.replace(self, **{side: scale(x, by)})
        return None

    def moved(self, op: Op, indices: Sequence[Array], result: int) -> Factors | None:
        """Those of one result of an operation, or None if they are not followed through it."""
        name, params = op.primitive.name, op.params
        old, new = op.in_types[0].shape, op.out_types[result].shape
        if name == "transpose":
            return self.map(lambda x: x.transpose(*params["permutation"], len(old)))
        if name == "neg":
            return dataclasses.replace(self, right=-self.right)
        if name == "stop_gradient":
            return self.map(lax.stop_gradient)
        if name in ("broadcast_in_dim", "reshape", "squeeze"):
            is_plain = math.prod(old) == math.prod(new) and not (
                name == "reshape" and params["dimensions"]
            )
            return self._reshaped(old, new) if is_plain else None
        if name == "split":
            offset = sum(params["sizes"][:result])
            return self._window([offset * (d == params["axis"]) for d in range(len(old))], new)
        if name == "slice" and not any(n != 1 for n in params["strides"] or ()):
            return self._window(params["start_indices"], new)
        if name == "dynamic_slice":
            return self._window(indices, new)
        return self if old == new and name != "rev" else None

    def _window(self, starts: Sequence[int | Array], sizes: Shape) -> Factors:
        def cut(x: Array) -> Array:
            for d, (start, size) in enumerate(zip(starts, sizes, strict=True)):
                if x.shape[d] > size:
                    x = lax.dynamic_slice_in_dim(x, start, size, d, allow_negative_indices=False)
            return x

        return self.map(cut)

    def _reshaped(self, old: Shape, new: Shape) -> Factors | None:
        """A run of dimensions that is regrouped must be wholly in a factor, or wholly absent."""
        before, after = ([1, *itertools.accumulate(x, operator.mul)] for x in (old, new))
        edges, pair = sorted({*before} & {*after}), []
        for x in (self.left, self.right):
            shape = list(new)
            for low, high in itertools.pairwise(edges):
                size = math.prod(
                    n for d, n in enumerate(x.shape[:-1]) if low < before[d + 1] <= high
                )
                if size not in (1, high // low):
                    return None
                if size == 1:
                    shape = [1 if low < after[d + 1] <= high else n for d, n in enumerate(shape)]
            pair.append(x.reshape(*shape, x.shape[-1]))
        return Factors(pair[0], pair[1], self.precision)

    def multiplied(self, op: Op, side: int, other: Array) -> Array:
        """A `dot_general` with this as the operand on `side`."""
        *labels, result = dimensions.einsum(op)
        operands: list[Array | list[int]] = [other.astype(jnp.float32), labels[1 - side]]
        for x in (self.left, self.right):
            absent = [d for d, n in enumerate(op.in_types[side].shape) if x.shape[d] != n]
            present = [a for d, a in enumerate(labels[side]) if d not in absent]
            operands += [x.squeeze(absent).astype(jnp.float32), [*present, sum(map(len, labels))]]
        precision = op.params["precision"] if has_precision(op) else self.precision
        return jnp.einsum(*operands, result, precision=precision)  # type: ignore[call-overload]


jax.tree_util.register_dataclass(Factors)
