"""Finding the small matmuls that choose what happens next, such as a mixture's router.

Rounding one makes some tokens choose differently, which is a large error for a small saving.
"""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence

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
# The share of all the work that routers may have. A choice among more options than any codebook
# has is a language model's head, whose weights take much of the time to decode a token.
_SHARE, _SHARE_OF_A_HEAD, _MOST_CODES = 1 / 8, 1 / 50, 2**14


class _RouterScores(Facts):
    def transfer(self, op: Op, operands: Bits) -> Sequence[int]:
        name, facts = op.primitive.name, union(operands)
        if is_matmul(op):
            return [_ACTIVATION]
        is_extreme = name in _EXTREMES or (name in families.MOVES and facts & _EXTREME)
        return [facts & _ACTIVATION | _EXTREME * bool(is_extreme)] * len(op.outputs)


class _ExpertChoices(Demands):
    def of_unwired(self, body: Body) -> int:
        return _LIVE

    def transfer(self, body: Body, index: int, results: Bits, facts: Bits) -> Sequence[int]:
        op, demand = body.ops[index], union(results)
        if not (demand & _LIVE or op.effects):
            return ()
        return [bits | _LIVE for bits in self._of_operands(op, facts, demand)]

    def _of_operands(self, op: Op, facts: Bits, demand: int) -> Sequence[int]:
        name, is_float = op.primitive.name, [_is_float(type_) for type_ in op.in_types]
        if is_matmul(op):
            return [_SELECTS] * len(facts)
        if summary.code_of(op):
            return [_SELECTS * (name == "cond" and i == 0) for i in range(len(facts))]
        passed, is_discrete = demand & ~_SELECTS, not all(map(_is_float, op.out_types))
        if demand & _SELECTS and is_discrete and any(is_float):
            is_ranking = name in families.RANKINGS or union(facts) & _EXTREME
            passed |= _RANKED if is_ranking else _THRESHOLDED * (name in families.COMPARISONS)
        is_kept = is_discrete or name in _KEEPS_A_SELECTION
        selects = demand & _SELECTS if is_kept or name == "mul" else 0
        demands = [passed | selects if x else selects for x in is_float]
        if name == "mul":  # A mask may select by multiplying an activation.
            return [
                bits | _SELECTS * (facts[1 - i] & _ACTIVATION) for i, bits in enumerate(demands)
            ]
        if name in _INDEXED and not is_discrete:
            return [bits | _SELECTS * (not x) for bits, x in zip(demands, is_float, strict=True)]
        return demands


_SCORES = _RouterScores()
_CHOICES = _ExpertChoices(_SCORES)


def _is_float(type_: ShapedArray) -> bool:
    return has_kind(type_, jnp.inexact)


def find(program: Body) -> frozenset[str]:
    """The `Op.key` of each router. Matmuls of one shape are chosen or left together."""
    if not summary.of_body(program).has_ranking:
        return frozenset()
    edges = (0,) * len(program.inputs), (_LIVE,) * len(program.outputs)
    total, choosers = _total_work(program), collections.defaultdict[Hashable, dict[str, int]](dict)
    options: dict[Hashable, int] = {}
    for op, demand, trips in _matmuls(program, *edges, trips=1):
        work = trips * _work(op)
        if is_matmul(op) and (demand & _RANKED or (demand & _THRESHOLDED and _is_gate(op))):
            choosers[op.in_types][op.key] = work
            options[op.in_types] = math.prod(
                n for n in op.out_types[0].shape[-1:] if type(n) is int
            )
    chosen: dict[str, int] = {}
    for key, each in sorted(choosers.items(), key=lambda item: sum(item[1].values())):
        share = _SHARE if options[key] <= _MOST_CODES else _SHARE_OF_A_HEAD
        if sum((chosen | each).values()) <= share * total:
            chosen |= each
    return frozenset(chosen)


def _matmuls(body: Body, inputs: Bits, outputs: Bits, trips: int) -> Iterator[tuple[Op, int, int]]:
    """Each matmul that may be a router, with the demands on its result and how often it runs."""
    facts, demands = _SCORES.solve(body, inputs), _CHOICES.solve(body, outputs, inputs)
    for op in body.ops:
        results = read(demands, op.outputs)
        if matmul_ids.has_id(op):
            yield op, union(results), trips
        for inner in matmul_ids.bodies(op):
            operands = _SCORES.at_any_step(op, read(facts, op.inputs))
            wanted = _CHOICES.of_outputs(inner, _CHOICES.at_any_step(op, results, operands))
            if summary.of_body(inner).has_ranking or union(wanted) & (_RANKED | _THRESHOLDED):
                given = _SCORES.of_inputs(inner, operands)
                yield from _matmuls(inner, given, wanted, trips * _trips(inner))


def _trips(body: Body) -> int:
    return body.trips if isinstance(body.trips, int) else 1


def _work(op: Op) -> int:
    if is_matmul(op):
        terms = contracted_size(op)
        return size(op.out_types[0]) * (terms if isinstance(terms, int) else 1024)
    return sum(_trips(body) * _total_work(body) for body in summary.code_of(op))


_WORK: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _total_work(body: Body) -> int:
    if body.jaxpr not in _WORK:
        _WORK[body.jaxpr] = sum(map(_work, body.ops))
    return _WORK[body.jaxpr]


def _is_gate(op: Op) -> bool:
    """Whether it gives one number for each token. A wider result is an activation's input."""
    return min(map(size, op.in_types[:2])) == contracted_size(op)
