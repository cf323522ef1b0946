"""Finding the small matmuls that choose what happens next, such as a mixture's router.

Rounding one makes some tokens choose differently, which is a large error for a small saving.

A backward analysis starts where an index or a mask selects data. From the bottom up:

    scores = x @ w                  Its result is ranked, so this is a router.
    expert = argmax(scores, -1)     `scores` is _RANKED.
    y = outputs[expert]             `expert` _SELECTS.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from jaxform import Body, Op
from jaxform._analysis import families, linearity, primitives
from jaxform._analysis.matmuls import contracted_size, is_matmul, size

from . import matmul_ids, summary
from .bits import Bits, Demands, Facts, read, union
from .origins import has_kind

# Facts.
_ACTIVATION = 1  # A matmul's result has gone into it.
_EXTREME = 2  # It is one of the largest or smallest of some values.
# Demands.
_SELECTS = 1  # If it is an index or a mask, it selects data or a branch.
_RANKED = 2  # Its order decides such an index or mask.
_THRESHOLDED = 4  # So does the side of a threshold that it is on.
_LIVE = 8  # A result or an effect depends on it. Dead code, which `grad` leaves, chooses nothing.

_EXTREMES = primitives.names("approx_top_k reduce_max reduce_min sort top_k")
_INDEXED = primitives.SCATTERS | primitives.names(
    "cond dynamic_slice dynamic_update_slice gather ragged_all_to_all scatter select_n"
)
_KEEPS_A_SELECTION = linearity.ADDITIVE - families.COMPLEX
# The share of all the work that routers may have.
_SHARE = 1 / 8
# A choice among more options than any codebook has is a language model's head. It gets a smaller
# share, because its weights take much of the time to decode a token.
_MOST_CODES = 2**14
_SHARE_OF_A_HEAD = 1 / 50
# A guess at the length of a sum over a symbolic dimension.
_SYMBOLIC_TERMS = 1024


class _RouterScores(Facts):
    def transfer(self, op: Op, operands: Bits) -> Sequence[int]:
        name, facts = op.primitive.name, union(operands)
        if is_matmul(op):
            return [_ACTIVATION]
        result = facts & _ACTIVATION
        if name in _EXTREMES or (name in families.MOVES and facts & _EXTREME):
            result |= _EXTREME
        return [result] * len(op.outputs)


class _ExpertChoices(Demands):
    def of_unwired(self, body: Body) -> int:
        return _LIVE

    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        op, demand = body.ops[index], union(results)
        if not (demand & _LIVE or op.effects):
            return ()
        return [bits | _LIVE for bits in self._of_operands(op, facts, demand)]

    def _of_operands(self, op: Op, facts: Bits, demand: int) -> Sequence[int]:
        name = op.primitive.name
        if is_matmul(op):  # A one-hot operand selects rows of the other.
            return [_SELECTS] * len(facts)
        if summary.code_of(op):
            demands = [0] * len(facts)
            if name == "cond":
                demands[0] = _SELECTS
            return demands

        is_float = [_is_float(type_) for type_ in op.in_types]
        is_discrete = not all(map(_is_float, op.out_types))
        of_floats = demand & ~_SELECTS
        if demand & _SELECTS and is_discrete and any(is_float):  # Here floats become a choice.
            if name in families.RANKINGS or union(facts) & _EXTREME:
                of_floats |= _RANKED
            elif name in families.COMPARISONS:
                of_floats |= _THRESHOLDED
        keeps_selection = is_discrete or name in _KEEPS_A_SELECTION or name == "mul"
        of_all = demand & _SELECTS if keeps_selection else 0

        demands = []
        for i in range(len(facts)):
            bits = of_all | of_floats if is_float[i] else of_all
            masks_an_activation = name == "mul" and facts[1 - i] & _ACTIVATION
            indexes_floats = name in _INDEXED and not is_discrete and not is_float[i]
            if masks_an_activation or indexes_floats:
                bits |= _SELECTS
            demands.append(bits)
        return demands


_SCORES = _RouterScores()
_CHOICES = _ExpertChoices(_SCORES)


def _is_float(type_: ShapedArray) -> bool:
    return has_kind(type_, jnp.inexact)


@dataclasses.dataclass
class _Candidates:
    """The matmuls of one shape that make a choice.

    Attributes:
        options: How many things each chooses among.
        work: That of each matmul, by its `Op.key`.
    """

    options: int = 0
    work: dict[str, int] = dataclasses.field(default_factory=dict)


def find(program: Body) -> frozenset[str]:
    """The `Op.key` of each router. Matmuls of one shape are chosen or left together."""
    if not summary.of_body(program).has_ranking:
        return frozenset()
    total = _total_work(program)
    cheapest_first = sorted(_candidates(program), key=lambda each: sum(each.work.values()))
    chosen: dict[str, int] = {}
    for candidates in cheapest_first:
        share = _SHARE if candidates.options <= _MOST_CODES else _SHARE_OF_A_HEAD
        with_these = chosen | candidates.work
        if sum(with_these.values()) <= share * total:
            chosen = with_these
    return frozenset(chosen)


def _candidates(program: Body) -> Iterable[_Candidates]:
    inputs = (0,) * len(program.inputs)
    outputs = (_LIVE,) * len(program.outputs)
    by_shape = collections.defaultdict[Hashable, _Candidates](_Candidates)
    for op, demand, trips in _matmuls(program, inputs, outputs, trips=1):
        if is_matmul(op) and (demand & _RANKED or (demand & _THRESHOLDED and _is_gate(op))):
            last_axis = op.out_types[0].shape[-1:]
            candidates = by_shape[op.in_types]
            candidates.options = math.prod(n for n in last_axis if type(n) is int)
            candidates.work[op.key] = trips * _work(op)
    return by_shape.values()


def _matmuls(body: Body, inputs: Bits, outputs: Bits, trips: int) -> Iterator[tuple[Op, int, int]]:
    """Each matmul that may be a router, with the demands on its result and how often it runs."""
    facts = _SCORES.solve(body, inputs)
    demands = _CHOICES.solve(body, outputs, inputs)
    for op in body.ops:
        results = read(demands, op.outputs)
        if matmul_ids.has_id(op):
            yield op, union(results), trips
        for inner in matmul_ids.bodies(op):
            operands = _SCORES.at_any_step(op, read(facts, op.inputs))
            inner_outputs = _CHOICES.of_outputs(inner, _CHOICES.at_any_step(op, results, operands))
            feeds_a_choice = union(inner_outputs) & (_RANKED | _THRESHOLDED)
            if summary.of_body(inner).has_ranking or feeds_a_choice:
                inner_inputs = _SCORES.of_inputs(inner, operands)
                yield from _matmuls(inner, inner_inputs, inner_outputs, trips * _trips(inner))


def _trips(body: Body) -> int:
    return body.trips if isinstance(body.trips, int) else 1


def _work(op: Op) -> int:
    if is_matmul(op):
        terms = contracted_size(op)
        return size(op.out_types[0]) * (terms if isinstance(terms, int) else _SYMBOLIC_TERMS)
    return sum(_trips(body) * _total_work(body) for body in summary.code_of(op))


_WORK: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _total_work(body: Body) -> int:
    if body.jaxpr not in _WORK:
        _WORK[body.jaxpr] = sum(map(_work, body.ops))
    return _WORK[body.jaxpr]


def _is_gate(op: Op) -> bool:
    """Whether it gives one number for each token. A wider result is an activation's input."""
    return min(map(size, op.in_types[:2])) == contracted_size(op)
