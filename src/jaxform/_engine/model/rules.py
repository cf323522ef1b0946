"""Declaring rules, and finding the one that claims an operation."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from jax.extend.core import Primitive

Method = TypeVar("Method", bound=Callable[..., Any])

_MATCHERS = "_jaxform_matchers"


@dataclasses.dataclass(frozen=True)
class Named:
    name: str

    def __repr__(self) -> str:
        return f"named({self.name!r})"


class AnyPrimitive:
    def __repr__(self) -> str:
        return "any_primitive"


Matcher: TypeAlias = Primitive | Named | AnyPrimitive

any_primitive = AnyPrimitive()
"""Matches each first-order primitive that has no rule of its own."""


def named(name: str) -> Named:
    """Match whole calls of a jitted or custom-derivative function, by the function's name.

    JAX inlines different functions in each release, so a transformed function warns when a
    name matches nothing in it.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"named() takes a function's name, such as 'softplus', not {name!r}.")
    return Named(name)


def rule(*matchers: Matcher) -> Callable[[Method], Method]:
    """Mark a method of a `Transform` as the rule for some operations.

    The method is called as `method(self, op, *operands)` and returns the results, with the
    shapes and dtypes of `op.out_types`. It must be pure: how often it runs is not defined.

    Args:
        *matchers: Primitives such as `jax.lax.sin_p`, `named(...)` or `any_primitive`. Where
            several rules match, a name beats a primitive, which beats `any_primitive`.
    """
    if not matchers:
        raise TypeError("rule() needs a matcher, as in @rule(jax.lax.sin_p).")
    for matcher in matchers:
        if not isinstance(matcher, Matcher):
            raise TypeError(
                f"rule() cannot match {matcher!r}. Give it a primitive (jax.lax.sin_p, not "
                "jax.lax.sin), jaxform.named('function') or jaxform.any_primitive."
            )

    def mark(method: Method) -> Method:
        setattr(method, _MATCHERS, (*getattr(method, _MATCHERS, ()), *matchers))
        return method

    return mark


def _claims(cls: type) -> dict[Matcher, str]:
    """The method that each matcher selects, after subclasses have overridden their bases."""
    claims: dict[Matcher, str] = {}
    for base in reversed(cls.__mro__):
        claimed: dict[Matcher, str] = {}
        for name, method in vars(base).items():
            for matcher in getattr(method, _MATCHERS, ()) if callable(method) else ():
                if claimed.setdefault(matcher, name) != name:
                    raise TypeError(
                        f"{base.__name__}.{claimed[matcher]} and {base.__name__}.{name} are both "
                        f"rules for {matcher!r}. Keep one, or move one to a subclass."
                    )
        redeclared = set(claimed.values())
        claims = {m: name for m, name in claims.items() if name not in redeclared} | claimed
    return claims


class RuleTable:
    """The rules of one `Transform` class, as method names."""

    def __init__(self, cls: type, *, evaluates: bool) -> None:
        claims = _claims(cls)
        self.by_name = {m.name: name for m, name in claims.items() if isinstance(m, Named)}
        self.by_primitive = {m: name for m, name in claims.items() if isinstance(m, Primitive)}
        self.fallback = claims.get(any_primitive)
        self.methods = set(claims.values())
        self.evaluates = evaluates
        self.is_empty = not claims and not evaluates
        # For each jaxpr seen: whether a rule may apply in it, and the names matched in it.
        self.reached: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.matched: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()
