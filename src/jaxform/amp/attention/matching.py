"""Reading a softmax as a kernel's operands: a scale, a causal flag, a mask and a bias."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxform._analysis.axes import Axes, Layout, estimated_size, size
from jaxform._tiling import affine, terms
from jaxform._tiling.affine import Diagonals
from jaxform._tiling.softmax import Softmax, Split
from jaxform._tiling.terms import Kind, Term

from ..matmul.plans import may_round
from . import cudnn
from .masking import ABSORBING

# A mask that puts less than this in the scores may be a causal one. Whether it hides a key from
# the scores at hand is checked when the program runs, unless it is below `-2 * ABSORBING`.
_HIDING = -1e3
# A kernel takes its mask or bias whole, so one that comes from positions may not be larger.
_LARGEST_BIAS = 2**28


class NoKernel(Exception):
    """No kernel computes provably the same function. The message says why."""


class Roles(NamedTuple):
    """The axes behind each dimension of the kernel's arrays. See `dense`."""

    batch: Axes
    heads: Axes
    groups: Axes
    queries: Axes
    keys: Axes

    def of_queries(self, features: Axes) -> Layout:
        return *((axis,) for axis in self.batch), self.queries, self.heads, self.groups, features

    def of_keys(self, features: Axes) -> Layout:
        return *((axis,) for axis in self.batch), self.keys, self.heads, features

    def of_scores(self) -> Layout:
        return *((axis,) for axis in self.batch), self.heads, self.groups, self.queries, self.keys


class Masks(NamedTuple):
    """What hides keys. Without a bias, a score is minus infinity where the mask is false.

    Attributes:
        causal: Whether query i also sees only keys 0 to i.
        empty: A row that sees no key gives the mean of the values times this.
        largest_score: The kernel hides keys in its own ways, which give what the user's code does
            only while no score has a larger magnitude than this, or is NaN.
    """

    causal: bool
    mask: Term | None = None
    bias: Term | None = None
    empty: float = 0.0
    largest_score: float = math.inf


@dataclasses.dataclass(frozen=True)
class Call:
    """Attention whose scores are `where(mask, scale * dot(factor * q, k), 0) + bias`.

    Attributes:
        features: The axes that the queries and keys are multiplied over.
        channels: The values' own axes.
    """

    q: Term
    k: Term
    v: Term
    roles: Roles
    features: Axes
    channels: Axes
    scale: float
    factor: Term | None
    masks: Masks

    def describe(self) -> str:
        features = {
            "causal": self.masks.causal,
            "a mask array": self.masks.mask is not None,
            "a bias": self.masks.bias is not None,
            "grouped keys": bool(self.roles.groups),
        }
        return ", ".join(text for text, is_so in features.items() if is_so) or "no mask"


class _Mask(NamedTuple):
    """The scores are `fill` wherever one of the conditions fails."""

    conditions: list[Term]
    fill: float


def match(parts: Split) -> Call:
    """The kernel's call for a plan that has been split.

    Raises:
        NoKernel: If there is none.
    """
    softmax, mean = parts.softmax, parts.only_mean
    if mean is None:
        raise NoKernel("more comes of the softmax than a weighted mean of values")
    (mixer,) = softmax.sums
    weights, v = mixer.inputs[0], _uncast(mixer.inputs[-1])
    scores = _Scores(softmax)
    is_zeroed = scores.repeats_masks(weights)
    if mixer.kind is not Kind.MATMUL or not (weights is softmax.weights or is_zeroed):
        raise NoKernel("the weights are changed after the softmax, as by dropout")
    q, k = sorted(scores.product.inputs, key=lambda x: softmax.row not in x.axes)
    are_plain = len({q, k, v}) == 3 and all(x.kind is Kind.OPERAND for x in (q, k, v))
    if not (are_plain and may_round(scores.product) and may_round(mixer)):
        raise NoKernel("a matmul does not take half operands")
    features = scores.product.over
    channels = tuple(axis for axis in v.axes if axis not in softmax.scores.axes)
    if len(softmax.columns) > 1 or softmax.row in v.axes or softmax.column not in v.axes:
        raise NoKernel("the keys do not lie along one axis")
    widths = size(features), size(channels)
    if not all(isinstance(width, int) for width in widths) or not cudnn.takes_heads(*widths):
        raise NoKernel(f"it takes no heads of {widths[0]} with values of {widths[1]}")
    roles = _roles(softmax, q, (*k.axes, *v.axes))
    masks = scores.masks(roles, mean.empty, is_zeroed=is_zeroed)
    if any(_is_too_large(x, softmax) for x in (masks.mask, masks.bias) if x is not None):
        raise NoKernel("it would need the whole mask or bias, which is too large")
    return Call(q, k, v, roles, features, channels, scores.scale, scores.factor, masks)


