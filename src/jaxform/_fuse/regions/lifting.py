"""Turning one of the user's operations into terms.

`jaxform.axes.signature` says which dimensions of the operation's arrays run together, and each of
its labels becomes a new axis. Whoever lifts the operation then unifies those axes with the ones
that its arrays already have, so one rule serves to follow a value both forwards and backwards.

Most operations become a `Positional` term, which runs as it was written. Those that the proofs
need to read, such as sums, matmuls and iotas, have terms of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Op
from jaxform._analysis.matmuls import is_matmul
from jaxform._analysis.primitives import ELEMENTWISE, HINTS, REDUCTIONS, VIEWS, names
from jaxform.axes import calls
from jaxform.axes.resizing import Equation, Resized
from jaxform.axes.signatures import Label, Signature
from jaxform.graph import Node

from ..terms import affine, build
from ..terms.model import (
    Dot,
    Elementwise,
    Lookup,
    Matmul,
    Pick,
    Positional,
    Ramp,
    RandomBits,
    Term,
)
from ..terms.named_axes import Axes, Axis, Layout, leaves, size

POINTWISE = ELEMENTWISE | names("bitcast_convert_type stop_gradient threefry2x32")
# Their stretches of a dimension are different axes, even where they have the same length.
_JOINS = names("concatenate split")

# From the terms of an operation's operands to those of its results.
_Build = Callable[..., Sequence[Term]]


class Lifted(NamedTuple):
    """An operation over new axes.

    Attributes:
        inputs: The layout of each operand.
        outputs: The layout of each result.
        over: The axes that it reduces or mixes.
    """

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    over: Axes
    build: _Build


def lift(node: Node) -> Lifted | None:
    """None if the operation cannot run on blocks at all."""
    op, name = node.op, node.op.primitive.name
    if any(getattr(type_, "size", 0) == 0 for type_ in (*op.in_types, *op.out_types)):
        return None
    if is_matmul(op) and name != "dot_general":  # Autocast would not find it inside a term.
        return None
    signature = calls.of_node(node)
    if signature is None:
        return None
    layouts, over = _named(op, signature)
    count = len(op.inputs)
    lifted = Lifted(layouts[:count], layouts[count:], over, lambda *inputs: inputs)
    if _only_renames(op):
        # A reshape from (2, 3) to (3, 2) mixes its axes, and then there is nothing to rename.
        return None if over else lifted._replace(build=lambda *inputs: inputs[: len(op.outputs)])
    rule = _rule(op, lifted)
    if signature.positional and rule is _positional:
        return None
    return lifted._replace(build=functools.partial(rule, op, signature, lifted))


def _only_renames(op: Op) -> bool:
    # A model that has no cache takes a dynamic slice of its mask that is the whole mask.
    is_whole = op.primitive.name == "dynamic_slice" and not sliced_dimensions(op)
    return is_whole or op.primitive.name in VIEWS | HINTS


def sliced_dimensions(op: Op) -> list[int]:
    pairs = zip(op.in_types[0].shape, op.out_types[0].shape, strict=True)
    return [dim for dim, (old, new) in enumerate(pairs) if old != new]


def _named(op: Op, signature: Signature) -> tuple[list[Layout], Axes]:
    """The layout of each array, and the axes that the operation reduces or mixes."""
    labelled: dict[Label, Axis] = {}
    mixed: dict[object, Axis] = {}

    def axes_of(array: int, dim: int) -> Axes:
        shape = signature.shapes[array]
        if shape[dim] == 1:
            return ()
        factors = signature.factors(array, dim)
        # A factor of a concatenation would split the keys, which no vendor's kernel could take.
        is_usable = op.primitive.name == "reshape" or signature.labels(array)[dim] is not None
        axes = tuple(labelled.setdefault(f.label, Axis(f.run.length)) for f in factors if is_usable)
        if size(axes) == shape[dim]:
            return axes
        # A sort or a running sum mixes an axis, but its result still lies along that axis.
        place = (array, dim) if op.primitive.name in _JOINS else (len(shape), dim, shape[dim])
        return (mixed.setdefault(place, Axis(shape[dim])),)

    layouts = [
        tuple(axes_of(array, dim) for dim in range(len(shape)))
        for array, shape in enumerate(signature.shapes)
    ]
    reduced = [axis for label, axis in labelled.items() if label in signature.reduced]
    return layouts, (*reduced, *mixed.values())


def _rule(op: Op, lifted: Lifted) -> _Build:
    name = op.primitive.name
    if name in POINTWISE and not lifted.over:
        return _elementwise
    if name in REDUCTIONS:
        return _reduction
    if name == "random_bits":
        is_known = not lifted.over and isinstance(op.out_types[0].size, int)
        return _random_bits if is_known else _positional
    return _RULES.get(name, _positional)


def _positional(op: Op, signature: Signature, lifted: Lifted, *inputs: Term) -> list[Term]:
    layouts, over = (*lifted.inputs, *lifted.outputs), lifted.over
    return [
        Positional(inputs, leaves(*layout), type_.dtype, signature.on_pieces, layouts, i, over=over)
        for i, (layout, type_) in enumerate(zip(lifted.outputs, op.out_types, strict=True))
    ]


def _elementwise(op: Op, signature: Signature, lifted: Lifted, *inputs: Term) -> list[Term]:
    if op.primitive.name == "convert_element_type":
        return [build.cast(inputs[0], op.out_types[0].dtype)]
    axes, equation = build.union(inputs), Equation.of(op)
    return [Elementwise(inputs, axes, t.dtype, equation, i) for i, t in enumerate(op.out_types)]


def _reduction(op: Op, signature: Signature, lifted: Lifted, x: Term) -> list[Term]:
    return [build.reduce(Equation.of(op, without=["axes"]), x, lifted.over)]


def _matmul(op: Op, signature: Signature, lifted: Lifted, x: Term, y: Term) -> list[Term]:
    dtype, over = op.out_types[0].dtype, leaves(lifted.over)
    if not over and dtype != jnp.bool:
        return [build.multiply(build.cast(x, dtype), build.cast(y, dtype))]
    if not over:
        return _positional(op, signature, lifted, x, y)
    axes = tuple(axis for axis in leaves(*lifted.outputs[0]) if x.has([axis]) or y.has([axis]))
    return [Matmul((x, y), axes, dtype, Dot(op.params["precision"]), over=over)]


def _iota(op: Op, signature: Signature, lifted: Lifted) -> list[Term]:
    (layout,) = lifted.outputs
    return [build.position(layout[op.params["dimension"]], op.out_types[0].dtype)]


def _random_bits(op: Op, signature: Signature, lifted: Lifted, key: Term) -> list[Term]:
    (layout,) = lifted.outputs
    words = tuple(build.function(word, key, dtype=jnp.uint32) for word in _KEY_WORDS)
    drawn = leaves(*layout[op.in_types[0].ndim :])
    return [RandomBits(words, leaves(*layout), op.out_types[0].dtype, Ramp((drawn,)))]


def _key_word(index: int, key: Array) -> Array:
    return jax.random.key_data(key)[..., index]


_KEY_WORDS = [functools.partial(_key_word, index) for index in range(2)]


def _gather(op: Op, signature: Signature, lifted: Lifted, x: Term, index: Term) -> list[Term]:
    picked = _pick(op, signature, lifted, x, index)
    return [picked] if picked else _positional(op, signature, lifted, x, index)


def _pick(op: Op, signature: Signature, lifted: Lifted, x: Term, index: Term) -> Term | None:
    """The gather as one element of each row, such as a label's logit, if that is what it is."""
    indexed = op.params["dimension_numbers"].start_index_map
    source, axes = lifted.inputs[0], leaves(*lifted.outputs[0])
    components: Sequence[Term] = [index]
    if len(indexed) > 1:
        if index.name != "concatenate" or len(index.inputs) != len(indexed):
            return None
        components = index.inputs
    counted = dict(signature.on_pieces.counted) if isinstance(signature.on_pieces, Resized) else {}
    lookups = [
        (component, dim)
        for i, (component, dim) in enumerate(zip(components, indexed, strict=True))
        if i not in counted and (source[dim] or affine.constant(component) != 0)
    ]
    if len(lookups) != 1:
        return None
    label, dim = lookups[0]
    mixed = [d for d, each in enumerate(signature.labels(0)) if each is None and source[d]]
    if mixed != [dim] or op.params["slice_sizes"][dim] != 1:
        return None
    if not all(x.has([axis]) for axis in axes):  # It takes several elements of each row.
        return None
    if not set(leaves(label.axes)) <= set(axes):
        return None
    lookup = Lookup(op.params["mode"], op.params["fill_value"])
    return Pick((x, label), axes, x.dtype, lookup, over=source[dim])


_RULES: dict[str, _Build] = {"dot_general": _matmul, "gather": _gather, "iota": _iota}
