"""Running the library's own `jax.numpy` code, whatever the user's project forbids in its own."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard() -> Iterator[None]:
    """A block or a decorator, in which ranks and dtypes are promoted as they are by default."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
