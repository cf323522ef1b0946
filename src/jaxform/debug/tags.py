"""A tag for each element of an array, and how tags pass from operands to results.

A tag is a `uint32` that says where a non-finite element came from. Where several meet, the least
one wins. From the high bits down, it holds a kind, a payload, and whether it arose in a backward
pass.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Op
from jaxform._analysis import primitives

# The kinds, from the most to the least to blame. The last two are often masks.
NAN, INFINITY, NEGATIVE_ARGUMENT, CONSTANT = range(4)
MAX_PAYLOAD = 2**29 - 3
FINITE = np.uint32(2**32 - 1)
# An infinite constant that no operation has claimed yet.
_UNCLAIMED = np.uint32(2**32 - 3)
_KIND_SHIFT = 30
_PAYLOAD_BITS = np.uint32(2**30 - 2)


def decode(tag: int) -> tuple[int, int, bool]:
    return tag >> _KIND_SHIFT, (tag & int(_PAYLOAD_BITS)) >> 1, bool(tag & 1)


def _make(kind: Any, payload: jax.Array) -> jax.Array:
    return jnp.uint32(kind) << _KIND_SHIFT | payload << 1


def of_constant(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), _UNCLAIMED, FINITE)


def of_argument(x: jax.Array, payload: jax.Array) -> jax.Array:
    kind = jnp.where(jnp.isnan(x), NAN, jnp.where(x == -jnp.inf, NEGATIVE_ARGUMENT, INFINITY))
    return jnp.where(jnp.isfinite(x), FINITE, _make(kind, payload))


@functools.partial(jax.jit, static_argnums=3)
def of_result(x: jax.Array, inherited: jax.Array, payload: jax.Array, backward: bool) -> jax.Array:
    """`payload` is for the elements that this operation is itself to blame for."""
    shifted, flag = payload << 1, np.uint32(backward)
    kind = inherited >> _KIND_SHIFT
    cause = jnp.where(kind == CONSTANT, shifted, inherited & _PAYLOAD_BITS)
    nan = jnp.where(kind == NAN, inherited, cause | flag)
    new_kind = jnp.where(inherited == FINITE, INFINITY, CONSTANT)
    infinity = jnp.where(inherited >= _UNCLAIMED, _make(new_kind, payload) | flag, inherited)
    return jnp.where(jnp.isnan(x), nan, jnp.where(jnp.isinf(x), infinity, FINITE))


def is_move(op: Op) -> bool:
    """Whether the tags of an operation's operands say all there is to say of its results."""
    name = op.primitive.name
    return not op.bodies and name != "gather" and name in primitives.EXACT_MOVES


def inherit(
    op: Op, args: Sequence[Array], tags: Sequence[Any], results: Sequence[Array]
) -> list[Any]:
    """For each element of each result, the least tag among the elements that it came from.

    An operand that is not floating-point has None for its tags. Each answer broadcasts against
    its result.
    """
    each = _gather_tags(op, args, tags, results)
    if (loser := _LOSERS.get(op.primitive.name)) is None or tags[0] is None:
        return each
    pairs = zip(args, tags, strict=True)
    others = [tag if tag is None else jnp.where(x == loser, FINITE, tag) for x, tag in pairs]
    triples = zip(results, each, _gather_tags(op, args, others, results), strict=True)
    return [jnp.where(result == loser, with_it, without) for result, with_it, without in triples]


# The infinity that a maximum or a minimum passes over, unless there is nothing else.
_LOSERS = {
    f"{prefix}{name}": loser
    for prefix in ("", "cum", "p", "reduce_", "reduce_window_", "scatter-")
    for name, loser in (("max", -np.inf), ("min", np.inf))
}


