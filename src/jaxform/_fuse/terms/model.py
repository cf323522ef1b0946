"""The user's equations, written over named axes so that they can run on a block of any size.

Transposes, reshapes and broadcasts only rename axes, so they have no term. With queries along i,
keys along j and features along d, `exp(q @ k.T).sum(-1)` is

    Reduce(reduce_sum, axes=(i,), over=(j,))
      Elementwise(exp, axes=(i, j))
        Matmul(axes=(i, j), over=(d,))
          Operand(0, axes=(i, d)), Operand(1, axes=(j, d))

Terms are interned: two that compute the same thing are the same object. So `is` compares them, and
equal layers of a model share their code.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxform.axes.calls import CustomCallOnPieces
from jaxform.axes.resizing import Equation, Params, Resized
from jaxform.axes.signatures import Resizable
from jaxform.graph import Value

from .named_axes import Axes, Axis, Layout, leaves, share_any

# The summed dimensions of each operand of a matmul, and then the batch dimensions of each.
DimensionNumbers = tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]
# Gives the axes that take the place of some others.
Renaming = Callable[[Axes], Axes]

_INTERNED: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class _Interning(type):
    """Makes each class a frozen dataclass, and gives the existing instance for equal fields."""

    def __init__(cls, *args: object) -> None:
        super().__init__(*args)  # type: ignore[call-overload]
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[arg-type]

    def __call__(cls, *args: object, **kwargs: object) -> Term:
        x = super().__call__(*args, **kwargs)
        return _INTERNED.setdefault((cls, *vars(x).values()), x)


class Term(metaclass=_Interning):
    """One array of a region.

    Attributes:
        axes: Its dimensions, in order. It does not vary along any other axis.
        over: The axes that it reduces or mixes. A tile must hold these whole, unless it is a sum.
    """

    inputs: tuple[Term, ...]
    axes: Axes
    dtype: np.dtype
    over: Axes = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        # Equal terms must have equal fields, however they were written.
        fields = vars(self)
        fields.update(inputs=tuple(self.inputs), axes=tuple(self.axes), over=tuple(self.over))
        if not jnp.issubdtype(self.dtype, jax.dtypes.extended):
            fields["dtype"] = jnp.dtype(self.dtype)

    @property
    def name(self) -> str:
        """The name of its primitive, or "" if it has none."""
        return ""

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_sum(self) -> bool:
        """Whether it can be added up from its values on blocks of `over`."""
        return False

    @property
    def has_nonlinear_derivative(self) -> bool:
        """Whether it has a rule that must see each element's whole cotangent, exactly once."""
        return False

    def has(self, axes: Iterable[Axis]) -> bool:
        """Whether it varies along any of these axes."""
        return share_any(self.axes, axes)

    def mixes(self, axes: Iterable[Axis]) -> bool:
        """Whether it reduces or mixes any of these axes."""
        return share_any(self.over, axes)

    def but(self, **changes: object) -> Self:
        """This term with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def renamed(self, rename: Renaming) -> Self:
        """This term over other axes, with the same inputs."""
        return self.but(axes=rename(self.axes), over=rename(self.over))

    def __repr__(self) -> str:
        shape = [axis.size for axis in leaves(self.axes)]
        return f"{type(self).__name__}({self.name} {self.dtype}{shape})"


class Outside(Term):
    """A value of the graph that a region reads, while that region is being found."""

    value: Value


class Operand(Term):
    """The same once the region has been found: one of the arrays that it is given."""

    index: int


class Scalar(Term):
    """A number. It holds bytes, so that 0.0 differs from -0.0 and NaN equals itself."""

    bits: bytes

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.bits, self.dtype).reshape(())


class Ramp(NamedTuple):
    """The integer `offset + sum(stride * position along a run of axes)`."""

    runs: Layout
    strides: tuple[int, ...] = (1,)
    offset: int = 0

    def of_each_axis(self) -> Iterator[tuple[Axis, int]]:
        """Each single axis, with its own stride."""
        for axes, stride in zip(self.runs, self.strides, strict=True):
            for axis in reversed(leaves(axes)):
                yield axis, stride
                stride *= axis.size


class Indexed(Term):
    """A function of each element's index."""

    ramp: Ramp

    def renamed(self, rename: Renaming) -> Self:
        ramp = self.ramp._replace(runs=tuple(map(rename, self.ramp.runs)))
        return super().renamed(rename).but(ramp=ramp)


