"""Which operation of a body makes each variable, and which ones read it."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis.matmuls import is_matmul


class Uses:
    """Operations are given by index. One past the last stands for the body's results."""

    def __init__(self, body: Body) -> None:
        self._ops = body.ops
        self._makers = {v: op for op in body.ops for v in op.outputs}
        self._readers: dict[Var, list[int]] = {}
        for i, atoms in enumerate([*(op.inputs for op in body.ops), body.outputs]):
            for v in atoms:
                if type(v) is not Literal:
                    self._readers.setdefault(v, []).append(i)

    def maker(self, atom: Var | Literal) -> Op | None:
        return None if type(atom) is Literal else self._makers.get(atom)

    def readers(self, var: Var) -> Sequence[int]:
        return self._readers.get(var, ())

    def matmuls(self, atom: Var | Literal) -> int:
        """How many matmuls read it."""
        readers = () if type(atom) is Literal else self.readers(atom)
        return sum(i < len(self._ops) and is_matmul(self._ops[i]) for i in readers)
