"""The options for a body, from those of the layers that it is cut into.

There are two ways to keep less, and the cheaper comes first:

1. *Steps.* One layer at a time moves on to its next option, in the order of `options.steps`.
2. *Groups.* Every layer takes its last option, and runs of layers share a `jax.checkpoint`, so that
   not even their inputs are kept. `groups` chooses the runs.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body
from jaxform._common.functions import Flat

from . import costs, groups, layers
from .groups import Link
from .linearized import Indices, Values
from .options import Option, Piece, frontier, steps

# Each grouping that is offered keeps about this share of what the one before it does, or less.
_SHRINK = 0.93
# Indices into a piece's options.
_KEEP_ALL = 0
_KEEP_LEAST = -1


class Chain:
    """A body as a sequence of layers, each with its own options.

    `plan` gives the `Piece` for one layer, from the indices of its differentiated inputs.
    """

    def __init__(self, body: Body, varied: Indices, plan: Callable[[Body, Indices], Piece]) -> None:
        self._body = body
        self._parts = [body.part(span) for span in layers.spans(body)]
        self._input_index = {v: i for i, v in enumerate(body.inputs)}
        self._made = {v for part in self._parts for v in part.outputs}

        self._pieces: list[Piece] = []
        has_tangent = {body.inputs[i] for i in varied}
        for part in self._parts:
            varied_inputs = tuple(i for i, v in enumerate(part.inputs) if v in has_tangent)
            piece = plan(part, varied_inputs)
            has_tangent.update(part.outputs[i] for i in piece.varied_outputs)
            self._pieces.append(piece)
        self.varied_outputs = tuple(
            i for i, v in enumerate(body.outputs) if type(v) is Var and v in has_tangent
        )

        self._steps = steps([piece.options for piece in self._pieces])
        self.options = frontier([*self._in_steps(), *self._in_groups()])

    def within(self, budget: float) -> Option:
        """The cheapest option that fits, or else the smallest."""
        tally = _Tally(self)
        taken = []
        for layer, option in self._steps:
            if tally.size <= budget:
                break
            tally.choose(layer, option)
            taken.append((layer, option))
        if tally.size > budget:  # Steps are not enough, so it needs groups.
            fitting = (x for x in self.options if x.size <= budget)
            return next(fitting, self.options[_KEEP_LEAST])

        # A large step may have made smaller ones needless, so try to undo each.
        for layer, option in reversed(taken):
            if tally.chosen[layer] == option:
                tally.choose(layer, option - 1)
                if tally.size > budget:
                    tally.choose(layer, option)
        return tally.as_option(functools.partial(self._run_each, tally.chosen))

    def _in_steps(self) -> Iterator[Option]:
        tally = _Tally(self)
        yield tally.as_option(self._body)
        for count, (layer, option) in enumerate(self._steps, start=1):
            tally.choose(layer, option)
            yield tally.as_option(functools.partial(self._run_steps, count))

    def _run_steps(self, count: int, *args: Array) -> list[Array]:
        chosen = dict.fromkeys(range(len(self._parts)), _KEEP_ALL)
        chosen.update(self._steps[:count])
        return self._run_each(chosen, *args)

    def _run_each(self, chosen: dict[int, int], *args: Array) -> list[Array]:
        values = self._start(args)
        for i in range(len(self._parts)):
            self._run_one(i, chosen[i], values)
        return self._finish(values)

    @functools.cached_property
    def _links(self) -> list[Link]:
        unread = set(self._made)
        links = []
        for part, piece in zip(self._parts, self._pieces, strict=True):
            entry = sum(costs.nbytes(v) for v in part.inputs if v in unread)
            unread.difference_update(part.inputs)
            least = piece.options[_KEEP_LEAST].size
            is_repeatable = all(map(costs.is_repeatable, part.ops))
            links.append(Link(entry, least, costs.total_work(part), is_repeatable))
        return links

    def _in_groups(self) -> Iterator[Option]:
        """The groupings for ever smaller budgets, until one cannot be met."""
        budget = groups.ungrouped_bytes(self._links)
        seen: list[list[range]] = []
        while budget > 0:
            budget = int(_SHRINK * budget)
            spans = groups.arrange(self._links, budget)
            if spans not in seen:
                seen.append(spans)
                yield self._grouped(spans, budget)
            kept = groups.kept(self._links, spans)
            if kept > budget:
                return
            budget = kept

    def _grouped(self, spans: Sequence[range], budget: int) -> Option:
        least = [piece.options[_KEEP_LEAST] for piece in self._pieces]
        kept: set[Var] = set()
        size = 0
        work = sum(option.work for option in least)
        for span in spans:
            if len(span) == 1:
                part, option = self._parts[span.start], least[span.start]
                kept.update(part.inputs[i] for i in option.kept_inputs)
                size += option.size
            else:
                kept.update(self._reads(span))
                # Rebuilding the layers' inputs repeats all but the last layer.
                work += sum(self._links[i].work for i in span[:-1])
        size += sum(map(costs.nbytes, kept & self._made))
        kept_inputs = frozenset(i for v, i in self._input_index.items() if v in kept)
        return Option(size, work, kept_inputs, functools.partial(self._run_groups, spans, budget))

    def _reads(self, span: range) -> list[Var]:
        """The variables that some layers read from outside, each once."""
        parts = self._parts[span.start : span.stop]
        made = {v for part in parts for v in part.outputs}
        return list(dict.fromkeys(v for part in parts for v in part.inputs if v not in made))

    def _run_groups(self, spans: Sequence[range], budget: int, *args: Array) -> list[Array]:
        values = self._start(args)
        peak = max(budget, groups.lowest_peak(self._links))
        kept = 0
        for span in spans:
            kept += groups.kept(self._links, [span])
            inside = functools.partial(self._run_inside, budget=budget - kept, peak=peak - kept)
            self._run_group(span, values, inside)
        return self._finish(values)

    def _run_group(self, span: range, values: Values, run: Callable[[range, Values], None]) -> None:
        """Call `run` under a checkpoint, and add the layers' results to `values`."""
        if len(span) == 1:
            self._run_one(span.start, _KEEP_LEAST, values)
            return
        reads = self._reads(span)
        writes = [v for i in span for v in self._parts[i].outputs]

        @jax.checkpoint
        def group(*args: Array) -> list[Array]:
            inner = dict(zip(reads, args, strict=True))
            run(span, inner)
            return [inner[v] for v in writes]

        results = group(*(values[v] for v in reads))
        values.update(zip(writes, results, strict=True))

    def _run_inside(self, span: range, values: Values, *, budget: int, peak: int) -> None:
        """Run a group's layers, in smaller groups if their residuals do not fit.

        When the backward pass gets here it has freed the later groups, so their bytes are spare.
        """
        all_residuals = sum(
            self._pieces[i].options[_KEEP_ALL].size + self._links[i + 1].entry for i in span[:-1]
        )
        if all_residuals <= budget:
            self._run_in_turn(span, values, _KEEP_ALL)
            return
        first, *others = self._links[span.start : span.stop]
        links = [first._replace(entry=0), *others]  # The group itself keeps its inputs.
        for inner in groups.arrange(links, max(peak, groups.lowest_peak(links))):
            self._run_group(span[inner.start : inner.stop], values, self._run_in_turn)

    def _run_in_turn(self, span: range, values: Values, option: int = _KEEP_LEAST) -> None:
        for layer in span:
            self._run_one(layer, option, values)

    def _run_one(self, layer: int, option: int, values: Values) -> None:
        part = self._parts[layer]
        run = self._pieces[layer].options[option].run
        with part.ops[-1].at_source():
            results = run(*(values[v] for v in part.inputs))
        values.update(zip(part.outputs, results, strict=True))

    def _start(self, args: Sequence[Array]) -> Values:
        return {**self._body.constants, **dict(zip(self._body.inputs, args, strict=True))}

    def _finish(self, values: Values) -> list[Array]:
        outputs = self._body.outputs
        return [cast(Array, v.val) if type(v) is Literal else values[v] for v in outputs]


