"""Hijax primitives: Python objects whose methods are their expansion and their rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax._src import ad_checkpoint, ad_util, hijax, stages
from jax._src.interpreters import ad
from jax.core import ShapedArray

from . import jaxprs
from .version import SINCE_0_11

_Base: Any = hijax.HiPrim if SINCE_0_11 else hijax.VJPHiPrimitive

# Takes a role and a function, and gives the transformed function.
Defer = Callable[[str, Callable[..., Any]], Callable[..., Any]]


def function_name(prim: Any) -> str:
    """The name of the function that a primitive stands for, or else of its class."""
    if isinstance(prim, TransformedPrimitive):
        return function_name(prim.inner)
    traced = prim.params.get("traced")
    return traced.fun_name if isinstance(traced, stages.Traced) else type(prim).__name__


def is_checkpoint_name(prim: Any) -> bool:
    """Whether this is the hijax form of `checkpoint_name`, which holds no code."""
    return type(prim).__module__ == ad_checkpoint.__name__ and type(prim).__name__.startswith(
        ("CheckpointName", "PrimalLeft")
    )


def is_checkpoint(prim: Any) -> bool:
    """Whether this is the hijax form of `jax.checkpoint`, whose only code is `prim.jaxpr`."""
    return type(prim) is ad_checkpoint.RematTraced


def replace_params(prim: Any, **changes: object) -> Any:
    return type(prim)(**{**prim.params, **changes})


def _lower(types: Sequence[ShapedArray], values: Sequence[Any]) -> list[Any]:
    return [low for type_, x in zip(types, values, strict=True) for low in type_.lower_val(x)]


def _raise(types: Sequence[ShapedArray], values: Sequence[Any]) -> list[Any]:
    remaining = iter(values)
    return [type_.raise_val(*(next(remaining) for _ in type_.lo_ty())) for type_ in types]


def has_plain_types(prim: Any) -> bool:
    return not any(type_.is_high for type_ in (*prim.in_avals_flat, *prim.out_avals_flat))


def has_mutable_types(prim: Any) -> bool:
    types = (*prim.in_avals_flat, *prim.out_avals_flat)
    return any(getattr(type_, "has_qdd", False) for type_ in types)


def trace_expansion(prim: Any) -> jaxprs.Jaxpr:
    """What a primitive lowers to, as a jaxpr over ordinary arrays."""

    def expand(*arrays: Array) -> list[Any]:
        args = prim.in_tree.unflatten(_raise(prim.in_avals_flat, arrays))
        return _lower(prim.out_avals_flat, prim.out_tree.flatten_up_to(prim.expand(*args)))

    types = [low for type_ in prim.in_avals_flat for low in type_.lo_ty()]
    return jaxprs.attach(*jaxprs.trace(expand, types, jaxprs.describe_function("expand")))


def _is_accumulator(x: object) -> bool:
    return isinstance(x, ad.GradAccum)


class TransformedPrimitive(_Base):
    """`inner` with another expansion, and with each of its rules passed through `defer`."""

    def __init__(self, inner: Any, expanded: Any, defer: Defer) -> None:
        self.in_avals, self.out_aval, self.effects = inner.in_avals, inner.out_aval, inner.effects
        self.params = {"inner": inner, "_expanded": expanded, "_defer": defer}
        self.skip_linearization_on_zero_tangents = getattr(
            inner, "skip_linearization_on_zero_tangents", False
        )
        super().__init__()

    # The parameters of `inner` need not be hashable, nor say all that it does.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def expand(self, *args: Array) -> Any:
        arrays = self._expanded(*_lower(self.in_avals_flat, self.in_tree.flatten_up_to(args)))
        return self.out_tree.unflatten(_raise(self.out_avals_flat, arrays))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        return self._defer("jvp", self.inner.jvp)(primals, tangents)

    def vjp_fwd(self, nonzeros: Any, /, *args: Array) -> Any:
        return self._defer("fwd", self.inner.vjp_fwd)(nonzeros, *args)

    def lin(self, nonzeros: Any, *args: Array) -> Any:
        return self._defer("fwd", self.inner.lin)(nonzeros, *args)

    def linearized(self, *args: Array) -> Any:
        return self._defer("jvp", self.inner.linearized)(*args)

    def vjp_bwd(self, *args: Array) -> Any:
        return self._accumulate(self.inner.vjp_bwd, args)

    def transpose(self, *args: Array) -> Any:
        return self._accumulate(self.inner.transpose, args)

    def batch(self, axis_data: Any, args: Sequence[Array], dims: Any) -> Any:
        return self._defer("vmap", lambda args: self.inner.batch(axis_data, args, dims))(args)

    def _accumulate(self, rule: Callable[..., Any], args: tuple[Array, ...]) -> Any:
        """Run a rule that adds to mutable accumulators, as one that returns what it adds."""
        leaves, tree = jax.tree.flatten(args)
        live = {
            i: x
            for i, x in enumerate(leaves)
            if _is_accumulator(x) and not isinstance(x, ad.NullAccum)
        }

        def pure(leaves: list[Array]) -> Any:
            fresh = {i: ad.ValAccum(x.aval) for i, x in live.items()}
            logs = rule(*tree.unflatten([fresh.get(i, x) for i, x in enumerate(leaves)]))
            return {i: x.freeze() for i, x in fresh.items()}, logs

        added, logs = self._defer("bwd", pure)(leaves)
        for i, cotangent in added.items():
            if not isinstance(cotangent, ad_util.Zero):
                live[i].accum(cotangent)
        return logs
