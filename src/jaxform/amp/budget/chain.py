"""The options for a body, from those of the pieces that it is cut into."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body

from . import costs, groups, layers
from .groups import Link
from .linearized import Indices, Values
from .options import Option, Piece, frontier, steps

# Each grouping that is offered keeps about this share of what the one before it does, or less.
_SHRINK = 0.93


class Chain:
    """A body as a sequence of layers, each with its own options.

    `plan` gives the `Piece` for one layer, from the indices of its differentiated inputs.
    """

    def __init__(self, body: Body, varied: Indices, plan: Callable[[Body, Indices], Piece]) -> None:
        self._body, self._parts = body, [*map(body.part, layers.spans(body))]
        self._pieces: list[Piece] = []
        reached = {body.inputs[i] for i in varied}
        for part in self._parts:
            piece = plan(part, tuple(i for i, v in enumerate(part.inputs) if v in reached))
            reached.update(part.outputs[i] for i in piece.varied_outputs)
            self._pieces.append(piece)
        outputs = enumerate(body.outputs)
        self.varied_outputs = tuple(i for i, v in outputs if type(v) is Var and v in reached)
        self._inputs = {v: i for i, v in enumerate(body.inputs)}
        self._made = {v for part in self._parts for v in part.outputs}
        self._steps = steps([piece.options for piece in self._pieces])
        self.options = frontier([*self._in_steps(), *self._in_groups()])

    def within(self, budget: float) -> Option:
        """The cheapest option that fits, or else the smallest."""
        tally, taken = _Tally(self), []
        for index, k in self._steps:
            if tally.size <= budget:
                break
            tally.choose(index, k)
            taken.append((index, k))
        if tally.size > budget:
            return next((x for x in self.options if x.size <= budget), self.options[-1])
        for index, k in reversed(taken):  # A large step may have made smaller ones needless.
            if tally.chosen[index] == k:
                tally.choose(index, k - 1)
                if tally.size > budget:
                    tally.choose(index, k)
        return Option(*tally.totals(), functools.partial(self._run_each, tally.chosen))

    def _in_steps(self) -> Iterator[Option]:
        tally = _Tally(self)
        yield Option(*tally.totals(), self._body)
        for count, step in enumerate(self._steps, 1):
            tally.choose(*step)
            yield Option(*tally.totals(), functools.partial(self._run_steps, count))

    def _run_steps(self, count: int, *args: Array) -> list[Array]:
        return self._run_each(collections.defaultdict(int, self._steps[:count]), *args)

    def _run_each(self, chosen: dict[int, int], *args: Array) -> list[Array]:
        values = self._start(args)
        for i in range(len(self._parts)):
            self._run_one(i, chosen[i], values)
        return self._finish(values)

    @functools.cached_property
    def _links(self) -> list[Link]:
        unread, links = set(self._made), []
        for part, piece in zip(self._parts, self._pieces, strict=True):
            entry = sum(costs.nbytes(v) for v in part.inputs if v in unread)
            unread.difference_update(part.inputs)
            is_repeatable = all(map(costs.is_repeatable, part.ops))
            links.append(Link(entry, piece.options[-1].size, costs.total_work(part), is_repeatable))
        return links

    def _in_groups(self) -> Iterator[Option]:
        links = self._links
        budget, seen = sum(x.entry + x.least for x in links), list[list[range]]()
        while budget > 0:
            budget = int(_SHRINK * budget)
            spans = groups.arrange(links, budget)
            if spans not in seen:
                seen.append(spans)
                yield Option(*self._totals(spans), functools.partial(self._run_all, spans, budget))
            budget = groups.kept(links, spans) if groups.kept(links, spans) <= budget else 0

    def _totals(self, spans: Sequence[range]) -> tuple[int, int, frozenset[int]]:
        least = [piece.options[-1] for piece in self._pieces]
        kept: set[Var] = set()
        size, work = 0, sum(option.work for option in least)
        for span in spans:
            if len(span) == 1:
                kept.update(self._parts[span.start].inputs[i] for i in least[span.start][2])
                size += least[span.start].size
            else:
                kept.update(self._reads(span))
                work += sum(link.work for link in self._links[span.start : span.stop - 1])
        size += sum(map(costs.nbytes, kept & self._made))
        return size, work, frozenset(i for v, i in self._inputs.items() if v in kept)

    def _reads(self, span: range) -> list[Var]:
        parts = self._parts[span.start : span.stop]
        made = {v for part in parts for v in part.outputs}
        return [*dict.fromkeys(v for part in parts for v in part.inputs if v not in made)]

    def _run_all(self, spans: Sequence[range], budget: int, *args: Array) -> list[Array]:
        values, peak, before = self._start(args), max(budget, groups.lowest_peak(self._links)), 0
        for span in spans:
            before += groups.kept(self._links, [span])
            inside = functools.partial(self._run_inside, budget=budget - before, peak=peak - before)
            self._run_group(span, values, inside)
        return self._finish(values)

    def _run_group(self, span: range, values: Values, run: Callable[[range, Values], None]) -> None:
        if len(span) == 1:
            return self._run_one(span.start, -1, values)
        reads, writes = self._reads(span), [v for i in span for v in self._parts[i].outputs]

        @jax.checkpoint
        def group(*args: Array) -> list[Array]:
            inner = dict(zip(reads, args, strict=True))
            run(span, inner)
            return [inner[v] for v in writes]

        values.update(zip(writes, group(*(values[v] for v in reads)), strict=True))

    def _run_inside(self, span: range, values: Values, *, budget: int, peak: int) -> None:
        """The later groups have been freed by now, so their share of the budget is spare."""
        first, *others = self._links[span.start : span.stop]
        links = [first._replace(entry=0), *others]
        whole = sum(self._pieces[i].options[0].size + self._links[i + 1].entry for i in span[:-1])
        if whole <= budget:
            return self._run_in_turn(span, values, 0)
        for inner in groups.arrange(links, max(peak, groups.lowest_peak(links))):
            self._run_group(span[inner.start : inner.stop], values, self._run_in_turn)

    def _run_in_turn(self, span: range, values: Values, option: int = -1) -> None:
        for i in span:
            self._run_one(i, option, values)

    def _run_one(self, index: int, option: int, values: Values) -> None:
        part, run = self._parts[index], self._pieces[index].options[option].run
        with part.ops[-1].at_source():
            values.update(zip(part.outputs, run(*(values[v] for v in part.inputs)), strict=True))

    def _start(self, args: Sequence[Array]) -> Values:
        return {**self._body.constants, **dict(zip(self._body.inputs, args, strict=True))}

    def _finish(self, values: Values) -> list[Array]:
        outputs = self._body.outputs
        return [cast(Array, v.val) if type(v) is Literal else values[v] for v in outputs]


class _Tally:
    """The totals for one option of each piece. A variable that several keep counts once."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self._keepers = chain, collections.Counter[Var]()
        self.size, self._work, self._inputs = 0, 0, set[int]()
        self._frozen: frozenset[int] | None = None
        self.chosen = dict.fromkeys(range(len(chain._parts)), 0)
        for index in self.chosen:
            self._add(index, 0, 1)

    def choose(self, index: int, option: int) -> None:
        self._add(index, option, 1)
        self._add(index, self.chosen[index], -1)
        self.chosen[index] = option

    def totals(self) -> tuple[int, int, frozenset[int]]:
        self._frozen = self._frozen or frozenset(self._inputs)
        return self.size, self._work, self._frozen

    def _add(self, index: int, k: int, sign: int) -> None:
        chain, option = self._chain, self._chain._pieces[index].options[k]
        self.size += sign * option.size
        self._work += sign * option.work
        for var in (chain._parts[index].inputs[i] for i in option.kept_inputs):
            self._keepers[var] += sign
            if self._keepers[var] == max(sign, 0):  # Its first keeper came, or its last one left.
                self.size += sign * costs.nbytes(var) * (var in chain._made)
                if var in chain._inputs:
                    self._inputs ^= {chain._inputs[var]}
                    self._frozen = None
