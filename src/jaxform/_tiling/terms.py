"""The user's equations, written over named axes so that they can run on a block of any size.

Transposes, reshapes and broadcasts only rename axes, so they have no term. Terms are interned: two
that compute the same thing are the same object, and equal layers of a model share their code.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from jaxform import stage
from jaxform._analysis.axes import Axes, Axis, Layout, leaves

# The summed dimensions of each operand of a matmul, and then the batch dimensions of each.
DimensionNumbers = tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]


class Kind(enum.Enum):
    """What a term does. The comments say what its `detail` and `dims` hold."""

    OPERAND = enum.auto()  # Its index, or the graph's value while a region is being found.
    SCALAR = enum.auto()  # Its bytes.
    POSITION = enum.auto()  # A `Ramp`, with a stride for each of `dims`.
    RANDOM_BITS = enum.auto()  # The same, for each element's index in the whole draw.
    ELEMENTWISE = enum.auto()  # An `Equation`.
    CUSTOM = enum.auto()  # An elementwise function of arrays, as for a custom derivative.
    REDUCE = enum.auto()  # An `Equation` without its axes, which are `over`.
    MATMUL = enum.auto()  # A `Dot`.
    PICK = enum.auto()  # A `Lookup` of one element along `over`, as of a label's logit.
    SLICE = enum.auto()  # Its start. `dims` has the axes before and after.
    POSITIONAL = enum.auto()  # An `Equation` or a function. `layouts` reads its `dims`.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Term:
    """One array of a region. Make it with `term`.

    Attributes:
        axes: Its dimensions, in order. It does not vary along any other axis.
        over: The axes that it reduces or mixes, which a block must therefore hold whole, unless it
            is a sum.
        dims: Runs of axes that its `kind` gives a meaning to.
        ranks: For a positional term, how many of `dims` belong to each input and to itself.
    """

    kind: Kind
    inputs: tuple[Term, ...]
    axes: Axes
    dtype: np.dtype
    detail: object
    over: Axes
    dims: Layout
    ranks: tuple[int, ...]

    @property
    def name(self) -> str:
        """The name of its primitive, or "" if it has none."""
        return self.detail.primitive.name if isinstance(self.detail, Equation) else ""

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_sum(self) -> bool:
        """Whether it can be added up from its values on blocks of `over`."""
        return self.kind is Kind.MATMUL or self.name == "reduce_sum"

    def has(self, axes: Iterable[Axis]) -> bool:
        """Whether it varies along any of these axes."""
        return not set(leaves(self.axes)).isdisjoint(leaves(axes))

    def but(self, **changes: object) -> Term:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return term(**fields | changes)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shape = [axis.size for axis in leaves(self.axes)]
        return f"Term({self.name or self.kind.name.lower()}, {self.dtype}{shape})"


class Equation(NamedTuple):
    """A primitive with its parameters, and which of its results is meant."""

    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...] = ()
    result: int = 0

    def bind(self, *args: Array, **changes: object) -> Array:
        results = self.primitive.bind(*args, **dict(self.params) | changes)
        return results[self.result] if self.primitive.multiple_results else results


class Ramp(NamedTuple):
    """An integer that is affine in the positions along some axes."""

    strides: tuple[int, ...]
    offset: int = 0


class Lookup(NamedTuple):
    """What a gather does with an index that is out of range."""

    mode: lax.GatherScatterMode
    fill: Hashable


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


_FIELDS = [field.name for field in dataclasses.fields(Term)]
_INTERNED: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


def term(
    kind: Kind,
    inputs: Iterable[Term],
    axes: Iterable[Axis],
    dtype: DTypeLike,
    detail: object = None,
    over: Iterable[Axis] = (),
    dims: Iterable[Axes] = (),
    ranks: tuple[int, ...] = (),
) -> Term:
    dtype = dtype if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.dtype(dtype)
    fields = kind, tuple(inputs), tuple(axes), dtype, detail, tuple(over), tuple(dims)
    return _INTERNED.setdefault((*fields, ranks), Term(*fields, ranks))


def positional(
    fn: Equation | Callable[..., Array],
    inputs: Sequence[Term],
    layouts: Sequence[Layout],
    dtype: DTypeLike,
    over: Iterable[Axis],
) -> Term:
    """An operation that goes by the order of dimensions. The last layout is that of its result."""
    dims = [axes for layout in layouts for axes in layout]
    ranks = tuple(map(len, layouts))
    return term(Kind.POSITIONAL, inputs, leaves(*layouts[-1]), dtype, fn, over, dims, ranks)


def layouts(x: Term) -> list[Layout]:
    """Those of a positional term's inputs, and then its own."""
    dims = iter(x.dims)
    return [tuple(itertools.islice(dims, rank)) for rank in x.ranks]


