"""Recognising a tiled softmax as attention that a kernel can run, and describing it as a `Call`."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxform._fuse.terms import affine, build, graphs
from jaxform._fuse.terms.model import Elementwise, Matmul, Operand, Term
from jaxform._fuse.terms.named_axes import Axes, size
from jaxform._fuse.terms.plans import Plan
from jaxform._fuse.terms.softmax import Softmax, SoftmaxParts

from ..matmul.plans import may_round
from . import sinks
from .call import Call, Masks, Modifier, NoKernel, Roles
from .conditions import Band, conjunction, conjuncts, is_flag
from .masking import SATURATING

# A mask that puts less than this in the scores may be a causal one. Whether it hides a key from
# the scores at hand is checked when the program runs, unless it is below `-2 * SATURATING`.
_HIDING = -1e3


class _MaskedScores(NamedTuple):
    """The scores are `fill` wherever one of the conditions fails."""

    conditions: list[Term]
    fill: float


def match(plan: Plan, parts: SoftmaxParts) -> Call:
    """The kernel's call for a plan that has been split.

    Raises:
        NoKernel: If there is none.
    """
    softmax, needs_lse = parts.softmax, parts.only_mean is None
    if needs_lse and not sinks.needs_only_lse(plan, parts):
        raise NoKernel("more comes of the softmax than a weighted mean of values")
    (mixer,) = softmax.sums
    weights, v = mixer.inputs[0], _uncast(mixer.inputs[-1])
    scores = _Scores(softmax)
    is_zeroed = scores.repeats_masks(weights)
    if not isinstance(mixer, Matmul) or not (weights is softmax.weights or is_zeroed):
        raise NoKernel("the weights are changed after the softmax, as by dropout")
    q, k = sorted(scores.matmul.inputs, key=lambda x: softmax.row not in x.axes)
    are_plain = len({q, k, v}) == 3 and all(isinstance(x, Operand) for x in (q, k, v))
    if not (are_plain and may_round(scores.matmul) and may_round(mixer)):
        raise NoKernel("a matmul does not take half operands")
    features = scores.matmul.over
    channels = tuple(axis for axis in v.axes if axis not in softmax.scores.axes)
    if len(softmax.columns) > 1 or softmax.row in v.axes or softmax.column not in v.axes:
        raise NoKernel("the keys do not lie along one axis")
    if not all(isinstance(size(axes), int) for axes in (features, channels)):
        raise NoKernel("the size of a head is symbolic")
    roles, empty = (
        _roles(softmax, q, (*k.axes, *v.axes)),
        0.0 if needs_lse else parts.means[0].empty,
    )
    masks = scores.masks(roles, empty, is_zeroed=is_zeroed)
    masks = masks._replace(candidates=Band(roles).candidates(masks), needed=softmax.needed)
    if scores.modifier and masks.largest_score < SATURATING:
        raise NoKernel("the scores go through a function, and then a weak mask")
    if needs_lse and is_zeroed and masks.fill > -math.inf:
        raise NoKernel("the weights are masked again after the softmax")
    modified = scores.scale, scores.factor, scores.modifier
    return Call(q, k, v, roles, features, channels, *modified, masks, needs_lse)


class _Scores:
    """The steps from the product of the queries and keys to the scores."""

    def __init__(self, softmax: Softmax) -> None:
        self._softmax = softmax
        every = graphs.in_order([softmax.scores])
        matmuls = [
            x
            for x in every
            if isinstance(x, Matmul) and all(isinstance(y, Operand) for y in x.inputs)
        ]
        if len(matmuls) != 1:
            raise NoKernel("the scores do not come from one matmul")
        (self.matmul,) = matmuls
        self._varying = graphs.dependents(every, matmuls, smooth=False)
        self.scale = 1.0
        self.factor: Term | None = None
        self._masks: list[_MaskedScores] = []
        # Each bias, with what it is multiplied by afterwards.
        self._biases: list[tuple[Term, float]] = []
        self.modifier: Modifier | None = None
        # The scores before any mask or bias.
        self._root: Term = self.matmul
        x = softmax.scores
        while x is not self._root:
            x = self._step(x)

    def _step(self, x: Term) -> Term:
        """Read the last step to `x`, and give the scores before it."""
        (index, before), *others = ((i, y) for i, y in enumerate(x.inputs) if y in self._varying)
        later = self.scale if self.factor is None else math.nan
        fill = affine.constant(x.inputs[3 - index]) if x.name == "select_n" and index else None
        if others or not before.is_float:
            pass
        elif x.name == "convert_element_type":
            return before
        elif x.name == "select_n" and len(x.inputs) == 3 and index:
            if fill is None or not fill * later <= _HIDING:
                raise NoKernel("a mask does not put a large negative number in the scores")
            condition = x.inputs[0] if index == 2 else build.elementwise(lax.not_p, x.inputs[0])
            self._masks.append(_MaskedScores([*conjuncts(condition)], fill * later))
            return before
        elif x.name == "add" or (x.name == "sub" and not index):
            self._biases.append((x.inputs[1 - index], later if x.name == "add" else -later))
            return before
        elif (
            x.name == "mul"
            and is_flag(flag := x.inputs[1 - index])
            and flag.has(self._softmax.columns)
        ):
            self._masks.append(_MaskedScores([*conjuncts(flag)], self._fill_by_multiplying(flag)))
            return before
        elif x.name == "mul" or (x.name == "div" and not index):
            self._scale_by(x.inputs[1 - index], divides=x.name == "div")
            return before
        self._modify(x)
        return x

    def _fill_by_multiplying(self, flag: Term) -> float:
        """What `scores * flag - large * (1 - flag)` has where the flag is zero."""
        condition = flag.inputs[0] if flag.name == "convert_element_type" else flag
        zeros = {y: build.scalar(0, y.dtype) for y in (condition, self.matmul)}
        fill = affine.constant(graphs.substitute([self._softmax.scores], zeros)[0])
        if fill is None or not fill <= _HIDING:
            raise NoKernel("the scores are multiplied by an array that varies with the key")
        return fill

    def _modify(self, x: Term) -> None:
        """Read the rest of the steps to `x` as one function of each score."""
        inner = graphs.in_order([x], stop=lambda y: y is self.matmul)
        constants = {y: affine.constant(y) for y in inner if y not in self._varying}
        is_pointwise = all(
            isinstance(y, Elementwise) for y in inner if y in self._varying and y is not self.matmul
        )
        if self.factor or None in constants.values() or not is_pointwise or x.dtype != jnp.float32:
            raise NoKernel(f"the scores go through {x.name or 'a function'}")
        new = {y: build.scalar(value, y.dtype) for y, value in constants.items()}
        score, outer = build.operand(0, (), jnp.float32), build.scalar(self.scale, jnp.float32)
        slope = _slope(x.inputs[0], self.matmul) if x.name == "tanh" else None
        if slope is None:
            (result,) = graphs.substitute(
                [x], new | {self.matmul: build.cast(score, self.matmul.dtype)}
            )
            self.modifier, self.scale = Modifier(build.multiply(result, outer)), 1.0
        else:
            inverse = build.scalar(1 / self.scale, jnp.float32)
            result = x.but(inputs=[build.multiply(score, inverse)], axes=())
            self.modifier = Modifier(build.multiply(result, outer), cap=self.scale)
            self.scale *= slope
        self._root = x

    def _scale_by(self, by: Term, *, divides: bool) -> None:
        number = affine.constant(by)
        if number is not None and 0 < number < math.inf:
            self.scale *= 1 / number if divides else number
        elif by.has(self._softmax.columns):
            raise NoKernel("the scores are multiplied by an array that varies with the key")
        else:
            old = self.factor or build.scalar(1, jnp.float32)
            self.factor = build.function(
                lax.div if divides else lax.mul, old, build.cast(by, jnp.float32)
            )

    def repeats_masks(self, weights: Term) -> bool:
        """Whether the weights are only made zero again, exactly where the scores were masked."""
        if weights.name != "select_n" or weights.inputs[2] is not self._softmax.weights:
            return False
        masked = {x for mask in self._masks for x in mask.conditions}
        return not self._biases and {*conjuncts(weights.inputs[0])} == masked

    def masks(self, roles: Roles, empty: float, *, is_zeroed: bool) -> Masks:
        """`empty` is what the user's code gives for a row of minus infinities."""
        band, conditions = Band(roles), [x for mask in self._masks for x in mask.conditions]
        causal, window, arrays = _in_band(band, conditions)
        triangles = [_hidden_by(band, *bias) for bias in self._biases]
        fills = {mask.fill for mask in self._masks if mask.conditions}
        weakest = max([*fills, *triangles], default=-math.inf)
        limit = -weakest / 4 if -2 * SATURATING < weakest <= _HIDING else math.inf
        if weakest <= _HIDING and not arrays:  # Each query sees its own key.
            return Masks(bool(conditions or triangles), window, largest_score=limit)
        # Keys that no query sees are made zero. Others are hidden by adding to their scores.
        leaks = lambda masks: any(x.has(roles.queries + roles.groups) for x in masks)
        if not self._biases and len(fills) == 1:
            empty = 0.0 if is_zeroed else empty if fills == {-math.inf} else 1.0
            limit = min(limit, SATURATING) if leaks(arrays) else limit
            return Masks(causal, window, conjunction(arrays), None, weakest, empty, limit)
        if is_zeroed:
            raise NoKernel("the weights are masked again after the softmax")
        # Beside a bias, only minus infinity is sure to hide a key, if no later mask replaces it.
        final = [*itertools.takewhile(lambda mask: mask.fill == -math.inf, self._masks)]
        hiding = [x for mask in final for x in mask.conditions]
        causal, window, rest = _in_band(band, hiding)
        conditions = [x for x in conditions if x in rest or x not in hiding]
        if leaks(conditions) and max(fills) > -2 * SATURATING:
            raise NoKernel(f"a mask puts {max(fills):g} in the scores, which the bias might undo")
        is_causal = causal or (len(final) == len(self._masks) and -math.inf in triangles)
        limit = SATURATING if leaks(conditions) else math.inf
        return Masks(
            is_causal,
            window,
            conjunction(conditions),
            self._without_matmul(),
            empty=empty,
            largest_score=limit,
        )

    def _without_matmul(self) -> Term:
        """What the scores would be if they started as zeros."""

        def replace(old: Term, x: Term) -> Term:
            if old is self._root:
                return build.scalar(0, x.dtype)
            return x.but(axes=build.union(x.inputs)) if old in self._varying else x

        return graphs.rewrite([self._softmax.scores], replace)[0]


