"""Turning one of the user's operations into terms.

A rule gives the operation's arrays new axes, with one axis for the dimensions that `dimensions`
labels alike. Whoever uses the rule then unifies those axes with the ones that they already have, so
it serves to follow a value both forwards and backwards. A primitive with no rule ends a region.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Op
from jaxform._analysis import dimensions
from jaxform._analysis.axes import Axes, Layout, fresh, leaves, unify
from jaxform._analysis.primitives import (
    CUMULATIVE,
    CUSTOM_DERIVATIVES,
    ELEMENTWISE,
    REDUCTIONS,
    names,
)

from . import affine, custom, random_bits, terms
from .terms import Dot, Equation, Kind, Lookup, Ramp, Term

# These give their operands back. What they say about a value ends with it, if it is tiled away.
HINTS = names("copy layout_constraint name optimization_barrier pvary reshard sharding_constraint")
MOVES = names("broadcast_in_dim reshape squeeze transpose")
POINTWISE = ELEMENTWISE | names("bitcast_convert_type stop_gradient")
# These mix some dimensions of their operands. The others pass through.
_MIXING = CUMULATIVE | names("argmax argmin concatenate pad rev slice sort split top_k")


class Lifted(NamedTuple):
    """The layouts of an operation's operands and results, and how to make the results' terms."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    build: Callable[..., Sequence[Term]]


def lift(op: Op) -> Lifted | None:
    name = op.primitive.name
    if op.effects or not all(getattr(t, "size", 0) != 0 for t in (*op.in_types, *op.out_types)):
        return None
    if op.kind in CUSTOM_DERIVATIVES:
        return _custom(op)
    if name in POINTWISE:
        return _elementwise(op)
    if name in HINTS:
        layouts = [fresh(t.shape) for t in op.in_types]
        return Lifted(layouts, layouts, lambda *inputs: inputs)
    if name in REDUCTIONS:
        return _reduction(op)
    if name in _MIXING:
        return _positional(op)
    return _RULES[name](op) if name in _RULES else None


def equation(op: Op, result: int = 0, *, without: Sequence[str] = ()) -> Equation:
    """Shardings describe the whole arrays, so they are left to the compiler."""
    params = (
        (name, None if name in ("sharding", "out_sharding") else value)
        for name, value in op.params.items()
        if name not in without
    )
    return Equation(op.primitive, tuple(params), result)


def _labels(op: Op) -> dimensions.Labels:
    return cast(dimensions.Labels, dimensions.labels(op))


def _layouts(op: Op) -> list[Layout]:
    return dimensions.layouts(op, _labels(op))


def _pointwise(op: Op, build: Callable[..., Sequence[Term]]) -> Lifted:
    layouts, count = dimensions.layouts(op, dimensions.pointwise(op)), len(op.inputs)
    return Lifted(layouts[:count], layouts[count:], build)


def _elementwise(op: Op) -> Lifted | None:
    (type_,) = op.out_types
    if any(t.ndim not in (0, type_.ndim) for t in op.in_types) or not op.inputs:
        return None
    if op.primitive.name == "bitcast_convert_type" and op.in_types[0].shape != type_.shape:
        return None

    def build(*inputs: Term) -> list[Term]:
        if op.primitive.name == "convert_element_type":
            return [terms.cast(inputs[0], type_.dtype)]
        return [
            terms.term(Kind.ELEMENTWISE, inputs, terms.union(inputs), type_.dtype, equation(op))
        ]

    return _pointwise(op, build)


def _hash(op: Op) -> Lifted:
    """Threefry is elementwise, with two results. A microbatch draws its random bits with it."""

    def build(*inputs: Term) -> list[Term]:
        axes = terms.union(inputs)
        return [
            terms.term(Kind.ELEMENTWISE, inputs, axes, jnp.uint32, equation(op, i)) for i in (0, 1)
        ]

    return _pointwise(op, build)


def _custom(op: Op) -> Lifted | None:
    if (call := custom.on_blocks(op)) is None:
        return None
    (type_,) = op.out_types
    if call.rows is not None:
        rows = fresh(call.rows)
        layouts = [(*rows, *fresh(t.shape[-1:]))[: t.ndim] for t in (*op.in_types, type_)]
        over = leaves(*(axes for layout in layouts for axes in layout[len(rows) :]))
        of_rows = lambda *inputs: [terms.positional(call, inputs, layouts, type_.dtype, over)]
        return Lifted(layouts[:-1], layouts[-1:], of_rows)
    build = lambda *inputs: [terms.function(call, *inputs, dtype=type_.dtype)]
    return _pointwise(op, build)


