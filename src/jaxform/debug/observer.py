"""A base for the transforms that watch values as a program runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxform import Body, Op, Program, Transform
from jaxform._analysis import primitives

_UNCHANGED = Transform()


class Register:
    """Numbers things as rules meet them. It has no hash, so no cache outlives it."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def keys(self) -> list[Any]:
        return list(self._numbers)


def is_sealed(op: Op) -> bool:
    """Whether `op` holds code that an observer cannot enter."""
    if op.kind in primitives.OPEN | primitives.CUSTOM_DERIVATIVES:
        return False
    return bool(op.bodies) and op.primitive.name not in primitives.SCATTERS


def is_float(type_: ShapedArray) -> bool:
    return isinstance(type_, jax.core.ShapedArray) and jnp.issubdtype(type_.dtype, jnp.inexact)


class Observer(Transform):
    """Its result is never differentiated, so it runs a custom derivative's function in line."""

    traces_floats: ClassVar[bool] = False

    def observe(self, op: Op, *args: Array) -> Sequence[Array]:
        """The rule for a first-order operation, or a sealed one."""
        raise NotImplementedError

    def enter(self, op: Op, *args: Array) -> Sequence[Array]:
        """The rule for any other construct."""
        return op(*args)

    def evaluate(self, body: Body, *args: Array) -> Sequence[Any]:
        return body.run(*args, rules={op: self._rule(op.kind) for op in body.ops})

    def _rule(self, kind: str | None) -> Callable[..., Any]:
        if kind in primitives.CUSTOM_DERIVATIVES:
            return lambda op, *args: op.bodies[0](*args)
        return self.enter if kind in primitives.OPEN else self.observe

    @staticmethod
    def apply(op: Op, *arrays: Any) -> list[Array]:
        results = (op.using(_UNCHANGED) if op.bodies or op.has_lazy_rules else op)(*arrays)
        return results if op.primitive.multiple_results else [results]


def whole(x: Array) -> Any:
    """An array with no explicit sharding, which any operation accepts."""
    sharding = getattr(jax.typeof(x), "sharding", None) if x is not None else None
    if sharding is None or not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P()))


def sharded_like(x: Array, model: Any) -> Any:
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(x, sharding) if any(sharding.spec) else whole(x)


def as_function(program: Program) -> Callable[..., list[Array]]:
    """The program under `jit`, which gives it one jaxpr and ignores donations inside it."""
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in program.arguments):
        raise TypeError("This tool runs the function, so it needs arrays and not only shapes.")
    return jax.jit(lambda *arrays: program(*arrays))
