"""The dataflow analysis behind `follow`: everywhere that an axis goes, and what mixes it.

A reshape may split the axis, so it is followed as the *digits* of its index. With 12 examples:

    x.reshape(3, 4, d)      index // 4 lies along dimension 0, and index % 4 along dimension 1
    .reshape(12, d)         they are neighbours again, and are joined into one digit
    x @ x.T                 the whole index lies along dimension 0, and again along dimension 1
    .sum(1)                 the second of those is reduced, so this mixes the examples

Inside a `scan` over the axis, or a `shard_map` that splits it, a digit lies along no dimension. It
is then *hidden*, until the construct's results give it a dimension again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._analysis import dataflow, primitives

from . import counters, table
from .locations import Location, Run
from .signatures import Signature


class Digit(NamedTuple):
    """A part of the index along the axis, and where that part lies in an array.

    Attributes:
        dim: The dimension, counted from the end. None if the digit is hidden.
        run: Which part of that dimension's index it is.
        step: Which part of the axis's index it is: `index // step % run.length`.
        owner: For a hidden digit, what it counts: the body of a scan, or a tuple of mesh axes.
    """

    dim: int | None
    run: Run
    step: int = 1
    owner: Hashable = None

    def part(self, run: Run) -> Digit | None:
        """As much of it as lies within another run of the same dimension."""
        shared = self.run.overlap(run) if self.run != run else run
        if shared is None:
            return None
        return self._replace(run=shared, step=self.step * (shared.stride // self.run.stride))


class Whereabouts(NamedTuple):
    """Where a value has the axis, and what it counts along if it is an `arange`."""

    digits: frozenset[Digit] = frozenset()
    counter: counters.Counter | None = None

    @property
    def is_scrambled(self) -> bool:
        """Whether it has the axis twice, or has its positions in another order."""
        for low, high in itertools.combinations(sorted(self.digits, key=lambda x: x.step), 2):
            first, second = Run(low.step, low.run.length), Run(high.step, high.run.length)
            is_twice = first == second or first.overlap(second) is not None
            is_swapped = low.dim is not None and low.dim == high.dim and low.run > high.run
            if is_twice or is_swapped:
                return True
        return False


Facts = tuple[Whereabouts, ...]


class Following(dataflow.Forward[Whereabouts]):
    def of_constant(self, value: ArrayLike) -> Whereabouts:
        return Whereabouts(counter=counters.of_constant(value))

    def bodies(self, op: Op, operands: Facts) -> Sequence[Body]:
        if op.kind in primitives.OPEN | primitives.CUSTOM_DERIVATIVES or _is_plain_call(op):
            return op.bodies
        return ()

    def transfer(self, op: Op, operands: Facts) -> Sequence[Whereabouts]:
        results, _ = _step(op, operands)
        return results

    def join(self, op: Op, first: Whereabouts, second: Whereabouts) -> Whereabouts:
        counter = first.counter if first.counter == second.counter else None
        return Whereabouts(first.digits | second.digits, counter)

    def decided_by(self, op: Op, result: Whereabouts, choice: Whereabouts) -> Whereabouts:
        hidden = {digit for digit in choice.digits if digit.dim is None}
        return result._replace(digits=result.digits | hidden)

    def enter(self, op: Op, body: Body, operands: Facts) -> Sequence[Whereabouts]:
        return [_entered(op, body, i, operands)[0] for i in range(len(body.inputs))]

    def leave(self, op: Op, body: Body, outputs: Facts) -> Sequence[Whereabouts]:
        return [_left(op, body, i, fact)[0] for i, fact in enumerate(outputs)]

    def mixes(self, op: Op, operands: Facts) -> bool:
        """Whether an operation itself, apart from those inside it, combines different positions."""
        bodies = self.bodies(op, operands)
        if not bodies:
            return _step(op, operands)[1]
        settled = self.settled(op, bodies, operands)
        for body in bodies:
            if any(_entered(op, body, i, settled)[1] for i in range(len(body.inputs))):
                return True
            # A hidden digit gets no dimension back in a carry, which takes what one step has seen
            # on to the next, or in a result that is split over other mesh axes than it came from.
            outputs = self.outputs(body, self.enter(op, body, settled))
            if any(_left(op, body, i, fact)[1] for i, fact in enumerate(outputs)):
                return True
        return False


def _is_plain_call(op: Op) -> bool:
    """Whether an operation is defined by a body that takes and gives its arrays as they are."""
    if op.kind != "other" or len(op.bodies) != 1 or op.bodies[0].role == "combiner":
        return False
    (body,) = op.bodies
    wiring = tuple(range(len(op.inputs))), tuple(range(len(op.outputs)))
    inner = [getattr(v.aval, "shape", None) for v in (*body.inputs, *body.outputs)]
    outer = [getattr(type_, "shape", None) for type_ in (*op.in_types, *op.out_types)]
    return (body.operands, body.results) == wiring and inner == outer


def _step(op: Op, operands: Facts) -> tuple[list[Whereabouts], bool]:
    """The facts of a first-order operation's results, and whether it mixes the axis."""
    counts = [fact.counter for fact in operands]
    counter = counters.of_result(op, counts)
    results: list[set[Digit]] = [set() for _ in op.outputs]
    has_axis = any(fact.digits for fact in operands)
    # What goes into a Ref or a callback may come out at any position. A print gives nothing back.
    has_ref = any(isinstance(type_, jax.ref.AbstractRef) for type_ in op.in_types)
    is_mixed = has_axis and (has_ref or (op.has_side_effects and bool(op.outputs)))
    # An empty array depends on nothing.
    has_results = any(getattr(type_, "size", 0) != 0 for type_ in op.out_types)
    if has_axis and has_results:
        signature = table.of_primitive(op, counters.of_indices(op, counts))
        for array, fact in enumerate(operands):
            for digit in fact.digits:
                moved = _moved(op, signature, array, digit)
                is_mixed |= moved is None
                for i, new in _in_place(op, array, digit) if moved is None else moved:
                    results[i].add(new)
    return [Whereabouts(_joined(digits), counter) for digits in results], is_mixed


