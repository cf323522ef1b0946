"""`Cut`: how long the blocks of an axis are."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxform.axes.selections import Block

# Matmuls are quickest on a multiple of this many rows. A short block is not worth rounding up.
_MULTIPLE, _SHORTEST_ROUNDED = 8, 64


class Cut(NamedTuple):
    """An axis of `length` elements, in blocks of `size`. A ragged last block overlaps another."""

    length: int
    size: int

    @classmethod
    def of(cls, length: int, most: int) -> Cut:
        """Blocks of about `most` elements or fewer, which divide the length if any near do."""
        fewest = -(-length // max(most, 1))
        for count in range(fewest, fewest * 3 // 2 + 1):
            if length % count == 0:
                return cls(length, length // count)
        size = -(-length // fewest)
        if size >= _SHORTEST_ROUNDED:
            size += -size % _MULTIPLE
        return cls(length, min(length, size))

    @property
    def blocks(self) -> int:
        """How many blocks there are."""
        return -(-self.length // self.size)

    def block(self, index: Array | int) -> Block:
        return Block.numbered(index, self.size, self.length)
