"""Recognising a tiled softmax as attention that a kernel can run, and describing it as a `Call`.

The scores are read backwards, a step at a time, until the matmul of the queries and keys is left:

    s = q @ k.T
    s = s / 8                       3. A scale.
    s = s + positions               2. A bias.
    s = where(is_seen, s, -1e9)     1. A mask, whose fill is -1e9.

At a step of any other kind, such as `tanh`, all that is left must be one function of each score.
"""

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
# the scores at hand is checked when the program runs, unless it is below `_SURELY_HIDING`.
_HIDING = -1e3
_SURELY_HIDING = -2 * SATURATING


class _MaskedScores(NamedTuple):
    """The scores are `fill` wherever one of the conditions fails."""

    conditions: list[Term]
    fill: float


class _Bias(NamedTuple):
    """A term that is added to the scores, and what it is multiplied by afterwards."""

    term: Term
    later_scale: float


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

    roles = _roles(softmax, q, (*k.axes, *v.axes))
    empty = 0.0 if needs_lse else parts.means[0].empty
    masks = scores.masks(roles, empty, is_zeroed=is_zeroed)
    masks = masks._replace(candidates=Band(roles).candidates(masks), needed=softmax.needed)
    if scores.modifier and masks.largest_score < SATURATING:
        raise NoKernel("the scores go through a function, and then a weak mask")
    if needs_lse and is_zeroed and masks.fill > -math.inf:
        raise NoKernel("the weights are masked again after the softmax")
    return Call(
        q=q,
        k=k,
        v=v,
        roles=roles,
        features=features,
        channels=channels,
        scale=scores.scale,
        factor=scores.factor,
        modifier=scores.modifier,
        masks=masks,
        needs_lse=needs_lse,
    )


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
        self._biases: list[_Bias] = []
        self.modifier: Modifier | None = None
        # The scores before any mask or bias.
        self._root: Term = self.matmul
        x = softmax.scores
        while x is not self._root:
            x = self._step(x)

    def _step(self, x: Term) -> Term:
        """Read the last step to `x`, and give the scores before it."""
        index, *others = (i for i, y in enumerate(x.inputs) if y in self._varying)
        before = x.inputs[index]
        if others or not before.is_float:
            self._modify(x)
            return x
        # What the steps after this one multiply by. It is NaN if that is not a constant.
        later_scale = self.scale if self.factor is None else math.nan
        match x.name, index:
            case "convert_element_type", _:
                pass
            case "select_n", 1 | 2 if len(x.inputs) == 3:
                self._masks.append(_selected_mask(x, index, later_scale))
            case "add", _:
                self._biases.append(_Bias(x.inputs[1 - index], later_scale))
            case "sub", 0:
                self._biases.append(_Bias(x.inputs[1], -later_scale))
            case "mul", _:
                self._multiply_by(x.inputs[1 - index])
            case "div", 0:
                self._scale_by(x.inputs[1], divides=True)
            case _:
                self._modify(x)
                return x
        return before

    def _multiply_by(self, by: Term) -> None:
        if is_flag(by) and by.has(self._softmax.columns):
            self._masks.append(_MaskedScores(list(conjuncts(by)), self._fill_by_multiplying(by)))
        else:
            self._scale_by(by, divides=False)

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
        steps = [y for y in inner if y in self._varying and y is not self.matmul]
        is_pointwise = all(isinstance(y, Elementwise) for y in steps)
        if self.factor or None in constants.values() or not is_pointwise or x.dtype != jnp.float32:
            raise NoKernel(f"the scores go through {x.name or 'a function'}")

        scalars = {y: build.scalar(value, y.dtype) for y, value in constants.items()}
        score = build.operand(0, (), jnp.float32)
        later_scale = build.scalar(self.scale, jnp.float32)
        slope = _slope(x.inputs[0], self.matmul) if x.name == "tanh" else None
        if slope is None:
            replacements = scalars | {self.matmul: build.cast(score, self.matmul.dtype)}
            (result,) = graphs.substitute([x], replacements)
            self.modifier = Modifier(build.multiply(result, later_scale))
            self.scale = 1.0
        else:
            # `cap * tanh(slope * s)` is `cap * tanh(score / cap)`, where `score = cap * slope * s`.
            cap = self.scale
            inverse = build.scalar(1 / cap, jnp.float32)
            result = x.but(inputs=[build.multiply(score, inverse)], axes=())
            self.modifier = Modifier(build.multiply(result, later_scale), cap=cap)
            self.scale = cap * slope
        self._root = x

    def _scale_by(self, by: Term, *, divides: bool) -> None:
        number = affine.constant(by)
        if number is not None and 0 < number < math.inf:
            self.scale *= 1 / number if divides else number
        elif by.has(self._softmax.columns):
            raise NoKernel("the scores are multiplied by an array that varies with the key")
        else:
            old = self.factor or build.scalar(1, jnp.float32)
            apply = lax.div if divides else lax.mul
            self.factor = build.function(apply, old, build.cast(by, jnp.float32))

    def repeats_masks(self, weights: Term) -> bool:
        """Whether the weights are only made zero again, exactly where the scores were masked."""
        if weights.name != "select_n" or weights.inputs[2] is not self._softmax.weights:
            return False
        masked = set(_conditions_of(self._masks))
        return not self._biases and set(conjuncts(weights.inputs[0])) == masked

    def masks(self, roles: Roles, empty: float, *, is_zeroed: bool) -> Masks:
        """What hides keys, as a band alone if it can, or else with a mask, or else with a bias.

        Args:
            roles: The axes of the kernel's arrays.
            empty: What the user's code gives for a row of minus infinities.
            is_zeroed: Whether the weights are masked again after the softmax.
        """
        band = Band(roles)
        conditions = _conditions_of(self._masks)
        causal, window, arrays = _in_band(band, conditions)
        bias_fills = [_causal_fill(band, bias) for bias in self._biases]
        fills = {mask.fill for mask in self._masks if mask.conditions}
        weakest = max([*fills, *bias_fills], default=-math.inf)
        # A weak fill hides a key only while it outweighs any difference between two scores.
        limit = -weakest / 4 if _SURELY_HIDING < weakest <= _HIDING else math.inf
        if weakest <= _HIDING and not arrays:  # Each query sees its own key, so no row is empty.
            return Masks(bool(conditions or bias_fills), window, largest_score=limit)

        if not self._biases and len(fills) == 1:
            if is_zeroed:
                empty = 0.0
            elif fills != {-math.inf}:  # A row of equal finite scores gives the mean of the values.
                empty = 1.0
            if _may_leak(arrays, roles):
                limit = min(limit, SATURATING)
            mask = conjunction(arrays)
            return Masks(causal, window, mask, fill=weakest, empty=empty, largest_score=limit)

        if is_zeroed:
            raise NoKernel("the weights are masked again after the softmax")
        # Beside a bias, only minus infinity is sure to hide a key, if no later mask replaces it.
        final = list(itertools.takewhile(lambda mask: mask.fill == -math.inf, self._masks))
        hiding = _conditions_of(final)
        causal, window, beyond_band = _in_band(band, hiding)
        arrays = [x for x in conditions if x in beyond_band or x not in hiding]
        may_leak = _may_leak(arrays, roles)
        if may_leak and max(fills) > _SURELY_HIDING:
            raise NoKernel(f"a mask puts {max(fills):g} in the scores, which the bias might undo")
        has_causal_bias = len(final) == len(self._masks) and -math.inf in bias_fills
        return Masks(
            causal=causal or has_causal_bias,
            window=window,
            mask=conjunction(arrays),
            bias=self._without_matmul(),
            empty=empty,
            largest_score=SATURATING if may_leak else math.inf,
        )

    def _without_matmul(self) -> Term:
        """What the scores would be if they started as zeros."""

        def replace(old: Term, x: Term) -> Term:
            if old is self._root:
                return build.scalar(0, x.dtype)
            return x.but(axes=build.union(x.inputs)) if old in self._varying else x

        return graphs.rewrite([self._softmax.scores], replace)[0]


