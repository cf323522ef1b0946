"""A key that two jaxprs share only if one can stand for the other, also in reports and errors."""

import os
from collections.abc import Hashable, Sequence

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from . import jaxprs

# The derivative rule of a function from one of these follows from the code around its call.
_TRUSTED = (jax.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def of(jaxpr: jaxprs.Jaxpr) -> Hashable:
    """It holds the `id`s of some parts, so the jaxpr must outlive it."""
    parts = jaxprs.parts(jaxpr)
    numbers = {v: i for i, v in enumerate((*parts.constvars, *parts.inputs))}

    def read(atoms: Sequence[Var | Literal]) -> Hashable:
        return tuple(of_literal(v) if type(v) is Literal else numbers[v] for v in atoms)

    key: list[Hashable] = [tuple(v.aval for v in numbers), *map(id, parts.consts)]
    for eqn in parts.eqns:
        info = eqn.source_info
        codes, offsets = info.traceback.raw_frames() if info.traceback else ((), ())
        place = info.name_stack, *map(id, codes), *offsets
        key.append((eqn.primitive, read(eqn.invars), of_parameters(eqn), eqn.ctx, place))
        numbers.update((v, (len(key), i)) for i, v in enumerate(eqn.outvars))  # type: ignore[misc]
    return (*key, read(parts.outputs))


def of_literal(atom: Literal) -> Hashable:
    return atom.aval, id(atom.val) if atom.aval.shape else repr(atom.val)


def of_parameters(eqn: JaxprEqn) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name == "custom_jvp_call":
        origin = jaxprs.debug_info(params["call_jaxpr"])
        if (origin.func_filename or "").startswith(_TRUSTED):
            params |= {
                "call_jaxpr": of(params["call_jaxpr"]),
                "jvp_jaxpr_fun": origin.func_src_info,
            }
    try:
        hash(items := tuple(params.items()))
    except TypeError:
        return id(eqn)
    return items
