"""The labels of each first-order primitive. No other module knows how a primitive treats an axis.

`signatures` says what the labels mean, and `resizing` runs a primitive on pieces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence

import jax
import numpy as np
from jax import lax

from jaxform import Op, stage
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import einsum_labels
from jaxform._analysis.primitives import names

from . import random_bits
from .locations import Run
from .resizing import Counted, Equation, Resized
from .signatures import Dimension, Factor, Factored, Label, Shape, Signature

# The dimensions of each operand, and then of each result.
_Table = list[list[Dimension]]

_POINTWISE = primitives.ELEMENTWISE | names(
    "iota ppermute random_clone random_seed shard_alike threefry2x32"
)
_WINDOWED = primitives.WINDOWS | names("reduce_window select_and_gather_add select_and_scatter_add")
# The parameter that lists the dimensions which each of these mixes.
_MIXING = {
    **dict.fromkeys([*primitives.CUMULATIVE, "top_k"], "axis"),
    **{"approx_top_k": "reduction_dimension", "rev": "dimensions", "sort": "dimension"},
}
# The same, for those whose results lack these dimensions.
_DROPPING = {
    **dict.fromkeys([*primitives.REDUCTIONS, "argmax", "argmin"], "axes"),
    **{"reduce": "dimensions", "squeeze": "dimensions", "unstack": "axis"},
}
# A generator other than Threefry may treat an array of keys as one key.
_THREEFRY = "key<fry>"


# Equal layers repeat their equations. These primitives' parameters hold no code and no floats.
_REMEMBERED = primitives.VIEWS | primitives.names(
    "add concatenate convert_element_type div dot_general mul reduce_max reduce_sum slice split sub"
)
_SIGNATURES: dict[Hashable, Signature | None] = {}
_MOST_REMEMBERED = 4096


def of_primitive(op: Op, counters: Sequence[int | None] = ()) -> Signature | None:
    """The signature of an operation that runs no code of the user's, or None if it has no rule.

    Args:
        op: The operation.
        counters: For each component of the indices of a gather or a scatter, the dimension of the
            indices along which that component counts 0, 1, 2, or None.
    """
    name = op.primitive.name
    if not all(isinstance(t, jax.core.ShapedArray) for t in (*op.in_types, *op.out_types)):
        return None  # It has a Ref or a token.
    if name not in _REMEMBERED:
        return _of_arrays(op, counters)
    key = Equation.of(op), op.in_types, op.out_types
    if key not in _SIGNATURES:
        if len(_SIGNATURES) == _MOST_REMEMBERED:
            _SIGNATURES.clear()
        _SIGNATURES[key] = _of_arrays(op, ())
    return _SIGNATURES[key]


def _of_arrays(op: Op, counters: Sequence[int | None]) -> Signature | None:
    name = op.primitive.name
    counted: Counted = ()
    if name == "gather" or name == "scatter" or name in primitives.SCATTERS:
        counted = _counted(op, counters)
        table: _Table | None = (_gather if name == "gather" else _scatter)(op, counted)
    else:
        table = _rule(name)(op)
    if table is None:
        return None
    shapes = tuple(_shapes(op))
    dimensions = tuple(map(tuple, table))
    on_pieces = Resized(Equation.of(op), shapes, counted)
    return Signature(dimensions, shapes, len(op.inputs), on_pieces, _positional(op))


def _rule(name: str) -> Callable[[Op], _Table | None]:
    if name in _POINTWISE:
        return _pointwise
    if name in primitives.IDENTITIES:
        return _identity
    if name in _MIXING:
        return _mixing
    if name in _DROPPING:
        return _dropping
    if name in _WINDOWED:
        return _windowed
    return _RULES.get(name, _by_vmap)


def _positional(op: Op) -> frozenset[Label]:
    if op.primitive.name == "iota":
        return frozenset([op.params["dimension"]])
    if op.primitive.name == "random_bits":
        return frozenset(range(op.in_types[0].ndim, op.out_types[0].ndim))
    return frozenset()


def _shapes(op: Op) -> list[Shape]:
    return [type_.shape for type_ in (*op.in_types, *op.out_types)]


def _unlabelled(op: Op) -> _Table:
    return [[None] * len(shape) for shape in _shapes(op)]


def _all_but(op: Op, mixed: Collection[int]) -> _Table:
    """For arrays that have the same dimensions, or are scalars, or broadcast from a length of 1."""
    result = op.out_types[0].shape
    return [
        [None if dim in mixed or length != result[dim] else dim for dim, length in enumerate(shape)]
        for shape in _shapes(op)
    ]


def _leading(op: Op, count: int) -> _Table:
    """For arrays that share their first `count` dimensions, and mix the others."""
    return [[dim if dim < count else None for dim in range(len(shape))] for shape in _shapes(op)]


def _pointwise(op: Op) -> _Table:
    return _all_but(op, ())


def _identity(op: Op) -> _Table | None:
    """Each result is the operand in the same place, and has nothing to do with the others."""
    if [t.shape for t in op.in_types] != [t.shape for t in op.out_types]:
        return None
    operands: _Table = [
        [(str(i), dim) for dim in range(type_.ndim)] for i, type_ in enumerate(op.in_types)
    ]
    return operands + operands


def _mixing(op: Op) -> _Table:
    rank = op.in_types[0].ndim
    # Some releases of JAX take the top k only along the last dimension, and have no parameter.
    mixed = op.params.get(_MIXING[op.primitive.name], -1)
    return _all_but(op, [dim % rank for dim in np.ravel(mixed).tolist()])


def _dropping(op: Op) -> _Table:
    dropped = np.ravel(op.params[_DROPPING[op.primitive.name]]).tolist()
    dims = range(op.in_types[0].ndim)
    result: list[Dimension] = [dim for dim in dims if dim not in dropped]
    if op.primitive.name in primitives.REDUCTIONS:
        return [[*dims], result]
    operand: list[Dimension] = [None if dim in dropped else dim for dim in dims]
    operands = [operand[: type_.ndim] for type_ in op.in_types]  # Initial values are scalars.
    return operands + [result] * len(op.outputs)


def _windowed(op: Op) -> _Table:
    ones = [1] * op.out_types[0].ndim
    sizes = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    windows = zip(op.params["padding"], *(op.params.get(name, ones) for name in sizes), strict=True)
    mixed = [dim for dim, (pads, *steps) in enumerate(windows) if any(pads) or set(steps) != {1}]
    return _all_but(op, mixed)


def _fft(op: Op) -> _Table:
    return _leading(op, op.in_types[0].ndim - len(op.params["fft_lengths"]))


def _pad(op: Op) -> _Table:
    return _all_but(op, [dim for dim, pads in enumerate(op.params["padding_config"]) if any(pads)])


def _transpose(op: Op) -> _Table:
    return [[*range(op.in_types[0].ndim)], [*op.params["permutation"]]]


def _broadcast(op: Op) -> _Table:
    result = op.out_types[0].shape
    pairs = zip(op.params["broadcast_dimensions"], op.in_types[0].shape, strict=True)
    return [
        [dim if length == result[dim] else None for dim, length in pairs],
        [*range(len(result))],
    ]


def _stack(op: Op) -> _Table:
    operand: list[Dimension] = [*range(op.in_types[0].ndim)]
    axis = op.params["axis"]
    return [operand] * len(op.inputs) + [[*operand[:axis], None, *operand[axis:]]]


def _dynamic_window(op: Op) -> _Table:
    """A window that is as long as its array can start only at 0, whatever its index says."""
    shapes = [shape for shape in _shapes(op) if shape]
    lengths = enumerate(zip(*shapes, strict=True))
    return _all_but(op, [dim for dim, each in lengths if len(set(each)) > 1])


def _in_runs(op: Op, edges: dict[int, Sequence[int] | None]) -> _Table:
    """For an operation that joins or separates stretches of some dimensions.

    `concatenate([chosen, rejected])` can still be cut along the examples, because each stretch is
    a whole run of them. `edges` gives the offsets that the runs must respect, besides the lengths,
    or None if the stretches are strided.
    """
    table, shapes = _all_but(op, edges), _shapes(op)
    for dim, offsets in edges.items():
        lengths = [shape[dim] for shape in shapes]
        if offsets is None or not all(isinstance(n, int) for n in (*offsets, *lengths)):
            continue
        run = Run(1, math.gcd(*offsets, *lengths))
        for dimensions in table if run.length > 1 else ():
            dimensions[dim] = Factored((Factor(dim, run),))
    return table


def _concatenate(op: Op) -> _Table:
    return _in_runs(op, {op.params["dimension"]: ()})


def _split(op: Op) -> _Table:
    return _in_runs(op, {op.params["axis"]: ()})


def _tile(op: Op) -> _Table:
    return _in_runs(op, {dim: () for dim, copies in enumerate(op.params["reps"]) if copies != 1})


def _slice(op: Op) -> _Table:
    old, new = _shapes(op)
    strides = op.params["strides"] or [1] * len(old)
    edges: dict[int, Sequence[int] | None] = {}
    for dim, start in enumerate(op.params["start_indices"]):
        if old[dim] != new[dim]:
            edges[dim] = [start] if strides[dim] == 1 else None
    return _in_runs(op, edges)


def _reshape(op: Op) -> _Table:
    """Each dimension is a digit of the flat index. Two dimensions share what their digits do."""
    old, new = _shapes(op)
    if 0 in old:
        return _leading(op, _shared_prefix([old, new]))
    order = op.params["dimensions"] or range(len(old))
    old_digits = dict(zip(order, _digits([old[dim] for dim in order]), strict=True))
    old_factors: list[list[Factor]] = [[] for _ in old]
    new_factors: list[list[Factor]] = [[] for _ in new]
    for i, before in old_digits.items():
        for j, after in enumerate(_digits(new)):
            shared = before.overlap(after)
            if shared is not None:
                label = i * len(new) + j
                for factors, digit in ((old_factors[i], before), (new_factors[j], after)):
                    factors.append(Factor(label, Run(shared.stride // digit.stride, shared.length)))
    return [[*map(_dimension, old_factors, old)], [*map(_dimension, new_factors, new)]]


def _digits(shape: Sequence[int]) -> list[Run]:
    return [Run(math.prod(shape[dim + 1 :]), length) for dim, length in enumerate(shape)]


def _dimension(factors: Sequence[Factor], length: int) -> Dimension:
    if not factors:
        return None
    is_whole = factors[0].run.length == length
    return factors[0].label if is_whole else Factored(tuple(factors))


def _bitcast(op: Op) -> _Table:
    """A cast to another width adds a last dimension, or takes one away."""
    return _leading(op, min(map(len, _shapes(op))))


def _matmul(op: Op) -> _Table:
    ranks = [type_.ndim for type_ in op.in_types]
    return [[*labels] for labels in einsum_labels(op.params["dimension_numbers"], *ranks)]


def _ragged_matmul(op: Op) -> _Table:
    """A matmul, except that a position along the ragged dimension decides which group it is in."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (ragged,), groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    left, right, result = einsum_labels(
        numbers.dot_dimension_numbers, op.in_types[0].ndim, op.in_types[1].ndim
    )
    # The sizes of the groups may differ along the dimensions that come before the ragged one.
    free = [dim for dim in left if dim not in (*summed, *batch)]
    before = [*batch, *(summed if ragged in summed else free)]
    sizes = before[: op.in_types[2].ndim - 1]
    mixed = {ragged, *(right[dim] for dim in groups)}
    kept = [label for label in result if label == ragged or label not in mixed]
    table: _Table = [
        [None if label in mixed else label for label in labels]
        for labels in (left, right, sizes, kept)
    ]
    table[2].append(None)
    if ragged in summed:  # There is a result for each group.
        table[3].insert(0, None)
    return table