def _selected_mask(select: Term, index: int, later_scale: float) -> _MaskedScores:
    """Read `select_n(predicate, if_false, if_true)`, whose input at `index` is the scores."""
    predicate, if_false, if_true = select.inputs
    is_seen_if_true = index == 2
    fill = affine.constant(if_false if is_seen_if_true else if_true)
    if fill is None or not fill * later_scale <= _HIDING:
        raise NoKernel("a mask does not put a large negative number in the scores")
    is_seen = predicate if is_seen_if_true else build.elementwise(lax.not_p, predicate)
    return _MaskedScores(list(conjuncts(is_seen)), fill * later_scale)


def _conditions_of(masks: list[_MaskedScores]) -> list[Term]:
    return [x for mask in masks for x in mask.conditions]


def _may_leak(conditions: list[Term], roles: Roles) -> bool:
    """Whether a huge key could show through the kernel's mask.

    Keys that no query sees are made zero. Others are hidden by adding to their scores.
    """
    return any(x.has(roles.queries + roles.groups) for x in conditions)


def _in_band(band: Band, conditions: list[Term]) -> tuple[bool, int | None, list[Term]]:
    """Whether the conditions include a causal one, any window, and those that say more."""
    rest = [x for x in conditions if not band.is_causal(x)]
    if len(rest) == len(conditions):
        return False, None, rest
    widths, arrays = [], []
    for x in rest:
        width = band.window(x)
        if width is None:
            arrays.append(x)
        elif band.triangle(x)[0] != 1:  # A window that allows every earlier key says nothing.
            widths.append(width)
    return True, min(widths, default=None), arrays