def _is_too_large(bias: Term, softmax: Softmax) -> bool:
    """One that is an operand is whole anyway."""
    elements = estimated_size({*bias.axes, softmax.row, softmax.column})
    operands = (x for x in terms.in_order([bias]) if x.kind is Kind.OPERAND)
    return elements > max([_LARGEST_BIAS, *(estimated_size(x.axes) for x in operands)])


class _Scores:
    """The steps from the product of the queries and keys to the scores."""

    def __init__(self, softmax: Softmax) -> None:
        self._softmax = softmax
        every = terms.in_order([softmax.scores])
        products = [
            x
            for x in every
            if x.kind is Kind.MATMUL and all(y.kind is Kind.OPERAND for y in x.inputs)
        ]
        if len(products) != 1:
            raise NoKernel("the scores do not come from one matmul")
        (self.product,) = products
        self._varying = terms.dependents(every, products, smooth=False)
        self.scale = 1.0
        self.factor: Term | None = None
        self._masks: list[_Mask] = []
        # Each bias, with what it is multiplied by afterwards.
        self._biases: list[tuple[Term, float]] = []
        x = softmax.scores
        while x is not self.product:
            x = self._step(x)

    def _step(self, x: Term) -> Term:
        """Read the last step to `x`, and give the scores before it."""
        (index, before), *others = ((i, y) for i, y in enumerate(x.inputs) if y in self._varying)
        later = self.scale if self.factor is None else math.nan
        if others or not before.is_float:
            pass
        elif x.name == "convert_element_type":
            return before
        elif x.name == "select_n" and len(x.inputs) == 3 and index:
            fill = affine.constant(x.inputs[3 - index])
            if fill is None or not fill * later <= _HIDING:
                raise NoKernel("a mask does not put a large negative number in the scores")
            condition = x.inputs[0] if index == 2 else terms.elementwise(lax.not_p, x.inputs[0])
            self._masks.append(_Mask([*_conjuncts(condition)], fill * later))
            return before
        elif x.name == "add" or (x.name == "sub" and not index):
            self._biases.append((x.inputs[1 - index], later if x.name == "add" else -later))
            return before
        elif x.name == "mul" or (x.name == "div" and not index):
            self._scale_by(x.inputs[1 - index], divides=x.name == "div")
            return before
        raise NoKernel(f"the scores go through {x.name or 'a function'}")

    def _scale_by(self, by: Term, *, divides: bool) -> None:
        known = affine.constant(by)
        if known is not None and 0 < known < math.inf:
            self.scale *= 1 / known if divides else known
        elif by.has(self._softmax.columns):
            raise NoKernel("the scores are multiplied by an array that varies with the key")
        else:
            old = self.factor or terms.scalar(1, jnp.float32)
            self.factor = terms.function(
                lax.div if divides else lax.mul, old, terms.cast(by, jnp.float32)
            )

    def repeats_masks(self, weights: Term) -> bool:
        """Whether the weights are only made zero again, exactly where the scores were masked."""
        if weights.name != "select_n" or weights.inputs[2] is not self._softmax.weights:
            return False
        masked = {x for mask in self._masks for x in mask.conditions}
        return not self._biases and {*_conjuncts(weights.inputs[0])} == masked

    def masks(self, roles: Roles, empty: float, *, is_zeroed: bool) -> Masks:
        """`empty` is what the user's code gives for a row of minus infinities."""
        conditions = [x for mask in self._masks for x in mask.conditions]
        arrays = [x for x in conditions if not self._is_causal(x)]
        triangles = [self._hidden_by(*bias) for bias in self._biases]
        fills = {mask.fill for mask in self._masks if mask.conditions}
        weakest = max([*fills, *triangles], default=-math.inf)
        limit = -weakest / 4 if -2 * ABSORBING < weakest <= _HIDING else math.inf
        if weakest <= _HIDING and not arrays:  # Each query sees the first key.
            return Masks(causal=bool(conditions or triangles), largest_score=limit)
        # Keys that no query sees are made zero. Others are hidden by adding to their scores.
        leaks = lambda masks: any(x.has(roles.queries + roles.groups) for x in masks)
        if not self._biases and len(fills) == 1:
            empty = 0.0 if is_zeroed else empty if fills == {-math.inf} else 1.0
            limit = min(limit, ABSORBING) if leaks(arrays) else limit
            return Masks(len(arrays) < len(conditions), _all(arrays), None, empty, limit)
        if is_zeroed:
            raise NoKernel("the weights are masked again after the softmax")
        # Beside a bias, only minus infinity is sure to hide a key, if no later mask replaces it.
        final = [*itertools.takewhile(lambda mask: mask.fill == -math.inf, self._masks)]
        causal = [x for mask in final for x in mask.conditions if self._is_causal(x)]
        conditions = [x for x in conditions if x not in causal]
        if leaks(conditions) and max(fills) > -2 * ABSORBING:
            raise NoKernel(f"a mask puts {max(fills):g} in the scores, which the bias might undo")
        is_causal = bool(causal) or (len(final) == len(self._masks) and -math.inf in triangles)
        limit = ABSORBING if leaks(conditions) else math.inf
        return Masks(is_causal, _all(conditions), self._without_product(), empty, limit)

    def _without_product(self) -> Term:
        """What the scores would be if every query were zero."""

        def replace(old: Term, x: Term) -> Term:
            if old is self.product:
                return terms.scalar(0, x.dtype)
            return x.but(axes=terms.union(x.inputs)) if old in self._varying else x

        return terms.rewrite([self._softmax.scores], replace)[0]

    def _is_causal(self, condition: Term) -> bool:
        return self._triangle(condition) == (1, 0)

    def _triangle(self, x: Term) -> tuple[float | None, float | None]:
        """A term's value where the key is at most the query, and its value elsewhere."""
        row, column = self._softmax.row, self._softmax.column
        if row.size > column.size:
            return None, None
        below, above = (
            Diagonals(row, column, 0, row.size - 1),
            Diagonals(row, column, 1 - column.size, -1),
        )
        return affine.constant(x, below), affine.constant(x, above)

    def _hidden_by(self, bias: Term, later: float) -> float:
        """What a bias adds to the scores of later keys, if it leaves the others alone, or 0."""
        below, above = self._triangle(bias)
        is_causal = below == 0 and above is not None and above * later <= _HIDING
        return above * later if is_causal and above is not None else 0.0


