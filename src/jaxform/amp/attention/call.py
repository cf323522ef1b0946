"""Attention in the terms of a kernel: its operands, a scale, a band, a mask and a bias."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxform._fuse.terms import graphs
from jaxform._fuse.terms.model import Elementwise, Scalar, Term
from jaxform._fuse.terms.named_axes import Axes, Layout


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


class Candidate(NamedTuple):
    """A form that a mask may turn out to have when the program runs."""

    causal: bool
    window: int | None
    is_packed: bool


class Masks(NamedTuple):
    """What hides keys. Without a bias, a score is minus infinity where the mask is false.

    Attributes:
        causal: Whether query i also sees only keys 0 to i.
        window: If so, how many of the last of those it sees.
        fill: Without a bias, what the user's code has in place of a hidden score.
        empty: A row that sees no key gives the mean of the values times this.
        largest_score: The kernel hides keys in its own ways, which give what the user's code does
            only while no score has a larger magnitude than this, or is NaN.
        candidates: The forms that are worth testing for, since they need no mask array.
        needed: The queries whose results matter, if not all do.
    """

    causal: bool
    window: int | None = None
    mask: Term | None = None
    bias: Term | None = None
    fill: float = -math.inf
    empty: float = 0.0
    largest_score: float = math.inf
    candidates: tuple[Candidate, ...] = ()
    needed: Term | None = None

    @property
    def arrays(self) -> list[Term]:
        return [x for x in (self.mask, self.bias) if x is not None]


@dataclasses.dataclass(frozen=True)
class Modifier:
    """A function of each score alone.

    Attributes:
        result: An elementwise term of one operand, which has no axes.
        cap: If the function is `cap * tanh(score / cap)`, that number.
    """

    result: Term
    cap: float | None = None

    def __call__(self, scores: Array) -> Array:
        values: dict[Term, Array] = {}
        for x in graphs.in_order([self.result]):
            match x:
                case Elementwise() if x.name == "sub" and isinstance(x.inputs[0], Scalar):
                    # cuDNN takes no constant as the first operand of a subtraction.
                    values[x] = -values[x.inputs[1]] + values[x.inputs[0]]
                case Elementwise():
                    values[x] = x.equation.bind(*(values[y] for y in x.inputs))[x.result]
                case Scalar():
                    values[x] = jnp.full(scores.shape, x.value)
                case _:
                    values[x] = scores
        return values[self.result]


@dataclasses.dataclass(frozen=True)
class Call:
    """Attention whose scores are `where(mask, modifier(scale * dot(factor * q, k)), 0) + bias`.

    Attributes:
        features: The axes that the queries and keys are multiplied over.
        channels: The values' own axes.
        needs_lse: Whether the result is rescaled by each row's log-sum-exp, as with a sink.
    """

    q: Term
    k: Term
    v: Term
    roles: Roles
    features: Axes
    channels: Axes
    scale: float
    factor: Term | None
    modifier: Modifier | None
    masks: Masks
    needs_lse: bool
