"""What each value of a program is made from, and what it is used for."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._common.primitives import FACTORISATIONS

from .. import contents, kinds
from ..contents import code_of
from .dataflow import Bits, Dataflow, union

# Facts.
VARIES = 1  # It is not a constant.
DERIVED = 2  # It is an activation: a product's result has gone into it.
FRESH = 4  # It is a product's result after only steps whose derivatives need no stored value.
TANGENT = 8  # It is linear in the tangents of a derivative rule, so JAX may transpose it.
# The higher bits are the patterns that match the path of the argument that supplies it.
PATTERNS_SHIFT = 4
_PATTERNS = -1 << PATTERNS_SHIFT

# Demands.
EXACT = 1  # It is cast to an integer or factorised.
LOGIT = 2  # Its differences count, however large it is.
SUMMED = 4  # It is added up along an axis.


def size(type_: Any) -> int:
    """The number of elements, with a guess for each symbolic dimension."""
    return math.prod(d if isinstance(d, int) else 1024 for d in getattr(type_, "shape", ()))


def _is(type_: Any, kind: Any) -> bool:
    return hasattr(type_, "dtype") and jnp.issubdtype(type_.dtype, kind)


def _stays_fresh(name: str, operands: Bits) -> bool:
    if name in kinds.SCALINGS:
        return not operands[1] & VARIES or (name == "mul" and not operands[0] & VARIES)
    if name == "select_n":
        return not operands[0] & DERIVED
    return name in kinds.MOVES or name in kinds.ADDITIONS


def _patterns_passed(op: Op, operands: Bits) -> int:
    """A weight is followed while it is being prepared, and not into the activations."""
    name, given = op.primitive.name, union(operands)
    if name not in kinds.ARITHMETIC or (name == "gather" and op.in_types[0].ndim == 2):
        return 0  # Rows looked up in a table are activations.
    if not given & DERIVED:
        return given & _PATTERNS
    # A matrix may have a product added to it, as a low-rank update.
    shape = op.out_types[0].shape
    matrices = (
        facts
        for facts, type_ in zip(operands, op.in_types, strict=True)
        if name in kinds.MOVES or (type_.shape == shape and sum(d != 1 for d in shape) > 1)
    )
    return union(matrices) & _PATTERNS


def _is_far_bound(atom: Any) -> bool:
    """Whether this is a limit that guards against overflow, and not the corner of a ReLU."""
    return type(atom) is Literal and not atom.aval.shape and abs(atom.val) > 16


class Analysis(Dataflow):
    def __init__(self) -> None:
        super().__init__()
        self._feeds: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()

    def unknown_fact(self, body: Body, operands: Bits) -> int:
        # A rule's residuals are taken to come from the same arguments as the call's operands.
        inherited = union(operands) & (_PATTERNS | TANGENT)
        return VARIES | inherited | (TANGENT if operands and body.role == "jvp" else 0)

    def unknown_demand(self, body: Body) -> int:
        return 0 if body.role == "fwd" else LOGIT

    def forward(self, op: Op, operands: Bits) -> Sequence[int]:
        name, given = op.primitive.name, union(operands)
        if contents.factors(op):
            made = VARIES | DERIVED | FRESH | given & TANGENT
            return [VARIES if _is(t, jnp.integer) else made for t in op.out_types]
        facts = given & (VARIES | DERIVED | TANGENT)
        if given & FRESH and _stays_fresh(name, operands):
            facts |= FRESH
        if given & _PATTERNS:
            facts |= _patterns_passed(op, operands)
        if code_of(op) or op.effects:
            facts |= VARIES
        # An index is no activation: a mask made of sampled tokens is still a mask.
        return [facts & VARIES if _is(t, jnp.integer) else facts for t in op.out_types]

    def backward(self, body: Body, index: int, facts: Bits, demand: int) -> Sequence[int]:
        op = body.ops[index]
        name = op.primitive.name
        if factors := contents.factors(op):  # Any other floats are added to its logits.
            return [0] * factors + [LOGIT * _is(t, jnp.floating) for t in op.in_types[factors:]]
        if name in FACTORISATIONS or name == "linear_solve" or op.name in ("det", "_det"):
            return [EXACT] * len(facts)
        if name == "custom_linear_solve":  # The operator, but not the right-hand side.
            return [EXACT] * sum(op.params["const_lengths"])
        if name == "triangular_solve":
            return [EXACT]
        if name == "convert_element_type" and _is(op.out_types[0], jnp.integer):
            return [EXACT if _is(op.in_types[0], jnp.floating) else 0]
        common = demand & EXACT if name in kinds.ARITHMETIC else 0
        if name in kinds.SUMS:
            common |= SUMMED
        elif name in kinds.MOVES or name in kinds.ADDITIONS or name in ("mul", "select_n"):
            common |= demand & SUMMED
        elif name in kinds.RANKINGS or (name in kinds.EXPONENTIALS and demand & SUMMED):
            common |= LOGIT
        logits = self._logits(body, index, facts) if demand & LOGIT else ()
        return [
            common | (LOGIT if i in logits else 0) if _is(type_, jnp.inexact) else 0
            for i, type_ in enumerate(op.in_types)
        ]

    def _logits(self, body: Body, index: int, facts: Bits) -> Sequence[int]:
        """Which operands are logits, given that the result is."""
        op = body.ops[index]
        name, everything = op.primitive.name, range(len(facts))
        if name in kinds.SCALINGS:
            sizes = [*map(size, op.in_types)]
            scaled = [i for i in (0, 1) if not facts[1 - i] & DERIVED or sizes[1 - i] < sizes[i]]
            return [i for i in scaled if name == "mul" or i == 0]
        if name == "select_n":  # A mask, unless an activation chooses, as in a leaky ReLU.
            return () if facts[0] & DERIVED else everything
        if name in ("max", "min"):
            return everything if any(map(_is_far_bound, op.inputs)) else ()
        if name in kinds.ADDITIONS:
            return () if self._is_residual(body, index) else everything
        return everything if name in kinds.MOVES else ()

    def _is_residual(self, body: Body, index: int) -> bool:
        """Whether an addition updates a stream: a value that has already fed a product."""
        op = body.ops[index]
        return len(op.inputs) == 2 and any(
            type(v) is not Literal
            and v.aval.shape == op.out_types[0].shape
            and self.has_fed_a_product(body, v, index)
            for v in op.inputs
        )

    def has_fed_a_product(self, body: Body, var: Var, index: int) -> bool:
        """Whether a variable has gone into a product before `body.ops[index]`."""
        return self._first_product_fed(body).get(var, index) < index

    def _first_product_fed(self, body: Body) -> dict[Any, int]:
        """For each variable, the first product that it reaches other than through a softmax."""
        if body.jaxpr not in self._feeds:
            feeds: dict[Any, int] = {}
            held = contents.of_ops(body)
            for index, op in reversed(list(enumerate(body.ops))):
                later = [feeds[v] for v in op.outputs if v in feeds]
                if held[index].products or (later and not held[index].exponential):
                    first = index if held[index].products else min(later)
                    for v in op.inputs:
                        if type(v) is not Literal:
                            feeds[v] = min(first, feeds.get(v, first))
            self._feeds[body.jaxpr] = feeds
        return self._feeds[body.jaxpr]


ANALYSIS = Analysis()
