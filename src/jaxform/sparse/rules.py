"""What each first-order primitive does to sparse operands. A rule returns None to refuse."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import sparse
from jax.extend.core import Literal, Var

from jaxform import Box, Op
from jaxform._analysis.primitives import names

from .box import Sparse, Zeros, aligned, cleaned, values_at, with_entries

Rule = Callable[..., Any]

# These may be applied to each stored entry, even where several entries share a place.
_ENTRY_BY_ENTRY = names("conj copy imag name neg real stage stop_gradient")
_KEEP_ZERO = names(
    "abs asin asinh asinpi atan atanh atanpi bessel_i1e cbrt ceil erf erf_inv exp2m1 expm1 floor "
    "log1p log2p1 round sign sin sinh sinpi sqrt square tan tanh tanpi"
)


def _linear(op: Op, x: Sparse) -> Sparse:
    return x.with_data(op(x.data))


def _keeps_zero(op: Op, x: Sparse) -> Sparse:
    return _linear(op, x.summed())


def _convert(op: Op, x: Sparse) -> Sparse:
    """Repeated entries add up to the same only in a type that holds them all."""
    before, after = x.data.dtype, op.out_types[0].dtype
    is_wider = (
        before != jnp.bool_
        and jnp.issubdtype(after, jnp.inexact)
        and after.itemsize >= before.itemsize
    )
    return (_linear if is_wider or before == after else _keeps_zero)(op, x)


def _integer_pow(op: Op, x: Sparse) -> Sparse | None:
    return _keeps_zero(op, x) if op.params["y"] > 0 else None


def _with_constant(keeps_zero: Callable[[Any], bool], positions: tuple[int, ...]) -> Rule:
    def rule(op: Op, *args: Any) -> Sparse | None:
        for i in positions:
            other, x = op.inputs[1 - i], args[i]
            if type(other) is Literal and not other.aval.shape and keeps_zero(other.val):
                x = x.summed()
                return x.with_data(op(*(x.data if k == i else a for k, a in enumerate(args))))
        return None

    return rule


def clip(op: Op, x: Sparse, *bounds: Array | Box) -> Sparse | None:
    """For a call of `jnp.clip`, or a `clamp`, whose bounds are constants on either side of zero."""
    atoms = op.inputs[1:] if op.bodies else op.inputs[::2]
    limits = [v.val for v in atoms if type(v) is Literal and not v.aval.shape]
    if len(limits) != len(bounds) or x.data.dtype != op.out_types[0].dtype:
        return None
    if not limits:
        return x
    if len(limits) == 1:
        is_lower = any(inner.primitive is lax.max_p for inner in op.bodies[0].ops)
        limits.insert(int(is_lower), None)
    low, high = limits
    if not ((low is None or low <= 0) and (high is None or high >= 0)):
        return None
    x = x.summed()
    return x.with_data(jnp.clip(x.data, low, high).astype(x.data.dtype))


def _broadcast(x: Sparse, shape: tuple[int, ...]) -> Sparse:
    if x.shape == shape:
        return x
    axes = range(len(shape) - len(x.shape), len(shape))
    return Sparse.of(sparse.bcoo_broadcast_in_dim(x.bcoo, shape=shape, broadcast_dimensions=axes))


def is_zero(atom: Var | Literal) -> bool:
    return type(atom) is Literal and not atom.aval.shape and bool(atom.val == 0)


def _add(op: Op, x: Any, y: Any) -> Any:
    """For any primitive that is linear in its two operands together."""
    shape = op.out_types[0].shape
    if not (isinstance(x, Sparse) and isinstance(y, Sparse)):
        side = int(isinstance(x, Sparse))
        dense, other = (x, y)[side], (x, y)[1 - side]
        if isinstance(dense, Zeros) or is_zero(op.inputs[side]):
            other = _broadcast(other, shape)
            parts = other.data, jnp.zeros_like(other.data)
            return other.with_data(op(*(parts if side else parts[::-1])))
        if dense.shape != shape:
            return None
        return op(*(a.materialize() if isinstance(a, Sparse) else a for a in (x, y)))
    if x.indices is y.indices and x.shape == y.shape:
        return x.with_data(op(x.data, y.data))
    a, b = aligned([_broadcast(x, shape), _broadcast(y, shape)])
    first = Sparse(op(a.data, jnp.zeros_like(a.data)), a.indices, shape)
    return with_entries(first.bcoo, op(jnp.zeros_like(b.data), b.data), b.indices)


def _at_entries(x: Sparse, dense: Any, fill: float) -> Any:
    """The elements of a dense array, which may be broadcast, at the stored entries of `x`."""
    if not dense.shape:
        return dense
    ones = x.with_data(jnp.ones(x.data.shape, dense.dtype))
    is_entry = cleaned(ones).data != 0
    return jnp.where(is_entry, sparse.bcoo_multiply_dense(ones.bcoo, dense), fill).astype(
        dense.dtype
    )


def _mul(op: Op, x: Any, y: Any) -> Sparse:
    (type_,) = op.out_types
    x, y = (x, y) if isinstance(x, Sparse) else (y, x)
    if not isinstance(y, Sparse):
        x = _broadcast(x, type_.shape)
        return x.with_data(jnp.multiply(x.data.astype(type_.dtype), _at_entries(x, y, 0)))
    if x.indices is y.indices and x.shape == y.shape and x.is_unique:
        return x.with_data(op(x.data, y.data))
    a, b = aligned([_broadcast(x, type_.shape), _broadcast(y, type_.shape)])
    return Sparse(op(a.data, values_at(b, a)), a.indices, type_.shape)


def _div(op: Op, x: Any, y: Any) -> Sparse | None:
    if isinstance(y, Sparse):
        return None
    x = _broadcast(x if jnp.issubdtype(y.dtype, jnp.inexact) else x.summed(), op.out_types[0].shape)
    return x.with_data(lax.div(*jnp.broadcast_arrays(x.data, _at_entries(x, y, 1))))


def _dot_general(op: Op, x: Any, y: Any) -> Any:
    def prepared(a: Array, contracted: Any) -> Any:
        if not isinstance(a, Sparse):
            return a.astype(dtype)
        array = a.with_data(a.data.astype(dtype)).bcoo
        is_dense = any(axis >= array.ndim - array.n_dense for axis in contracted)
        return sparse.bcoo_update_layout(array, n_dense=0) if is_dense else array

    dtype, numbers = op.out_types[0].dtype, op.params["dimension_numbers"]
    operands = map(prepared, (x, y), numbers[0])
    return Sparse.of(sparse.bcoo_dot_general(*operands, dimension_numbers=numbers))


def _reduce_sum(op: Op, x: Sparse) -> Any:
    return Sparse.of(sparse.bcoo_reduce_sum(x.bcoo, axes=op.params["axes"]))


def _split(op: Op, x: Sparse) -> list[Sparse]:
    axis, ends = op.params["axis"], [0, *itertools.accumulate(map(int, op.params["sizes"]))]

    def part(start: int, stop: int) -> Sparse:
        starts, limits = [0] * len(x.shape), list(x.shape)
        starts[axis], limits[axis] = start, stop
        return Sparse.of(sparse.bcoo_slice(cleaned(x), start_indices=starts, limit_indices=limits))

    return [*itertools.starmap(part, itertools.pairwise(ends))]


def _concatenate(op: Op, *args: Any) -> Any:
    is_stack = op.primitive.name == "stack"
    axis = op.params["axis" if is_stack else "dimension"]
    if not all(isinstance(x, Sparse) for x in args):
        return None
    parts = [Sparse.of(cleaned(x)) for x in args]
    if is_stack:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        axes = [a for a in range(len(shape)) if a != axis]
        widened = (
            sparse.bcoo_broadcast_in_dim(x.bcoo, shape=shape, broadcast_dimensions=axes)
            for x in parts
        )
        parts = [*map(Sparse.of, widened)]
    return Sparse.of(sparse.bcoo_concatenate(aligned(parts), dimension=axis))


def _transpose(op: Op, x: Sparse) -> Sparse:
    order, array = op.params["permutation"], x.bcoo
    groups = array.n_batch, array.n_batch + array.n_sparse
    if any(sorted(order[:end]) != list(range(end)) for end in groups):
        array = sparse.bcoo_update_layout(array, n_batch=0, n_dense=0)
    return Sparse.of(sparse.bcoo_transpose(array, permutation=order))


def _reshape(op: Op, x: Sparse) -> Sparse:
    params = {name: op.params[name] for name in ("new_sizes", "dimensions")}
    try:
        return Sparse.of(sparse.bcoo_reshape(cleaned(x), **params))
    except (NotImplementedError, ValueError):  # It would mix kinds of axes.
        flat = sparse.bcoo_update_layout(cleaned(x), n_batch=0, n_dense=0)
        return Sparse.of(sparse.bcoo_reshape(flat, **params))


def _by(function: Rule, *params: str) -> Rule:
    """The rule that is one of JAX's operations, for a sparse first operand."""

    def rule(op: Op, x: Array | Box, *rest: Any) -> Any:
        if not isinstance(x, Sparse) or any(isinstance(a, Sparse) for a in rest):
            return None
        return Sparse.of(function(cleaned(x), *rest, **{name: op.params[name] for name in params}))

    return rule


