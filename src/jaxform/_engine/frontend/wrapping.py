"""What a transform returns: a function, or a pytree if it was given one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxform._compat.values import PyTree

from ..model.cache import Blueprint
from ..model.protocols import Rules

Apply = Callable[..., PyTree]


def _signature(fn: Callable[..., PyTree], takes_state: bool) -> inspect.Signature | None:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return None
    if not takes_state:
        return signature
    name = "state"
    while name in signature.parameters:
        name += "_"
    state = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
    return inspect.Signature([state, *signature.parameters.values()])


class _StaticPart:
    """The static part of a `Transformed`. Equal transforms give equal tree structures."""

    def __init__(self, transform: Rules, apply: Apply, takes_state: bool) -> None:
        self.blueprint, self.apply, self.takes_state = Blueprint(transform), apply, takes_state
        self._key = self.blueprint.key, apply

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticPart) and self._key == other._key


@jax.tree_util.register_pytree_with_keys_class
class Transformed:
    """A transformed callable pytree, such as an Equinox module. `__wrapped__` is the original.

    Any tracers in the transform's fields are leaves too.
    """

    def __init__(self, recipe: _StaticPart, fn: Any, *tracers: Any) -> None:
        self.__wrapped__, self._recipe, self._tracers = fn, recipe, tracers
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self.__doc__ = fn.__doc__

    @property
    def _transform(self) -> Rules:
        return self._recipe.blueprint.fill(self._tracers)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return self._recipe.apply(self._transform, self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return _signature(self.__wrapped__, self._recipe.takes_state)
        raise AttributeError(
            f"A transformed module has no attribute {name!r}. The original is its __wrapped__."
        )

    def __repr__(self) -> str:
        return f"{type(self._transform).__name__}({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> tuple[Any, _StaticPart]:
        fields = ((jax.tree_util.SequenceKey(i), x) for i, x in enumerate(self._tracers))
        return [(jax.tree_util.GetAttrKey("__wrapped__"), self.__wrapped__), *fields], self._recipe

    @classmethod
    def tree_unflatten(cls, recipe: _StaticPart, children: Any) -> Transformed:
        return cls(recipe, *children)


def wrap(fn: Any, transform: Rules, apply: Apply, *, takes_state: bool = False) -> Any:
    """A callable that does `apply(transform, fn, *args, **kwargs)`, and looks like `fn`."""
    if not callable(fn):
        raise TypeError(f"{type(transform).__name__} transforms a function, but was given {fn!r}.")
    if not jax.tree_util.all_leaves([fn]):
        recipe = _StaticPart(transform, apply, takes_state)
        return Transformed(recipe, fn, *recipe.blueprint.tracers(transform))

    # The attributes of `fn` stay behind: the `lower` of a jitted function would skip the rules.
    @functools.wraps(fn, updated=())
    def transformed(*args: PyTree, **kwargs: PyTree) -> Any:
        return apply(transform, fn, *args, **kwargs)

    if takes_state:
        transformed.__signature__ = _signature(fn, takes_state)  # type: ignore[attr-defined]
    return transformed
