"""The forward analysis: which values are computed in tiles, and where the examples meet.

Examples *meet* in an operation that needs a tiled value whole, or reduces it over the examples.
What comes of a meeting is computed whole wherever that is cheap, so that the network runs as few
times as it can.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxform import Body, Op, UnsupportedError
from jaxform._analysis import primitives
from jaxform._analysis.linearity import has_linear_backward
from jaxform._analysis.matmuls import contracted_size, is_matmul

from .alignment import Alignment, Counter, align, coarser, counter_after, counter_of_constant
from .grid import Position

# After a meeting, an activation with at most this many elements for each example is kept whole.
_SMALL = 2**14
# Each meeting in a chain costs a pass over the batch.
MOST_MEETINGS = 6


class Facts(NamedTuple):
    """What the analysis knows of a value.

    Attributes:
        position: Where it has the examples, if it is known to.
        is_tiled: Whether it exists only in tiles. Any other value can be computed whole.
        is_data: Whether it comes from the examples, or is drawn for each.
        is_weight: Whether it comes from the model's arrays.
        is_trained: Whether the gradient passes through it.
        is_activation: Whether it comes from a matmul of examples and weights, and so is costly.
        meetings: The length of the longest chain of meetings that leads to it.
        meeting: The first of those in which activations met, and its line.
        counter: What it counts along, if it is an `arange`.
    """

    position: Position | None = None
    is_tiled: bool = False
    is_data: bool = False
    is_weight: bool = False
    is_trained: bool = False
    is_activation: bool = False
    meetings: int = 0
    meeting: str | None = None
    counter: Counter | None = None


class Mode(enum.Enum):
    """How an operation runs."""

    WHOLE = enum.auto()  # Unless its results are wanted only in tiles.
    TILED = enum.auto()
    REDUCED = enum.auto()  # On tiles, whose results are then combined.
    NESTED = enum.auto()  # As the plans of its bodies say.
    CUSTOM = enum.auto()  # On tiles, with its custom derivative.
    SKIPPED = enum.auto()  # It returns several operands as they are.


class OpAnalysis(NamedTuple):
    mode: Mode
    alignment: Alignment = ()
    plans: Sequence[BodyAnalysis] = ()


@dataclasses.dataclass(eq=False)
class BodyAnalysis:
    """The analysis of one body. `steps` has an entry for each operation."""

    body: Body
    facts: dict[Var, Facts]
    steps: list[OpAnalysis] = dataclasses.field(default_factory=list)
    has_meetings: bool = False

    def read(self, atoms: Sequence[Var | Literal]) -> list[Facts]:
        return [_of_constant(v.val) if type(v) is Literal else self.facts[v] for v in atoms]


_Result = tuple[OpAnalysis, list[Facts]]


class Analysis:
    """Plans a program.

    Args:
        seeds: The positions of the examples in its inputs.
        has_local_rule: Says whether a custom derivative keeps the examples apart, as its function
            does, when the operands at some indices are differentiated.

    Attributes:
        custom_vjps: The calls with a backward rule that the gradient passes through.
        tiles_after_meeting: Whether some activation stays in tiles after activations have met.
        whole_work: The elements of the activations and matmul results that are needed whole.
        coarser: Units of examples in which the first meeting of activations would not be one.
    """

    def __init__(
        self,
        seeds: Collection[Position],
        has_local_rule: Callable[[Op, Alignment, Sequence[int]], bool],
    ) -> None:
        self.custom_vjps: list[Op] = []
        self.tiles_after_meeting, self.whole_work = False, 0
        self.coarser: tuple[Position, Position] | None = None
        self._seeds = {math.prod(seed[1:]): seed for seed in seeds}
        self._has_local_rule = has_local_rule
        self._plans: dict[object, BodyAnalysis] = {}
        self._meetings = 0

    def plan(self, body: Body, inputs: Sequence[Facts]) -> BodyAnalysis:
        """Raises `UnsupportedError` if the examples meet in the middle of the network."""
        if (key := (body.jaxpr, *inputs)) in self._plans:
            return self._plans[key]
        constants = {v: _of_constant(x) for v, x in body.constants.items()}
        plan, before = (
            BodyAnalysis(body, constants | dict(zip(body.inputs, inputs, strict=True))),
            self._meetings,
        )
        for op in body.ops:
            step, results = self._operation(op, plan.read(op.inputs))
            plan.steps.append(step)
            for v, facts in zip(op.outputs, results, strict=True):
                has_gradient = (
                    facts.is_trained and _is_float(v.aval) and op.primitive.name != "stop_gradient"
                )
                plan.facts[v] = facts._replace(is_trained=has_gradient)
                self.tiles_after_meeting |= bool(facts.is_tiled and facts.meeting)
            if step.mode is Mode.WHOLE:
                self._count_whole(op, plan.read(op.inputs))
        plan.has_meetings = self._meetings > before
        if not plan.has_meetings:  # Otherwise it names the lines of one call.
            self._plans[key] = plan
        return plan

    def _count_whole(self, op: Op, operands: Sequence[Facts]) -> None:
        met = [
            (x.position, t)
            for x, t in zip(operands, op.in_types, strict=True)
            if x.is_tiled and x.is_activation
        ]
        self.whole_work += sum(t.size for _, t in met) + (
            op.out_types[0].size if is_matmul(op) else 0
        )
        position = met[0][0] if met and op.primitive.name in ("reshape", "slice", "split") else None
        if position and not self.coarser and (new := coarser(op, position)):
            self.coarser = position, new

    def _operation(self, op: Op, operands: list[Facts]) -> _Result:
        if (
            op.effects
            and not op.bodies
            and (op.outputs or not all(type(t) is ShapedArray for t in op.in_types))
        ):
            raise UnsupportedError(
                f"{_describe(op)} has a side effect, which each microbatch would repeat."
            )
        if op.kind in primitives.CUSTOM_DERIVATIVES or (
            op.kind == "other" and op.primitive.name == "call_hi_primitive"
        ):
            return self._custom(op, operands)
        if op.kind in ("branch", "call", "checkpoint") or op.primitive.name == "fused_operation":
            return self._nested(op, operands)
        if op.kind == "loop":
            return self._loop(op, operands)
        if (
            op.primitive.name in primitives.IDENTITIES
            and len(operands) > 1
            and any(x.position for x in operands)
        ):
            return OpAnalysis(Mode.SKIPPED), operands
        return self._first_order(op, operands)

    def _first_order(self, op: Op, operands: list[Facts]) -> _Result:
        if is_matmul(op):
            self._check_matmul(op, operands)
        alignment = _alignment(op, operands)
        pairs = list(zip(operands, alignment or [None] * len(operands), strict=False))
        strays = [x for x, position in pairs if x.is_tiled and x.position != position]
        if alignment is None or any(x.is_activation for x in strays):
            return self._whole(op, operands)
        merged = _merged([*operands, self._meet(op, strays)])
        is_layer = merged.is_weight and _multiplies(op)
        starts_network = is_layer and merged.is_data and not merged.meeting
        aligned = [x if x.position == position else Facts() for x, position in pairs]
        is_tiled = starts_network or _stays_tiled(op, aligned, merged)
        positions = alignment[len(operands) :]
        if is_tiled:
            merged = merged._replace(is_tiled=True, is_activation=merged.is_activation or is_layer)
        if not is_tiled or not any(positions):
            merged = self._meet(op, [merged if is_tiled else Facts(), *operands])
            merged = merged._replace(is_data=merged.is_data and any(positions))
        mode = Mode.WHOLE if not is_tiled else Mode.TILED if any(positions) else Mode.REDUCED
        counter = counter_after(op, [x.counter for x in operands])
        return OpAnalysis(mode, alignment), [
            merged._replace(position=p, counter=counter) for p in positions
        ]

    def _whole(self, op: Op, operands: list[Facts]) -> _Result:
        """An operation that mixes the examples, or may, or has nothing to do with them."""
        merged = self._meet(op, operands)
        has_examples = any(x.is_data and (x.meeting or not x.is_activation) for x in operands)
        is_head = any(x.is_tiled and x.is_activation for x in operands)
        if (
            op.bodies
            and has_examples
            and not is_head
            and any(map(_is_weight, operands))
            and _multiplies(op)
        ):
            cause = merged.meeting or _describe(op)
            raise UnsupportedError(
                f"The examples may meet in {cause}, so the matmuls in {_describe(op)} would need "
                "them all at once."
            )
        merged = merged._replace(counter=counter_after(op, [x.counter for x in operands]))
        if op.primitive.name in ("random_bits", "random_split") and not op.in_types[0].shape:
            shape = op.out_types[0].shape
            if shape and (seed := self._seeds.get(shape[0])):
                merged = merged._replace(position=seed._replace(dim=-len(shape)), is_data=True)
        return OpAnalysis(Mode.WHOLE), [merged] * len(op.outputs)

    def _meet(self, op: Op, values: Sequence[Facts]) -> Facts:
        """The facts of a whole value that is made from all the examples of these."""
        merged = _merged(values)
        if not (tiled := [x for x in values if x.is_tiled]):
            return merged
        self._meetings += 1
        meetings = max(merged.meetings, *(x.meetings + 1 for x in tiled))
        if meetings > MOST_MEETINGS:
            raise UnsupportedError(
                f"The examples meet again and again, in {_describe(op)} among others, and each "
                "time would take another pass over the batch."
            )
        is_late = not merged.meeting and any(x.is_activation for x in tiled)
        return merged._replace(
            meetings=meetings, meeting=_describe(op) if is_late else merged.meeting
        )

    def _check_matmul(self, op: Op, operands: Sequence[Facts]) -> None:
        for side in (0, 1):
            x, has_rows = operands[side], op.in_types[side].size > contracted_size(op)
            if x.meeting and x.is_data and has_rows and _is_weight(operands[1 - side]):
                raise UnsupportedError(
                    f"The examples meet in the middle of the network, in {x.meeting}: what comes "
                    f"of that goes on to {_describe(op)}."
                )

    def _custom(self, op: Op, operands: list[Facts]) -> _Result:
        (body,), merged = op.bodies, _merged(operands)
        has_backward = op.kind != "custom_jvp" and merged.is_trained
        self.custom_vjps += [op] * has_backward
        starts_network = merged.is_data and not merged.meeting and _multiplies(op)
        is_plain = not op.effects and body.operands == tuple(range(len(operands)))
        if is_plain and (starts_network or _stays_tiled(op, operands, merged)):
            inputs = [
                x._replace(is_tiled=bool(x.position), meetings=0, meeting=None) for x in operands
            ]
            plan = self.plan(body, inputs)
            results = plan.read(body.outputs)
            is_late = merged.meeting and _multiplies(op)
            is_local = all(x.is_tiled for x in results) and not plan.has_meetings and not is_late
            alignment = tuple(x.position for x in (*operands, *results))
            trained = [i for i, x in enumerate(operands) if x.is_trained]
            if is_local and (not trained or self._has_local_rule(op, alignment, trained)):
                tiled = merged._replace(is_tiled=True)
                return OpAnalysis(Mode.CUSTOM, alignment, [plan]), [
                    tiled._replace(position=x.position, is_activation=x.is_activation)
                    for x in results
                ]
        step, results = self._whole(op, operands)
        if has_backward and not any(x.meeting for x in results):
            check_linear(op)
        return step, results

    def _nested(self, op: Op, operands: list[Facts]) -> _Result:
        """A call, or the branches of a `cond`, whose first operand is wired to no body."""
        plans = [
            self.plan(body, [operands[i] for i in body.operands if i is not None])
            for body in op.bodies
        ]
        outputs = zip(*(plan.read(plan.body.outputs) for plan in plans), strict=True)
        if op.kind != "branch":
            return OpAnalysis(Mode.NESTED, plans=plans), [x for (x,) in outputs]
        return OpAnalysis(Mode.NESTED, plans=plans), [
            self._join(op, each, operands[0]) for each in outputs
        ]

    def _loop(self, op: Op, operands: list[Facts]) -> _Result:
        body, before = op.bodies[-1], self._meetings
        types = {i: v.aval for i, v in zip(body.operands, body.inputs, strict=True)}
        is_stepped = [
            x.position is not None and i in types and x.position.dim < -types[i].ndim
            for i, x in enumerate(operands)
        ]
        if any(is_stepped) and _alignment(op, operands):
            return self._first_order(op, operands)
        if any(x.is_tiled and x.is_activation for x in itertools.compress(operands, is_stepped)):
            return self._whole(op, operands)
        operands = (
            [
                self._meet(op, [x]) if stepped else x._replace(counter=None)
                for x, stepped in zip(operands, is_stepped, strict=True)
            ]
            if body.trips is not None
            else operands
        )
        inputs = [operands[i]._replace(counter=None) for i in body.operands if i is not None]
        previous, whole = None, set()
        while inputs != previous:
            previous, plan = list(inputs), self.plan(body, inputs)
            for output, carry in zip(plan.read(body.outputs), body.carries, strict=True):
                if carry is not None:
                    pair = inputs[carry], output
                    inputs[carry] = self._meet(op, pair) if carry in whole else self._join(op, pair)
                    if not inputs[carry].is_tiled and any(x.is_tiled for x in pair):
                        whole.add(carry)
        pairs = zip(plan.read(body.outputs), body.carries, strict=True)
        results = [
            x._replace(counter=None) if carry is None else inputs[carry] for x, carry in pairs
        ]
        if body.trips is not None:
            return OpAnalysis(Mode.NESTED, plans=[plan]), results
        # The number of steps is not known, so there is no place to keep a sum for each.
        test, settled = (
            op.bodies[0],
            dict(enumerate(operands)) | dict(zip(body.operands, inputs, strict=True)),
        )
        of_test = self.plan(test, [settled[i] for i in test.operands])
        if self._meetings > before or test.outputs[0].aval.shape or op.effects:
            return self._whole(op, operands)
        (going,) = of_test.read(test.outputs)
        return OpAnalysis(Mode.NESTED, plans=[of_test, plan]), [
            self._join(op, [x], going) for x in results
        ]

    def _join(self, op: Op, paths: Sequence[Facts], choice: Facts | None = None) -> Facts:
        """The facts of a value that `choice` takes from one of several paths."""
        values = [*paths, choice or Facts()]
        positions = {x.position for x in paths if x.is_tiled}
        is_costly = any(x.is_tiled and x.is_activation for x in paths)
        has_met = any(x.meeting if is_costly else x.meetings for x in paths if not x.is_tiled)
        if len(positions) > 1 or has_met:
            return self._meet(op, values)
        position = next(iter(positions), next((x.position for x in paths if x.position), None))
        return _merged(values)._replace(position=position, is_tiled=bool(positions))


def check_linear(op: Op) -> None:
    """Refuse a `custom_vjp` that cannot be given its cotangent in several parts."""
    if not has_linear_backward(op):
        raise UnsupportedError(
            f"The backward rule of {_describe(op)} is not linear, so it needs the whole batch's "
            "gradient at once."
        )


def _describe(op: Op) -> str:
    return f"{op.name or op.primitive.name} at {op.source}"


def _is_float(type_: ShapedArray) -> bool:
    return type(type_) is ShapedArray and jnp.issubdtype(type_.dtype, jnp.inexact)


def _is_weight(x: Facts) -> bool:
    return x.is_weight and not x.is_data and not x.meeting


def _of_constant(x: ArrayLike) -> Facts:
    """A matrix that the function closes over may be a teacher's weight."""
    return Facts(is_weight=jnp.ndim(x) > 1, counter=counter_of_constant(x))