def _convolution(op: Op) -> _Table:
    image, kernel, result = table = _unlabelled(op)
    params = op.params
    of_image, of_kernel, of_result = params["dimension_numbers"]
    if params["batch_group_count"] != 1:
        return table
    image[of_image[0]] = result[of_result[0]] = "batch"
    groups = params["feature_group_count"]
    if groups == 1:
        image[of_image[1]] = kernel[of_kernel[1]] = "in"
        kernel[of_kernel[0]] = result[of_result[1]] = "out"
    else:
        features = of_image[1], of_kernel[0], of_result[1]
        for dimensions, shape, dim in zip(table, _shapes(op), features, strict=True):
            factor = Factor("group", Run(shape[dim] // groups, groups))
            dimensions[dim] = _dimension([factor], shape[dim])
    for i, dim in enumerate(of_image[2:]):
        width = op.in_types[1].shape[of_kernel[2 + i]]
        steps = width, params["window_strides"][i], params["lhs_dilation"][i]
        if set(steps) == {1} and not any(params["padding"][i]):
            image[dim] = result[of_result[2 + i]] = ("space", i)
    return table


def _gather_numbers(op: Op) -> lax.GatherDimensionNumbers:
    """A scatter's dimension numbers have a gather's meanings, in the same order."""
    return lax.GatherDimensionNumbers(*op.params["dimension_numbers"])


def _counted(op: Op, counters: Sequence[int | None]) -> Counted:
    """The components of an index that only say which rows run together, as in `x[arange(n), y]`."""
    numbers = _gather_numbers(op)
    operand, indices = op.in_types[0].shape, op.in_types[1].shape
    taken = set(numbers.start_indices_batching_dims)
    counted = []
    for component, along in enumerate(counters):
        dim = numbers.start_index_map[component]
        if along is None or along in taken or along == len(indices) - 1:
            continue
        if dim in numbers.collapsed_slice_dims and indices[along] == operand[dim]:
            counted.append((component, along))
            taken.add(along)
    return tuple(counted)


def _indexing(op: Op, counted: Counted, slices: Shape) -> _Table:
    """The labels of a gather's operand, its indices and its result, whose shape is `slices`."""
    numbers = _gather_numbers(op)
    shape, index_rank = op.in_types[0].shape, op.in_types[1].ndim - 1
    operand: list[Dimension] = [None] * len(shape)
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for dim, along in batched:
        operand[dim] = along
    for component, along in counted:
        operand[numbers.start_index_map[component]] = along
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    windows = [dim for dim in range(len(shape)) if dim not in dropped]
    result: list[Dimension] = [*range(index_rank)]
    for dim, offset in zip(windows, numbers.offset_dims, strict=True):
        if slices[offset] == shape[dim] and dim not in numbers.start_index_map:
            operand[dim] = ("window", dim)
        result.insert(offset, operand[dim])
    return [operand, [*range(index_rank), None], result]


def _gather(op: Op, counted: Counted) -> _Table:
    return _indexing(op, counted, op.out_types[0].shape)


def _scatter(op: Op, counted: Counted) -> _Table:
    operand, *others = _indexing(op, counted, op.in_types[2].shape)
    if op.primitive.name not in ("scatter-add", "scatter-sub"):  # Only sums can be reduced.
        others = [[label if label in operand else None for label in each] for each in others]
    return [operand, *others, operand]


def _draw(op: Op) -> _Table:
    """Only Threefry draws for each key by itself, and can give any part of one draw."""
    (keys,), (bits,) = op.in_types, op.out_types
    if random_bits.follow_from_indices(op):
        return _leading(op, bits.ndim)
    return _leading(op, keys.ndim if str(keys.dtype) == _THREEFRY else 0)


def _collective(op: Op) -> _Table | None:
    """An exchange between devices that makes some dimensions longer or shorter."""
    if not op.params["tiled"]:
        return None
    keys = "all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis"
    return _all_but(op, [op.params[key] for key in keys if key in op.params])


def _across_devices(op: Op) -> _Table | None:
    """A sum or the like over mesh axes. Under `vmap` it may reduce dimensions too."""
    return None if any(isinstance(axis, int) for axis in op.params["axes"]) else _pointwise(op)


def _fold_in(op: Op) -> _Table | None:
    return _pointwise(op) if str(op.out_types[0].dtype) == _THREEFRY else None


def _split_keys(op: Op) -> _Table | None:
    return _leading(op, op.in_types[0].ndim) if str(op.out_types[0].dtype) == _THREEFRY else None


def _map(op: Op) -> _Table | None:
    """The steps of a scan that has no carry are independent."""
    (body,) = op.bodies
    if any(carry is not None for carry in body.carries):
        return None
    table = _unlabelled(op)
    for dimensions, inner in zip(table, (*body.inputs, *body.outputs), strict=True):
        if len(dimensions) > inner.aval.ndim:
            dimensions[0] = "step"
    return table


def _by_vmap(op: Op) -> _Table | None:
    """Leading dimensions are independent if mapping the operation over them gives it again.

    That covers linear algebra and other people's primitives, without a rule for each.
    """
    if op.bodies or op.effects or not op.inputs:
        return None
    for count in range(_shared_prefix(_shapes(op)), 0, -1):
        if _is_own_vmap(op, count):
            return _leading(op, count)
    return None


def _shared_prefix(shapes: Sequence[Shape]) -> int:
    """How many leading dimensions have the same length in all the shapes."""
    are_same = [len(set(lengths)) == 1 for lengths in zip(*shapes, strict=False)]
    return [*are_same, False].index(False)


def _is_own_vmap(op: Op, count: int) -> bool:
    mapped = op.bind
    for _ in range(count):
        mapped = jax.vmap(mapped)
    whole = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in op.in_types]
    try:
        # `vmap` itself never checks that the operation makes sense without those dimensions.
        stage(op.bind, *(type_.update(shape=type_.shape[count:]) for type_ in whole))
        body = stage(mapped, *whole)
        (again,) = body.ops
        is_same = again.primitive is op.primitive and again.params == op.params
    except Exception:  # It has no batching rule, or needs those dimensions for itself.
        return False
    return is_same and [*again.inputs, *again.outputs] == [*body.inputs, *body.outputs]


_RULES: dict[str, Callable[[Op], _Table | None]] = {
    **dict.fromkeys(
        names("all_gather all_gather_invariant all_to_all reduce_scatter"), _collective
    ),
    **dict.fromkeys(names("pmax pmin psum psum_invariant"), _across_devices),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _matmul,
    "dynamic_slice": _dynamic_window,
    "dynamic_update_slice": _dynamic_window,
    "fft": _fft,
    "pad": _pad,
    "ragged_dot_general": _ragged_matmul,
    "random_bits": _draw,
    "random_fold_in": _fold_in,
    "random_split": _split_keys,
    "reshape": _reshape,
    "scan": _map,
    "slice": _slice,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
}