def _renamed(source: Layout, result: Layout) -> Lifted:
    return Lifted([source], [result], lambda x: [x])


def _view(op: Op) -> Lifted:
    return _renamed(*_layouts(op))


def _reshape(op: Op) -> Lifted | None:
    old, new = fresh(op.in_types[0].shape), fresh(op.out_types[0].shape)
    order = op.params["dimensions"] if op.primitive.name == "reshape" else None
    flat = leaves(*(old if order is None else (old[i] for i in order)))
    return _renamed(old, new) if unify(leaves(*new), flat) else None


def _iota(op: Op) -> Lifted:
    (type_,), layout = op.out_types, fresh(op.out_types[0].shape)
    return Lifted(
        [], [layout], lambda: [terms.position(layout[op.params["dimension"]], type_.dtype)]
    )


def _random_bits(op: Op) -> Lifted | None:
    (type_,), rank = op.out_types, op.in_types[0].ndim
    if not random_bits.follow_from_indices(op) or not isinstance(type_.size, int):
        return None
    layout = fresh(type_.shape)

    def build(key: Term) -> list[Term]:
        words = [terms.function(word, key, dtype=jnp.uint32) for word in _KEY_WORDS]
        axes, drawn = leaves(*layout), leaves(*layout[rank:])
        return [terms.term(Kind.RANDOM_BITS, words, axes, type_.dtype, Ramp((1,)), dims=[drawn])]

    return Lifted([layout[:rank]], [layout], build)


def _key_word(index: int, key: Array) -> Array:
    return jax.random.key_data(key)[..., index]


_KEY_WORDS = [functools.partial(_key_word, index) for index in range(2)]


def _reduction(op: Op) -> Lifted:
    layout, result = _layouts(op)
    over = leaves(*(layout[i] for i in op.params["axes"]))
    return Lifted([layout], [result], lambda x: [reduce(equation(op, without=["axes"]), x, over)])


def reduce(how: Equation, x: Term, over: Axes) -> Term:
    over = leaves(over)
    if how.primitive.name == "reduce_max" and _is_shifted_by_maximum(x, over):
        top = reduce(how, x.inputs[0], over)  # So a softmax that shifts twice has one maximum.
        return x.but(inputs=[top, x.inputs[1]], axes=terms.union([top, x.inputs[1]]))
    axes = (axis for axis in leaves(x.axes) if axis not in over)
    return terms.term(Kind.REDUCE, [x], axes, x.dtype, how, over) if over else x


def _is_shifted_by_maximum(x: Term, over: Axes) -> bool:
    if x.name != "sub" or not over or x.inputs[1].has(over):
        return False
    shift = terms.in_order(x.inputs[1:], stop=lambda y: y.kind is Kind.REDUCE)
    return any(y.name == "reduce_max" and y.inputs[0] is x.inputs[0] for y in shift)


def _matmul(op: Op) -> Lifted:
    summed, _ = op.params["dimension_numbers"]
    (left, right, result), dtype = _layouts(op), op.out_types[0].dtype

    def build(x: Term, y: Term) -> list[Term]:
        over = leaves(*(left[i] for i in summed[0]))
        if not over:
            return [terms.multiply(terms.cast(x, dtype), terms.cast(y, dtype))]
        axes = (axis for axis in leaves(*result) if x.has([axis]) or y.has([axis]))
        return [terms.term(Kind.MATMUL, [x, y], axes, dtype, Dot(op.params["precision"]), over)]

    return Lifted([left, right], [result], build)


def _positional(op: Op) -> Lifted:
    """An operation whose arrays all have the same dimensions, apart from the mixed ones."""
    shared = fresh(op.in_types[0].shape)
    mixed = [d for d, label in enumerate(_labels(op)[0]) if label is None]

    def layout_of(type_: jax.core.ShapedArray) -> Layout:
        if type_.ndim < len(shared):  # An argmax, or the scalar that a pad adds.
            return tuple(axes for i, axes in enumerate(shared) if i not in mixed)[: type_.ndim]
        return tuple(
            new if i in mixed and (is_joined or n != op.in_types[0].shape[i]) else old
            for i, (old, new, n) in enumerate(
                zip(shared, fresh(type_.shape), type_.shape, strict=True)
            )
        )

    is_joined = op.primitive.name in ("concatenate", "split", "slice", "pad")
    inputs, outputs = [*map(layout_of, op.in_types)], [*map(layout_of, op.out_types)]
    passing = {axis for i, axes in enumerate(shared) if i not in mixed for axis in axes}

    def build(*operands: Term) -> list[Term]:
        return [
            terms.positional(
                equation(op, i),
                operands,
                [*inputs, layout],
                type_.dtype,
                dict.fromkeys(
                    a for x in (*inputs, layout) for g in x for a in g if a not in passing
                ),
            )
            for i, (layout, type_) in enumerate(zip(outputs, op.out_types, strict=True))
        ]

    return Lifted(inputs, outputs, build)