def _moved(
    op: Op, signature: Signature | None, array: int, digit: Digit
) -> list[tuple[int, Digit]] | None:
    """Where a digit of an operand goes in each result, or None if it is mixed or reduced."""
    if digit.dim is None:
        return None if _crosses_devices(op, digit) else [(i, digit) for i in range(len(op.outputs))]
    if signature is None:
        return None
    parts = [*filter(None, (digit.part(f.run) for f in signature.factors(array, digit.dim)))]
    if math.prod(part.run.length for part in parts) != digit.run.length:
        return None
    moved = []
    for part in parts:
        location = Location.within(signature.shapes[array], digit.dim, part.run)
        results = (signature.align(array, location) or ())[signature.operand_count :]
        if not any(results):
            return None
        moved += [(i, Digit(new.dim, new.run, part.step)) for i, new in enumerate(results) if new]
    return moved


def _crosses_devices(op: Op, hidden: Digit) -> bool:
    """Whether it is a collective along a mesh axis that the digit counts."""
    if not isinstance(hidden.owner, tuple) or op.primitive.name in ("axis_index", "pvary"):
        return False
    named = op.params.get("axis_name", op.params.get("axes", ()))
    return any(name in hidden.owner for name in (named if isinstance(named, tuple) else [named]))


def _in_place(op: Op, array: int, digit: Digit) -> list[tuple[int, Digit]]:
    """A running sum or a sort mixes an axis, but its result still lies along that axis."""
    if digit.dim is None:
        return [(0, digit)] if op.primitive.name == "ppermute" else []
    old = op.in_types[array].shape
    shapes = [getattr(type_, "shape", ()) for type_ in op.out_types]
    is_same = lambda new: len(new) == len(old) and new[digit.dim] == old[digit.dim]
    is_reduced = op.primitive.name in ("dot_general", "reshape")
    return [(i, digit) for i, shape in enumerate(shapes) if is_same(shape) and not is_reduced]


