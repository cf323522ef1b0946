"""The forward analysis for running on a selection: which values exist only as pieces.

An operation whose signature keeps the axis apart runs on pieces. One that reduces the axis runs on
pieces too, and its results are then combined. Any other needs its selected operands *gathered*
into whole arrays. With the rows of x selected:

    h = x @ w           SELECTED    h is a piece
    total = h.sum(0)    REDUCED     total is whole, once the pieces' sums have been added
    y = h / total       SELECTED
    z = cumsum(y, 0)    WHOLE       y is gathered

Nothing is refused here. Whoever runs the plan says how sums are added and arrays are gathered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple

from jax.typing import ArrayLike

from jaxform import Body, Op
from jaxform._analysis import dataflow, primitives
from jaxform._common.trees import has_inexact_dtype

from . import counters, table
from .locations import Alignment, Location
from .policies import Fact, Mode, Notes, Policy, Step
from .signatures import Signature

# How a call with a custom derivative runs on pieces, if both its function and its rule can. It is
# given the locations in the operands, and the indices of those that are differentiated.
AlignCall = Callable[[Op, Alignment, Sequence[int]], Alignment | None]


class OpDecision(NamedTuple, Generic[Notes]):
    op: Op
    operands: tuple[Fact[Notes], ...]
    step: Step


class Planner(dataflow.Forward[Fact[Notes]], Generic[Notes]):
    def __init__(self, policy: Policy[Notes], align_call: AlignCall) -> None:
        super().__init__()
        self.policy, self._align_call = policy, align_call
        self._decided: dict[Hashable, OpDecision[Notes]] = {}

    @property
    def decided(self) -> list[OpDecision[Notes]]:
        """Each step that has been decided so far, in order."""
        return list(self._decided.values())

    def step(self, op: Op, operands: tuple[Fact[Notes], ...]) -> Step:
        """How an operation runs."""
        if not op.outputs:
            return self._decide(op, operands)
        key = op.outputs[0], operands
        if key not in self._decided:
            self._decided[key] = OpDecision(op, operands, self._decide(op, operands))
        return self._decided[key].step

    def _decide(self, op: Op, operands: tuple[Fact[Notes], ...]) -> Step:
        name = op.primitive.name
        if not op.effects and all(getattr(t, "size", None) == 0 for t in op.out_types):
            return Step(Mode.EMPTY)
        if op.kind in primitives.CUSTOM_DERIVATIVES or name == "call_hi_primitive":
            return self._of_custom(op, operands)
        if op.kind in primitives.CALLS | {"branch"} or name == "fused_operation":
            return Step(Mode.NESTED)
        if op.kind == "loop" and op.bodies[-1].trips is None:
            return self._of_while(op, operands)
        if op.kind == "loop":
            return self._of_scan(op, operands)
        has_axis = any(fact.location for fact in operands)
        if name in primitives.IDENTITIES and len(operands) > 1 and has_axis:
            return Step(Mode.PASSED)
        return self._of_first_order(op, operands)

    def _of_first_order(self, op: Op, operands: Sequence[Fact[Notes]]) -> Step:
        signature = functools.cache(lambda: signature_of(op, operands))

        def align(array: int, location: Location) -> Alignment | None:
            known = signature()
            return known.align(array, location) if known else None

        alignment = self.policy.choose(op, operands, align)
        if alignment is None:
            return Step(Mode.WHOLE)
        strays = _strays(operands, alignment)
        if any(map(self.policy.is_costly, strays)):
            return Step(Mode.WHOLE)
        pairs = zip(operands, alignment, strict=False)
        aligned = [fact if fact.location == location else None for fact, location in pairs]
        if not self.policy.selects(op, aligned, self.policy.merge(op, operands, strays)):
            return Step(Mode.WHOLE, alignment)
        mode = Mode.SELECTED if any(alignment[len(operands) :]) else Mode.REDUCED
        return Step(mode, alignment, signature())

    def _of_custom(self, op: Op, operands: Sequence[Fact[Notes]]) -> Step:
        locations = tuple(fact.location for fact in operands)
        is_plain = not op.effects and op.bodies[0].operands == tuple(range(len(operands)))
        if not (is_plain and any(locations)):
            return Step(Mode.WHOLE)
        if not self.policy.selects(op, operands, self.policy.merge(op, operands, ())):
            return Step(Mode.WHOLE)
        varied = [i for i, fact in enumerate(operands) if fact.is_differentiated]
        alignment = self._align_call(op, locations, varied)
        return Step(Mode.CUSTOM, alignment) if alignment else Step(Mode.WHOLE)

    def _of_scan(self, op: Op, operands: Sequence[Fact[Notes]]) -> Step:
        (body,) = op.bodies
        stepped = [operands[i] for i in _stepped(body, operands)]
        as_map = self._of_first_order(op, operands) if stepped else Step(Mode.WHOLE)
        if as_map.alignment:  # It has no carry, so it can take fewer steps.
            return as_map
        is_costly = any(fact.is_selected and self.policy.is_costly(fact) for fact in stepped)
        return Step(Mode.WHOLE if is_costly else Mode.NESTED)

    def _of_while(self, op: Op, operands: Sequence[Fact[Notes]]) -> Step:
        """The number of steps is not known, so nothing inside may be gathered or combined."""
        (test, _), unmixed = op.bodies, tuple(fact._replace(is_mixed=False) for fact in operands)
        if op.effects or test.outputs[0].aval.shape:
            return Step(Mode.WHOLE)
        results = self.through(op, op.bodies, unmixed)
        return Step(Mode.WHOLE if any(fact.is_mixed for fact in results) else Mode.NESTED)

    # The rest tells the solver what those steps mean for the facts.

    def of_constant(self, value: ArrayLike) -> Fact[Notes]:
        return Fact(self.policy.of_constant(value), counter=counters.of_constant(value))

    def bodies(self, op: Op, operands: tuple[Fact[Notes], ...]) -> Sequence[Body]:
        return op.bodies if op.kind and self.step(op, operands).mode is Mode.NESTED else ()

    def transfer(self, op: Op, operands: tuple[Fact[Notes], ...]) -> Sequence[Fact[Notes]]:
        step = self.step(op, operands)
        if step.mode is Mode.PASSED:
            return operands
        if step.mode is Mode.EMPTY:
            return [self._merged(op, (), ())] * len(op.outputs)
        if step.mode is Mode.WHOLE:
            gathered = [fact for fact in operands if fact.is_selected]
        else:
            gathered = _strays(operands, step.alignment)
        merged = self._merged(op, operands, gathered)._replace(
            is_selected=step.mode in (Mode.SELECTED, Mode.CUSTOM),
            counter=counters.of_result(op, [fact.counter for fact in operands]),
        )
        if step.mode is Mode.REDUCED:
            merged = merged._replace(is_mixed=True)
        may_differentiate = merged.is_differentiated and op.primitive.name != "stop_gradient"
        locations = step.alignment[len(operands) :] or [None] * len(op.outputs)
        results = [
            merged._replace(
                location=at, is_differentiated=may_differentiate and has_inexact_dtype(t)
            )
            for at, t in zip(locations, op.out_types, strict=True)
        ]
        return self.policy.annotate(op, step, operands, results)

    def join(self, op: Op, first: Fact[Notes], second: Fact[Notes]) -> Fact[Notes]:
        paths = first, second
        selected = [fact for fact in paths if fact.is_selected]
        was_gathered = first.is_gathered or second.is_gathered
        disagree = len({fact.location for fact in selected}) > 1
        if was_gathered or disagree or not self.policy.may_select_join(paths):
            # It then stays whole, or a loop's facts might swing to and fro for ever.
            is_gathered = was_gathered or bool(selected)
            return self._merged(op, paths, selected)._replace(is_gathered=is_gathered)
        location = next(filter(None, (fact.location for fact in (*selected, *paths))), None)
        return self._merged(op, paths, ())._replace(location=location, is_selected=bool(selected))

    def decided_by(self, op: Op, result: Fact[Notes], choice: Fact[Notes]) -> Fact[Notes]:
        merged = self._merged(op, (result, choice), ())
        return result._replace(notes=merged.notes, is_mixed=merged.is_mixed, counter=None)

    def enter(self, op: Op, body: Body, operands: tuple[Fact[Notes], ...]) -> Sequence[Fact[Notes]]:
        if op.kind != "loop":
            return super().enter(op, body, operands)
        # A counter is no longer one once it has been sliced, or stacked.
        inputs = [fact._replace(counter=None) for fact in operands]
        for i in _stepped(body, operands):
            gathered = [operands[i]] if operands[i].is_selected else []
            inputs[i] = self._merged(op, [operands[i]], gathered)
        return super().enter(op, body, tuple(inputs))

    def leave(self, op: Op, body: Body, outputs: tuple[Fact[Notes], ...]) -> Sequence[Fact[Notes]]:
        return [fact._replace(counter=None) for fact in outputs] if op.kind == "loop" else outputs

    def _merged(
        self, op: Op, values: Sequence[Fact[Notes]], gathered: Sequence[Fact[Notes]]
    ) -> Fact[Notes]:
        """The fact of a whole value that is made from these."""
        return Fact(
            self.policy.merge(op, values, gathered),
            is_differentiated=any(fact.is_differentiated for fact in values),
            is_mixed=bool(gathered) or any(fact.is_mixed for fact in values),
        )


def signature_of(op: Op, operands: Sequence[Fact[Notes]]) -> Signature | None:
    """None also for an operation with an effect, which must not happen once for each piece."""
    if op.effects:
        return None
    return table.of_primitive(op, counters.of_indices(op, [fact.counter for fact in operands]))


def _strays(operands: Sequence[Fact[Notes]], alignment: Alignment) -> list[Fact[Notes]]:
    """The selected operands whose pieces are not the ones that an operation needs."""
    pairs = zip(operands, alignment, strict=False)
    return [fact for fact, location in pairs if fact.is_selected and fact.location != location]


def _stepped(body: Body, operands: Sequence[Fact[Notes]]) -> list[int]:
    """The operands of a loop that have the axis in the dimension which the loop steps along."""
    return [
        i
        for i, var in zip(body.operands, body.inputs, strict=True)
        if i is not None and (location := operands[i].location) and location.dim < -var.aval.ndim
    ]