def _in_band(band: Band, conditions: list[Term]) -> tuple[bool, int | None, list[Term]]:
    """Whether the conditions include a causal one, any window, and those that say more."""
    rest = [x for x in conditions if not band.is_causal(x)]
    if len(rest) == len(conditions):
        return False, None, rest
    widths = {x: width for x in rest if (width := band.window(x))}
    window = min((n for x, n in widths.items() if band.triangle(x)[0] != 1), default=None)
    return True, window, [x for x in rest if x not in widths]


def _hidden_by(band: Band, bias: Term, later: float) -> float:
    """What a bias adds to the scores of later keys, if it leaves the others alone, or 0."""
    below, above = band.triangle(bias)
    is_causal = below == 0 and above is not None and above * later <= _HIDING
    return above * later if is_causal and above is not None else 0.0


def _slope(x: Term, matmul: Term) -> float | None:
    """The positive constant that a term is of the matmul, if it is one."""
    if x is matmul:
        return 1.0
    if x.name == "convert_element_type" and x.is_float:
        return _slope(x.inputs[0], matmul)
    for i in {"mul": (0, 1), "div": (0,)}.get(x.name, ()):
        by = affine.constant(x.inputs[1 - i])
        if by is None or not 0 < by < math.inf:
            continue
        slope = _slope(x.inputs[i], matmul)
        if slope:
            return slope * by if x.name == "mul" else slope / by
    return None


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
