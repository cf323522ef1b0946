"""What `Op` and `Body` need of the layers above them. `O` and `B` stand for those two classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypeVar

from jax import Array
from jax.extend.core import JaxprEqn

from jaxform._compat.jaxprs import Jaxpr
from jaxform._compat.values import PyTree

from .box import Box, Operand
from .rules import RuleTable

O = TypeVar("O")  # noqa: E741
B = TypeVar("B")
O_contra = TypeVar("O_contra", contravariant=True)
B_contra = TypeVar("B_contra", contravariant=True)
B_co = TypeVar("B_co", covariant=True)
T = TypeVar("T")

Kind: TypeAlias = Literal[
    "branch", "call", "checkpoint", "custom_jvp", "custom_vjp", "function", "kernel", "loop",
    "other", "shard", "solver",
]  # fmt: skip
# It is called as `rule(op, *operands)`.
Handler: TypeAlias = Callable[..., Operand | Sequence[Operand]]
# It takes a function of arrays, and gives another.
Wrapper: TypeAlias = Callable[[Callable[..., Sequence[Array]]], Callable[..., Sequence[Array]]]


class Rules(Protocol[O_contra, B_contra]):
    """A `Transform`."""

    _rules: ClassVar[RuleTable]

    @property
    def _merges_shards(self) -> bool: ...

    @property
    def _guards_boxes(self) -> bool: ...

    def evaluate(self, body: B_contra, *args: Any) -> Sequence[Operand]: ...

    def merge_shards(self, before: PyTree, after: PyTree, axes: tuple[str, ...]) -> PyTree: ...

    def unbox_operand(self, op: O_contra, box: Box) -> Operand: ...


class Opener(Protocol[O_contra, B_co]):
    """A `Construct`."""

    kind: Kind
    lazy: bool

    def bodies(self, op: O_contra) -> Sequence[B_co]: ...

    def apply(self, op: O_contra, *args: Operand) -> Sequence[Operand]: ...

    def name(self, op: O_contra) -> str | None: ...

    def is_first_order(self, op: O_contra) -> bool: ...


class TracedCode(Protocol):
    """What `Body.trace` gives."""

    jaxpr: Jaxpr
    operands: list[Array]

    def results(self, outputs: Sequence[Array]) -> list[Operand]: ...

    def per_operand(self, settings: Sequence[T], default: T) -> tuple[T, ...]: ...

    def per_result(self, settings: Sequence[T], default: T) -> tuple[T, ...]: ...


class Interpreter(Protocol[O, B]):
    """`run.interpreter`."""

    def construct_for(self, eqn: JaxprEqn) -> Opener[O, B] | None: ...

    def enters(self, op: O) -> bool: ...

    def check_operands(self, op: O, args: Sequence[Operand]) -> None: ...

    def dispatch(self, op: O, args: Sequence[Operand]) -> list[Operand]: ...

    def defer(self, op: O, fn: Callable[..., PyTree], role: str) -> Callable[..., PyTree]: ...

    def evaluate(self, body: B, args: Sequence[Operand]) -> list[Operand]: ...

    def run(
        self,
        body: B,
        args: Sequence[Operand],
        rules: Mapping[O, Handler],
        regions: Mapping[range, Wrapper],
        share: bool,
    ) -> list[Operand]: ...

    def trace(self, body: B, args: Sequence[Operand]) -> TracedCode: ...

    def rewrite(self, body: B) -> Jaxpr: ...
