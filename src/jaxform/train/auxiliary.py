"""Finding the dimension of each auxiliary output along which the shares' examples lie.

The examples are followed through the program of one share, which settles most outputs:

    logits.T                 has them along dimension 1
    logits.mean(0)           has lost them, even if there are as many classes as examples
    jnp.arange(len(x))       never had them

The last has a row for each example all the same. In one program, it cannot be told from a range
whose length is the share's by chance. So if an array is left unsettled, the loss is traced on a
larger share, to see whether the array grows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxform import Body, Op
from jaxform.axes import Location
from jaxform.axes.following import Digit, Facts, Following, Whereabouts

Shape = tuple[int, ...]


def example_dims(program: Body, aux_of: Callable[..., list[Array]]) -> list[int | None]:
    """For each auxiliary output, the dimension that holds the examples, or None.

    Args:
        program: From a share's arrays to its loss, and then its auxiliary outputs.
        aux_of: The function from a share's arrays to those outputs.
    """
    shapes = [v.aval.shape for v in program.outputs[1:]]
    if not any(shapes):
        return [None] * len(shapes)
    size = program.inputs[0].aval.shape[0]
    dims: list[int | None] = [None] * len(shapes)
    if size > 1:  # A single example has no axis to follow.
        facts = _follow(_Unmixed(), program)
        dims = [_only_dim(fact, shape, size) for fact, shape in zip(facts, shapes, strict=True)]
    if all(dim is not None or not shape for dim, shape in zip(dims, shapes, strict=True)):
        return dims
    grown = _shapes_for_twice_as_many(program, aux_of)
    if grown is not None:
        return [*map(_first_difference, shapes, grown)]
    if size == 1:
        return [shape.index(1) if 1 in shape else None for shape in shapes]
    return [*map(_slowest_dim, _follow(_WithDraws(size), program), shapes)]


class _Unmixed(Following):
    """It loses the examples wherever they are mixed. A histogram's bins may be as many."""

    def transfer(self, op: Op, operands: Facts) -> Sequence[Whereabouts]:
        if self.mixes(op, operands):
            return [Whereabouts()] * len(op.outputs)
        return super().transfer(op, operands)


class _WithDraws(Following):
    """It takes a draw or a range that is as long as the share to have a row for each example."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def transfer(self, op: Op, operands: Facts) -> Sequence[Whereabouts]:
        results = super().transfer(op, operands)
        if op.primitive.name not in ("iota", "random_bits", "random_split"):
            return results
        (fact,), shape = results, op.out_types[0].shape
        if fact.digits or self._size not in shape:
            return results
        return [fact._replace(digits=_along(shape, shape.index(self._size)))]


def _along(shape: Shape, dim: int) -> frozenset[Digit]:
    location = Location.along(shape, dim)
    return frozenset([Digit(location.dim, location.run)])


def _follow(analysis: Following, program: Body) -> Facts:
    """Where each auxiliary output has the examples."""
    inputs = [Whereabouts(_along(v.aval.shape, 0)) for v in program.inputs]
    return analysis.outputs(program, inputs)[1:]


def _only_dim(fact: Whereabouts, shape: Shape, size: int) -> int | None:
    """The dimension that holds all the examples, if no other holds any."""
    if len(fact.digits) != 1:
        return None
    (digit,) = fact.digits
    return _slowest_dim(fact, shape) if digit.run.length == size else None


def _slowest_dim(fact: Whereabouts, shape: Shape) -> int | None:
    """The first dimension with the leading digit of an example's index. Shares join along it."""
    places = [(-digit.step, digit.dim) for digit in fact.digits if digit.dim is not None]
    if not places:
        return None
    _, dim = min(places)
    return len(shape) + dim


def _shapes_for_twice_as_many(
    program: Body, aux_of: Callable[..., list[Array]]
) -> list[Shape] | None:
    """None if the loss is written for one size of share."""
    types = [v.aval for v in program.inputs]
    larger = [jax.ShapeDtypeStruct((2 * t.shape[0], *t.shape[1:]), t.dtype) for t in types]
    try:
        return [x.shape for x in jax.eval_shape(aux_of, *larger)]
    except Exception:  # It has been traced at its real size, so this is not a bug to report.
        return None


def _first_difference(shape: Shape, grown: Shape) -> int | None:
    """A rank may differ too, if `squeeze` drops the axis of a single example."""
    pairs = enumerate(zip(shape, grown, strict=False))
    return next((dim for dim, (before, after) in pairs if before != after), None)