def _dynamic_slice(x: Any, *start: Any, slice_sizes: Any) -> Any:
    return sparse.bcoo_dynamic_slice(x, start, slice_sizes)


def _conv(op: Op, x: Array | Box, y: Array | Box) -> Any:
    operands = (cleaned(a) if isinstance(a, Sparse) else a for a in (x, y))
    return Sparse.of(sparse.bcoo_conv_general_dilated(*operands, **op.params))


def _clamp(op: Op, low: Array | Box, x: Array | Box, high: Array | Box) -> Sparse | None:
    return clip(op, x, low, high) if isinstance(x, Sparse) else None


def _vary(op: Op, x: Sparse) -> Sparse:
    return dataclasses.replace(x, data=op(x.data), indices=op(x.indices))


def _densify(op: Op, x: Sparse) -> Array:
    return x.materialize()


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ENTRY_BY_ENTRY, _linear),
    **dict.fromkeys(_KEEP_ZERO, _keeps_zero),
    **dict.fromkeys(names("add add_any complex sub"), _add),
    "broadcast_in_dim": _by(sparse.bcoo_broadcast_in_dim, "shape", "broadcast_dimensions"),
    "clamp": _clamp,
    "concatenate": _concatenate,
    "conv_general_dilated": _conv,
    "convert_element_type": _convert,
    "div": _div,
    "dot_general": _dot_general,
    "dynamic_slice": _by(_dynamic_slice, "slice_sizes"),
    "gather": _by(sparse.bcoo_gather, "dimension_numbers", "slice_sizes", "mode"),
    "integer_pow": _integer_pow,
    "max": _with_constant(lambda limit: limit <= 0, (0, 1)),
    "min": _with_constant(lambda limit: limit >= 0, (0, 1)),
    "mul": _mul,
    "pow": _with_constant(lambda power: power > 0, (0,)),
    "pvary": _vary,
    "reduce_sum": _reduce_sum,
    "reshape": _reshape,
    "rev": _by(sparse.bcoo_rev, "dimensions"),
    "slice": _by(sparse.bcoo_slice, "start_indices", "limit_indices", "strides"),
    "split": _split,
    "squeeze": _by(sparse.bcoo_squeeze, "dimensions"),
    "stack": _concatenate,
    "todense": _densify,
    "transpose": _transpose,
}