def _merged(values: Sequence[Facts]) -> Facts:
    return Facts(
        is_data=any(x.is_data for x in values),
        is_weight=any(x.is_weight for x in values),
        is_trained=any(x.is_trained for x in values),
        is_activation=any(x.is_activation for x in values),
        meetings=max((x.meetings for x in values), default=0),
        meeting=next((x.meeting for x in values if x.meeting), None),
    )


def _multiplies(op: Op) -> bool:
    return is_matmul(op) or any(_multiplies(inner) for body in op.bodies for inner in body.ops)


def _stays_tiled(op: Op, operands: Sequence[Facts], merged: Facts) -> bool:
    """After a meeting, only activations do, and only large ones if activations have met."""
    return any(
        not merged.meetings
        or (x.is_activation and (not merged.meeting or t.size > _SMALL * x.position.length))
        for x, t in zip(operands, op.in_types, strict=True)
        if x.is_tiled and x.position
    )


def _alignment(op: Op, operands: Sequence[Facts]) -> Alignment | None:
    """Follow the operand that would cost the most to have whole."""
    counters = [x.counter for x in operands]
    positions = {i: x.position for i, x in enumerate(operands) if x.position}
    cost = lambda i: (operands[i].is_tiled, operands[i].is_activation, op.in_types[i].size)
    options = (
        align(op, i, positions[i], counters) for i in sorted(positions, key=cost, reverse=True)
    )
    best = next(filter(None, options), None)
    if (best and best[-1]) or not is_matmul(op):
        return best
    # The batch was rearranged before its first matmul. Any free dimension gives exact tiles.
    for i, shape in enumerate(t.shape for t in op.in_types[:2]):
        if operands[i].is_data and not operands[i].is_activation and _is_weight(operands[1 - i]):
            guesses = (align(op, i, Position.along(shape, d)) for d, n in enumerate(shape) if n > 1)
            return next((guess for guess in guesses if guess and guess[-1]), best)
    return best
