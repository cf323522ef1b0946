"""The loss on one microbatch, as a function of the totals that the microbatches exchange.

`(losses * mask).sum() / mask.sum()` has two exchanges, one for each sum. A microbatch gives its own
two sums as its *parts*, but the division reads the *totals* that it was handed. So its loss is the
whole batch's once those totals are right, and `passes` makes them so.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform import Body, Op
from jaxform._common.meshes import replicated
from jaxform.axes import Exchange, programs
from jaxform.axes.planning import Planner
from jaxform.axes.running import OnSelection, Operand
from jaxform.axes.scheduling import Schedule

from .dealing import Deal, Microbatch
from .policy import ExamplePolicy, Fact, Notes, has_backward_rule

# Arrays by the numbers of their exchanges.
Totals = Mapping[int, Array]


def planner(inputs: Sequence[Fact], deal: Deal) -> Planner[Notes]:
    policy = ExamplePolicy([fact.location for fact in inputs if fact.location])
    return programs.planner(policy, Microbatch(deal, np.int32(0)))


class MicrobatchProgram:
    """One microbatch's share of the whole batch's program.

    Attributes:
        exchanges: The places where it gives a part, and takes the total of all microbatches.
        backward_rules: The calls with a backward rule of the user's that the gradient goes through.
        has_pieces_after_mixing: Whether an activation stays in pieces once some have been mixed.
        largest_whole: The size of the largest array of examples that is needed whole.
    """

    def __init__(self, body: Body, inputs: Sequence[Fact], deal: Deal) -> None:
        self._deal, plan = deal, planner(inputs, deal)
        outputs, example = (None,) * len(body.outputs), Microbatch(deal, np.int32(0))
        self._program = programs.Restricted(
            body, inputs, outputs, example, plan, has_whole_inputs=True
        )
        self.exchanges = self._program.exchanges
        visits = list(plan.walk(body, inputs, seen=set()))
        self.backward_rules = [op for op, operands, _ in visits if has_backward_rule(op, operands)]
        self.has_pieces_after_mixing = any(
            fact.is_selected and fact.notes.mixed_in for visit in visits for fact in visit.results
        )
        whole_sizes = (
            var.aval.size
            for schedule in self._program.schedules
            for var, forms in schedule.needs.items()
            if None in forms and schedule.facts[var].notes.is_data
        )
        self.largest_whole = max(whole_sizes, default=0)

    def zero_totals(self) -> dict[int, Array]:
        """A total that is not a sum has every microbatch's part, stacked."""
        totals = {}
        for exchange in self.exchanges:
            stacked = () if exchange.kind == "sum" else (self._deal.count,)
            totals[exchange.number] = jnp.zeros(stacked + _part(exchange).shape, exchange.dtype)
        return totals

    def __call__(
        self, number: Array, totals: Totals, args: Sequence[Operand], *, effects: bool = False
    ) -> tuple[dict[int, Array], list[Array]]:
        """This microbatch's part in each exchange, and the outputs."""
        program, microbatch = self._program, Microbatch(self._deal, number)
        transform = _OnMicrobatch(
            (program.schedule,), microbatch, programs.run_call, self._deal, totals, effects
        )
        state = {x.number: (jnp.int32(0), jnp.zeros_like(_part(x))) for x in self.exchanges}
        body = program.body.using(transform, state)
        outputs = program.unboxed(body(*args))
        return {number: parts for number, (_, parts) in body.state.items()}, outputs


def _part(exchange: Exchange) -> jax.ShapeDtypeStruct:
    """Inside a loop, a microbatch has a part for each step."""
    steps = () if exchange.trips == 1 else (exchange.trips,)
    return jax.ShapeDtypeStruct(steps + exchange.shape, exchange.dtype)


class _OnMicrobatch(OnSelection):
    """Gives each exchange's part to the state, and takes its total from `totals`.

    The state has, for each exchange, how often it has run and its parts so far.

    Attributes:
        effects: Whether side effects happen. They do only once, when all totals are known.
    """

    deal: Deal
    totals: Totals
    effects: bool

    def total(self, body: Body, exchange: Exchange, part: Array) -> Array:
        (step, parts), total = body.state[exchange.number], self.totals[exchange.number]
        if exchange.trips == 1:
            parts = replicated(part)
        else:
            parts = lax.dynamic_update_index_in_dim(parts, replicated(part), step, 0)
            steps_dim = 0 if exchange.kind == "sum" else 1
            total = lax.dynamic_index_in_dim(total, step, steps_dim, keepdims=False)
        body.state = body.state | {exchange.number: (step + 1, parts)}
        return self.deal.join(total, exchange.location) if exchange.location else total

    def skips(self, op: Op) -> bool:
        return not self.effects

    def run_nested(
        self, body: Body, op: Op, schedules: Sequence[Schedule], args: Sequence[Operand]
    ) -> Sequence[Operand]:
        """Only the exchanges inside a construct pass through it."""
        numbers, outside = [n for each in schedules for n in each.exchanges], body.state
        inner = dataclasses.replace(self, totals={n: self.totals[n] for n in numbers})
        body.state = {n: outside[n] for n in numbers}
        results = OnSelection.run_nested(inner, body, op, schedules, args)
        body.state = outside | body.state
        return results
