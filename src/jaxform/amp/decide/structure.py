"""What can be told of a body from its own wiring, whatever it is applied to."""

from __future__ import annotations

import weakref

from jax.extend.core import Literal, Var

from jaxform import Body, Op

from .. import contents


class Structure:
    """It holds no operation, so it does not keep the body alive.

    Attributes:
        branch_indices: The variables that choose a branch of a `cond`.
    """

    def __init__(self, body: Body) -> None:
        chosen = (op.inputs[0] for op in body.ops if op.kind == "branch")
        self.branch_indices = {v for v in chosen if type(v) is not Literal}
        # For each variable, the first product that it reaches other than through a softmax.
        self._feeds: dict[Var, int] = {}
        held = contents.of_ops(body)
        for index, op in reversed(list(enumerate(body.ops))):
            later = [self._feeds[v] for v in op.outputs if v in self._feeds]
            if held[index].products or (later and not held[index].exponential):
                first = index if held[index].products else min(later)
                for v in op.inputs:
                    if type(v) is not Literal:
                        self._feeds[v] = min(first, self._feeds.get(v, first))

    def has_fed_a_product(self, var: Var, index: int) -> bool:
        """Whether a variable has gone into a product before the operation at `index`."""
        return self._feeds.get(var, index) < index

    def is_residual(self, op: Op, index: int) -> bool:
        """Whether an addition updates a stream: a value that has already fed a product."""
        return len(op.inputs) == 2 and any(
            type(v) is not Literal
            and v.aval.shape == op.out_types[0].shape
            and self.has_fed_a_product(v, index)
            for v in op.inputs
        )


_KNOWN: weakref.WeakKeyDictionary[object, Structure] = weakref.WeakKeyDictionary()


def of(body: Body) -> Structure:
    if body.jaxpr not in _KNOWN:
        _KNOWN[body.jaxpr] = Structure(body)
    return _KNOWN[body.jaxpr]
