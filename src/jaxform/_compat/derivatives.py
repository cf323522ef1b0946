"""The calling conventions of `custom_jvp_call` and `custom_vjp_call`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax._src import ad_util, linear_util
from jax.core import ShapedArray

from .values import PyTree
from .version import SINCE_0_11

Flat = Callable[..., Sequence[Any]]


def zero_cotangent(type_: ShapedArray) -> Any:
    return ad_util.Zero(type_.to_ct_aval())


def has_run(thunk: Any) -> bool:
    """Whether one of JAX's wrapped functions has left the notes that it makes when it runs."""
    try:
        return bool([store.val for store in thunk.stores if store is not None])
    except linear_util.StoreException:
        return False


def forget_run(thunk: Any) -> None:
    for store in thunk.stores:
        if store is not None:
            store.reset()


def rerunnable(thunk: Any) -> Callable[..., Any]:
    """A function that calls one of JAX's wrapped functions, which by themselves run once."""

    def call(*args: Array) -> Any:
        forget_run(thunk)
        return thunk.call_wrapped(*args)

    return call


def like_thunk(thunk: Any, fn: Callable[..., PyTree]) -> Any:
    """Wrap `fn` to take the place of `thunk`, under the same name."""
    return linear_util.wrap_init(fn, debug_info=thunk.debug_info.with_unknown_names())


def with_cotangents(result: Any, edit: Callable[[list[Array]], list[Array]]) -> Any:
    """Change the cotangents in what a flat backward rule returned."""
    if SINCE_0_11:
        cotangents, logs = result
        return edit(list(cotangents)), logs
    return edit(list(result))


class Residuals(NamedTuple):
    """For each residual of a forward rule, the operand that it repeats, or None.

    The rule returns only the others, ahead of its results.
    """

    operands: Sequence[int | None]

    @property
    def returned(self) -> int:
        return sum(index is None for index in self.operands)


class CustomCall:
    """A call with a custom derivative, as flat Python functions."""

    def __init__(self, primitive: Any, params: Mapping[str, Any]) -> None:
        self.primitive = primitive
        intercepted = "subfuns" in params
        self.params = dict(params) if intercepted else primitive.get_bind_params(dict(params))
        self.thunks = self.params.pop("subfuns")
        self.primal, *self.rules = map(rerunnable, self.thunks)

    def residuals(self) -> Residuals:
        """The layout chosen by the latest run of the forward rule."""
        return Residuals(self.params["out_trees"]()[2])

    def bind(self, functions: Sequence[Flat], args: Sequence[Any], kept: int = 0) -> list[Any]:
        """Apply the call with other functions.

        `kept` operands have been added in front, and a backward rule gets them as residuals.
        """
        params = dict(self.params)
        if kept and "out_trees" in params:
            original = params["out_trees"]

            def out_trees() -> Any:
                results, _, operands = original()
                operands = [*range(kept), *(i if i is None else i + kept for i in operands)]
                return results, jax.tree.structure([0] * len(operands)), operands

            params["out_trees"] = out_trees
        subfuns = tuple(map(like_thunk, self.thunks, functions))
        return list(self.primitive.bind(*args, subfuns=subfuns, **params))
