"""`round_arguments`: rounding weights once, for a function that Python calls many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxform import Program, stage
from jaxform._common.subsets import largest_subset
from jaxform._common.trees import PyTree

from ..policy import HALVES
from . import reads
from .numbering import Numbering

# A dtype for some of the arguments' leaves, by index.
Dtypes = dict[int, np.dtype]


def round_arguments(fn: Callable[..., PyTree], *args: PyTree) -> tuple[PyTree, ...]:
    """The arguments, with each float32 array that `fn` reads only in half precision rounded.

    `fn` gives the same results for them, and no longer rounds those arrays on every call. Use it
    for the weights of a decoding step. An array that `fn` also reads in float32 or returns, such
    as a tied embedding or a cache, stays as it is. So does one whose dtype would change any
    operation or constant, as `jnp.finfo(w.dtype).eps` does. Nothing runs but the casts, and
    your arguments are not changed.

    Args:
        fn: A function under `autocast`, which may be jitted.
        *args: Its arguments. `jax.ShapeDtypeStruct`s give types.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> layer = jf.autocast(lambda p, x: x + x @ p["w"] + p["b"])
        >>> params, x = {"w": jnp.eye(8), "b": jnp.ones(8)}, jnp.ones((2, 8))
        >>> params, x = jf.amp.round_arguments(layer, params, x)
        >>> params["w"].dtype.name, params["b"].dtype.name
        ('bfloat16', 'float32')
    """
    leaves, structure = jax.tree.flatten(args)
    program = stage(fn, *args)
    candidates = _read_only_in_half(program, leaves)

    def rounded(dtypes: Dtypes, cast: Callable[..., PyTree]) -> tuple[PyTree, ...]:
        return structure.unflatten(
            cast(x, dtypes[i]) if i in dtypes else x for i, x in enumerate(leaves)
        )

    def is_harmless(dtypes: Dtypes) -> bool:
        try:
            again = stage(fn, *rounded(dtypes, _retyped))
        except (TypeError, ValueError):  # It needs some operands to have one dtype.
            return False
        return numbering.results(again, program) == before

    # Python code may read a dtype, for an epsilon or a branch, so the whole programs are compared.
    numbering = Numbering()
    before = numbering.results(program, program)
    chosen = largest_subset([*candidates.items()], lambda some: is_harmless(dict(some)))
    return rounded(dict(chosen), _cast)


def _read_only_in_half(program: Program, leaves: Sequence[object]) -> Dtypes:
    """The indices of the leaves that are read only in one half dtype, each with that dtype."""
    tables = {dtype: reads.of_body(program.pruned(), dtype) for dtype in HALVES}
    # One array may be several inputs, and all must agree. None stands for any other way to read it.
    read_as: dict[int, set[np.dtype | None]] = {}
    for var, array in zip(program.inputs, program.arguments, strict=True):
        fits = (dtype for dtype in HALVES if tables[dtype].get(var, reads.Reads()).only_rounded)
        read_as.setdefault(id(array), set()).add(next(fits, None))

    dtypes = {}
    for i, leaf in enumerate(leaves):
        for dtype in HALVES:
            if read_as.get(id(leaf)) == {dtype}:
                dtypes[i] = dtype
    return dtypes


def _retyped(x: jax.Array, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding)


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array | jax.ShapeDtypeStruct:
    return _retyped(x, dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(dtype)
