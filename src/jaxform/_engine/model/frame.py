"""What the interpreter knows while it runs one body."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array

from jaxform._compat import sources

from .cache import Blueprint, Store
from .forms import Form
from .position import Position
from .protocols import Interpreter, Rules
from .site import Site
from .state import StateCell


@dataclasses.dataclass(frozen=True, slots=True)
class Frame:
    interpreter: Interpreter
    transform: Rules
    blueprint: Blueprint
    state: StateCell
    site: Site = dataclasses.field(default_factory=Site)
    # The bodies traced so far in this call.
    memo: Store = dataclasses.field(default_factory=lambda: Store(limit=None))
    # The attributes of `site` that rules have read: a traced body is reused where they agree.
    observed: set[str] = dataclasses.field(default_factory=set)
    # The names that `named` rules have matched in this call.
    matched: set[str] = dataclasses.field(default_factory=set)
    # Whether an enclosing construct cannot take extra operands or results.
    sealed: bool = False
    # The name of a call that a rule has taken, and that its own derivative rule calls again.
    claimed: str | None = None
    # Whether Python rules are intercepted as they run, or traced first.
    eager: bool = False
    # None where there is no jaxpr: in the eager front end.
    position: Position | None = None

    @classmethod
    def start(
        cls, interpreter: Interpreter, transform: Rules, state: StateCell, *, eager: bool = False
    ) -> Frame:
        return cls(
            interpreter,
            transform,
            Blueprint(transform),
            state,
            Site(caller=sources.current_traceback()),
            eager=eager,
        )

    def but(self, **changes: Any) -> Frame:
        return dataclasses.replace(self, **changes)

    def observation(self, name: str) -> Hashable:
        """What a rule saw that put this name in `observed`."""
        return getattr(self.position if name in ("key", "paths") else self.site, name, None)

    def ambient(self) -> tuple[list[Any], Form]:
        """What a body needs besides its operands: the transform's tracers, then the state.

        Returns those leaves, and the form of the state.
        """
        leaves, form = self.state.flatten()
        return [*self.blueprint.tracers(self.transform), *leaves], form

    def with_ambient(self, leaves: Sequence[Array], form: Form) -> Frame:
        """This frame in another trace, where `leaves` stand for its ambient values."""
        split = len(leaves) - form.size
        return self.but(
            transform=self.blueprint.fill(leaves[:split]),
            state=self.state.like(form, leaves[split:]),
        )
