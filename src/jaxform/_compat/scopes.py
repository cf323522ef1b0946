"""Changing the named scopes of a plain jaxpr's equations."""

import functools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager

from jax._src import core, source_info_util
from jax._src.source_info_util import NameStack, Scope
from jax.extend.core import Jaxpr, JaxprEqn

_NUMBER = re.compile(r"_\d+$")
_MATMULS = "conv_general_dilated", "ragged_dot_general", "fused_operation"


def without_common(jaxpr: Jaxpr) -> tuple[Jaxpr, tuple[str, ...]]:
    """The jaxpr without the outer scopes that all its equations are in, and those scopes."""
    stacks = {eqn.source_info.name_stack.stack for eqn in jaxpr.eqns}
    common: list[str] = []
    for first, *others in zip(*stacks, strict=False):
        if not isinstance(first, Scope) or any(entry != first for entry in others):
            break
        common.append(first.name)
    if not common:
        return jaxpr, ()
    eqns = [_in_stack(eqn, eqn.source_info.name_stack[len(common) :]) for eqn in jaxpr.eqns]
    return jaxpr.replace(eqns=eqns), tuple(common)


def without_numbers(jaxpr: Jaxpr) -> Jaxpr:
    """With "rotary" for a scope such as "rotary_7". A matmul keeps the scopes that select it."""

    def unnumbered(eqn: JaxprEqn) -> JaxprEqn:
        stack = _unnumbered(eqn.source_info.name_stack)
        is_same = stack == eqn.source_info.name_stack
        return eqn if is_same or _may_multiply_matrices(eqn) else _in_stack(eqn, stack)

    return jaxpr.replace(eqns=[*map(unnumbered, jaxpr.eqns)])


def entered(names: Sequence[str]) -> AbstractContextManager[object]:
    stack = source_info_util.current_name_stack()
    return source_info_util.set_name_stack(functools.reduce(NameStack.extend, names, stack))


def _unnumbered(stack: NameStack) -> NameStack:
    entries = (Scope(_NUMBER.sub("", x.name)) if isinstance(x, Scope) else x for x in stack.stack)
    return NameStack(tuple(entries))


def _may_multiply_matrices(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return bool(contracted)  # Otherwise it is an outer product, as of positions and angles.
    if eqn.primitive.name in _MATMULS:
        return True
    inner = core.jaxprs_in_params(eqn.params)
    return any(_may_multiply_matrices(each) for jaxpr in inner for each in jaxpr.eqns)


def _in_stack(eqn: JaxprEqn, stack: NameStack) -> JaxprEqn:
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))
