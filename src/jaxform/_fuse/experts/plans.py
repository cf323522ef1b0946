"""From a mixture's terms to a plan, in which one axis has all the tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jax import Array

from ..regions import freezing
from ..regions.choices import CannotTile
from ..terms import build, graphs
from ..terms.model import (
    Elementwise,
    Iota,
    Matmul,
    Operand,
    Positional,
    RandomBits,
    Scalar,
    Term,
)
from ..terms.named_axes import Axes, Axis, Layout, leaves, numbered, size
from .spellings import SpelledMixture

# A number that no axis of a frozen region has.
_MERGED = -1


class Merged:
    """A mixture's frozen terms, with the axes of its tokens merged into one.

    Attributes:
        token: That axis.
        expert: The axis of the experts, unless there is only one.
        summand: A function of `operands`.
        matmuls: Those of its terms that multiply tokens by an expert's weights.
    """

    def __init__(self, mixture: SpelledMixture, *, prepares_inside: bool) -> None:
        region = mixture.region
        order = leaves(region.expert, region.tokens)
        self._frozen = frozen = freezing.FrozenTerms([mixture.summand], order)
        self._tokens, self.expert = frozen.axes(region.tokens), frozen.axes(region.expert)
        if len(self.expert) > 1 or size(self._tokens) == 1 or region.has_repeated_axis:
            raise CannotTile
        self.token, self.values = numbered(_MERGED, size(self._tokens)), frozen.values
        self._layout = frozen.layout(mixture.layout)
        (summand,) = frozen.results
        self._inside = self._terms_inside(summand, prepares_inside)
        every = graphs.in_order([summand], stop=lambda x: x not in self._inside)
        self._outside = [x for x in every if x not in self._inside and not isinstance(x, Scalar)]
        if not mixture.is_dense and any(
            x.has(self.expert) and x.has(self._tokens) for x in self._outside
        ):
            raise CannotTile("a step between their matmuls cannot run on one expert's tokens")
        self.operands = [
            build.operand(i, self._merged(x.axes), x.dtype) for i, x in enumerate(self._outside)
        ]
        new: dict[Term, Term] = dict(zip(self._outside, self.operands, strict=True))
        for x in every:
            new.setdefault(x, self._renamed(x, new) if x in self._inside else x)
        self.summand = self._with_gate_first(new[summand])
        self.matmuls = [x for x in graphs.in_order([self.summand]) if self._is_layer(x)]

    def arrays(self, values: Sequence[Array]) -> list[Array]:
        """Those of the operands, given those of the graph's `values`."""
        evaluate = freezing.evaluator(self._frozen.operands, values)
        pairs = zip(self._outside, self.operands, strict=True)
        return [evaluate.arranged(x, self._unmerged(y.axes)) for x, y in pairs]

    def result(self, total: Array) -> Array:
        """The mixture's value, from the sum over the experts for each token."""
        merged = [axis for axis in self.summand.axes if axis not in self.expert]
        axes = leaves(*self._unmerged(merged))
        summed = [dim for dim, axis in enumerate(axes) if axis not in leaves(*self._layout)]
        total = total.reshape([axis.size for axis in axes])
        if summed:
            total = total.sum(summed, total.dtype)
        kept = build.operand(0, (a for a in axes if a in leaves(*self._layout)), total.dtype)
        return freezing.evaluator([kept], [total]).arranged(kept, self._layout)

    def _terms_inside(self, summand: Term, prepares_inside: bool) -> set[Term]:
        """Those that run for each expert on its own tokens. The others run whole, beforehand."""
        inside, of_pairs = set[Term](), (*self._tokens, *self.expert)
        for x in graphs.in_order([summand]):
            if isinstance(x, Operand | Scalar | Iota) or not {*self.expert} <= {*x.axes}:
                continue
            if not x.has(self._tokens):
                inside.update([x] if prepares_inside and isinstance(x, Elementwise) else [])
            elif isinstance(x, RandomBits):
                inside.update([x] if self._has_tokens_in_a_row(x) else [])
            elif not x.mixes(of_pairs) and self._has_tokens_alike(x):
                inside.add(x)
        return inside

    def _has_tokens_in_a_row(self, bits: RandomBits) -> bool:
        """Whether a token's place among all of them is enough to tell its bits."""
        drawn = leaves(*bits.ramp.runs)
        start = next((i for i, axis in enumerate(drawn) if axis in self._tokens), 0)
        return drawn[start : start + len(self._tokens)] == self._tokens

    def _has_tokens_alike(self, x: Term) -> bool:
        """Whether each array of an operation has either all of its axes of tokens, or none."""
        layouts = x.layouts if isinstance(x, Positional) else ()
        each = {frozenset(leaves(*layout)).intersection(self._tokens) for layout in layouts}
        return len(each - {frozenset()}) <= 1

    def _merged(self, axes: Axes, among: Axes = ()) -> Axes:
        """The merged axis takes the place of the last axis of tokens, of `axes` or of `among`."""
        last = next((axis for axis in reversed(self._tokens) if axis in (among or axes)), None)
        kept = (axis for axis in axes if axis is last or axis not in self._tokens)
        return tuple(self.token if axis is last else axis for axis in kept)

    def _unmerged(self, axes: Sequence[Axis]) -> Layout:
        return tuple(self._tokens if axis is self.token else (axis,) for axis in axes)

    def _renamed(self, x: Term, new: dict[Term, Term]) -> Term:
        inputs = [new[y] for y in x.inputs]
        renamed = x.renamed(lambda axes: self._merged(axes, among=x.axes)).but(inputs=inputs)
        if isinstance(renamed, Positional) and any(y.has(self.expert) for y in inputs):
            return self._with_expert(renamed)
        return renamed

    def _with_expert(self, x: Positional) -> Term:
        """Where the user's arrays had no axis of experts, it joins their first dimension."""

        def with_expert(layout: Layout, has_expert: bool) -> Layout:
            if not has_expert or not layout or self.expert[0] in leaves(*layout):
                return layout
            return ((*self.expert, *layout[0]), *layout[1:])

        flags = [y.has(self.expert) for y in x.inputs] + [True] * len(x.layouts)
        return x.but(layouts=tuple(map(with_expert, x.layouts, flags)))

    def _with_gate_first(self, summand: Term) -> Term:
        """`gate * (hidden @ w)` as `(gate * hidden) @ w`.

        The gate's gradient then needs only the hidden features, which are kept anyway, and not the
        result of every pair.
        """
        factors = summand.inputs if summand.name == "mul" else ()
        for gate, layer in itertools.permutations(factors, 2):
            is_gate = {*gate.axes} <= {self.token, *self.expert}
            hidden = (x for x in layer.inputs if x.has([self.token]))
            has_one_dtype = all(x.dtype == summand.dtype for x in (gate, layer, *hidden))
            if is_gate and has_one_dtype and self._is_layer(layer):
                gated = (
                    build.multiply(x, gate) if x.has([self.token]) else x for x in layer.inputs
                )
                return layer.but(inputs=gated, axes=summand.axes)
        return summand

    def _is_layer(self, x: Term) -> bool:
        """Whether each expert has a matrix in it. Attention's scores have a vector for each key."""
        if not isinstance(x, Matmul) or not x.has([self.token]):
            return False
        weights, rows = sorted(x.inputs, key=lambda y: y.has([self.token]))
        features = {*weights.axes} - {*rows.axes, *self.expert}
        is_stack = {*self.expert} <= {*weights.axes} and not weights.has([self.token])
        return is_stack and bool(features)
