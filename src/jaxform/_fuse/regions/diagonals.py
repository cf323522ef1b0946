"""Reading or writing a diagonal as a comparison of positions, which suits a block of either axis.

    x[i, i]                 ->   where(i == j, x, 0).sum(j)
    x.at[i, i].set(v)       ->   where(i == j, v[i], x)

`jnp.trace` and `einsum("ii->i")` are written that way already.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxform._common.functions import values_of
from jaxform.graph import Node, Value

from ..terms import affine, build
from ..terms.model import Iota, Ramp, Slice, Term
from ..terms.named_axes import Axes, Layout, fresh, leaves, size
from .lifting import Lifted
from .upstream import Upstream

_UPDATES: dict[str, Callable[[Array, Array], Array] | None] = {
    "scatter": None,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
}


class _Diagonal(NamedTuple):
    """The elements at `(first_start + t, second_start + t)`, for each t along `axes`."""

    first: Axes
    second: Axes
    first_start: int
    second_start: int
    axes: Axes

    @property
    def is_whole(self) -> bool:
        """Whether it has an element for each position along `first`."""
        return self.axes == self.first

    def mask(self) -> Term:
        first = leaves(self.first)
        ramp = Ramp((first,), offset=self.second_start - self.first_start)
        shifted = Iota((), first, jnp.dtype(jnp.int32), ramp)
        return build.elementwise(lax.eq_p, shifted, build.position(leaves(self.second)), dtype=bool)

    def read(self, x: Term) -> Term:
        masked = build.select(self.mask(), x, build.scalar(0, x.dtype))
        total = build.total(masked, self.second)
        if self.is_whole:
            return total
        first, kept = leaves(self.first), leaves(self.axes)
        others = [axis for axis in leaves(total.axes) if axis not in first]
        return Slice((total,), (*others, *kept), x.dtype, self.first_start, kept, over=first)


def lift(node: Node) -> Lifted | None:
    """None unless the operation reads or writes a diagonal."""
    name = node.op.primitive.name
    reader = _indexed if name in _UPDATES else _READERS.get(name)
    if reader is None or len(node.outputs) != 1:
        return None
    dtypes = [getattr(type_, "dtype", None) for type_ in node.op.out_types]
    lengths = [length for type_ in node.op.in_types for length in getattr(type_, "shape", ())]
    is_static = all(isinstance(length, int) for length in lengths)
    is_numeric = dtypes[0] is not None and jnp.issubdtype(dtypes[0], jnp.number)
    return reader(node) if is_static and is_numeric else None


def _indexed(node: Node) -> Lifted | None:
    """A gather or a scatter whose two indices count up together."""
    op, (x, indices, *updates) = node.op, node.inputs
    numbers = lax.GatherDimensionNumbers(*op.params["dimension_numbers"])
    dims, count = numbers.start_index_map, indices.type.shape[0]
    if indices.type.shape[1:] != (2,) or count < 2 or {*dims} != {*numbers.collapsed_slice_dims}:
        return None
    starts = _starts(indices)
    if starts is None:
        return None
    layout = fresh(x.type.shape)
    ends = [(layout[dim], start) for dim, start in zip(dims, starts, strict=True)]
    if not all(0 <= start <= size(axes) - count for axes, start in ends):
        return None
    # The shorter axis comes first, as the diagonal may cover all of it.
    (first, first_start), (second, second_start) = sorted(ends, key=lambda end: size(end[0]))
    axes = first if size(first) == count else fresh([count])[0]
    diagonal = _Diagonal(first, second, first_start, second_start, axes)

    windows = [axes for dim, axes in enumerate(layout) if dim not in dims]
    part = (updates or node.outputs)[0].type.shape
    remaining = iter(windows)
    of_part = tuple(next(remaining) if d in numbers.offset_dims else axes for d in range(len(part)))
    if numbers.operand_batching_dims or tuple(map(size, of_part)) != part:
        return None
    inputs = [layout, fresh(indices.type.shape)]
    if not updates:
        return Lifted(inputs, [of_part], second, lambda x, _: [diagonal.read(x)])
    write = functools.partial(_written, diagonal, _UPDATES[op.primitive.name])
    return Lifted([*inputs, of_part], [layout], (), write) if diagonal.is_whole else None


def _written(
    diagonal: _Diagonal, update: Callable[[Array, Array], Array] | None, *inputs: Term
) -> Sequence[Term]:
    x, _, new = inputs
    return [build.select(diagonal.mask(), build.function(update, x, new) if update else new, x)]


def _starts(indices: Value) -> list[int] | None:
    """Where each of the two components begins, if both go up in steps of one."""
    node = indices.producer
    if node is None or node.op.primitive.name not in ("concatenate", "stack"):
        return None
    upstream, starts = Upstream(node.op.settings), []
    for component in node.inputs:
        if component.type.size != indices.type.shape[0] or component.type.shape[1:] > (1,):
            return None
        starts.append(affine.start_of_range(upstream.pull(component, fresh(component.type.shape))))
    return None if None in starts else [start for start in starts if start is not None]


def _by_platform(node: Node) -> Lifted | None:
    """`jnp.diagonal` of a square matrix, which has a branch of its own for Pallas kernels."""
    if node.op.params.get("branches_platforms") != (("mosaic",), None):
        return None
    branch = node.op.bodies[-1]
    graph = values_of(branch)
    gather = graph.outputs[0].producer
    if gather is None or gather.op.primitive.name != "gather":
        return None
    inner = _indexed(gather)
    if inner is None or gather.inputs[0] not in graph.inputs:
        return None
    index = branch.operands[graph.inputs.index(gather.inputs[0])]
    assert index is not None
    inputs = [inner.inputs[0] if i == index else _unread(v) for i, v in enumerate(node.inputs)]
    return inner._replace(inputs=inputs, build=lambda *xs: inner.build(xs[index], None))


def _unread(value: Value) -> Layout:
    return fresh(value.type.shape)


def _strided(node: Node) -> Lifted | None:
    """`x.ravel()[:: n + 1]`, for a matrix of side n."""
    shape, params = node.inputs[0].type.shape, node.op.params
    side = math.isqrt(math.prod(shape))
    taken = params["start_indices"], params["strides"], node.outputs[0].type.shape
    if side < 2 or shape != (side**2,) or taken != ((0,), (side + 1,), (side,)):
        return None
    first, second = fresh([side, side])
    diagonal = _Diagonal(first, second, 0, 0, first)
    return Lifted([(first + second,)], [(first,)], second, lambda x: [diagonal.read(x)])


_READERS = {"cond": _by_platform, "gather": _indexed, "slice": _strided}