class _Tally:
    """The totals for one option of each layer. A variable that several keep counts once."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self.size = 0
        self._work = 0
        self._keepers = collections.Counter[Var]()
        self._kept_inputs: set[int] = set()
        # Most steps keep the same inputs, so their options share one frozen copy of the set.
        self._frozen_inputs: frozenset[int] | None = None
        self.chosen = dict.fromkeys(range(len(chain._parts)), _KEEP_ALL)
        for layer in self.chosen:
            self._count(layer, _KEEP_ALL, sign=1)

    def choose(self, layer: int, option: int) -> None:
        self._count(layer, option, sign=1)
        self._count(layer, self.chosen[layer], sign=-1)
        self.chosen[layer] = option

    def as_option(self, run: Flat) -> Option:
        if self._frozen_inputs is None:
            self._frozen_inputs = frozenset(self._kept_inputs)
        return Option(self.size, self._work, self._frozen_inputs, run)

    def _count(self, layer: int, index: int, sign: int) -> None:
        """Add a layer's option to the totals, or with a `sign` of -1 take it out."""
        chain = self._chain
        option = chain._pieces[layer].options[index]
        self.size += sign * option.size
        self._work += sign * option.work
        for i in option.kept_inputs:
            var = chain._parts[layer].inputs[i]
            was_kept = self._keepers[var] > 0
            self._keepers[var] += sign
            is_kept = self._keepers[var] > 0
            if is_kept == was_kept:
                continue
            if var in chain._made:
                self.size += sign * costs.nbytes(var)
            if var in chain._input_index:
                if is_kept:
                    self._kept_inputs.add(chain._input_index[var])
                else:
                    self._kept_inputs.remove(chain._input_index[var])
                self._frozen_inputs = None
