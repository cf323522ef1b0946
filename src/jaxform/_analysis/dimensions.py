"""Which dimensions of an operation's arrays run together.

Each dimension of each operand and result gets a label, as in an einsum. If the arrays are cut
alike along all the dimensions with one label, the operation on the pieces gives the pieces of its
results. A label that no result has is reduced. A dimension that cannot be cut has None.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

import jax
import numpy as np
from jax import lax

from jaxform import Op, stage

from . import primitives
from .axes import Axes, Layout, fresh
from .primitives import names

# The labels of each operand, and then of each result.
Labels = list[list[Hashable]]
# For each component of an array of indices, the dimension along which it counts 0, 1, 2, or None.
Counters = Sequence[int | None]

_POINTWISE = (primitives.ELEMENTWISE | primitives.IDENTITIES) | names(
    "iota random_clone random_fold_in random_seed shard_alike threefry2x32"
)
_WINDOWED = primitives.WINDOWS | names("reduce_window select_and_gather_add select_and_scatter_add")
# The parameter that lists the dimensions which each of these mixes.
_MIXING = {
    **dict.fromkeys([*primitives.CUMULATIVE, "split", "top_k"], "axis"),
    **dict.fromkeys(["concatenate", "sort"], "dimension"),
    **{"approx_top_k": "reduction_dimension", "rev": "dimensions"},
}
# The same, for those whose results lack these dimensions.
_DROPPING = {
    **dict.fromkeys([*primitives.REDUCTIONS, "argmax", "argmin"], "axes"),
    **{"reduce": "dimensions", "squeeze": "dimensions", "unstack": "axis"},
}


def labels(op: Op, counters: Counters = ()) -> Labels | None:
    """None if there is no rule. `counters` describes the indices of a gather or a scatter."""
    name = op.primitive.name
    if name == "gather":
        return _gather(op, counters)
    if name == "scatter" or name in primitives.SCATTERS:
        return _scatter(op, counters)
    if name in _POINTWISE:
        return pointwise(op)
    if name in _MIXING:
        return _except(op, np.ravel(op.params.get(_MIXING[name], op.in_types[0].ndim - 1)).tolist())
    if name in _DROPPING:
        return _dropping(op, np.ravel(op.params[_DROPPING[name]]).tolist())
    if name in _WINDOWED:
        return _windowed(op)
    return _RULES[name](op) if name in _RULES else None


def pointwise(op: Op) -> Labels:
    """The labels of an operation that is known to be elementwise."""
    return _except(op, ())


def layouts(op: Op, labelled: Labels) -> list[Layout]:
    """A new named axis for each label, and for each dimension that has none."""
    named: dict[Hashable, Axes] = {}
    return [
        tuple(
            new if label is None else named.setdefault(label, new)
            for label, new in zip(each, fresh(type_.shape), strict=True)
        )
        for each, type_ in zip(labelled, (*op.in_types, *op.out_types), strict=True)
    ]


def einsum(op: Op) -> tuple[list[int], list[int], list[int]]:
    """The labels of a `dot_general`'s two operands and its result, as `jnp.einsum` takes them."""
    (summed, batch), (m, n) = op.params["dimension_numbers"], (t.ndim for t in op.in_types)
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left, right = [*range(m)], [shared.get(d, m + d) for d in range(n)]
    free = (label for label in (*left, *right) if label not in shared.values())
    return left, right, [*batch[0], *free]


def free_lengths(op: Op, side: int) -> list[int]:
    """The lengths of the dimensions that only one operand of a `dot_general` has."""
    labelled = einsum(op)
    pairs = zip(labelled[side], op.in_types[side].shape, strict=True)
    return [length for label, length in pairs if label not in labelled[1 - side]]


def leading(op: Op, count: int) -> Labels | None:
    """Labels for the first `count` dimensions, if `vmap` shows that they are batch dimensions.

    They are if mapping the operation over them gives this same operation. That covers linear
    algebra and other people's primitives, without a rule for each.
    """
    types = *op.in_types, *op.out_types
    batch = op.out_types[0].shape[:count]
    if op.bodies or len(batch) < count or any(t.shape[:count] != batch for t in types):
        return None
    mapped = op.bind
    for _ in batch:
        mapped = jax.vmap(mapped)
    try:
        body = stage(mapped, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in op.in_types))
        (again,) = body.ops
        is_same = again.primitive is op.primitive and again.params == op.params
    except Exception:  # It has no batching rule, or needs those dimensions for itself.
        return None
    if not is_same or [*again.inputs, *again.outputs] != [*body.inputs, *body.outputs]:
        return None
    return [[*range(count), *[None] * (t.ndim - count)] for t in types]


def _except(op: Op, mixed: Collection[int]) -> Labels:
    """The arrays have the same dimensions, or are scalars, or broadcast from a length of 1."""
    shape = op.out_types[0].shape
    return [
        [d if d not in mixed and n == shape[d] else None for d, n in enumerate(t.shape)]
        for t in (*op.in_types, *op.out_types)
    ]