def _joined(digits: Iterable[Digit]) -> frozenset[Digit]:
    """With each pair of digits that are neighbours in both the axis and the array made one."""
    digits = set(digits)
    for low, high in itertools.permutations(digits, 2):
        is_same_dimension = (low.dim, low.owner) == (high.dim, high.owner)
        follows = high.run.stride == low.run.stop and high.step == low.step * low.run.length
        if is_same_dimension and follows:
            both = low._replace(run=Run(low.run.stride, low.run.length * high.run.length))
            return _joined(digits - {low, high} | {both})
    return frozenset(digits)


def _entered(op: Op, body: Body, index: int, operands: Facts) -> tuple[Whereabouts, bool]:
    """The fact of one input of a body, and whether the construct cuts across a digit of it."""
    operand = body.operands[index]
    if operand is None:
        return Whereabouts(), False
    outer, inner = (
        getattr(t, "shape", ()) for t in (op.in_types[operand], body.inputs[index].aval)
    )
    if outer == inner:
        return operands[operand], False
    spec = op.params["in_specs"][operand] if op.kind == "shard" else None
    digits, is_mixed = set(), False
    for digit in operands[operand].digits:
        if digit.dim is None or (-digit.dim <= len(inner) and inner[digit.dim] == outer[digit.dim]):
            digits.add(digit)
            continue
        # The body sees the fast part of the dimension, which a scan's step has none of.
        seen = inner[digit.dim] if -digit.dim <= len(inner) else 1
        visible = digit.part(Run(1, seen))
        hidden = digit.part(Run(seen, outer[digit.dim] // seen))
        parts = [*filter(None, [visible, hidden])]
        is_mixed |= math.prod(part.run.length for part in parts) != digit.run.length
        if visible:
            digits.add(visible)
        if hidden:
            owner = id(body.jaxpr) if spec is None else _mesh_axes(spec, len(outer) + digit.dim)
            run = Run(hidden.run.stride // seen, hidden.run.length)
            digits.add(Digit(None, run, hidden.step, owner))
    return Whereabouts(frozenset(digits)), is_mixed


def _left(op: Op, body: Body, index: int, fact: Whereabouts) -> tuple[Whereabouts, bool]:
    """The fact of an output with its hidden digits put back, and whether one has no place."""
    result = body.results[index]
    if op.kind not in ("loop", "shard") or result is None:
        return fact, False
    outer, inner = op.out_types[result].shape, body.outputs[index].aval.shape
    # For each owner that this output has a dimension for: that, and the stride of its index there.
    places: dict[Hashable, tuple[int, int]] = {}
    if op.kind == "shard":
        spec = op.params["out_specs"][result]
        places = {_mesh_axes(spec, dim): (dim - len(outer), n) for dim, n in enumerate(inner)}
    elif len(outer) > len(inner):
        places = {id(body.jaxpr): (-len(outer), 1)}
    digits, is_lost = set(), False
    for digit in fact.digits:
        if digit.dim is None and digit.owner in places:
            dim, stride = places[digit.owner]
            digits.add(Digit(dim, Run(digit.run.stride * stride, digit.run.length), digit.step))
        elif digit.dim is None and _hides(op, body, digit):
            is_lost = True
        else:
            digits.add(digit)
    return Whereabouts(_joined(digits)), is_lost


def _hides(op: Op, body: Body, hidden: Digit) -> bool:
    """Whether it was this construct that hid a digit, and not one around it."""
    if op.kind == "loop":
        return hidden.owner == id(body.jaxpr)
    return isinstance(hidden.owner, tuple) and {*hidden.owner} <= op.params["newly_manual_axes"]


def _mesh_axes(spec: PartitionSpec, dim: int) -> tuple[Hashable, ...]:
    entry = spec[dim] if dim < len(spec) else None
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
