"""Properties of a body that follow from its equations alone, whatever its inputs are."""

from __future__ import annotations

import weakref

from jax.extend.core import Literal, Var

from jaxform import Body, Op

from . import summary


class Structure:
    """They are cached for each jaxpr, and hold no `Op`, which would keep that jaxpr alive.

    Attributes:
        branch_indices: The variables that choose a branch of a `cond`.
        grams: The results of matmuls of an array with itself or with its transpose.
    """

    def __init__(self, body: Body) -> None:
        chosen = (op.inputs[0] for op in body.ops if op.kind == "branch")
        self.branch_indices = {v for v in chosen if type(v) is not Literal}
        self.grams = _grams(body)
        self._first_matmul = _first_matmuls(body)

    def has_fed_a_matmul(self, var: Var, index: int) -> bool:
        """Whether a variable has gone into a matmul before the operation at `index`."""
        return self._first_matmul.get(var, index) < index

    def is_residual(self, op: Op, index: int) -> bool:
        """Whether an addition updates a stream: a value that has already fed a matmul."""
        return len(op.inputs) == 2 and any(
            type(v) is not Literal
            and v.aval.shape == op.out_types[0].shape
            and self.has_fed_a_matmul(v, index)
            for v in op.inputs
        )


def _first_matmuls(body: Body) -> dict[Var, int]:
    """For each variable, the index of the first matmul that it reaches, but not by a softmax."""
    first_matmul: dict[Var, int] = {}
    summaries = summary.of_ops(body)
    for index, op in reversed(list(enumerate(body.ops))):
        reached = [first_matmul[v] for v in op.outputs if v in first_matmul]
        if summaries[index].matmuls:
            first = index
        elif reached and not summaries[index].has_exponential:
            first = min(reached)
        else:
            continue
        for v in op.inputs:
            if type(v) is not Literal:
                first_matmul[v] = min(first, first_matmul.get(v, first))
    return first_matmul


def _grams(body: Body) -> set[Var]:
    transposed = {
        op.outputs[0]: op.inputs[0] for op in body.ops if op.primitive.name == "transpose"
    }
    grams = set()
    for op in body.ops:
        if op.primitive.name == "dot_general":
            lhs, rhs = (v if type(v) is Literal else transposed.get(v, v) for v in op.inputs)
            if lhs is rhs:
                grams.add(op.outputs[0])
    return grams


_KNOWN: weakref.WeakKeyDictionary[object, Structure] = weakref.WeakKeyDictionary()


def of(body: Body) -> Structure:
    if body.jaxpr not in _KNOWN:
        _KNOWN[body.jaxpr] = Structure(body)
    return _KNOWN[body.jaxpr]
