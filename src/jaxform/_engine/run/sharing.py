"""Giving equal regions of a body one function, so that JAX differentiates and lowers them once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import Literal, Var

from jaxform._compat import equations, fingerprints, jaxprs, scopes, values

from ..model.protocols import Wrapper

Flat = Callable[..., Sequence[jax.Array]]


class RegionFunctions:
    """One function for each distinct region of a body."""

    def __init__(self) -> None:
        # Each jaxpr is held beside its function, as a fingerprint has the `id`s of its parts.
        self._exact: dict[Hashable, tuple[jaxprs.Jaxpr, Flat]] = {}
        self._unnumbered: dict[Hashable, Flat] = {}
        self._jitted = functools.cache(_jitted)

    def apply(self, wrap: Wrapper, region: Flat) -> Flat:
        def shared(*leaves: jax.Array) -> Sequence[jax.Array]:
            types, info = [*map(values.type_of, leaves)], jaxprs.describe_function("region")
            jaxpr, consts = jaxprs.trace(region, types, info)
            # Equal layers have scopes of their own, such as "layer_7". Those go around the call.
            jaxpr, common = scopes.without_common(jaxpr)
            function = self._function_for(jaxpr)
            # JAX caches the derivative and the lowering of a `jit`. But with no outer program to
            # record it in, each one would be compiled on every call.
            is_cached = equations.is_transforming_for_staging()
            wrapped = self._jitted(wrap, function) if is_cached else wrap(function)
            with scopes.entered(common):
                return wrapped(*consts, *leaves)

        return shared

    def _function_for(self, jaxpr: jaxprs.Jaxpr) -> Flat:
        key = fingerprints.of(jaxpr)
        if key not in self._exact:
            self._exact[key] = jaxpr, self._new_function_for(jaxpr)
        return self._exact[key][1]

    def _new_function_for(self, jaxpr: jaxprs.Jaxpr) -> Flat:
        """Keras numbers some inner layers through the whole model, as in "rotary_embedding_7".

        If a region differs from an earlier one in nothing else, it does without those numbers.
        """
        unnumbered = scopes.without_numbers(jaxpr)
        key = fingerprints.of(unnumbered)
        if key in self._unnumbered:
            return self._unnumbered[key]
        self._unnumbered[key] = functools.partial(_replayed, unnumbered)
        return functools.partial(_replayed, jaxpr)


def _jitted(wrap: Wrapper, function: Flat) -> Flat:
    def region(*args: jax.Array) -> Sequence[jax.Array]:
        return wrap(function)(*args)

    return jax.jit(region)


def _replayed(jaxpr: jaxprs.Jaxpr, *args: jax.Array) -> list[jax.Array]:
    parts, replay = jaxprs.parts(jaxpr), equations.replayer(jaxpr)
    env = dict(zip(parts.inputs, args, strict=True))

    def read(atoms: Sequence[Var | Literal]) -> list[jax.Array]:
        return [v.val if type(v) is Literal else env[v] for v in atoms]

    for eqn in parts.eqns:
        env.update(zip(eqn.outvars, replay(eqn, read(eqn.invars)), strict=True))
    return read(parts.outputs)