def _unchanged(op: Op) -> Labels:
    """Only the dimensions that have the same length in all the arrays can be cut."""
    shapes = [t.shape for t in (*op.in_types, *op.out_types) if t.shape]
    return _except(op, [d for d, ns in enumerate(zip(*shapes, strict=True)) if len(set(ns)) > 1])


def _dropping(op: Op, dropped: Collection[int]) -> Labels:
    rank, is_reduced = op.in_types[0].ndim, op.primitive.name in primitives.REDUCTIONS
    operand: list[Hashable] = [d if is_reduced or d not in dropped else None for d in range(rank)]
    result: list[Hashable] = [d for d in range(rank) if d not in dropped]
    return [*(operand[: t.ndim] for t in op.in_types), *[result] * len(op.outputs)]


def _stack(op: Op) -> Labels:
    operand: list[Hashable] = [*range(op.in_types[0].ndim)]
    axis = op.params["axis"]
    return [*[operand] * len(op.inputs), [*operand[:axis], None, *operand[axis:]]]


def _windowed(op: Op) -> Labels:
    ones = [1] * op.out_types[0].ndim
    sizes = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    each = zip(op.params["padding"], *(op.params.get(name, ones) for name in sizes), strict=True)
    return _except(op, [d for d, (pads, *ns) in enumerate(each) if any(pads) or set(ns) != {1}])


def _fft(op: Op) -> Labels:
    rank = op.in_types[0].ndim
    return _except(op, range(rank - len(op.params["fft_lengths"]), rank))


def _pad(op: Op) -> Labels:
    return _except(op, [d for d, pads in enumerate(op.params["padding_config"]) if any(pads)])


def _transpose(op: Op) -> Labels:
    return [[*range(op.in_types[0].ndim)], [*op.params["permutation"]]]


def _broadcast(op: Op) -> Labels:
    shape = op.out_types[0].shape
    pairs = zip(op.params["broadcast_dimensions"], op.in_types[0].shape, strict=True)
    return [[d if n == shape[d] else None for d, n in pairs], [*range(len(shape))]]


def _matmul(op: Op) -> Labels:
    return [[*each] for each in einsum(op)]


def _convolution(op: Op) -> Labels:
    image, kernel, result = arrays = _uncut(op)
    of_image, of_kernel, of_result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] == 1:
        image[of_image[0]] = result[of_result[0]] = "batch"
        if op.params["feature_group_count"] == 1:
            image[of_image[1]] = kernel[of_kernel[1]] = "in"
            kernel[of_kernel[0]] = result[of_result[1]] = "out"
    return arrays


def _uncut(op: Op) -> Labels:
    return [[None] * t.ndim for t in (*op.in_types, *op.out_types)]


def _indexing(
    op: Op, numbers: lax.GatherDimensionNumbers, slices: Sequence[int], counters: Counters
) -> Labels:
    """The labels of a gather's operand, indices and result, whose shape is `slices`."""
    shape, batch = op.in_types[0].shape, op.in_types[1].shape[:-1]
    operand: list[Hashable] = [None] * len(shape)
    for d, j in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        operand[d] = j
    # In `x[arange(n), labels]`, the first index only says that the rows run together.
    for d, j in zip(numbers.start_index_map, counters, strict=False):
        is_element = j is not None and d in numbers.collapsed_slice_dims
        if is_element and j is not None and j not in operand and batch[j : j + 1] == (shape[d],):
            operand[d] = j
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    windows = (d for d in range(len(shape)) if d not in dropped)
    rows = iter(range(len(batch)))
    result: list[Hashable] = []
    for k, length in enumerate(slices):
        if k not in numbers.offset_dims:
            result.append(next(rows))
            continue
        d = next(windows)
        is_whole = length == shape[d] and d not in numbers.start_index_map
        operand[d] = ("window", d) if is_whole else None
        result.append(operand[d])
    return [operand, [*range(len(batch)), None], result]


def _gather(op: Op, counters: Counters) -> Labels:
    return _indexing(op, op.params["dimension_numbers"], op.out_types[0].shape, counters)


def _scatter(op: Op, counters: Counters) -> Labels:
    numbers = lax.GatherDimensionNumbers(*op.params["dimension_numbers"])
    operand, *others = _indexing(op, numbers, op.in_types[2].shape, counters)
    if op.primitive.name not in ("scatter-add", "scatter-sub"):
        others = [[label if label in operand else None for label in each] for each in others]
    return [operand, *others, operand]


_RULES: dict[str, Callable[[Op], Labels]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _matmul,
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice", "slice", "tile"], _unchanged),
    "fft": _fft,
    "pad": _pad,
    "stack": _stack,
    "transpose": _transpose,
}