def sliced_dimensions(op: Op) -> list[int]:
    pairs = zip(op.in_types[0].shape, op.out_types[0].shape, strict=True)
    return [i for i, (old, new) in enumerate(pairs) if old != new]


def _dynamic_slice(op: Op) -> Lifted | None:
    """A slice of a whole array, as a model takes of its mask when there is no cache."""
    layouts = [fresh(type_.shape) for type_ in op.in_types]
    return None if sliced_dimensions(op) else Lifted(layouts, layouts[:1], lambda x, *_: [x])


def _gather(op: Op) -> Lifted:
    numbers, (source, indices, result) = op.params["dimension_numbers"], _layouts(op)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [i for i in range(len(source)) if i not in dropped]
    passing = [i for i in windows if _labels(op)[0][i] is not None]
    lookup = Lookup(op.params["mode"], op.params["fill_value"])

    def build(x: Term, index: Term) -> list[Term]:
        takes_elements = all(op.params["slice_sizes"][i] == 1 for i in numbers.start_index_map)
        if takes_elements and all(
            i in passing or not source[i] or i in numbers.start_index_map for i in windows
        ):
            indexed = [source[i] for i in numbers.start_index_map]
            if picked := _pick(x, index, indexed, indices, leaves(*result), lookup):
                return [picked]
        kept = leaves(*(source[i] for i in (*passing, *numbers.operand_batching_dims)))
        kept += leaves(*indices[:-1])
        over = [a for a in leaves(*source, indices[-1], *result) if a not in kept]
        gather = _Gather(equation(op), tuple(passing))
        return [terms.positional(gather, [x, index], [source, indices, result], x.dtype, over)]

    return Lifted([source, indices], [result], build)


@dataclasses.dataclass(frozen=True)
class _Gather:
    """A gather whose slices are as long as the block in the dimensions that pass through."""

    equation: Equation
    passing: tuple[int, ...]

    def __call__(self, x: Array, indices: Array) -> Array:
        sizes = enumerate(dict(self.equation.params)["slice_sizes"])  # type: ignore[arg-type,var-annotated]
        resized = tuple(x.shape[i] if i in self.passing else n for i, n in sizes)
        return self.equation.bind(x, indices, slice_sizes=resized)


def is_lookup(x: Term) -> bool:
    """Whether each element of a term is one of its first input's, or else NaN."""
    if not isinstance(x.detail, _Gather):
        return False
    fill = dict(x.detail.equation.params)["fill_value"]
    return fill is None or fill != fill


def _pick(
    x: Term, index: Term, indexed: Sequence[Axes], indices: Layout, axes: Axes, lookup: Lookup
) -> Term | None:
    """The gather as one element of each row, if that is what it is.

    In `x[arange(n), labels]`, the first index only says that the rows run together.
    """
    components = [index]
    if len(indexed) > 1:
        if index.name != "concatenate" or len(index.inputs) != len(indexed):
            return None
        components = list(index.inputs)
        for layout in terms.layouts(index)[:-1]:
            if not all(map(unify, layout[:-1], indices)) or layout[-1]:
                return None
    pairs = [pair for pair in zip(components, indexed, strict=True) if not _is_zero(*pair)]
    ramps = [affine.plain_position(part) if len(pairs) > 1 else None for part, _ in pairs]
    if ramps and None not in ramps:  # A diagonal, as in a contrastive loss.
        ramps[-1] = None
    lookups = [pair for pair, ramp in zip(pairs, ramps, strict=True) if ramp is None]
    if len(lookups) != 1 or not lookups[0][1]:
        return None
    if not all(unify(ramp, dim) for (_, dim), ramp in zip(pairs, ramps, strict=True) if ramp):
        return None
    (label, over), axes = lookups[0], leaves(axes)
    if not all(x.has([axis]) for axis in axes):  # Several elements of each row.
        return None
    return terms.term(Kind.PICK, [x, label], axes, x.dtype, lookup, over)


def _is_zero(index: Term, dimension: Axes) -> bool:
    return not dimension and affine.constant(index) == 0


_RULES: dict[str, Callable[[Op], Lifted | None]] = {
    "broadcast_in_dim": _view,
    "dot_general": _matmul,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "random_bits": _random_bits,
    "reshape": _reshape,
    "squeeze": _reshape,
    "threefry2x32": _hash,
    "transpose": _view,
}
