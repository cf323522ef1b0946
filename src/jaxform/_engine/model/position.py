"""Where a body lies in a whole program: its operations' keys, and the arguments that they read."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxform._compat import jaxprs

Paths = tuple[str | None, ...]

# Each result holds the first operand's numbers, or some of them, perhaps in another dtype.
_VIEWS = frozenset(
    "all_gather broadcast_in_dim convert_element_type copy device_put dynamic_slice name pvary "
    "reshape reshard rev sharding_constraint slice split squeeze stage stop_gradient transpose "
    "unstack".split()
)


class Position:
    """It is worked out only when a rule asks.

    Args:
        jaxpr: The body's code.
        prefix: Gives the start of its operations' keys, or None if they have none.
        paths: Gives the path of the argument that supplies each of its inputs.
    """

    def __init__(
        self, jaxpr: Jaxpr, prefix: Callable[[], str | None], paths: Callable[[], Paths]
    ) -> None:
        self._jaxpr, self._prefix, self._paths = jaxpr, prefix, paths

    def of(self, jaxpr: Jaxpr) -> Position:
        """That of other code in this body's place."""
        return Position(jaxpr, self._prefix, self._paths)

    @functools.cached_property
    def key(self) -> str | None:
        return self._prefix()

    @functools.cached_property
    def paths(self) -> Paths:
        return self._paths()

    def key_of(self, eqn: JaxprEqn) -> str | None:
        label = _labels(self._jaxpr).get(id(eqn.outvars))
        return None if self.key is None or label is None else self.key + label

    def paths_of(self, atoms: Sequence[Var | Literal]) -> Paths:
        indices = (input_behind(self._jaxpr, atom) for atom in atoms)
        return tuple(None if i is None else self.paths[i] for i in indices)


_LABELS: weakref.WeakKeyDictionary[Jaxpr, dict[int, str]] = weakref.WeakKeyDictionary()
_INPUTS: weakref.WeakKeyDictionary[Jaxpr, dict[Var, int]] = weakref.WeakKeyDictionary()


def _labels(jaxpr: Jaxpr) -> dict[int, str]:
    """By the `id` of each equation's list of results, which a changed copy of it shares."""
    if jaxpr not in _LABELS:
        counts, labels = collections.Counter[str](), {}
        for eqn in jaxprs.parts(jaxpr).eqns:
            labels[id(eqn.outvars)] = f"{eqn.primitive.name}#{counts[eqn.primitive.name]}"
            counts[eqn.primitive.name] += 1
        _LABELS[jaxpr] = labels
    return _LABELS[jaxpr]


def input_behind(jaxpr: Jaxpr, atom: Var | Literal) -> int | None:
    """The index of the input that a variable is a view of, if it is one."""
    if jaxpr not in _INPUTS:
        parts = jaxprs.parts(jaxpr)
        table = {v: i for i, v in enumerate(parts.inputs)}
        for eqn in parts.eqns:
            for var, operand in zip(eqn.outvars, _viewed(eqn), strict=False):
                if operand is not None and type(source := eqn.invars[operand]) is not Literal:
                    table.update({var: table[source]} if source in table else {})
        _INPUTS[jaxpr] = table
    return None if isinstance(atom, Literal) else _INPUTS[jaxpr].get(atom)


def _viewed(eqn: JaxprEqn) -> Sequence[int | None]:
    """For each result, the operand that it is a view of."""
    name = eqn.primitive.name
    if name in ("jit", "remat2"):
        inner = eqn.params["jaxpr"]
        return [input_behind(inner, atom) for atom in jaxprs.parts(inner).outputs]
    if name == "device_put":
        return range(len(eqn.outvars))
    return [0] * len(eqn.outvars) if name in _VIEWS else ()