def _gather_tags(
    op: Op, args: Sequence[Array], tags: Sequence[Any], results: Sequence[Array]
) -> list[Any]:
    name, params = op.primitive.name, op.params
    present = [tag for tag in tags if tag is not None]
    if not present:
        return [FINITE] * len(results)
    operands = [x if tag is None else tag for x, tag in zip(args, tags, strict=True)]
    if name in primitives.IDENTITIES and name != "pvary":
        return operands[: len(results)]
    if name == "gather":
        return [op.replace(fill_value=int(FINITE))(*operands)]
    if is_move(op) or name == "select_n":
        return jax.tree.leaves(op(*operands))
    if name in primitives.ELEMENTWISE:
        return [functools.reduce(jnp.minimum, present)]
    if name in primitives.REDUCTIONS:
        return [_least(present[0], params["axes"])]
    if name in primitives.CUMULATIVE:
        return [lax.cummin(present[0], params["axis"], params["reverse"])]
    if name in primitives.WINDOWS:
        return [lax.reduce_window(present[0], FINITE, lax.min, **{k: params[k] for k in _WINDOW})]
    if name in primitives.SCATTERS:
        return [lax.scatter_min(*operands, params["dimension_numbers"], mode=params["mode"])]
    if name in ("psum", "psum_invariant", "pmax", "pmin"):
        return [tag if tag is None else lax.pmin(tag, params["axes"]) for tag in tags]
    if name in _SPECIAL:
        full = [
            jnp.full(jnp.shape(x), FINITE) if t is None else t
            for x, t in zip(args, tags, strict=True)
        ]
        return _SPECIAL[name](op, args, full)
    return [_least_in_batch(op, present, jnp.ndim(result)) for result in results]


_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")


def _least(tag: jax.Array, axes: Any = None, keepdims: bool = False) -> jax.Array:
    return jnp.min(tag, axes, keepdims=keepdims, initial=FINITE)


def _dot(op: Op, args: Sequence[Array], tags: Sequence[Any]) -> list[Any]:
    contracted, batch = op.params["dimension_numbers"]
    count, sides = len(batch[0]), []
    for tag, summed, shared in zip(tags, contracted, batch, strict=True):
        free = [axis for axis in range(tag.ndim) if axis not in (*summed, *shared)]
        sides.append(_least(tag.transpose(*shared, *free, *summed), tuple(range(-len(summed), 0))))
    left, right = sides
    widened = jnp.expand_dims(left, tuple(range(left.ndim, left.ndim + right.ndim - count)))
    return [jnp.minimum(widened, jnp.expand_dims(right, tuple(range(count, left.ndim))))]


def _conv(op: Op, args: Sequence[Array], tags: Sequence[Any]) -> list[Any]:
    params = op.params
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    image, kernel = tags[0].transpose(lhs_spec), tags[1].transpose(rhs_spec)
    groups = params["feature_group_count"]
    image = _least(image, 0, keepdims=True) if params["batch_group_count"] > 1 else image
    windows = lax.reduce_window(
        _least(image.reshape(len(image), groups, kernel.shape[1], *image.shape[2:]), 2),
        FINITE,
        lax.min,
        (1, 1, *kernel.shape[2:]),
        (1, 1, *params["window_strides"]),
        ((0, 0), (0, 0), *params["padding"]),
        (1, 1, *params["lhs_dilation"]),
        (1, 1, *params["rhs_dilation"]),
    )
    features = _least(kernel, tuple(range(1, kernel.ndim)), keepdims=True).swapaxes(0, 1)
    windows = windows.repeat(len(kernel) // groups, 1)
    return [jnp.minimum(windows, features).transpose(np.argsort(out_spec))]


def _sort(op: Op, args: Sequence[Array], tags: Sequence[Any]) -> list[Any]:
    keys = op.params["num_keys"]
    return list(lax.sort((*args[:keys], *tags), op.params["dimension"], True, keys)[keys:])


def _top_k(op: Op, args: Sequence[Array], tags: Sequence[Any]) -> list[Any]:
    return [jnp.take_along_axis(tags[0], op(*args)[1], op.params.get("axis", -1)), None]


def _reduce_scatter(op: Op, args: Sequence[Array], tags: Sequence[Any]) -> list[Any]:
    return [lax.pmin(_least(tags[0]), op.params["axis_name"])]


_SPECIAL = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "sort": _sort,
    "top_k": _top_k,
    "reduce_scatter": _reduce_scatter,
}


def _least_in_batch(op: Op, tags: Sequence[jax.Array], rank: int) -> jax.Array:
    """With nothing more known, any element may affect any other in the same matrix or signal."""
    name, batch = op.primitive.name, 0
    if name in primitives.FACTORISATIONS or name == "triangular_solve":
        batch = max(op.in_types[0].ndim - 2, 0)
    elif name == "fft":
        batch = rank - len(op.params["fft_lengths"])
    least = functools.reduce(jnp.minimum, (_least(t, tuple(range(batch, t.ndim))) for t in tags))
    return jnp.expand_dims(least, tuple(range(batch, rank)))
