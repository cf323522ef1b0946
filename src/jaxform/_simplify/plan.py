"""Finding the operations of one body that need not run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis import constants
from jaxform._analysis.matmuls import is_matmul

# Two of these are not one: they are barriers, or give something new each time.
_DISTINCT = frozenset({"copy", "empty", "empty2", "optimization_barrier", "rng_uniform"})


def _is_lossless(source: Any, target: Any) -> bool:
    """Whether every value of one dtype is a value of another."""
    if source == target or source == jnp.bool_:
        return True
    if jnp.issubdtype(source, jnp.integer):
        low, high = jnp.iinfo(source).min, jnp.iinfo(source).max
        if jnp.issubdtype(target, jnp.integer):
            return jnp.iinfo(target).min <= low and high <= jnp.iinfo(target).max
        return target in _IEEE and max(-low, high) <= 2 ** (jnp.finfo(target).nmant + 1)
    if source not in _IEEE or target not in _IEEE:
        return False
    narrow, wide = jnp.finfo(source), jnp.finfo(target)
    return narrow.nmant <= wide.nmant and narrow.nexp <= wide.nexp


_IEEE = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def _param_key(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_param_key, value))
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _is_repeatable(op: Op) -> bool:
    return (
        not op.effects
        and op.primitive.name not in _DISTINCT
        and op.kind != "checkpoint"
        and all(_is_repeatable(inner) for body in op.bodies for inner in body.ops)
    )


class Simplification:
    """How to run a body with less work.

    Attributes:
        ops: The operations that must run.
        values: The variables that are constants.
    """

    def __init__(self, body: Body) -> None:
        self.values = dict(body.constants)
        self._same: dict[Var, Any] = {}  # The earlier atom that each replaced variable equals.
        self._casts: dict[Var, Any] = {}  # The operand of each lossless cast.
        self._seen: dict[Hashable, Op] = {}
        # A donated array is deleted, so it must not be one that something else reads.
        self._donated = {
            v
            for op in body.ops
            for v, is_donated in zip(op.inputs, op.params.get("donated_invars", ()), strict=False)
            if is_donated and type(v) is not Literal
        }
        kept = [op for op in body.ops if not self._replace(op)]
        live = {v for v in map(self.resolve, body.outputs) if type(v) is not Literal}
        self.ops: list[Op] = []
        for op in reversed(kept):
            if op.effects or live.intersection(op.outputs):
                self.ops.append(op)
                live.update(v for v in map(self.resolve, op.inputs) if type(v) is not Literal)
        self.ops.reverse()

    def resolve(self, atom: Var | Literal) -> Any:
        return atom if type(atom) is Literal else self._same.get(atom, atom)

    def _constant(self, atom: Var | Literal) -> Any:
        """The value of a small constant, or None."""
        value = atom.val if type(atom) is Literal else self.values.get(atom)
        is_known = value is not None and not isinstance(value, jax.core.Tracer)
        return value if is_known and constants.is_small(atom.aval) else None

    def _replace(self, op: Op) -> bool:
        """Find an operation's results without running it, if that can be done."""
        if self._donated.intersection(op.outputs):
            return False
        atoms = [*map(self.resolve, op.inputs)]
        if op.primitive.name == "convert_element_type" and self._replace_cast(op, *atoms):
            return True
        known = [*map(self._constant, atoms)]
        operands = (
            (id(v) if x is None else constants.key_of(x, v.aval))
            for v, x in zip(atoms, known, strict=True)
        )
        # Other transforms treat a product by its scope, as `autocast` does.
        scope = op.local_scope if op.bodies or is_matmul(op) else None
        params = tuple((name, _param_key(value)) for name, value in op.params.items())
        first = self._seen.setdefault((op.primitive, params, op.settings, scope, *operands), op)
        if first is not op and _is_repeatable(op):
            self._same.update(zip(op.outputs, first.outputs, strict=True))
            return True
        if all(x is not None for x in known) and (results := constants.fold(op, known)):
            self.values.update(zip(op.outputs, results, strict=True))
            return True
        return False

    def _replace_cast(self, op: Op, operand: Any) -> bool:
        (result,), origin = op.outputs, operand
        while origin is not None and (type(origin) is Literal or origin not in self._donated):
            if origin.aval == result.aval:
                self._same[result] = origin
                return True
            origin = None if type(origin) is Literal else self._casts.get(origin)
        if _is_lossless(operand.aval.dtype, result.aval.dtype):
            self._casts[result] = operand
        return False