class Iota(Indexed):
    """The index itself, as an `iota` gives it."""


class RandomBits(Indexed):
    """The bits that a whole draw has at that index. The inputs are the two words of the key."""


class _OfPrimitive(Term):
    equation: Equation

    @property
    def name(self) -> str:
        return self.equation.primitive.name


class Elementwise(_OfPrimitive):
    """One result of an elementwise primitive."""

    result: int = 0


class Reduce(_OfPrimitive):
    """A reduction along `over`. Its equation lacks the parameter `axes`."""

    @property
    def is_sum(self) -> bool:
        return self.name == "reduce_sum"


class Function(Term):
    """An elementwise function of arrays that a rewrite has put in."""

    fn: Callable[..., Array]


class Multiply(Hashable, Protocol):
    """Another way to run a `dot_general`."""

    @property
    def itemsize(self) -> int:
        """The bytes that an accelerator writes for each element of the result."""

    def unblocked(self) -> Multiply:
        """The way to run it if no gradient has to add up over blocks."""

    def __call__(self, x: Array, y: Array, numbers: DimensionNumbers, /) -> Array: ...


class Dot(NamedTuple):
    """How a matmul runs: with its author's precision, or else through `multiply`."""

    precision: Hashable = None
    multiply: Multiply | None = None
    scope: str = ""


class Matmul(Term):
    """The sum along `over` of the product of its two inputs."""

    dot: Dot

    @property
    def is_sum(self) -> bool:
        return True


class Lookup(NamedTuple):
    """What a gather does with an index that is out of range."""

    mode: lax.GatherScatterMode
    fill: Hashable


class Pick(Term):
    """One element along `over` of its first input, at the index that the second gives."""

    lookup: Lookup


class Slice(Term):
    """The part of its input that begins at `start` along `over`, and lies along `kept`."""

    start: int
    kept: Axes

    def renamed(self, rename: Renaming) -> Self:
        return super().renamed(rename).but(kept=rename(self.kept))


class Positional(Term):
    """One result of an operation that goes by the order of its dimensions.

    Attributes:
        operation: Runs it on arrays of any size.
        layouts: That of each input, and then of each of the operation's results.
    """

    operation: Resizable
    layouts: tuple[Layout, ...]
    result: int = 0

    @property
    def name(self) -> str:
        return self.operation.equation.primitive.name if isinstance(self.operation, Resized) else ""

    @property
    def params(self) -> Params:
        """Those of its primitive, if it has one."""
        return self.operation.equation.params if isinstance(self.operation, Resized) else {}

    @property
    def layout(self) -> Layout:
        return self.layouts[len(self.inputs) + self.result]

    @property
    def is_custom(self) -> bool:
        """Whether it is a function of the user's that has a custom derivative."""
        return isinstance(self.operation, CustomCallOnPieces)

    @property
    def nonlinear_arrays(self) -> frozenset[int]:
        """The indices in `layouts` of the arrays whose derivative is not linear."""
        return (
            self.operation.nonlinear
            if isinstance(self.operation, CustomCallOnPieces)
            else frozenset()
        )

    @property
    def has_nonlinear_derivative(self) -> bool:
        return bool(self.nonlinear_arrays)

    def renamed(self, rename: Renaming) -> Self:
        layouts = tuple(tuple(map(rename, layout)) for layout in self.layouts)
        return super().renamed(rename).but(layouts=layouts)
