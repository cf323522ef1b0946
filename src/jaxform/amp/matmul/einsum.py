"""A `dot_general` with a label for each axis, as in an einsum, which is easy to transpose.

For `x @ w`, the labels are `(0, 1), (1, 2) -> (0, 2)`. The cotangent of `w` has the same labels in
another order: `(0, 2), (0, 1) -> (1, 2)`.
"""

from __future__ import annotations

import dataclasses

from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding, get_abstract_mesh
from jax.typing import DTypeLike

from jaxform import Op
from jaxform._analysis import matmuls

Dims = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class EinsumSpec:
    """The labels of both operands and the result. A `side` is 0 for left, or 1 for right.

    Attributes:
        sharding: That of the result, on an Explicit mesh.
        highest_precision: Whether a GPU must add all of a long sum in float32, as a gradient needs.
    """

    left: Dims
    right: Dims
    result: Dims
    sharding: NamedSharding | None = None
    highest_precision: bool = False

    @classmethod
    def of(cls, op: Op) -> EinsumSpec:
        left, right, result = map(tuple, matmuls.einsum(op))
        return cls(left, right, result, op.params.get("out_sharding"))

    def summed(self, side: int) -> Dims:
        """The dimensions of an operand that the result lacks."""
        return tuple(d for d, a in enumerate(self._of(side)) if a not in self.result)

    def within_lanes(self, side: int) -> Dims | None:
        """An operand's dimensions other than the batch's, or None if there is no batch."""
        batch = set(self.left) & set(self.right) & set(self.result)
        if not batch:
            return None
        return tuple(d for d, a in enumerate(self._of(side)) if a not in batch)

    def dot(self, x: Array, y: Array, dtype: DTypeLike) -> Array:
        shared = [a for a in self.left if a in self.right]
        batch = [a for a in shared if a in self.result]
        contracted = [a for a in shared if a not in batch]
        free = [a for a in (*self.left, *self.right) if a not in shared]
        numbers = self._dims(contracted), self._dims(batch)
        order = batch + free  # That of the axes in a `dot_general`'s result.

        sharding = self.sharding
        if sharding is not None:
            mesh_axes = dict(zip(self.result, sharding.spec, strict=False))
            sharding = sharding.update(spec=PartitionSpec(*(mesh_axes.get(a) for a in order)))
        precision = lax.Precision.HIGHEST if self.highest_precision else None
        matmul = lax.dot_general(x, y, numbers, precision, dtype, out_sharding=sharding)
        return matmul.transpose([order.index(a) for a in self.result])

    def spread(self, side: int, scale: Array) -> Array:
        """An operand's scale, with the axes of the result."""
        return _arranged(scale, self._of(side), self.result)

    def moved(self, side: int, scale: Array) -> Array:
        """An operand's scale, with the axes of the other operand."""
        return _arranged(scale, self._of(side), self._of(1 - side))

    def transposed(self, side: int, like: Sharding | None = None) -> EinsumSpec:
        """From the result's cotangent and the other operand to the cotangent of this one."""
        whole = NamedSharding(get_abstract_mesh(), PartitionSpec())
        sharding = like if isinstance(like, NamedSharding) else whole
        typed = sharding if sharding.mesh.explicit_axes else None
        return EinsumSpec(
            self.result, self._of(1 - side), self._of(side), typed, highest_precision=True
        )

    def batched(self) -> EinsumSpec:
        """With a new first axis in all three arrays."""
        new = min(0, *self.left, *self.right) - 1  # A label that no axis has.
        sharding = self.sharding
        if sharding is not None:
            sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
        return EinsumSpec((new, *self.left), (new, *self.right), (new, *self.result), sharding)

    def _of(self, side: int) -> Dims:
        return self.right if side else self.left

    def _dims(self, labels: list[int]) -> tuple[list[int], list[int]]:
        """Where some labels are in the left operand, and in the right one."""
        return [self.left.index(a) for a in labels], [self.right.index(a) for a in labels]


def _arranged(x: Array, present: Dims, wanted: Dims) -> Array:
    """`x` with the labels `wanted` in place of `present`. An axis that goes must have size 1."""
    kept = [present.index(a) for a in wanted if a in present]
    x = x.transpose([*kept, *(d for d in range(x.ndim) if d not in kept)])
    x = lax.squeeze(x, range(len(kept), x.ndim))
    return lax.expand_dims(x, [d for d, a in enumerate(wanted) if a not in present])
