"""How the engine learns what a higher-order primitive does with its code."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Primitive

from .box import Operand
from .program import Body, Op
from .protocols import Kind


class Construct(abc.ABC):
    """Opens one higher-order primitive, for every transform and both front ends.

    Subclass it, and pass an instance to `register_construct`.
    """

    kind: Kind = "other"
    """The `Body.kind` of its bodies. Tools enter a "call" as they do a `jit`."""

    lazy: bool = False
    """Whether the primitive holds Python functions that JAX runs later (see `Op.defer`)."""

    @abc.abstractmethod
    def bodies(self, op: Op) -> Sequence[Body]:
        """The jaxprs that `op` holds, and how they connect to its operands and results."""

    @abc.abstractmethod
    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        """Apply the primitive with its bodies transformed. Operands and results may be boxes."""

    def name(self, op: Op) -> str | None:
        """The name by which `jaxform.named` matches the call, if it has one."""
        return None

    def is_first_order(self, op: Op) -> bool:
        """Whether `any_primitive` takes the whole operation, and not what is in its body."""
        return False


class Builtin(Construct):
    """A construct of JAX's own, which a later release may change."""

    params: tuple[str, ...] = ()
    """Parameters that must be present. No other parameter may hold code."""

    optional: tuple[str, ...] = ()
    """Parameters that hold code in some releases only."""

    def select(self, params: Mapping[str, object]) -> Construct | None:
        """The construct for an equation with these parameters, or None if it holds no code."""
        return self


REGISTERED: dict[Primitive, Construct] = {}
BUILTIN: dict[str, Builtin] = {}


def register_construct(primitive: Primitive, construct: Construct) -> None:
    """Teach every transform how to enter `primitive`.

    Call it where the primitive is defined, before any transform meets it.

    Raises:
        ValueError: If the primitive already has a construct.
    """
    if not isinstance(primitive, Primitive) or not isinstance(construct, Construct):
        raise TypeError(
            "register_construct() takes a jax.extend.core.Primitive and an instance of "
            f"jaxform.Construct, not {primitive!r} and {construct!r}."
        )
    if primitive in REGISTERED:
        raise ValueError(f"The primitive {primitive.name!r} already has a construct.")
    REGISTERED[primitive] = construct
