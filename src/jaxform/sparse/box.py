"""A `BCOO` array as a box."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import sparse
from jax.experimental.sparse import BCOO
from jax.typing import DTypeLike

from jaxform import Box
from jaxform._common import promotion


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


class Sparse(Box):
    data: jax.Array
    indices: jax.Array
    shape: tuple[int, ...] = _static()
    is_sorted: bool = _static(False)
    is_unique: bool = _static(False)

    @classmethod
    def of(cls, x: Array | Box) -> Any:
        """A box for a `BCOO` array. Anything else is returned as it is."""
        if not isinstance(x, BCOO):
            return x
        return cls(x.data, x.indices, tuple(x.shape), x.indices_sorted, x.unique_indices)

    @property
    def bcoo(self) -> BCOO:
        flags = {"indices_sorted": self.is_sorted, "unique_indices": self.is_unique}
        return BCOO((self.data, self.indices), shape=self.shape, **flags)

    @property
    def type(self) -> Any:
        return jax.ShapeDtypeStruct(self.shape, self.data.dtype)

    def materialize(self) -> jax.Array:
        return self.bcoo.todense()

    def with_data(self, data: jax.Array) -> Sparse:
        return dataclasses.replace(self, data=data)

    @promotion.standard()
    def summed(self) -> Sparse:
        """With no index repeated, so that a function can be applied to each stored entry."""
        if self.is_unique:
            return self
        # A stored zero stays, because it can have a gradient.
        return Sparse.of(self.bcoo.sum_duplicates(nse=self.bcoo.nse, remove_zeros=False))

    @promotion.standard()
    def join(self, other: Any) -> tuple[Any, Any]:
        if isinstance(other, Zeros):
            return self, _emptied(self)
        if not isinstance(other, Sparse):  # The program already holds a dense array of this size.
            return self.materialize(), other
        pair = aligned([self, other])
        size = max(x.nse for x in pair)
        return _padded(pair[0], size), _padded(pair[1], size)

    @promotion.standard()
    def slice(self, index: jax.Array) -> Any:
        whole = self.bcoo
        start = [index, *[jnp.zeros_like(index)] * (whole.ndim - 1)]
        row = sparse.bcoo_dynamic_slice(whole, start, (1, *whole.shape[1:]))
        return Sparse.of(sparse.bcoo_squeeze(row, dimensions=[0]))

    def stack(self) -> Any:
        return dataclasses.replace(self, shape=(len(self.data), *self.shape))


class Zeros(Box):
    """An array such as `jnp.zeros_like(x)`. It is sparse if it meets a sparse array."""

    shape: tuple[int, ...] = _static()
    dtype: DTypeLike = _static()

    def materialize(self) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype)


def _emptied(box: Sparse) -> Sparse:
    x = box.bcoo
    beyond = jnp.array(x.shape[x.n_batch :][: x.n_sparse], x.indices.dtype)
    indices = jnp.broadcast_to(beyond, x.indices.shape)
    return dataclasses.replace(box, data=jnp.zeros_like(x.data), indices=indices)


@promotion.standard()
def values_at(y: BCOO, x: BCOO) -> jax.Array:
    """The elements of `y` at the stored entries of `x`, which is laid out alike."""

    def look_up(data: jax.Array, indices: jax.Array, wanted: jax.Array) -> jax.Array:
        both = jnp.concatenate([indices, wanted.astype(indices.dtype)])
        groups = jnp.zeros(len(both), int)
        if both.size:
            order = jnp.lexsort(both.T)
            is_new = (both[order] != jnp.roll(both[order], 1, 0)).any(1).at[0].set(False)
            groups = groups.at[order].set(jnp.cumsum(is_new))
        return jax.ops.segment_sum(data, groups[: len(data)], len(both))[groups[len(data) :]]

    for _ in range(x.n_batch):
        look_up = jax.vmap(look_up)
    batch = x.shape[: x.n_batch]
    arrays = y.data, y.indices, x.indices
    return look_up(*(jnp.broadcast_to(a, batch + a.shape[x.n_batch :]) for a in arrays))


def unwrap(x: Array | Box) -> Any:
    return x.bcoo if isinstance(x, Sparse) else x


def aligned(boxes: list[Sparse]) -> list[BCOO]:
    """The arrays with one layout and index dtype, and with every batch axis written out."""
    arrays = [box.bcoo for box in boxes]
    layout: dict[str, Any] = {
        "n_batch": min(x.n_batch for x in arrays),
        "n_dense": min(x.n_dense for x in arrays),
    }
    dtype = jnp.result_type(*(x.indices for x in arrays))

    def align(x: BCOO) -> BCOO:
        x = sparse.bcoo_update_layout(x, **layout)
        batch = x.shape[: x.n_batch]
        data, indices = (
            jnp.broadcast_to(a, batch + a.shape[x.n_batch :]) for a in (x.data, x.indices)
        )
        return BCOO((data, indices.astype(dtype)), shape=x.shape)

    return [*map(align, arrays)]


def _padded(x: BCOO, size: int) -> Sparse:
    """Indices that are out of range mark entries that are not there."""
    before, missing = x.shape[: x.n_batch], size - x.nse
    beyond = jnp.array(x.shape[x.n_batch :][: x.n_sparse], x.indices.dtype)
    indices = jnp.broadcast_to(beyond, (*before, missing, x.n_sparse))
    data = jnp.zeros((*before, missing, *x.data.shape[x.n_batch + 1 :]), x.dtype)
    return with_entries(x, data, indices)


def with_entries(x: BCOO, data: jax.Array, indices: jax.Array) -> Sparse:
    """`x` with more entries."""
    axis = x.n_batch
    return Sparse(
        jnp.concatenate([x.data, data], axis), jnp.concatenate([x.indices, indices], axis), x.shape
    )


def cleaned(box: Sparse) -> BCOO:
    """With zeros in the padding, which some of JAX's operations would move into range."""
    x = box.bcoo
    sizes = jnp.array(x.shape[x.n_batch :][: x.n_sparse], x.indices.dtype)
    is_entry = (x.indices < sizes).all(-1)
    return box.with_data(
        jnp.where(is_entry[(..., *[None] * x.n_dense)], x.data, 0).astype(x.dtype)
    ).bcoo