def _conjuncts(x: Term) -> Iterator[Term]:
    """The simplest conditions that must all hold for a term not to be zero."""
    is_test = x.name in ("gt", "ne") and affine.constant(x.inputs[1]) == 0
    if x.name in ("and", "mul") and _is_flag(x):
        for y in x.inputs:
            yield from _conjuncts(y)
    elif (x.name == "convert_element_type" or is_test) and _is_flag(x.inputs[0]):
        yield from _conjuncts(x.inputs[0])
    elif not affine.constant(x):
        yield x


def _is_flag(x: Term) -> bool:
    """Whether it holds only zeros and ones."""
    is_derived = x.name in ("convert_element_type", "mul") and all(map(_is_flag, x.inputs))
    return x.dtype == jnp.bool or is_derived


def _all(conditions: Sequence[Term]) -> Term | None:
    both = functools.partial(terms.elementwise, lax.and_p)
    return functools.reduce(both, conditions) if conditions else None


def _uncast(x: Term) -> Term:
    return x.inputs[0] if x.name == "convert_element_type" and x.inputs[0].is_float else x


def _roles(softmax: Softmax, q: Term, of_keys: Axes) -> Roles:
    """Any choice of the batch and the heads is right. This one seldom needs a transpose."""
    order = [
        axis for axis in dict.fromkeys([*q.axes, *softmax.row_axes]) if axis in softmax.row_axes
    ]
    others, leading = [a for a in order if a is not softmax.row], order[: order.index(softmax.row)]
    shared = [axis for axis in others if axis in of_keys]
    heads = [axis for axis in shared if axis not in leading] or shared[1:][-1:]
    first = others[:1] if leading else []
    groups = [axis for axis in others if axis not in shared and axis not in first]
    batch = [axis for axis in others if axis not in heads and axis not in groups]
    return Roles(tuple(batch), tuple(heads), tuple(groups), (softmax.row,), (softmax.column,))
