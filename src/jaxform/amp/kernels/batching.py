"""Where the mapped axis of a `vmap` goes."""

from __future__ import annotations

import jax
from jax import Array, lax


def axis_first(x: Array) -> Array:
    """The identity. Under `vmap`, its result has the mapped axis first, as a fused operation's has.

    Once JAX has staged a mapped function with a custom derivative, it assumes that the rule's
    results have that axis where the function's have it. If not, it silently transposes them.
    """
    type_ = jax.typeof(x)
    if not getattr(type_, "ndim", 0) or type_.dtype == jax.dtypes.float0:
        return x
    return lax.transpose_p.bind(x, permutation=tuple(range(type_.ndim)))
