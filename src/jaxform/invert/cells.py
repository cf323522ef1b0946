"""What inversion knows of an array: some of its elements."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxform import UnsupportedError
from jaxform._common import promotion
from jaxform._common.trees import PyTree


class NonInvertibleError(UnsupportedError, ValueError):
    """A function cannot be inverted. A rule of `custom_inverse` raises it to pass for now."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """Attributes that are None stand for the usual case.

    Attributes:
        value: The array. Elements that are not known are zero.
        known: Which elements are known, as a NumPy mask, or None for all.
        ildj: For each element, its share of the log-determinant of the steps that recovered it,
            or None for zeros. The shares of the function's inputs add up to the whole.
        is_constant: Whether it is known while tracing, so that it can say where elements go.
    """

    value: Any
    known: np.ndarray | None = None
    ildj: Any = None
    is_constant: bool = False

    @classmethod
    def of(cls, value: Any, known: np.ndarray, ildj: Any = None) -> Cell | None:
        if known.all():
            return cls(value, None, ildj)
        return cls(value, known, ildj) if known.any() else None

    @property
    @promotion.standard()
    def shares(self) -> jax.Array:
        dtype = (
            jnp.promote_types(jnp.result_type(self.value), jnp.float32)
            if is_real(self.value)
            else jnp.float32
        )
        given = 0.0 if self.ildj is None else self.ildj
        return jnp.broadcast_to(jnp.asarray(given, dtype), jnp.shape(self.value))


def is_real(x: object) -> bool:
    return jnp.issubdtype(x.dtype if hasattr(x, "dtype") else jnp.result_type(x), jnp.floating)


def is_whole(cell: Any) -> bool:
    return cell is not None and cell.known is None


def mask(cell: Cell | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(
        cell is not None if cell is None or cell.known is None else cell.known, shape
    )


def constant(value: Any) -> Cell:
    return Cell(value, is_constant=not isinstance(value, jax.core.Tracer))


def join(old: Cell, new: Cell) -> Cell:
    """An element keeps the value that it was first given."""
    if old.known is None:
        return old
    known = old.known | mask(new, old.known.shape)
    if (known == old.known).all():
        return old
    has_shares = old.ildj is not None or new.ildj is not None
    ildj = jnp.where(old.known, old.shares, new.shares) if has_shares else None
    return Cell.of(jnp.where(old.known, old.value, new.value), known, ildj) or old


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, tree)
