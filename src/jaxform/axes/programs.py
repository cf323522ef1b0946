"""A whole program on a selection: planned, scheduled and ready to run.

A call with a custom derivative runs on pieces if its function and its rule both can. Each of those
is a program too, so it is treated in the same way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Generic

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Body, Op, Transform, UnsupportedError, stage
from jaxform._analysis.linearity import Degree, degrees
from jaxform._common.functions import is_jaxs
from jaxform._common.trees import structs

from . import derivatives
from .locations import Alignment
from .pieces import OnMixing
from .planning import Planner
from .policies import Fact, Notes, Policy
from .running import OnSelection, Operand, Pieces
from .scheduling import Exchange, Scheduler
from .selections import Selection


def planner(policy: Policy[Notes], selection: Selection) -> Planner[Notes]:
    """For selections of the same size as this one."""

    def align_call(op: Op, operands: Alignment, varied: Sequence[int]) -> Alignment | None:
        return _aligned_call(op, operands, varied, selection)

    return Planner(policy, align_call)


class Restricted(Generic[Notes]):
    """A body, scheduled to run on any selection of the same size as `selection`.

    Args:
        body: The program on the whole axis.
        inputs: The facts of its inputs.
        outputs: The location of each output that is wanted as a piece, and None for the others.
        selection: An example.
        plan: It comes from `planner`.
        has_whole_inputs: Whether the selected inputs will also be given whole.

    Attributes:
        exchanges: Each place where it needs more of the axis than the selection.
        schedules: Those of all its bodies. The last is its own.
    """

    def __init__(
        self,
        body: Body,
        inputs: Sequence[Fact[Notes]],
        outputs: Alignment,
        selection: Selection,
        plan: Planner[Notes],
        *,
        has_whole_inputs: bool = False,
    ) -> None:
        self.body, self._inputs, self._outputs = body, inputs, outputs
        scheduler, forms = Scheduler(plan, selection), [frozenset([at]) for at in outputs]
        self.schedule = scheduler.schedule(body, inputs, forms, has_whole_inputs=has_whole_inputs)
        self.exchanges, self.schedules = scheduler.exchanges, scheduler.schedules

    def __call__(
        self, selection: Selection, args: Sequence[Array], on_mixing: OnMixing
    ) -> list[Array]:
        """From the pieces of the selected inputs, and the other inputs, to the outputs."""
        transform = _Calling((self.schedule,), selection, run_call, on_mixing)
        pairs = zip(args, self._inputs, strict=True)
        boxed = [Pieces({f.location: x}) if f.is_selected and f.location else x for x, f in pairs]
        return self.unboxed(self.body.using(transform)(*boxed))

    def unboxed(self, results: Sequence[Operand]) -> list[Array]:
        pairs = zip(results, self._outputs, strict=True)
        return [x.at[at] if isinstance(x, Pieces) and at else x for x, at in pairs]  # type: ignore[misc]


class _Calling(OnSelection):
    on_mixing: OnMixing

    def total(self, body: Body, exchange: Exchange, part: Array) -> Array:
        return self.on_mixing(exchange, part)


def run_call(
    op: Op, alignment: Alignment, selection: Selection, args: Sequence[Array]
) -> list[Array]:
    """A call with a custom derivative, on the pieces of its operands."""
    if _is_relu(op):
        return [jax.nn.relu(*args)]
    call = _SelectedCall(op.using(Transform()), alignment)
    return derivatives.with_custom_derivative(call.op, call.run)(selection, *args)


def _is_relu(op: Op) -> bool:
    """Autocast knows a ReLU by its name and its one operand, so it is called as it is."""
    return op.name == "relu" and is_jaxs(op)


def _aligned_call(
    op: Op, operands: Alignment, varied: Sequence[int], selection: Selection
) -> Alignment | None:
    """Where the axis is in all the arrays of a call, if it can run on pieces."""
    if _is_relu(op):
        return operands * 2
    (body,), plan = op.bodies, planner(Policy(None), selection)
    inputs = _selected(operands)
    outputs = plan.outputs(body, inputs)
    if not all(fact.is_selected for fact in outputs):
        return None
    results = tuple(fact.location for fact in outputs)
    function = Restricted(body, inputs, results, selection, plan)
    if function.exchanges:
        return None
    # An operand of which the function reads only a piece is given as that piece.
    forms = [function.schedule.source(v) for v in body.inputs]
    only_forms = (next(iter(each)) if len(each) == 1 else None for each in forms)
    alignment = *(at or form for at, form in zip(operands, only_forms, strict=True)), *results
    try:
        rule = derivatives.rule_of(op, varied) if varied else None
    except Exception:  # The user's rule may raise. It does so again if a gradient needs it.
        return alignment
    return (
        alignment
        if rule is None or _SelectedCall(op, alignment).restricted(rule, selection)
        else None
    )


def _selected(locations: Alignment) -> list[Fact[None]]:
    # None counts as differentiated. Most rules call their own function, so checking the rules
    # inside a rule would never end. Those are checked if a higher derivative asks for them.
    return [Fact(None, at, is_selected=bool(at)) for at in locations]


@dataclasses.dataclass(frozen=True)
class _SelectedCall:
    """A call with a custom derivative, all of whose results are selected."""

    op: Op
    alignment: Alignment

    def run(
        self, varied: tuple[int, ...] | None, selection: Selection, pieces: Sequence[Array], /
    ) -> list[Array]:
        op = self.op
        program = derivatives.function_of(op) if varied is None else derivatives.rule_of(op, varied)
        restricted = self.restricted(program, selection)
        if restricted is None:
            raise UnsupportedError(
                f"The derivative rule of {op.name} at {op.source} mixes the axis."
            )
        # A weight's gradient is this selection's share, which JAX adds to the others'.
        outputs = restricted(selection, pieces, _own_share)
        if not program.is_backward:
            return outputs
        # A rule that is not linear may give a gradient for the zero cotangent of a repeated row.
        pairs = zip(outputs, program.outputs, strict=True)
        return [selection.masked(x, self.alignment[array], 0) for x, array in pairs]

    def restricted(
        self, program: derivatives.RuleProgram, selection: Selection
    ) -> Restricted[None] | None:
        """The function or its rule on a selection, or None if that needs the rest of the axis."""
        inputs = tuple(self.alignment[array] for array in program.inputs)
        outputs = tuple(self.alignment[array] for array in program.outputs)
        plan = planner(Policy(None), selection)
        restricted = Restricted(program.body, _selected(inputs), outputs, selection, plan)
        if not restricted.exchanges and all(outputs):
            return restricted
        adds_up = program.is_backward and _adds_up(restricted, inputs, outputs, selection)
        return restricted if adds_up else None


def _own_share(exchange: Exchange, part: Array) -> Array:
    return part


def _adds_up(
    program: Restricted[None], inputs: Alignment, outputs: Alignment, selection: Selection
) -> bool:
    """Whether the whole outputs are linear in sums over the axis, which nothing else reads.

    Each sum is multiplied by a marker. A whole output must then be linear in that marker, and a
    piece must not depend on it.
    """
    if any(exchange.kind != "sum" for exchange in program.exchanges):
        return False

    def marked(marker: Array, selection: Selection, args: Sequence[Array]) -> list[Array]:
        return program(selection, args, jax.tree_util.Partial(_times, marker))

    types = zip(structs(v.aval for v in program.body.inputs), inputs, strict=True)
    args = [type_.update(shape=selection.shape(type_.shape, at)) for type_, at in types]
    body = stage(marked, jax.ShapeDtypeStruct((), jnp.float32), selection, args)
    results = degrees(body, [Degree.LINEAR] + [Degree.CONSTANT] * (len(body.inputs) - 1))
    pairs = zip(results, outputs, strict=True)
    return all(degree.is_constant if at else degree.is_linear for degree, at in pairs)


def _times(marker: Array, exchange: Exchange, part: Array) -> Array:
    return part * marker.astype(part.dtype)
