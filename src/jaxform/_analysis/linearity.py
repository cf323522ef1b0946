"""Whether a program's results are linear in some of its arguments."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body, Op, stage
from jaxform._common import trees

from . import primitives
from .matmuls import MATMULS
from .primitives import names

# These are linear in all their floating-point operands together.
_ADDITIVE = (primitives.IDENTITIES | primitives.REARRANGEMENTS | primitives.EXCHANGES) | names(
    "add add_any complex conj convert_element_type cumsum fft imag neg psum psum_invariant real "
    "reduce_precision reduce_scatter reduce_sum reduce_window_sum scatter-add scatter-sub "
    "select_n sub"
)
# These are linear in any one of the listed operands.
_FACTORS = {
    **dict.fromkeys([*MATMULS, "mul"], (0, 1)),
    **dict.fromkeys(["div", "select_and_gather_add", "select_and_scatter_add"], (0,)),
    "triangular_solve": (1,),
}
_TRANSPARENT = primitives.ELEMENTWISE | primitives.REDUCTIONS | primitives.CUMULATIVE


class Degree(enum.Enum):
    """How a value depends on the chosen arguments. Adding a constant to it is not linear."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()

    @property
    def is_linear(self) -> bool:
        return self in (Degree.ZERO, Degree.LINEAR)

    @property
    def is_constant(self) -> bool:
        return self in (Degree.ZERO, Degree.CONSTANT)


def degrees(body: Body, inputs: Sequence[Degree]) -> list[Degree]:
    """The degree of each output."""
    values = {v: _of_constant(x) for v, x in body.constants.items()}
    values.update(zip(body.inputs, inputs, strict=True))

    def read(atoms: Sequence[Var | Literal]) -> list[Degree]:
        return [_of_constant(v.val) if type(v) is Literal else values[v] for v in atoms]

    for op in body.ops:
        operands = read(op.inputs)
        if op.kind in primitives.OPEN | primitives.CUSTOM_DERIVATIVES:
            results = _of_construct(op, operands)
        else:
            results = [_of_primitive(op, operands)] * len(op.outputs)
        values.update(zip(op.outputs, results, strict=True))
    return read(body.outputs)


def has_linear_backward(op: Op) -> bool:
    """Whether the backward rule of a `custom_vjp` is linear in its cotangents, as a true one is."""

    def backward(args: list[Array], cotangents: list[Array]) -> list[Array]:
        floats, rebuild = trees.partition(args, trees.is_inexact)
        call = lambda floats: [*filter(trees.is_inexact, op.bind(*rebuild(floats)))]
        return jax.vjp(call, floats)[1](cotangents)[0]

    args = trees.structs(op.in_types)
    cotangents = trees.structs(t for t in op.out_types if jnp.issubdtype(t.dtype, jnp.inexact))
    try:
        body = stage(backward, args, cotangents).pruned()
    except Exception:  # A rule may raise. It does so again if a gradient needs it.
        return True
    inputs = [Degree.CONSTANT] * len(args) + [Degree.LINEAR] * len(cotangents)
    return all(degree.is_linear for degree in degrees(body, inputs))


def _of_constant(x: Array) -> Degree:
    is_zero = not isinstance(x, jax.core.Tracer) and not trees.is_key(x) and not np.any(x)
    return Degree.ZERO if is_zero else Degree.CONSTANT


def _sum(terms: Sequence[Degree]) -> Degree:
    nonzero = set(terms) - {Degree.ZERO}
    return Degree.OTHER if len(nonzero) > 1 else next(iter(nonzero), Degree.ZERO)


def _quantises(op: Op) -> bool:
    """Rounding to fewer bits than half precision has is a choice, and not an error."""
    is_narrow = op.primitive.name == "convert_element_type" and op.out_types[0].dtype.itemsize < 2
    return is_narrow or op.params.get("mantissa_bits", 7) < 7


def _of_primitive(op: Op, operands: Sequence[Degree]) -> Degree:
    name = op.primitive.name
    is_float = lambda t: jnp.issubdtype(getattr(t, "dtype", bool), jnp.inexact)
    if Degree.OTHER in operands:
        return Degree.OTHER
    if name in _ADDITIVE and all(map(is_float, op.out_types)) and not _quantises(op):
        floats = [d for d, t in zip(operands, op.in_types, strict=True) if is_float(t)]
        return _sum(floats or operands)
    linear = [i for i, degree in enumerate(operands) if degree is Degree.LINEAR]
    if not linear:
        is_zero = any(operands[i] is Degree.ZERO for i in _FACTORS.get(name, ()))
        return Degree.ZERO if is_zero else Degree.CONSTANT
    if name in _FACTORS:
        return Degree.LINEAR if len(linear) == 1 and linear[0] in _FACTORS[name] else Degree.OTHER
    # A kernel that takes float16 cotangents is a true derivative, written for a loss scale.
    is_kernel = name not in _TRANSPARENT | _ADDITIVE | names("sort top_k")
    is_half = any(op.in_types[i].dtype == jnp.float16 for i in linear)
    return Degree.LINEAR if is_kernel and is_half else Degree.OTHER


def _of_construct(op: Op, operands: Sequence[Degree]) -> list[Degree]:
    terms: list[list[Degree]] = [[] for _ in op.outputs]
    if op.kind == "branch" and not operands[0].is_constant:
        return [Degree.OTHER] * len(terms)
    for body in op.bodies:
        inputs = [Degree.CONSTANT if i is None else operands[i] for i in body.operands]
        if body.role == "test":  # If it reads a linear carry, that is no longer linear.
            if not all(degree.is_constant for degree in degrees(body, inputs)):
                return [Degree.OTHER] * len(terms)
            continue
        previous = None
        while inputs != previous:
            previous, outputs = list(inputs), degrees(body, inputs)
            for degree, carry in zip(outputs, body.carries, strict=True):
                if carry is not None:
                    inputs[carry] = _sum([inputs[carry], degree])
        for degree, result, carry in zip(outputs, body.results, body.carries, strict=True):
            if result is not None:
                terms[result].append(degree if carry is None else inputs[carry])
    return [*map(_sum, terms)]