def _causal_fill(band: Band, bias: _Bias) -> float:
    """What a bias adds to the scores of later keys, if it hides just those, or else 0."""
    below, above = band.triangle(bias.term)
    if below != 0 or above is None:
        return 0.0
    fill = above * bias.later_scale
    return fill if fill <= _HIDING else 0.0


def _slope(x: Term, matmul: Term) -> float | None:
    """The positive constant `c` for which `x` is `c * matmul`, if there is one."""
    if x is matmul:
        return 1.0
    if x.name == "convert_element_type" and x.is_float:
        return _slope(x.inputs[0], matmul)
    linear_sides = {"mul": (0, 1), "div": (0,)}.get(x.name, ())
    for side in linear_sides:
        by = affine.constant(x.inputs[1 - side])
        if by is None or not 0 < by < math.inf:
            continue
        slope = _slope(x.inputs[side], matmul)
        if slope:
            return slope * by if x.name == "mul" else slope / by
    return None


def _uncast(x: Term) -> Term:
    return x.inputs[0] if x.name == "convert_element_type" and x.inputs[0].is_float else x


def _roles(softmax: Softmax, q: Term, of_keys: Axes) -> Roles:
    """Any choice of the batch and the heads is right. This one seldom needs a transpose."""
    as_in_queries = dict.fromkeys([*q.axes, *softmax.row_axes])
    order = [axis for axis in as_in_queries if axis in softmax.row_axes]
    before_row = order[: order.index(softmax.row)]
    others = [axis for axis in order if axis is not softmax.row]
    shared = [axis for axis in others if axis in of_keys]

    heads = [axis for axis in shared if axis not in before_row]  # As in `[B, T, K, H]`.
    if not heads and len(shared) > 1:  # As in `[B, K, T, H]`.
        heads = shared[-1:]
    # An axis that the keys lack is a group of queries, unless it is the very first.
    outermost = before_row[:1]
    groups = [axis for axis in others if axis not in shared and axis not in outermost]
    batch = [axis for axis in others if axis not in heads and axis not in groups]
    return Roles(tuple(batch), tuple(heads), tuple(groups), (softmax.row,), (softmax.column,))
