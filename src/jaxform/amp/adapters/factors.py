"""A low-rank matrix as its two factors, and what each rearrangement does to them.

Factors and scales are *compact* arrays. Each has the dimensions of the matrix, with length 1 in
those along which it does not vary, and then one more: the rank of a factor, or 1. For a matrix
`(a @ b) * s` of shape `[m, n]` and rank r, with a scale for each column:

    a   [m, 1, r]
    b   [1, n, r]
    s   [1, n, 1]

So a transpose, a slice or a reshape of the matrix is the same operation on each of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Op, axes
from jaxform._analysis import matmuls, primitives
from jaxform._analysis.matmuls import contracted_size

from ..policy import Reason, has_precision

Shape = tuple[int, ...]

# Between float32 arrays, these change no value and no derivative.
_COPIES = primitives.names("convert_element_type copy name pvary sharding_constraint")
# Each result is a window on the operand, with the same dimensions.
_WINDOWS = primitives.names("dynamic_slice slice split")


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
        of_x, of_y, result = matmuls.einsum(op)
        lengths = dict(zip(result, op.out_types[0].shape, strict=True))
        summed = [label for label in of_x if label not in result]

        def factor(operand: Array, labels: Sequence[int]) -> Array:
            order = [labels.index(label) for label in (*result, *summed) if label in labels]
            shape = [lengths[label] if label in labels else 1 for label in result]
            return operand.transpose(order).reshape(*shape, contracted_size(op)).astype(jnp.float32)

        precision = op.params["precision"] if has_precision(op) else None
        return cls(factor(x, of_x), factor(y, of_y), precision, request)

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
        """The factors of one result of a rearrangement, or None if there is no rule for it."""
        left, right = (moved(x, op, indices, result) for x in (self.left, self.right))
        if left is None or right is None:
            return None
        return dataclasses.replace(self, left=left, right=right)

    def multiplied(self, op: Op, side: int, other: Array) -> Array:
        """A `dot_general` with this as the operand on `side`."""
        *labels, result = matmuls.einsum(op)
        rank = sum(map(len, labels))  # A label that no dimension has.
        # `einsum` takes each array followed by its labels, and chooses the cheapest order itself.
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
    shape = jnp.shape(x) or (1,) * ndim  # An operand is a scalar, or has every dimension.
    return jnp.reshape(x, (*shape, 1))


def moved(x: Array, op: Op, indices: Sequence[Array], result: int) -> Array | None:
    """The compact array for one result of an operation, or None if there is no rule for it."""
    name = op.primitive.name
    if name in _COPIES:
        return x
    if name == "stop_gradient":
        return lax.stop_gradient(x)
    # A dimension that a broadcast fills would be in neither factor, so no matmul could restore it.
    is_view = name in primitives.VIEWS and op.in_types[0].size == op.out_types[0].size
    if not (is_view or name in _WINDOWS):
        return None
    signature = axes.signature(op)
    if signature is None:
        return None
    shapes = []
    for array in range(signature.operand_count, len(signature.shapes)):
        shape = _compact_shape(signature, x.shape[:-1], array, is_view)
        if shape is None:
            return None
        shapes.append(shape)
    if not is_view and shapes[result] == x.shape[:-1]:  # It varies along nothing that is cut.
        return x

    def of_one_column(column: Array) -> Array:
        return signature.on_pieces([column, *indices], shapes)[result]

    return jax.vmap(of_one_column, in_axes=-1, out_axes=-1)(x)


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


def _compact_shape(
    signature: axes.Signature, operand: Shape, array: int, is_view: bool
) -> Shape | None:
    """The shape of a result, if the first operand is compact and has the shape `operand`.

    None if a dimension joins one along which the operand varies to one along which it does not.
    """
    shape = []
    for dim, length in enumerate(signature.shapes[array]):
        sources = _sources(signature, array, dim) if is_view else [dim]
        varies = {operand[source] == signature.shapes[0][source] for source in sources}
        if len(varies) > 1:
            return None
        shape.append(length if all(varies) else 1)
    return tuple(shape)


def _sources(signature: axes.Signature, array: int, dim: int) -> list[int]:
    """The dimensions of a view's operand that go into one dimension of its result."""
    labels = {factor.label for factor in signature.factors(array, dim)}
    is_mixed = _is_mixed(signature, array, dim)
    sources = []
    for source, length in enumerate(signature.shapes[0]):
        shares_a_label = any(factor.label in labels for factor in signature.factors(0, source))
        if length != 1 and (shares_a_label or (is_mixed and _is_mixed(signature, 0, source))):
            sources.append(source)
    return sources


def _is_mixed(signature: axes.Signature, array: int, dim: int) -> bool:
    """Whether some part of a dimension has no label, as when (4, 6) is reshaped to (6, 4)."""
    labelled = math.prod(factor.run.length for factor in signature.factors(array, dim))
    return labelled != signature.shapes[array][dim]
