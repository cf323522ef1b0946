"""A low-rank matrix as its two factors, and what each rearrangement does to them.

Factors and scales are *compact* arrays. Each has the dimensions of the matrix, with length 1 in
those along which it does not vary, and then one more: the rank of a factor, or 1.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import matmuls, primitives
from jaxform._analysis.matmuls import contracted_size

from ..policy import Reason, has_precision

Shape = tuple[int, ...]

# Between float32 arrays, these change no value and no derivative.
_COPIES = primitives.names("convert_element_type copy name pvary sharding_constraint")


@dataclasses.dataclass(frozen=True)
class Factors:
    """The float32 array `(left * right).sum(-1)`.

    Attributes:
        precision: What the author of their matmul set, if anything.
        request: How the user asked for float32 in that matmul, if they did.
    """

    left: Array
    right: Array
    precision: lax.PrecisionLike = dataclasses.field(metadata={"static": True})
    request: Reason | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, op: Op, x: Array, y: Array, request: Reason | None) -> Factors:
        """From a `dot_general` and its operands."""
        *operands, result = matmuls.einsum(op)
        lengths = dict(zip(result, op.out_types[0].shape, strict=True))
        summed = [label for label in operands[0] if label not in result]
        pair = []
        for z, labels in zip((x, y), operands, strict=True):
            order = [labels.index(label) for label in (*result, *summed) if label in labels]
            shape = [lengths[label] if label in labels else 1 for label in result]
            pair.append(z.transpose(order).reshape(*shape, contracted_size(op)).astype(jnp.float32))
        return cls(pair[0], pair[1], op.params["precision"] if has_precision(op) else None, request)

    def negated(self) -> Factors:
        return dataclasses.replace(self, right=-self.right)

    def scaled(self, scale: Callable[[Array, Array], Array], by: Array) -> Factors | None:
        """None if the compact array `by` varies along a dimension of each factor alone."""
        fits = lambda x: jnp.broadcast_shapes(x.shape, by.shape) == x.shape
        if fits(self.right):
            return dataclasses.replace(self, right=scale(self.right, by))
        if fits(self.left):
            return dataclasses.replace(self, left=scale(self.left, by))
        return None

    def moved(self, op: Op, indices: Sequence[Array], result: int) -> Factors | None:
        left, right = (moved(x, op, indices, result) for x in (self.left, self.right))
        if left is None or right is None:
            return None
        return dataclasses.replace(self, left=left, right=right)

    def multiplied(self, op: Op, side: int, other: Array) -> Array:
        """A `dot_general` with this as the operand on `side`."""
        *labels, result = matmuls.einsum(op)
        rank = sum(map(len, labels))  # A label that no dimension has.
        operands: list[Array | list[int]] = [other.astype(jnp.float32), labels[1 - side]]
        for x in (self.left, self.right):
            absent = [d for d, n in enumerate(op.in_types[side].shape) if x.shape[d] != n]
            present = [a for d, a in enumerate(labels[side]) if d not in absent]
            operands += [x.squeeze(absent), [*present, rank]]
        precision = op.params["precision"] if has_precision(op) else self.precision
        with marked(self.request):
            return jnp.einsum(*operands, result, precision=precision)  # type: ignore[call-overload]


jax.tree_util.register_dataclass(Factors)


def marked(request: Reason | None) -> contextlib.AbstractContextManager[object]:
    """The scope in which new matmuls stay in float32, if there is a request for that."""
    return jax.named_scope(request.mark) if request else contextlib.nullcontext()


def compact(x: Array, ndim: int) -> Array:
    """An operand of an elementwise operation on arrays of `ndim` dimensions, as a compact array."""
    return jnp.reshape(x, (*(jnp.shape(x) or (1,) * ndim), 1))


def moved(x: Array, op: Op, indices: Sequence[Array], result: int) -> Array | None:
    """The compact array for one result of an operation, or None if there is no rule for it."""
    name, params = op.primitive.name, op.params
    old, new = op.in_types[0].shape, op.out_types[result].shape
    if name in _COPIES:
        return x
    if name == "stop_gradient":
        return lax.stop_gradient(x)
    if name == "transpose":
        return x.transpose(*params["permutation"], len(old))
    if name in ("broadcast_in_dim", "reshape", "squeeze"):
        return _reshaped(x, old, new) if _keeps_order(op) else None
    if name == "split":
        offset = sum(params["sizes"][:result])
        return _window(x, [offset * (d == params["axis"]) for d in range(len(old))], new)
    if name == "slice" and all(n == 1 for n in params["strides"] or ()):
        return _window(x, params["start_indices"], new)
    return _window(x, indices, new) if name == "dynamic_slice" else None


def on_result(scale: Array, op: Op, side: int) -> Array | None:
    """What scales a `dot_general`'s result as the compact `scale` does its operand on `side`.

    None if it varies along a contracted dimension.
    """
    *operands, result = matmuls.einsum(op)
    labels = operands[side]
    lengths = dict(zip(labels, scale.shape, strict=False))
    if any(lengths[label] != 1 for label in labels if label not in result):
        return None
    order = [labels.index(label) for label in result if label in labels]
    others = [d for d in range(scale.ndim) if d not in order]
    return scale.transpose(*order, *others).reshape([lengths.get(label, 1) for label in result])


def _keeps_order(op: Op) -> bool:
    """Whether the result of a change of shape has the operand's elements, in the same order."""
    name = op.primitive.name
    order = {"reshape": "dimensions", "broadcast_in_dim": "broadcast_dimensions"}.get(name)
    axes = list(op.params[order] or ()) if order else []
    is_same_size = math.prod(op.in_types[0].shape) == math.prod(op.out_types[0].shape)
    return is_same_size and axes == sorted(axes)


def _window(x: Array, starts: Sequence[int | Array], sizes: Shape) -> Array:
    for d, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if x.shape[d] > size:
            x = lax.dynamic_slice_in_dim(x, start, size, d, allow_negative_indices=False)
    return x


def _reshaped(x: Array, old: Shape, new: Shape) -> Array | None:
    """A run of dimensions that is regrouped must be wholly in the array, or wholly absent."""
    if 0 in old:
        return None
    before, after = ([1, *itertools.accumulate(shape, operator.mul)] for shape in (old, new))
    shape = list(new)
    for low, high in itertools.pairwise(sorted({*before} & {*after})):
        size = math.prod(n for d, n in enumerate(x.shape[:-1]) if low < before[d + 1] <= high)
        if size not in (1, high // low):
            return None
        if size == 1:
            shape = [1 if low < after[d + 1] <= high else n for d, n in enumerate(shape)]
    return x.reshape(*shape, x.shape[-1])
