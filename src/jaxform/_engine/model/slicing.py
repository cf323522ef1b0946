"""Proving that a row of a box's array is the box of that row of some of its leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import Jaxpr, Literal, Var

from jaxform._compat import fingerprints, jaxprs

from .box import Box, is_leafwise, materialize
from .forms import Form

_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"


def by_rows(box: Box) -> tuple[Box, Sequence[bool]] | None:
    """The box to scan over, and which of its leaves have rows. The steps share the others."""
    form = Form.of(box)
    sliced = (True,) * form.size if is_leafwise(box) else _proved(form, jaxprs.trace_context())
    if sliced is None:
        return None
    return form.tree.unflatten(_shared(jax.tree.leaves(box), sliced, box.type.ndim)), sliced


def is_stack(box: Box) -> bool:
    """Whether a box whose leaves have been stacked stands for the stack of the arrays."""
    sliced = _proved(Form.of(box), jaxprs.trace_context())
    return sliced is not None and all(sliced)


def _shared(leaves: Sequence[jax.Array], sliced: Sequence[bool], rank: int) -> list[jax.Array]:
    """A shared leaf loses a first axis that it only broadcasts along."""
    return [
        x.reshape(x.shape[1:])
        if not is_sliced and jax.typeof(x).ndim == rank and len(x) == 1
        else x
        for x, is_sliced in zip(leaves, sliced, strict=True)
    ]


@functools.lru_cache(maxsize=1024)
def _proved(form: Form, settings: Hashable) -> tuple[bool, ...] | None:
    """Mapping `materialize` over the rows must give the same program as it does on the whole."""

    def traced(fn: Callable[..., jax.Array]) -> tuple[Hashable, set[int]]:
        info, read = jaxprs.describe_function("materialize"), set[int]()
        jaxpr, consts = jaxprs.trace(lambda *leaves: [fn(*leaves)], form.types, info)
        inputs: list[Hashable] = [*(("constant", id(x)) for x in consts), *range(form.size)]
        programs.append((jaxpr, consts))
        return _expressions(jaxpr, inputs, numbers, read)[0], read

    def whole(*leaves: jax.Array) -> jax.Array:
        return materialize(form.take(iter(leaves)))

    def mapped(sliced: Sequence[bool], *leaves: jax.Array) -> jax.Array:
        axes = [0 if is_sliced else None for is_sliced in sliced]
        return jax.vmap(whole, tuple(axes))(*_shared(leaves, sliced, len(shape)))

    numbers: dict[Hashable, int] = {}
    programs: list[tuple[Jaxpr, list[jax.Array]]] = []  # The expressions hold `id`s of their parts.
    try:
        expected, read = traced(whole)
    except Exception:  # A box may refuse to be materialised.
        return None
    shape = programs[0][0].outvars[0].aval.shape
    if len(read) < form.size:  # Nothing shows how to slice a leaf that is not read.
        return None
    for rank in (len(shape), 1):
        sliced = tuple(t.ndim >= rank and t.shape[:1] == shape[:1] for t in form.types)
        try:
            if traced(functools.partial(mapped, sliced))[0] == expected:
                return sliced
        except Exception:  # Its code may suit only the whole array.
            continue
    return None


def _expressions(
    jaxpr: Jaxpr, inputs: Sequence[Hashable], numbers: dict[Hashable, int], read: set[int]
) -> list[tuple[Hashable, tuple[int, ...]]]:
    """Each output as its shape and a number for its elements, which no reshape changes."""
    parts = jaxprs.parts(jaxpr)
    table: dict[Var, Hashable] = {v: ("constant", id(x)) for v, x in zip(*parts[:2], strict=True)}
    table.update(zip(parts.inputs, inputs, strict=True))

    def elements(atom: Var | Literal) -> Hashable:
        return fingerprints.of_literal(atom) if isinstance(atom, Literal) else table[atom]

    for eqn in parts.eqns:
        operands, name = [*map(elements, eqn.invars)], eqn.primitive.name
        read.update(x for x in operands if type(x) is int)
        sizes = {math.prod(v.aval.shape) for v in (*eqn.invars[:1], *eqn.outvars)}
        if name == "jit":
            results = [x for x, _ in _expressions(eqn.params["jaxpr"], operands, numbers, read)]
        elif (
            name in _RESHAPES
            and len(sizes) == 1
            and (name == "squeeze" or not eqn.params.get("dimensions"))
        ):
            results = operands[:1]
        else:
            key = (
                eqn.primitive,
                fingerprints.of_parameters(eqn),
                *operands,
                *(v.aval for v in eqn.invars),
            )
            results = [(numbers.setdefault(key, len(numbers)), i) for i in range(len(eqn.outvars))]
        table.update(zip(eqn.outvars, results, strict=True))
    read.update(x for x in map(elements, parts.outputs) if type(x) is int)
    return [(elements(v), v.aval.shape) for v in parts.outputs]
