"""Making terms, with their axes and dtypes worked out from their inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from jaxform import stage
from jaxform.axes.resizing import Equation
from jaxform.axes.signatures import Shape

from . import graphs
from .model import (
    Elementwise,
    Function,
    Iota,
    Operand,
    Positional,
    Ramp,
    Reduce,
    Scalar,
    Term,
)
from .named_axes import Axes, Axis, Layout, leaves


def operand(index: int, axes: Iterable[Axis], dtype: DTypeLike) -> Operand:
    return Operand((), tuple(axes), dtype, index)  # type: ignore[arg-type]


def scalar(value: ArrayLike, dtype: DTypeLike) -> Scalar:
    return Scalar((), (), jnp.dtype(dtype), np.asarray(value).astype(dtype).tobytes())


def position(axes: Axes, dtype: DTypeLike = jnp.int32) -> Iota:
    """The index along a run of axes, as if they were one."""
    return Iota((), axes, jnp.dtype(dtype), Ramp((axes,)))


def union(terms: Iterable[Term]) -> Axes:
    """The axes of several terms, in the order of the one that has most."""
    each = sorted((leaves(x.axes) for x in terms), key=len, reverse=True)
    return tuple(dict.fromkeys(axis for axes in each for axis in axes))


def elementwise(
    primitive: Primitive, *inputs: Term, dtype: DTypeLike | None = None, **params: Hashable
) -> Elementwise:
    """By default it has the dtype of its last input."""
    dtype = inputs[-1].dtype if dtype is None else jnp.dtype(dtype)
    return Elementwise(inputs, union(inputs), dtype, Equation(primitive, tuple(params.items())))


def select(condition: Term, if_true: Term, if_false: Term) -> Term:
    return elementwise(lax.select_n_p, condition, if_false, if_true)


def multiply(x: Term, y: Term) -> Term:
    return elementwise(lax.mul_p, x, y, **_default_params(lax.mul))


@functools.cache
def _default_params(fn: Callable[[Array, Array], Array]) -> Mapping[str, Hashable]:
    """Those of the primitive behind a binary function, which differ between JAX releases."""
    type_ = jax.ShapeDtypeStruct((), jnp.float32)
    return dict(stage(fn, type_, type_).ops[0].params)


def cast(x: Term, dtype: DTypeLike) -> Term:
    if x.dtype == dtype:
        return x
    params = {"new_dtype": jnp.dtype(dtype), "weak_type": False, "sharding": None}
    return elementwise(lax.convert_element_type_p, x, dtype=dtype, **params)


def function(fn: Callable[..., Array], *inputs: Term, dtype: DTypeLike | None = None) -> Function:
    """An elementwise function of arrays. By default it has the dtype of its first input."""
    dtype = inputs[0].dtype if dtype is None else jnp.dtype(dtype)
    return Function(inputs, union(inputs), dtype, fn)


def positional(
    fn: Callable[[Array], Array], x: Term, before: Layout, after: Layout, over: Axes
) -> Positional:
    """A function of one array that goes by the order of its dimensions, and keeps its dtype."""
    return Positional((x,), leaves(*after), x.dtype, _OfOneArray(fn), (before, after), over=over)


@dataclasses.dataclass(frozen=True)
class _OfOneArray:
    fn: Callable[[Array], Array]

    def __call__(self, operands: Sequence[Array], shapes: Sequence[Shape], /) -> list[Array]:
        return [self.fn(*operands)]


def reduce(equation: Equation, x: Term, over: Axes) -> Term:
    over = leaves(over)
    if not over:
        return x
    if equation.primitive.name == "reduce_max" and _is_shifted_by_maximum(x, over):
        # max(x - m) is max(x) - m, so a softmax that shifts twice has only one maximum.
        scores, shift = x.inputs
        top = reduce(equation, scores, over)
        return x.but(inputs=[top, shift], axes=union([top, shift]))
    axes = tuple(axis for axis in leaves(x.axes) if axis not in over)
    return Reduce((x,), axes, x.dtype, equation, over=over)


def total(x: Term, over: Axes) -> Term:
    return reduce(_sum_equation(), x, over)


@functools.cache
def _sum_equation() -> Equation:
    (op,) = stage(lambda x: lax.reduce_sum(x, (0,)), jax.ShapeDtypeStruct((2,), jnp.float32)).ops
    return Equation.of(op, without=["axes"])


def _is_shifted_by_maximum(x: Term, over: Axes) -> bool:
    if x.name != "sub" or x.inputs[1].has(over):
        return False
    scores, shift = x.inputs
    behind = graphs.in_order([shift], stop=lambda y: isinstance(y, Reduce))
    return any(y.name == "reduce_max" and y.inputs[0] is scores for y in behind)