def operand(index: int, axes: Iterable[Axis], dtype: DTypeLike) -> Term:
    return term(Kind.OPERAND, (), axes, dtype, index)


def scalar(value: ArrayLike, dtype: DTypeLike) -> Term:
    return term(Kind.SCALAR, (), (), dtype, np.asarray(value).astype(dtype).tobytes())


def scalar_value(x: Term) -> np.ndarray:
    return np.frombuffer(x.detail, x.dtype).reshape(())  # type: ignore[call-overload]


def position(axes: Axes, dtype: DTypeLike = jnp.int32) -> Term:
    """The index along a run of axes, as if they were one."""
    return term(Kind.POSITION, (), axes, dtype, Ramp((1,)), dims=[axes])


def union(terms: Iterable[Term]) -> Axes:
    """The axes of several terms, in the order of the one that has most."""
    each = sorted((leaves(x.axes) for x in terms), key=len, reverse=True)
    return tuple(dict.fromkeys(axis for axes in each for axis in axes))


def elementwise(
    primitive: Primitive, *inputs: Term, dtype: DTypeLike | None = None, **params: Hashable
) -> Term:
    """By default it has the dtype of its last input."""
    equation = Equation(primitive, tuple(params.items()))
    dtype = inputs[-1].dtype if dtype is None else dtype
    return term(Kind.ELEMENTWISE, inputs, union(inputs), dtype, equation)


def select(condition: Term, if_true: Term, if_false: Term) -> Term:
    return elementwise(lax.select_n_p, condition, if_false, if_true)


def multiply(x: Term, y: Term) -> Term:
    return elementwise(lax.mul_p, x, y, **_default_params(lax.mul))


@functools.cache
def _default_params(fn: Callable[[Array, Array], Array]) -> Mapping[str, Hashable]:
    """Those of the primitive behind a binary function, which differ between JAX releases."""
    type_ = jax.ShapeDtypeStruct((), jnp.float32)
    return dict(stage(fn, type_, type_).ops[0].params)


def cast(x: Term, dtype: DTypeLike) -> Term:
    if x.dtype == dtype:
        return x
    params = {"new_dtype": jnp.dtype(dtype), "weak_type": False, "sharding": None}
    return elementwise(lax.convert_element_type_p, x, dtype=dtype, **params)


def function(fn: Callable[..., Array], *inputs: Term, dtype: DTypeLike | None = None) -> Term:
    """An elementwise function from `jax.lax` or `jax.numpy`."""
    axes = union(inputs)
    dtype = inputs[0].dtype if dtype is None else dtype
    return term(Kind.CUSTOM, inputs, axes, dtype, fn)


def in_order(results: Iterable[Term], stop: Callable[[Term], bool] | None = None) -> list[Term]:
    """The terms that some results need, each after its inputs. It ends where `stop` holds."""
    done: dict[Term, None] = {}
    pending = [(x, False) for x in reversed(list(results))]
    while pending:
        x, is_ready = pending.pop()
        if is_ready or (x not in done and stop is not None and stop(x)):
            done[x] = None
        elif x not in done:
            pending.append((x, True))
            pending.extend((y, False) for y in reversed(x.inputs))
    return list(done)


def rewrite(results: Sequence[Term], fn: Callable[[Term, Term], Term]) -> list[Term]:
    """Replace each term by `fn(term, the term with its inputs replaced)`."""
    new: dict[Term, Term] = {}
    for x in in_order(results):
        inputs = tuple(new[y] for y in x.inputs)
        new[x] = fn(x, x if inputs == x.inputs else x.but(inputs=inputs))
    return [new[x] for x in results]


def substitute(results: Sequence[Term], replacements: Mapping[Term, Term]) -> list[Term]:
    return rewrite(results, lambda old, new: replacements.get(old, new))


def dependents(results: Sequence[Term], sources: Iterable[Term], *, smooth: bool) -> set[Term]:
    """The terms that depend on some sources. With `smooth`, only those that get a derivative."""
    reached = set(sources)
    for x in in_order(results):
        has_derivative = jnp.issubdtype(x.dtype, jnp.inexact) and x.name != "stop_gradient"
        if (has_derivative or not smooth) and not reached.isdisjoint(x.inputs):
            reached.add(x)
    return reached
